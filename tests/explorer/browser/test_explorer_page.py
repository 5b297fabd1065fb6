"""End-to-end tests of each tab."""

import csv
import re
import shlex

import numpy as np
import pandas as pd
import pytest
from page_driver import (
    IRIS,
    copy_command,
    download_file,
    fill_train_form,
    get_column_row,
    get_metric,
    open_data,
    open_tab,
    run_command_line,
    run_training,
    select_latest_run,
    select_option,
    upload_files,
    wait_for_plots,
)
from playwright.sync_api import expect

import widemargin
from widemargin import workbench


def test_upload_train_plot_predict_and_download(page, tmp_path):
    (iris := tmp_path / "iris.arff").write_bytes(IRIS.read_bytes())
    open_data(page, iris)
    expect(get_column_row(page, "petal_width")).to_contain_text("0.1 to 2.5")
    expect(get_column_row(page, "species")).to_contain_text("target")
    get_column_row(page, "sepal_width").get_by_role("checkbox").click()
    expect(get_column_row(page, "sepal_width")).to_contain_text("excluded")

    fill_train_form(page, "Logistic regression", C="", Folds=5)
    run_training(page)
    fill_train_form(page, "SVM", C=0.05)
    run_training(page)
    expected = workbench.evaluate(iris, model="svm", C=0.05, folds=5, drop="sepal_width")
    accuracy = f"{expected.metrics['accuracy']:.2%}"
    expect(get_metric(page, "Accuracy")).to_have_text(accuracy)
    page.get_by_role("tab", name="Report").click()
    expect(page.locator(".report")).to_contain_text("Confusion matrix")
    assert f"Accuracy  {accuracy}" in run_command_line(copy_command(page, "evaluate"), tmp_path)
    run_command_line(copy_command(page, "train"), tmp_path)

    page.get_by_role("tab", name="Plots").click()
    expect(page.get_by_alt_text("Decision regions")).to_be_visible()
    wait_for_plots(page)
    widths = page.locator(".plot img").evaluate_all("all => all.map(img => img.naturalWidth)")
    assert len(widths) > 4 and min(widths) > 200
    page.get_by_role("tab", name="Compare runs").click()
    rows = page.locator(".q-table").last.locator("tbody tr")
    expect(rows).to_contain_text([re.compile("logistic"), re.compile(f"svm.*{accuracy}")])
    page.get_by_role("tab", name="Report").click()

    (directory := tmp_path / "downloads").mkdir()
    model_path = download_file(page, "Download the model", directory)
    for path in model_path, tmp_path / model_path.name:
        probabilities = widemargin.load(path).predict_proba(iris)
        np.testing.assert_allclose(probabilities, expected.model.predict_proba(iris), atol=1e-6)
    assert accuracy in download_file(page, "Download the report", directory).read_text("utf-8")

    page.reload()  # The state survives a reload.
    expect(get_metric(page, "Accuracy")).to_have_text(accuracy)
    open_tab(page, "Predict")
    select_latest_run(page)
    expect(page.get_by_label("sepal_width")).to_have_count(0)
    for name, value in {"sepal_length": 5, "petal_length": 1.4, "petal_width": 0.2}.items():
        page.get_by_label(name).fill(str(value))
    expect(page.locator(".row-prediction .large-text")).to_have_text("Iris-setosa")
    upload_files(page, "a file to predict", iris)
    expect(page.locator(".file-predictions")).to_contain_text("150 rows of iris.arff")
    predictions = download_file(page, "Download the predictions", directory)
    expected_table = workbench.predict(expected.model, iris, probabilities=True).table
    run_command_line(copy_command(page, "predict"), tmp_path)
    for path in predictions, tmp_path / predictions.name:
        pd.testing.assert_frame_equal(
            pd.read_csv(path), expected_table, check_dtype=False, atol=1e-6
        )

    upload_files(page, "a saved model", model_path)
    expect(page.get_by_text("Saved model: iris.wm")).to_be_visible()
    expect(page.locator(".row-prediction .large-text")).to_have_text("Iris-setosa")
    (other := tmp_path / "other.arff").write_bytes(IRIS.read_bytes())
    open_data(page, other)
    open_tab(page, "Predict")
    expect(page.get_by_text("Saved model: iris.wm")).to_be_visible()


def test_the_boundary_is_refitted_when_a_control_changes(page, tmp_path):
    def check_plot(title, **parameters):
        image = page.get_by_alt_text(f"SVM with {title}", exact=True)
        expect(image).to_be_visible()
        model = workbench.train(IRIS, model="svm", **parameters).model
        count = len(model.estimator.support_)
        expect(get_metric(page, "Support vectors")).to_have_text(f"{count} of 150")
        return image.get_attribute("src")

    (iris := tmp_path / "flowers.arff").write_bytes(IRIS.read_bytes())
    open_data(page, iris)
    open_tab(page, "Train")
    page.get_by_text("More options").click()
    select_option(page, "scaling", "none")
    page.get_by_role("checkbox", name="Balance the classes").click()
    open_tab(page, "Boundary")
    images = [check_plot("kernel = rbf, C = 1.0, gamma = 0.25", gamma=0.25)]
    expect(page.get_by_label("X axis")).to_have_value("petal_length")
    page.get_by_role("slider", name="C", exact=True).press("PageUp")
    images += [check_plot("kernel = rbf, C = 10.0, gamma = 0.25", C=10, gamma=0.25)]
    page.get_by_role("slider", name="gamma").press("PageUp")
    images += [check_plot("kernel = rbf, C = 10.0, gamma = 2.5", C=10, gamma=2.5)]
    page.get_by_role("button", name="linear").click()
    images += [check_plot("kernel = linear, C = 10.0", C=10, kernel="linear")]
    page.get_by_role("checkbox", name="Learn from these columns alone").click()
    sepals = "sepal_length", "sepal_width"
    images += [
        check_plot(
            "kernel = linear, C = 10.0, from the axes alone", C=10, kernel="linear", drop=sepals
        )
    ]
    assert len(set(images)) == 5

    page.get_by_role("button", name="Use these in Train").click()
    expect(page.get_by_role("textbox", name="C", exact=True)).to_have_value("10")
    expect(page.get_by_label("kernel", exact=True)).to_have_value("linear")
    expect(page.locator(".input-summary")).to_contain_text("from 'petal_length', 'petal_width'.")
    page.get_by_role("radio", name="Cross-validation").click()
    page.get_by_role("textbox", name="Folds").fill("3")
    run_training(page)
    model = widemargin.load(download_file(page, "Download the model", tmp_path))
    expected = workbench.train(IRIS, model="svm", C=10, kernel="linear", drop=sepals).model
    np.testing.assert_allclose(model.predict_proba(IRIS), expected.predict_proba(IRIS), atol=1e-6)


def test_regression_with_a_chosen_target_and_a_test_file(page, tmp_path):
    rng = np.random.default_rng(0)
    size, age = rng.uniform(30, 120, 90).round(1), rng.integers(0, 900, 90)
    area = rng.choice(["north", "south"], 90)
    apartments = pd.DataFrame({"rent": 9 * size + 200 * (area == "north") - age / 10, "size": size})
    apartments["listed"], apartments["area"] = (
        pd.Timestamp("2020-01-01") + pd.to_timedelta(age, "D"),
        area,
    )
    apartments[:60].to_csv(train_path := tmp_path / "flats.csv", index=False, sep=";", decimal=",")
    apartments[60:].to_csv(test_path := tmp_path / "later.csv", index=False)

    open_tab(page, "Data")
    page.get_by_label("Or the path of a data file").fill(f'"{train_path}"')
    page.keyboard.press("Enter")
    expect(get_column_row(page, "area")).to_contain_text("target")
    select_option(page, "Column to predict", "rent")
    expect(get_column_row(page, "rent")).to_contain_text("target")
    fill_train_form(page, "SVM", "Supplied test set", C=10)
    page.get_by_role("button", name="Start").click()
    expect(page.get_by_role("alert").filter(has_text="Choose the test file first")).to_be_visible()
    upload_files(page, "a test file", test_path)
    expect(page.get_by_text("Test set: later.csv")).to_be_visible()
    run_training(page)
    expected = workbench.evaluate(train_path, test_path, target="rent", model="svm", C=10)
    assert float(get_metric(page, "RMSE").inner_text()) == pytest.approx(expected.loss, rel=1e-3)
    assert "on later.csv" in run_command_line(copy_command(page, "evaluate"), tmp_path)

    open_tab(page, "Boundary")
    expect(get_metric(page, "Training RMSE")).to_be_visible()
    open_tab(page, "Predict")
    select_latest_run(page)
    page.get_by_label("size").fill("50.125")
    page.get_by_label("listed").fill("2021-03-04")
    page.get_by_role("button", name="Categories of area").click()
    page.locator(".q-menu").get_by_text("south").click()
    row = pd.DataFrame({"size": [50.125], "listed": ["2021-03-04"], "area": ["south"]})
    expect(page.locator(".row-prediction .large-text")).to_have_text(
        f"{expected.model.predict(row)[0]:.5g}"
    )
    page.get_by_label("listed").fill("soon")
    expect(page.locator(".card", has_text="Type a row").get_by_role("alert")).to_have_text(
        re.compile("^listed: 'soon' is not a date")
    )


def test_a_sheet_and_a_columns_type_can_be_chosen(page, tmp_path):
    shops = pd.DataFrame({"district": np.arange(30) % 3, "sold": np.arange(30) % 3 == 1})
    with pd.ExcelWriter(workbook_path := tmp_path / "book.xlsx", engine="xlsxwriter") as writer:
        pd.concat([shops, shops]).to_excel(writer, sheet_name="last year", index=False)
        shops.to_excel(writer, sheet_name="this year", index=False)
    open_data(page, workbook_path)
    expect(page.locator("header")).to_contain_text("60 rows")
    select_option(page, "Sheet", "this year")
    expect(page.locator("header")).to_contain_text("30 rows")
    get_column_row(page, "district").click()
    select_option(page, "Treat district as", "Categories")
    expect(get_column_row(page, "district")).to_contain_text("category")
    expect(get_column_row(page, "district")).to_contain_text("0 (10)")
    fill_train_form(page, "Logistic regression", C=100, Folds=3)
    run_training(page)
    expect(page.locator(".run-settings")).to_contain_text("sheet 'this year'")
    # A linear model reaches this only if `district` is one-hot encoded.
    expect(get_metric(page, "Accuracy")).to_have_text("100.00%")
    assert "100.00% (30 of 30)" in run_command_line(copy_command(page, "evaluate"), tmp_path)


def test_stop_kills_the_training_process(page, server, tmp_path):
    rng = np.random.default_rng(0)  # Noise with a huge C, which would take hours.
    noise = pd.DataFrame({"x": rng.random(3000), "y": rng.random(3000)})
    noise.assign(side=rng.choice(["a", "b"], 3000)).to_csv(tmp_path / "noise.csv", index=False)
    open_data(page, tmp_path / "noise.csv")
    fill_train_form(page, "SVM", C=1e12, gamma=100, Folds=1000)
    run_count = page.locator(".run-list .q-item").count()
    page.get_by_role("button", name="Start").click()
    expect(page.get_by_role("status").filter(has_text="of 1000: training")).to_be_visible()
    worker = server.find_worker()

    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_text("Stopped.")).to_be_visible()
    assert not worker.is_running()
    expect(page.locator(".run-list .q-item")).to_have_count(run_count)
    fill_train_form(page, "Logistic regression", "Percentage split", C="")
    run_training(page)
    assert shlex.split(copy_command(page, "evaluate"))[-2:] == ["--split", "0.66"]


def test_invalid_files_and_settings_show_an_error(page, tmp_path):
    (tmp_path / "good.arff").write_bytes(IRIS.read_bytes())
    open_data(page, tmp_path / "good.arff")
    error_label = page.locator(".error-message:visible")
    (invalid_path := tmp_path / "bad.arff").write_text(
        "@relation r\n@attribute a real\n@data\n1\nmany\n"
    )
    upload_files(page, "a data file", invalid_path)
    expect(error_label).to_have_text(re.compile(r"^bad\.arff, line 5.*'many'"))
    (empty_path := tmp_path / "empty.csv").touch()
    upload_files(page, "a data file", empty_path)
    expect(error_label).to_have_text("empty.csv: the file is empty")
    upload_files(page, "a data file", invalid_path, IRIS)
    expect(error_label).to_contain_text("Choose one file")
    page.get_by_label("Or the path of a data file").fill(str(tmp_path / "absent.csv"))
    page.get_by_role("button", name="Open").click()
    expect(error_label).to_contain_text("absent.csv: ")

    expect(page.get_by_text("Up to 1 GB")).to_be_visible()
    with (huge_path := tmp_path / "huge.csv").open("wb") as file:
        file.truncate(10**9 + 1)  # A sparse file, which uses no disk space.
    upload_files(page, "a data file", huge_path)
    expect(error_label).to_contain_text("The upload limit is 1 GB")
    huge_path.unlink()
    expect(page.locator("header")).to_contain_text("good.arff")

    fill_train_form(page, "SVM", C=-1, Folds=3)
    page.get_by_role("button", name="Start").click()
    expect(error_label).to_have_text(re.compile("^C must be a number .*, not -1"))
    fill_train_form(page, "SVM", C="0,5")
    page.get_by_role("button", name="Start").click()
    expect(error_label).to_have_text("C must be a number such as 0.5, not '0,5'.")
    open_tab(page, "Predict")
    upload_files(page, "a saved model", invalid_path)
    expect(page.locator(".file-chooser").get_by_role("alert")).to_have_text(
        re.compile(r"bad\.arff.* model")
    )


def test_column_names_and_labels_are_escaped(page, tmp_path):
    tag, label = "<img src=x onerror=hit=1>", '=1+1"<b id=hit>'
    names = [
        tag,
        "{{hit=1}}`${hit=1}`",
        "'; touch hit; $(touch hit)",
        "a\x1b[201~b",
        ":x",
        "</script>",
    ]
    rows = [
        [k % 7, k % 5, k % 3, k % 4, "@ab"[k % 3], [label, "$x^$"][k % 7 > 3]] for k in range(40)
    ]
    with (path := tmp_path / "-{a} $(touch hit)<i>.csv").open("w", newline="") as file:
        csv.writer(file).writerows([names, *rows])

    def check_no_injection():
        assert page.evaluate("window.hit") is None
        expect(
            page.locator("#app img:not(.plot img), #app b, header i:not(.q-icon)")
        ).to_have_count(0)

    open_data(page, path)
    page.reload()  # A load embeds the names in the HTML, whereas updates use the websocket.
    for name in names[2], r"a\x1b[201~b":
        get_column_row(page, name).get_by_role("checkbox").click()
        expect(get_column_row(page, name)).to_contain_text("excluded")
    get_column_row(page, tag).click()
    expect(page.get_by_label("Treat <img")).to_be_visible()
    page.get_by_role("tab", name="First rows").click()
    expect(page.get_by_role("cell", name=label, exact=True).first).to_be_visible()
    check_no_injection()

    fill_train_form(page, "Logistic regression", C="", Folds=2)
    run_training(page)
    page.get_by_role("tab", name="Report").click()
    expect(page.locator(".report")).to_contain_text(label)
    check_no_injection()
    line = copy_command(page, "train")
    assert line.isprintable()
    run_command_line(line, tmp_path)
    assert not (tmp_path / "hit").exists()
    (directory := tmp_path / "downloads").mkdir()
    for model_path in download_file(page, "Download the model", directory), *tmp_path.glob("*.wm"):
        assert set(widemargin.load(model_path).columns) == {*names[:2], ":x"}

    open_tab(page, "Boundary")
    expect(page.get_by_alt_text("SVM with")).to_be_visible()
    check_no_injection()
    open_tab(page, "Predict")
    select_latest_run(page)
    expect(page.locator(".row-prediction")).to_contain_text(label)
    upload_files(page, "a file to predict", path)
    expect(page.locator(".file-predictions")).to_contain_text("40 rows")
    page.get_by_role("combobox", name="Columns to copy").click()
    page.get_by_role("option", name=":x").click()
    page.keyboard.press("Escape")
    expect(page.locator(".command")).to_contain_text("--keep")
    check_no_injection()
    written = pd.read_csv(download_file(page, "Download the predictions", directory))
    assert set(written["prediction"]) == {f"'{label}", "$x^$"}
    assert set(written[":x"]) == {"'@", "a", "b"}
