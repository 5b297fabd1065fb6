"""Evaluation: metrics against scikit-learn, absence of leakage, and edge-case targets."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import datasets, linear_model, metrics, pipeline, preprocessing, svm

from widemargin import workbench
from widemargin.core.sampling import sample_stratified
from widemargin.workbench.splitter import Splitter
from widemargin.workbench.validation.metrics import compute_class_metrics

EXAMPLES = Path(__file__).parents[2] / "examples"
WINE = datasets.load_wine(as_frame=True).frame.iloc[:, [0, 2, 4, 12, 13]]


def make_blobs(size=60, labels=("ash", "elm"), gap=6.0, seed=0):
    codes, random = np.arange(size) % len(labels), np.random.default_rng(seed)
    x = gap * codes + random.normal(size=size)
    return pd.DataFrame({"x": x, "z": random.normal(size=size), "kind": np.array(labels)[codes]})


def test_classification_metrics_match_scikit_learn():
    result = workbench.evaluate(WINE, model="logistic", folds=4, tol=1e-10)
    held_out, X, y = result.held_out, WINE.iloc[:, :-1].to_numpy(), WINE["target"].to_numpy()
    for fold in range(4):
        oracle = pipeline.make_pipeline(
            preprocessing.StandardScaler(), linear_model.LogisticRegression(tol=1e-10)
        ).fit(X[held_out.folds != fold], y[held_out.folds != fold])
        expected = oracle.predict_proba(X[held_out.folds == fold])
        np.testing.assert_allclose(
            held_out.probabilities[held_out.folds == fold], expected, atol=1e-4
        )

    predicted, probabilities = held_out.predicted, held_out.probabilities
    accuracies = [np.mean((predicted == y)[held_out.folds == fold]) for fold in range(4)]
    assert result.metrics == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(y, predicted),
            "accuracy_std": np.std(accuracies, ddof=1),
            "balanced_accuracy": metrics.balanced_accuracy_score(y, predicted),
            "kappa": metrics.cohen_kappa_score(y, predicted),
            "log_loss": metrics.log_loss(y, probabilities),
        }
    )
    np.testing.assert_array_equal(result.confusion, metrics.confusion_matrix(y, predicted))
    assert result.baseline["accuracy"] == pytest.approx(71 / 178)
    for k, class_result in enumerate(result.classes):
        rates = metrics.precision_recall_fscore_support(y == k, predicted == k, average="binary")[
            :3
        ]
        assert (class_result.precision, class_result.recall, class_result.f1) == pytest.approx(
            rates
        )
        assert class_result.mcc == pytest.approx(metrics.matthews_corrcoef(y == k, predicted == k))
        assert class_result.roc_area == pytest.approx(
            metrics.roc_auc_score(y == k, probabilities[:, k])
        )


def test_regression_metrics_match_scikit_learn():
    train, test = WINE.iloc[::2, :4], WINE.iloc[1::2, :4]
    result = workbench.evaluate(train, test, model="svm", tol=1e-6)
    scaler, y, actual = preprocessing.StandardScaler(), train["proline"], test["proline"]
    oracle = svm.SVR(tol=1e-6).fit(
        scaler.fit_transform(train.iloc[:, :3]), (y - y.mean()) / y.std(ddof=0)
    )
    expected = oracle.predict(scaler.transform(test.iloc[:, :3])) * y.std(ddof=0) + y.mean()
    np.testing.assert_allclose(result.held_out.predicted, expected, rtol=1e-4)
    expected_metrics = {
        "correlation": np.corrcoef(actual, expected)[0, 1],
        "r2": metrics.r2_score(actual, expected),
        "mae": metrics.mean_absolute_error(actual, expected),
        "rmse": metrics.root_mean_squared_error(actual, expected),
        "relative_absolute_error": abs(actual - expected).sum() / abs(actual - y.mean()).sum(),
    }
    assert {name: result.metrics[name] for name in expected_metrics} == pytest.approx(
        expected_metrics, rel=1e-4
    )


def test_held_out_rows_do_not_leak_into_training():
    table = make_blobs(48, gap=1.5).assign(
        note=[f"some words about tree {k % 7}x{k}" for k in range(48)]
    )
    table.loc[::5, "z"] = np.nan
    before = workbench.evaluate(table, target="kind", folds=2).held_out
    probe_row, *others = np.flatnonzero(before.folds == 0)
    table.loc[others, ["x", "z", "note"]] = [1e4, -1e4, "tree tree of another sort 3x"]
    after = workbench.evaluate(table, target="kind", folds=2, text="note").held_out
    np.testing.assert_array_equal(after.probabilities[probe_row], before.probabilities[probe_row])


def test_auto_finds_a_nonlinear_boundary_deterministically():
    X, y = datasets.make_circles(80, noise=0.05, factor=0.4, random_state=0)
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "ring": y})
    first, second = (workbench.evaluate(table, split=0.66) for _ in range(2))
    assert (first.training.choice.name, first.metrics["accuracy"]) == ("svm", 1)
    assert first.training.choice.candidates == second.training.choice.candidates
    np.testing.assert_array_equal(first.held_out.probabilities, second.held_out.probabilities)


def test_auto_chooses_on_samples_and_keeps_given_parameters(monkeypatch):
    monkeypatch.setattr(workbench.model_selection, "_SAMPLE_SIZES", (110, 200))
    monkeypatch.setattr(sys.modules[workbench.train.__module__], "MAX_KERNEL_ROWS", 300)
    training = workbench.train(make_blobs(400), gamma=0.25, kernel="rbf")
    assert {c.n_rows for c in training.choice.candidates} == {110, 200}
    assert training.model.estimator.gamma == 0.25
    assert training.model.estimator.shape_fit_[0] == 300
    assert "a sample of 300 rows" in training.notes[-1]


def test_model_of_noise_gets_a_baseline_warning():
    table = make_blobs(60, ("a", "a", "a", "b"), gap=0)
    assert "does not beat" in workbench.evaluate(table, model="logistic", C=1e-3).warnings[0]
    rare = workbench.evaluate(make_blobs(60, [*"aaaaab"], gap=0), model="logistic", C=1e-3, folds=2)
    assert "--class-weight balanced" in rare.warnings[0]
    assert not workbench.evaluate(make_blobs(), model="logistic", folds=2).warnings


def test_more_folds_than_rows_gives_leave_one_out():
    result = workbench.evaluate(EXAMPLES / "rent.csv", model="svm")
    assert sorted(result.held_out.folds) == [0, 1, 2, 3, 4]
    assert "leave-one-out" in result.method
    assert any("1 row without a target" in note for note in result.notes)
    assert np.ptp(result.model.predict(EXAMPLES / "rent.csv")) > 10_000


@pytest.mark.parametrize("model", ["auto", "svm", "linear-svm", "logistic"])
@pytest.mark.parametrize("labels", ["aaab", "aabbc"])
def test_singleton_class_has_zero_recall(model, labels):
    table = make_blobs(len(labels)).assign(kind=list(labels))
    result = workbench.evaluate(table, model=model)
    assert result.classes[-1].recall == 0
    np.testing.assert_allclose(result.held_out.probabilities.sum(axis=1), 1)


def test_row_weights_act_as_copies(tmp_path):
    table, counts = make_blobs(30, gap=1), np.arange(30) % 4
    head = "@relation r\n@attribute x real\n@attribute z real\n@attribute kind {ash,elm}\n@data\n"
    rows = (
        f"{x},{z},{kind},{{{size}}}\n"
        for (x, z, kind), size in zip(table.values, counts, strict=True)
    )
    (path := tmp_path / "weighted.arff").write_text(head + "".join(rows))
    copies = table.loc[table.index.repeat(counts)]
    weighted, copied = (
        workbench.evaluate(d, d, model="logistic", tol=1e-10) for d in (path, copies)
    )
    np.testing.assert_allclose(
        weighted.model.predict_proba(table), copied.model.predict_proba(table), atol=1e-6
    )
    np.testing.assert_array_equal(weighted.confusion, copied.confusion)


@pytest.mark.parametrize("class_weight", ["balanced", {"B": 9}])
def test_class_weights_favor_the_minority_class(class_weight):
    table = make_blobs(100, ("a",) * 9 + ("b",), gap=0.15)
    unweighted, weighted = (
        workbench.evaluate(table, table, model="svm", class_weight=given).classes[1].recall
        for given in (None, class_weight)
    )
    assert unweighted < 0.3 < 0.7 <= weighted


@pytest.mark.parametrize(
    ("train_labels", "test_labels"),
    [
        (("<=50K", ">50K"), ("<=50K.", " >50K.")),
        (("Yes", "No"), ("YES", "no")),
        ((1, -1), ("1.0", "-1.0")),
        (("1", "many"), ("1.0", "Many")),
        (("Aa", "aa"), ("Aa", "aa")),
        (("won't", "1-5"), ("won\u2019t", "1\u20135")),
    ],
)
def test_labels_match_by_value_in_any_order(tmp_path, train_labels, test_labels):
    make_blobs(labels=train_labels).to_csv(train := tmp_path / "train.csv", index=False)
    test = make_blobs(labels=test_labels, seed=1).iloc[::-1, ::-1].rename(columns=str.upper)
    test.to_csv(path := tmp_path / "test.csv", index=False)
    result = workbench.evaluate(train, path, model="logistic")
    assert result.confusion.tolist() == [[30, 0], [0, 30]]


def test_a_test_file_may_lack_or_add_a_label():
    train, test = make_blobs(labels=("a", "b", "c")), make_blobs(9, ("a", "b", "new"))
    result = workbench.evaluate(train, test, model="svm")
    assert result.labels == ("a", "b", "c", "new")
    assert result.confusion.tolist() == [[3, 0, 0, 0], [0, 3, 0, 0], [0] * 4, [0, 0, 3, 0]]
    with pytest.raises(ValueError, match="none of those trained on"):
        workbench.evaluate(train, make_blobs(), model="svm")


@pytest.mark.parametrize(
    ("values", "is_classification"),
    [
        ([0, 1] * 3, True),
        ([2, 4] * 30, True),
        ([*range(10)] * 6, True),
        ([*range(26)] * 12, True),
        ([100, 200, 300] * 20, True),
        ([0.5, 1.5, 2.25] * 20, False),
        ([25000, 20000, 15000, 35000, 40000], False),
        ([*range(15000, 40000, 2500)] * 6, False),
        (np.random.default_rng(0).geometric(0.1, 300), False),
    ],
)
def test_task_is_inferred_from_a_numeric_target(values, is_classification):
    description = workbench.describe(make_blobs(len(values)).assign(kind=values))
    assert bool(description.classes) == is_classification
    assert any("--task" in note for note in description.notes)


def test_task_can_be_overridden():
    model = workbench.train(WINE, task="regression", model="linear-svm").model
    assert model.predict(WINE).dtype.kind == "f"
    assert set(workbench.train(WINE, model="linear-svm").model.predict(WINE)) == {0, 1, 2}


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        ([f"name{k}" for k in range(60)], {}, "60 values in 60 rows"),
        ("ash", {}, "every row has the target 'ash'"),
        (np.nan, {}, "no row has a target"),
        (np.linspace(0, 1, 60), {"model": "logistic"}, "predicts classes"),
        (np.linspace(0, 1, 60), {"class_weight": "balanced"}, "needs classes"),
        (["ash", "elm"] * 30, {"task": "regression"}, "'ash' is not a finite number"),
        (["ash", "elm"] * 30, {"class_weight": {"oak": 2}}, "names 'oak'"),
        (["ash", "elm"] * 30, {"model": "logistic", "gamma": 1}, "--gamma does not apply"),
        (["ash", "elm"] * 30, {"target": "kinds"}, "did you mean 'kind'"),
        (["ash", "elm"] * 30, {"folds": 3, "split": 0.5}, "only one of"),
    ],
)
def test_invalid_target_or_option_is_rejected(targets, options, message):
    with pytest.raises(ValueError, match=message):
        workbench.evaluate(make_blobs().assign(kind=targets), **options)


def test_target_error_suggests_a_likely_target():
    with pytest.raises(ValueError, match="--target, such as 'kind'"):
        workbench.evaluate(make_blobs().assign(message=[f"text {k}" for k in range(60)]))


def test_compared_models_share_their_folds():
    result = workbench.compare(WINE, models=("svm", "logistic"), folds=3, gamma=0.1)
    svc, logistic = result.evaluations.values()
    np.testing.assert_array_equal(svc.held_out.folds, logistic.held_out.folds)
    assert svc.model.estimator.gamma == 0.1
    assert logistic.metrics == workbench.evaluate(WINE, model="logistic", folds=3).metrics


def test_progress_is_monotonic_and_can_cancel():
    fractions = []
    workbench.evaluate(
        make_blobs(), folds=2, progress=lambda fraction, step: fractions.append(fraction)
    )
    assert fractions == sorted(fractions)
    assert (fractions[0], fractions[-1]) == (0, 1)

    def cancel_when_tuning(fraction, step):
        if "tuning" in step:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        workbench.evaluate(make_blobs(), progress=cancel_when_tuning)


@settings(max_examples=60)
@given(st.lists(st.integers(0, 4), min_size=2, max_size=40), st.integers(2, 12), st.integers(0, 9))
def test_folds_are_a_stratified_partition(labels, fold_count, seed):
    y = np.unique(labels, return_inverse=True)[1]
    folds = Splitter(seed).split(y, fold_count)
    assert sorted(np.concatenate([validation for _, validation in folds])) == [*range(len(y))]
    assert all(
        sorted([*training, *validation]) == [*range(len(y))] for training, validation in folds
    )
    counts = [np.bincount(y[validation], minlength=y.max() + 1) for _, validation in folds]
    assert np.ptp(counts, axis=0).max() <= 1
    assert all(
        set(y[training]) == set(y) for training, _ in Splitter(seed).split_inner(y, fold_count)
    )
    assert set(y[sample_stratified(y, fold_count, seed, min_class_rows=1)]) == set(y)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 4), st.integers(1, 3))))
def test_curve_areas_match_scikit_learn_with_ties_and_weights(rows):
    actual, probabilities, weights = np.array([*rows, (0, 1, 1), (1, 1, 1)]).T
    probabilities = np.c_[1 - probabilities / 4, probabilities / 4]
    held_out = workbench.HeldOut(
        None, None, weights / 2, actual, actual, probabilities, probabilities
    )
    class_result = compute_class_metrics(held_out, ("no", "yes"))[1]
    areas = metrics.roc_auc_score, metrics.average_precision_score
    expected = [area(actual, probabilities[:, 1], sample_weight=weights) for area in areas]
    assert [class_result.roc_area, class_result.pr_area] == pytest.approx(expected)
