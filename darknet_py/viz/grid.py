"""Arrange several images in a grid."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from .fonts import find_font, get_default_font, load_font

GAP_PIXELS = 4
FONT_SIZE = 13  # pixels
BACKGROUND = (32, 32, 32)


def make_image_grid(tiles: Sequence[np.ndarray], captions: Sequence[str] = ()) -> np.ndarray:
    """Arrange BGR tiles of any sizes row by row in a nearly square grid, with each caption below its tile."""
    tiles = [*map(_add_caption, tiles, captions)] or tiles
    height, width = (max(tile.shape[axis] for tile in tiles) + GAP_PIXELS for axis in (0, 1))
    column_count = math.ceil(math.sqrt(len(tiles)))
    grid = np.full((math.ceil(len(tiles) / column_count) * height, column_count * width, 3), BACKGROUND, np.uint8)
    for index, tile in enumerate(tiles):
        top, left = index // column_count * height + GAP_PIXELS // 2, index % column_count * width + GAP_PIXELS // 2
        grid[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
    return grid


def _add_caption(tile: np.ndarray, text: str) -> np.ndarray:
    """Append `text` below `tile`. Elide the middle of a long text, since either end may identify the file."""
    text = " ".join(text.encode(errors="replace").decode().split())
    font = load_font(find_font(text) or get_default_font(), FONT_SIZE)
    caption, kept_length = text, len(text) // 2
    while kept_length > 1 and font.getlength(caption) > tile.shape[1]:
        kept_length -= 1
        caption = f"{text[:kept_length]}…{text[-kept_length:]}"
    strip = Image.new("RGB", (tile.shape[1], FONT_SIZE + 2 * GAP_PIXELS), BACKGROUND)
    ImageDraw.Draw(strip).text((0, 1), caption, "white", font)
    return np.vstack((tile, np.asarray(strip)))
