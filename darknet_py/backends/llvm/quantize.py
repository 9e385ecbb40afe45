"""Quantize rows of floats to int16 with one scale per row, which halves the instructions of a product.

Every row of inputs or weights is scaled to an L2 norm of 32,767, so each entry fits in 16 bits and, by
Cauchy-Schwarz, each dot product fits in 32. A row with a NaN or an infinity gets a non-finite scale, which
propagates. A pair of int16 values occupies the 32 bits of one float.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .ir import Index, IrFunction, IrInt, Pointer, Vector
from .layout import ceil_div

_ROW_NORM = 32767
_NORM_EPSILON = 1e-30  # exceeds any sum of underflowed squares, and keeps an all-zero row finite
_ROUNDING_BIAS = 1.5 * 2**23  # adding this leaves round(x) in the low bits
_UNROLL = 4  # vectors


@dataclass(frozen=True)
class RowQuantizer:
    """Quantizes rows of `channels` floats. A pair holds the same lane of two consecutive vectors.

    With an odd vector count, the last vector pairs its two halves.
    """

    channels: int
    lanes: int

    @property
    def vectors(self) -> int:
        return ceil_div(self.channels, self.lanes)

    @property
    def pair_count(self) -> int:
        return self.vectors * self.lanes // 2

    @property
    def pitch(self) -> int:
        """The number of pairs that quantizing a row writes."""
        return ceil_div(self.vectors, 2) * self.lanes

    def quantize(self, source: StridedRows, count: int, target: StridedRows, scales: Pointer) -> None:
        """Emit the quantization of `count` rows. Their scales are written in whole vectors."""
        f, full_count = scales.f, count // self.lanes * self.lanes
        for start, stop, size in (0, full_count, self.lanes), (full_count, count, count - full_count):
            for first in f.emit_loop(start, stop, size) if size else ():
                norms = (_reduce_lanes(self._emit_square_sums(f, source.get_rows(first, size))) + _NORM_EPSILON).sqrt()
                (scales + first).store(norms * (1 / _ROW_NORM))
                factors = f.make_variable(f.make_constant(_ROW_NORM) / norms)
                for r in f.emit_loop(0, size):
                    self._emit_rounding(source[first + r], (factors + r).broadcast(), target[first + r])

    def _load_vector(self, row: Pointer, vector: int) -> Vector:
        """Load one vector of a row, with the lanes past the row's end zeroed."""
        return (row + vector * self.lanes).load().mask_tail(self.channels - vector * self.lanes)

    def _emit_square_sums(self, f: IrFunction, rows: Sequence[Pointer]) -> list[Vector]:
        """Return one vector per row whose lanes add up to the row's sum of squares."""
        last_vectors = [self._load_vector(row, self.vectors - 1) for row in rows]
        totals = [
            f.make_variable((last * last).arithmetic_fence()) for last in last_vectors
        ]  # so that all rows round identically
        for channel in f.emit_loop(0, (self.vectors - 1) * self.lanes, self.lanes):
            for row, total in zip(rows, totals):
                x = (row + channel).load()
                total.store(total.load() + x * x)
        return [total.load() for total in totals]

    def _emit_rounding(self, row: Pointer, factor: Vector, out: Pointer) -> None:
        def store_pairs(pairs: Pointer, low: Vector, high: Vector) -> None:
            pairs.store(_emit_rounded_pairs(low, high, factor))

        lanes, loop_vectors = self.lanes, (self.vectors - 1) // _UNROLL * _UNROLL
        for pair in row.f.emit_loop(0, loop_vectors * lanes // 2, _UNROLL * lanes // 2):
            source, target = row + 2 * pair, out + pair
            for v in range(0, _UNROLL, 2):
                store_pairs(target + v * lanes // 2, (source + v * lanes).load(), (source + (v + 1) * lanes).load())
        for v in range(loop_vectors, self.vectors, 2):
            low = self._load_vector(row, v)
            swapped_lanes = [lane ^ lanes // 2 for lane in range(lanes)]
            high = self._load_vector(row, v + 1) if v + 1 < self.vectors else low.shuffle(low, swapped_lanes)
            store_pairs(out + v * lanes // 2, low, high)


@dataclass(frozen=True)
class StridedRows:
    """Rows that start `stride` floats apart."""

    first: Pointer
    stride: int

    def __getitem__(self, row: Index) -> Pointer:
        return self.first + row * self.stride

    def get_rows(self, first: Index, count: int) -> list[Pointer]:
        start = self[first]
        return [start + row * self.stride for row in range(count)]


def emit_weight_quantization(matrix: Pointer, channels: IrInt, width: IrInt, out: Pointer) -> None:
    """Emit the quantization of a (channels, width) matrix's columns to (pair, width), with a final row of scales.

    Channels are paired as in `RowQuantizer`. `matrix` must have room for `lanes` more rows.
    """
    f, lanes = matrix.f, matrix.f.lanes
    padded_channels = (channels + (lanes - 1)) // lanes * lanes
    for offset in f.emit_loop(channels * width, padded_channels * width, lanes):
        (matrix + offset).store(f.make_constant(0))
    for column in f.emit_loop(0, width, lanes):
        source, target, squares = matrix + column, out + column, f.make_variable(f.make_constant(0))
        for channel in f.emit_loop(0, channels):
            x = (source + channel * width).load()
            squares.store(squares.load() + x * x)
        norms = (squares.load() + _NORM_EPSILON).sqrt()
        (target + padded_channels // 2 * width).store(norms * (1 / _ROW_NORM))
        factors = f.make_constant(_ROW_NORM) / norms
        for first in f.emit_loop(0, padded_channels, 2 * lanes):
            distance = f.emit_min(lanes, (padded_channels - first) // 2)
            for i in f.emit_loop(0, distance):
                low, high = ((source + channel * width).load() for channel in (first + i, first + i + distance))
                (target + (first // 2 + i) * width).store(_emit_rounded_pairs(low, high, factors))


def _emit_rounded_pairs(low: Vector, high: Vector, factors: Vector) -> Vector:
    return (low * factors + _ROUNDING_BIAS).pack_int16(high * factors + _ROUNDING_BIAS)


def _reduce_lanes(vectors: list[Vector]) -> Vector:
    """Return a vector whose lane i is the sum of vectors[i], with the same addition order for every i."""
    lanes, distance = vectors[0].f.lanes, 1
    while distance < lanes:
        indices = [lane + lanes if lane & distance else lane for lane in range(lanes)]
        partner_indices = [lane ^ distance for lane in indices]
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]])
        vectors = [a.shuffle(b, indices) + a.shuffle(b, partner_indices) for a, b in pairs]
        distance *= 2
    return vectors[0]
