"""The error for a feature whose optional dependencies are not installed."""

from __future__ import annotations

from importlib import import_module


def require_extra(extra: str, feature: str, *module_names: str) -> None:
    """Import `module_names`, or raise an ImportError that says how to install `extra`.

    `feature` begins the message, as in `require_extra("dask", "--cluster", "dask", "distributed")`.
    The error keeps the type and `name` of its cause: ModuleNotFoundError for an absent module.
    """
    for module_name in module_names:
        try:
            import_module(module_name)
        except ImportError as error:
            raise type(error)(
                f"{feature} needs the '{extra}' extra, and {module_name} cannot be imported "
                f"({error}). Install it from your clone of widemargin with: "
                f'pip install ".[{extra}]"',
                name=error.name,
            ) from error
