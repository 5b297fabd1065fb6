"""Groups, duplicates and future rows do not leak from validation into training."""

import json

import numpy as np
import pandas as pd
import pytest
from dependent_tables import make_flags, make_noise, make_panel, make_visits, make_walk, repeat_rows
from hypothesis import given, settings
from hypothesis import strategies as st

from widemargin import report, workbench
from widemargin.workbench.problem_loading import open_problem
from widemargin.workbench.splitter import Splitter
from widemargin.workbench.validation import calibration

MEMORIZER = {"model": "svm", "C": 100, "gamma": 2}


def make_attribute_dates(name, effect):
    random = np.random.default_rng(0)
    days = random.integers(0, 15_000, 600)
    dates = pd.Timestamp("1970-01-01") + pd.to_timedelta(days, "D")
    return pd.DataFrame({name: dates, "pay": effect(days / 15_000) + random.normal(0, 0.1, 600)})


def make_one_hot(row_count, column_count, level_count):
    levels = np.random.default_rng(0).integers(level_count, size=(row_count, column_count))
    table = pd.get_dummies(pd.DataFrame(levels).astype(str), dtype=int)
    return table.assign(label=levels.sum(axis=1) > level_count)


def shuffle_rows(table, fraction=1):
    return table.sample(frac=fraction, random_state=0).reset_index(drop=True)


def get_splitting(table, **options):
    with open_problem(table, workbench.Settings.from_options(options)) as problem:
        return problem.splitting


@pytest.mark.parametrize("scoring", [{"folds": 5}, {"split": 0.5}])
@pytest.mark.parametrize(
    "table",
    [
        make_visits(),
        make_visits(30, 12)[["patient_id", "label"]].assign(noise=make_noise(360)["f_0"]),
        make_visits().assign(patient_id=lambda table: "P-" + table["patient_id"].astype(str)),
    ],
    ids=["near copies", "identifier and noise", "string identifier"],
)
def test_a_repeating_identifier_stays_in_one_fold(table, scoring):
    result = workbench.evaluate(table, target="label", **scoring, **MEMORIZER)
    folds = np.full(len(table), -1)
    folds[result.held_out.rows] = result.held_out.folds
    assert (pd.Series(folds).groupby(table["patient_id"]).nunique() == 1).all()
    assert result.metrics["accuracy"] < 0.7
    assert not result.beats_baseline
    assert "grouped by 'patient_id'" in result.method


def test_duplicates_stay_in_one_fold():
    table = repeat_rows(make_noise(100), 3)
    result = workbench.evaluate(table, folds=5, **MEMORIZER)
    assert (pd.Series(result.held_out.folds).groupby(table["f_0"]).nunique() == 1).all()
    assert result.metrics["accuracy"] < 0.65
    shuffled = workbench.evaluate(table, folds=5, shuffle=True, **MEMORIZER)
    assert shuffled.metrics["accuracy"] > 0.9


def make_oversampled():
    table = make_noise(1_000).assign(label=["yes"] * 5 + ["no"] * 995)
    return pd.concat([table, table[:5]], ignore_index=True)


def make_messages():
    words = np.random.default_rng(0).choice([f"word{k}" for k in range(50)], (60, 8))
    return make_noise(60, 0).assign(message=[" ".join(row) for row in words])


@pytest.mark.parametrize(
    "table",
    [
        repeat_rows(make_noise(100), 2).rename_axis("id").reset_index(),
        repeat_rows(make_noise(100, 1), 3),
        repeat_rows(make_flags(100, 8), 3),
        repeat_rows(make_noise(100).round(1), 3).mask(lambda table: table == 0.5),
        repeat_rows(make_messages(), 3),
        pd.concat([make_noise(200), make_noise(200)[:20]], ignore_index=True),
        make_oversampled(),
    ],
    ids=["unique id", "one column", "flags", "missing", "text", "a tenth", "oversampled class"],
)
def test_duplicates_are_detected(table):
    assert get_splitting(table, target="label").keeps_duplicates


@pytest.mark.parametrize("scoring", [{"folds": 4}, {"split": 0.8}])
def test_a_time_series_is_scored_on_its_future(scoring):
    table = shuffle_rows(make_walk())
    result = workbench.evaluate(table, model="svm", C=10, **scoring)
    held_out, dates = result.held_out, table["date"]
    periods = dates[held_out.rows].groupby(held_out.folds)
    assert (periods.max().to_numpy()[:-1] < periods.min().to_numpy()[1:]).all()
    assert dates.drop(held_out.rows).max() < periods.min().min()
    assert result.metrics["r2"] < 0.2


@pytest.mark.parametrize(
    ("table", "strategy", "column"),
    [
        (make_walk()[::-1], "time", "date"),
        (shuffle_rows(make_walk(1_000), 0.4), "time", "date"),
        (make_walk().assign(price=lambda t: t["price"] > t["price"].median()), "time", "date"),
        (make_walk().assign(price=lambda t: t["price"] + 200 * t["noise"]), "time", "date"),
        (make_walk().drop(columns="date").rename_axis("day").reset_index(), "time", "day"),
        (make_walk().assign(date=1.6e9 + 3_600 * np.arange(400)), "time", "date"),
        (shuffle_rows(make_panel("store", 4, 100)), "time", "date"),
        (make_panel("country", 15, 12), "time", "date"),
        (make_panel("patient_id", 30, 15), "group-time", "date"),
    ],
    ids=[
        "descending",
        "shuffled and irregular",
        "classes",
        "masked by an input",
        "day number",
        "Unix time",
        "panel",
        "short panel",
        "panel of identifiers",
    ],
)
def test_time_series_are_detected(table, strategy, column):
    splitting = get_splitting(table)
    assert (splitting.strategy, splitting.time_column) == (strategy, column)


@pytest.mark.parametrize(
    "table",
    [
        *(make_flags(400, column_count) for column_count in (1, 3, 6, 9, 12)),
        make_one_hot(500, 3, 6),
        make_one_hot(2_000, 2, 6).assign(total=lambda table: table.iloc[:, :4] @ np.arange(4)),
        make_flags(400, 7).assign(label=lambda table: table["f_0"]),
        make_noise(500, 2).round(1).assign(label=lambda table: table["f_0"] > 0),
        pd.concat([make_noise(150), make_noise(150)[:1]], ignore_index=True),
        make_noise(400).assign(store_id=np.arange(400) % 8, label=make_noise(400)["label"]),
        make_walk().assign(price=make_noise(400)["f_1"]),
        make_attribute_dates("date_of_birth", np.sin).sort_values("date_of_birth"),
        make_attribute_dates("hired", lambda age: 5 * age**2),
        make_attribute_dates("hired", lambda age: 5.0 * (age > 0.4)),
    ],
)
def test_an_ordinary_table_is_shuffled(table):
    target = "label" if "label" in table else None
    assert get_splitting(table, target=target).strategy == "shuffle"


def test_shuffled_folds_are_stable_across_releases():
    splits = Splitter(seed=0).split(np.arange(12) % 2, 3)
    assert [validation.tolist() for _, validation in splits] == [
        [2, 6, 9, 11],
        [3, 4, 7, 10],
        [0, 1, 5, 8],
    ]


def test_crossed_identifiers_group_by_the_one_that_leaks():
    table = make_visits()
    table.insert(0, "user_id", np.random.default_rng(0).integers(0, 50, len(table)))
    assert get_splitting(table).group_columns == ("patient_id",)


def test_flags_override_the_inferred_splitter():
    visits = make_visits(name="ward")
    assert get_splitting(visits, shuffle=True).strategy == "shuffle"
    assert get_splitting(visits, group="1").group_columns == ("ward",)
    assert get_splitting(visits, time="f_0").time_column == "f_0"
    assert get_splitting(visits, group="ward", time="f_0").strategy == "group-time"
    assert get_splitting(make_walk(), shuffle=True).strategy == "shuffle"
    assert get_splitting(make_walk(), drop="date").time_column == "date"
    assert get_splitting(make_visits(), drop="patient_id").strategy == "group"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": "label"}, "--group cannot name the target"),
        ({"group": "site"}, "at least two groups"),
        ({"time": "site"}, "needs dates or numbers"),
        ({"time": "sight"}, "did you mean 'site'"),
    ],
)
def test_an_unusable_group_or_time_column_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        workbench.evaluate(make_noise(20).assign(site="a"), target="label", **options)


def test_tuning_and_calibration_keep_groups_together():
    training = workbench.train(make_visits(), model="svm", tune=True)
    assert max(candidate.score for candidate in training.choice.candidates) < 0.75
    model = workbench.train(make_visits(), **MEMORIZER).model
    assert model.predict_proba(make_visits()).max() < 0.9


def test_every_report_states_the_splitter():
    result = workbench.evaluate(make_visits(), model="logistic", folds=2)
    assert "Rows that share 'patient_id' stay together (60 groups)" in report.text_of(result)
    assert "stay together (60 groups)" in report.figures_html(result)
    assert json.loads(report.json_of(result))["splitting"]["group_columns"] == ["patient_id"]


@settings(max_examples=80, deadline=None)
@given(
    st.lists(st.tuples(*(st.integers(0, top) for top in (2, 12, 20))), min_size=2, max_size=40),
    st.integers(2, 6),
    st.sampled_from(["group", "time", "group-time"]),
)
def test_no_split_leaks_a_group_or_the_future(rows, fold_count, strategy):
    labels, groups, times = np.array(rows).T
    y = np.unique(labels, return_inverse=True)[1]
    splitter = Splitter(
        0, groups if "group" in strategy else None, times * 1.0 if "time" in strategy else None
    )
    splits, inner_splits = splitter.split(y, fold_count), splitter.split_inner(y, fold_count)
    for training, validation in splits + splitter.split_once(y, 0.6):
        assert "time" not in strategy or times[training].max() < times[validation].min()
    for training, validation in splits + splitter.split_once(y, 0.6) + inner_splits:
        keys = groups if "group" in strategy else np.arange(len(y))
        assert not set(keys[training]) & set(keys[validation])
    scored = [row for _, validation in splits for row in validation]
    assert len(scored) == len(set(scored))
    assert all(set(y[training]) == set(y) for training, _ in inner_splits)


@pytest.mark.parametrize("table", [make_noise(80), make_flags(80, 2)])
def test_the_training_file_as_a_test_file_is_reported(table):
    result = workbench.evaluate(table, table, model="logistic")
    assert result.overlap_count == 80
    assert "a score on training rows" in result.warnings[0]


def test_a_test_file_reports_only_the_overlap_that_chance_does_not_explain():
    table = make_noise(150).rename_axis("id").reset_index()
    test = table[70:].assign(id=np.arange(80) + 500)
    assert workbench.evaluate(table[:100], test, model="logistic").overlap_count == 30
    flags = make_flags(300, 6).assign(label=lambda table: table["f_0"])
    assert workbench.evaluate(flags[:200], flags[200:], model="logistic").overlap_count == 0
    visits = make_visits()
    result = workbench.evaluate(visits[:250], visits[250:], model="logistic")
    assert "50 of the 50 test rows share their 'patient_id'" in result.warnings[0]


def test_a_test_file_from_the_training_period_is_reported():
    table = make_walk()
    interleaved = workbench.evaluate(table[::2], table[1::2], model="linear-svm")
    assert "199 of the 200 test rows precede the last training row" in interleaved.warnings[0]
    later = workbench.evaluate(table[:300], table[300:], model="linear-svm")
    assert not any("precede" in warning for warning in later.warnings)


def test_lead_of_one_row_is_not_significant():
    table = make_noise(400, 1).assign(label=["yes"] * 20 + ["no"] * 380, f_0=0.0)
    table.loc[:1, "f_0"] = 1.0
    options = {"C": 1e3, "folds": 20, "shuffle": True}
    result = workbench.evaluate(table, model="logistic", **options)
    assert result.metrics["accuracy"] > result.baseline["accuracy"]
    assert "within sampling error" in result.warnings[0]
    comparison = workbench.compare(table, models=("logistic",), **options)
    assert comparison.best is json.loads(report.json_of(comparison))["best"] is None
    assert "best" not in report.text_of(comparison)


def test_a_comparison_separates_ties_from_leads():
    table = make_noise(200, 2).assign(label=lambda table: table["f_0"] * table["f_1"] > 0)
    comparison = workbench.compare(table, models=("logistic", "svm"), folds=2)
    assert (comparison.best, comparison.tied) == ("svm", ("svm",))
    table["label"] = table["f_0"] + table["f_1"].sample(frac=1, random_state=0).to_numpy() > 0
    comparison = workbench.compare(table, models=("logistic", "linear-svm"), folds=2)
    assert report.text_of(comparison).count("tied for best") == 2


@pytest.mark.parametrize("class_fractions", [(0.95, 0.05), (0.85, 0.1, 0.05)])
@pytest.mark.parametrize("model", ["svm", "linear-svm", "logistic", "auto"])
def test_class_weights_leave_probabilities_calibrated(model, class_fractions):
    table = make_noise(1_000, 2)
    table["label"] = np.random.default_rng(2).choice(len(class_fractions), 1_000, p=class_fractions)
    table["f_0"] += table["label"]
    trained = workbench.train(table[:500], model=model, class_weight="balanced").model
    plain, detailed = (
        workbench.predict(trained, table[500:], probabilities=flag).table for flag in (False, True)
    )
    assert detailed.iloc[:, 1:].mean().to_numpy() == pytest.approx(class_fractions, abs=0.03)
    assert plain["prediction"].equals(detailed["prediction"])
    assert (plain["prediction"] > 0).mean() > 0.15


def test_softmax_calibration_matches_unpenalized_logistic_regression():
    from sklearn.linear_model import LogisticRegression

    random = np.random.default_rng(0)
    y = (random.random(4_000) < 0.2).astype(np.intp)
    decisions = 3 * (y + random.normal(size=4_000))
    scores, priors = np.c_[np.zeros(4_000), decisions], np.bincount(y) / len(y)
    sharpness, offsets = calibration._fit_softmax(scores, y, np.ones(4_000), priors)
    oracle = LogisticRegression(alpha=0, tol=1e-10).fit(decisions[:, None], y)
    expected = oracle.coef_.item(), oracle.intercept_.item()
    assert (sharpness, offsets[1] - offsets[0]) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("id_format", [None, "rec_{}.wav"])
def test_identifier_with_an_unknown_name_is_inferred_from_its_values(id_format):
    table = make_visits(name="cow").assign(noise=make_noise(300)["f_0"])[["cow", "noise", "label"]]
    if id_format:
        table["cow"] = table["cow"].map(id_format.format)
    assert get_splitting(table).group_columns == ("cow",)
    assert get_splitting(table, categorical="cow").strategy == "shuffle"


def test_near_duplicates_stay_in_one_fold():
    result = workbench.evaluate(make_visits().drop(columns="patient_id"), folds=3, **MEMORIZER)
    assert result.splitting.keeps_duplicates
    assert not result.beats_baseline


def test_integer_inputs_that_determine_the_target_are_not_identifiers():
    ages = np.random.default_rng(0).integers(18, 80, 400)
    y = ages + make_noise(400, seed=1)["f_0"]
    table = pd.DataFrame({"a": ages, "b": ages**2, "c": np.log(ages), "y": y})
    assert get_splitting(table).strategy == "shuffle"


@pytest.mark.parametrize(
    ("frequency", "time_format"),
    [("Q", "%Y-Q%q"), ("Q", "Q%q %Y"), ("M", "%Y-%m"), ("M", "%b-%y"), ("M", "%m/%Y")],
)
def test_text_periods_order_the_folds(frequency, time_format):
    periods = pd.period_range("1990", periods=200, freq=frequency).strftime(time_format)
    table = make_walk(200).assign(date=periods).rename(columns={"date": "obs"})
    assert get_splitting(shuffle_rows(table)).time_column == "obs"


@pytest.mark.parametrize(("name", "start", "step"), [("seconds", 0, 0.5), ("unix", 1.6e9, 60)])
def test_elapsed_times_order_the_folds_unless_the_target_is_a_smooth_trend(name, start, step):
    table = make_walk().drop(columns="date")
    table.insert(0, name, start + step * np.arange(400))
    assert get_splitting(table).time_column == name
    trend = np.arange(400) + make_noise(400, seed=1)["f_0"]
    assert get_splitting(table.assign(price=trend)).strategy == "shuffle"


def test_year_and_month_name_order_the_folds():
    months = pd.period_range("2010", periods=120, freq="M")
    table = make_walk(120).assign(Year=months.year, Month=months.strftime("%b"))
    assert get_splitting(table[["Year", "Month", "price"]]).time_column == "Year, Month"


def test_datetime_index_orders_the_folds():
    assert get_splitting(make_walk().set_index("date")).time_column == "index"
