"""A corrupt or foreign model file is rejected with a clear error, in bounded memory."""

import contextlib
import json
import pickle
import re
import tracemalloc
import zipfile

import numpy as np
import pytest
from datasets import make_features, make_labels
from deep_equality import assert_identical
from hypothesis import given, settings
from hypothesis import strategies as st
from saved_models.make import MODELS_DIRECTORY, compute_predictions
from scipy import sparse

from widemargin import SVC, load, save
from widemargin.storage.model_file import archive

X = make_features(9, 2)


@pytest.fixture(scope="module")
def model():
    model = SVC(kernel="poly", probability=True, random_state=0)
    return model.fit(sparse.csr_matrix(X), np.array(["a", "b", "c"])[make_labels(X, 3)])


@pytest.fixture
def path(model, tmp_path):
    save(model, tmp_path / "model.wm")
    return tmp_path / "model.wm"


def assert_rejected(path, message):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message) as error:
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
    assert str(error.value).startswith(f"{path}: ")
    assert "\n" not in str(error.value)


def rewrite_archive(path, edit=None, *, text=None, arrays=None, compression=zipfile.ZIP_STORED):
    """Rewrite the file with valid checksums, so that only its contents are invalid."""
    with zipfile.ZipFile(path) as old:
        document, stored = json.loads(old.read("widemargin.json")), old.read("arrays.bin")
    if edit:
        edit(document)
    with zipfile.ZipFile(path, "w") as new:
        new.writestr("widemargin.json", text or json.dumps(document))
        new.writestr("arrays.bin", arrays or stored, compression)


def alter_field(source, path, field, change):
    """Change one stored value, named by its path of fields, and keep the container valid."""
    document, arrays = archive.read_archive(source)
    value = document
    for name in field.split("."):
        container, key = (value, int(name)) if name.isdigit() else (value["fields"], name)
        value = container[key]
    if isinstance(value, dict) and "array" in value:
        container, key = arrays, value["array"]
    container[key] = change(container[key])
    archive.write_archive(path, document, arrays)


def test_other_file_types_are_rejected(path, model):
    for content in (b"", b"a,b\n1,2\n", pickle.dumps(model)):
        path.write_bytes(content)
        assert_rejected(path, "not a widemargin model file")
    with path.open("wb") as file:
        np.savez(file, X=X)
    assert_rejected(path, "not a widemargin model file")
    with pytest.raises(FileNotFoundError):
        load(path.with_name("absent"))


def test_truncated_file_is_rejected(path):
    content = path.read_bytes()
    for size in [*range(45, len(content), 97), len(content) - 1]:
        path.write_bytes(content[:size])
        assert_rejected(path, "corrupt.*truncated")


def test_bit_flip_never_gives_a_different_model(path, model):
    content = path.read_bytes()
    second_header = content.index(b"PK\x03\x04", 1)
    headers = [
        *range(45),
        *range(second_header, second_header + 40),
        *range(len(content) - 139, len(content)),
    ]
    for offset in [*headers, *range(45, len(content), 13)]:
        flipped = bytearray(content)
        flipped[offset] ^= 1 << offset % 8
        path.write_bytes(flipped)
        try:
            loaded = load(path)
        except ValueError as error:
            assert "corrupt" in str(error)
        else:
            assert offset in headers  # Some ZIP fields, such as dates, are unused.
            assert_identical(loaded.dual_coef_, model.dual_coef_)


def test_newer_format_version_is_rejected(path):
    rewrite_archive(path, text=json.dumps({"version": archive.FORMAT_VERSION + 1}))
    assert_rejected(path, f"format version {archive.FORMAT_VERSION + 1}, which is newer.*upgrade")


def test_unknown_kind_is_rejected(path):
    rewrite_archive(path, lambda document: document["model"].update(kind="sklearn.svm.SVC"))
    assert_rejected(path, "unknown kind 'sklearn.svm.SVC'")


def test_unknown_field_is_rejected(path):
    rewrite_archive(path, lambda document: document["model"]["fields"].update(new_field=1))
    assert_rejected(path, "unknown field 'new_field'.*upgrade")


def test_missing_field_is_rejected(path):
    rewrite_archive(path, lambda document: document["model"]["fields"].pop("break_ties"))
    assert_rejected(path, "corrupt.*lacks its break_ties")


def test_array_cannot_be_referenced_twice(path):
    alter_field(
        MODELS_DIRECTORY / "DescentRegressor.wm",
        path,
        "coefs_",
        lambda c: {"list": c["list"] * 1000},
    )
    assert_rejected(path, "corrupt.*not a valid value")


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_compressed_member_is_rejected(path, compression):
    rewrite_archive(path, arrays=bytes(2**23), compression=compression)
    assert_rejected(path, "could expand to any size")


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"shape": [10**6, 10**6]}, "declares .* bytes of arrays but holds"),
        ({"shape": [-1]}, "invalid shape"),
        ({"dtype": "|O"}, "unknown type"),
        ({"dtype": "<U500000000"}, "declares"),
    ],
)
def test_invalid_array_header_is_rejected(path, header, message):
    rewrite_archive(path, lambda document: document["arrays"][0].update(header))
    assert_rejected(path, message)


def test_invalid_member_size_is_rejected(path):
    content = bytearray(path.read_bytes())
    entry = content.index(b"PK\x01\x02")
    content[entry + 20 : entry + 28] = 2 * (10**8).to_bytes(4, "little")
    path.write_bytes(content)
    assert_rejected(path, "larger than the file")


def test_deeply_nested_json_is_rejected(path):
    rewrite_archive(path, text="[" * 100_000)
    assert_rejected(path, "corrupt")


@pytest.mark.parametrize("limit", ["MAX_DOCUMENT_BYTES", "MAX_ARRAY_BYTES"])
def test_size_limits_apply_to_load_and_save(limit, path, model, monkeypatch):
    monkeypatch.setattr(archive, limit, 100)
    assert_rejected(path, "too large.*limit")
    with pytest.raises(ValueError, match="too large"):
        save(model, path)


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("support_vectors.indices", lambda a: a + 1, "index out of range"),
        ("support_vectors.indices", lambda a: a - 1, "index out of range"),
        ("support_vectors.indices", lambda a: a * 0, "duplicate entries"),
        ("support_vectors.indptr", lambda a: np.r_[0, 10**6, a[2:]], "out of order"),
        ("support_vectors.data", lambda a: a * np.nan, "not finite"),
        ("support_vectors.shape", lambda s: [s[0], 3], "support_vectors has shape"),
        ("support", lambda a: a + 9, "support has an index out of range"),
        ("n_support", lambda a: a + 1, "does not sum"),
        ("n_support", lambda a: np.array([a.sum(), 1, -1]), "out of range"),
        ("dual_coef", lambda a: a[:, 1:], "dual_coef has shape"),
        ("intercepts", lambda a: a[1:], "intercepts has shape"),
        ("sigmoids", lambda a: a.T, "sigmoids has shape"),
        ("classes_", lambda a: a[1:], "has shape"),
        ("classes_", lambda a: np.full(3, 2**31, "<u4").view("<U1"), "invalid text"),
        ("fitted_kernel.degree", lambda _: -1, "out of range"),
        ("fitted_kernel.name", lambda _: "cubic", "wrong type"),
        ("fitted_kernel", lambda _: None, "kernel is missing"),
        ("n_features_in_", lambda _: 2**40, "out of range"),
        ("C", lambda _: "large", "'C' parameter"),
    ],
)
def test_inconsistent_svc_fields_are_rejected(path, field, change, message):
    alter_field(path, path, field, change)
    assert_rejected(path, f"corrupt.*{message}")


@pytest.mark.parametrize(
    ("name", "field", "change", "message"),
    [
        ("LogisticRegression", "intercept_", lambda a: a[1:], "intercept_ has shape"),
        ("DescentClassifier", "n_features_in_", lambda n: n + 1, "coefs_ has shape"),
        ("DescentClassifier", "classes_", lambda a: a[1:], "last layer"),
        ("SVC", "feature_names_in_", lambda _: {"objects": [1, 2, 3]}, "not a string"),
        ("sparse", "layout.base", lambda _: 2**70, "out of range"),
        ("DescentClassifier", "progress", lambda p: {"dict": p["dict"][1:]}, "progress lacks"),
        ("table_classes", "target.labels", lambda labels: labels[1:], "other classes"),
        ("table_classes", "features.encoders", lambda e: e[1:], "do not match the estimator"),
        ("table_classes", "features.encoders.0.flagged", lambda a: a + 2, "out of range"),
        ("table_classes", "features.encoders.0.scale", lambda a: a * 0, "scale"),
        ("table_classes", "layout.names", lambda names: ["?", *names[1:]], "unknown column"),
        ("table_quantity", "target.scale", lambda _: {"float": "nan"}, "scale"),
        ("table_outliers", "features.encoders.0.outliers.tail_columns", lambda a: a + 9, "range"),
        ("table_outliers", "features.encoders.0.outliers.maximum", lambda a: a - 1e9, "order"),
        ("table_outliers", "class_offsets", lambda a: a[1:], "class_offsets has shape"),
        ("images", "layout.width", lambda n: n + 1, "shape does not match"),
        ("sparse", "features.encoders.0.kept", lambda a: a + 5, "out of range"),
    ],
)
def test_inconsistent_components_are_rejected(name, field, change, message, path):
    alter_field(MODELS_DIRECTORY / f"{name}.wm", path, field, change)
    assert_rejected(path, f"corrupt.*{message}")


def iter_entries(value):
    """Yield (container, key) for every entry of a JSON value, recursively."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from iter_entries(value[key])


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=100)
@given(
    source=st.sampled_from(sorted(MODELS_DIRECTORY.glob("*.wm"))),
    entry_index=st.integers(0, 10**4),
    value=st.sampled_from([None, -1, 0, 2**70, True, 0.5, "x", [], {"float": "nan"}]),
)
def test_any_altered_value_gives_an_error_or_a_working_model(source, entry_index, value, tmp_path):
    document, arrays = archive.read_archive(source)
    entries = list(iter_entries(document))
    container, key = entries[entry_index % len(entries)]
    container[key] = value
    archive.write_archive(path := tmp_path / "model.wm", document, arrays)
    rows = json.loads(source.with_suffix(".json").read_text())["rows"]
    try:
        model = load(path)
    except ValueError as error:
        assert re.search("corrupt|upgrade", str(error))
    else:
        with contextlib.suppress(ValueError):  # The rows may no longer match the model.
            assert compute_predictions(model, rows)["predict"]
