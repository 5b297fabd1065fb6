"""The HTML report: its tables, its selection of plots, and its escaping."""

import base64
import re
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plot_helpers import (
    create_axes,
    get_matrix_cells,
    get_points,
    get_svg_texts,
)
from sklearn.datasets import load_digits
from typer.testing import CliRunner

from widemargin import report, workbench
from widemargin.cli import app
from widemargin.report import layout, webpage

LABELS = ["</td><script>alert(1)</script>", "_$5 & $6", "東京 मुंबई"]
COLUMNS = ["<img src=x>", r"$\bad{$"]
CURVE_KINDS = ["roc", "precision-recall", "calibration"]
DISTRIBUTION_KINDS = ["histograms", "scatter-matrix"]


class ParsedPage(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.words = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, text):
        if self.lasttag != "style":
            self.words += text.split()

    @property
    def svgs(self):
        sources = (attributes["src"] for tag, attributes in self.elements if tag == "img")
        return [base64.b64decode(source.split(",")[1]).decode() for source in sources]


def get_plot_kinds(result):
    return [item.kind for item in report.pictures_of(result)]


def get_plot(result, kind):
    return next(item for item in report.pictures_of(result) if item.kind == kind)


@pytest.fixture(scope="module")
def table():
    points = np.random.default_rng(0).normal(size=(45, 2))
    labels = np.array(LABELS)[np.digitize(points.sum(axis=1) + np.arange(45) % 2, [0, 1])]
    return pd.DataFrame(points, columns=COLUMNS).assign(kind=labels)


@pytest.fixture(scope="module")
def result(table):
    return workbench.evaluate(table, model="logistic", folds=2)


@pytest.fixture
def without_plots(monkeypatch):
    monkeypatch.setattr(webpage, "pictures_of", lambda result: [])


@pytest.mark.filterwarnings("error")
def test_command_writes_a_self_contained_page_with_escaped_text(table, tmp_path):
    table.to_csv(data := tmp_path / "a&b.csv", index=False)
    flags = ["--model", "logistic", "--folds", "2", "--report", str(tmp_path / "out.html")]
    run = CliRunner().invoke(app, ["evaluate", str(data), *flags])
    assert run.exit_code == 0, run.output
    page = ParsedPage(text := (tmp_path / "out.html").read_text("utf-8"))
    assert " ".join(run.stdout.split()) in " ".join(page.words)
    assert str(tmp_path) not in text and "<script" not in text
    links = [v for _, attrs in page.elements for k, v in attrs.items() if k in ("src", "href")]
    assert len(page.svgs) == 8 and all(link.startswith("data:") for link in links)
    for svg in page.svgs:
        assert not re.search(r'href="(?!#|data:)|<script', svg)
    assert {*LABELS[1:], *COLUMNS} <= get_svg_texts(page.svgs[0])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a&b.csv", "out.html"]


def test_html_tables_match_the_text_report_for_every_result_type(table, result, without_plots):
    partly_labeled = table.assign(kind=table.kind.mask(table.index < 2))
    results = [
        result.training,
        workbench.Comparison({"logistic": result}),
        workbench.describe(table),
        workbench.outliers(table),
        workbench.fill(partly_labeled, model="logistic"),
    ]
    for item in results:
        assert ParsedPage(report.figures_html(item)).words == report.text_of(item).split()
        assert f"<h1>{type(item).__name__}: " in report.html_of(item)


@settings(max_examples=30)
@given(st.lists(st.sampled_from([*"<>&\"'/= a\n\0\u202e", "</", "&lt;", "<!--"])).map("".join))
def test_user_text_cannot_add_elements(text):
    def render_page(value):
        block = layout.create_field("Notes", value)
        block += layout.create_table([[value], [value]], title=value)
        return ParsedPage(webpage._render_section(*layout.create_page([*block, value])))

    assert render_page(f"x{text}").elements == render_page("x").elements
    assert render_page(f"x{text}").words == [
        "Notes",
        *layout.escape_control_characters(f"x{text}").split() * 5,
    ]


def test_plot_selection_depends_on_the_task(table, result):
    assert get_plot_kinds(result) == [
        "regions",
        "confusion",
        *CURVE_KINDS,
        "effects",
        *DISTRIBUTION_KINDS,
    ]
    assert get_plot_kinds(result.training) == ["regions", "effects", *DISTRIBUTION_KINDS]
    assert get_plot_kinds(workbench.describe(table)) == DISTRIBUTION_KINDS
    regression = workbench.evaluate(table[COLUMNS], model="svm", split=0.7)
    assert get_plot_kinds(regression) == ["tube", "predicted", "histograms"]
    digits = workbench.evaluate(load_digits(as_frame=True).frame[:99], model="logistic", split=0.7)
    assert get_plot_kinds(digits) == ["confusion", "weights", "misclassified", *CURVE_KINDS]
    notes = [f"this is {'good' if k % 2 else 'bad'} film number {k}" for k in range(40)]
    reviews = pd.DataFrame({"note": notes, "liked": ["no", "yes"] * 20})
    text_result = workbench.evaluate(reviews, model="logistic", split=0.7)
    assert get_plot_kinds(text_result) == ["confusion", *CURVE_KINDS, "effects"]
    assert get_plot_kinds(workbench.describe(reviews)) == []


def test_search_plot_marks_the_selected_parameters(table):
    training = workbench.train(table, model="svm", kernel="rbf", tune=True)
    best_point = get_points(get_plot(training, "search").draw(ax=create_axes()), "best")[0]
    assert 10**best_point == pytest.approx([training.choice.parameters[k] for k in ("C", "gamma")])


@pytest.mark.filterwarnings("ignore:Some names are drawn as escape sequences")
def test_regions_use_training_rows_and_confusion_matrix_uses_held_out_rows(table):
    split = workbench.evaluate(table, model="svm", split=2 / 3)
    ax = get_plot(split, "regions").draw(ax=create_axes())
    training_values = table[COLUMNS[0]].to_numpy()[split.training.rows]
    assert sorted(get_points(ax, "rows")[:, 0]) == sorted(training_values)
    assert sorted(get_points(ax, "support")[:, 0]) == sorted(
        training_values[split.model.estimator.support_]
    )
    assert (
        sum(
            map(int, get_matrix_cells(get_plot(split, "confusion").draw(ax=create_axes())).values())
        )
        == 15
    )


def test_failed_plot_is_replaced_by_its_error_message(table, monkeypatch):
    one_class = workbench.evaluate(table, table[table.kind == LABELS[0]], model="logistic")
    monkeypatch.setattr(webpage, "pictures_of", lambda result: [get_plot(result, "roc")])
    page = ParsedPage(report.html_of(one_class))
    assert "Not drawn: This curve needs rows of at least two" in " ".join(page.words)
    assert not page.svgs


def test_write_html_does_not_overwrite_inputs(table, tmp_path, without_plots):
    paths = tmp_path / "train.data", tmp_path / "test.csv"
    for path in paths:
        table.to_csv(path, index=False)
    evaluation = workbench.evaluate(*paths, model="logistic")
    (link := tmp_path / "link.html").symlink_to(paths[1])
    for path in (*paths, link):
        with pytest.raises(ValueError, match="this is an input file"):
            report.write_html(evaluation, path)
        assert pd.read_csv(path).shape == table.shape
    swapped = CliRunner().invoke(app, ["evaluate", "--report", *map(str, paths)])
    assert not swapped.stdout and "must end in .html" in swapped.stderr
    assert pd.read_csv(paths[0]).shape == table.shape


def test_threads_render_identical_images_and_restore_rc_params(result):
    roc, original_font_type = get_plot(result, "roc"), matplotlib.rcParams["svg.fonttype"]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(roc.to_data_url, [(3, 2)] * 2)
    assert first == second and matplotlib.rcParams["svg.fonttype"] == original_font_type
