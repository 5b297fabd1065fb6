"""The cache of compiled code under races, corruption, a full disk and read-only directories."""

from isolation import linux_only, run_script

pytestmark = linux_only

HELPER_MODULE = """
from widemargin.runtime.jit import jit_inline
@jit_inline
def twice(x):
    return 2 * x
"""
COMPILED_MODULE = """
import helper_module
from widemargin.runtime.jit import jit
@jit
def twice(x):
    return helper_module.twice(x)
"""
# Each call is made in a forked child, which starts with nothing compiled, like a new process.
SCRIPT = """
import json, os, pathlib, resource, sys
sys.dont_write_bytecode = True
import numba
from widemargin.runtime import jit
numba.njit(lambda: 0)()
def call_in_children(*values):
    pipe, children = os.pipe(), []
    for value in values:
        if not (child := os.fork()):
            import compiled_module
            result = [compiled_module.twice(value), bool(compiled_module.twice.stats.cache_hits)]
            os.write(pipe[1], json.dumps(result).encode() + b"\\n")
            os._exit(0)
        children.append(child)
    assert not any(os.waitpid(child, 0)[1] for child in children)
    return sorted(map(json.loads, os.read(pipe[0], 999).splitlines()))
def list_cache_files():
    return sorted(pathlib.Path("__pycache__").glob("*.nbc"))
results = {"concurrent": call_in_children(1, 1.25, 1)}
results["after concurrent"] = call_in_children(1, 1.25)
for name, corrupt in {
    "emptied": lambda code: b"",
    "truncated": lambda code: code[:-100],
    "zeroed inside": lambda code: code[:1000] + bytes(512) + code[1512:],
}.items():
    for path in list_cache_files():
        path.write_bytes(corrupt(path.read_bytes()))
    results[name] = call_in_children(1) + call_in_children(1)
source = pathlib.Path("helper_module.py")
source.write_text(source.read_text().replace("2 * x", "x + x + 1"))
results["edited"] = call_in_children(1)
for path in list_cache_files():
    path.unlink()
limit = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (500, limit[1]))
results["full disk"] = call_in_children(1) + [os.listdir("__pycache__")]
resource.setrlimit(resource.RLIMIT_FSIZE, limit)
# A file instead of a directory stops even root from writing there.
os.rmdir("__pycache__")
pathlib.Path("__pycache__").touch()
results["read-only install"] = call_in_children(1) + call_in_children(1)
os.environ["HOME"] = os.environ["XDG_CACHE_HOME"] = os.path.abspath("__pycache__")
results["read-only home too"] = call_in_children(1) + call_in_children(1)
print(json.dumps(results))
"""


def test_compiled_code_survives_cache_failures(tmp_path):
    (tmp_path / "compiled_module.py").write_text(COMPILED_MODULE)
    (tmp_path / "helper_module.py").write_text(HELPER_MODULE)
    home = dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(tmp_path / "home"))
    results = run_script(SCRIPT, directory=tmp_path, **home)
    assert [result for result, _ in results.pop("concurrent")] == [2, 2, 2.5]
    assert results == {
        "after concurrent": [[2, True], [2.5, True]],
        **{name: [[2, False], [2, True]] for name in ("emptied", "truncated", "zeroed inside")},
        "edited": [[3, False]],
        "full disk": [[3, False], []],
        "read-only install": [[3, False], [3, True]],
        "read-only home too": [[3, False], [3, False]],
    }
