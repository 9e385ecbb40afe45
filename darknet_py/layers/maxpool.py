"""[maxpool] and [local_avgpool]: the maximum or the mean of a sliding window."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from darknet_py.cfg.sections import Section
from darknet_py.utils import limits

from . import window
from .base import Context, Layer, Tensors

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Maxpool(Layer):
    """Max pooling over a window, or with `maxpool_depth` across channels."""

    sections = ("maxpool", "max")
    size: int
    stride: window.Stride
    padding: int  # the total: half of it, rounded down, goes before, and the rest after
    antialiasing: int
    depth: int  # with maxpool_depth, the number of output channels; otherwise 0

    @classmethod
    def parse(cls, section: Section, ctx: Context) -> Maxpool:
        size, stride, padding = _read_window(section)
        section.reject_keys("maxpool_zero_nonmax")
        antialiasing = section.get_int("antialiasing", 0, 0, 2)
        depth = section.get_int("out_channels", 1, 1)
        depth = depth if section.get_bool("maxpool_depth") else 0
        shape = window.compute_output_shape(ctx.shape, ctx.shape.channels, size, stride, padding, antialiasing)
        if depth:
            if ctx.shape.channels % depth or antialiasing:
                raise section.make_error("with maxpool_depth needs out_channels to divide its input, and no blur")
            shape = ctx.shape._replace(channels=depth)
        return cls(
            inputs=(ctx.previous,),
            shape=shape,
            size=size,
            stride=stride,
            padding=padding,
            antialiasing=antialiasing,
            depth=depth,
        )

    def forward(self, p: Tensors, /, *inputs: Tensor) -> Tensor:
        from torch.nn.functional import max_pool2d, pad

        (x,) = inputs
        if self.depth:
            return x.unflatten(1, (-1, self.depth)).amax(1)
        stride = (1, 1) if self.antialiasing else self.stride
        before, odd = divmod(self.padding, 2)
        # At stride 2, ceil_mode is equivalent to the odd padding cell, and avoids a padded copy.
        if (odd and stride != (2, 2)) or before > self.size // 2:
            x, before, odd = pad(x, (before, before + odd) * 2, value=-float("inf")), 0, 0
        x = max_pool2d(x, self.size, stride, before, ceil_mode=bool(odd))
        return window.apply_blur(x, self.antialiasing, self.stride) if self.antialiasing else x

    def describe(self) -> str:
        return "across channels" if self.depth else window.format_window(self.size, self.stride)


@dataclass(frozen=True, kw_only=True)
class LocalAvgpool(Layer):
    """Average pooling that excludes the padding."""

    sections = ("local_avgpool", "local_avg")
    size: int
    stride: window.Stride
    padding: int

    @classmethod
    def parse(cls, section: Section, ctx: Context) -> LocalAvgpool:
        size, stride, padding = _read_window(section)
        shape = window.compute_output_shape(ctx.shape, ctx.shape.channels, size, stride, padding)
        return cls(inputs=(ctx.previous,), shape=shape, size=size, stride=stride, padding=padding)

    def forward(self, p: Tensors, /, *inputs: Tensor) -> Tensor:
        from torch.nn.functional import avg_pool2d, pad

        (x,) = inputs
        padding = (self.padding // 2, self.padding - self.padding // 2) * 2
        total, valid_fraction = (
            avg_pool2d(pad(tensor, padding), self.size, self.stride)
            for tensor in (x, x.new_ones((1, 1, x.shape[2], x.shape[3])))
        )
        return total / valid_fraction  # only the cells inside the image count

    def describe(self) -> str:
        return window.format_window(self.size, self.stride)


def _read_window(section: Section) -> tuple[int, window.Stride, int]:
    section.ignore_keys("pad")
    size = section.get_int("size", section.get_int("stride", 1), 1, limits.MAX_WINDOW_SIZE)
    # With more padding, some window would contain only padding.
    return size, window.read_stride(section), section.get_int("padding", size - 1, 0, 2 * (size - 1))
