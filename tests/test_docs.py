"""Tests that the docs' examples run, their links resolve and the references are up to date."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
from cli_runner import run_command
from datasets import make_features, make_labels
from directories import make_sales_table, write_partitions
from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FLAG_PATTERN = re.compile(r"(?<![\w-])--\w[\w-]*")


def read_page(path):
    return (ROOT / path).read_text(encoding="utf-8")


def use_test_cluster(text, cluster):
    return re.sub(r"tcp://[\w.:-]+", cluster.scheduler.address, text)


def find_code_blocks(text):
    """Return (language, code) for each fenced block."""
    return re.findall(r"^ *```(\w+)\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL)


def run_python_blocks(text):
    """Execute the Python blocks in one namespace, and return it."""
    namespace = {}
    for language, code in find_code_blocks(text):
        if language == "python":
            exec(code, namespace)
    return namespace


def assert_output_matches(actual, expected):
    """Allow 2% in numbers: rounding on another CPU can change the hyperparameters selected."""
    assert re.sub(r"\d+", "0", actual) == re.sub(r"\d+", "0", expected)
    numbers = [list(map(int, re.findall(r"\d+", text))) for text in (actual, expected)]
    assert numbers[0] == pytest.approx(numbers[1], rel=0.02)


def run_all_blocks(text):
    """Run the Python blocks and `widemargin` commands in order, and return their count."""
    namespace = {}
    count = 0
    for language, code in find_code_blocks(text):
        if language == "python":
            exec(code, namespace)
            count += 1
        for line in re.findall(r"^(?:\$ )?widemargin (?!explore|import)(.*)", code, re.MULTILINE):
            result = run_command(*shlex.split(line, comments=True))
            assert result.exit_code == 0, result.output
            if language == "text":
                assert_output_matches(result.stdout, code.split("\n", 1)[1])
            count += 1
    pyplot.close("all")
    return count


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("page", ["README.md", "docs/estimators.md", "docs/migrating.md"])
def test_estimator_examples_converge(page):
    assert run_python_blocks(read_page(page))["model"].certificate_.converged


def test_search_examples_find_accurate_model():
    assert run_python_blocks(read_page("docs/search.md"))["search"].best_score_ > 0.98


def test_dask_examples_run(working_directory, cluster):
    X = make_features(300)
    table = pd.DataFrame(X, columns=list("abcde")).assign(label=make_labels(X))
    (working_directory / "rows").mkdir()
    for index in range(2):
        table[index::2].to_parquet(f"rows/{index}.parquet", index=False)
    namespace = run_python_blocks(use_test_cluster(read_page("docs/dask.md"), cluster))
    assert namespace["linear"].certificate_.converged
    assert (namespace["labels"] == pd.read_parquet("rows")["label"]).mean() > 0.8


@pytest.mark.parametrize("page", ["docs/workbench.md", "docs/plots.md"])
def test_workbench_examples_run(working_directory, page):
    assert run_all_blocks(read_page(page)) >= 6


def test_directory_examples_run(working_directory, cluster):
    table = make_sales_table(60).drop(columns="price").replace("mid", "low")
    write_partitions(working_directory / "sales", table, [25])
    assert run_all_blocks(use_test_cluster(read_page("docs/directories.md"), cluster)) == 4
    assert len((working_directory / "predictions.csv").read_text().splitlines()) == 61


@pytest.mark.parametrize("name", ["api", "command"])
def test_generated_reference_is_up_to_date(name):
    expected = runpy.run_path(str(ROOT / "docs" / f"{name}.py"))["generate_reference"]()
    assert read_page(f"docs/{name}.md") == expected, f"run: python docs/{name}.py"


@pytest.mark.parametrize(
    "name", ["workbench", "validation", "preprocessing", "directories", "plots", "explorer"]
)
def test_documented_flags_exist(name):
    text = read_page(f"docs/{name}.md")
    known_flags = FLAG_PATTERN.findall(read_page("docs/command.md"))
    assert set(FLAG_PATTERN.findall(text)) <= set(known_flags)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_file_and_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_page(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_page(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
