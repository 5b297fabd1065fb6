"""Detect the user's shell, and quote arguments for it."""

import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress

import psutil

# No supported shell gives these characters a meaning, and PowerShell keeps such a token as text.
_SAFE_ARGUMENT = re.compile(r"--[A-Za-z][\w-]*|[A-Za-z_][\w./-]*|\d+(\.\d+)?", re.ASCII)
_SAFE_CMD_ARGUMENT = re.compile(r"[\w./\\:-]+")
# PowerShell also treats typographic single quotes as delimiters.
_POWERSHELL_QUOTES = re.compile("['\u2018-\u201b]")
_SHELL_BY_PROCESS_NAME = {
    **dict.fromkeys(("sh", "bash", "dash", "ksh", "zsh"), "POSIX"),
    **dict.fromkeys(("pwsh", "powershell", "powershell_ise"), "PowerShell"),
    "fish": "fish",
    "cmd": "cmd",
}


def _quote_posix(argument: str) -> str:
    quoted = shlex.quote(argument)
    return f"'{quoted}'" if quoted.startswith("=") else quoted  # zsh expands =name to a path.


def _quote_fish(argument: str) -> str:
    return "'" + re.sub(r"['\\]", r"\\\g<0>", argument) + "'"


def _quote_powershell(argument: str) -> str:
    return "'" + _POWERSHELL_QUOTES.sub(r"\g<0>\g<0>", argument) + "'"


def _quote_cmd(argument: str) -> str:
    """Quote for the C runtime's argument parser, and then for cmd.exe, which parses it first."""
    if _SAFE_CMD_ARGUMENT.fullmatch(argument):
        return argument
    escaped = re.sub(r'(\\*)"', r'\1\1\\"', argument)
    quoted = '"' + re.sub(r"(\\+)\Z", r"\1\1", escaped) + '"'
    # Double quotes do not stop variable expansion, and an inner one would end the quoting.
    return re.sub(r'[()%!^"<>&|]', r"^\g<0>", quoted) if set(argument) & set('%!"') else quoted


_QUOTE_FUNCTIONS: dict[str, Callable[[str], str]] = {
    "POSIX": _quote_posix,
    "fish": _quote_fish,
    "PowerShell": _quote_powershell,
    "cmd": _quote_cmd,
}
SHELLS = tuple(_QUOTE_FUNCTIONS)


def quote_argument(argument: str, shell: str) -> str:
    return argument if _SAFE_ARGUMENT.fullmatch(argument) else _QUOTE_FUNCTIONS[shell](argument)


def detect_shell() -> str:
    """Return the nearest shell among this process's ancestors, or else the platform's default."""
    with suppress(psutil.Error):
        for process in psutil.Process().parents():
            if shell := _SHELL_BY_PROCESS_NAME.get(process.name().lower().removesuffix(".exe")):
                return shell
    return "PowerShell" if os.name == "nt" else "POSIX"
