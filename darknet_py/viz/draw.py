"""Draw boxes and their labels on an image."""

import colorsys
import logging
import math
import os
import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from darknet_py.inference.detections import UNTRACKED, Detections
from darknet_py.ops.image_io import ImageLike, read_image
from darknet_py.types import PathLike
from darknet_py.utils.opencv import cv2

from .fonts import PILLOW_FONT, find_font, get_default_font, load_font

logger = logging.getLogger(__name__)
Color = tuple[int, int, int]  # blue, green, red
PixelBox = tuple[float, float, float, float]  # left, top, right and bottom, in pixels
MAX_LABEL_LENGTH = 60


class NotebookImage(np.ndarray):
    """A BGR array that a notebook displays as an image."""

    def _repr_jpeg_(self) -> bytes | None:
        if self.ndim != 3 or self.shape[2] != 3 or self.dtype != np.uint8 or not self.size:
            return None
        return cv2.imencode(".jpg", self)[1].tobytes()

    def __array_wrap__(self, array: np.ndarray, context: Any = None, scalar: bool = False, /) -> Any:
        return np.asarray(array)[()]  # sums and the like give NumPy's usual types


def draw_detections(
    image: ImageLike, found: Detections, *, scores: bool = True, font: PathLike | None = None
) -> np.ndarray:
    """Draw detections on a copy of an image, colored by class or, if they are tracked, by tracker id.

    Args:
        image: A path, a file's bytes, an open binary file, a PIL image or an (H, W, 3) BGR array.
        found: The detections, in pixels of `image`.
        scores: Whether each label includes the confidence.
        font: A .ttf or .otf file. By default, an installed font that has the class name's glyphs.

    Returns:
        An (H, W, 3) uint8 BGR array.

    Raises:
        DarknetError: If `image` or `font` cannot be decoded.
    """
    labels: dict[PixelBox, tuple[Color, list[str]]] = {}  # a box of several classes is drawn once
    tracker_ids = [UNTRACKED] * len(found) if found.tracker_id is None else found.tracker_id.tolist()
    for detection, tracker_id in zip(found, tracker_ids):
        text = detection.name if font else get_drawable_name(detection.name, detection.class_id)
        if scores:
            text += f" {detection.confidence:.0%}"
        if detection.xyxy in labels:
            labels[detection.xyxy][1].append(text)
        elif tracker_id == UNTRACKED:
            labels[detection.xyxy] = get_class_color(detection.class_id), [text]
        else:
            labels[detection.xyxy] = get_class_color(tracker_id), [f"#{tracker_id} {text}"]
    canvas = np.array(read_image(image), order="C")
    draw_boxes(canvas, [(box, ", ".join(texts), color) for box, (color, texts) in labels.items()], font)
    return canvas.view(NotebookImage)


def draw_boxes(canvas: np.ndarray, boxes: Sequence[tuple[PixelBox, str, Color]], font: PathLike | None = None) -> None:
    """Draw boxes and labels in place, scaled to the canvas and each box. Earlier boxes are drawn over later ones."""
    height, width = canvas.shape[:2]
    font_path = None if font is None else os.fspath(font)
    boxes_xyxy = np.fmax(np.array([box for box, _, _ in boxes]).reshape(-1, 4), 0)  # which turns NaN into 0
    boxes_xyxy = np.minimum(boxes_xyxy, [width - 1, height - 1] * 2).round().astype(int)
    max_font_size = 0.026 * (width * height) ** 0.5  # in pixels
    box_sizes = np.abs((boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]).prod(1)) ** 0.5
    font_sizes = [
        round(max(11, 0.45 * max_font_size, min(box_size / 7, max_font_size))) for box_size in box_sizes.tolist()
    ]
    sized_boxes = list(zip(boxes_xyxy.tolist(), font_sizes, boxes))
    for (left, top, right, bottom), font_size, (_, _, color) in reversed(sized_boxes):
        cv2.rectangle(canvas, (left, top), (right, bottom), color, round(font_size / 7))
    occupied_mask, labels = np.zeros((height, width), bool), []
    for (left, top, _, bottom), font_size, (_, text, color) in sized_boxes:
        if text.strip():
            label = _render_label(text, tuple(color), font_size, font_path)[:height, :width]
            label_height, label_width = label.shape[:2]
            x = max(0, min(left - font_size // 14, width - label_width))
            # Use the first unoccupied position: above the box, inside its top, inside its bottom, or below it.
            tops = [
                y for y in (top - label_height, top, bottom - label_height, bottom) if 0 <= y <= height - label_height
            ] or [0]
            regions = [np.s_[y : y + label_height, x : x + label_width] for y in tops]
            region = next(
                (candidate for candidate in regions if not np.count_nonzero(occupied_mask[candidate])), regions[0]
            )
            occupied_mask[region] = True
            labels.append((region, label))
    for region, label in reversed(labels):  # after all outlines, so that no outline covers a label
        canvas[region] = label


def get_drawable_name(name: str, class_id: int) -> str:
    """Return `name`, or `class N` if no installed font has its glyphs."""
    if find_font(name):
        return name
    _warn_missing_font()
    return f"class {class_id}"


def get_class_color(class_id: int) -> Color:
    """Return a bright BGR color. Hue steps of the golden ratio keep consecutive class ids distinct."""
    red, green, blue = colorsys.hsv_to_rgb((0.33 + class_id * 0.618034) % 1, 0.75, 1)
    return round(255 * blue), round(255 * green), round(255 * red)


def _render_label(text: str, color: tuple[int, ...], font_size: int, font_path: str | None) -> np.ndarray:
    text = " ".join(text.split())
    text = text if len(text) <= MAX_LABEL_LENGTH else text[: MAX_LABEL_LENGTH - 1] + "…"
    # Text rendering is slow. Ids, names and scores recur, though seldom together, so each is cached.
    segments = [segment for segment in re.split(r"(^#[0-9]+ | [0-9]+%)", text) if segment]
    masks = [_render_text_mask(segment, font_size, font_path) for segment in segments]
    margin = np.zeros((_compute_line_metrics(font_size)[0], font_size // 4), np.uint8)
    return _build_color_map(color).take(np.concatenate((margin, *masks, margin), 1), 0)


@lru_cache(2048)
def _render_text_mask(text: str, font_size: int, font_path: str | None) -> np.ndarray:
    """Render `text` as an (H, W) uint8 mask: 0 for the background, 255 for the glyphs."""
    font = load_font(font_path or find_font(text) or get_default_font(), font_size)
    height, baseline = _compute_line_metrics(font_size)
    mask = Image.new("L", (math.ceil(font.getlength(text)), height))
    ImageDraw.Draw(mask).text((0, baseline), text, 255, font, anchor="ls")
    return np.asarray(mask)


def _compute_line_metrics(font_size: int) -> tuple[int, int]:
    """Return the height and the baseline of a line of text, in pixels."""
    return math.ceil(1.2 * font_size), round(0.95 * font_size)


@lru_cache(1024)
def _build_color_map(background: tuple[int, ...]) -> np.ndarray:
    """Return a (256, 3) color map from `background` to black or white, whichever has more contrast."""
    text_level = 0 if np.dot(background, (0.114, 0.587, 0.299)) > 130 else 255
    return np.linspace(background, [text_level] * 3, 256).round().astype(np.uint8)


@cache
def _warn_missing_font() -> None:
    if get_default_font() == PILLOW_FONT:
        cause, remedy = "matplotlib is needed to find a font for non-ASCII class names", "run `pip install matplotlib`"
    else:
        cause, remedy = "no installed font has the glyphs of some class names", "install one, such as Noto Sans CJK"
    logger.warning(f"{cause}, so their class ids are drawn; {remedy}, or give detect one with --font")
