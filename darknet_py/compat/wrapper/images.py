"""C's image: planes of RGB floats behind a pointer."""

import ctypes
import os
from typing import Any

import numpy as np

from darknet_py.errors import DarknetError
from darknet_py.ops.image_io import read_image
from darknet_py.ops.resize import LETTERBOX_FILL, ResizePlan, resize_bilinear
from darknet_py.types import Fitting, PathLike
from darknet_py.utils.opencv import cv2

FloatPtr = ctypes.POINTER(ctypes.c_float)


class IMAGE:
    """`data` points to (c, h, w) floats in [0, 1]. Unlike a C structure, this keeps their array alive.

    Until a script asks for `data`, the image is held as `pixels`, (h, w, c) BGR bytes, which run faster.
    """

    def __init__(self, w: int = 0, h: int = 0, c: int = 0, data: Any = None) -> None:
        self.w, self.h, self.c, self._data = w, h, c, data
        self.pixels: np.ndarray | None = None

    @property
    def data(self) -> Any:
        if self.pixels is not None:
            self.data = _make_float_image(self.pixels.transpose(2, 0, 1)[::-1] / np.float32(255)).data
        return self._data

    @data.setter
    def data(self, pointer: Any) -> None:
        self._data, self.pixels = pointer, None


def make_image(w: int, h: int, c: int) -> IMAGE:
    """Return a black image of `w` x `h` pixels with `c` channels."""
    return _make_uint8_image(np.zeros((h, w, c), np.uint8))


def array_to_image(arr: np.ndarray) -> tuple[IMAGE, np.ndarray]:
    """Convert (h, w, c) RGB bytes to an IMAGE, and return it with the float array that it points to."""
    image = _make_float_image(arr.transpose(2, 0, 1) / np.float32(255))
    return image, get_planar_view(image).ravel()


def copy_image_from_bytes(image: IMAGE, data: Any) -> None:
    """Fill the image from RGB bytes in rows, as `array.tobytes()` gives them, or from a pointer to those."""
    size = image.h * image.w * image.c
    if isinstance(data, ctypes.c_char_p | ctypes.c_void_p):
        data = ctypes.string_at(data, size)
    flat = np.frombuffer(data, np.uint8)
    if flat.size != size:
        message = f"got {flat.size:,} bytes for an image of {image.w} x {image.h} x {image.c}"
        raise DarknetError(message, hint="resize the uint8 array to the size given to make_image")
    rgb = flat.reshape(image.h, image.w, image.c)
    if image.pixels is None:
        get_planar_view(image)[:] = rgb.transpose(2, 0, 1) / np.float32(255)
    else:
        image.pixels = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR) if image.c == 3 else rgb[..., ::-1].copy()


def load_image(path: PathLike | bytes, w: int = 0, h: int = 0, c: int | None = None) -> IMAGE:
    """Read an image, and stretch it to `w` x `h` unless either is 0.

    Only hank-ai's wrapper passes the channel count `c` (0 means 3). That fork resizes with OpenCV.
    """
    if c not in (None, 0, 1, 3):
        raise DarknetError(f"load_image: c={c} is not supported", hint="use 3 for RGB, or 1 for grayscale")
    bgr = read_image(os.fsdecode(path))
    if c is None and w and h:
        return resize_c_image(_make_uint8_image(bgr), w, h, "stretch")
    if w and h:
        bgr = cv2.resize(bgr, (w, h), interpolation=cv2.INTER_LINEAR_EXACT)
    return _make_uint8_image(cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY)[..., None] if c == 1 else bgr)


def letterbox_image(image: IMAGE, w: int, h: int) -> IMAGE:
    """Return `image` letterboxed to `w` x `h`."""
    return resize_c_image(image, w, h, "letterbox")


def rgbgr_image(image: IMAGE) -> None:
    """Swap red and blue, in place."""
    values = get_planar_view(image)
    values[[0, 2]] = values[[2, 0]]


def resize_c_image(image: IMAGE, w: int, h: int, fitting: Fitting) -> IMAGE:
    """Return a new image of `w` x `h`, resized as C does."""
    plan = ResizePlan((image.w, image.h), (w, h), fitting)
    resized = resize_bilinear(get_planar_view(image).transpose(1, 2, 0), plan).transpose(2, 0, 1)
    left, right, top, bottom = plan.padding
    return _make_float_image(np.pad(resized, ((0, 0), (top, bottom), (left, right)), constant_values=LETTERBOX_FILL))


def get_planar_view(image: IMAGE) -> np.ndarray:
    """Return a writable (c, h, w) view of the image's floats."""
    return view_float_pointer(image.data, (image.c, image.h, image.w))


def view_float_pointer(pointer: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Return a writable array of `shape` over the floats at `pointer`."""
    return np.ctypeslib.as_array(ctypes.cast(pointer, FloatPtr), shape)


def _make_float_image(values: np.ndarray) -> IMAGE:
    channels, height, width = values.shape
    return IMAGE(width, height, channels, np.ascontiguousarray(values, np.float32).ctypes.data_as(FloatPtr))


def _make_uint8_image(pixels: np.ndarray) -> IMAGE:
    height, width, channels = pixels.shape
    image = IMAGE(width, height, channels)
    image.pixels = pixels
    return image
