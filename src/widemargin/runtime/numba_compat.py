"""The adapter for Numba's private APIs: its dispatcher, disk cache and target description."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher, cpu_target
from numba.core.serialize import dumps

from widemargin import __version__
from widemargin.core.writing import write_atomically


@cache
def has_cpu_feature(name: str) -> bool:
    """Return whether Numba's target processor has the LLVM feature `name`, such as "avx2"."""
    return f"+{name}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


@cache
def _hash_file(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


class _CacheFiles:
    """A function's machine code, in one checksummed file per signature and processor.

    Numba's own files have no checksum, and share an index that concurrent processes overwrite.
    """

    def __init__(self, stem: Path, source_paths: Iterable[str]) -> None:
        self._stem = stem
        # Hashed at import, since a process that outlives an upgrade still runs the older code.
        self._versions = (__version__, numba.__version__, *map(_hash_file, sorted(source_paths)))

    def _get_path(self, key: Any) -> Path:
        return Path(f"{self._stem}.{hashlib.sha256(repr(key[:2]).encode()).hexdigest()[:16]}.nbc")

    def _compute_checksum(self, key: Any, code: bytes) -> bytes:
        """Hash the code with its sources, so that both stale and corrupt files are cache misses."""
        return hashlib.sha256(repr((self._versions, key)).encode() + code).hexdigest().encode()

    def load(self, key: Any) -> Any:
        with suppress(OSError):
            checksum, _, code = self._get_path(key).read_bytes().partition(b"\n")
            if checksum == self._compute_checksum(key, code):
                return pickle.loads(code)
        return None

    def save(self, key: Any, result: Any) -> None:
        code = dumps(result)
        with write_atomically(self._get_path(key)) as temporary_path:
            temporary_path.write_bytes(self._compute_checksum(key, code) + b"\n" + code)


class _DiskCache(FunctionCache):
    def __init__(self, function: Callable[..., Any], source_paths: Iterable[str]) -> None:
        super().__init__(function)
        stem = Path(self.cache_path, self._impl.filename_base)
        self._cache_file = _CacheFiles(stem, source_paths)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Load without refreshing the target context, a slow step that only NRT code needs."""
        return self._load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # The disk may be full.
            super().save_overload(sig, data)


class Dispatcher(CPUDispatcher):
    """Compiles even under NUMBA_DISABLE_JIT, since SIMD intrinsics have no Python fallback."""

    def compile(self, sig: Any) -> Any:
        # Numba compiles its own `max`, `abs` and others on demand, and only if the JIT is enabled.
        config: Any = numba.config
        with global_compiler_lock:
            was_disabled = config.DISABLE_JIT
            config.DISABLE_JIT = 0
            try:
                return super().compile(sig)
            finally:
                config.DISABLE_JIT = was_disabled

    def enable_disk_cache(self, source_paths: Iterable[str]) -> None:
        """Cache the machine code on disk until a file in `source_paths` changes.

        Without a writable cache directory or a source file, each process compiles again.
        """
        with suppress(RuntimeError, OSError):
            self._cache = _DiskCache(self.py_func, {__file__, *source_paths})
