"""Write files atomically."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

AnyPath = str | os.PathLike[str]


def check_not_input(path: AnyPath, inputs: Iterable[AnyPath]) -> None:
    """Raise ValueError if `path` is the same file as one of `inputs`, even through a link."""
    for input_path in inputs:
        if Path(path).exists() and Path(input_path).exists() and Path(path).samefile(input_path):
            raise ValueError(f"{path}: this is an input file; choose another name for the output")


@contextmanager
def write_atomically(path: AnyPath) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` if the block succeeds."""
    if Path(path).exists() and not (Path(path).is_file() or Path(path).is_dir()):
        yield Path(path)  # A pipe or a device, such as /dev/stdout, must not be replaced.
        return
    target_path = Path(path).resolve()
    temporary_path = target_path.with_name(f".{secrets.token_hex(8)}{target_path.suffix}")
    try:
        temporary_path.touch(exist_ok=False)
        if target_path.is_file():
            shutil.copymode(target_path, temporary_path)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(target_path)
    except Exception as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # The writer's cleanup failed.
            raise error.__context__ from None
        if not isinstance(error, OSError) or not error.errno:
            raise
        if error.filename not in (None, str(temporary_path)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error  # Name the user's path.
    finally:
        temporary_path.unlink(missing_ok=True)
