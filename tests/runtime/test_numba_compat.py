"""The assumptions that the adapter makes about Numba's private APIs."""

import llvmlite.binding
import numba

from widemargin.runtime.numba_compat import Dispatcher, has_cpu_feature


def compute_magnitude(x):
    return max(abs(x), 1.0)


def test_cpu_features_match_llvm():
    for name, is_supported in llvmlite.binding.get_host_cpu_features().items():
        assert has_cpu_feature(name) == is_supported
    assert not has_cpu_feature("no-such-feature")


def test_dispatcher_compiles_with_the_jit_disabled(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    dispatcher = Dispatcher(compute_magnitude, targetoptions={"nopython": True})
    assert dispatcher(-2.0) == 2
    assert dispatcher.signatures == [(numba.float64,)]
    assert numba.config.DISABLE_JIT == 1


def test_disk_cache_is_valid_only_for_the_same_sources(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))

    def is_cache_hit(source_name, text):
        (tmp_path / source_name).write_text(text)
        dispatcher = Dispatcher(compute_magnitude, targetoptions={"nopython": True, "_nrt": False})
        dispatcher.enable_disk_cache([str(tmp_path / source_name)])
        assert dispatcher(-2.0) == 2
        return bool(dispatcher.stats.cache_hits)

    assert not is_cache_hit("original.py", "x = 1")
    assert is_cache_hit("original.py", "x = 1")
    assert not is_cache_hit("edited.py", "x = 2")
