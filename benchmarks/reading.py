"""Time `widemargin.read` beside a baseline reader of each format, on synthetic tables.

python benchmarks/reading.py         files of about 30 MB, against the baseline readers
python benchmarks/reading.py --weka  Weka's example files, which are downloaded
"""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import benchdata
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from harness import measure_best_time, print_environment, print_header, print_row, print_target
from scipy.io import arff
from sklearn.datasets import load_svmlight_file

from widemargin import read

_DISTINCT_ROWS = 20_000  # Repeated, so that a large file is quick to generate.
_LABELS = ["own", "rent", "'for free'", "'no checking'", "other"]


def _write_rows(path: Path, header: str, rows: list[str], n_rows: int) -> Path:
    with path.open("w") as file:
        file.write(header)
        for start in range(0, n_rows, len(rows)):
            file.writelines(row + "\n" for row in rows[: n_rows - start])
    return path


def _generate_rows(n_numbers: int, n_labels: int, labels: list[str]) -> list[str]:
    rng = np.random.default_rng(0)
    numbers = rng.normal(0, 50, (_DISTINCT_ROWS, n_numbers)).round(4).astype(str)
    if n_labels > 1:
        numbers[rng.random(numbers.shape) < 0.02] = "?"
    categories = rng.choice(labels, (_DISTINCT_ROWS, n_labels))
    return [",".join(row) for row in np.hstack([numbers, categories]).tolist()]


def _format_arff_header(n_numbers: int, n_labels: int) -> str:
    types = ["numeric"] * n_numbers + ["{" + ",".join(_LABELS) + "}"] * n_labels
    return (
        "@relation r\n" + "".join(f"@attribute a{k} {t}\n" for k, t in enumerate(types)) + "@data\n"
    )


def _generate_sparse_rows(width: int, pair: str, separator: str) -> list[str]:
    rng = np.random.default_rng(0)
    indices = rng.integers(1, width // 50, (_DISTINCT_ROWS, 50)) + np.arange(50) * (width // 50)
    return [separator.join(pair.format(k, k % 997 / 8) for k in row) for row in indices.tolist()]


def write_numeric_arff(directory: Path, n_rows: int) -> Path:
    return _write_rows(
        directory / "numeric.arff",
        _format_arff_header(30, 1),
        _generate_rows(30, 1, _LABELS[:2]),
        n_rows,
    )


def write_mixed_arff(directory: Path, n_rows: int) -> Path:
    # scipy takes its quoting from the first row, so that one has quotes.
    rows = sorted(_generate_rows(10, 10, _LABELS), key=lambda row: ",'" not in row)
    return _write_rows(directory / "mixed.arff", _format_arff_header(10, 10), rows, n_rows)


def write_mixed_csv(directory: Path, n_rows: int) -> Path:
    header = ",".join(f"a{k}" for k in range(15)) + "\n"
    return _write_rows(
        directory / "mixed.csv", header, _generate_rows(10, 5, ["own", "rent", '"a, b"']), n_rows
    )


def write_european_csv(directory: Path, n_rows: int) -> Path:
    rng = np.random.default_rng(0)
    timestamps = pd.to_datetime(rng.integers(10**9, 2 * 10**9, n_rows), unit="s")
    table = pd.DataFrame(rng.normal(0, 5000, (n_rows, 3)).round(2), columns=["a", "b", "c"])
    table["seen"] = pc.strftime(pa.array(timestamps), "%d.%m.%Y %H:%M")
    table["town"] = rng.choice(["Köln", "Zürich", "Graz"], n_rows)
    table.to_csv(path := directory / "european.csv", sep=";", decimal=",", encoding="cp1252")
    return path


def write_wide_csv(directory: Path, width: int) -> Path:
    numbers = np.random.default_rng(0).normal(0, 50, (20, width)).round(3).astype(str)
    header = ",".join(f"gene{k}" for k in range(width)) + "\n"
    return _write_rows(
        directory / "wide.csv", header, [",".join(row) for row in numbers.tolist()], 200
    )


def _generate_mixed_frame(directory: Path, n_rows: int) -> pd.DataFrame:
    frame = pd.read_csv(path := write_mixed_csv(directory, n_rows), na_values="?")
    path.unlink()
    return frame


def write_workbook(directory: Path, n_rows: int) -> Path:
    import xlsxwriter

    frame = _generate_mixed_frame(directory, n_rows).iloc[:, 6:12].fillna(0)
    with xlsxwriter.Workbook(path := directory / "mixed.xlsx") as book:
        sheet = book.add_worksheet()
        for k, (name, column) in enumerate(frame.items()):
            sheet.write_column(0, k, [name, *column])
    return path


def write_parquet(directory: Path, n_rows: int) -> Path:
    _generate_mixed_frame(directory, n_rows).to_parquet(path := directory / "mixed.parquet")
    return path


def write_sparse_arff(directory: Path, width: int) -> Path:
    rows = [f"{{{row},{width} rent}}" for row in _generate_sparse_rows(width, "{} {}", ",")]
    return _write_rows(directory / "sparse.arff", _format_arff_header(width, 1), rows, width // 5)


def write_libsvm(directory: Path, width: int) -> Path:
    rows = [f"1 {row}" for row in _generate_sparse_rows(width, "{}:{}", " ")]
    return _write_rows(directory / "sparse.svm", "", rows, width // 5)


def compare_with_baselines(directory: Path) -> None:
    cases: list[tuple[str, Path, str, Callable[[Path], object]]] = [
        ("ARFF, numeric", write_numeric_arff(directory, 120_000), "scipy.io.arff", arff.loadarff),
        ("ARFF, mixed", write_mixed_arff(directory, 180_000), "scipy.io.arff", arff.loadarff),
        (
            "CSV, mixed",
            write_mixed_csv(directory, 280_000),
            "pandas",
            lambda p: pd.read_csv(p, na_values="?"),
        ),
        ("LIBSVM", write_libsvm(directory, 225_000), "scikit-learn", load_svmlight_file),
    ]
    print_header("File", "MB", "widemargin (s)", "Baseline", "Baseline (s)", "Ratio")
    ratios = {}
    for name, path, baseline, load in cases:
        seconds, baseline_seconds = (
            measure_best_time(lambda f=f, path=path: f(path)) for f in (read, load)
        )
        ratios[name] = baseline_seconds / seconds
        print_row(
            name, path.stat().st_size / 1e6, seconds, baseline, baseline_seconds, ratios[name]
        )
    print()
    for name in ("ARFF, numeric", "ARFF, mixed"):
        print_target(name, ratios[name], minimum=3)


def time_weka_files() -> None:
    print_header("File", "Rows", "Columns", "Seconds")
    for path in (paths := sorted(benchdata.unpack_weka_examples().glob("*.arff"))):
        print_row(
            path.name, *read(path).frame.shape, measure_best_time(lambda path=path: read(path))
        )
    print(f"\nAll {len(paths)} files were read.")


if __name__ == "__main__":
    print_environment()
    if "--weka" in sys.argv:
        time_weka_files()
    else:
        with tempfile.TemporaryDirectory() as name:
            compare_with_baselines(Path(name))
