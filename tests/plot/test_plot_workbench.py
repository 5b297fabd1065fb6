"""Plots of a workbench Model or Evaluation use the units and labels of the data file."""

import numpy as np
import pandas as pd
import pytest
from plot_helpers import (
    create_axes,
    get_bar_widths,
    get_legend_labels,
    get_matrix_cells,
    get_points,
    get_region_classes,
    get_tick_labels,
)
from sklearn.datasets import load_digits

from widemargin import plot, read, workbench

SVM_OPTIONS = {"model": "svm", "C": 10, "gamma": 0.1}


@pytest.fixture(scope="module")
def apartments():
    """Synthetic apartments, with a missing value, an identifier and free text."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "id": np.arange(80),
            "feet": rng.integers(500, 3000, 80).astype(float),
            "area": rng.choice(["north", "south", "south", "west"], 80),
            "note": [f"an apartment with a view of tower{k}" for k in range(80)],
            "floor": rng.uniform(0, 9, 80),
        }
    )
    table["rent"] = 10 * table.feet + 8000 * (table.area == "west") + rng.normal(0, 500, 80)
    table.loc[3, "feet"] = np.nan
    return table


@pytest.fixture(scope="module")
def labeled_apartments(apartments):
    return apartments.drop(columns="rent").assign(
        expensive=np.where(apartments.rent > 20_000, "yes", "no")
    )


def test_regions_over_a_numeric_and_a_categorical_column(labeled_apartments):
    model = workbench.train(labeled_apartments, **SVM_OPTIONS).model
    ax = plot.decision_regions(model, labeled_apartments, ax=create_axes(figsize=(12, 6)))
    assert (ax.get_xlabel(), get_tick_labels(ax.yaxis)) == ("feet", ["north", "south", "west"])
    assert (
        ax.get_title()
        == f"Slice at note = no text, floor = {labeled_apartments.floor.median():.4g}"
    )
    assert ax.get_legend().get_title().get_text() == "79 of 80 rows\nexpensive"
    rows = labeled_apartments.dropna().assign(note="", floor=labeled_apartments.floor.median())
    locations = np.c_[rows.feet, pd.factorize(rows.area, sort=True)[0]]
    assert (model.classes_[get_region_classes(ax, locations)] == model.predict(rows)).all()
    support = labeled_apartments.feet[model.estimator.support_].dropna()
    assert sorted(get_points(ax, "support")[:, 0]) == sorted(support)


def test_missing_value_is_a_category():
    is_bought = np.random.default_rng(0).random((90, 3)) < 0.3
    baskets = pd.DataFrame(np.where(is_bought, "t", None), columns=["tea", "jam", "egg"])
    baskets["total"] = np.where(is_bought[:, 0] | is_bought[:, 1], "high", "low")
    model = workbench.train(baskets, model="logistic", C=10).model
    ax = plot.decision_regions(model, baskets, ax=create_axes())
    assert (get_tick_labels(ax.xaxis), ax.get_title()) == (
        ["t", "missing"],
        "Slice at egg = missing",
    )
    assert list(model.classes_[get_region_classes(ax, [(0, 1), (1, 0), (1, 1)])]) == [
        "high",
        "high",
        "low",
    ]
    assert len(get_points(ax, "rows")) == 90


def test_tube_uses_the_units_of_the_target(apartments):
    model = workbench.train(apartments, epsilon=0.1, **SVM_OPTIONS).model
    ax = plot.tube(model, apartments, at={"area": "west", "floor": 2}, ax=create_axes())
    feet, rent = get_points(ax, "prediction").T
    rows = pd.DataFrame({"feet": feet, "area": "west", "note": "", "floor": 2})
    assert rent == pytest.approx(model.predict(rows))
    assert get_points(ax, "margins")[: len(rent), 1] == pytest.approx(
        rent - 0.1 * apartments.rent.std(ddof=0)
    )
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("feet", "rent")
    with pytest.raises(ValueError, match=r"no category 'east'\. It has north, south, west"):
        plot.tube(model, apartments, at={"area": "east"})
    with pytest.raises(ValueError, match="free text"):
        plot.tube(model, apartments, column="note")
    with pytest.raises(ValueError, match="lacks the column 'floor'"):
        plot.tube(model, apartments.drop(columns="floor"))


def test_confusion_matrix_ignores_label_case_and_column_order(labeled_apartments, tmp_path):
    model = workbench.train(labeled_apartments, model="logistic", C=1).model
    labeled_apartments.assign(expensive=labeled_apartments.expensive.str.upper()).iloc[
        :, ::-1
    ].to_csv(path := tmp_path / "f.csv")
    counts = pd.crosstab(labeled_apartments.expensive, model.predict(labeled_apartments)).stack()
    expected = {pair: str(count) for pair, count in counts.items() if count}
    for data in (
        (path,),
        (read(path),),
        (labeled_apartments.drop(columns="expensive"), labeled_apartments.expensive),
    ):
        assert get_matrix_cells(plot.confusion_matrix(model, *data, ax=create_axes())) == expected
    assert get_legend_labels(
        plot.histograms(path, "expensive", columns="feet", ax=create_axes())
    ) == ["NO", "YES"]


def test_evaluation_plots_match_its_metrics(labeled_apartments, apartments):
    result = workbench.evaluate(labeled_apartments, model="logistic", C=0.01, folds=2)
    cells = get_matrix_cells(plot.confusion_matrix(result, ax=create_axes()))
    assert [int(count) for count in cells.values()] == [n for n in result.confusion.flat if n]
    area = result.classes[1].roc_area
    assert get_legend_labels(plot.roc_curve(result, ax=create_axes())) == [f"yes (AUC {area:.3f})"]
    result = workbench.evaluate(apartments, epsilon=0.1, folds=2, **SVM_OPTIONS)
    ax = plot.predicted_against_actual(result, ax=create_axes())
    assert (ax.get_title(), ax.get_ylabel()) == (f"RMSE {result.loss:,.0f}", "actual rent")


def test_effects_are_annotated_in_original_units(apartments):
    table = apartments.drop(columns="note").dropna()
    training = workbench.train(table, model="linear-svm", C=100, epsilon=0.01)
    ax = plot.largest_effects(training.model, table, top=2, ax=create_axes())
    sizes = [float(text.get_text().replace(",", "")) for text in ax.texts]
    assert sizes == pytest.approx([10, 8000], rel=0.05)
    assert [name.split(":")[0] for name in get_bar_widths(ax)] == ["feet", "area"]
    assert get_bar_widths(
        plot.largest_effects(training.effects, top=2, ax=create_axes())
    ) == get_bar_widths(ax)


def test_integer_regression_target_is_binned_into_quartiles(apartments, tmp_path):
    apartments[["feet"]].assign(age=np.arange(80) % 20 * 3).to_csv(path := tmp_path / "f.csv")
    ax = plot.histograms(path, "age", columns="feet", ax=create_axes())
    assert get_legend_labels(ax) == ["0 to 14.25", "14.25 to 28.5", "28.5 to 42.75", "42.75 to 57"]


def test_image_plots_of_pixel_columns():
    digits = load_digits(as_frame=True).frame[:200]
    model = workbench.train(digits[:100], model="logistic", C=1).model
    ax = plot.weight_images(model, ax=create_axes())
    assert np.array_equal(ax.images[3].get_array().ravel(), model.estimator.coef_[3])
    first_error = digits[model.predict(digits) != digits.target].iloc[0, :-1]
    ax = plot.misclassified(model, digits, top=1, ax=create_axes())
    assert np.array_equal(16 * ax.images[0].get_array().ravel(), first_error)


def test_histogram_weights_equal_repeated_rows(tmp_path):
    header = "@relation r\n@attribute x real\n@attribute y {a,b}\n@data\n"
    (path := tmp_path / "weighted.arff").write_text(header + "1,a,{7}\n2,a,{2}\n2,b\n")
    ax = plot.histograms(path, "y", ax=create_axes())
    assert [list(patch.get_data().values) for patch in ax.patches] == [[7, 2], [7, 3]]
