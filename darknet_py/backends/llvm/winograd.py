"""3x3 convolution with fewer multiplications: transform tiles, multiply by point, transform back."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import product

import numpy as np

from . import toom
from .activations import ACTIVATIONS
from .gemm import FilterPanels, PrefetchRange, emit_matmul
from .ir import Index, IrFunction, IrInt, Pointer, Vector
from .layout import CACHE_FLOATS, LINE_FLOATS, ConvOperands, ConvSpec, FeatureLayout, ceil_div, round_to_odd_lines
from .program import Kernel
from .quantize import RowQuantizer, StridedRows

_CHANNEL_BLOCK = 128  # so that a tile stays in the L1 cache between the two passes of its transform
_PREFETCH_MIN_FLOATS = 3_000_000  # source plus target; larger feature maps are unlikely to be in cache


@dataclass(frozen=True)
class WinogradConv:
    """Runs `chunk_size` tiles at a time through all three stages, so that their data stays in cache.

    A large feature map has one task per chunk. A small one has too few tiles for that: with `shared_inputs`,
    one kernel transforms all tiles, and a second has one task per chunk and panel of filters.
    """

    conv: ConvSpec
    panels: FilterPanels
    tile: tuple[int, int]  # output (height, width)
    block_rows: int  # maximum tiles per register block
    chunk_size: int
    shared_inputs: bool

    def __str__(self) -> str:
        return f"winograd {self.tile[1]}x{self.tile[0]}{' int16' if self.panels.int16 else ''}"

    @property
    def schemes(self) -> tuple[toom.WinogradScheme, toom.WinogradScheme]:
        return toom.build_scheme(self.tile[0], self.conv.stride[0]), toom.build_scheme(
            self.tile[1], self.conv.stride[1]
        )

    @cached_property
    def points(self) -> list[tuple[int, int]]:
        """(weight matrix, row-major index in the tile) of each product. Those with the same weights are adjacent."""
        y_scheme, x_scheme = self.schemes
        return sorted(
            (a * len(x_scheme.filter_transform) + b, i * len(x_scheme.filter_rows) + j)
            for i, a in enumerate(y_scheme.filter_rows)
            for j, b in enumerate(x_scheme.filter_rows)
        )

    @property
    def tiles_x(self) -> int:
        return ceil_div(self.conv.width, self.tile[1])

    @property
    def image_tiles(self) -> int:
        return ceil_div(self.conv.height, self.tile[0]) * self.tiles_x

    @property
    def tile_count(self) -> int:
        return self.conv.image_count * self.image_tiles

    @property
    def chunk_count(self) -> int:
        return ceil_div(self.tile_count, self.chunk_size)

    @property
    def task_count(self) -> int:
        return self.chunk_count * self.panels.count if self.shared_inputs else self.chunk_count

    @property
    def quantizer(self) -> RowQuantizer:
        return RowQuantizer(self.conv.source.channels, self.panels.lanes)

    @property
    def pitch(self) -> int:
        """Floats between the transformed inputs of two tiles."""
        return self.quantizer.pitch if self.panels.int16 else self.quantizer.vectors * self.panels.lanes

    @property
    def input_stride(self) -> int:
        """Floats between the transformed inputs of two points."""
        return round_to_odd_lines(self.chunk_size * self.pitch)

    @property
    def scale_pitch(self) -> int:
        """Floats between the scales of two tiles, which follow a chunk's 16-bit inputs."""
        return round_to_odd_lines(len(self.points)) if self.panels.int16 else 0

    @property
    def input_size(self) -> int:
        return len(self.points) * self.input_stride + self.chunk_size * self.scale_pitch

    @property
    def product_stride(self) -> int:
        return round_to_odd_lines(self.chunk_size * self.panels.width)

    @property
    def workspace_size(self) -> int:
        return self.chunk_count * self.input_size if self.shared_inputs else 0

    @property
    def matrix_count(self) -> int:
        return self.points[-1][0] + 1

    @property
    def matrix_size(self) -> int:
        return self.panels.get_matrix_size(self.conv.source.channels)

    @property
    def packed_size(self) -> int:
        return self.panels.count * self.matrix_count * self.matrix_size

    @property
    def filter_transform(self) -> np.ndarray:
        """The (matrices, 9) coefficients with which the weights are packed as (panel, matrix, channel, filter)."""
        return np.kron(*(scheme.filter_transform for scheme in self.schemes))

    def build_kernels(self) -> list[Kernel]:
        # Scratch memory holds one tile before quantization, and later the products.
        point_count, row_size = len(self.points), round_to_odd_lines(self.quantizer.vectors * self.panels.lanes)
        scratch_size = max(point_count * self.product_stride + self.panels.width, point_count * row_size)
        f = IrFunction(self.panels.lanes)
        operands = ConvOperands.from_function(f)
        if not self.shared_inputs:
            first = f.task * self.chunk_size
            for i in f.emit_loop(0, self._count_tiles(f, first)):
                self._emit_input_tile(f, operands, first + i, f.scratch + scratch_size, i)
            for panel in f.emit_loop(0, self.panels.count):
                self._emit_chunk_output(f, operands, f.scratch + scratch_size, first, panel)
            return [Kernel(f.render_ir(), self.task_count, scratch_size + self.input_size)]
        chunk, panel = f.task % self.chunk_count, f.task // self.chunk_count
        self._emit_chunk_output(
            f, operands, operands.workspace + chunk * self.input_size, chunk * self.chunk_size, panel
        )
        g = IrFunction(self.panels.lanes)
        operands = ConvOperands.from_function(g)
        chunk, tile_index = g.task // self.chunk_size, g.task % self.chunk_size
        self._emit_input_tile(g, operands, g.task, operands.workspace + chunk * self.input_size, tile_index)
        return [
            Kernel(g.render_ir(), self.tile_count, scratch_size),
            Kernel(f.render_ir(), self.task_count, scratch_size),
        ]

    def _count_tiles(self, f: IrFunction, first: IrInt) -> Index:
        """Return the tile count of the chunk that starts at tile `first`."""
        return (
            self.chunk_size
            if self.tile_count % self.chunk_size == 0
            else f.emit_min(self.tile_count - first, self.chunk_size)
        )

    def _locate_tile(self, tile: IrInt) -> tuple[Index, IrInt, IrInt]:
        """Return a tile's image index, tile row and tile column."""
        image, tile = (tile // self.image_tiles, tile % self.image_tiles) if self.conv.image_count > 1 else (0, tile)
        return image, tile // self.tiles_x, tile % self.tiles_x

    def _emit_input_tile(
        self, f: IrFunction, operands: ConvOperands, tile: IrInt, inputs: Pointer, tile_index: Index
    ) -> None:
        """Transform one source tile into inputs[point][tile_index], quantized if the weights are int16."""
        out, point_count = StridedRows(inputs + tile_index * self.pitch, self.input_stride), len(self.points)
        if self.panels.int16:
            float_rows = StridedRows(f.scratch, round_to_odd_lines(self.quantizer.vectors * f.lanes))
            self._transform_input(f, operands, tile, float_rows)
            scales = inputs + point_count * self.input_stride + tile_index * self.scale_pitch
            self.quantizer.quantize(float_rows, point_count, out, scales)
        else:
            self._transform_input(f, operands, tile, out)

    def _transform_input(self, f: IrFunction, operands: ConvOperands, tile: IrInt, out: StridedRows) -> None:
        """Transform one tile of the source into out[point][channel]."""
        conv, (y_scheme, x_scheme), (image, y, x) = self.conv, self.schemes, self._locate_tile(tile)
        top = y * (self.tile[0] * conv.stride[0]) - conv.padding
        left = x * (self.tile[1] * conv.stride[1]) - conv.padding
        source = operands.source + image * conv.source.image_stride
        height, width = len(y_scheme.filter_rows), len(x_scheme.filter_rows)
        columns = [f.is_in_range(left + x, conv.source.width) for x in range(width)]
        # At stride 2 the odd rows are only moved behind the even ones, which the first pass does.
        y_matrix = y_scheme.input_transform if conv.stride[0] == 1 else y_scheme.input_transform[: height // 2 + 1, ::2]
        for first in f.emit_loop(0, conv.source.channels, _CHANNEL_BLOCK):
            stop = f.emit_min(first + _CHANNEL_BLOCK, conv.source.channels)
            for i in f.emit_loop(0, height):
                pixels = conv.source.locate_row(source, top + i, left, columns, operands.zeros)
                row = i if conv.stride[0] == 1 else i // 2 + i % 2 * len(y_matrix)
                _transform_vectors(x_scheme.input_transform, pixels, out.get_rows(row * width, width), first, stop)
            for j in f.emit_loop(0, width):
                column = StridedRows(out[j], width * out.stride).get_rows(0, len(y_matrix))
                _transform_vectors(y_matrix, column, column, first, stop)

    def _emit_chunk_output(
        self, f: IrFunction, operands: ConvOperands, inputs: Pointer, first: IrInt, panel: Index
    ) -> None:
        """Multiply a chunk of transformed tiles by one panel, and write its pixels."""
        weights, count = operands.weights + panel * (self.matrix_count * self.matrix_size), self._count_tiles(f, first)
        matrix_indices, point_order = ([*values] for values in zip(*self.points))
        for index in f.emit_loop(0, len(self.points)):
            point = f.emit_lookup(point_order, index)
            matrix = weights + f.emit_lookup(matrix_indices, index) * self.matrix_size
            tiles = StridedRows(inputs + point * self.input_stride, self.pitch)
            scales = StridedRows(inputs + len(self.points) * self.input_stride + point, self.scale_pitch)
            prefetch_ranges = self._get_prefetch_ranges(operands, first, panel, index)
            if self.packed_size > CACHE_FLOATS:
                prefetch_ranges.append(PrefetchRange(matrix + self.matrix_size, self.matrix_size))
            if self.shared_inputs:
                prefetch_ranges.append(PrefetchRange(tiles[self.block_rows], self.chunk_size * self.pitch))
            self._emit_products(
                f, tiles, scales, matrix, f.scratch + point * self.product_stride, count, prefetch_ranges
            )
        first_filter = self.panels.emit_first_filter(f, panel)
        for i in f.emit_loop(0, count):
            self._transform_output(f, operands, f.scratch + i * self.panels.width, first + i, first_filter)

    def _get_prefetch_ranges(
        self, operands: ConvOperands, first: IrInt, panel: Index, point: Index
    ) -> list[PrefetchRange]:
        """Return this point's slice of the pixels that this chunk writes and the next chunk reads."""
        conv, (height, width) = self.conv, self.tile
        if (
            self.shared_inputs
            or conv.image_count > 1
            or sum(layout.pixel_count * layout.channels for layout in (conv.source, conv.target)) < _PREFETCH_MIN_FLOATS
        ):
            return []

        def make_range(
            layout: FeatureLayout, base: Pointer, tile: IrInt, height: int, width: int, padding: int = 0
        ) -> PrefetchRange:
            slice_count = max(1, len(self.points) // (height + 2 * padding))  # per row
            float_count = ceil_div(self.chunk_size * width * layout.pitch, slice_count)
            y, x = tile // self.tiles_x * height - padding + point // slice_count, tile % self.tiles_x * width - padding
            return PrefetchRange(layout.locate(base, y, x) + point % slice_count * float_count, float_count)

        source = make_range(
            conv.source, operands.source, first + self.chunk_size, height * conv.stride[0], width * conv.stride[1], 1
        )
        target = make_range(conv.target, operands.target, first, height // conv.pool, width // conv.pool)
        residual = [make_range(conv.residual, operands.residual, first, height, width)] if conv.residual else []
        ranges = zip(
            [source.get_slice(panel, 1, self.panels.count), target, *residual],
            [conv.source, conv.target, conv.residual],
        )
        # In a slice of a route, most of a range would be other layers' channels.
        return [prefetch_range for prefetch_range, layout in ranges if layout and layout.pitch < 2 * layout.channels]

    def _emit_products(
        self,
        f: IrFunction,
        tiles: StridedRows,
        scales: StridedRows,
        matrix: Pointer,
        out: Pointer,
        count: Index,
        prefetch_ranges: list[PrefetchRange],
    ) -> None:
        """Emit out[tile] = tiles[tile] @ matrix, in blocks whose sizes differ by at most one."""
        rows, remainder = divmod(self.chunk_size, ceil_div(self.chunk_size, self.block_rows))
        middle, width, channels = remainder * (rows + 1), self.panels.width, self.conv.source.channels
        for start, stop, size in (0, middle, rows + 1), (middle, self.chunk_size, rows):
            for first in f.emit_loop(start, f.emit_min(stop, count), size) if stop > start else ():
                block_ranges = [
                    prefetch_range.get_slice(first, size, self.chunk_size) for prefetch_range in prefetch_ranges
                ]
                block, block_output = (tiles.get_rows(first, size), scales.get_rows(first, size)), out + first * width
                for r, row in enumerate(emit_matmul(self.panels, *block, matrix, channels, block_ranges)):
                    for v, value in enumerate(row):
                        (block_output + (r * width + v * f.lanes)).store(value)

    def _transform_output(
        self, f: IrFunction, operands: ConvOperands, products: Pointer, tile: IrInt, first_filter: Index
    ) -> None:
        """Transform one tile's products[point][filter] into finished pixels of the target."""
        conv, pool, (y_scheme, x_scheme) = self.conv, self.conv.pool, self.schemes
        height, width = self.tile[0] // pool, self.tile[1] // pool
        discard = f.scratch + len(self.points) * self.product_stride  # for out-of-bounds pixels
        image, row_of_tiles, column_of_tiles = self._locate_tile(tile)
        row_count, column_count = len(y_scheme.filter_rows), len(x_scheme.filter_rows)
        points, top, left = StridedRows(products, self.product_stride), row_of_tiles * height, column_of_tiles * width
        for j in f.emit_loop(0, column_count):
            column = StridedRows(points[j], column_count * points.stride).get_rows(0, row_count)
            _transform_vectors(y_scheme.output_transform, column, column, 0, self.panels.width)
        columns = [f.is_in_range(left + x, conv.target.width) for x in range(width)]

        def locate_row(layout: FeatureLayout, base: Pointer, y: Index) -> list[Pointer]:
            """Return this tile's pixels in row `y`, and prefetch the next tile's."""
            base += first_filter + image * layout.image_stride
            next_tile = layout.locate(base, y, left + width)
            for x, line in product(range(width), range(0, self.panels.width, LINE_FLOATS)):
                layout.locate(next_tile + line, 0, x).prefetch()
            return layout.locate_row(base, y, left, columns, discard)

        for y in f.emit_loop(0, f.emit_min(conv.target.height - top, height)):
            targets = locate_row(conv.target, operands.target, top + y)
            residuals = locate_row(conv.residual, operands.residual, top + y) if conv.residual else None
            rows = [points.get_rows((y * pool + i) * column_count, column_count) for i in range(pool)]
            for v in f.emit_loop(0, self.panels.width, f.lanes):
                bias = (operands.biases + first_filter + v).load()
                sums = [toom.emit_transform(x_scheme.output_transform, [(p + v).load() for p in row]) for row in rows]
                for x in range(width):
                    block = [value for row in sums for value in row[x * pool : (x + 1) * pool]]
                    value = ACTIVATIONS[conv.activation](reduce(Vector.maximum, block) + bias)
                    if residuals:
                        value += (residuals[x] + v).load()
                    (targets[x] + v).store(value)


def _transform_vectors(
    matrix: np.ndarray, sources: list[Pointer], targets: list[Pointer], start: Index, stop: Index
) -> None:
    """Emit targets[:][channel] = matrix @ sources[:][channel] for the channels from `start` to `stop`.

    A tile is transformed in two such passes, since a whole tile would not fit in the registers.
    """
    f = sources[0].f
    for channel in f.emit_loop(start, stop, f.lanes):
        results = toom.emit_transform(matrix, [(source + channel).load() for source in sources])
        for target, result in zip(targets, results):
            (target + channel).store(result)
