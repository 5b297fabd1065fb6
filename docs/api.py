"""Generate api.md from the public signatures and docstrings: python docs/api.py"""

import dataclasses
import inspect
from pathlib import Path

import widemargin

GUIDE_LINKS = {
    widemargin: "[estimators](estimators.md), [files](files.md) and [deployment](deployment.md)",
    widemargin.workbench: "[the workbench](workbench.md)",
    widemargin.plot: "[plots](plots.md)",
    widemargin.descent: "[descent](descent.md)",
}


def is_result_type(member):
    """Return whether `member` is listed by name only: a dataclass or a type alias."""
    if not (inspect.isclass(member) or inspect.isfunction(member)) or not member.__doc__:
        return True
    return dataclasses.is_dataclass(member) and member is not widemargin.workbench.Settings


def format_parameter(member, parameter):
    prefix = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
    if parameter.default is parameter.empty:
        return f"`{prefix}{parameter.name}`"
    default = parameter.default
    if dataclasses.is_dataclass(member):  # The signature hides a default_factory's value.
        default = getattr(member(), parameter.name)
    return f"`{parameter.name}={getattr(default, '__name__', repr(default))}`"


def format_row(name, member):
    summary = " ".join(member.__doc__.split("\n\n")[0].split()).replace("|", r"\|")
    signature = inspect.signature(member)
    parameters = ", ".join(format_parameter(member, p) for p in signature.parameters.values())
    if member is widemargin.GridSearchCV:
        parameters = "As in scikit-learn"
    return f"| `{name}` | {summary} | {parameters} |"


def generate_reference():
    lines = ["# API reference", "", "`help()` describes each parameter and attribute."]
    for module, links in GUIDE_LINKS.items():
        lines += ["", f"## {module.__name__}", "", f"See {links}.", ""]
        lines += ["| Name | Description | Parameters |", "|---|---|---|"]
        type_names = []
        for name in module.__all__:
            if is_result_type(member := getattr(module, name)):
                type_names.append(f"`{name}`")
            else:
                lines.append(format_row(name, member))
        lines += ["", f"Result and data types: {', '.join(type_names)}."]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(generate_reference(), encoding="utf-8")
