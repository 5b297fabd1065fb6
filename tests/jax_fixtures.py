"""Fixtures that reduce XLA compilation time, which dominates the gradient descent tests."""

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache


def _override_config(**settings):
    original = {name: jax.config.values[name] for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    yield
    for name, value in original.items():
        jax.config.update(name, value)


@pytest.fixture(scope="module", autouse=True)
def persistent_compilation_cache(tmp_path_factory, pytestconfig):
    """Cache compiled code between runs. Entries are keyed by the graph, so none can be stale."""
    cache = getattr(pytestconfig, "cache", None)
    directory = cache.mkdir("jax") if cache else tmp_path_factory.mktemp("jax")
    compilation_cache.reset_cache()
    yield from _override_config(
        jax_compilation_cache_dir=str(directory), jax_persistent_cache_min_compile_time_secs=0
    )
    compilation_cache.reset_cache()


@pytest.fixture(scope="module", autouse=True)
def disabled_optimizations():
    """Disable XLA's optimizations. The examples omit this fixture, to test the optimized code."""
    yield from _override_config(jax_disable_most_optimizations=True)
