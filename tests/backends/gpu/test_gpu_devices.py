"""Device selection, tensor inputs, and loading GPU-trained models on machines without a GPU."""

import os
import pickle
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from datasets import CONTAINER_CONVERTERS, make_features, make_labels, make_regression_targets
from oracle import assert_optimal
from scipy import sparse

import widemargin
from widemargin import SVC, SVR, GridSearchCV, LinearSVR, LogisticRegression
from widemargin.backends import selection
from widemargin.backends.cpu.design import DenseDesign
from widemargin.backends.gpu.design import GpuDenseDesign
from widemargin.backends.gpu.device import Device
from widemargin.backends.gpu.evaluators import Evaluator
from widemargin.backends.gpu.gram import GpuKernel
from widemargin.backends.gpu.variables import GpuVariables
from widemargin.backends.protocols import KernelFunction
from widemargin.core.arrays import Ragged

X = make_features(12, 3).round()
y = make_labels(X)


def run_without_gpu(code, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    process = subprocess.run(
        command, env=environment | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


NO_GPU_SCRIPT = """
import pickle, sys, warnings
import numpy as np, pytest, widemargin
from widemargin import GridSearchCV  # SciPy cannot be imported once torch is blocked.
from widemargin.backends.selection import find_cuda_error

models, X, y, expected_values = pickle.loads(open(sys.argv[1], "rb").read())
widemargin.SVC(device="auto").fit(X, y).predict(X)
np.testing.assert_allclose(widemargin.load(sys.argv[2]).decision_function(X), expected_values[0])
assert "torch" not in sys.modules

sys.modules["torch"] = None
for cause in ("'gpu' extra, and torch cannot", "CUDA GPU, and none was found.*'gpu' extra"):
    for model, expected in zip(models, expected_values):
        with pytest.raises(ValueError, match=cause):
            model.fit(X, y)
        with pytest.raises(ValueError, match=cause):
            type(model)().fit(X, y).set_params(device="cuda").predict(X)
        with pytest.raises(ValueError, match=cause):
            GridSearchCV(model, {"C": [1, 2]}, cv=2).fit(X, y)
        with pytest.warns(UserWarning, match="predicts on the CPU"):
            np.testing.assert_allclose(model.decision_function(X), expected)
    if not sys.modules["torch"]:
        del sys.modules["torch"]
    find_cuda_error.cache_clear()
"""


def test_without_the_extra_or_a_gpu_fit_fails_and_predict_falls_back(tmp_path):
    models = [model_class(device="cuda").fit(X, y) for model_class in (SVC, LogisticRegression)]
    expected_values = [model.decision_function(X) for model in models]
    (tmp_path / "models").write_bytes(pickle.dumps((models, X, y, expected_values)))
    widemargin.save(models[0], tmp_path / "model.wm")
    run_without_gpu(NO_GPU_SCRIPT, tmp_path / "models", tmp_path / "model.wm")


def test_auto_selects_the_gpu_only_for_large_jobs(monkeypatch, select_size):
    def get_types(row_count):
        backend, rows = selection.create_backend("auto", 1), np.arange(row_count)
        data = make_features(row_count, 100)
        gram = backend.create_gram(
            KernelFunction("rbf"), data, Ragged.from_single(rows), 0.01, np.inf
        )
        return type(gram.exact) is GpuKernel, type(
            backend.create_design(data, has_intercept=True, centered=True)
        )

    monkeypatch.setattr(selection, "_MIN_DESIGN_VALUES", 10**6)
    on_cpu, on_gpu = (False, DenseDesign), (True, GpuDenseDesign)
    assert get_types(12_000) == select_size(on_cpu, on_gpu)
    monkeypatch.setattr(selection, "has_gpu", lambda: True)
    assert (get_types(2000), get_types(12_000)) == (on_cpu, on_gpu)


@pytest.fixture
def fake_gpu(monkeypatch, tmp_path):
    """Mock a usable GPU and build tools for `find_cuda_error`."""
    gpu = SimpleNamespace(
        capability=(8, 0), compiler=tmp_path / "gcc", header=tmp_path / "Python.h"
    )
    gpu.compiler.touch(0o755)
    gpu.header.touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(selection, "sysconfig", SimpleNamespace(get_path=lambda *_: tmp_path))
    monkeypatch.setattr("widemargin.backends.gpu.device.IS_INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: gpu.capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla T4")
    monkeypatch.setattr(selection, "find_cuda_error", selection.find_cuda_error.__wrapped__)
    return gpu


@pytest.mark.parametrize(
    ("break_setup", "cause"),
    [
        (lambda gpu, _: setattr(gpu, "capability", (7, 5)), r"capability 8\.0.*Tesla T4 has 7\.5"),
        (lambda gpu, _: gpu.compiler.unlink(), "C compiler.*PATH"),
        (lambda _, monkeypatch: monkeypatch.setenv("CC", "absent-cc"), "CC='absent-cc'"),
        (lambda gpu, _: gpu.header.unlink(), r"Python\.h"),
    ],
)
def test_an_unusable_gpu_is_skipped_by_auto_and_reported_by_cuda(
    break_setup, cause, fake_gpu, monkeypatch, launches
):
    monkeypatch.setattr(selection, "_MIN_FIT_OPERATIONS", 0)
    assert selection.has_gpu()
    break_setup(fake_gpu, monkeypatch)
    assert SVC(device="auto").fit(X, y).certificate_.converged
    assert not launches
    with pytest.raises(ValueError, match=cause):
        selection.create_backend("cuda", 1)


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
def test_a_small_gpu_is_skipped_by_auto_and_reported_by_cuda(storage, monkeypatch, launches):
    monkeypatch.setattr(selection, "has_gpu", lambda: True)
    monkeypatch.setattr(selection, "_MIN_FIT_OPERATIONS", 0)
    monkeypatch.setattr(selection, "_MIN_PREDICTION_OPERATIONS", 0)
    monkeypatch.setattr(Device, "get_free_bytes", lambda _: 100)
    rows = storage(X)
    predictions = SVC(device="auto").fit(rows, y).predict(rows)
    np.testing.assert_array_equal(predictions, SVC().fit(rows, y).predict(rows))
    assert not launches
    with pytest.raises(MemoryError, match=r"GPU is too small.*needs.*free"):
        SVC(device="cuda").fit(rows, y)


@pytest.mark.parametrize("n_jobs", [1, 3])
def test_auto_falls_back_to_the_cpu_when_a_solve_runs_out_of_memory(n_jobs, monkeypatch):
    run_round = Mock(side_effect=torch.OutOfMemoryError)
    monkeypatch.setattr(GpuVariables, "run_round", run_round)
    monkeypatch.setattr(selection, "has_gpu", lambda: True)
    monkeypatch.setattr(selection, "_MIN_FIT_OPERATIONS", 0)
    monkeypatch.setattr("widemargin.backends.gpu.gram._VARIABLES_PER_BATCH", 0)
    rows = make_features(30, 3)
    classes = make_labels(rows, 3)
    model = SVC(device="auto", probability=True, random_state=0, n_jobs=n_jobs)
    assert_optimal(model.fit(rows, classes), rows, classes)
    assert run_round.called
    search = GridSearchCV(SVC(device="auto"), {"C": [0.1, 10]}, cv=2, n_jobs=n_jobs)
    actual = search.fit(rows, classes).cv_results_["mean_test_score"]
    search.set_params(estimator__device="cpu").fit(rows, classes)
    np.testing.assert_array_equal(actual, search.cv_results_["mean_test_score"])
    with pytest.raises(MemoryError, match="GPU ran out of memory"):
        model.set_params(device="cuda").fit(rows, classes)


def test_auto_predicts_few_rows_on_the_cpu_and_many_on_the_gpu(monkeypatch, launches):
    model = SVR(device="auto").fit(X, make_regression_targets(X))
    monkeypatch.setattr(selection, "has_gpu", lambda: True)
    monkeypatch.setattr(selection, "_MIN_PREDICTION_OPERATIONS", 5 * 103 * len(model.support_))
    cpu_predictions = model.predict(X[:2])
    assert not launches
    np.testing.assert_allclose(model.predict(X)[:2], cpu_predictions)
    assert launches


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "convert",
    [
        lambda t: t,
        lambda t: t.requires_grad_(),
        lambda t: t.T.contiguous().T.float(),
        lambda t: t.bfloat16(),
        lambda t: t.long(),
        lambda t: t.to_sparse(),
        lambda t: t.to_sparse(1),
        lambda t: t.to_sparse_csr(),
        lambda t: t.half().to_sparse_csc(),
    ],
)
def test_tensors_give_the_same_model(convert):
    device, weights = Device().device, 1.0 + np.arange(len(y)) % 2
    rows, classes = convert(torch.tensor(X, device=device)), torch.tensor(y, device=device)
    counts = torch.tensor(weights, device=device, requires_grad=True)
    for model in (SVC(), LinearSVR(device="cuda")):
        expected = model.fit(X, y, weights).predict(X), model.score(X, y, weights)
        np.testing.assert_allclose(
            model.fit(rows, classes, counts).predict(rows), expected[0], atol=1e-3
        )
        assert model.score(rows, classes, counts) == pytest.approx(expected[1], abs=1e-3)


def test_a_search_accepts_tensors():
    rows, classes = (torch.tensor(array, device=Device().device) for array in (X, y))
    search = GridSearchCV(SVC(), {"C": [1, 10]}, cv=2)
    assert search.fit(rows.requires_grad_(), classes).best_score_ == search.fit(X, y).best_score_


def test_every_storage_format_is_uploaded_unchanged():
    for model in (
        SVR().fit(X, make_regression_targets(X)),
        LinearSVR().fit(sparse.csr_array(X), make_regression_targets(X)),
    ):
        expected = model.predict(X)
        for storage in CONTAINER_CONVERTERS:
            np.testing.assert_allclose(
                model.set_params(device="cuda").predict(storage(X)), expected
            )


def test_out_of_memory_falls_back_to_tiles_or_raises_memory_error(monkeypatch):
    def raise_out_of_memory(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Evaluator, "compute_block", raise_out_of_memory)
    assert SVC(device="cuda").fit(X, y).certificate_.converged
    monkeypatch.setattr(Device, "zeros", raise_out_of_memory)
    with pytest.raises(MemoryError, match="cache_size"):
        SVC(device="cuda").fit(X, y)


@pytest.mark.parametrize(("error_code", "expected"), [(2, MemoryError), (700, RuntimeError)])
def test_only_a_failed_cuda_allocation_becomes_a_memory_error(error_code, expected):
    error = torch.AcceleratorError("CUDA error")
    error.error_code = error_code
    with pytest.raises(expected), Device().activate():
        raise error
