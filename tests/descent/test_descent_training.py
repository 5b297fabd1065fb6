"""Tests of `descent.train` against NumPy reference loops and the exact solvers."""

import dataclasses
import os
import pickle
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax_fixtures import disabled_optimizations, persistent_compilation_cache  # noqa: F401
from scipy import sparse, special
from sklearn.exceptions import ConvergenceWarning

from widemargin import LogisticRegression, descent
from widemargin.descent import stopping
from widemargin.descent.data import BatchLoader, HostData

rng = np.random.default_rng(0)
X = rng.normal(size=(120, 4))
scores = X @ [1.0, -2.0, 0.5, 0.0] + 0.3
targets = scores + rng.normal(size=120)
labels = (targets > 0).astype(int)
INITIAL_VARIABLES = {"w": np.zeros(4), "b": 0}


def apply_linear(variables, x):
    return x @ variables["w"] + variables["b"]


def train_classifier(start=INITIAL_VARIABLES, data=(X, labels), **options):
    return descent.train(start, apply_linear, descent.cross_entropy, data, **options)


def train_regressor(start=INITIAL_VARIABLES, data=(X, targets), **options):
    return descent.train(start, apply_linear, descent.squared, data, **options)


def flatten(variables):
    return np.r_[variables["w"], variables["b"]]


def run_reference_descent(batches, rate, momentum=0.0, weights=None):
    """Return the iterates, costs and accuracies of logistic regression, computed in NumPy."""
    design = np.c_[X, np.ones(len(X))]
    weights = np.ones(len(X)) if weights is None else weights
    iterates = [np.zeros(5)]
    metrics = []
    velocity = 0
    for rows in batches:
        z, y, batch_weights = (
            design[rows] @ iterates[-1],
            labels[rows],
            weights[rows] / weights.mean(),
        )
        metrics.append(
            [np.mean(batch_weights * v) for v in (np.logaddexp(0, z) - y * z, (z > 0) == y)]
        )
        velocity = momentum * velocity + (batch_weights * (special.expit(z) - y)) @ design[
            rows
        ] / len(y)
        iterates.append(iterates[-1] - rate * velocity)
    return np.array(iterates), *np.transpose(metrics)


def test_full_batch_steps_match_numpy_and_stop_at_tolerance():
    iterates, costs, accuracies = run_reference_descent([slice(None)] * 400, 0.5)
    steps = np.flatnonzero(np.abs(np.diff(costs)) < 1e-4)[0] + 2
    run = train_classifier(learning_rate=0.5, epochs=400, tol=1e-4, snapshots=[399, 0, 1, 10.0])
    assert (run.reason, run.steps, list(run.snapshots)) == ("tolerance", steps, [0, 1, 10])
    np.testing.assert_allclose(flatten(run.variables), iterates[steps], atol=1e-5)
    np.testing.assert_allclose(run.history["cost"], costs[:steps], atol=1e-6)
    np.testing.assert_allclose(run.history["accuracy"], accuracies[:steps], atol=1e-6)
    for step, variables in run.snapshots.items():
        np.testing.assert_allclose(flatten(variables), iterates[step], atol=1e-6)
    assert not INITIAL_VARIABLES["w"].any()


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.coo_matrix])
def test_weighted_batches_with_momentum_match_numpy(to_matrix):
    weights = np.arange(120) % 4
    iterates, costs, _ = run_reference_descent(
        np.arange(15 * 50).reshape(15, 50) % 120, 0.1, 0.9, weights
    )
    options = {"optimizer": "momentum", "learning_rate": 0.1, "batch_size": 50, "shuffle": False}
    run = train_classifier(data=(to_matrix(X), labels, weights), epochs=5, **options)
    assert (run.reason, run.steps) == ("epochs", 15)
    np.testing.assert_allclose(flatten(run.variables), iterates[-1], atol=1e-5)
    np.testing.assert_allclose(run.history["cost"], costs, atol=1e-5)


def test_sparse_batch_with_long_row_matches_dense():
    dense = np.eye(400, 300)
    dense[350] = 0.1
    start, y = {"w": np.zeros(300), "b": 0.0}, np.arange(400.0) / 400
    runs = [
        train_regressor(start, (x, y), batch_size=4, epochs=1)
        for x in (dense, sparse.csr_array(dense))
    ]
    np.testing.assert_allclose(*(flatten(run.variables) for run in runs), atol=1e-6)


@settings(max_examples=40)
@given(st.integers(2, 40), st.integers(1, 39), st.integers(0, 9), st.sampled_from([None, 3]))
def test_every_epoch_contains_every_row_for_any_chunk_size(row_count, size, origin, seed):
    batches = BatchLoader(
        HostData((np.zeros(row_count),) * 2), min(size, row_count - 1), "f4", seed, origin
    )
    rows = batches.get_rows(origin, 3 * batches.steps_per_epoch)
    assert all(len(set(epoch)) == row_count for epoch in rows.reshape(3, -1))
    assert all(len(set(batch)) == batches.batch_size for batch in rows)
    single_step_rows = [batches.get_rows(origin + step, 1)[0] for step in range(len(rows))]
    np.testing.assert_array_equal(rows, single_step_rows)


def test_line_search_optimizer_reaches_exact_optimum():
    exact = LogisticRegression(C=0.1, tol=1e-12).fit(X, labels)
    run = train_classifier(
        optimizer=optax.lbfgs(linesearch=optax.scale_by_backtracking_linesearch(10)),
        penalty=lambda v: jnp.sum(v["w"] ** 2) / (2 * 0.1 * 120),
        steps=20,
        dtype="float64",
    )
    np.testing.assert_allclose(
        flatten(run.variables), np.r_[exact.coef_[0], exact.intercept_], 1e-5
    )
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("width", [1, 3])
def test_costs_match_formulas(width):
    z, y = np.float32(X[:, :width] * 30), np.arange(120) % max(width, 2)
    one_hot = y[:, None] == (np.arange(3) if width == 3 else 1)
    logits = z if width == 3 else np.c_[0 * z, z]
    residuals = np.abs(z - one_hot)
    expected = [
        special.logsumexp(logits, axis=1) - logits[np.arange(120), y],
        np.maximum(1 - np.where(one_hot, z, -z), 0).sum(axis=1),
    ] * 2 + [np.square(residuals).sum(axis=1), np.maximum(residuals - 0.1, 0).sum(axis=1)]

    @jax.jit
    def compute_costs(z, y, one_hot):
        classification_costs = [
            f(z, t) for t in (y, one_hot) for f in (descent.cross_entropy, descent.hinge)
        ]
        return [
            *classification_costs,
            descent.squared(z, one_hot),
            descent.epsilon_insensitive(z, one_hot),
        ]

    np.testing.assert_allclose(compute_costs(z, y, one_hot), expected, rtol=1e-5, atol=1e-5)
    one_based_costs = compute_costs(z, y + 1, one_hot)[:2]
    np.testing.assert_array_equal(np.isnan(one_based_costs), [y == y.max()] * 2)


def apply_noisy_linear(variables, x, key):
    return apply_linear(variables, x if key is None else x + 0.1 * jax.random.normal(key, x.shape))


def test_resumed_run_equals_single_run():
    def train(start, steps):
        options = {"batch_size": 32, "validation": (X[:30], labels[:30]), "snapshots": [5, 40]}
        return descent.train(
            start,
            apply_noisy_linear,
            descent.cross_entropy,
            (X, labels),
            "adam",
            steps=steps,
            **options,
        )

    single_run = train(INITIAL_VARIABLES, 50)
    resumed_run = train(pickle.loads(pickle.dumps(train(train(INITIAL_VARIABLES, 7), 13))), 30)
    np.testing.assert_equal(vars(resumed_run), vars(single_run))
    assert single_run.history["validation_step"].tolist() == [0, 10, 20, 30, 40, 50]
    with pytest.raises(ValueError, match="same type of optimizer"):
        train_classifier(single_run)


def test_early_stopping_returns_best_variables():
    held_out = np.tile(X, (9, 1)), np.tile(np.where(np.arange(120) % 4, labels, 1 - labels), 9)
    run = train_classifier(learning_rate=0.05, validation=held_out, patience=3)
    costs = run.history["validation_cost"]
    assert run.reason == "validation"
    assert 0 < costs.argmin() == len(costs) - 4
    z = apply_linear(run.variables, held_out[0])
    expected = np.mean(np.logaddexp(0, z) - held_out[1] * z), np.mean((z > 0) == held_out[1])
    assert costs.min() == pytest.approx(expected[0], 1e-5)
    actual = descent.evaluate(run.variables, apply_linear, descent.cross_entropy, held_out)
    assert actual == pytest.approx(expected, 1e-5)


def test_resuming_with_new_validation_data_resets_best_variables():
    first = train_classifier(learning_rate=0.5, validation=(X, labels), steps=100)
    noisy_data = X, np.where(np.arange(120) % 4, 1 - labels, labels)
    second = train_classifier(
        first, noisy_data, learning_rate=0.5, validation=noisy_data, patience=3, steps=300
    )
    assert second.history["validation_cost"][-1] > first.history["validation_cost"].min()
    assert descent.evaluate(second, apply_linear, descent.cross_entropy, noisy_data).accuracy > 0.6


def test_accuracy_supports_probabilities_and_is_omitted_for_regression():
    def predict_probability(variables, x):
        return jax.nn.sigmoid(apply_linear(variables, x["features"]))[:, None]

    def cost(p, y):
        return jnp.mean(-y * jnp.log(p) - (1 - y) * jnp.log(1 - p))

    data = {"features": pd.DataFrame(X)}, labels[:, None].tolist()
    run = descent.train(
        INITIAL_VARIABLES, predict_probability, cost, data, learning_rate=0.5, steps=9
    )
    np.testing.assert_allclose(
        run.history["accuracy"], run_reference_descent([slice(None)] * 9, 0.5)[2], 1e-6
    )
    assert list(train_regressor(steps=2).history) == ["cost"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Module:
    """As in Equinox, every field is a leaf."""

    weights: jax.Array
    columns: jax.Array
    activation: object
    gain: float
    name: str

    def __call__(self, x):
        assert type(self.gain) is float
        return self.gain * self.activation(x[:, self.columns] @ self.weights)


def test_only_the_float_arrays_of_a_module_are_trained():
    start = Module(jnp.zeros(2), jnp.array([1, 0]), jnp.tanh, 2.0, "mine")
    data = X, 2 * np.tanh(X[:, 1] - X[:, 0] / 2)
    end = descent.train(start, Module.__call__, descent.squared, data, learning_rate=0.1).variables
    assert (end.activation, end.gain, end.name) == (jnp.tanh, 2.0, "mine")
    assert isinstance(end.weights, jax.Array)
    np.testing.assert_allclose(end.weights, [1, -0.5], atol=1e-4)


def test_an_nnx_module_keeps_its_batch_statistics():
    # NNX uses private JAX APIs, so Flax 0.12.12 cannot import it under JAX 0.12.2.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    start = nnx.BatchNorm(4, momentum=0.5, rngs=nnx.Rngs(0))
    run = descent.train(start, nnx.BatchNorm.__call__, descent.squared, (X + 5, X), steps=30)
    np.testing.assert_allclose(run.variables.mean[...], X.mean(axis=0) + 5, rtol=1e-5)
    assert not start.mean[...].any()


def test_recompiles_only_when_functions_change(caplog):
    captured = {"gain": 1.0, "shift": np.zeros(4)}

    def model(variables, x):
        return captured["gain"] * apply_linear(variables, x + captured["shift"])

    def compute_first_cost(row_count=120, **options):
        start, data = {"w": np.ones(4), "b": 0}, (X[:row_count], 0 * targets[:row_count] + 0.5)
        options |= {"batch_size": 10, "shuffle": False}
        return descent.train(start, model, descent.squared, data, **options).history["cost"][0]

    compute_first_cost()
    with jax.log_compiles():
        compute_first_cost(100, learning_rate=0.003, steps=77, tol=1e-3)
    assert "Compiling" not in caplog.text
    for change in ({"gain": 0.5}, {"shift": np.full(4, 0.25)}):
        captured |= change
        outputs = captured["gain"] * (X[:10] + captured["shift"]).sum(axis=1)
        assert compute_first_cost(steps=1) == pytest.approx(np.mean((outputs - 0.5) ** 2), 1e-5)


@pytest.mark.parametrize("timestamps", [1.7e9 + X[:, 0], 1_700_000_000_000 + np.arange(120) % 3])
def test_large_offset_selects_float64(timestamps):
    origin = float(timestamps[0])
    data = timestamps, 3.0 * (timestamps - timestamps[0])
    run = descent.train(0.0, lambda w, x: w * (x - origin), descent.squared, data, steps=2000)
    assert run.variables == pytest.approx(3, 1e-9)
    assert jnp.zeros(1).dtype == np.float32


def test_graph_contains_model_and_optional_gradient():
    problem = (
        INITIAL_VARIABLES,
        lambda v, x: jnp.sin(apply_linear(v, x)),
        descent.squared,
        (X, targets),
    )
    forward, both = (descent.graph(*problem, batch_size=7, gradient=g) for g in (False, True))
    assert all(word in forward for word in ("f32[7,4]", "dot_general", " sin "))
    assert " cos " in both
    assert " cos " not in forward


# Divergence


@pytest.mark.parametrize(("rate_factor", "steps"), [(3, 1000), (3, 6), (1.005, 1000)])
def test_divergence_error_reports_step(rate_factor, steps):
    design = np.c_[X, np.ones(120)]
    rate = rate_factor / np.linalg.eigvalsh(design.T @ design / 120)[-1]
    weights = np.zeros(5)
    costs = []
    for _ in range(min(steps, 300 if rate_factor < 2 else 20)):
        errors = design @ weights - targets
        costs.append(np.mean(errors**2))
        weights -= rate * 2 * errors @ design / 120
    expected = np.flatnonzero(np.array(costs) > costs[0] * (1000 if rate_factor > 2 else 2))[0]
    with pytest.raises(
        descent.DivergenceError, match=f"at step {expected}:.*smaller learning rate"
    ):
        train_regressor(learning_rate=rate, steps=steps)


def test_nan_error_reports_step_and_cause():
    def train(start, data=(X, X), steps=100):
        return descent.train(
            start,
            lambda v, x: v + 0 * x,
            lambda v, _: jnp.log(v),
            data,
            learning_rate=0.1,
            steps=steps,
        )

    value, step = 3.0, 0
    while value > 0:
        value, step = value - 0.1 / value, step + 1
    with pytest.raises(
        descent.DivergenceError, match=f"NaN at step {step}. Try a smaller"
    ) as error_info:
        train(3.0)
    assert pickle.loads(pickle.dumps(error_info.value)).step == step
    with pytest.raises(descent.DivergenceError, match=r"step 0\. That is before any update"):
        train(-1.0)
    with pytest.raises(descent.DivergenceError, match="data contains NaN"):
        train(3.0, (np.where(X > 2, np.nan, X), X))
    with pytest.raises(descent.DivergenceError, match="variables became NaN or infinite at step 1"):
        train_regressor(learning_rate=3e38, steps=1)


def test_final_cost_far_above_initial_cost_warns():
    with pytest.warns(ConvergenceWarning, match="smaller learning rate"):
        train_classifier(learning_rate=300, steps=100)


def test_heterogeneous_row_costs_are_not_divergence():
    y = np.r_[np.zeros(60), 1e4 + targets[60:]]  # The first batches have zero cost.
    run = train_regressor(data=(X, y), batch_size=1, shuffle=False, learning_rate=1e-4, epochs=3)
    assert run.history["cost"][0] == 0
    assert run.history["cost"][60:120].min() > 1e7


@settings(max_examples=30)
@given(st.integers(0, 2**31), st.floats(0.1, 3))
def test_noise_spikes_and_drift_are_not_divergence(seed, sigma):
    noise = np.random.default_rng(seed).lognormal(0, sigma, 2000)
    noise[500:505] = 1e9
    drift = 1e-6 + np.expm1(-np.arange(2000) / (100 * sigma)) ** 2
    for costs in (noise, drift):
        assert (
            stopping.find_divergence(costs, 0, lambda costs=costs: costs[0], is_final=True) is None
        )


# Execution and input validation


def test_max_time_stops_run_and_verbose_shows_progress(capsys):
    run = train_classifier(steps=10**12, max_time=0.05, verbose=True)
    assert run.reason == "max_time"
    assert "steps  cost" in capsys.readouterr().err.splitlines()[-1]


def test_sigint_interrupts_training():
    train_classifier(steps=1)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        train_classifier(steps=10**12, max_time=60)
        time.sleep(60)


def test_forked_process_raises_instead_of_deadlocking(monkeypatch):
    train_classifier(steps=1)
    monkeypatch.setattr(os, "getpid", os.getppid)
    with pytest.raises(RuntimeError, match=r"forked.*spawn"):
        train_classifier(steps=1)


def test_numpy_call_in_model_suggests_jax_numpy():
    with pytest.raises(TypeError, match=r"jax\.numpy instead of NumPy"):
        descent.train(
            INITIAL_VARIABLES,
            lambda v, x: np.exp(apply_linear(v, x)),
            descent.squared,
            (X, targets),
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": X}, r"must be \(inputs, targets\)"),
        ({"data": (X, labels[1:])}, r"same nonzero row count.*120, 119"),
        ({"data": (X, labels.astype(str))}, "Encode labels"),
        ({"data": (X, labels + 1)}, "from 0 to 1; got 1 to 2"),
        ({"data": (X, labels, -targets)}, "weight"),
        ({"validation": (X, labels + 1)}, "from 0 to 1; got 1 to 2"),
        ({"validation": (X * np.nan, labels)}, "validation data contains NaN"),
        ({"start": {"w": np.zeros(4, int), "b": np.array(0)}}, "nothing to train"),
        ({"optimizer": optax.sgd(0.1), "learning_rate": 0.1}, "its own learning rate"),
        ({"optimizer": "newton"}, "'optimizer' parameter"),
        ({"batch_size": 0}, "'batch_size' parameter"),
        ({"snapshots": [1, 2.5]}, "non-negative integers; got 2.5"),
    ],
)
def test_invalid_input_error_states_cause(options, message):
    with pytest.raises(ValueError, match=message):
        train_classifier(**options)


def test_cost_that_broadcasts_or_ignores_weights_is_rejected():
    def cost(outputs, y):
        return jnp.mean((outputs - y) ** 2)

    with pytest.raises(ValueError, match="every output with every target"):
        descent.train(INITIAL_VARIABLES, apply_linear, cost, (X, targets[:, None]))
    with pytest.raises(ValueError, match="one value per row"):
        descent.train(INITIAL_VARIABLES, apply_linear, cost, (X, targets, labels))


@pytest.mark.parametrize("max_density", [0, 0.2, 1])
def test_sparse_batch_contains_rows_of_any_length(max_density):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 400)) * (
        rng.random((40, 400)) < np.linspace(0, max_density, 40)[:, None]
    )
    batches = BatchLoader(HostData((sparse.csr_array(X), X[:, 0])), 12, np.float32, seed=0)
    to_dense = jax.jit(lambda matrix, rows: matrix[rows].todense())
    for rows in np.arange(12), np.full(12, 39):  # The second exceeds the initial capacity.
        actual = to_dense(batches.get_device_data(rows[None])[0], rows)
        np.testing.assert_array_equal(actual, X[rows].astype(np.float32))
