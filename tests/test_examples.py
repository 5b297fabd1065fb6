"""Runs each example as a script with `--small`."""

import gzip
import re
import runpy
import struct
import sys
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pytest
from jax_fixtures import persistent_compilation_cache  # noqa: F401

EXAMPLES = Path(__file__).parents[1] / "examples"
EXAMPLES_WITHOUT_JAX = "margin_iris", "kernel_trick", "churn"


@pytest.fixture
def run_example(monkeypatch, tmp_path):
    plt.switch_backend("agg")
    monkeypatch.syspath_prepend(EXAMPLES)

    def run_script(name, figure_count):
        if name in EXAMPLES_WITHOUT_JAX:
            for module in "jax", "optax", "widemargin.descent":
                monkeypatch.setitem(sys.modules, module, None)
        monkeypatch.setattr(sys, "argv", [name, "--small", "--out", str(tmp_path)])
        namespace = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        figures = [plt.imread(path) for path in tmp_path.glob("*.png")]
        assert len(figures) == figure_count
        assert all(figure[..., :3].std() > 0.02 for figure in figures)
        return SimpleNamespace(**namespace)

    return run_script


def test_logistic_clouds(run_example):
    namespace = run_example("logistic_clouds", 2)
    assert namespace.run.reason == "tolerance"
    assert namespace.results["descent"].accuracy > 0.98
    assert namespace.results["exact"].cost < namespace.results["descent"].cost


def test_softmax_mnist(run_example):
    namespace = run_example("softmax_mnist", 4)
    assert (
        namespace.accuracies[0]
        < 0.15
        < namespace.accuracies[10]
        < 0.88
        < namespace.accuracies[1000]
    )
    assert namespace.accuracies["network"] > 0.9
    assert namespace.optimum < min(namespace.costs) < 1.2 * namespace.optimum


def test_margin_iris(run_example):
    # Setosa's widest petal is 0.6 cm, and the others' narrowest is 1.0 cm.
    assert run_example("margin_iris", 2).margin == pytest.approx(0.4, abs=1e-4)


def test_kernel_trick(run_example):
    accuracies = run_example("kernel_trick", 3).accuracies
    assert accuracies["line"] < 0.75
    assert accuracies["plane"] == accuracies["rbf"] == 1


def test_svm_by_descent(run_example):
    namespace = run_example("svm_by_descent", 3)
    assert namespace.margins == pytest.approx({"exact": 0.4, "descent": 0.4}, abs=0.01)
    assert namespace.slopes["descent"] == pytest.approx(namespace.slopes["exact"], abs=0.01)
    assert namespace.run.history["cost"][-1] == pytest.approx(namespace.optimum, rel=0.1)


def test_churn(run_example):
    namespace = run_example("churn", 2)
    assert namespace.evaluation.classes[1].roc_area > 0.8
    assert "customer_id" not in namespace.model.columns
    assert len(namespace.predictions) == 200


def test_sentiment(run_example):
    namespace = run_example("sentiment", 2)
    assert namespace.costs["descent"] == pytest.approx(namespace.costs["exact"], rel=0.01)
    order = namespace.words[namespace.models["descent"].coef_[0].argsort()]
    assert set(order[:5]) == {"awful", "dull", "clumsy", "boring", "wasted"}


def test_convnet_mnist(run_example):
    assert run_example("convnet_mnist", 2).accuracy > 0.85


@pytest.mark.parametrize("page", ["descent.md", "tensorflow.md"])
def test_documented_code_reaches_high_accuracy(page):
    text = (EXAMPLES.parent / "docs" / page).read_text(encoding="utf-8")
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, namespace)
    assert namespace["run"].history["accuracy"][-10:].mean() > 0.95


def test_examples_load_user_data_files(tmp_path):
    common = SimpleNamespace(**runpy.run_path(str(EXAMPLES / "common.py")))
    pixels = np.arange(12, dtype=np.uint8).reshape(3, 4)
    for split in ("train", "t10k"):
        images = struct.pack(">4i", 2051, 3, 2, 2) + pixels.tobytes()
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (tmp_path / f"{split}-labels.idx1-ubyte").write_bytes(
            struct.pack(">2i3B", 2049, 3, 7, 0, 9)
        )
    for X, y in common.load_digits(SimpleNamespace(data=tmp_path, small=False)):
        np.testing.assert_allclose(X, pixels / 255, rtol=1e-6)
        assert y.tolist() == [7, 0, 9]

    path = tmp_path / "reviews.csv"
    path.write_text('text,mood\n"Dull, long",bad\nA joy,good\n')
    texts, sentiments = common.load_reviews(SimpleNamespace(data=path, small=False))
    assert (texts.tolist(), sentiments.tolist()) == (["Dull, long", "A joy"], ["bad", "good"])
