"""A full disk or Ctrl-C while a model is being written."""

from isolation import linux_only, run_script

pytestmark = linux_only

SCRIPT = """
import json, os, pathlib, resource, signal
import numpy as np, widemargin as wm
model = wm.LinearSVR()
model.coef_, model.intercept_, model.n_features_in_ = np.random.rand(9999), 0.0, 9999
results, limit = [], resource.getrlimit(resource.RLIMIT_FSIZE)
writers = wm.save, wm.export_onnx
wm.export_onnx(model, "model")
pathlib.Path("model").write_text("old")
resource.setrlimit(resource.RLIMIT_FSIZE, (9999, limit[1]))
# The kernel signals a write that passes the limit, which simulates Ctrl-C during the write.
for handler in signal.SIG_IGN, signal.default_int_handler:
    signal.signal(signal.SIGXFSZ, handler)
    for write in writers:
        try:
            write(model, "model")
        except (OSError, KeyboardInterrupt) as error:
            message = str(error)
        results.append([message, {name: open(name).read() for name in os.listdir()}])
resource.setrlimit(resource.RLIMIT_FSIZE, limit)
print(json.dumps(results))
"""


def test_full_disk_or_ctrl_c_keeps_existing_file(tmp_path):
    messages, directory_contents = zip(*run_script(SCRIPT, directory=tmp_path), strict=True)
    assert messages == ("[Errno 27] File too large: 'model'",) * 2 + ("",) * 2
    assert directory_contents == ({"model": "old"},) * 4
