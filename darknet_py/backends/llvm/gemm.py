"""The register-blocked matrix product that all dense convolutions use."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .ir import Index, IrFunction, Pointer, Vector
from .layout import LINE_FLOATS, ceil_div
from .quantize import RowQuantizer

UNROLL = 4


@dataclass(frozen=True)
class FilterPanels:
    """Filters in panels of `vectors` vectors. The last panel overlaps the previous one to keep its full width."""

    filters: int
    lanes: int
    vectors: int
    int16: bool = False  # the type of the weights, and of the inputs that they multiply

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def count(self) -> int:
        return ceil_div(self.filters, self.width)

    @property
    def last_start(self) -> int:
        return ceil_div(self.filters, self.lanes) * self.lanes - self.width

    def emit_first_filter(self, f: IrFunction, panel: Index) -> Index:
        return f.emit_min(panel * self.width, self.last_start)

    def get_depth(self, channels: int) -> int:
        """Return the inner dimension of a product over `channels`."""
        return RowQuantizer(channels, self.lanes).pair_count if self.int16 else channels

    def get_matrix_size(self, channels: int) -> int:
        """Return the size in floats of one panel's weights, including the trailing scales of int16 weights."""
        return (self.get_depth(channels) + 1 if self.int16 else channels) * self.width

    def split_filters(self, array: np.ndarray) -> list[np.ndarray]:
        """Split (filters, ...) into one (width, ...) array per panel, zero-padded past the last filter."""
        pad_count = self.last_start + self.width - self.filters
        if pad_count:
            array = np.concatenate([array, np.zeros((pad_count, *array.shape[1:]), array.dtype)])
        starts = [min(panel * self.width, self.last_start) for panel in range(self.count)]
        return [array[start : start + self.width] for start in starts]


@dataclass(frozen=True)
class PrefetchRange:
    """A memory range to prefetch incrementally, so that arithmetic hides its latency."""

    start: Pointer
    float_count: int

    def get_slice(self, first: Index, count: int, slice_count: int) -> PrefetchRange:
        """Return `count` of `slice_count` equal slices, starting at slice `first`."""
        slice_size = ceil_div(self.float_count, slice_count)
        return PrefetchRange(self.start + first * slice_size, count * slice_size)


class AccumulatorBlock:
    """A (rows, vectors) block of accumulators, held in registers."""

    def __init__(self, f: IrFunction, row_count: int, initial: Sequence[Vector], int16: bool = False) -> None:
        self.f, self.int16 = f, int16
        self.accumulators = [[f.make_variable(vector) for vector in initial] for _ in range(row_count)]
        self.width = len(initial) * f.lanes

    def add_product(
        self,
        rows: Sequence[Pointer],
        panel: Pointer,
        depth: int,
        plane: int = 1,
        prefetch_ranges: Sequence[PrefetchRange] = (),
    ) -> None:
        """Emit sums[r] += rows[r][k * plane] * panel[k] for k in range(depth), for a (depth, width) panel."""
        iterations = depth // UNROLL
        for i in self.f.emit_loop(0, iterations):
            for prefetch_range in prefetch_ranges:
                part = prefetch_range.get_slice(i, 1, iterations)
                for line in range(0, part.float_count, LINE_FLOATS):
                    (part.start + line).prefetch()
            offset = i * (UNROLL * plane)
            self._emit_steps([row + offset for row in rows], panel + i * (UNROLL * self.width), UNROLL, plane)
        tail_start = iterations * UNROLL
        self._emit_steps(
            [row + tail_start * plane for row in rows], panel + tail_start * self.width, depth - tail_start, plane
        )

    def _emit_steps(self, rows: Sequence[Pointer], panel: Pointer, count: int, plane: int) -> None:
        sums = self.result()
        for k in range(count):
            weights = [(panel + (k * self.width + v)).load() for v in range(0, self.width, self.f.lanes)]
            for r, row in enumerate(rows):
                x = (row + k * plane).broadcast()
                sums[r] = [
                    total.add_pair_products(x, weight) if self.int16 else total + x * weight
                    for total, weight in zip(sums[r], weights)
                ]
            if self.int16:
                self.f.emit_barrier()  # the next step's weights would take registers that the sums need
        for accumulators, values in zip(self.accumulators, sums):
            for accumulator, value in zip(accumulators, values):
                accumulator.store(value)

    def result(self) -> list[list[Vector]]:
        return [[accumulator.load() for accumulator in row] for row in self.accumulators]


def emit_matmul(
    panels: FilterPanels,
    rows: Sequence[Pointer],
    scales: Sequence[Pointer],
    matrix: Pointer,
    channels: int,
    prefetch_ranges: Sequence[PrefetchRange],
) -> Iterator[list[Vector]]:
    """Yield the float product of each row and one panel's matrix. `scales` applies only to int16 rows."""
    f, depth = matrix.f, panels.get_depth(channels)
    block = AccumulatorBlock(f, len(rows), [f.make_constant(0)] * panels.vectors, panels.int16)
    block.add_product(rows, matrix, depth, prefetch_ranges=prefetch_ranges)
    if not panels.int16:
        yield from block.result()
        return
    filter_scales = [(matrix + (depth * panels.width + v)).load() for v in range(0, panels.width, f.lanes)]
    for sums, scale in zip(block.result(), scales):
        row_scale = scale.broadcast()
        yield [total.convert_from_int32() * factor * row_scale for total, factor in zip(sums, filter_scales)]
