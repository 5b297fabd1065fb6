"""The public functions: `train`, `evaluate` and `graph`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from numpy.typing import DTypeLike
from sklearn.utils import check_random_state

from widemargin.core.arrays import Array
from widemargin.core.monitor import Monitor
from widemargin.core.sklearn_compat import HasMethods, Interval, StrOptions, validate_params
from widemargin.descent.data import BatchLoader, HostData, PyTree
from widemargin.descent.engine import EVALUATION_BATCH_SIZE, Engine
from widemargin.descent.loop import TrainingLoop
from widemargin.descent.program import OPTIMIZERS, Function

_DEFAULT_LEARNING_RATES = {"sgd": 0.01, "momentum": 0.01, "adam": 0.001}
_DEFAULT_STEP_COUNT = 1000
_MIN_VALIDATION_INTERVAL = 10  # In steps. One full-batch step changes the cost too little.


@dataclass(frozen=True, eq=False)
class Training:
    """The result of `train`. Pass it as `variables` to resume.

    Attributes
    ----------
    variables : pytree
        The final variables, or the best ones if `reason` is "validation".
    reason : {"steps", "epochs", "tolerance", "validation", "max_time"}
        The stopping criterion that was met.
    steps : int
        The number of steps taken, including those of resumed runs.
    history : dict of arrays
        "cost"[k] and "accuracy"[k] are for the variables after k steps, on the next step's batch.
        A validation set adds "validation_step", "validation_cost" and "validation_accuracy".
        Accuracies are omitted if the targets are not class labels.
    snapshots : dict
        The variables after each requested step that was reached.
    checkpoint : dict
        The remaining state for resuming, as numbers and NumPy arrays.
    """

    variables: PyTree = field(repr=False)
    reason: str
    steps: int
    history: dict[str, Array] = field(repr=False)
    snapshots: dict[int, PyTree] = field(repr=False)
    checkpoint: dict[str, Any] = field(repr=False)


class Evaluation(NamedTuple):
    """The mean cost over all rows, and the accuracy (None if the targets are not class labels)."""

    cost: float
    accuracy: float | None


def _resolve_dtype(dtype: DTypeLike | None, *datasets: HostData | None) -> np.dtype[Any]:
    if dtype is None:
        use_float64 = jax.config.jax_enable_x64 or any(d and d.needs_float64() for d in datasets)
        return np.dtype(np.float64 if use_float64 else np.float32)
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32, float64 or None; got {dtype!r}.")
    return np.dtype(dtype)


def _parse_snapshot_steps(snapshots: Iterable[int] | int) -> list[int]:
    steps = list(snapshots) if isinstance(snapshots, Iterable) else [snapshots]
    for step in steps:
        if not isinstance(step, Real) or step < 0 or step % 1:
            raise ValueError(f"snapshots must contain non-negative integers; got {step!r}.")
    return sorted(map(int, steps))


def _to_training(source: PyTree | Training) -> Training:
    return source if isinstance(source, Training) else Training(source, "", 0, {}, {}, {})


@validate_params(
    {
        "model": [callable],
        "cost": [callable],
        "optimizer": [StrOptions(set(OPTIMIZERS)), HasMethods(["init", "update"])],
        "learning_rate": [Interval(Real, 0, None, closed="neither"), callable, None],
        "steps": [Interval(Integral, 0, None, closed="left"), None],
        "epochs": [Interval(Integral, 0, None, closed="left"), None],
        "batch_size": [Interval(Integral, 1, None, closed="left"), None],
        "tol": [Interval(Real, 0, None, closed="left"), None],
        "validate_every": [Interval(Integral, 1, None, closed="left"), None],
        "patience": [Interval(Integral, 1, None, closed="left"), None],
        "penalty": [callable, None],
        "accuracy": [StrOptions({"auto"}), callable, None],
        "random_state": ["random_state"],
        "max_time": [Interval(Real, 0, None, closed="right"), None],
    },
    prefer_skip_nested_validation=True,
)
def train(
    variables: PyTree | Training,
    model: Function,
    cost: Function,
    data: tuple[PyTree, ...],
    optimizer: str | optax.GradientTransformation = "sgd",
    *,
    learning_rate: float | Callable[[Array], Array | float] | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    shuffle: bool = True,
    tol: float | None = None,
    validation: tuple[PyTree, ...] | None = None,
    validate_every: int | None = None,
    patience: int | None = 10,
    snapshots: Iterable[int] | int = (),
    penalty: Function | None = None,
    accuracy: Function | str | None = "auto",
    dtype: DTypeLike | None = None,
    random_state: int | np.random.RandomState | None = 0,
    max_time: float | None = None,
    verbose: bool | int | str = False,
) -> Training:
    """Minimize mean(cost(model(variables, inputs), targets)) + penalty(variables).

    Parameters
    ----------
    variables : pytree or Training
        The initial values (not modified), whose floats are trained, or a result to resume.
    model : callable
        `model(variables, inputs)` returns a batch's outputs. A parameter named `key` receives a
        new PRNG key at each step, and None during evaluation.
    cost : callable
        `cost(outputs, targets)` returns one cost per row, or one for the batch.
    data : (inputs, targets) or (inputs, targets, weights)
        Arrays, DataFrames or SciPy sparse matrices, or dicts or tuples of them.
    optimizer : {"sgd", "momentum", "adam"} or an Optax optimizer, default="sgd"
    learning_rate : float or callable, optional
        For a named optimizer only: 0.01 by default, or 0.001 for "adam". A callable is a schedule
        that maps an array of step numbers to learning rates.
    steps, epochs : int, optional
        The number to add in this run; the smaller limit applies. The default is 1,000 steps.
    batch_size : int, optional
        Rows per step; all rows by default. An epoch's last batch wraps around to this size.
    shuffle : bool, default=True
        Whether to shuffle the rows for each epoch. Otherwise the batches cycle through the rows.
    tol : float, optional
        Stop when the mean costs of two consecutive epochs differ by less than `tol`.
    validation : same format as `data`, optional
        Held-out rows for early stopping.
    validate_every : int, optional
        Steps between validations. The default is one epoch, but at least 10 steps.
    patience : int or None, default=10
        Stop after this many validations without a lower cost. None disables early stopping.
    snapshots : int or iterable of int
        The step numbers after which to save a copy of the variables.
    penalty : callable, optional
        The regularization term: `penalty(variables)` is added to the training cost.
    accuracy : "auto", callable or None, default="auto"
        `accuracy(outputs, targets)`. "auto" reports accuracy if the targets are class labels.
    dtype : float32 or float64, optional
        float32 by default, unless that would lose the differences between the data's values.
    random_state : int, RandomState or None, default=0
        Seeds the shuffling and the model's PRNG keys. A resumed run keeps its seed.
    max_time : float, optional
        The time limit in seconds.
    verbose : bool or str, default=False
        Whether to show live progress. A string sets its title.

    Raises
    ------
    DivergenceError
        If the cost becomes NaN or grows without bound.
    """
    previous = _to_training(variables)
    checkpoint = previous.checkpoint
    snapshot_steps = _parse_snapshot_steps(snapshots)
    train_data = HostData(data)
    validation_data = None if validation is None else HostData(validation, "validation")
    if not dtype and checkpoint.get("dtype") == "float64":
        dtype = np.float64
    dtype = _resolve_dtype(dtype, train_data, validation_data)
    if isinstance(optimizer, str):
        learning_rate = learning_rate or _DEFAULT_LEARNING_RATES[optimizer]
        optimizer = OPTIMIZERS[optimizer]
    elif learning_rate is not None:
        raise ValueError("An Optax optimizer has its own learning rate; omit learning_rate.")
    schedule = learning_rate if callable(learning_rate) else lambda _: learning_rate or 1.0
    seed = checkpoint["seed"] if checkpoint else check_random_state(random_state).randint(2**31 - 1)
    batch_size = min(batch_size or train_data.row_count, train_data.row_count)
    layout = [train_data.row_count, batch_size]  # If it changes, a new epoch starts.
    origin = checkpoint["origin"] if checkpoint.get("layout") == layout else previous.steps
    title = verbose if isinstance(verbose, str) else "descent"

    # `enable_x64` is thread-local, and applies only within this block.
    with jax.enable_x64(dtype == np.float64), Monitor(title, max_time, bool(verbose)) as monitor:
        loader = BatchLoader(train_data, batch_size, dtype, seed if shuffle else None, origin)
        engine = Engine(previous.variables, (model, cost, penalty, accuracy), loader, optimizer)
        limits = [] if steps is None else [(steps, "steps")]
        if epochs is not None:
            limits.append((epochs * loader.steps_per_epoch, "epochs"))
        step_count, limit_name = min(limits, default=(_DEFAULT_STEP_COUNT, "steps"))
        validation_loader = None
        if validation_data:
            validation_loader = BatchLoader(validation_data, EVALUATION_BATCH_SIZE, dtype)
            engine.trace(validation_loader)
        loop = TrainingLoop(
            engine,
            checkpoint,
            seed,
            previous.steps + int(step_count),
            schedule,
            tol,
            snapshot_steps,
            validation_loader,
            validate_every or max(loader.steps_per_epoch, _MIN_VALIDATION_INTERVAL),
            patience,
        )
        reason = loop.run(monitor) or limit_name
        return Training(
            engine.to_variables(loop.best_arrays if reason == "validation" else loop.state.arrays),
            reason,
            loop.step,
            loop.get_history(),
            previous.snapshots | loop.snapshots,
            loop.get_checkpoint() | {"dtype": dtype.name, "layout": layout, "origin": origin},
        )


def evaluate(
    variables: PyTree | Training,
    model: Function,
    cost: Function,
    data: tuple[PyTree, ...],
    *,
    accuracy: Function | str | None = "auto",
    dtype: DTypeLike | None = None,
) -> Evaluation:
    """Return the mean cost and accuracy of `variables` over all of `data`, computed in batches."""
    host_data = HostData(data)
    dtype = _resolve_dtype(dtype, host_data)
    with jax.enable_x64(dtype == np.float64):
        loader = BatchLoader(host_data, EVALUATION_BATCH_SIZE, dtype)
        engine = Engine(_to_training(variables).variables, (model, cost, None, accuracy), loader)
        mean_cost, mean_accuracy = engine.evaluate(engine.arrays, loader)
    return Evaluation(mean_cost, None if np.isnan(mean_accuracy) else mean_accuracy)


def graph(
    variables: PyTree | Training,
    model: Function,
    cost: Function,
    data: tuple[PyTree, ...],
    *,
    batch_size: int | None = None,
    penalty: Function | None = None,
    gradient: bool = False,
) -> str:
    """Return the computation graph (jaxpr) of one batch's cost, and optionally its gradient."""
    host_data = HostData(data)
    loader = BatchLoader(host_data, batch_size or host_data.row_count, np.float32)
    engine = Engine(_to_training(variables).variables, (model, cost, penalty, None), loader)
    return engine.format_jaxpr(gradient)
