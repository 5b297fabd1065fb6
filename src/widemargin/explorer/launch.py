"""Open the page in the user's browser, without the token in any process's arguments.

Other users can read those arguments, so the browser gets the path of a private HTML file that
redirects to the page. The file must be where the browser can read it.
"""

import os
import platform
import subprocess
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from urllib.parse import quote


def is_wsl() -> bool:
    return sys.platform == "linux" and "microsoft" in platform.release().lower()


def _get_redirect_directory(private_directory: Path) -> Path:
    """Prefer the home directory on Linux: a Snap cannot read /tmp or hidden directories."""
    home = Path.home()
    if sys.platform == "linux" and not is_wsl() and os.access(home, os.W_OK):
        return home
    return private_directory


def _open_in_windows(path: Path) -> None:
    command = ["wslpath", "-w", str(path)]
    windows_path = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    if "BROWSER" in os.environ:
        url_path = quote(PureWindowsPath(windows_path).as_posix(), safe="/:$")
        webbrowser.open(f"file:{url_path}" if url_path.startswith("//") else f"file:///{url_path}")
    else:  # explorer.exe's exit status is 1 even on success.
        subprocess.run(["explorer.exe", windows_path], capture_output=True, check=False)


def open_file(path: Path) -> None:
    """Open `path` in the browser, which under WSL is Windows' unless `BROWSER` names another."""
    if is_wsl() and ".exe" in os.environ.get("BROWSER", ".exe").lower():
        with suppress(OSError, subprocess.CalledProcessError):  # Interop may be disabled.
            return _open_in_windows(path)
    webbrowser.open(path.as_uri())


@contextmanager
def open_browser(url: str, private_directory: Path) -> Iterator[Path]:
    """Yield the redirect file, which has mode 0600 and is deleted when the block ends."""
    directory = _get_redirect_directory(private_directory)
    with tempfile.NamedTemporaryFile(
        "w", prefix="widemargin-", suffix=".html", dir=directory, delete_on_close=False
    ) as file:
        file.write(f'<!doctype html><meta http-equiv="refresh" content="0; url={url}">')
        file.close()
        # Some browsers do not return until they are closed.
        threading.Thread(target=open_file, args=[Path(file.name)], daemon=True).start()
        yield Path(file.name)
