"""The plot command and `report.write_plot`."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from plot_helpers import (
    create_axes,
    get_svg_texts,
)
from typer.testing import CliRunner

import widemargin
from widemargin import report, workbench
from widemargin.cli import app
from widemargin.report.lazy_figure import LazyFigure


@pytest.fixture(scope="module")
def apartments():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "id": np.arange(60),
            "Feet": rng.uniform(500, 3000, 60),
            "floor": rng.uniform(0, 9, 60),
            "band=x": rng.choice(["<=5", "Large"], 60),
            "built": pd.Timestamp("2020-01-13") + pd.to_timedelta(np.arange(60), "D"),
        }
    )
    return table.assign(expensive=np.where(table.Feet + 100 * table.floor > 2200, "yes", "no"))


@pytest.fixture(scope="module")
def path(apartments, tmp_path_factory):
    """The table as a CSV file in the German locale."""
    path = tmp_path_factory.mktemp("apartments") / "apartments.csv"
    apartments.to_csv(path, index=False, sep=";", decimal=",", date_format="%d/%m/%Y")
    return path


@pytest.fixture(scope="module")
def model(path):
    return workbench.train(path, model="logistic").model


@pytest.fixture
def capture_axes(monkeypatch, tmp_path):
    """A function that calls `write_plot` and returns the Axes instead of rendering them."""

    def capture_axes(*arguments, **options):
        ax = create_axes(figsize=(16, 5))

        def draw_only(self, form):
            self.draw(ax=ax)
            return b""

        monkeypatch.setattr(LazyFigure, "image", draw_only)
        report.write_plot(*arguments, tmp_path / "out.png", **options)
        return ax

    return capture_axes


def test_command_plots_a_saved_model(model, path, tmp_path):
    widemargin.save(model, saved := tmp_path / "apartments.model")

    def run_plot(name, *flags):
        arguments = ["plot", saved, path, "-o", tmp_path / name, *flags]
        return CliRunner().invoke(app, list(map(str, arguments)))

    assert run_plot("a.PNG").exit_code == 0
    assert Image.open(tmp_path / "a.PNG").format == "PNG"
    assert run_plot("b.svg", "--columns", "floor,feet", "--at", "band=x=large").exit_code == 0
    texts = get_svg_texts((tmp_path / "b.svg").read_text("utf-8"))
    assert {"floor", "Feet", "yes", "no", "boundary"} <= texts
    assert "band=x = Large" in " ".join(texts)
    assert run_plot("c.pdf", "--kind", "ROC").exit_code == 0
    assert (tmp_path / "c.pdf").read_bytes().startswith(b"%PDF")
    rejected = run_plot("apartments.model")
    assert rejected.exit_code == 1 and "this is an input file" in rejected.stderr


def test_fixed_values_are_parsed_in_the_file_format(model, path, capture_axes):
    ax = capture_axes(model, path, columns="2", at=["FLOOR=2,5", "built=01/02/2020", "band=x=<=5"])
    assert ax.get_xlabel() == "Feet"
    assert ax.get_title() == "Slice at floor = 2.5, band=x = <=5, built = 2020-02-01"
    assert "band=x = missing" in capture_axes(model, path, at="band=x=?").get_title()


@pytest.mark.parametrize("name", ["rows.libsvm", "rows.arff"])
def test_columns_of_a_sparse_file_can_be_fixed(name, capture_axes, tmp_path):
    lines = [f"{k % 2} 1:{k % 5} 2:{k % 2 + k / 9} 3:{k % 3}" for k in range(12)]
    at, title = ["3=1.5"], "3 = 1.5"
    if name.endswith("arff"):
        attributes = [
            f"@attribute {c}" for c in ("a real", "b real", "c {u,v}", "d real", "y {p,q}")
        ]
        rows = [
            f"{{0 {k % 5},1 {k},2 {'uuv'[k % 3]},3 {k % 4},4 {'pq'[k % 2]}}}" for k in range(12)
        ]
        lines, at, title = (
            ["@relation r", *attributes, "@data", *rows],
            ["c=V", "d=2"],
            "c = v, d = 2",
        )
    (path := tmp_path / name).write_text("\n".join(lines) + "\n")
    model = workbench.train(path, model="logistic").model
    assert capture_axes(model, path, at=at).get_title() == f"Slice at {title}"


def test_unlabeled_rows_have_no_performance_plots(model, apartments, capture_axes):
    assert capture_axes(model, apartments.drop(columns="expensive")).get_xlabel() == "Feet"
    with pytest.raises(
        ValueError, match=r"no values of 'expensive'; --kind may be regions, effects"
    ):
        capture_axes(model, apartments.assign(expensive=None), kind="confusion")
    regressor = workbench.train(apartments, target="Feet", model="linear-svm").model
    for rows in apartments, apartments.drop(columns="Feet"):
        ax = capture_axes(regressor, rows, columns="floor")
        assert (ax.get_xlabel(), ax.get_ylabel()) == ("floor", "Feet")
    with pytest.raises(ValueError, match="along one column"):
        capture_axes(regressor, apartments, columns="floor,built")


def test_unseen_category_is_reported(model, apartments, tmp_path, monkeypatch):
    monkeypatch.setattr(LazyFigure, "image", lambda self, form: b"")
    notes = report.write_plot(model, apartments.assign(**{"band=x": "huge"}), tmp_path / "out.png")
    assert "'huge' (60 rows)" in notes[-1]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("out.gif", {}, r"must end in \.png"),
        ("out.png", {"kind": "weights"}, "no plot 'weights' for this model.*may be regions, conf"),
        ("out.png", {"columns": "Feat"}, "did you mean 'Feet'"),
        ("out.png", {"columns": "id"}, "'id' is not one of the model's inputs"),
        ("out.png", {"columns": "expensive"}, "'expensive' is not one of the model's inputs"),
        ("out.png", {"columns": "Feet,floor,built"}, "Give 2 different columns"),
        ("out.png", {"at": "floor"}, "as in floor=2"),
        ("out.png", {"at": "floor=high"}, "--at floor=high: .*number"),
        ("out.png", {"at": "band=x=tiny"}, "no category 'tiny'"),
        ("out.png", {"kind": "roc", "columns": "floor"}, "--columns does not apply"),
        ("out.png", {"kind": "histograms", "at": "floor=1"}, "--at does not apply"),
    ],
)
def test_invalid_options_raise_and_keep_the_existing_output(
    model, path, tmp_path, name, options, message
):
    (output := tmp_path / name).write_text("before")
    with pytest.raises(ValueError, match=message):
        report.write_plot(model, path, output, **options)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["before"]


def test_write_plot_does_not_overwrite_inputs(model, path, tmp_path):
    (link := tmp_path / "link.png").symlink_to(path)
    with pytest.raises(ValueError, match="this is an input file"):
        report.write_plot(model, path, link)


def test_bare_estimator_is_rejected(model, path, tmp_path):
    with pytest.raises(ValueError, match="bare LogisticRegression"):
        report.write_plot(model.estimator, path, tmp_path / "out.png")
