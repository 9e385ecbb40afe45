"""Find and load a font that has the glyphs of a text."""

import os
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import cast

from PIL import ImageFont

from darknet_py.errors import DarknetError

PILLOW_FONT = "<Pillow's embedded font>"  # stands for a path; it has little more than ASCII
_STYLES = ("bold", "italic", "oblique", "light", "thin", "black", "serif", "mono")


@lru_cache(4096)
def find_font(text: str) -> str | None:
    """Return the path of a font with all glyphs of `text`, preferring DejaVu Sans, or None if none is installed."""
    if get_default_font() == PILLOW_FONT:  # searching fonts needs matplotlib
        return PILLOW_FONT if text.isascii() else None
    if text.isascii() or _has_glyphs(get_default_font(), text):
        return get_default_font()
    return next((path for path in _list_installed_fonts() if _has_glyphs(path, text)), None)


@cache
def get_default_font() -> str:
    """Return the path of matplotlib's DejaVu Sans (Latin, Greek, Cyrillic and more), else `PILLOW_FONT`."""
    if not (package := find_spec("matplotlib")) or not package.origin:  # importing it is slow
        return PILLOW_FONT
    return os.path.join(os.path.dirname(package.origin), "mpl-data", "fonts", "ttf", "DejaVuSans.ttf")


@lru_cache(64)
def load_font(path: str, font_size: int) -> ImageFont.FreeTypeFont:
    """Load the font at `path`, with `font_size` in pixels."""
    if path == PILLOW_FONT:
        return cast(ImageFont.FreeTypeFont, ImageFont.load_default(font_size))
    try:
        return ImageFont.truetype(path, font_size)
    except OSError:
        raise DarknetError("cannot be read as a font", path, hint="name a .ttf or .otf file") from None


@cache
def _list_installed_fonts() -> list[str]:
    """List font paths, regular styles first. Exclude Last Resort, which draws a placeholder for every character."""
    from matplotlib.font_manager import findSystemFonts

    names = {path: os.path.basename(path).lower() for path in findSystemFonts()}
    paths = sorted(path for path, name in names.items() if "lastresort" not in name)
    return sorted(paths, key=lambda path: sum(style in names[path] for style in _STYLES))


def _has_glyphs(path: str, text: str) -> bool:
    from matplotlib.ft2font import FT2Font

    try:
        font = FT2Font(path)
    except (OSError, RuntimeError):  # damaged, or only bitmaps
        return False
    return font.scalable and all(font.get_char_index(ord(character)) for character in text if not character.isspace())
