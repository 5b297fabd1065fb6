"""Decision regions, boundaries, margins, support vectors and tubes match the model."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import dates
from plot_helpers import (
    create_axes,
    get_legend_labels,
    get_points,
    get_region_classes,
)
from scipy import sparse
from sklearn import svm
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.datasets import load_iris, make_blobs, make_moons
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from widemargin import (
    SVC,
    SVR,
    DescentClassifier,
    LinearSVC,
    LinearSVR,
    LogisticRegression,
    NuSVR,
    OneClassSVM,
    plot,
)

X, y = make_moons(120, noise=0.25, random_state=0)
IRIS = load_iris(as_frame=True)


def to_point_set(points):
    return set(map(tuple, np.round(np.asarray(points, float), 9)))


def sample_locations(ax, count=500):
    low, high = np.transpose([ax.get_xlim(), ax.get_ylim()])
    return np.random.default_rng(0).uniform(low, high, (count, 2))


@pytest.mark.parametrize(
    "model",
    [
        SVC(C=10),
        SVC(kernel="linear"),
        svm.NuSVC(nu=0.3),
        LinearSVC(),
        make_pipeline(StandardScaler(), "passthrough", SVC()),
        GridSearchCV(make_pipeline(StandardScaler(), SVC()), {"svc__C": [1, 10]}, cv=2),
    ],
    ids=["rbf", "linear", "scikit-learn's", "primal", "pipeline", "search"],
)
def test_boundary_is_at_zero_and_margins_are_at_one(model):
    ax = create_axes()
    assert plot.decision_regions(model.fit(X, y), X, y, ax=ax) is ax
    assert np.abs(model.decision_function(get_points(ax, "boundary"))).max() < 2e-3
    margins = model.decision_function(get_points(ax, "margins"))
    assert set(margins.round(2)) == {-1, 1}
    assert to_point_set(get_points(ax, "rows")) == to_point_set(X)
    locations = sample_locations(ax)
    assert (get_region_classes(ax, locations) == model.predict(locations)).all()


@settings(max_examples=8)
@given(st.integers(0, 1000), st.floats(-8, 8), st.floats(-1e4, 1e4))
def test_plot_uses_the_units_of_the_input(seed, magnitude, shift):
    points, labels = make_moons(40, noise=0.3, random_state=seed)
    points = (points + shift) * [10**magnitude, 1]
    model = make_pipeline(StandardScaler(), SVC()).fit(points, labels)
    ax = plot.decision_regions(model, points, labels, ax=create_axes())
    assert np.abs(model.decision_function(get_points(ax, "boundary"))).max() < 2e-3
    assert (get_points(ax, "support") == points[np.sort(model[-1].support_)]).all()


def test_only_support_vectors_are_circled_in_other_data():
    model = SVC().fit(X[:60], y[:60])
    unseen = plot.decision_regions(model, X[60:], y[60:], ax=create_axes())
    assert not len(get_points(unseen, "support"))
    assert "support vectors" not in get_legend_labels(unseen)
    for rows in X[59::-1], X, sparse.csr_array(X):
        ax = plot.decision_regions(model, rows, ax=create_axes())
        assert to_point_set(get_points(ax, "support")) == to_point_set(model.support_vectors_)


def test_primal_svm_circles_the_support_vectors_of_the_dual():
    primal = LinearSVC(loss="hinge", intercept_scaling=1000, tol=1e-9).fit(X, y)
    ax = plot.decision_regions(primal, X, y, ax=create_axes())
    dual = svm.SVC(kernel="linear", tol=1e-9).fit(X, y)
    assert to_point_set(get_points(ax, "support")) == to_point_set(dual.support_vectors_)


def test_logistic_regression_has_no_margins():
    model = LogisticRegression().fit(X, y)
    ax = plot.decision_regions(model, X, y, ax=create_axes())
    assert model.predict_proba(get_points(ax, "boundary")) == pytest.approx(0.5)
    assert get_legend_labels(ax) == ["0", "1", "boundary"]


def test_descent_classifier_boundary_and_margins():
    model = DescentClassifier(loss="hinge")  # Not trained, to avoid seconds of compilation.
    model.coefs_, model.intercepts_ = [np.array([[1.0], [-3.0]])], [np.array([0.5])]
    model.classes_, model.n_features_in_ = np.array([0, 1]), 2
    ax = plot.decision_regions(model, X, y, ax=create_axes())
    assert get_points(ax, "boundary") @ [1, -3] == pytest.approx(-0.5)
    assert np.abs(get_points(ax, "margins") @ [1, -3] + 0.5) == pytest.approx(1)


def test_decision_threshold_moves_the_boundary():
    model = FixedThresholdClassifier(LogisticRegression(), threshold=0.8).fit(X, y)
    ax = plot.decision_regions(model, X, y, ax=create_axes())
    assert model.predict_proba(get_points(ax, "boundary"))[:, 1] == pytest.approx(0.8, abs=0.005)


def test_one_class_svm_boundary_and_support_vectors():
    model = OneClassSVM(nu=0.1, gamma=1).fit(X)
    ax = plot.decision_regions(model, X, ax=create_axes())
    assert np.abs(model.decision_function(get_points(ax, "boundary"))).max() < 2e-3
    assert get_legend_labels(ax) == ["outlier", "inlier", "boundary", "support vectors"]
    assert to_point_set(get_points(ax, "support")) == to_point_set(model.support_vectors_)


@pytest.mark.parametrize("class_count", [3, 26])
def test_multiclass_regions_match_predictions(class_count):
    points, labels = make_blobs(10 * class_count, centers=class_count, random_state=0)
    model = SVC(decision_function_shape="ovo").fit(points, labels)
    ax = plot.decision_regions(model, points, labels, ax=create_axes())
    locations = sample_locations(ax)
    assert (get_region_classes(ax, locations) == model.predict(locations)).mean() > 0.985
    styles = {
        (line.get_color(), line.get_marker()) for line in ax.lines if line.get_gid() == "rows"
    }
    assert len(styles) == class_count
    if class_count == 3:
        nearest = np.abs(np.abs(model.decision_function(get_points(ax, "margins"))) - 1).min(axis=1)
        assert nearest.max() < 0.01
    else:
        positions = (ax.transAxes - ax.transData).transform([t.get_position() for t in ax.texts])
        assert len(positions) > 15
        assert [str(k) for k in model.predict(positions)] == [t.get_text() for t in ax.texts]


def test_slice_matches_the_model_and_lists_fixed_values():
    model = SVC().fit(IRIS.data, IRIS.target == 2)
    columns, at = ["petal width (cm)", 0], {"petal length (cm)": 5.0}
    ax = plot.decision_regions(model, IRIS.data, columns=columns, at=at, ax=create_axes())
    width, length = get_points(ax, "boundary").T
    rows = pd.DataFrame(dict(zip(IRIS.data, [length, 3.0, 5.0, width], strict=True)))
    assert np.abs(model.decision_function(rows)).max() < 1e-3
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("petal width (cm)", "sepal length (cm)")
    assert ax.get_title() == "Slice at sepal width (cm) = 3,\npetal length (cm) = 5"


def test_default_axes_include_interacting_columns():
    rows = np.random.default_rng(0).normal(size=(300, 7))
    model = SVC().fit(rows, rows[:, 2] * rows[:, 5] > 0)
    ax = plot.decision_regions(model, rows, ax=create_axes())
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x2", "x5")
    assert ax.get_title() == "Slice at the median of 5 other columns"


def test_slice_without_a_boundary_uses_a_borderline_row():
    rows = np.random.default_rng(0).integers(0, 2, (200, 30)) * (np.arange(200) % 3 == 0)[:, None]
    model = LogisticRegression().fit(rows, rows.sum(axis=1) > 14)
    ax = plot.decision_regions(model, rows, ax=create_axes())
    points = get_points(ax, "boundary")
    fixed_rows = (
        np.tile(rows[int(re.search(r"row (\d+)", ax.get_title())[1])], (len(points), 1)) * 1.0
    )
    fixed_rows[:, [int(ax.get_xlabel()[1:]), int(ax.get_ylabel()[1:])]] = points
    assert model.decision_function(fixed_rows) == pytest.approx(0, abs=1e-9)


def test_outlier_is_excluded_from_axis_limits():
    ax = plot.decision_regions(SVC().fit(X, y), np.vstack([X, [9999, 0]]), ax=create_axes())
    assert ax.get_xlim()[1] < 3
    assert ax.get_legend().get_title().get_text() == "120 of 121 rows"
    ax = plot.histograms(np.vstack([X, [9999, 0]]), columns=[0], ax=create_axes())
    assert ax.get_xlim()[1] < 3 and ax.get_title() == "1 outlier omitted"


def test_axis_limits_cover_only_the_sampled_rows():
    rows = np.random.default_rng(0).lognormal(size=(100_000, 2))
    model = LogisticRegression().fit(rows[:99], rows[:99, 0] > 1)
    ax = plot.decision_regions(model, rows, ax=create_axes())
    assert get_points(ax, "rows")[:, 0].max() > 0.5 * ax.get_xlim()[1] < 0.5 * rows[:, 0].max()


def test_wide_sparse_input():
    rng = np.random.default_rng(0)
    informative = rng.uniform(0, 5, (200, 2))
    noise = sparse.random_array((200, 20_000), density=5e-4, rng=rng)
    rows = sparse.hstack([noise, informative], format="csr")
    model = LogisticRegression().fit(rows, informative.sum(axis=1) > 5)
    ax = plot.decision_regions(model, rows, ax=create_axes())
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x20000", "x20001")
    assert get_points(ax, "boundary") @ model.coef_[0, -2:] == pytest.approx(-model.intercept_[0])


def test_date_and_categorical_axes():
    days = np.arange(200)
    table = pd.DataFrame({"day": pd.to_datetime(days, unit="D"), "shop": ["b", "a"] * 100})
    to_days = FunctionTransformer(lambda t: (t - pd.Timestamp(0)) / pd.Timedelta(days=1))
    encoder = make_column_transformer((to_days, ["day"]), (OneHotEncoder(), ["shop"]))
    labels = days > np.where(table.shop == "a", 50, 150)
    model = make_pipeline(encoder, LogisticRegression(C=1e4)).fit(table, labels)
    ax = plot.decision_regions(model, table, labels, ax=create_axes())
    assert [tick.get_text() for tick in ax.get_yticklabels()] == ["a", "b"]
    day = dates.date2num(np.datetime64("1970-04-10"))
    assert list(get_region_classes(ax, np.array([[day, 0], [day, 1]]))) == [1, 0]


def test_single_column_gives_vertical_boundary():
    model = LogisticRegression().fit(X[:, 1:], y)
    ax = plot.decision_regions(model, X[:, 1:], y, ax=create_axes())
    assert get_points(ax, "boundary")[:, 0] == pytest.approx(
        -model.intercept_[0] / model.coef_[0, 0]
    )


def test_sample_keeps_the_rare_class_and_reports_its_size():
    points, labels = np.random.default_rng(0).normal(size=(100_000, 2)), np.zeros(100_000, int)
    labels[:5] = 1
    ax = plot.decision_regions(SVC().fit(X, y), points, labels, ax=create_axes())
    assert to_point_set(points[:5]) < to_point_set(shown := get_points(ax, "rows"))
    assert len(shown) < 2100
    assert ax.get_legend().get_title().get_text() == f"{len(shown):,} of 100,000 rows"


def test_legend_lists_missing_and_unseen_labels():
    names = np.array(["a", "b"], object)[y]
    model = LogisticRegression().fit(X, names)
    names[:2] = None, "c"
    ax = plot.decision_regions(model, X, names, ax=create_axes())
    assert get_legend_labels(ax) == ["no label", "a", "b", "c", "boundary"]


def test_overlay_keeps_slice_limits_and_legend():
    labels, ax = IRIS.target == 2, create_axes()
    ax.set_xlim(0, 10)
    first = SVC().fit(IRIS.data, labels)
    plot.decision_regions(first, IRIS.data, labels, columns=[2, 1], at={3: 2.0}, ax=ax)
    previous_labels, model = get_legend_labels(ax), LogisticRegression().fit(IRIS.data, labels)
    plot.decision_boundary(model, IRIS.data, label="logistic", ax=ax)
    assert (ax.get_xlim(), get_legend_labels(ax)) == ((0, 10), [*previous_labels, "logistic"])
    length, width = ax.lines[-1].get_xydata()[0]
    assert model.coef_ @ [5.8, width, length, 2.0] == pytest.approx(-model.intercept_)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["petal", 1]}, "no input column 'petal'. The columns are 'sepal length"),
        ({"columns": [0, 4]}, "no input column 4"),
        ({"columns": [1, 1]}, "2 different columns"),
        ({"columns": [0, 1], "at": {0: 5}}, "is an axis"),
        ({"at": {0: "long"}}, "is numeric"),
        ({"at": 150}, "a row from 0 to 149"),
        ({"y": [0, 1]}, "150 rows, but y has 2"),
        ({"y": "kind"}, "no column 'kind'"),
    ],
)
def test_invalid_arguments_raise(options, message):
    model = LogisticRegression().fit(IRIS.data, IRIS.target)
    with pytest.raises(ValueError, match=message):
        plot.decision_regions(model, IRIS.data, ax=create_axes(), **options)


def test_unsupported_models_raise():
    with pytest.raises(ValueError, match="not fitted"):
        plot.decision_regions(SVC(), X, y)
    with pytest.raises(TypeError, match="fitted model first"):
        plot.decision_regions(X, y)
    with pytest.raises(ValueError, match="Use tube"):
        plot.decision_regions(SVR().fit(X, y), X, y)
    with pytest.raises(ValueError, match="Use decision_regions"):
        plot.tube(SVC().fit(X, y), X, y)
    with pytest.raises(ValueError, match="precomputed"):
        plot.decision_regions(SVC(kernel="precomputed").fit(X @ X.T, y), X @ X.T, y)


WIDTHS, LENGTHS = IRIS.data.to_numpy()[:, 3:], IRIS.data.to_numpy()[:, 0]


def get_half_widths(ax):
    low, high = (line.get_ydata() for line in ax.lines if line.get_gid() == "margins")
    return (high - low) / 2


@pytest.mark.parametrize(
    ("model", "half_width"),
    [
        (SVR(epsilon=0.5), 0.5),
        (LinearSVR(epsilon=0.5), 0.5),
        (TransformedTargetRegressor(SVR(epsilon=0.5), transformer=StandardScaler()), 0.41265),
    ],
)
def test_tube_is_epsilon_around_the_prediction(model, half_width):
    ax = plot.tube(model.fit(WIDTHS, LENGTHS), WIDTHS, LENGTHS, ax=create_axes())
    curve = get_points(ax, "prediction")
    assert curve[:, 1] == pytest.approx(model.predict(curve[:, :1]))
    assert get_half_widths(ax) == pytest.approx(half_width, rel=1e-4)
    errors, rows = np.abs(LENGTHS - model.predict(WIDTHS)), np.c_[WIDTHS, LENGTHS]
    circled = to_point_set(get_points(ax, "support"))
    assert to_point_set(rows[errors > half_width + 0.01]) <= circled
    assert circled <= to_point_set(rows[errors > half_width - 0.01])


def test_nu_svr_tube_has_the_fitted_epsilon():
    model = NuSVR(nu=0.3, tol=1e-6).fit(WIDTHS, LENGTHS)
    epsilon = get_half_widths(plot.tube(model, WIDTHS, LENGTHS, ax=create_axes()))[0]
    equivalent_svr = svm.SVR(epsilon=epsilon, tol=1e-6).fit(WIDTHS, LENGTHS)
    assert equivalent_svr.predict(WIDTHS) == pytest.approx(model.predict(WIDTHS), abs=1e-3)
    # Only the training set determines epsilon, even if other rows have the same inputs.
    other = plot.tube(model, WIDTHS[::2], model.predict(WIDTHS[::2]) + 0.01, ax=create_axes())
    assert get_legend_labels(other) == ["rows", "prediction"]


def test_tube_selects_the_most_important_column_and_overlay_keeps_it():
    table = IRIS.data
    inputs, target = table.iloc[:, 1:], table.columns[0]
    ax = plot.tube(SVR(kernel="linear").fit(inputs, LENGTHS), table, target, ax=create_axes())
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("petal length (cm)", target)
    model = LinearSVR().fit(inputs, LENGTHS)
    plot.prediction_curve(model, inputs, label="primal", ax=ax)
    length, predicted = ax.lines[-1].get_xydata()[0]
    assert predicted == pytest.approx(model.coef_ @ [3.0, length, 1.3] + model.intercept_[0])


@pytest.mark.parametrize(("row_count", "outlier_count"), [(400, 5), (400, 20), (30, 1)])
def test_outlier_cluster_is_excluded_from_axis_limits(row_count, outlier_count):
    ages = np.random.default_rng(0).uniform(18, 80, (row_count, 1))
    ages[:outlier_count] = 999999
    ax = plot.histograms(ages, ax=create_axes())
    assert ax.get_xlim()[1] < 90
    assert ax.get_title().startswith(f"{outlier_count} outlier")
