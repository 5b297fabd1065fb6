"""Decorators that compile a function with Numba."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from numba.extending import is_jitted

from widemargin.core.arrays import Array
from widemargin.runtime.numba_compat import Dispatcher

# No fastmath: the solvers rely on infinities, and the hot loops use explicit SIMD.
# No NRT: compiled code allocates nothing, and threads would contend on its reference counts.
_OPTIONS = {
    "nopython": True,
    "nogil": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "_nrt": False,
}
INLINE_OPTIONS: Any = {"forceinline": True, "_nrt": False}  # For `numba.extending.overload`.
# The options and the SIMD intrinsics affect compiled code without being in its call graph.
_IMPLICIT_SOURCE_PATHS = {__file__, str(Path(__file__).with_name("simd.py"))}


def _find_source_paths(function: Callable[..., Any]) -> set[str]:
    """Return the files of `function` and of every compiled or widemargin function that it calls.

    Numba's own cache checks only the file of `function`, so it misses edits to a callee.
    """
    visited = set()
    pending: list[Any] = [function]
    while pending:
        caller = pending.pop()
        visited.add(caller)
        names = caller.__code__.co_names
        values = [caller.__globals__.get(name) for name in names]
        modules = [vars(value) for value in values if isinstance(value, ModuleType)]
        values += [module.get(name) for module in modules for name in names]
        for value in filter(callable, values):
            callee = value.py_func if is_jitted(value) else value
            is_new = isinstance(callee, FunctionType) and callee not in visited
            if is_new and (is_jitted(value) or callee.__module__.startswith("widemargin")):
                pending.append(callee)
    return {callee.__code__.co_filename for callee in visited} | _IMPLICIT_SOURCE_PATHS


def jit(function: Callable[..., Any]) -> Any:
    """Compile `function` on first use, to release the GIL, and cache its machine code on disk."""
    dispatcher = Dispatcher(function, targetoptions=_OPTIONS.copy())
    dispatcher.enable_disk_cache(_find_source_paths(function))
    return dispatcher


def jit_inline(function: Callable[..., Any]) -> Any:
    """Compile `function` for inlining into compiled callers. Python code cannot call it."""
    options = _OPTIONS | {"no_cpython_wrapper": True, "forceinline": True}
    return Dispatcher(function, targetoptions=options)


def as_readonly(array: Array) -> Array:
    """Return a read-only view, so that writable and read-only inputs share one specialization."""
    view = array.view()
    view.flags.writeable = False
    return view
