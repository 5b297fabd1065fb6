"""The parts of the Explorer that need no browser. The tests in browser/ drive the page."""

import queue
import shlex
import stat
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from widemargin import workbench
from widemargin.explorer import launch, shells
from widemargin.explorer.boundary import BoundaryState
from widemargin.explorer.commands import Command
from widemargin.explorer.form import TrainForm
from widemargin.explorer.messages import translate_message
from widemargin.explorer.table import Table, UserFile

IRIS = Path(__file__).parents[2] / "examples" / "iris.arff"


@given(st.lists(st.text(min_size=1) | st.sampled_from("123"), min_size=1, max_size=4, unique=True))
def test_a_command_names_any_column_in_printable_arguments(names):
    line = Command(["train"], {"drop": names}, names).format("POSIX")
    arguments = shlex.split(line)[3::2]
    assert line.isprintable()
    assert [text if text in names else names[int(text) - 1] for text in arguments] == names


@pytest.mark.parametrize(
    ("shell", "argument", "expected"),
    [
        ("POSIX", "it's $x", "'it'\"'\"'s $x'"),
        ("POSIX", "=ls", "'=ls'"),
        ("fish", "it's\\", r"'it\'s\\'"),
        ("PowerShell", r"C:\My data\it's $x.csv", r"'C:\My data\it''s $x.csv'"),
        ("PowerShell", "it\u2019s", "'it\u2019\u2019s'"),
        ("PowerShell", "64,32", "'64,32'"),
        ("PowerShell", "@x", "'@x'"),
        ("cmd", r"C:\data\a.csv", r"C:\data\a.csv"),
        ("cmd", "C:\\R & D\\", r'"C:\R & D\\"'),
        ("cmd", ";", '";"'),
        ("cmd", "%PATH%", '^"^%PATH^%^"'),
        ("cmd", 'a"&b', r'^"a\^"^&b^"'),
    ],
)
def test_arguments_are_quoted_for_each_shell(shell, argument, expected):
    assert shells.quote_argument(argument, shell) == expected


@pytest.mark.parametrize("shell", ["PowerShell", "cmd"])
def test_a_name_that_windows_would_expand_is_given_by_number(shell):
    names = ["a", "%TEMP%", 'size (")', "b*"]
    line = Command(["train"], {"drop": names[1:], "group": "a", "shuffle": False}, names)
    assert line.format(shell) == "widemargin train --drop 2 --drop 3 --drop 4 --group a"


@pytest.mark.parametrize(
    ("ancestors", "expected"),
    [
        (["widemargin.exe", "cmd.exe", "pwsh.exe"], "cmd"),
        (["python.exe", "PowerShell.EXE", "explorer.exe"], "PowerShell"),
        (["uv", "zsh", "pwsh"], "POSIX"),
        (["fish", "bash"], "fish"),
    ],
)
def test_the_nearest_ancestor_shell_is_detected(monkeypatch, ancestors, expected):
    parents = [SimpleNamespace(name=lambda name=name: name) for name in ancestors]
    monkeypatch.setattr(shells.psutil.Process, "parents", lambda self: parents)
    assert shells.detect_shell() == expected


def test_the_redirect_file_is_private_and_readable_by_a_snap(monkeypatch, tmp_path):
    opened_urls = queue.Queue()
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    monkeypatch.setattr(launch, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(launch, "is_wsl", lambda: False)
    monkeypatch.setattr(launch.webbrowser, "open", opened_urls.put)
    with launch.open_browser("http://127.0.0.1:1/secret/", tmp_path / "temporary") as path:
        url = opened_urls.get(timeout=60)
        assert url == path.as_uri() and "secret" not in url and opened_urls.empty()
        assert path.parent == tmp_path and not path.name.startswith(".")
        assert "url=http://127.0.0.1:1/secret/" in path.read_text()
        assert sys.platform == "win32" or stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("browser", "expected"),
    [
        (None, ["explorer.exe", r"\\wsl.localhost\Ubuntu\tmp\a b.html"]),
        ("/mnt/c/firefox.exe", "file://wsl.localhost/Ubuntu/tmp/a%20b.html"),
        ("firefox", Path("/tmp/a b.html").absolute().as_uri()),
    ],
)
def test_a_windows_browser_gets_a_windows_path_under_wsl(monkeypatch, browser, expected):
    def run_mock(command, **_):
        calls.append(command)
        return subprocess.CompletedProcess(command, 0, "\\\\wsl.localhost\\Ubuntu\\tmp\\a b.html\n")

    calls = []
    monkeypatch.delenv("BROWSER", raising=False)
    if browser:
        monkeypatch.setenv("BROWSER", browser)
    monkeypatch.setattr(launch, "is_wsl", lambda: True)
    monkeypatch.setattr(launch.subprocess, "run", run_mock)
    monkeypatch.setattr(launch.webbrowser, "open", calls.append)
    launch.open_file(Path("/tmp/a b.html").absolute())
    assert calls[-1] == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"parameters": {"C": "0,5"}}, "C must be a number such as 0.5, not '0,5'."),
        ({"parameters": {"C": "-1"}}, "C must be a number in the range (0"),
        ({"parameters": {"l1_ratio": "2"}}, "L1 ratio must be a number in the range [0"),
        ({"model": "svm", "parameters": {"gamma": "-1"}}, "gamma must be a number in the range"),
        ({"model": "svm", "parameters": {"kernel": "poly", "degree": "2.5"}}, "degree must be an"),
        ({"model": "descent", "parameters": {"learning_rate": "-1"}}, "learning rate must be a"),
        ({"seed": "1e12"}, "seed must be an integer"),
        ({"folds": "1"}, "Folds must be an integer from 2"),
        ({"folds": "1,0"}, "Folds must be an integer from 2"),
        ({"folds": ""}, "Folds is empty"),
        ({"mode": "split", "split": "100"}, "% to train must be between 0 and 100"),
        ({"mode": "split", "split": "99.99"}, "“% to train”"),
    ],
)
def test_an_invalid_value_is_reported_under_its_field_label(fields, expected):
    form = TrainForm(**{"model": "logistic"} | fields)
    with pytest.raises(ValueError) as raised:
        workbench.evaluate(IRIS, **form.get_model_options(True), **form.get_test_options())
    message = translate_message(str(raised.value))
    assert expected in message
    assert not any(text in message for text in ("--", "LogisticRegression", "SVC", "Descent"))


def test_translation_preserves_quoted_text():
    message = "the target's column '--drop l1_ratio' is odd; use --task classification or --target"
    expected = "the target's column '--drop l1_ratio' is odd; use “Target: Classification” or"
    assert translate_message(message) == f"{expected} “Column to predict”"


def test_the_path_field_overrides_an_earlier_upload():
    form = TrainForm(
        mode="test", test_upload=UserFile.from_path("old.csv"), test_path=' "new.csv" '
    )
    assert form.get_test_options()["test"] == UserFile.from_path("new.csv")


@pytest.fixture
def table(tmp_path):
    rows = range(60)
    columns = {"id": [f"r{k}" for k in rows], "district": [k % 3 for k in rows]}
    columns |= {"size": [k % 7 + 0.5 for k in rows], "sold": ["ab"[k % 2] for k in rows]}
    pd.DataFrame(columns).to_csv(tmp_path / "shops.csv", index=False)
    return Table.read(UserFile.from_path(tmp_path / "shops.csv"))


def test_the_listed_inputs_and_types_match_the_model(table):
    table.selection["size"] = False
    table = table.revise({"district": "categorical"})
    assert [(column.name, column.type) for column in table.inputs] == [("district", "category")]
    model = workbench.train(table.data, model="logistic", **table.options).model
    assert model.columns == ("district",) and model.features.width == 3


def test_a_table_without_inputs_is_rejected(table):
    with pytest.raises(ValueError, match="No column is an input"):
        table.restrict_inputs([]).require_inputs()


def test_the_boundary_model_can_be_restricted_to_its_axes(table):
    assert BoundaryState(x_axis="size", uses_axes_only=True).select_inputs(table).options[
        "drop"
    ] == ["district"]
    assert BoundaryState(x_axis="size").select_inputs(table).options["drop"] == []
