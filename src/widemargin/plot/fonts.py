"""Font fallback for user text in scripts that Matplotlib's default font does not cover."""

import os
import warnings
from functools import cache

from matplotlib import rcParams
from matplotlib.font_manager import FontManager, FontProperties, findfont, fontManager, get_font


@cache
def _list_fallback_fonts() -> list[tuple[str, str]]:
    """Return the family and path of each installed font, sans-serif families first."""
    # The cached list omits the fonts that were installed after Matplotlib's first run.
    fontManager.ttflist += set(FontManager().ttflist) - set(fontManager.ttflist)
    paths = {font.name: font.fname for font in fontManager.ttflist if font.style == "normal"}
    fonts = sorted(paths.items(), key=lambda font: ("Sans" in font[0], font[0]), reverse=True)
    # Last Resort covers all of Unicode, but only with placeholder glyphs.
    return [font for font in fonts if "Last Resort" not in font[0] and os.path.exists(font[1])]


@cache
def _find_fallback_family(character: str) -> str | None:
    fonts = _list_fallback_fonts()
    return next((name for name, path in fonts if _has_glyph(path, character)), None)


def _has_glyph(font_path: str, character: str) -> bool:
    return get_font(font_path).get_char_index(ord(character)) != 0


def _find_fallbacks(text: str) -> dict[str, str | None]:
    """Map each character that the configured fonts lack to a family that has it, or to None."""
    if text.isascii():
        return {}
    paths = [findfont(FontProperties(family=[name])) for name in rcParams["font.family"]]
    return {
        character: _find_fallback_family(character)
        for character in set(text)
        if character.isprintable() and not any(_has_glyph(path, character) for path in paths)
    }


def get_font_families(text: str) -> list[str]:
    """Return the font fallback list with which Matplotlib can render `text`."""
    return [*rcParams["font.family"], *sorted(filter(None, set(_find_fallbacks(text).values())))]


def escape_missing_glyphs(text: str) -> str:
    """Replace each character that no installed font has by its escape sequence."""
    if rcParams["svg.fonttype"] == "none":  # The SVG viewer renders the text with its own fonts.
        return text
    fallbacks = _find_fallbacks(text)
    escapes = {ord(char): ascii(char)[1:-1] for char in fallbacks if fallbacks[char] is None}
    if escapes:
        warnings.warn(
            "Some names are drawn as escape sequences, since no installed font has their "
            "characters. Install one, such as Noto Sans, or write an SVG or an HTML report.",
            stacklevel=1,
        )
    return text.translate(escapes)
