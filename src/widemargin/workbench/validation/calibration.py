"""Fit a classifier whose probabilities are calibrated to the observed class frequencies."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize, special
from sklearn.base import BaseEstimator, clone

from widemargin.core.arrays import Array, compute_offsets, split_rows
from widemargin.workbench.model import compute_class_scores
from widemargin.workbench.problem import RowEncoder
from widemargin.workbench.splitter import Splitter

_FOLD_COUNT = 5
_MIN_HELD_OUT_ROWS = 5_000  # Folds are added until this many rows are held out.
_CHUNK_DECISION_COUNT = 2**24
_SHARPNESS_RANGE = (1e-3, 1e3)


class Calibration(NamedTuple):
    """The `Model` fields of these names. None leaves the estimator's own probabilities."""

    sharpness: float | None = None
    class_offsets: Array | None = None


def _score_classes(
    estimator: BaseEstimator, encode_rows: RowEncoder, y: Array, rows: Array
) -> Array:
    return compute_class_scores(estimator, encode_rows(rows))


def _index_pairs(class_count: int) -> Array:
    """Return the one-vs-one column of each class (row) and rival (column). The diagonal is -1."""
    first, second = np.triu_indices(class_count, 1)
    indices = np.full((class_count, class_count), -1)
    indices[first, second] = indices[second, first] = np.arange(len(first))
    return indices


def _score_pairs(estimator: BaseEstimator, encode_rows: RowEncoder, y: Array, rows: Array) -> Array:
    """Return each row's decision against each rival, positive for the pair's first class."""
    class_count = len(estimator.classes_)
    columns = _index_pairs(class_count)
    chunks = []
    estimator.set_params(decision_function_shape="ovo")
    for chunk in split_rows(len(rows), class_count**2 / 2, _CHUNK_DECISION_COUNT):
        decisions = np.asarray(estimator.decision_function(encode_rows(rows[chunk])))
        decisions = -decisions[:, None] if class_count == 2 else decisions
        chunks.append(np.take_along_axis(decisions, columns[y[rows[chunk]]], axis=1))
    return np.vstack(chunks)


def _predict_held_out(
    estimator: BaseEstimator,
    encode_rows: RowEncoder,
    y: Array,
    weights: Array,
    splitter: Splitter,
    score: Callable[[BaseEstimator, RowEncoder, Array, Array], Array],
) -> tuple[Array, Array]:
    """Return held-out rows and their scores. There are none if no row can be held out."""
    fold_count = math.ceil(_MIN_HELD_OUT_ROWS * _FOLD_COUNT / len(y))
    rows, scores = [y[:0]], [np.empty((0, y.max() + 1))]
    for training, validation in splitter.split_inner(y, _FOLD_COUNT)[:fold_count]:
        fitted = clone(estimator)
        fitted.fit(encode_rows(training), y[training], sample_weight=weights[training])
        rows.append(validation)
        scores.append(score(fitted, encode_rows, y, validation))
    return np.concatenate(rows), np.vstack(scores)


def _fit_pairwise_sigmoids(decisions: Array, y: Array, weights: Array) -> Array:
    """Return Platt's sigmoid for each pair of classes, from the output of `_score_pairs`."""
    from widemargin.kernel.calibration import fit_sigmoids  # It loads the kernel solver.

    classes = np.arange(decisions.shape[1])
    # A class that was never held out counts as one row on its margins.
    absent = np.setdiff1d(classes, y)
    y, weights = np.append(y, absent), np.append(weights, np.ones(len(absent)))
    signs = np.sign(classes - y[:, None]).astype(np.float64)
    decisions = np.vstack([decisions, signs[len(decisions) :]])
    pairs = _index_pairs(len(classes))[y].ravel()
    order = pairs.argsort(kind="stable")[len(y) :]  # Without the diagonal.
    offsets = compute_offsets(np.bincount(pairs[order]))
    sigmoids = np.zeros((len(offsets) - 1, 2))
    examples = decisions.ravel()[order], signs.ravel()[order], weights[order // len(classes)]
    fit_sigmoids(offsets, *examples, 1 / (len(classes) - 1), sigmoids)
    return sigmoids


def _fit_sharpness(scores: Array, y: Array, weights: Array) -> float:
    """Return the factor that maximizes the likelihood of the softmax of `scores`."""
    smoothing = 1 / (len(y) + 2)  # As in Platt's method, so that a few rows give no certainty.
    expected = (1 - smoothing) * scores[np.arange(len(y)), y] + smoothing * scores.mean(axis=1)

    def compute_loss(log_sharpness: float) -> float:
        sharpness = np.exp(log_sharpness)
        return weights @ (special.logsumexp(sharpness * scores, axis=1) - sharpness * expected)

    return float(np.exp(optimize.fminbound(compute_loss, *np.log(_SHARPNESS_RANGE), xtol=1e-3)))


def _fit_softmax(scores: Array, y: Array, weights: Array, priors: Array) -> Calibration:
    """Maximize the likelihood of softmax(sharpness * scores + class_offsets).

    At the optimum each class's mean probability equals its fraction of the rows. The targets are
    smoothed toward the `priors`, which keeps the optimum finite on separable scores.
    """
    weights = weights / weights.sum()
    smoothing = 2 / (len(y) + 2)
    center = weights @ scores
    scale = max(float(np.sqrt(weights @ (scores - center) ** 2).max()), 1e-6)
    scores = (scores - center) / scale
    targets = np.tile(smoothing * priors, (len(y), 1))
    targets[np.arange(len(y)), y] += 1 - smoothing

    def compute_loss_and_gradient(parameters: Array) -> tuple[float, Array]:
        logs = special.log_softmax(parameters[0] * scores + parameters[1:], axis=1)
        residuals = weights[:, None] * (np.exp(logs) - targets)
        gradient = np.append(np.vdot(residuals, scores), residuals.sum(axis=0))
        return -weights @ np.sum(targets * logs, axis=1), gradient

    solution = optimize.minimize(
        compute_loss_and_gradient,
        np.append(1.0, np.log(priors)),
        jac=True,
        method="L-BFGS-B",
        bounds=[_SHARPNESS_RANGE, *[(None, None)] * len(priors)],
        options={"ftol": 1e-12, "gtol": 1e-8},
    ).x
    sharpness = float(solution[0] / scale)
    return Calibration(sharpness, solution[1:] - sharpness * center)


def fit_classifier(
    estimator: BaseEstimator,
    encode_rows: RowEncoder,
    y: Array,
    weights: Array,
    class_weights: Array,
    splitter: Splitter,
) -> Calibration:
    """Fit `estimator`, and return its calibration. `weights` include the `class_weights`."""
    is_weighted = np.ptp(class_weights) > 0
    is_shuffled = splitter.strategy == "shuffle"
    is_kernel = hasattr(estimator, "probability")
    if is_kernel:  # An SVC calibrates itself on shuffled folds, with its kernel cache still warm.
        estimator.set_params(probability=bool(is_shuffled and not is_weighted))
    estimator.fit(encode_rows(np.arange(len(y))), y, sample_weight=weights)
    if hasattr(estimator, "predict_proba") and not is_weighted:
        return Calibration()
    score = _score_pairs if is_kernel else _score_classes
    rows, scores = _predict_held_out(estimator, encode_rows, y, weights, splitter, score)
    weights = weights / class_weights[y]
    priors = np.bincount(y, weights) / weights.sum()
    held_out = scores, y[rows], weights[rows]
    if is_kernel:
        estimator.set_params(probability=True)._sigmoids = _fit_pairwise_sigmoids(*held_out)
        return Calibration()
    if not len(rows):
        return Calibration(1.0, -np.log(class_weights) if is_weighted else None)
    if is_shuffled and not is_weighted:
        return Calibration(_fit_sharpness(*held_out))
    return _fit_softmax(*held_out, priors)
