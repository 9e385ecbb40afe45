"""Channelwise kernels: depthwise convolution, max pooling, sums, products and copies."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from .activations import ACTIVATIONS
from .ir import Index, IrFunction, Pointer, Vector
from .layout import LINE_FLOATS, ConvOperands, ConvSpec, FeatureLayout, ceil_div, pad_channels, select_lanes
from .program import Kernel

Taps = list[list[int | None]]
Combine = Callable[[Vector, int, Vector], Vector]  # (accumulator, kx, tap) -> accumulator

_MAX_BLOCK_COLUMNS = 10  # enough independent accumulators to hide latency, and few enough for 16 registers
_TASK_VECTORS = 1024  # output vectors per task, enough to amortize dispatch


def _partition_tasks(
    f: IrFunction, target: FeatureLayout, thread_count: int
) -> tuple[int, Iterator[Index], Index, Index]:
    """Return the task count, a loop over the current task's target rows, and its channel range."""
    task_rows = ceil_div(_TASK_VECTORS, target.width * ceil_div(target.channels, f.lanes))
    task_rows = min(task_rows, ceil_div(target.height, thread_count))
    strip_count = ceil_div(target.height, task_rows)
    cache_lines = max(
        1, ceil_div(target.channels, LINE_FLOATS) // ceil_div(thread_count, strip_count)
    )  # of channels per task
    slice_count = ceil_div(target.channels, cache_lines * LINE_FLOATS)
    first_row, channel = (
        (f.task // slice_count * task_rows, f.task % slice_count * cache_lines * LINE_FLOATS)
        if slice_count > 1
        else (f.task * task_rows, 0)
    )
    rows = f.emit_loop(first_row, f.emit_min(first_row + task_rows, target.height))
    return strip_count * slice_count, rows, channel, f.emit_min(channel + cache_lines * LINE_FLOATS, target.channels)


@dataclass(frozen=True)
class SlidingWindow:
    """A square window over `source`. Taps outside the feature map are skipped."""

    source: FeatureLayout
    target: FeatureLayout
    size: int
    stride: tuple[int, int]
    padding: int  # above and to the left
    dilation: int = 1

    def _group_column_blocks(self) -> list[tuple[int, int, Taps]]:
        """Return (start, stop, taps) for each run of column blocks with equal taps.

        taps[column][kx] is the source column, counted from the block's start * stride, or None outside.
        """
        width, stride = self.target.width, self.stride[1]
        columns = ceil_div(width, ceil_div(width, _MAX_BLOCK_COLUMNS))
        runs: list[tuple[int, int, Taps]] = []
        for x in range(0, width, columns):
            count = min(columns, width - x)
            offsets = [[c * stride + k * self.dilation - self.padding for k in range(self.size)] for c in range(count)]
            taps = [[o if 0 <= x * stride + o < self.source.width else None for o in row] for row in offsets]
            start = runs.pop()[0] if runs and runs[-1][2] == taps else x
            runs.append((start, x + count, taps))
        return runs

    def build_kernel(
        self,
        f: IrFunction,
        thread_count: int,
        initial: Callable[[Index], Vector],
        combiner: Callable[[Index, Index], Combine],
        activation: str = "linear",
    ) -> Kernel:
        """Build a kernel whose outputs start at initial(channel) and reduce taps with combiner(ky, channel)."""
        source, target = f.load_arguments(2)
        task_count, rows, first_channel, stop_channel = _partition_tasks(f, self.target, thread_count)
        for y in rows:
            for start, stop, taps in self._group_column_blocks():
                for x in f.emit_loop(start, stop, len(taps)):
                    for channel in f.emit_loop(first_channel, stop_channel, f.lanes):
                        accumulators = [f.make_variable(first) for first in [initial(channel)] * len(taps)]
                        for ky in f.emit_loop(0, self.size):
                            source_y = y * self.stride[0] + ky * self.dilation - self.padding
                            with f.emit_if(f.is_in_range(source_y, self.source.height)):
                                origin = self.source.locate(source + channel, source_y, x * self.stride[1])
                                self._emit_row(origin, taps, accumulators, combiner(ky, channel))
                        out = self.target.locate(target + channel, y, x)
                        for column, accumulator in enumerate(accumulators):
                            self.target.locate(out, 0, column).store(ACTIVATIONS[activation](accumulator.load()))
        return Kernel(f.render_ir(), task_count)

    def _emit_row(self, origin: Pointer, taps: Taps, accumulators: list[Pointer], combine: Combine) -> None:
        loaded: dict[int, Vector] = {}
        for accumulator, offsets in zip(accumulators, taps):
            value = accumulator.load()
            for kx, offset in enumerate(offsets):
                if offset is not None:
                    if offset not in loaded:
                        loaded[offset] = self.source.locate(origin, 0, offset).load()
                    value = combine(value, kx, loaded[offset])
            accumulator.store(value)


def build_max_pool_kernel(window: SlidingWindow, max_lanes: int, thread_count: int) -> Kernel:
    """Build a max-pooling kernel with arguments (source, target)."""
    f = IrFunction(select_lanes(window.target.channels, max_lanes))
    return window.build_kernel(
        f, thread_count, lambda _: f.make_constant(-math.inf), lambda *_: lambda maximum, _, x: maximum.maximum(x)
    )


@dataclass(frozen=True)
class DepthwiseConv:
    """A convolution with one filter for each channel."""

    conv: ConvSpec
    max_lanes: int
    thread_count: int = 1

    workspace_size = 0

    def __str__(self) -> str:
        return "depthwise"

    @property
    def depth(self) -> int:
        return pad_channels(self.conv.target.channels, self.max_lanes)

    @property
    def packed_size(self) -> int:
        return self.conv.size**2 * self.depth

    def pack_weights(self, weights: np.ndarray, out: np.ndarray) -> None:
        """Pack (channels, 1, y, x) weights into `out` as (y, x, channel)."""
        out.reshape(-1, self.depth)[:, : len(weights)] = weights.reshape(len(weights), -1).T

    def build_kernels(self) -> list[Kernel]:
        conv = self.conv
        f = IrFunction(select_lanes(conv.target.channels, self.max_lanes))
        operands = ConvOperands.from_function(f)

        def make_combiner(ky: Index, channel: Index) -> Combine:
            row_weights = operands.weights + ky * (conv.size * self.depth) + channel
            taps = [(row_weights + kx * self.depth).load() for kx in range(conv.size)]
            return lambda total, kx, x: total + x * taps[kx]

        window = SlidingWindow(conv.source, conv.target, conv.size, conv.stride, conv.padding, conv.dilation)
        return [
            window.build_kernel(
                f, self.thread_count, lambda channel: (operands.biases + channel).load(), make_combiner, conv.activation
            )
        ]


def build_elementwise_kernel(
    sources: Sequence[FeatureLayout],
    target: FeatureLayout,
    max_lanes: int,
    thread_count: int,
    activation: str = "linear",
    operation: Callable[[Vector, Vector], Vector] = Vector.__add__,
) -> Kernel:
    """Build a kernel for target = activation(sum or product of sources), with arguments (*sources, target).

    A smaller source is upsampled by repetition, so one source gives a copy or an upsampling. A larger one is
    subsampled. A source with fewer channels, which must fill whole vectors, is padded with zeros.
    """
    f = IrFunction(select_lanes(target.channels, max_lanes))
    *inputs, out = f.load_arguments(1 + len(sources))
    task_count, rows, first_channel, stop_channel = _partition_tasks(f, target, thread_count)
    for y in rows:
        for x in f.emit_loop(0, target.width):
            pixels = [
                layout.locate(
                    base, _scale_index(y, target.height, layout.height), _scale_index(x, target.width, layout.width)
                )
                for layout, base in zip(sources, inputs)
            ]
            output_pixel = target.locate(out, y, x)
            for channel in f.emit_loop(first_channel, stop_channel, f.lanes):
                addresses = [pixel + channel for pixel in pixels]
                for i, layout in enumerate(sources):
                    if layout.channels < target.channels:
                        zeros = f.make_variable(f.make_constant(0))
                        addresses[i] = f.emit_select(f.is_in_range(channel, layout.channels), addresses[i], zeros)
                total = reduce(operation, [address.load() for address in addresses])
                (output_pixel + channel).store(ACTIVATIONS[activation](total))
    return Kernel(f.render_ir(), task_count)


def _scale_index(index: Index, length: int, source_length: int) -> Index:
    """Map an index on an axis of `length` to one of `source_length`, a multiple or a divisor of it."""
    return index * (source_length // length) if source_length > length else index // (length // source_length)


def build_pad_kernel(source: FeatureLayout, target: FeatureLayout, max_lanes: int, thread_count: int) -> Kernel:
    """Build a kernel that centers the source in a zero-padded target, with arguments (source, target, zeros)."""
    f = IrFunction(select_lanes(target.channels, max_lanes))
    unpadded, out, zeros = f.load_arguments(3)
    padding = (target.width - source.width) // 2
    task_count, rows, first_channel, stop_channel = _partition_tasks(f, target, thread_count)
    for y in rows:
        for x in f.emit_loop(0, target.width):
            in_bounds = f.is_in_range(y - padding, source.height) & f.is_in_range(x - padding, source.width)
            pixel = f.emit_select(in_bounds, source.locate(unpadded, y - padding, x - padding), zeros)
            output_pixel = target.locate(out, y, x)
            for channel in f.emit_loop(first_channel, stop_channel, f.lanes):
                (output_pixel + channel).store((pixel + channel).load())
    return Kernel(f.render_ir(), task_count)
