"""Hyperparameter search without a grid: coarse on a sample of the rows, then finer on more."""

from __future__ import annotations

import warnings
from itertools import product
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn import get_config, model_selection
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.utils import check_random_state

from widemargin.core.arrays import Array
from widemargin.core.monitor import Monitor
from widemargin.core.sampling import order_stratified
from widemargin.core.sklearn_compat import Interval, count_samples
from widemargin.estimators.inputs import validate_features, validate_targets, validate_weights
from widemargin.search.base import BaseSharedSearchCV
from widemargin.search.hill_climbing import ParameterAxis, Point, climb, to_parameters
from widemargin.search.parameter_axes import get_parameter_axes
from widemargin.search.paths import get_final_step, is_supported
from widemargin.search.runner import Runner, SplitResult

_FOLD_COUNT = 5
_INITIAL_SAMPLE_ROWS = 1500
_SAMPLE_GROWTH_FACTOR = 4
_MIN_CLASS_ROWS = 30
_MIN_SPLIT_ROWS = 10  # On each side of each split.
_MAX_KERNEL_ROWS = 20_000
_MAX_LINEAR_ROWS = 200_000
_COARSE_STEP = 2
_FINE_STEP = 1
_NEIGHBOR_WEIGHT = 1e-6  # Only large enough to break ties toward the middle of a plateau.
_MAX_REFIT_TIME_FRACTION = 0.5
_MIN_REFIT_SECONDS = 0.5


class _Round:
    """The points evaluated on one sample of the rows."""

    def __init__(self, runner: Runner, axes: list[ParameterAxis], prefix: str) -> None:
        self.runner = runner
        self.row_count = count_samples(runner.X)
        self.outcomes: dict[Point, list[SplitResult]] = {}
        self._axes = axes
        self._prefix = prefix

    def get_parameters(self, point: Point) -> dict[str, float]:
        parameters = to_parameters(self._axes, point, digits=3)
        return {self._prefix + name: value for name, value in parameters.items()}

    def evaluate(self, points: list[Point]) -> None:
        points = [point for point in points if point not in self.outcomes]
        for index, outcomes in self.runner.run(list(map(self.get_parameters, points))).items():
            self.outcomes[points[index]] = outcomes

    @property
    def best(self) -> Point:
        points = np.array(list(self.outcomes))
        scores = [[fold["test_scores"] for fold in folds] for folds in self.outcomes.values()]
        means = np.mean(scores, axis=1)
        means[np.isnan(means)] = np.nanmin(means, initial=0) * 2 - 1
        weights = np.exp(-((points[:, None] - points) ** 2).sum(axis=2) / 8)
        smoothed = weights @ means / weights.sum(axis=1)
        return list(self.outcomes)[int((means + _NEIGHBOR_WEIGHT * smoothed).argmax())]

    def climb(self, start: Point, step: int) -> None:
        """Evaluate the neighbors of the best point until none of them is better."""
        moves = [
            move
            for move in product((0, -step, step), repeat=len(start))
            # C and gamma trade off along a ridge, so they also move in opposite directions.
            if np.count_nonzero(move) <= 1 or (sum(move[:2]) == 0 and not any(move[2:]))
        ]
        climb(self._axes, start, moves, self.evaluate, self._select_next)

    def _select_next(self, current: Point) -> Point | None:
        return self.best if self.outcomes and self.best != current else None


def _select_sample(order: Array, size: int, splits: list[tuple[Array, Array]]) -> Array:
    """Return the first `size` rows of `order`, plus a few on each side of each split."""
    ranks = order.argsort()
    split_minimums = (np.sort(ranks[side])[:_MIN_SPLIT_ROWS] for split in splits for side in split)
    return np.unique(order[np.concatenate([np.arange(size), *split_minimums])])


def _compute_sample_sizes(row_count: int, class_count: int, max_rows: int) -> list[int]:
    initial_size = max(_INITIAL_SAMPLE_ROWS, 2 * _MIN_CLASS_ROWS * class_count)
    sizes = [min(row_count, max(max_rows, initial_size))]
    while sizes[0] > 1.5 * initial_size:
        sizes.insert(0, max(sizes[0] // _SAMPLE_GROWTH_FACTOR, initial_size))
    return sizes


class TunedSearchCV(BaseSharedSearchCV):
    """The search that `tune` returns. `fit` repeats it on other data."""

    _parameter_constraints = {
        **BaseSharedSearchCV._parameter_constraints,
        "scoring": [str, callable, None],
        "refit": ["boolean"],
        "max_time": [Interval(Real, 0, None, closed="right"), None],
        "random_state": ["random_state"],
    }

    def __init__(
        self,
        estimator: Any,
        *,
        scoring: Any = None,
        cv: Any = None,
        max_time: float | None = None,
        refit: bool = True,
        random_state: Any = 0,
        verbose: bool | int = False,
    ) -> None:
        super().__init__(
            estimator,
            scoring=scoring,
            cv=cv,
            refit=refit,
            verbose=verbose,
            return_train_score=False,
        )
        self.max_time = max_time
        self.random_state = random_state

    def _create_splits(self, X: Any, y: Any, params: dict[str, Any]) -> list[tuple[Array, Array]]:
        """Return shuffled folds, as many as the data allows, unless `cv` is a splitter."""
        if not is_supported(last := get_final_step(self.estimator)[1]):
            raise TypeError(
                f"tune needs one of widemargin's SVMs or its LogisticRegression, bare or at the "
                f"end of a Pipeline; got {type(last).__module__}.{type(last).__name__}."
            )
        if self.cv is not None and not isinstance(self.cv, Integral):
            return super()._create_splits(X, y, params)
        groups = params.get("groups")
        max_folds = count_samples(X) // 2  # R2 needs two test rows.
        splitter_class = model_selection.KFold if groups is None else model_selection.GroupKFold
        if is_classifier(self):
            max_folds = np.unique(y, return_counts=True)[1].max()
            splitter_classes = model_selection.StratifiedKFold, model_selection.StratifiedGroupKFold
            splitter_class = splitter_classes[groups is not None]
        max_folds = max_folds if groups is None else min(max_folds, len(np.unique(groups)))
        if max_folds < 2:
            raise ValueError("There are too few rows or groups to tune on: it takes two folds.")
        splitter = splitter_class(
            min(self.cv or _FOLD_COUNT, max_folds), shuffle=True, random_state=self.random_state
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The least populated class")
            splits = list(splitter.split(X, y, groups))
        # Holding out a class's only row may leave a single class to train on.
        if is_classifier(self):
            usable = [split for split in splits if len(np.unique(np.asarray(y)[split[0]])) > 1]
            return usable or splits
        return splits

    def _create_runner(self, *arguments: Any) -> Runner:
        """Pass sample weights to the scorer too, which scikit-learn omits for a Pipeline."""
        runner = super()._create_runner(*arguments)
        prefix = get_final_step(self.estimator)[0]
        weights = runner.fit_params.get(prefix + "sample_weight")
        if prefix and weights is not None and runner.split_scorer.reads_predictions_only:
            runner.split_scorer.params = {"sample_weight": weights}
        return runner

    def _create_axes(self, runner: Runner) -> list[ParameterAxis]:
        prefix, last = get_final_step(self.estimator)
        X = runner.load_features()
        weights = runner.fit_params.get(prefix + "sample_weight")
        if prefix and len(self.estimator.steps) > 1:
            X = clone(self.estimator[:-1]).fit_transform(X, runner.y)
        if not callable(getattr(last, "kernel", None)):
            X = validate_features(clone(last), X, reset=True)
        y = validate_targets(last, X, runner.y) if is_regressor(last) else None
        return get_parameter_axes(last, X, y, float(np.mean(validate_weights(weights, X))))

    def _evaluate_candidates(self, runner: Runner) -> dict[str, Any]:
        prefix, last = get_final_step(self.estimator)
        row_count = count_samples(runner.X)
        is_kernel = hasattr(last, "kernel")
        strata = np.zeros(row_count, np.intp)
        if is_classifier(self):
            strata = np.unique(runner.y, return_inverse=True)[1].ravel()
        # The folds may have the same seed, and the same shuffle would draw from one fold only.
        seed = check_random_state(self.random_state).randint(2**31)
        order = order_stratified(strata, seed, _MIN_CLASS_ROWS)
        max_rows = _MAX_KERNEL_ROWS if is_kernel else _MAX_LINEAR_ROWS
        sizes = _compute_sample_sizes(row_count, int(strata.max()) + 1, max_rows)
        rounds: list[_Round] = []
        for size in sizes:
            sample = runner
            if size < row_count:
                sample = runner.restrict_to_rows(_select_sample(order, size, runner.splits))
            runner.monitor.stage = f"{size:,} rows"
            if not rounds:
                axes = self._create_axes(sample)
            current = _Round(sample, axes, prefix)
            if rounds:
                self._reserve_refit_time(current, rounds[-1], row_count, 2 if is_kernel else 1)
                current.climb(rounds[-1].best, _COARSE_STEP if size < sizes[-1] else _FINE_STEP)
                if rounds[-1].best not in current.outcomes:  # Timed out with no comparable score.
                    break
            else:
                self._run_first_round(current, axes, is_last=len(sizes) == 1)
            rounds.append(current)
        return self._rank_results(rounds)

    def _rank_results(self, rounds: list[_Round]) -> dict[str, Any]:
        candidates = [(round_, point) for round_ in rounds for point in round_.outcomes]
        results = self._create_cv_results(
            [round_.get_parameters(point) for round_, point in candidates],
            [round_.outcomes[point] for round_, point in candidates],
            n_rows=[round_.row_count for round_, _ in candidates],
        )
        # Scores on different samples are not comparable, so later rounds rank first.
        is_best = [round_ is rounds[-1] and point == round_.best for round_, point in candidates]
        keys = results["rank_test_score"], ~np.array(is_best), -results["n_rows"]
        results["rank_test_score"] = (np.lexsort(keys).argsort() + 1).astype(np.int32)
        return results

    def _run_first_round(
        self, first_round: _Round, axes: list[ParameterAxis], *, is_last: bool
    ) -> None:
        first_round.runner.reserved_seconds = (
            self._limit_refit_seconds(0.0 if is_last else np.inf) / 2
        )
        first_round.evaluate(list(product(*(axis.initial_exponents for axis in axes))))
        if not first_round.outcomes:  # Evaluate one point even after the timeout.
            first_round.runner.reserved_seconds = -np.inf
            first_round.evaluate([(0,) * len(axes)])
            return
        for step in (_COARSE_STEP, _FINE_STEP) if is_last else (_COARSE_STEP,):
            first_round.climb(first_round.best, step)

    def _limit_refit_seconds(self, estimate: float) -> float:
        if not (self.refit and self.max_time):
            return 0.0
        return min(estimate, _MAX_REFIT_TIME_FRACTION * self.max_time)

    def _reserve_refit_time(
        self, current: _Round, previous: _Round, row_count: int, power: int
    ) -> None:
        seconds = np.mean([outcome["fit_time"] for outcome in previous.outcomes[previous.best]])
        growth = row_count / len(previous.runner.splits[0][0])
        current.runner.reserved_seconds = self._limit_refit_seconds(1.5 * seconds * growth**power)

    def _refit_best_estimator(
        self, X: Any, y: Any, params: dict[str, Any], monitor: Monitor
    ) -> Any:
        best = self._create_best_estimator()
        last = get_final_step(best)[1]
        original_max_time = last.max_time
        if self.max_time:
            min_seconds = max(_MAX_REFIT_TIME_FRACTION * self.max_time, _MIN_REFIT_SECONDS)
            last.max_time = min(
                original_max_time or np.inf, max(monitor.get_remaining_seconds(), min_seconds)
            )
        best.fit(X, y, **params)
        last.max_time = original_max_time
        return best


def tune(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    scoring: Any = None,
    cv: Any = None,
    sample_weight: Any = None,
    groups: Any = None,
    max_time: float | None = None,
    refit: bool = True,
    random_state: Any = 0,
    verbose: bool | int = False,
) -> TunedSearchCV:
    """Find good values of C (or nu), gamma and epsilon by cross-validation, without a grid.

    The search starts from the scales of the data, on a sample if there are many rows, and
    hill-climbs to the best values on successively larger samples.

    Parameters
    ----------
    estimator : one of widemargin's SVMs or its LogisticRegression, bare or ending a Pipeline
        It is not modified. Its other parameters, such as the kernel, are kept.
    scoring : str, callable or None, default=None
        As in scikit-learn; None is accuracy or R2.
    cv : int, splitter or None, default=None
        None is five shuffled folds, stratified by class and grouped by `groups`.
    max_time : float or None, default=None
        Seconds for the search and the refit together. On timeout, the best values so far are used.
    refit : bool, default=True
        Whether to refit on all rows with the best values.
    random_state : int, RandomState or None, default=0
        Seeds the folds and the samples.
    verbose : bool, default=False
        Whether to show live progress.

    Returns
    -------
    A fitted search, which predicts as its `best_estimator_` does. It has `best_params_`,
    `best_score_` and `cv_results_`, whose `n_rows` is the size of each candidate's sample.
    """
    options = {"max_time": max_time, "refit": refit, "random_state": random_state}
    search = TunedSearchCV(estimator, scoring=scoring, cv=cv, verbose=verbose, **options)
    prefix = "" if get_config()["enable_metadata_routing"] else get_final_step(estimator)[0]
    arguments = {prefix + "sample_weight": sample_weight, "groups": groups}
    arguments = {name: value for name, value in arguments.items() if value is not None}
    return search.fit(X, y, **arguments)
