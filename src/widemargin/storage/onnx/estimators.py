"""Each estimator's predictions as ONNX operators, from a float64 feature matrix."""

import numpy as np
from numpy.typing import DTypeLike
from sklearn.base import BaseEstimator, is_classifier, is_regressor

from widemargin.core.arrays import Array, to_dense
from widemargin.estimators.classifiers import KernelClassifier
from widemargin.estimators.descent import DescentEstimator
from widemargin.estimators.kernel_base import KernelEstimator
from widemargin.kernel.coupling import MIN_PROBABILITY
from widemargin.kernel.model import get_class_pairs
from widemargin.storage.onnx.graph import Graph, Tensor
from widemargin.storage.onnx.kernels import apply_affine, compute_kernel_decisions


def build_estimator_graph(estimator: BaseEstimator, dtype: DTypeLike) -> Graph:
    """Build a graph with the names and shapes that skl2onnx uses without ZipMap."""
    graph = Graph()
    x = graph.add_input("X", dtype, estimator.n_features_in_).astype(np.float64)
    raw = compute_raw_outputs(graph.assert_finite(x, "X contains NaN or infinity"), estimator)
    if is_regressor(estimator):
        graph.add_output("variable", raw, dtype, 1)
    elif not is_classifier(estimator):
        graph.add_output("label", (raw > 0.0).select(1, -1), np.int64, 1)
        graph.add_output("scores", raw, dtype, 1)
    else:
        class_count = len(estimator.classes_)
        is_ovo = getattr(estimator, "decision_function_shape", None) == "ovo"
        add_label_output(raw, estimator, estimator.classes_)
        if probabilities := compute_probabilities(raw, estimator):
            graph.add_output("probabilities", probabilities, dtype, class_count)
        elif is_ovo and class_count > 2:
            graph.add_output("scores", raw, dtype, len(estimator.intercept_))
        else:
            graph.add_output("scores", _compute_class_scores(raw, estimator), dtype, class_count)
    return graph


def compute_raw_outputs(x: Tensor, estimator: BaseEstimator) -> Tensor:
    """Return a column for each of the estimator's binary models or outputs."""
    if isinstance(estimator, KernelEstimator):
        return compute_kernel_decisions(x, estimator._model, estimator.n_features_in_)
    if isinstance(estimator, DescentEstimator):
        for index, layer in enumerate(zip(estimator.coefs_, estimator.intercepts_, strict=True)):
            x = apply_affine(x.apply("Relu") if index else x, *layer)
        return x
    coef = to_dense(estimator.coef_)
    return apply_affine(x, np.atleast_2d(np.asarray(coef, float)).T, estimator.intercept_)


def add_label_output(raw: Tensor, estimator: BaseEstimator, classes: Array) -> None:
    """Output the entry of `classes` that `estimator.predict` selects."""
    if isinstance(estimator, KernelClassifier) and (len(classes) == 2 or not estimator.break_ties):
        scores = _count_votes(raw > 0.0, len(classes))
    else:
        scores = _compute_class_scores(raw, estimator)
    if classes.dtype.kind in "biuf":
        with np.errstate(invalid="ignore"):
            integers = classes.astype(np.int64)
        labels = integers if integers.tolist() == classes.tolist() else classes.astype(np.float64)
    else:
        labels = classes.astype(str).astype(object)
    indices = scores.apply("ArgMax", axis=1, keepdims=False)  # Ties go to the first, as in NumPy.
    raw.graph.add_output("label", raw.graph.apply("Gather", labels, indices), labels.dtype)


def compute_probabilities(raw: Tensor, estimator: BaseEstimator) -> Tensor | None:
    """Return `predict_proba`, or None if the estimator has no probabilities."""
    if not hasattr(estimator, "predict_proba"):
        return None
    if not isinstance(estimator, KernelClassifier):
        return compute_softmax(raw, estimator)
    sigmoids = estimator._sigmoids
    if not len(sigmoids):
        return None
    if len(estimator.classes_) > 2:
        return _couple_probabilities(raw, sigmoids, estimator._is_present)
    logits = raw * sigmoids[None, :, 0] + sigmoids[:, 1]
    return _apply_expit(raw.graph.concatenate([logits, -logits]))


def compute_softmax(
    raw: Tensor, estimator: BaseEstimator, scale: float = 1.0, offsets: Array | None = None
) -> Tensor:
    """Return softmax(`scale` * class scores + `offsets`)."""
    if len(estimator.classes_) == 2:  # The logit is d, and the scores are -d and d.
        scale = scale / 2
    logits = _compute_class_scores(raw, estimator) * np.full((1, 1), scale)
    return (logits if offsets is None else logits + offsets[None]).apply("Softmax")


def _compute_class_scores(raw: Tensor, estimator: BaseEstimator) -> Tensor:
    """Return `decision_function` with a column for each class: -d and d for two classes."""
    class_count = len(estimator.classes_)
    is_kernel = isinstance(estimator, KernelEstimator)
    if class_count == 2:  # In LIBSVM's signs, a decision is positive for the first class.
        return raw.graph.concatenate([raw, -raw] if is_kernel else [-raw, raw])
    if not is_kernel:
        return raw
    sums = _to_pairwise_matrix(raw, -raw, class_count).sum(2)
    return _count_votes(raw >= 0.0, class_count) + sums / (3.0 * (sums.apply("Abs") + 1.0))


def _count_votes(first_class_wins: Tensor, class_count: int) -> Tensor:
    votes = first_class_wins.astype(np.float64)
    return _to_pairwise_matrix(votes, 1.0 - votes, class_count).sum(2)


def _apply_expit(logits: Tensor) -> Tensor:
    """Apply the logistic function. A runtime's Sigmoid operator may be an approximation."""
    return 1.0 / (1.0 + (-logits).apply("Exp"))


def _to_pairwise_matrix(upper: Tensor, lower: Tensor, class_count: int) -> Tensor:
    """Arrange two [row, pair] tensors as [row, class, other class], with a zero diagonal."""
    first, second = get_class_pairs(class_count)
    pair_count = len(first)
    indices = np.full((class_count, class_count), 2 * pair_count)
    indices[first, second] = np.arange(pair_count)
    indices[second, first] = np.arange(pair_count, 2 * pair_count)
    return upper.graph.concatenate([upper, lower]).apply("Pad", [0, 0, 0, 1]).take(indices)


def _couple_probabilities(decisions: Tensor, sigmoids: Array, is_present: Array) -> Tensor:
    """Combine pairwise probabilities into class probabilities, as `kernel.coupling` does."""
    first, second = get_class_pairs(len(is_present))
    trained_pairs = np.flatnonzero(is_present[first] & is_present[second])
    size = int(is_present.sum())

    def couple_chunk(chunk: Tensor) -> Tensor:
        pairwise = _apply_expit((chunk * sigmoids[:, 0] + sigmoids[:, 1]).take(trained_pairs))
        pairwise = pairwise.apply("Clip", MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        wins = _to_pairwise_matrix(pairwise, 1.0 - pairwise, size)
        losses = _to_pairwise_matrix(1.0 - pairwise, pairwise, size)
        matrix = (wins * wins).sum(1, keepdims=True) * np.eye(size) - wins * losses
        # Gauss-Jordan elimination, against a column of ones. A definite matrix needs no pivoting.
        system = matrix.apply("Pad", [0, 0, 0, 0, 0, 1]) + 1.0
        for step, unit_vector in enumerate(np.eye(size)):
            # ONNX Runtime 1.18 to 1.21 mishandle a Slice and a Gather of one tensor, so use Split.
            pivot, row = system.take([step]).split([1, size - step], axis=2)
            column, remainder = system.split([1, size - step], axis=2)
            system = remainder - (column - unit_vector[:, None]) @ (row / pivot)
        solution = system.reshape(0, size).apply("Max", 1e-300)
        return solution / solution.sum(1, keepdims=True)

    probabilities = decisions.graph.map_chunks(decisions, 8 * size**2, couple_chunk)
    indices = np.where(is_present, is_present.cumsum() - 1, size)  # Absent classes get zero.
    return probabilities.apply("Pad", [0, 0, 0, 1]).take(indices)
