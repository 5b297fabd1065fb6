"""Run a test's script in its own process, where it can change the resource limits."""

import json
import os
import subprocess
import sys

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")


def run_script(code, *arguments, directory, **variables):
    """Run `code` in `directory` with these environment `variables`, and parse its JSON output."""
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    command = [sys.executable, "-c", code, *arguments]
    return json.loads(subprocess.check_output(command, cwd=directory, env=environment | variables))
