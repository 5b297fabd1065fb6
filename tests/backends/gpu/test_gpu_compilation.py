"""The interpreter accepts much that the compiler rejects, so compile for real GPUs."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from widemargin.backends.common.formulas import DOT, SQUARED
from widemargin.backends.gpu.tiles import STORED

SCRIPT = Path(__file__).with_name("compile_kernels.py")
# The maximum shared memory per thread block, in KiB, from the CUDA programming guide.
SHARED_MEMORY_LIMITS = {80: 163, 86: 99, 89: 99, 90: 227}
MAX_SPILLED_BYTES = 256  # Per thread: a few values, but never a tile.
SCANS = ["reduce_derivatives", "compute_kkt_state", "compute_sort_keys", "select_working_sets"]
EXPECTED_VARIANT_COUNTS = {
    "tiles": {
        "fill_blocks": 12,
        "accumulate_products": 12,
        "compute_sparse_block": 4,
        "scatter_panel": 1,
    },
    "rounds": {"solve_working_sets": 16, "gather_working_sets": 1, "commit_changes": 1}
    | dict.fromkeys(SCANS, 1),
}


@pytest.mark.parametrize("capability", SHARED_MEMORY_LIMITS)
@pytest.mark.parametrize("family", EXPECTED_VARIANT_COUNTS)
def test_a_fixed_set_of_variants_compiles_within_resource_limits(family, capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, SCRIPT, family, str(capability)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    variants = [json.loads(line) for line in process.stdout.splitlines()]
    assert Counter(variant["name"] for variant in variants) == EXPECTED_VARIANT_COUNTS[family]
    for variant in variants:
        assert variant["shared_bytes"] <= 1024 * SHARED_MEMORY_LIMITS[capability], variant
        assert variant["spilled_bytes"] <= MAX_SPILLED_BYTES, variant
        assert not variant["has_tf32"], variant
        measure = variant["constants"].get("MEASURE")
        is_split = variant["bits"] == 32 and measure in (DOT, SQUARED)
        assert variant["has_float16_mma"] == is_split, variant
        assert variant["starts_chunks_from_zero"] or not is_split, variant
        # Scattered columns must be loaded individually, despite the contiguity hint.
        assert not (measure == STORED and variant["has_vector_loads"]), variant
