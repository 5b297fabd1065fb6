"""Start the Explorer from its command, and drive its page in headless Chromium."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import chdir, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from playwright.sync_api import expect, sync_playwright
from typer.testing import CliRunner

from widemargin.cli import app

IRIS = Path(__file__).parents[3] / "examples" / "iris.arff"
# Only a failing step waits this long. On a slow machine, the first fit compiles for minutes.
TIMEOUT_SECONDS = float(os.environ.get("WIDEMARGIN_TEST_TIMEOUT", 400))
expect.set_options(timeout=TIMEOUT_SECONDS * 1000)


class Server:
    """A `widemargin explore` process, with its temporary files and error log in `directory`."""

    def __init__(self, directory, *arguments, **environment):
        self.temporary_directory = directory / "temporary"
        self.temporary_directory.mkdir()
        self.log_path = directory / "stderr.txt"
        with self.log_path.open("w") as log:
            self.process = psutil.Popen(
                [sys.executable, "-m", "widemargin", "explore", *map(str, arguments)],
                env={**os.environ, "TMPDIR": str(self.temporary_directory), **environment},
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        match = re.search(r"http://\S+", self.process.stdout.readline())
        assert match, self.log_path.read_text()
        self.url = match[0]
        parts = urlsplit(self.url)
        self.host, self.port, self.path = parts.netloc, parts.port, parts.path

    def find_worker(self):
        """Return the training process."""
        children = self.process.children()
        (worker,) = (child for child in children if "spawn_main" in str(child.cmdline()))
        return worker

    def stop(self, signum=signal.SIGINT):
        """Send `signum`, and return the exit status."""
        if self.process.poll() is None:
            self.process.send_signal(signum)
        self.process.stdout.close()
        return self.process.wait(TIMEOUT_SECONDS)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


@contextmanager
def launch_chromium():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    assert executable, "Chromium must be on PATH. On Debian: apt-get install chromium"
    flags = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=flags)


def open_tab(page, name):
    """Open one of the four tabs, and wait for an element that is unique to it."""
    page.get_by_role("tab", name=name, exact=True).click()
    unique_elements = {
        "Data": page.get_by_label("Or the path of a data file"),
        "Train": page.get_by_role("button", name="Start"),
        "Boundary": page.get_by_role("slider", name="C", exact=True),
        "Predict": page.get_by_label("Or the path of a saved model"),
    }
    expect(unique_elements[name]).to_be_visible()


def upload_files(page, noun, *paths):
    chooser = page.locator(".file-chooser", has_text=f"Choose or drop {noun}")
    chooser.locator("input[type=file]").set_input_files(paths)


def wait_for_uploads(page):
    """Wait until no upload is in progress, in the browser or in the server."""
    expect(page.locator(".file-chooser .q-spinner, .file-chooser[aria-busy=true]")).to_have_count(0)


def open_data(page, path):
    open_tab(page, "Data")
    upload_files(page, "a data file", path)
    expect(page.locator("header")).to_contain_text(path.name)


def select_option(page, label, option):
    page.get_by_role("combobox", name=label, exact=True).click()
    page.get_by_role("option", name=option, exact=True).click()
    expect(page.get_by_role("listbox")).to_be_hidden()


def select_latest_run(page):
    """Select the last run on the Predict tab, where a saved model would otherwise stay in use."""
    select = page.get_by_role("combobox", name="Model to predict with")
    select.click()
    page.get_by_role("option", name=re.compile("^Run ")).last.click()
    expect(page.get_by_role("listbox")).to_be_hidden()
    expect(select).to_have_value(re.compile("^Run "))


def fill_train_form(page, model, mode="Cross-validation", **values):
    open_tab(page, "Train")
    select_option(page, "Model", model)
    if model == "SVM":
        select_option(page, "kernel", "default")
        values = {"C": "", "gamma": ""} | values
    page.get_by_role("radio", name=mode).click()
    for name, value in values.items():
        field = page.get_by_role("textbox", name=name, exact=True)
        field.fill(str(value))
        assert field.input_value() == str(value)


def run_training(page):
    """Start a run, and wait for its result."""
    runs = page.locator(".run-list .q-item")
    run_count = runs.count()
    page.get_by_role("button", name="Start").click()
    expect(runs).to_have_count(run_count + 1)


def wait_for_plots(page):
    expect(page.locator(".plot").first).to_be_attached()
    expect(page.locator(".plot[aria-busy=true]")).to_have_count(0)


def download_file(page, button_name, directory):
    with page.expect_download() as download:
        page.get_by_role("button", name=button_name).click()
    path = directory / download.value.suggested_filename
    download.value.save_as(path)
    return path


def get_metric(page, name):
    return page.locator(".metric", has=page.get_by_text(name, exact=True)).locator(".large-text")


def get_column_row(page, name):
    return page.locator(".column-list tbody tr", has=page.get_by_text(name, exact=True))


def copy_command(page, subcommand):
    """Copy the POSIX form of `subcommand` with its button, and return the clipboard's text."""
    select_option(page, "Shell", "POSIX")
    line = page.locator(".command", has_text=f"widemargin {subcommand}")
    page.evaluate("navigator.clipboard.writeText('')")
    line.get_by_role("button", name="Copy").click()
    return page.evaluate("""async () => {
        for (let attempt = 0; attempt < 600 && !await navigator.clipboard.readText(); attempt++)
            await new Promise(resolve => setTimeout(resolve, 100));
        return navigator.clipboard.readText();
    }""")


def run_command_line(line, directory):
    """Split `line` with a real shell, run the command in `directory`, and return its output."""
    script = f"widemargin() {{ printf '%s\\0' \"$@\"; }}\n{line}"
    shell = subprocess.run(["sh", "-c", script], cwd=directory, capture_output=True, check=True)
    with chdir(directory):
        result = CliRunner().invoke(app, shell.stdout.decode().split("\0")[:-1])
    assert result.exit_code == 0, result.output
    return result.stdout
