"""A 1x1 convolution in 16-bit integers: quantize the pixels, then multiply them by each panel of filters."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .direct import emit_output_pixels
from .gemm import FilterPanels, PrefetchRange, emit_matmul
from .ir import Index, IrFunction, Pointer
from .layout import LINE_FLOATS, ConvOperands, ConvSpec, ceil_div, round_to_odd_lines
from .program import Kernel
from .quantize import RowQuantizer, StridedRows


@dataclass(frozen=True)
class PointwiseConv:
    """A task is a chunk of pixels or, with `shared_inputs`, a chunk and a panel after a quantization kernel.

    The last chunk, and a chunk's last block, overlap the previous one and rewrite the same values.
    """

    conv: ConvSpec
    panels: FilterPanels
    block_rows: int  # pixels per register block
    chunk_size: int
    shared_inputs: bool

    def __str__(self) -> str:
        return "direct int16"

    @property
    def pixel_count(self) -> int:
        return self.conv.image_count * self.conv.target.pixel_count

    @property
    def chunk_count(self) -> int:
        return ceil_div(self.pixel_count, self.chunk_size)

    @property
    def task_count(self) -> int:
        return self.chunk_count * self.panels.count if self.shared_inputs else self.chunk_count

    @property
    def quantizer(self) -> RowQuantizer:
        return RowQuantizer(self.conv.source.channels, self.panels.lanes)

    @property
    def matrix_size(self) -> int:
        return self.panels.get_matrix_size(self.conv.source.channels)

    @property
    def packed_size(self) -> int:
        return self.panels.count * self.matrix_size

    @property
    def workspace_size(self) -> int:
        return self._get_input_size(self.pixel_count) if self.shared_inputs else 0

    @property
    def filter_transform(self) -> np.ndarray:
        """The (matrices, taps) coefficients with which the weights are packed."""
        return np.ones((1, 1))

    def build_kernels(self) -> list[Kernel]:
        f = IrFunction(self.panels.lanes)
        operands, source = ConvOperands.from_function(f), self.conv.source
        first = f.emit_min(f.task % self.chunk_count * self.chunk_size, self.pixel_count - self.chunk_size)
        if not self.shared_inputs:
            inputs, scales = self._locate_inputs(f.scratch, self.chunk_size, 0)
            pixels = StridedRows(source.locate(operands.source, 0, first), source.pitch)
            self.quantizer.quantize(pixels, self.chunk_size, inputs, scales)
            for panel in f.emit_loop(0, self.panels.count):
                next_chunk = PrefetchRange(pixels[self.chunk_size], self.chunk_size * source.pitch)
                prefetch_ranges = [next_chunk.get_slice(panel, 1, self.panels.count)]
                self._emit_products(operands, inputs, scales, first, panel, prefetch_ranges)
            return [Kernel(f.render_ir(), self.task_count, self._get_input_size(self.chunk_size))]
        self._emit_products(
            operands,
            *self._locate_inputs(operands.workspace, self.pixel_count, first),
            first,
            f.task // self.chunk_count,
            [],
        )
        g = IrFunction(self.panels.lanes)
        operands, count = ConvOperands.from_function(g), min(g.lanes, self.pixel_count)
        first = g.emit_min(g.task * count, self.pixel_count - count)
        pixels = StridedRows(source.locate(operands.source, 0, first), source.pitch)
        self.quantizer.quantize(pixels, count, *self._locate_inputs(operands.workspace, self.pixel_count, first))
        return [Kernel(g.render_ir(), ceil_div(self.pixel_count, count)), Kernel(f.render_ir(), self.task_count)]

    def _get_input_size(self, pixel_count: int) -> int:
        return pixel_count * (self._pitch + 1) + LINE_FLOATS

    @property
    def _pitch(self) -> int:
        return round_to_odd_lines(self.quantizer.pitch) if self.quantizer.pitch % 256 == 0 else self.quantizer.pitch

    def _locate_inputs(self, base: Pointer, pixel_count: int, first: Index) -> tuple[StridedRows, Pointer]:
        """Return the quantized pixels at `base` from index `first` on, and their scales, stored after all pixels."""
        return StridedRows(base + first * self._pitch, self._pitch), base + pixel_count * self._pitch + first

    def _emit_products(
        self,
        operands: ConvOperands,
        inputs: StridedRows,
        scales: Pointer,
        first: Index,
        panel: Index,
        prefetch_ranges: list[PrefetchRange],
    ) -> None:
        f, panels, rows = scales.f, self.panels, min(self.block_rows, self.chunk_size)
        matrix, first_filter = operands.weights + panel * self.matrix_size, panels.emit_first_filter(f, panel)
        if panels.count > 1:
            prefetch_ranges = [*prefetch_ranges, PrefetchRange(matrix + self.matrix_size, self.matrix_size)]
        for start in f.emit_loop(0, self.chunk_size, rows):
            row = f.emit_min(start, self.chunk_size - rows)
            block = inputs.get_rows(row, rows), StridedRows(scales, 1).get_rows(row, rows)
            block_ranges = [prefetch_range.get_slice(row, rows, self.chunk_size) for prefetch_range in prefetch_ranges]
            products = emit_matmul(panels, *block, matrix, self.conv.source.channels, block_ranges)
            biases = operands.biases + first_filter
            sums = ([x + (biases + v * f.lanes).load() for v, x in enumerate(pixel)] for pixel in products)
            emit_output_pixels(self.conv, operands, 0, first + row, first_filter, sums)
