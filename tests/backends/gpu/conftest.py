"""These tests run on the GPU if there is one, and otherwise under Triton's interpreter."""

import os
from dataclasses import replace

import pytest
import torch


def enable_interpreter():
    """Enable Triton's interpreter, and skip redundant work that takes half of its time."""
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    # The overflow checks are computed, but they are asserted only in debug mode.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    patch_and_call = InterpretedFunction.__call__
    called_functions = set()

    def call_device_function(function, *arguments, **keywords):
        """Patch `triton.language` on a function's first call only, rather than on every call."""
        if function in called_functions:
            return function.rewrite()(*arguments, **keywords)
        called_functions.add(function)
        return patch_and_call(function, *arguments, **keywords)

    InterpretedFunction.__call__ = call_device_function


if not torch.cuda.is_available():
    enable_interpreter()

pytest.register_assert_rewrite("linear_oracle")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def poison_uninitialized_memory(monkeypatch):
    """A GPU's allocator returns stale data, whereas fresh host memory is usually zero."""
    from widemargin.backends.gpu.device import Device

    allocate = Device.empty

    def allocate_poisoned(gpu, *shape, **options):
        tensor = allocate(gpu, *shape, **options)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else -1)

    monkeypatch.setattr(Device, "empty", allocate_poisoned)


@pytest.fixture
def select_size():
    """A function that returns its first argument under the interpreter, and its second on a GPU."""
    from widemargin.backends.gpu.device import IS_INTERPRETED

    return lambda interpreted, compiled: interpreted if IS_INTERPRETED else compiled


@pytest.fixture
def force_large_problem_path(monkeypatch):
    """Make small problems use float32, decomposition and shrinking."""
    monkeypatch.setattr("widemargin.backends.common.gram_options.SMALL_PROBLEM_SIZE", 0)
    monkeypatch.setattr("widemargin.kernel.decomposition._MAX_UNDECOMPOSED_SIZE", 0)
    monkeypatch.setattr("widemargin.backends.gpu.expansion._MIN_FLOAT32_VALUES", 0)


@pytest.fixture
def launches(monkeypatch):
    """The name, program count and constants of each launch."""
    from widemargin.backends.gpu.device import Device

    records, launch = [], Device.launch

    def record_launch(self, kernel, program_count, *arguments, **constants):
        records.append((kernel.fn.__name__, program_count, constants))
        launch(self, kernel, program_count, *arguments, **constants)

    monkeypatch.setattr(Device, "launch", record_launch)
    return records
