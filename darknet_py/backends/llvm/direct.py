"""Direct convolution as a matrix product: for 1x1 filters, the first layer, and as the general fallback."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from .activations import ACTIVATIONS
from .gemm import AccumulatorBlock, FilterPanels, PrefetchRange
from .ir import Index, IrFunction, Vector
from .layout import ConvOperands, ConvSpec, ceil_div
from .program import Kernel


@dataclass(frozen=True)
class DirectConv:
    """A task computes one panel of filters on `chunk_size` blocks of pixels. The source is already padded.

    A row's last block overlaps the previous one and rewrites the same values.
    """

    conv: ConvSpec
    panels: FilterPanels
    block_columns: int  # target pixels per register block
    chunk_size: int
    by_panel: bool  # threads partition the filters instead of the pixels

    workspace_size = 0

    def __str__(self) -> str:
        return "direct"

    @property
    def row_shape(self) -> tuple[int, int]:
        """The count and length of the rows of target pixels. A 1x1 convolution has one flattened row."""
        conv = self.conv
        flat = conv.size == 1 and conv.stride == (1, 1) and conv.pool == 1
        return (
            (1, conv.image_count * conv.target.pixel_count)
            if flat
            else (conv.image_count * conv.target.height, conv.target.width)
        )

    @property
    def block_count(self) -> int:
        row_count, length = self.row_shape
        return row_count * ceil_div(length, self.block_columns)

    @property
    def task_count(self) -> int:
        return ceil_div(self.block_count, self.chunk_size) * self.panels.count

    @property
    def depth(self) -> int:
        return self.conv.source.channels // self.conv.groups

    @property
    def panel_size(self) -> int:
        return self.conv.size**2 * self.depth * self.panels.width

    @property
    def packed_size(self) -> int:
        return self.panels.count * self.panel_size

    def pack_weights(self, weights: np.ndarray, out: np.ndarray) -> None:
        """Pack (filters, channels, y, x) weights into `out` as (panel, y, x, channel, filter)."""
        panels = out.reshape(self.panels.count, self.conv.size, self.conv.size, self.depth, -1)
        for source, panel in zip(self.panels.split_filters(weights), panels):
            panel[:] = source.transpose(2, 3, 1, 0)

    def build_kernels(self) -> list[Kernel]:
        length = self.row_shape[1]
        row_blocks = ceil_div(length, self.block_columns)
        chunk_count, panel_count = ceil_div(self.block_count, self.chunk_size), self.panels.count
        f = IrFunction(self.panels.lanes)
        operands, task = ConvOperands.from_function(f), f.task
        chunk, panel = (
            (task % chunk_count, task // chunk_count) if self.by_panel else (task // panel_count, task % panel_count)
        )
        first = chunk * self.chunk_size
        next_panel = PrefetchRange(operands.weights + (panel + 1) * self.panel_size, self.panel_size)
        for block in f.emit_loop(first, f.emit_min(first + self.chunk_size, self.block_count)):
            y, x = block // row_blocks, f.emit_min(block % row_blocks * self.block_columns, length - self.block_columns)
            prefetch_ranges = [next_panel.get_slice(block - first, 1, self.chunk_size)] if panel_count > 1 else []
            sums = self._emit_sums(f, operands, y, x, panel, prefetch_ranges)
            emit_output_pixels(self.conv, operands, y, x, self.panels.emit_first_filter(f, panel), sums)
        return [Kernel(f.render_ir(), self.task_count)]

    def _emit_sums(
        self,
        f: IrFunction,
        operands: ConvOperands,
        y: Index,
        x: Index,
        panel: Index,
        prefetch_ranges: list[PrefetchRange],
    ) -> list[list[Vector]]:
        """Emit the pooled convolution plus bias for each pixel of the block at (y, x)."""
        conv, source, pool, (stride_y, stride_x) = self.conv, self.conv.source, self.conv.pool, self.conv.stride
        first_filter = self.panels.emit_first_filter(f, panel)
        image, y = (y // conv.target.height, y % conv.target.height) if conv.image_count > 1 else (0, y)
        origin = source.locate(
            operands.source + image * source.image_stride, y * (stride_y * pool), x * (stride_x * pool)
        )
        if conv.groups > 1:
            origin += first_filter // (self.panels.filters // conv.groups) * (self.depth * source.plane)
        pixels = [(i, c * pool + j) for c in range(self.block_columns) for i in range(pool) for j in range(pool)]
        biases, weights = operands.biases + first_filter, operands.weights + panel * self.panel_size
        block = AccumulatorBlock(f, len(pixels), [(biases + v).load() for v in range(0, self.panels.width, f.lanes)])
        for ky in f.emit_loop(0, conv.size):
            for kx in f.emit_loop(0, conv.size):
                tap, start = ky * conv.size + kx, source.locate(origin, ky * conv.dilation, kx * conv.dilation)
                rows = [source.locate(start, i * stride_y, j * stride_x) for i, j in pixels]
                matrix = weights + tap * (self.depth * self.panels.width)
                tap_ranges = [prefetch_range.get_slice(tap, 1, conv.size**2) for prefetch_range in prefetch_ranges]
                block.add_product(rows, matrix, self.depth, source.plane, tap_ranges)
        sums, pooled = block.result(), pool**2
        windows = [sums[first : first + pooled] for first in range(0, len(sums), pooled)]
        return [[reduce(Vector.maximum, values) for values in zip(*window)] for window in windows]


def emit_output_pixels(
    conv: ConvSpec, operands: ConvOperands, y: Index, x: Index, first_filter: Index, sums: Iterable[list[Vector]]
) -> None:
    """Activate and store one panel's sums for the target's pixels from (y, x) on."""
    target = conv.target.locate(operands.target + first_filter, y, x)
    residual = (conv.residual or conv.target).locate(operands.residual + first_filter, y, x)
    for column, pixel in enumerate(sums):
        for v, total in enumerate(pixel):
            value = ACTIVATIONS[conv.activation](total)
            if conv.residual:
                value += (conv.residual.locate(residual, 0, column) + v * total.f.lanes).load()
            (conv.target.locate(target, 0, column) + v * total.f.lanes).store(value)
