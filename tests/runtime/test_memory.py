"""Memory limits and scratch buffers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from widemargin.runtime.memory import Scratch, read_cgroup_limit


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "4096", "memory.max": "9000"}, 4096),
        ("0::/", {"memory.max": "max"}, np.inf),
        ("3:cpu:/x\n2:memory:/docker/x", {"memory/memory.limit_in_bytes": "2048"}, 2048),
    ],
)
def test_cgroup_limit_is_the_lowest_in_the_hierarchy(tmp_path, membership, files, expected):
    paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (paths | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert read_cgroup_limit(tmp_path) == expected


def test_scratch_buffers_are_aligned_reused_and_thread_local():
    scratch = Scratch()
    buffer = scratch.get("block", 100, np.float32)
    assert buffer.ctypes.data % 64 == 0
    assert np.shares_memory(buffer, scratch.get("block", 50, np.float32))
    with ThreadPoolExecutor(1) as executor:
        other_buffer = executor.submit(scratch.get, "block", 50, np.float32).result()
    assert not np.shares_memory(buffer, other_buffer)
