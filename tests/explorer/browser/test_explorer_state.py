"""The displayed state matches the state in use, across uploads, windows, reloads and tabs."""

import base64
import re

import numpy as np
import pandas as pd
import pytest
from page_driver import (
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
    wait_for_uploads,
)
from playwright.sync_api import expect

from widemargin import workbench

UPLOAD_REPEAT_COUNT = 3


@pytest.fixture
def shops_path(tmp_path, request):
    """A table with an identifier, under a name that no other test has opened."""
    rng = np.random.default_rng(0)
    size, area = rng.uniform(30, 120, 60).round(1), rng.choice(["north", "south"], 60)
    table = pd.DataFrame({"id": [f"s{k}" for k in range(60)], "size": size, "area": area})
    table = table.assign(age=rng.uniform(0, 9, 60).round(1), sold=np.where(size > 70, "y", "n"))
    table.to_csv(path := tmp_path / f"{request.node.name[5:30]}.csv", index=False)
    return path


def train_logistic(page):
    fill_train_form(page, "Logistic regression", C="", Folds=3)
    run_training(page)


def test_each_upload_shows_its_result_or_the_read_error(page, shops_path, tmp_path):
    def upload_and_wait(noun, path):
        with page.expect_response(re.compile("/upload/")) as response:
            upload_files(page, noun, path)
        assert response.value.ok
        wait_for_uploads(page)

    def check_uploads(noun, result, expected):
        for _ in range(UPLOAD_REPEAT_COUNT):
            upload_and_wait(noun, corrupt_path)
            expect(error_label).to_have_text(re.compile(r"^broken\.csv, line 62"))
            upload_and_wait(noun, shops_path)
            expect(error_label).to_have_count(0)
            expect(result).to_contain_text(expected)
            wait_for_uploads(page)
            expect(error_label).to_have_count(0)

    error_label = page.locator(".error-message:visible")
    (corrupt_path := tmp_path / "broken.csv").write_text(
        shops_path.read_text() + "s,1,north,2,y,3,4\n"
    )
    open_data(page, shops_path)
    for _ in range(UPLOAD_REPEAT_COUNT):
        upload_and_wait("a data file", corrupt_path)
        expect(error_label).to_have_text(re.compile(r"^broken\.csv, line 62"))
        # The tab is rebuilt around the new table, which may cancel the finished request.
        upload_files(page, "a data file", shops_path)
        expect(error_label).to_have_count(0)
        wait_for_uploads(page)
        expect(page.locator("header")).to_contain_text("60 rows")
        expect(error_label).to_have_count(0)
    fill_train_form(page, "Logistic regression", "Supplied test set", C="")
    check_uploads("a test file", page.get_by_text("Test set:"), shops_path.name)

    pd.read_csv(shops_path)[:20].to_csv(typed_path := tmp_path / "typed.csv", index=False)
    page.get_by_label("Or the path of a test file").fill(str(typed_path))  # Without Enter.
    run_training(page)
    expect(page.locator(".test-method")).to_contain_text("typed.csv")
    open_tab(page, "Predict")
    select_latest_run(page)
    check_uploads(
        "a file to predict", page.locator(".file-predictions"), f"60 rows of {shops_path.name[:10]}"
    )


def test_every_window_shows_the_inputs_that_a_run_uses(page, context, server, shops_path):
    open_data(page, shops_path)
    other = context.new_page()
    other.goto(server.url)
    get_column_row(other, "age").get_by_role("checkbox").click()
    expect(get_column_row(page, "age")).to_contain_text("excluded")
    fill_train_form(other, "Logistic regression", C="", Folds=3)
    get_column_row(page, "area").get_by_role("checkbox").click()
    expect(other.locator(".input-summary")).to_have_text("Predicts 'sold' from 'size'.")
    run_training(other)
    expect(other.locator(".run-settings")).to_contain_text("without 'area', 'age'")

    select_all = page.get_by_role("checkbox", name="Use every input")
    select_all.click()
    expect(get_column_row(page, "age")).to_contain_text("input")
    select_all.click()
    expect(other.locator(".input-summary")).to_contain_text("no input")
    other.get_by_role("button", name="Start").click()
    expect(other.get_by_role("alert").filter(has_text="No column is an input")).to_be_visible()
    select_all.click()
    expect(get_column_row(page, "size")).to_contain_text("input")
    expect(get_column_row(page, "id")).to_contain_text("excluded")

    open_tab(page, "Predict")
    run_training(other)
    title = other.get_by_role("heading", name="Run ").inner_text()
    page.get_by_role("combobox", name="Model to predict with").click()
    expect(page.get_by_role("option", name=title)).to_be_visible()
    page.keyboard.press("Escape")
    other.close()


def test_a_field_keeps_its_focus_and_text_when_the_columns_change(
    page, context, server, shops_path
):
    open_data(page, shops_path)
    other = context.new_page()
    other.goto(server.url)
    checkbox = get_column_row(other, "age").get_by_role("checkbox")
    expect(checkbox).to_be_visible()
    fill_train_form(page, "Logistic regression", C="1")
    checkbox.click()
    expect(page.locator(".input-summary")).to_contain_text("but 'age'")
    other.close()
    page.keyboard.type("25")
    expect(page.get_by_role("textbox", name="C", exact=True)).to_have_value("125")


def test_a_closed_menu_does_not_take_the_focus_back(page, shops_path):
    open_data(page, shops_path)
    fill_train_form(page, "SVM", C="1")
    expect(page.locator("[id^=q-portal--menu]")).to_have_count(0)  # The transition has ended.
    expect(page.get_by_role("textbox", name="gamma")).to_be_focused()


def test_runs_show_their_differences_and_removal_can_be_undone(page, shops_path):
    open_data(page, shops_path)
    train_logistic(page)
    page.get_by_text("More options").click()
    balance = page.get_by_role("checkbox", name="Balance the classes")
    balance.click()
    run_training(page)
    balance.click()
    runs = page.locator(".run-list .q-item")
    expect(runs.first).to_contain_text(re.compile("balanced classes.*Accuracy"))
    expect(runs.nth(1)).not_to_contain_text("balanced")
    page.get_by_role("tab", name="Compare runs").click()
    rows = page.locator(".q-table").last.locator("tbody tr")
    expect(rows).to_contain_text(["within sampling error"] * 2)
    page.get_by_role("tab", name="Report").click()

    run_count, title = runs.count(), page.get_by_role("heading", name="Run ").inner_text()
    remove = page.get_by_role("button", name="Remove this run")
    remove.click()
    expect(runs).to_have_count(run_count - 1)
    remove.dispatch_event("click", {"detail": 2})  # The second click of a slow double-click.
    page.get_by_role("button", name="Undo").click()
    expect(page.get_by_role("heading", name=title)).to_be_visible()
    expect(runs).to_have_count(run_count)


def test_predict_uses_typed_values_and_the_selected_sheet_and_columns(page, shops_path, tmp_path):
    open_data(page, shops_path)
    train_logistic(page)
    open_tab(page, "Predict")
    select_latest_run(page)
    page.get_by_role("textbox", name="area").fill("sou")
    page.keyboard.press("Tab")
    expect(page.locator(".row-prediction")).to_contain_text(
        re.compile("not seen in training.*'sou'")
    )
    error_label = page.locator(".card", has_text="Type a row").get_by_role("alert")
    page.get_by_role("textbox", name="size").fill("large")
    expect(error_label).to_have_text(re.compile("^size: 'large'"))
    page.get_by_role("textbox", name="size").fill("35,5")
    expect(error_label).to_have_count(0)
    expect(page.locator(".row-prediction .large-text")).to_have_text("n")
    page.get_by_role("textbox", name="size").fill("110")
    expect(page.locator(".row-prediction .large-text")).to_have_text("y")

    rows = pd.read_csv(shops_path).drop(columns=["id", "sold"]).assign(owner="Ann")
    with pd.ExcelWriter(workbook_path := tmp_path / "new.xlsx", engine="xlsxwriter") as writer:
        rows[:30].to_excel(writer, sheet_name="old", index=False)
        rows[:7].to_excel(writer, sheet_name="new", index=False)
    upload_files(page, "a file to predict", workbook_path)
    expect(page.locator(".file-predictions")).to_contain_text("30 rows of new.xlsx")
    select_option(page, "Sheet", "new")
    expect(page.locator(".file-predictions")).to_contain_text("7 rows of new.xlsx")
    page.get_by_role("combobox", name="Columns to copy").click()
    expect(page.get_by_role("option")).to_have_text(list(rows.columns))
    page.get_by_role("option", name="owner").click()
    expect(page.locator(".command")).to_contain_text("--keep owner")
    page.reload()
    expect(page.locator(".command")).to_contain_text(re.compile("--sheet new .*--keep owner"))
    predictions = pd.read_csv(download_file(page, "Download the predictions", tmp_path))
    assert predictions["owner"].tolist() == ["Ann"] * 7


def test_fold_and_format_options_reach_the_run_and_its_command(page, tmp_path):
    rng = np.random.default_rng(0)
    visits = pd.DataFrame({"city": ["Łódź", "Gdańsk", "Płock", "Toruń"] * 15, "day": range(60)})
    visits["dose"] = rng.normal(size=60).round(3)
    visits["well"] = np.where(visits["dose"] > 0, "yes", "no")
    visits.to_csv(path := tmp_path / "my visits.csv", sep=";", index=False, encoding="cp1250")
    open_data(page, path)
    select_option(page, "Encoding", "cp1252")
    expect(get_column_row(page, "city")).to_contain_text("£ód")
    select_option(page, "Encoding", "cp1250")
    expect(get_column_row(page, "city")).to_contain_text("Łódź")
    select_option(page, "Separator", "semicolon")
    wait_for_uploads(page)

    fill_train_form(page, "Logistic regression", C="", Folds=3)
    select_option(page, "Group column", "city")
    run_training(page)
    expect(page.locator(".test-method")).to_contain_text("grouped by 'city'")
    expected = workbench.evaluate(path, model="logistic", folds=3, group="city", encoding="cp1250")
    accuracy = f"{expected.metrics['accuracy']:.2%}"
    expect(get_metric(page, "Accuracy")).to_have_text(accuracy)
    line = copy_command(page, "evaluate")
    assert "--separator ';' --encoding cp1250" in line and "--group city" in line
    assert accuracy in run_command_line(line, tmp_path)
    select_option(page, "Shell", "cmd")
    expect(page.locator(".command").first).to_contain_text('evaluate "my visits.csv"')

    select_option(page, "Group column", "automatic")
    select_option(page, "Time column", "day")
    run_training(page)
    expect(page.locator(".test-method")).to_contain_text("forward validation on 'day'")
    page.get_by_role("checkbox", name="Shuffle the rows").click()
    expect(page.get_by_role("combobox", name="Time column")).to_have_value("automatic")
    run_training(page)
    expect(page.locator(".command").first).to_contain_text("--shuffle")

    (other := tmp_path / "other.csv").write_text("a,b,c\n1,2,x\n3,4,y\n")
    open_data(page, other)  # The format options belong to the earlier file.
    expect(page.locator("header")).to_contain_text("2 rows, 3 columns")


def test_a_column_with_nonnumeric_values_can_be_opened_as_categories(page, tmp_path):
    rows = [f"{'faulty' if k == 50 else k % 17 + 0.5},{k % 5},{'ab'[k % 2]}" for k in range(100)]
    (path := tmp_path / "meters.csv").write_text("\n".join(["reading,floor,state", *rows]) + "\n")
    open_tab(page, "Data")
    upload_files(page, "a data file", path)
    page.get_by_role("button", name="Read 'reading' as categories").click()
    expect(get_column_row(page, "reading")).to_contain_text("category")


def test_a_reload_keeps_the_boundary_slice(page, tmp_path):
    values = np.random.default_rng(0).integers(2, size=(200, 30)) + 0.5
    table = pd.DataFrame(values).add_prefix("x").assign(high=values.sum(axis=1) > 33)
    table.to_csv(path := tmp_path / "wide.csv", index=False)
    open_data(page, path)
    open_tab(page, "Boundary")
    expect(page.get_by_role("combobox", name="X axis")).not_to_have_value("")
    image_url = page.get_by_alt_text("SVM with").get_attribute("src")
    assert b"a borderline row" in base64.b64decode(image_url.partition(",")[2])
    page.reload()
    wait_for_plots(page)
    assert page.get_by_alt_text("SVM with").get_attribute("src") == image_url


def test_columns_can_be_chosen_by_keyboard_on_a_narrow_screen(page, shops_path):
    size = page.viewport_size
    page.set_viewport_size({"width": 390, "height": 800})
    try:
        open_tab(page, "Data")
        # Playwright's interception of the dialog starts asynchronously, and can miss a key press.
        file_input = page.locator("input[type=file]")
        file_input.evaluate(
            "input => input.onclick = event => (input.dataset.opened = 1, event.preventDefault())"
        )
        page.get_by_role("button", name="Choose or drop a data file").press("Enter")
        expect(file_input).to_have_attribute("data-opened", "1")
        upload_files(page, "a data file", shops_path)
        expect(page.locator("header")).to_contain_text(shops_path.name)
        page.get_by_role("checkbox", name="Use size").focus()
        page.keyboard.press("Space")
        expect(get_column_row(page, "size")).to_contain_text("excluded")
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.get_by_role("combobox", name="Treat size as")).to_be_visible()
        for tab in "Data", "Train", "Boundary", "Predict":
            expect(page.get_by_role("tab", name=tab, exact=True)).to_be_in_viewport(ratio=1)
        for tab in "Data", "Train", "Boundary", "Predict":
            open_tab(page, tab)
            assert page.evaluate("document.documentElement.scrollWidth") <= 390
    finally:
        page.set_viewport_size(size)
