"""Select and tune a model by cross-validation within the training rows.

Each model family starts from a few points on the axes that `tune` uses, and the search hill-climbs
from the best. On large data, a small sample selects each family's best point, and the search
continues on a larger one. This runs inside every outer fold, so it spends its fits on the leading
family, whereas `tune` would search each family in full.
"""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.exceptions import ConvergenceWarning

from widemargin.core.arrays import Array, Matrix
from widemargin.search.hill_climbing import ParameterAxis, Point, climb, to_parameters
from widemargin.workbench.estimators import (
    configure_estimator,
    create_estimator,
    get_display_parameters,
    get_exact_model_names,
    has_parameters,
)
from widemargin.workbench.progress import Progress, create_subtask_progress
from widemargin.workbench.settings import Settings
from widemargin.workbench.splitter import MIN_CLASS_ROWS, Splitter, rescale_sample_weights

_SAMPLE_SIZES = (2_000, 8_000)
_LINEAR_SAMPLE_SIZE = 20_000  # Linear fits are fast, and their best C depends on the row count.
_MIN_ROWS_FOR_THREE_FOLDS = 1_000  # Smaller samples use five.
_MAX_CLASSES_FOR_ALL_FOLDS = 50  # An SVM's cost is quadratic in the classes, so more use one fold.
_MAX_LAPLACIAN_WIDTH = 400  # L1 distances have no fast matrix product.
_MAX_SPARSE_KERNEL_WIDTH = 2_000  # Kernels gain little on text features.
# With more classes, a one-vs-rest linear SVM takes most of the search time and seldom wins.
_MAX_ONE_VS_REST_CLASSES = 5
_STEP = 2  # In exponents of two, so a factor of four.
_MIN_RELATIVE_IMPROVEMENT = 0.01  # Hill climbing stops after a smaller reduction of the loss.
_NEGLIGIBLE_LOSS = 1e-4  # Once one family reaches it, the others are not tuned.
_SEARCH_TOLERANCE = 0.02  # Sufficient to rank candidates. The winner is refitted at full accuracy.


@dataclass(frozen=True)
class Candidate:
    """`score` is the inner folds' accuracy, or the negative MSE on the standardized target."""

    model: str
    parameters: dict[str, Any]
    score: float
    n_rows: int


@dataclass(frozen=True)
class Choice:
    """The selected model's name and estimator, and the candidates of the search, if any."""

    name: str
    estimator: Any
    candidates: tuple[Candidate, ...] = field(default=(), repr=False)

    @property
    def parameters(self) -> dict[str, Any]:
        return get_display_parameters(self.estimator)

    @property
    def cv_results_(self) -> dict[str, list[Any]]:
        """The selected family's candidates on the last sample, as `plot.search_map` takes them."""
        family = self.name, self.parameters.get("kernel")
        members = [c for c in self.candidates if (c.model, c.parameters.get("kernel")) == family]
        members = [c for c in members if c.n_rows == members[-1].n_rows]
        return {
            "params": [c.parameters for c in members],
            "mean_test_score": [c.score for c in members],
        }


class _Family(NamedTuple):
    """An estimator, and an axis for each parameter to tune."""

    name: str
    estimator: BaseEstimator
    axes: list[ParameterAxis]

    def get_start_points(self) -> list[Point]:
        """Return the center of the axes and a few points near it."""
        offsets = [{"C": -1}, {}, {"C": 1}]
        if self.name == "linear-svm" and is_classifier(self.estimator):
            offsets = [{}]  # It is slower than logistic regression and seldom differs from it.
        if getattr(self.estimator, "kernel", None) == "rbf":
            offsets.append({"C": 2, "gamma": -1})  # A wide kernel with weak regularization.
        center = {a.name: a.initial_exponents[len(a.initial_exponents) // 2] for a in self.axes}
        return [
            tuple(exponent + _STEP * offset.get(name, 0) for name, exponent in center.items())
            for offset in offsets
        ]

    def get_parameters(self, point: Point) -> dict[str, float]:
        return to_parameters(self.axes, point, digits=2)


def _create_families(X: Matrix, y: Array, settings: Settings) -> list[_Family]:
    """Return the families to search, simplest first, because ties go to the earliest."""
    # The search modules are imported on use, as they load much of scikit-learn.
    from widemargin.search.parameter_axes import get_parameter_axes

    parameters = settings.parameters
    is_classification = y.dtype.kind != "f"
    names = (
        get_exact_model_names(is_classification)[::-1]
        if settings.model == "auto"
        else [settings.model]
    )
    estimators = {name: create_estimator(name, is_classification, settings) for name in names}
    names = [name for name in names if has_parameters(estimators[name], parameters)] or names[-1:]
    if len(names) > 1 and sparse.issparse(X) and X.shape[1] > _MAX_SPARSE_KERNEL_WIDTH:
        names = [name for name in names if name != "svm"]
    elif len(names) > 2 and y.max() >= _MAX_ONE_VS_REST_CLASSES:
        names.remove("linear-svm")
    families = []
    for name in names:
        variants: list[dict[str, str]] = [{}]
        if name == "svm" and "kernel" not in parameters:
            variants = [{"kernel": "rbf"}]
            if not sparse.issparse(X) and X.shape[1] <= _MAX_LAPLACIAN_WIDTH:
                variants.append({"kernel": "laplacian"})
        elif name == "linear-svm" and not is_classification:  # The score is a squared error too.
            variants = [{"loss": "squared_epsilon_insensitive"}]
        fixed = {*parameters} if name == "svm" else {*parameters, "epsilon"}
        for variant in variants:
            estimator = clone(estimators[name]).set_params(**variant)
            estimator = configure_estimator(estimator, name, parameters)
            axes = get_parameter_axes(estimator, X, None if is_classification else y, 1.0)
            families.append(_Family(name, estimator, [a for a in axes if a.name not in fixed]))
    return families


class _Round:
    """Scores candidates on one sample of the rows, all on the same folds.

    `scores` is keyed by the index of a family and a point on its axes.
    """

    def __init__(
        self,
        families: list[_Family],
        X: Matrix,
        y: Array,
        weights: Array,
        sample_size: int,
        splitter: Splitter,
    ) -> None:
        rows, splitter = splitter.subsample(y, sample_size, MIN_CLASS_ROWS)
        self.families = families
        self.X, self.y = X[rows], y[rows]
        self.weights = rescale_sample_weights(y, weights, rows)
        self.is_classification = y.dtype.kind != "f"
        is_large = len(rows) >= _MIN_ROWS_FOR_THREE_FOLDS
        self.folds = splitter.split_inner(self.y, 3 if is_large else 5)
        if is_large and self.is_classification and y.max() >= _MAX_CLASSES_FOR_ALL_FOLDS:
            self.folds = self.folds[:1]
        self.scores: dict[tuple[int, Point], float] = {}

    def evaluate(self, family_index: int, points: Iterable[Point]) -> None:
        from widemargin.search.grid import GridSearchCV

        family = self.families[family_index]
        keys = [(family_index, point) for point in dict.fromkeys(points)]
        keys = [key for key in keys if key not in self.scores]
        if not keys:
            return
        tolerance = max(family.estimator.tol, _SEARCH_TOLERANCE)
        search = GridSearchCV(
            clone(family.estimator).set_params(tol=tolerance),
            [{name: [v] for name, v in family.get_parameters(point).items()} for _, point in keys],
            scoring="accuracy" if self.is_classification else "neg_mean_squared_error",
            cv=self.folds,
            refit=False,
            error_score="raise",
        )
        weights = {"sample_weight": self.weights} if np.ptp(self.weights) > 1e-9 else {}
        # Only the final fit has to converge.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            search.fit(self.X, self.y, **weights)
        self.scores.update(zip(keys, search.cv_results_["mean_test_score"].round(12), strict=True))

    def find_best(self, family_index: int | None = None) -> tuple[int, Point]:
        keys = (key for key in self.scores if family_index in (None, key[0]))
        return max(keys, key=self.scores.__getitem__)

    def _get_loss(self, family_index: int, point: Point) -> float:
        score = self.scores[family_index, point]
        return 1 - score if self.is_classification else -score

    def climb(self, family_index: int, progress: Progress) -> None:
        leader = self.find_best()
        if leader[0] != family_index and self._get_loss(*leader) < _NEGLIGIBLE_LOSS:
            return
        family = self.families[family_index]

        def evaluate(points: list[Point]) -> None:
            progress(1, f"tuning {family.name}")
            self.evaluate(family_index, points)

        def select_next(current: Point) -> Point | None:
            best = self.find_best(family_index)
            threshold = (1 - _MIN_RELATIVE_IMPROVEMENT) * self._get_loss(family_index, current)
            return best[1] if self._get_loss(*best) < threshold else None

        units = np.eye(len(family.axes), dtype=int)
        moves = [tuple((step * unit).tolist()) for unit in units for step in (-_STEP, _STEP)]
        climb(family.axes, self.find_best(family_index)[1], moves, evaluate, select_next)

    def list_candidates(self) -> list[Candidate]:
        candidates = []
        for (family_index, point), score in self.scores.items():
            family = self.families[family_index]
            kernel = {"kernel": family.estimator.kernel} if family.name == "svm" else {}
            parameters = kernel | family.get_parameters(point)
            candidates.append(Candidate(family.name, parameters, float(score), len(self.y)))
        return candidates


def select_model(
    X: Matrix, y: Array, weights: Array, splitter: Splitter, settings: Settings, progress: Progress
) -> Choice:
    """Return an unfitted estimator for the encoded rows. An integer `y` holds class indices."""
    is_classification = y.dtype.kind != "f"
    if not settings.is_tuned:
        name = settings.model
        estimator = create_estimator(name, is_classification, settings)
        return Choice(name, configure_estimator(estimator, name, settings.parameters))
    families = _create_families(X, y, settings)
    has_kernel = any(family.name == "svm" for family in families)
    sizes = _SAMPLE_SIZES if has_kernel else (_LINEAR_SAMPLE_SIZE,)
    sizes = sizes[-1:] if len(y) <= 2 * sizes[0] else sizes
    start_points = [family.get_start_points() for family in families]
    family_indices = range(len(families))
    candidates = []
    for round_index, size in enumerate(sizes):
        search = _Round(families, X, y, weights, size, splitter)
        if not search.folds:  # No row can be held out.
            return Choice(families[0].name, families[0].estimator)
        round_progress = create_subtask_progress(progress, round_index, len(sizes))
        for index, family in enumerate(families):
            round_progress(index / len(families), f"tuning {family.name}")
            search.evaluate(index, start_points[index])
        # For regression and sparse features, every family's start points can be far from optimal.
        tunes_all = round_index == 0 and (sparse.issparse(X) or not is_classification)
        for index in family_indices if tunes_all else [search.find_best()[0]]:
            search.climb(index, round_progress)
        start_points = [[search.find_best(index)[1]] for index in family_indices]
        candidates += search.list_candidates()
    index, point = search.find_best()
    family = families[index]
    estimator = clone(family.estimator).set_params(**family.get_parameters(point))
    return Choice(family.name, estimator, tuple(candidates))
