"""Clustering with k-means, on the same preprocessing as the models."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from widemargin.core.arrays import Array
from widemargin.core.sampling import sample_stratified
from widemargin.io.dataset import Dataset, FileError
from widemargin.workbench.datasets.loading import Source
from widemargin.workbench.model import Features
from widemargin.workbench.preprocessing.encoders import Categories, Numbers, Words
from widemargin.workbench.preprocessing.encoders.words import NGRAM_PREFIX
from widemargin.workbench.problem import Inputs
from widemargin.workbench.progress import Progress, ignore_progress
from widemargin.workbench.result_tables import build_result_table
from widemargin.workbench.settings import Settings
from widemargin.workbench.unsupervised import load_unlabeled

_SILHOUETTE_SAMPLE_ROWS = 2_000
_CANDIDATE_CLUSTER_COUNTS = range(2, 11)
_MAX_CENTER_WORDS = 5


@dataclass(frozen=True)
class Clusters:
    """`table` has each row's `cluster`, numbered from 1 in order of decreasing size.

    `centres` has a row for each cluster, with each column's mean, most frequent value or most
    distinctive words. `silhouette` ranges from about 0, for overlapping clusters, to 1.
    """

    data: Dataset = field(repr=False)
    table: pd.DataFrame = field(repr=False)
    sizes: tuple[int, ...]
    centres: pd.DataFrame
    silhouette: float
    notes: tuple[str, ...]


def _compute_centers(
    inputs: Inputs, features: Features, means: Array, labels: Array
) -> pd.DataFrame:
    """Return the cluster centers in the units of the input columns. `labels` indexes `means`."""
    columns: dict[str, Any] = {}
    offsets = np.cumsum([encoder.width for encoder in features.encoders])[:-1]
    totals = np.bincount(labels, inputs.weights)
    entries = inputs.weights / totals[labels], (labels, np.arange(len(labels)))
    averaging = sparse.csr_array(entries, shape=(len(means), len(labels)))
    blocks = np.split(means, offsets, axis=1)
    for encoder, block, cells in zip(features.encoders, blocks, inputs.cells, strict=True):
        if isinstance(encoder, Numbers):  # From the cells, as outliers are clipped in `block`.
            values = averaging @ np.where(np.isnan(cells.values), encoder.fill, cells.values)
            columns |= zip(encoder.columns or inputs.data.matrix_columns, values.T, strict=True)
        elif isinstance(encoder, Categories) and encoder.values:
            columns[encoder.columns[0]] = np.array([*encoder.values, "?"])[block.argmax(axis=1)]
        elif isinstance(encoder, Words):
            best = np.argsort(block.mean(axis=0) - block)[:, :_MAX_CENTER_WORDS]
            words = [word.removeprefix(NGRAM_PREFIX) for word in encoder.vocabulary]
            columns[encoder.columns[0]] = [" ".join(words[k] for k in row) for row in best]
    return pd.DataFrame(columns, index=range(1, len(means) + 1))


def cluster(
    data: Source,
    *,
    clusters: int | None = None,
    keep: Sequence[str] = (),
    progress: Progress = ignore_progress,
    **options: Any,
) -> Clusters:
    """Group the rows by scikit-learn's k-means.

    Unless `clusters` is given, it is the number from 2 to 10 with the best silhouette. `options`
    are the fields of `Settings` that concern columns, where `target` names a column to exclude.
    """
    from sklearn.cluster import KMeans
    from sklearn.metrics import pairwise_distances, silhouette_score

    progress(0, "reading")
    settings = Settings.from_options(options)
    if unknown := [*settings.parameters, *options.keys() & {"device"}]:
        raise TypeError(f"cluster() has no option {unknown[0]!r}")
    inputs, features, X = load_unlabeled(data, keep, settings)
    if sparse.issparse(X):  # KMeans requires 32-bit indices.
        X = sparse.csr_array((X.data, *sparse.safely_cast_index_arrays(X)), shape=X.shape)
    distinct_count = len(np.unique(X @ np.random.default_rng(0).random(X.shape[1])))
    if not 1 <= (2 if clusters is None else clusters) <= distinct_count:
        problem = f"its {distinct_count:,} different rows cannot make {clusters} clusters"
        raise FileError(inputs.data.path, f"{problem}; change --clusters")
    rows = sample_stratified(inputs.weights, _SILHOUETTE_SAMPLE_ROWS, settings.seed)
    distances = pairwise_distances(X[rows])

    def fit_kmeans(k: int, indices: Array | slice, start_count: int) -> KMeans:
        kmeans = KMeans(k, n_init=start_count, random_state=settings.seed)
        return kmeans.fit(X[indices], sample_weight=inputs.weights[indices])

    def compute_silhouette(labels: Array) -> float:
        is_defined = 1 < len(np.unique(labels)) < len(labels)
        return silhouette_score(distances, labels, metric="precomputed") if is_defined else np.nan

    notes = list(inputs.notes)
    if clusters is None:
        scores = {}
        for k in (k for k in _CANDIDATE_CLUSTER_COUNTS if k <= min(distinct_count, len(rows) - 1)):
            progress(k / 20, f"trying {k} clusters")
            scores[k] = np.nan_to_num(compute_silhouette(fit_kmeans(k, rows, 3).labels_), nan=-1)
        clusters = max(scores, key=scores.__getitem__)
        notes.append(f"{clusters} clusters have the best silhouette (--clusters changes it).")
    progress(0.5, "clustering")
    kmeans = fit_kmeans(clusters, slice(None), 10 if X.size < 10**6 else 2)
    sizes = np.bincount(kmeans.labels_, minlength=clusters)
    order = np.argsort(-sizes, kind="stable")
    numbers = order.argsort()[kmeans.labels_] + 1
    return Clusters(
        inputs.data,
        build_result_table(inputs.data, keep, {"cluster": numbers}, inputs.rows),
        tuple(sizes[order].tolist()),
        _compute_centers(inputs, features, kmeans.cluster_centers_[order], numbers - 1),
        float(compute_silhouette(numbers[rows])),
        tuple(notes),
    )
