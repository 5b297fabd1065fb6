"""The workbench on a real Dask cluster, whose workers read and hold the rows."""

import socket
import sys

import dask
import numpy as np
import pandas as pd
import pytest
from cli_runner import get_error, get_json, get_stdout, run_command
from dependent_tables import make_noise, make_visits, make_walk, repeat_rows
from directories import make_sales_table, write_files, write_partitions

import widemargin
from widemargin import workbench
from widemargin.workbench.distributed import connection
from widemargin.workbench.problem_loading import open_problem
from widemargin.workbench.validation import calibration
from widemargin.workbench.validation.duplicates import count_training_rows


@pytest.fixture
def sales_directory(tmp_path):
    """Uneven files, one of them empty, of which the first two hold one class."""
    table = make_sales_table(400).replace("top", "mid").sort_values("band", kind="stable")
    table.iloc[390:392, 0] = 999_999
    return write_partitions(tmp_path / "sales", table, [3, 60, 60])


@pytest.fixture
def address(cluster):
    return cluster.scheduler.address


@pytest.mark.parametrize(
    "options",
    [
        {"drop": "price", "model": "svm", "folds": 2, "class_weight": "balanced"},
        {"drop": "price", "model": "linear-svm", "split": 0.7},
        {"drop": "band", "target": "price", "split": 0.7},
    ],
    ids=["svm", "linear-svm", "auto"],
)
def test_distributed_scores_match_local(sales_directory, address, options, monkeypatch):
    monkeypatch.setattr(calibration, "_MIN_HELD_OUT_ROWS", 50)
    local, distributed = (
        workbench.evaluate(sales_directory, cluster=scheduler, **options)
        for scheduler in (None, address)
    )
    assert distributed.certificate.converged
    optimum = local.training.certificate.objective
    assert distributed.training.certificate.objective == pytest.approx(optimum, rel=1e-3)
    assert distributed.held_out.rows.tolist() == local.held_out.rows.tolist()
    assert distributed.metrics == pytest.approx(local.metrics, rel=0.03, nan_ok=True)
    assert set(local.notes) < set(distributed.notes)
    assert distributed.model.layout == local.model.layout


@pytest.mark.parametrize(
    ("table", "strategy"),
    [(make_visits(), "group"), (repeat_rows(make_noise(100), 3), "group"), (make_walk(), "time")],
    ids=["identifier", "duplicates", "time series"],
)
def test_distributed_folds_match_local(tmp_path, address, table, strategy, monkeypatch):
    # Too few to show a repeat.
    monkeypatch.setattr("widemargin.workbench.distributed.problem._MAX_SAMPLE_ROWS", 12)
    directory, folds = write_partitions(tmp_path / "in", table, [130]), []
    for cluster in (None, address):
        with open_problem(directory, workbench.Settings(cluster=cluster)) as problem:
            assert problem.splitting.strategy == strategy
            folds.append([rows.tolist() for _, rows in problem.splitter.split(problem.y, 3)])
            assert count_training_rows(problem, problem.take(np.arange(50))) == 50
    assert folds[0] == folds[1]


def test_encoders_fit_on_a_sample_and_estimator_on_all_rows(tmp_path, address, monkeypatch):
    monkeypatch.setattr("widemargin.workbench.distributed.problem._MAX_SAMPLE_ROWS", 150)
    monkeypatch.setattr("widemargin.workbench.distributed.table._BLOCK_VALUE_COUNT", 6_000)
    table = (
        make_sales_table(900)
        .drop(columns="price")
        .assign(n=np.random.default_rng(0).permutation(900))
    )
    table.loc[899, "band"] = "rare"
    options = {"model": "logistic", "target": "band", "split": 0.8}
    test_rows = workbench.evaluate(table, **options).held_out.rows
    table.loc[test_rows, ["size", "town"]] = 9.5, "Leak"
    result = workbench.evaluate(
        write_partitions(tmp_path / "in", table, [300]), cluster=address, **options
    )
    model, rows = result.model, table.drop(index=test_rows)
    numbers, towns, _ = model.features.encoders
    assert result.held_out.rows.tolist() == test_rows.tolist()
    assert (numbers.columns, towns.values) == (("size",), ("Ayr", "Ely", "Rye"))
    assert abs(numbers.center[0]) < 0.3
    assert "rare" in model.classes_
    assert len(result.training.data) < 200 < result.training.n_used == len(rows)
    assert any("drawn across the files" in note for note in result.notes)
    reference = widemargin.LogisticRegression().fit(model.transform(rows), rows["band"])
    assert result.certificate.objective == pytest.approx(reference.certificate_.objective, rel=1e-3)


def test_commands_run_on_a_cluster(tmp_path, address):
    words = np.random.default_rng(0).integers(400, size=(300, 6)) // 2 * 2 + np.c_[:300] % 2
    texts = [" ".join(f"word{k}" for k in row) for row in words]
    table = pd.DataFrame({"review": texts, "liked": ["no", "yes"] * 150})
    train_directory = write_partitions(tmp_path / "old", table[:250], [100])
    test_directory = write_partitions(
        tmp_path / "new", table[250:].replace("yes", "YES"), range(4, 50, 4)
    )
    model, flags = tmp_path / "m.wm", ("--cluster", address)
    assert "workers hold the rows" in get_stdout(
        "train", train_directory, "-o", model, *flags, "--model", "logistic"
    )
    assert widemargin.load(model).features.is_sparse
    arguments = "predict", model, test_directory, "--probabilities", "--keep", "review"
    assert run_command(*arguments, *flags).stdout == get_stdout(*arguments)
    assert [line.split(",")[0] for line in get_stdout(*arguments).splitlines()[1:]] == texts[250:]
    result = get_json(
        "evaluate", train_directory, "--test", test_directory, *flags, "--model", "svm"
    )
    assert result["rows"] == {"read": 250, "used": 250, "scored": 50}
    assert result["metrics"]["accuracy"] > 0.9

    write_files(test_directory, {"z.csv": "liked,other\nno,1\n"})
    assert "z.csv: it has no column 'review'" in run_command(*arguments, *flags).stderr
    assert "No such file" in get_error("evaluate", tmp_path / "absent", *flags)


def test_unusable_cluster_is_rejected(sales_directory, monkeypatch):
    from distributed import LocalCluster

    monkeypatch.setattr(connection, "_CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        flags = "--cluster", f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        assert "no Dask scheduler answers" in get_error("evaluate", sales_directory, *flags)
    for invalid_address in "tcp://127.0.0.1:port", "":
        assert "takes an address" in get_error(
            "evaluate", sales_directory, "--cluster", invalid_address
        )
    assert dask.config.get("scheduler", None) is None
    assert "not descent" in get_error("evaluate", sales_directory, *flags, "--model", "descent")
    assert "only one of" in get_error("evaluate", sales_directory, *flags, "--device", "cuda")
    assert "with a model" in get_error("predict", sales_directory, *flags)
    loopback_options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(
        n_workers=0, scheduler_kwargs={"dashboard": False}, **loopback_options
    ) as empty:
        monkeypatch.setattr(connection, "_WORKER_TIMEOUT_SECONDS", 0.1)
        monkeypatch.setattr(connection, "_CONNECT_TIMEOUT_SECONDS", 600)
        assert "no workers" in get_error(
            "evaluate", sales_directory, "--cluster", empty.scheduler_address
        )
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "the 'dask' extra" in get_error("evaluate", sales_directory, *flags)
