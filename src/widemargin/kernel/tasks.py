"""The trainer's input and output: the binary models of a fit, and the samples of each."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from widemargin.core.arrays import Array, Ragged, compute_offsets
from widemargin.kernel.certificate import BinaryModels
from widemargin.kernel.multiclass import ClassPairs


class Samples(NamedTuple):
    """Each model's rows of the Gram matrix, with a sign or target and a weight for each row."""

    rows: Ragged
    labels: Array
    weights: Array

    @classmethod
    def concatenate(cls, samples: list[Samples]) -> Samples:
        rows, labels, weights = zip(*samples, strict=True)
        return cls(Ragged.concatenate(list(rows)), np.concatenate(labels), np.concatenate(weights))


class TrainingResult(NamedTuple):
    """The binary models and, if they were calibrated, a slope and an offset for each."""

    models: BinaryModels
    sigmoids: Array | None = None


@dataclass(frozen=True)
class Task:
    """The training problem of one fit.

    `segments` lists the rows of X with nonzero weight, sorted by class if there are `pairs`, and
    split by class if there are several pairs. The other arrays follow that order. `gram_indices`
    ascend, and skip values if the Gram matrix also serves other folds.
    """

    segments: Ragged
    gram_indices: Array
    labels: Array
    weights: Array
    pairs: ClassPairs | None = None

    @classmethod
    def from_targets(cls, targets: Array, weights: Array) -> Task:
        rows = np.flatnonzero(weights)
        return cls(Ragged.from_single(rows), np.arange(len(rows)), targets[rows], weights[rows])

    @classmethod
    def from_classes(cls, codes: Array, weights: Array) -> Task:
        rows = np.flatnonzero(weights)
        rows = rows[codes[rows].argsort(kind="stable")]
        pairs = ClassPairs(np.bincount(codes[rows], minlength=codes.max() + 1))
        is_binary = len(pairs.sizes) == 1
        segments = (
            Ragged.from_single(rows) if is_binary else Ragged.from_sizes(rows, pairs.class_sizes)
        )
        return cls(segments, np.arange(len(rows)), codes[rows], weights[rows], pairs)

    @property
    def row_indices(self) -> Array:
        return self.segments.values

    @property
    def sizes(self) -> Array:
        """The row count of each binary model."""
        return self.pairs.sizes if self.pairs else np.array([len(self.labels)])

    def get_samples(self, batch: slice) -> Samples:
        if not self.pairs:
            return Samples(Ragged.from_single(self.gram_indices), self.labels, self.weights)
        rows, signs = self.pairs.get_rows(batch)
        gram_rows = rows._replace(values=self.gram_indices[rows.values])
        return Samples(gram_rows, signs, self.weights[rows.values])

    def to_libsvm_layout(self, models: BinaryModels) -> tuple[Array, Array, Array, Array]:
        """Return LIBSVM's `support`, `n_support`, `dual_coef` and `intercepts`."""
        rows = self.gram_indices.searchsorted(models.support.values)
        if not self.pairs:
            n_support = np.array([len(rows)])
            return self.row_indices[rows], n_support, models.coefficients[None], models.intercepts
        support, n_support, dual_coef = self.pairs.to_libsvm_layout(
            models.support._replace(values=rows), models.coefficients
        )
        intercepts = self.pairs.expand_intercepts(models.intercepts)
        return self.row_indices[support], n_support, dual_coef, intercepts


class TaskGroup:
    """Small tasks on one Gram matrix, trained together to amortize the solver's overhead.

    `model_slices` locates each task's models in the result.
    """

    def __init__(self, tasks: list[Task]) -> None:
        self.sizes = np.concatenate([task.sizes for task in tasks])
        self._samples = Samples.concatenate([task.get_samples(slice(None)) for task in tasks])
        offsets = compute_offsets(np.array([len(task.sizes) for task in tasks])).tolist()
        self.model_slices = [slice(start, stop) for start, stop in pairwise(offsets)]

    def get_samples(self, batch: slice) -> Samples:
        rows, labels, weights = self._samples
        offsets = rows.offsets[batch.start : batch.stop + 1]
        span = slice(offsets[0], offsets[-1])
        return Samples(Ragged(rows.values[span], offsets - offsets[0]), labels[span], weights[span])
