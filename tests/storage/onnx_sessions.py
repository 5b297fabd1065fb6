"""Export a model and load it in ONNX Runtime."""

import numpy as np
import onnx
import pytest

from widemargin import export_onnx


def assert_loads_in_older_runtimes(graph):
    """ONNX Runtime 1.18 to 1.21 fuse a tensor's Slice and Gather into nodes whose names collide."""
    sliced, gathered = (
        {node.input[0] for node in graph.node if node.op_type == operator}
        for operator in ("Slice", "Gather")
    )
    assert sliced.isdisjoint(gathered)
    names = [node.name for node in graph.node]
    assert all(names)
    assert len(set(names)) == len(names)
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            assert_loads_in_older_runtimes(attribute.g)


def create_session(model, path, **options):
    export_onnx(model, path, **options)
    onnx.checker.check_model(path, full_check=True)
    assert_loads_in_older_runtimes(onnx.load(path).graph)
    onnxruntime = pytest.importorskip("onnxruntime")
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads, session_options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, session_options, providers=["CPUExecutionProvider"])


def assert_close(actual, expected, dtype):
    """Allow only the output type's rounding, as all intermediate values must be float64."""
    assert actual.dtype == dtype
    rtol, atol = np.finfo(dtype).eps, 1e-9 * np.abs(expected).max()
    np.testing.assert_allclose(actual, expected.reshape(len(expected), -1), rtol, atol)
