"""The sliding window that convolution and pooling share, and the AlexeyAB fork's blur after it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from darknet_py.cfg.sections import Section
from darknet_py.utils import limits

from .base import Shape

if TYPE_CHECKING:
    from torch import Tensor

Stride = tuple[int, int]  # vertical, horizontal


def read_stride(section: Section) -> Stride:
    """Read the vertical and horizontal strides."""
    stride = section.get_int("stride", 1, 1, limits.MAX_WINDOW_SIZE)
    stride_y, stride_x = (section.get_int(key, stride, 1, limits.MAX_WINDOW_SIZE) for key in ("stride_y", "stride_x"))
    return stride_y, stride_x


def compute_output_shape(
    shape: Shape, channels: int, size: int, stride: Stride, padding: int, antialiasing: int = 0
) -> Shape:
    """Compute a sliding window's output shape. `padding` is the total for both edges."""
    if antialiasing:
        blur_size, blur_padding = (2, 0) if antialiasing == 2 else (3, 2)
        return compute_output_shape(
            compute_output_shape(shape, channels, size, (1, 1), padding), channels, blur_size, stride, blur_padding
        )
    height, width = ((length + padding - size) // step + 1 for length, step in zip(shape[1:], stride))
    return Shape(channels, height, width)


def apply_blur(x: Tensor, antialiasing: int, stride: Stride) -> Tensor:
    """Apply the fixed strided filter that follows a layer with `antialiasing`, which itself runs at stride 1."""
    from torch.nn.functional import avg_pool2d

    if antialiasing != 2:  # two means of 2×2 make the taps 1/4, 1/2, 1/4
        x = avg_pool2d(x, 2, 1, padding=1)
    return avg_pool2d(x, 2, stride)


def format_window(size: int, stride: Stride) -> str:
    """Format the size and stride for the layer table, as in 3x3/2."""
    return f"{size}x{size}/{stride[0]}" + (f",{stride[1]}" if stride[0] != stride[1] else "")
