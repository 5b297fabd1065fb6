"""The progress display, in a log file and on a terminal."""

import threading

import pytest

from widemargin.core.progress import display_progress


@pytest.fixture(autouse=True)
def log_file(monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")


@pytest.mark.parametrize(("transient", "expected"), [(False, "[b]\n[b]\n"), (True, "")])
def test_only_a_persistent_display_prints_at_start_and_end(transient, expected, capsys):
    with display_progress(lambda _: "[b]", 3600, transient=transient):
        pass
    assert capsys.readouterr() == ("", expected)


def test_long_step_prints_lines_and_an_error_stops_the_thread(capsys):
    formatted = threading.Event()

    def format_line(elapsed_seconds):
        formatted.set()
        return "working"

    threads = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt), display_progress(format_line, 0.001, transient=True):
        assert formatted.wait(60)
        raise KeyboardInterrupt
    assert set(threading.enumerate()) <= threads
    assert set(capsys.readouterr().err.splitlines()) == {"working"}
