"""The files in saved_models/ load completely, and predict as they did when they were saved."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from operator import attrgetter

import numpy as np
import pytest
from saved_models.make import MODELS_DIRECTORY, compute_predictions, resume_training

from widemargin import load, save
from widemargin.storage.model_file import RECORD_TYPES
from widemargin.storage.model_file.archive import FORMAT_VERSION, read_archive
from widemargin.storage.model_file.records import Field, RecordType, deserialize

FILES = sorted(MODELS_DIRECTORY.glob("*.wm"))


def assert_contains(new, old, new_arrays, old_arrays):
    """Assert that `new` has everything in `old`. A later release may add fields."""
    if isinstance(old, dict) and "array" in old:
        np.testing.assert_array_equal(
            new_arrays[new["array"]], old_arrays[old["array"]], strict=True
        )
    elif isinstance(old, dict | list):
        for key in old if isinstance(old, dict) else range(len(old)):
            assert_contains(new[key], old[key], new_arrays, old_arrays)
    else:
        assert new == old


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_saved_file_predicts_the_same_and_resaves_without_loss(path, tmp_path):
    model, expected = load(path), json.loads(path.with_suffix(".json").read_text())
    outputs = compute_predictions(model, expected["rows"])
    for method, values in expected["outputs"].items():
        if np.array(values).dtype.kind == "f":
            np.testing.assert_allclose(outputs[method], values, rtol=1e-9, atol=1e-9)
        else:
            assert outputs[method] == values
    save(model, tmp_path / "again")
    (new, new_arrays), (old, old_arrays) = read_archive(tmp_path / "again"), read_archive(path)
    assert_contains(new, old, new_arrays, old_arrays)


def test_saved_network_resumes_training_identically():
    expected = json.loads((MODELS_DIRECTORY / "DescentClassifier.json").read_text())
    network = resume_training(load(MODELS_DIRECTORY / "DescentClassifier.wm"))
    scores = network.decision_function(expected["rows"])
    np.testing.assert_allclose(scores, expected["trained_on"]["decision_function"], rtol=1e-7)


def test_missing_field_takes_its_default():
    fields = {"x": Field(int, attrgetter("real")), "y": Field(int, attrgetter("imag"), default=5)}
    record_types = [RecordType("point", complex, fields)]
    for values, expected in ({"x": 1}, 1 + 5j), ({"y": 2, "x": 1}, 1 + 2j):
        assert deserialize({"kind": "point", "fields": values}, [], record_types) == expected


def test_version_1_files_load_without_the_features_of_version_2():
    model = load(MODELS_DIRECTORY / "table_classes.wm")
    assert (model.class_offsets, model.layout.units, model.target.is_boolean) == (None, None, False)
    assert not any(getattr(encoder, "outliers", None) for encoder in model.features.encoders)


def test_documented_reader_parses_a_file(tmp_path, monkeypatch):
    manual = (MODELS_DIRECTORY.parents[1] / "docs/deployment.md").read_text(encoding="utf-8")
    assert all(f"`{record_type.name}`" in manual for record_type in RECORD_TYPES)
    (example,) = re.findall(r"```python\n(import json.*?)```", manual, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    shutil.copy(MODELS_DIRECTORY / "LogisticRegression.wm", "linear.wm")
    names = {}
    exec(example, names)
    np.testing.assert_array_equal(names["coef"], load("linear.wm").coef_)


def test_every_version_kind_and_added_field_has_a_saved_file():
    records, versions = [], set()
    for path in FILES:
        text = zipfile.Path(path, "widemargin.json").read_text(encoding="utf-8")
        versions.add(json.loads(text)["version"])
        json.loads(text, object_hook=lambda value: records.append(value) or value)
    assert versions == set(range(1, FORMAT_VERSION + 1))
    for record_type in RECORD_TYPES:
        saved = [r["fields"] for r in records if r.get("kind") == record_type.name]
        assert saved, record_type.name
        for key, field in record_type.fields.items():
            values = [fields.get(key, field.default) for fields in saved]
            assert any(value != field.default for value in values), (record_type.name, key)


def test_loading_needs_no_extra_and_unpickles_nothing():
    program = """
import sys
sys.modules.update(jax=None, optax=None, onnx=None)
from widemargin import load
sys.addaudithook(lambda event, _: event == "pickle.find_class" and sys.exit("unpickled"))
models = [load(path) for path in sys.argv[1:]]
print(models[0].predict([[1.0, 2.0, 3.0]]).shape, len(models))
"""
    assert not any(b"sklearn" in path.read_bytes() for path in FILES)
    assert FILES[0].stem == "DescentClassifier"
    process = subprocess.run(
        [sys.executable, "-c", program, *FILES], capture_output=True, text=True
    )
    assert process.stdout.strip() == f"(1,) {len(FILES)}", process.stderr
