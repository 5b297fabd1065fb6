"""Checks of output suffixes, which keep swapped arguments from overwriting a data file."""

from pathlib import Path

from widemargin.core.writing import AnyPath


def check_html_suffix(output: AnyPath) -> None:
    if Path(output).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"{output}: a report's name must end in .html")


def get_image_format(output: AnyPath) -> str:
    image_format = Path(output).suffix[1:].lower()
    if image_format not in ("png", "svg", "pdf", "jpg", "jpeg"):
        raise ValueError(f"{output}: a plot's name must end in .png, .svg, .pdf or .jpg")
    return image_format
