"""Translates an estimator's parameters and validated data into one call of `train`."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import optax
from jax.tree_util import Partial
from sklearn.utils import check_random_state

from widemargin.core.arrays import Array, Matrix
from widemargin.descent import costs, networks
from widemargin.descent.data import check_not_forked, round_up_to_power_of_two
from widemargin.descent.program import Function
from widemargin.descent.scaling import Layers, Moments, Scaling
from widemargin.descent.training import Training, train

# The second derivative that the automatic learning rate assumes: 2 unless listed. These losses have
# bounded gradients and flatten as the fit improves, so less than their worst case is safe.
_LOSS_CURVATURES = {"cross_entropy": 0.25, "hinge": 0.5}
_MAX_SMALL_SIZE = 2**16  # Up to this many values in X, float64 is as fast as float32.
_MIN_PADDED_ROW_COUNT = 64
_MAX_PADDED_ROW_COUNT = 1024
_LOW_NOISE_BATCH_SIZE = 100  # A smaller batch needs a lower learning rate.
_DECAY_STEP_COUNT = 200  # After about this many steps, `partial_fit`'s rate decays as 1 / sqrt.


@dataclass
class NetworkTrainer:
    """An estimator's parameters. A string `loss` names a function in `costs`.

    `steps` is None for `partial_fit`, which runs one epoch.
    """

    title: str
    loss: str | Function
    alpha: float
    optimizer: str | optax.GradientTransformation
    learning_rate: float | str
    batch_size: int | None
    steps: int | None
    tol: float | None
    max_time: float | None
    random_state: int | np.random.RandomState | None
    verbose: bool | int
    epsilon: float = 0.0

    @property
    def _loss_curvature(self) -> float:
        return _LOSS_CURVATURES.get(self.loss, 2.0) if isinstance(self.loss, str) else 2.0

    def _get_loss_function(self) -> Partial:
        function = self.loss if callable(self.loss) else getattr(costs, self.loss)
        if function is costs.epsilon_insensitive:
            return Partial(function, epsilon=np.float64(self.epsilon))
        return Partial(function)

    def _compute_penalty_curvature(self, scaling: Scaling) -> float:
        """Return the penalty's curvature relative to the loss's, before scaling the columns."""
        return self.alpha * scaling.y_scale**2 / scaling.cost_scale / self._loss_curvature

    def _create_scaling(self, y: Array, moments: list[Moments]) -> Scaling:
        scaling = Scaling(*moments[0].compute_center_and_scale())
        if len(moments) == 2:  # Regression: the second entry describes y.
            y_stats = moments[1]
            center, scale = (values[0] for values in y_stats.compute_center_and_scale())
            scale = np.sqrt(y_stats.variance[0]) if y_stats.low < y_stats.high else scale
            cost_scale = scale**2 if self.loss == "squared" else scale
            if callable(self.loss):  # Measure the loss of a residual of one standard deviation.
                shifted = center + scale * np.resize([1, -1], len(y))
                with jax.enable_x64(True):
                    rise = self.loss(np.full_like(y, center), shifted) - self.loss(shifted, shifted)
                cost_scale = np.abs(np.asarray(rise, float)).mean() or scale
            scaling = scaling._replace(y_center=center, y_scale=scale, cost_scale=cost_scale)
        # Otherwise the penalty on a low-variance column would dominate the curvature.
        variance = scaling.scale**2 + self._compute_penalty_curvature(scaling)
        return scaling._replace(scale=np.sqrt(variance))

    def _choose_rate(self, X: Matrix, weights: Array, scaling: Scaling, layers: Layers) -> float:
        """Return the initial learning rate for `learning_rate="auto"`."""
        batch_size = self.batch_size or len(weights)
        damping = 1.0
        if self.steps is None or batch_size < len(weights):  # The gradient is stochastic.
            damping = min(min(batch_size, len(weights)) / _LOW_NOISE_BATCH_SIZE, 1) ** 0.5
        if self.optimizer == "adam":  # Its step size is independent of the gradient's scale.
            max_fan_in = max(len(coefs) for coefs, _ in layers)
            return damping * min(0.03, (0.1 if len(layers) > 1 else 0.3) / np.sqrt(max_fan_in))
        curvature, squared_norm = scaling.estimate_curvature(X, weights, batch_size)
        penalty = self._compute_penalty_curvature(scaling)
        if len(layers) > 1:  # Each layer adds curvature, which grows with the weights.
            width = len(layers[1][0])
            curvature = len(layers) * (curvature + squared_norm * width / (X.shape[1] + width) / 4)
            curvature += max(penalty, self.alpha / scaling.cost_scale / self._loss_curvature)
        rate = damping / (self._loss_curvature * (curvature + penalty / scaling.scale.min() ** 2))
        return rate / 2 if self.optimizer == "momentum" else rate

    def _create_schedule(self, rate: float) -> Function:
        """Decay `rate` to suppress gradient noise: linearly to 0 if `steps` is known."""
        if steps := self.steps:
            return lambda step: rate * (1 - step / steps)
        return lambda step: rate * (1 + step / _DECAY_STEP_COUNT) ** -0.5

    def _pad_data(self, X: Matrix, y: Array, weights: Array) -> tuple[Any, int | None]:
        """Return `data` and `batch_size` for `train`."""
        if callable(self.loss) or len(y) > min(self.batch_size or len(y), _MAX_PADDED_ROW_COUNT):
            return ((X, y, weights) if np.ptp(weights) else (X, y)), self.batch_size
        # Pad a single batch with zero-weight rows, so that similar sizes share compiled code.
        indices = np.arange(max(round_up_to_power_of_two(len(y)), _MIN_PADDED_ROW_COUNT))
        rows = indices % len(y)
        return (X[rows], y[rows], np.where(indices < len(y), weights[rows], 0)), None

    def fit(
        self, data: tuple[Matrix, Array, Array], initial: Layers | list[int], state: dict[str, Any]
    ) -> Training:
        """Train from `initial` layers, or new layers of those widths. Float y means regression.

        `state` is empty or the previous result's `checkpoint`. It is plain data that loads
        without JAX, and its keys are part of the model file format.
        """
        check_not_forked()
        X, y, weights = data if data[2].all() else (array[data[2] > 0] for array in data)
        is_regression = y.dtype.kind == "f"
        row_count = state.get("rows", 0) + len(y)
        total_weight = state.get("weight", 0.0) + float(weights.sum())
        # `train` normalizes weights to mean 1, so the loss carries this chunk's relative weight.
        relative_weight = float(weights.mean() / (total_weight / row_count))
        max_weight = max(state.get("heaviest", 0.0), float(weights.mean()))

        rate: Any = self.learning_rate if isinstance(self.optimizer, str) else None
        rng = check_random_state(self.random_state)
        is_new = not isinstance(initial[0], tuple)
        layers: Any = initial
        layers = networks.init_layers(layers, rng) if is_new else layers
        scaling = None
        moments = []
        if rate == "auto":
            matrices = [X, y[:, None]] if is_regression else [X]
            moments = [Moments.from_data(matrix, weights) for matrix in matrices]
            for index, previous in enumerate(state.get("moments", ())):
                moments[index] = moments[index].merge(Moments(*previous))
            scaling = self._create_scaling(y, moments)
            layers = layers if is_new else scaling.scale_layers(layers)
            rate = self._choose_rate(X, weights, scaling, layers)
            rate = self._create_schedule(rate * total_weight / row_count / max_weight)

        cost_scale = np.float64(scaling.cost_scale if scaling else 1)
        if state:
            log = state["checkpoint"]["record"] * [state["unit"] / cost_scale, 1]
            layers = Training(layers, "", len(log), {}, {}, state["checkpoint"] | {"record": log})
        use_float64 = np.prod(X.shape) <= _MAX_SMALL_SIZE or (scaling and scaling.needs_float64())
        padded_data, batch_size = self._pad_data(X, y, weights)
        loss_scale = cost_scale / relative_weight
        penalty = Partial(networks.compute_l2_penalty, scaling, self.alpha / cost_scale)
        run = inspect.unwrap(train)(  # The estimator has already validated the parameters.
            layers,
            Partial(networks.forward, scaling),
            Partial(networks.compute_scaled_loss, self._get_loss_function(), loss_scale),
            padded_data,
            self.optimizer,
            learning_rate=rate,
            steps=self.steps,
            epochs=1 if self.steps is None else None,
            batch_size=batch_size,
            tol=self.tol / cost_scale if self.tol else None,
            penalty=penalty if self.alpha else None,
            accuracy=None if is_regression else networks.is_correct,
            dtype=np.float64 if use_float64 else None,
            random_state=rng,
            max_time=self.max_time,
            verbose=self.title if self.verbose else False,
        )
        layers = jax.tree.map(lambda array: array.astype(np.float64), run.variables)
        state = {"checkpoint": run.checkpoint, "unit": float(cost_scale), "rows": row_count}
        state |= {"moments": [*map(list, moments)], "weight": total_weight, "heaviest": max_weight}
        return replace(
            run,
            variables=scaling.unscale_layers(layers) if scaling else layers,
            history=run.history | {"cost": run.history["cost"] * cost_scale},
            checkpoint=state,
        )
