"""Memory layouts of feature maps, and the specification of a convolution kernel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from .ir import Index, IrFunction, IrInt, Pointer

LINE_FLOATS = 16  # floats in a cache line
CACHE_FLOATS = 128 * 1024  # the L2 cache capacity that a task may assume


def ceil_div(a: int, b: int) -> int:
    """Return a / b, rounded up."""
    return -(-a // b)


def round_to_odd_lines(float_count: int) -> int:
    """Round up to an odd number of cache lines, a row stride that avoids cache-set conflicts."""
    return (ceil_div(float_count, LINE_FLOATS) | 1) * LINE_FLOATS


def select_lanes(channels: int, max_lanes: int) -> int:
    """Return the vector width for a feature map, narrower than `max_lanes` if it has few channels."""
    return min(max_lanes, max(4, 1 << (channels - 1).bit_length()))


def pad_channels(channels: int, max_lanes: int) -> int:
    """Round `channels` up to whole vectors, so that kernels need no masked stores."""
    lanes = select_lanes(channels, max_lanes)
    return ceil_div(channels, lanes) * lanes


@dataclass(frozen=True)
class FeatureLayout:
    """One image's (channels, height, width) floats. Channels are adjacent, except in the input image."""

    channels: int
    height: int
    width: int
    pitch: int  # pixel stride in floats: more than `channels` when padded or part of a route
    plane: int = 1  # channel stride in floats

    @property
    def pixel_count(self) -> int:
        return self.height * self.width

    @property
    def image_stride(self) -> int:
        """The stride in floats between the images of a batch, for channels-last layouts."""
        return self.pixel_count * self.pitch

    def locate(self, base: Pointer, y: Index, x: Index) -> Pointer:
        return base + y * (self.width * self.pitch) + x * self.pitch

    def locate_row(
        self, base: Pointer, y: Index, left: Index, columns: list[IrInt], fallback: Pointer
    ) -> list[Pointer]:
        """Return pointers to row `y`'s pixels from `left` on. Out-of-bounds rows and `columns` point to `fallback`."""
        f, origin = base.f, self.locate(base, y, left)
        row = f.is_in_range(y, self.height)
        return [f.emit_select(row & column, self.locate(origin, 0, x), fallback) for x, column in enumerate(columns)]


class ConvOperands(NamedTuple):
    """The arguments of every convolution kernel."""

    source: Pointer
    target: Pointer
    residual: Pointer
    weights: Pointer
    biases: Pointer
    zeros: Pointer  # one pixel of zeros
    workspace: Pointer  # shared by the convolution's kernels

    @classmethod
    def from_function(cls, f: IrFunction) -> ConvOperands:
        return cls(*f.load_arguments(len(cls._fields)))


@dataclass(frozen=True)
class ConvSpec:
    """The operation target = pool(activation(convolution of source + bias) + residual)."""

    source: FeatureLayout
    target: FeatureLayout
    size: int
    stride: tuple[int, int]
    padding: int
    dilation: int = 1
    groups: int = 1
    activation: str = "linear"
    residual: FeatureLayout | None = None
    pool: int = 1  # 2 takes the maximum of each 2x2 block
    image_count: int = 1

    @property
    def height(self) -> int:
        """The output height before pooling."""
        return self.target.height * self.pool

    @property
    def width(self) -> int:
        return self.target.width * self.pool
