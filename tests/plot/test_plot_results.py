"""Plots of predictions, searches, costs, weights and distributions show the correct values."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plot_helpers import (
    create_axes,
    get_bar_widths,
    get_legend_labels,
    get_matrix_cells,
    get_points,
    get_tick_labels,
)
from sklearn import metrics
from sklearn.datasets import load_digits, load_iris
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from widemargin import SVC, LinearSVC, LogisticRegression, plot

IRIS = load_iris(as_frame=True)
X, y = IRIS.data, IRIS.target_names[IRIS.target]


def test_confusion_matrix_uses_weights_and_skips_unlabeled_rows():
    predictions = plot.Predictions(
        ["a", "a", "b", "c", None], list("abbba"), weights=[3, 1, 2, 1, 9]
    )
    ax = plot.confusion_matrix(predictions, ax=create_axes())
    assert get_matrix_cells(ax) == {
        ("a", "a"): "3",
        ("a", "b"): "1",
        ("b", "b"): "2",
        ("c", "b"): "1",
    }
    assert ax.images[0].get_array().tolist() == [[0.75, 0.25, 0], [0, 1, 0], [0, 1, 0]]
    assert ax.get_title() == "Accuracy 71.4% on 4 rows"


@pytest.mark.filterwarnings("error")
def test_confusion_matrix_keeps_the_most_confused_classes():
    actual = np.arange(3000) % 1000
    predictions = plot.Predictions(actual, np.where(actual == 900, 700, actual))
    ax = plot.confusion_matrix(predictions, ax=create_axes(figsize=(10, 10)))
    assert get_matrix_cells(ax)["900", "700"] == "3"
    assert "the 40 most confused of 1,000 classes" in ax.get_title()


@pytest.mark.parametrize("model", [LogisticRegression(), SVC(decision_function_shape="ovo")])
def test_roc_curves_match_one_vs_rest_auc(model):
    inputs = X.iloc[:, :2]
    ax = plot.roc_curve(model.fit(inputs, y), inputs, y, ax=create_axes())
    is_svm = isinstance(model, SVC)
    scores = (
        SVC().fit(inputs, y).decision_function(inputs) if is_svm else model.predict_proba(inputs)
    )
    for k, name in enumerate(model.classes_):
        area = metrics.roc_auc_score(y == name, scores[:, k])
        assert get_legend_labels(ax)[k] == f"{name} (AUC {area:.3f})"
        assert metrics.auc(*ax.lines[k].get_data()) == pytest.approx(area)


@settings(max_examples=6)
@given(st.integers(0, 1000), st.sampled_from([20, 30_000]))
def test_downsampled_curves_keep_their_areas(seed, row_count):
    rng = np.random.default_rng(seed)
    actual, weights = np.arange(row_count) % 4 == 0, rng.uniform(0.5, 2, row_count)
    scores = actual + rng.normal(size=row_count)
    predictions = plot.Predictions(actual, scores=scores, weights=weights)
    roc = get_points(plot.roc_curve(predictions, ax=create_axes()), "curve")
    area = metrics.roc_auc_score(actual, scores, sample_weight=weights)
    assert len(roc) < 9000
    assert metrics.auc(*roc.T) == pytest.approx(area, abs=1e-3)
    ax = plot.precision_recall_curve(predictions, ax=create_axes())
    recall, precision = get_points(ax, "curve").T
    area = metrics.average_precision_score(actual, scores, sample_weight=weights)
    assert get_legend_labels(ax) == [f"True (AP {area:.3f})"]
    assert -np.diff(recall) @ precision[:-1] == pytest.approx(area, abs=1e-3)


def test_only_the_lowest_auc_curves_are_labeled():
    actual = np.arange(2600) % 26
    scores = np.random.default_rng(0).normal(size=(2600, 26))
    scores[np.arange(2600), actual] += np.where(actual == 17, 0, 2)
    labels = get_legend_labels(
        plot.roc_curve(plot.Predictions(actual, scores=scores), ax=create_axes())
    )
    assert len(labels) == 7
    assert labels[0].startswith("17 (") and labels[-1].startswith("20 others")


@pytest.mark.parametrize("class_count", [2, 4])
def test_calibration_curve_detects_overconfidence(class_count):
    rng = np.random.default_rng(0)
    true_probabilities = rng.dirichlet(np.ones(class_count), 20_000)
    actual, ax = rng.multinomial(1, true_probabilities).argmax(axis=1), create_axes()
    max_errors = []
    for probabilities in (
        true_probabilities,
        true_probabilities**3 / (true_probabilities**3).sum(axis=1, keepdims=True),
    ):
        plot.calibration_curve(plot.Predictions(actual, probabilities=probabilities), ax=ax)
        max_errors.append(np.abs(np.diff(get_points(ax, "curve")[-10:])).max())
    assert max_errors[0] < 0.03 < 0.15 < max_errors[1]
    assert len(get_legend_labels(ax)) == 3


def test_predicted_against_actual_keeps_the_largest_error():
    actual = np.linspace(0, 1, 100_000)
    predicted = np.where(np.arange(100_000) == 777, 50, actual)
    ax = plot.predicted_against_actual(plot.Predictions(actual, predicted), ax=create_axes())
    points = ax.collections[0].get_offsets()
    assert [50, actual[777]] in points.tolist() and len(points) < 5100
    assert ax.get_title().startswith(
        f"RMSE {metrics.root_mean_squared_error(actual, predicted):.4g}"
    )


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.calibration_curve(SVC().fit(X, y), X, y), "probability=True"),
        (lambda: plot.roc_curve(SVC().fit(X, y), X[:50], y[:50]), "at least two"),
        (lambda: plot.roc_curve(plot.Predictions(y, y)), "scores or probabilities"),
        (lambda: plot.roc_curve(plot.Predictions(y, scores=X)), "for 4 classes, but there are 3"),
        (lambda: plot.confusion_matrix(SVC().fit(X, y), X), "give y"),
        (lambda: plot.confusion_matrix(y, y), r"Predictions\(actual, predicted\)"),
        (
            lambda: plot.confusion_matrix(plot.Predictions([0.5, 1], [1, 1])),
            "not regression targets",
        ),
        (lambda: plot.Predictions(y, y[:3]), "150 actual values, but predicted has 3"),
        (lambda: plot.predicted_against_actual(SVC().fit(X, y), X, y), "needs a regression"),
        (lambda: plot.largest_effects(SVC().fit(X, y)), "needs a linear model"),
        (lambda: plot.weight_images(np.ones((2, 12))), r"Give shape=\(height, width\)"),
        (lambda: plot.cost_curve([]), "at least one finite"),
        (lambda: plot.search_map(SVC().fit(X, y)), "needs a fitted search"),
        (lambda: plot.scatter_matrix(np.eye(20), columns=range(11)), "At most 10 columns"),
    ],
)
def test_invalid_arguments_raise(draw, message):
    with pytest.raises((ValueError, TypeError), match=message):
        draw()


def get_heatmap_value(ax, c, gamma):
    (left, right, bottom, top), pixels = ax.images[0].get_extent(), ax.images[0].get_array()
    y_fraction, x_fraction = (np.log10([gamma, c]) - [bottom, left]) / [top - bottom, right - left]
    return pixels[int(y_fraction * len(pixels)), int(x_fraction * len(pixels))]


def test_search_map_of_an_irregular_grid():
    grids = [
        {"svc__C": [0.1, 10, 1000], "svc__gamma": [0.001, 1]},
        {"svc__C": [3], "svc__gamma": [0.03, 0.1]},
    ]
    search = GridSearchCV(make_pipeline(SVC()), grids, cv=2).fit(X, y)
    ax, results = plot.search_map(search, ax=create_axes()), search.cv_results_
    for params, score in zip(results["params"], results["mean_test_score"], strict=True):
        assert get_heatmap_value(ax, *params.values()) == score
    assert 10 ** get_points(ax, "best")[0] == pytest.approx(list(search.best_params_.values()))
    assert len(get_points(ax, "tried")) == 8


def test_search_over_one_parameter_plots_the_maximum_over_the_others():
    params = [{"C": c, "penalty": p} for c in (1, 100) for p in ("l1", "l2")]
    results = {"params": params, "mean_test_score": [0.5, 0.6, np.nan, 0.9]}
    ax = plot.search_map(results, ax=create_axes())
    assert get_points(ax, "scores").tolist() == [[0, 0.6], [2, 0.9]]
    assert ax.get_title() == "Best: 0.9 at C = 100"


def test_search_map_separates_sample_sizes():
    params = [{"C": c, "gamma": g} for c, g in [(1, 1), (10, 1), (1, 10), (10, 1), (100, 1)]]
    results = {"params": params, "mean_test_score": [0.5, 0.9, 0.6, 0.7, 0.8]}
    results |= {"n_rows": [50, 50, 50, 500, 500], "rank_test_score": [5, 3, 4, 2, 1]}
    ax = plot.search_map(results, ax=create_axes())
    assert set(ax.images[0].get_array().flat) == {0.5, 0.9, 0.6}
    assert ax.get_title() == "Best: 0.8 at C = 100, gamma = 1, on 500 rows"
    assert get_legend_labels(plot.search_map(results, y="none", ax=create_axes())) == [
        "50 rows",
        "500 rows",
    ]


def test_search_map_with_string_numeric_and_unset_values():
    params = [{"C": 1, "gamma": "scale"}, {"C": 1, "gamma": 0.5}, {"C": 2}]
    ax = plot.search_map({"params": params, "mean_test_f1": [0.1, 0.3, 0.2]}, ax=create_axes())
    assert get_tick_labels(ax.yaxis) == ["0.5", "scale", "not set"]
    assert get_points(ax, "best").tolist() == [[0, 0]]


def test_cost_and_convergence_curves():
    costs, steps = [5, 3, 2.5, 2], [0, 10, 20, 30]
    ax = plot.cost_curve(costs, steps=steps, optimum=2, label="sgd", ax=create_axes())
    plot.cost_curve([5, 2.1], optimum=2, label="adam", ax=ax)
    assert get_points(ax, "run")[:4].T.tolist() == [steps, costs]
    assert set(get_points(ax, "optimum")[:, 1]) == {2}
    assert get_legend_labels(ax) == ["sgd", "exact optimum, 2", "adam"]
    history = {"cost": costs, "validation_step": [3], "validation_cost": [7]}
    assert get_points(plot.cost_curve(history, ax=create_axes()), "run")[-2:].tolist() == [
        [3, 2],
        [3, 7],
    ]
    ax = plot.convergence_curve(costs, optimum=2, ax=create_axes())
    assert (get_points(ax, "run")[:, 1].tolist(), ax.get_yscale()) == ([3, 1, 0.5], "log")


def test_largest_effects_names_the_words_of_a_vectorizer():
    texts = ["a good film", "good fun", "a dull film", "dull fun"]
    model = make_pipeline(CountVectorizer(), LinearSVC()).fit(texts, ["up", "up", "down", "down"])
    ax = plot.largest_effects(model, top=2, ax=create_axes())
    assert get_bar_widths(ax) == {"good": model[-1].coef_.max(), "dull": model[-1].coef_.min()}
    assert "toward up →" in ax.get_title()


def test_standardized_effects_are_scale_invariant():
    inputs, effects = X.iloc[50:, :2], []
    for table in inputs, inputs * [1000, 1]:
        model = LogisticRegression(C=1e9, tol=1e-10).fit(table, y[50:])
        effects.append(get_bar_widths(plot.largest_effects(model, table, ax=create_axes())))
    assert effects[0] == pytest.approx(effects[1], rel=1e-4)


def test_one_vs_one_weights_are_averaged_per_class():
    model = SVC(kernel="linear").fit(X, y)
    effects = get_bar_widths(plot.largest_effects(model, ax=create_axes()))
    assert effects["petal width (cm) (versicolor)"] == pytest.approx(
        (model.coef_[2, 3] - model.coef_[0, 3]) / 2
    )


def test_weight_images_and_misclassified_digits():
    images, digits = load_digits(return_X_y=True)
    model = LogisticRegression().fit(images[:100], digits[:100])
    ax = plot.weight_images(model, ax=create_axes())
    assert np.array_equal([tile.get_array().ravel() for tile in ax.images], model.coef_)
    assert [text.get_text() for text in ax.texts] == list("0123456789")

    predicted = model.predict(images)
    errors = np.flatnonzero(predicted != digits)
    for source in (
        (model, images, digits),
        (plot.Predictions(digits, predicted), images.reshape(-1, 8, 8)),
    ):
        ax = plot.misclassified(*source, top=3, ax=create_axes())
        assert np.array_equal(
            [16 * tile.get_array().ravel() for tile in ax.images], images[errors[:3]]
        )
        assert [t.get_text() for t in ax.texts] == [
            f"{digits[k]} → {predicted[k]}" for k in errors[:3]
        ]
    ax = plot.misclassified(model, images[:100], digits[:100], ax=create_axes())
    assert ax.get_title() == "0 of 100 misclassified"


@settings(max_examples=15)
@given(st.lists(st.floats(-1e12, 1e12) | st.integers(-3, 3) | st.none(), max_size=40))
def test_histogram_counts_each_non_missing_value_once(values):
    table = pd.DataFrame({"x": [0.1, *values]}, dtype=float)
    labels = np.arange(len(table)) % 2
    ax = plot.histograms(table, labels, columns="x", ax=create_axes())
    counts = [(step.get_data().values - step.get_data().baseline).sum() for step in ax.patches]
    assert counts == table.dropna().groupby(labels[table.x.notna()]).size().tolist()


def test_discrete_values_fill_bins_evenly():
    ax = plot.histograms(np.arange(1000)[:, None] % 50 / 10, ax=create_axes())
    assert set(ax.patches[0].get_data().values) == {40}


def test_scatter_matrix_selects_the_most_informative_columns():
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(150, 70))).add_prefix("noise")
    table = pd.concat([noise, X], axis=1).assign(species=y, code=[f"r{k}" for k in range(150)])
    ax = plot.scatter_matrix(table, "species", ax=create_axes(figsize=(12, 12)))
    assert [panel.get_xlabel() for panel in ax.child_axes[-4:]] == list(X)
    assert sorted(get_points(ax.child_axes[8], "rows").tolist()) == sorted(
        X.iloc[:, [2, 0]].values.tolist()
    )
    assert get_legend_labels(ax) == list(IRIS.target_names)


def test_numeric_target_is_binned_into_quartiles():
    ax = plot.histograms(X, X.columns[0], columns=[0], ax=create_axes())
    assert get_legend_labels(ax) == ["4.3 to 5.1", "5.1 to 5.8", "5.8 to 6.4", "6.4 to 7.9"]


def test_calibration_weights_equal_repeated_rows():
    rng = np.random.default_rng(0)
    probabilities, actual = rng.random(200), rng.integers(2, size=200)
    weights = np.where(actual, 5, rng.integers(3, size=200))
    weighted = plot.Predictions(actual, probabilities=probabilities, weights=weights)
    repeated = plot.Predictions(actual.repeat(weights), probabilities=probabilities.repeat(weights))
    curves = [
        get_points(plot.calibration_curve(p, ax=create_axes()), "curve")
        for p in (weighted, repeated)
    ]
    np.testing.assert_allclose(*curves)
    assert curves[0][:, 1].mean() == pytest.approx(np.average(actual, weights=weights), abs=0.02)
