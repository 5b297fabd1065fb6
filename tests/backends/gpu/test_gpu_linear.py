"""Linear models keep their data and losses on the GPU, and certify in float64."""

import judge
import numpy as np
import pytest
import torch
from datasets import make_features, make_labels, make_targets
from sklearn.base import clone

from widemargin import GridSearchCV, LinearSVC, LinearSVR, LogisticRegression
from widemargin.backends.gpu.device import Device
from widemargin.linear.losses import BoxConstrainedLoss, Logistic


@pytest.fixture
def download_sizes(monkeypatch):
    """The number of values in each transfer to the host."""
    sizes, download_all = [], Device.download_all

    def record_download(self, *tensors):
        sizes.extend(tensor.numel() for tensor in tensors)
        return download_all(self, *tensors)

    monkeypatch.setattr(Device, "download_all", record_download)
    return sizes


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_softmax_downloads_nothing_that_grows_with_the_rows(dtype, download_sizes, monkeypatch):
    monkeypatch.setattr("widemargin.backends.gpu.design._CHUNK_VALUES", 10_000)
    tensor = torch.tensor(make_features(5000, 8) + 3, dtype=dtype, device=Device().device)
    original = tensor.clone()
    X = original.double().cpu().numpy()
    y = make_labels(X, 6)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda _: pytest.fail("X was copied to the host"))
    model = LogisticRegression(device="cuda").fit(tensor, y)
    assert max(download_sizes) <= 256 * 8  # The sample from which the center is estimated.
    assert torch.equal(tensor, original)
    certificate, objective = model.certificate_, judge.compute_logistic_objective(model, X, y)
    assert (certificate.converged, certificate.method) == (True, "lbfgs")
    assert certificate.objective == pytest.approx(objective, rel=1e-12)
    optimum = judge.compute_logistic_objective(LogisticRegression(tol=1e-12).fit(X, y), X, y)
    assert objective - certificate.duality_gap <= optimum
    np.testing.assert_allclose(
        model.decision_function(tensor), X @ model.coef_.T + model.intercept_
    )


@pytest.mark.parametrize(
    "model", [LogisticRegression(), LinearSVC(loss="hinge"), LinearSVR(epsilon=0.1)], ids=str
)
def test_single_output_losses_are_evaluated_on_the_device(model, download_sizes, monkeypatch):
    X = make_features(9000, 6)
    y = make_targets(model, X, 2)
    expected = clone(model).fit(X, y).certificate_.objective
    for name in "_differentiate_logistic", "_differentiate_box", "_sum_piecewise_linear_loss":
        monkeypatch.delattr(f"widemargin.linear.losses.{name}")
    tensor = torch.tensor(X, device=Device().device)
    fitted = clone(model).set_params(device="cuda").fit(tensor, y)
    assert fitted.certificate_.converged
    assert fitted.certificate_.objective == pytest.approx(expected, rel=2e-4)
    assert max(download_sizes) <= len(X)


def test_losses_agree_on_arrays_and_tensors():
    random, device = np.random.default_rng(0), Device().device
    scores = random.normal(size=(200, 1)) * 10.0 ** random.integers(-3, 3, (200, 1))
    signs, costs = random.choice([-1.0, 1.0], 200), random.integers(0, 3, 200) * 1.0
    losses = [Logistic(signs, costs)]
    for squared in (False, True):
        options = {"squared": squared, "epsilon": 0.3, "target_scale": 1.0}
        losses.append(BoxConstrainedLoss.create_hinge(signs, costs, squared=squared))
        losses.append(BoxConstrainedLoss.create_epsilon_insensitive(signs, costs, **options))

    def evaluate(loss, scores):
        residuals, curvature, _ = loss.smooth(0 * scores, 2.0).compute_derivatives(scores)
        return [
            *residuals[:, 0].tolist(),
            *curvature.tolist(),
            loss.compute_value(scores),
            loss.compute_conjugate(residuals),
        ]

    def upload(array):
        return torch.tensor(array, device=device)

    for loss in losses:
        actual = evaluate(loss.map_arrays(upload), upload(scores))
        np.testing.assert_allclose(actual, evaluate(loss, scores), rtol=1e-11, atol=1e-100)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_value_in_a_tensor_is_named(value):
    X = make_features(50)
    y, tensor = make_labels(X, 3), torch.tensor(X, device=Device().device)
    model = LogisticRegression(device="cuda").fit(tensor, y)
    with pytest.raises(ValueError, match="X has 4 features"):
        model.predict(tensor[:, :4])
    tensor[7, 3] = value
    for call in model.predict, lambda X: model.fit(X, y):
        with pytest.raises(ValueError, match=r"column 3 \(row 7\)"):
            call(tensor)


@pytest.mark.parametrize("class_count", [2, 4])
def test_a_search_warm_starts_on_the_device(class_count):
    X = make_features(300)
    y, grid = make_labels(X, class_count), {"C": [0.1, 1, 10]}
    actual, expected = (
        GridSearchCV(LogisticRegression(device=device, tol=1e-9), grid, cv=2).fit(X, y).cv_results_
        for device in ("cuda", "cpu")
    )
    np.testing.assert_allclose(actual["mean_test_score"], expected["mean_test_score"])
