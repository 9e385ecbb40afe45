"""Winograd's F(4×4, 3×3) over a whole minibatch: the convolution, and the gradients of its input and weights.

All three are the same steps: transform two tensors into 36 matrices each, multiply them in pairs, and
transform the products back. Tensors are channels-last; weights count as one 3×3 image for each filter.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from darknet_py.backends.llvm import toom
from darknet_py.backends.llvm.gemm import AccumulatorBlock
from darknet_py.backends.llvm.ir import Index, IrFunction, Pointer
from darknet_py.backends.llvm.layout import LINE_FLOATS, ceil_div
from darknet_py.backends.llvm.program import Kernel
from darknet_py.backends.llvm.routine import KernelRoutine, load_operands
from darknet_py.backends.llvm.target import CpuTarget

TILE, POINTS = 4, 36
_TASK_ROWS = 8  # matrix rows per transform task
_POINT_FLOATS = 32 * 1024  # of each of a stage's 36 matrices, so that all of them stay in cache
_MIN_TILES = 128  # per chunk, to amortize repeating the weight transform
# Tensor indices of a call: two inputs, the result, their matrices, and out-of-bounds reads and writes.
_LEFT, _RIGHT, _RESULT, _MATRICES, _ZEROS, _DISCARD = 0, 1, 2, 3, 6, 7


@dataclass(frozen=True)
class MatrixLayout:
    """36 matrices with a column for each channel, stored as [point][panel][row][column of the panel]."""

    channels: int
    width: int  # of a panel
    max_floats: int  # the capacity of one matrix

    @property
    def point_stride(self) -> int:
        """The stride between points in floats: an odd number of cache lines, to avoid cache-set conflicts."""
        return (ceil_div(self.max_floats, LINE_FLOATS) | 1) * LINE_FLOATS


def _get_transform_matrix(name: str) -> np.ndarray:
    """Return the 1D (6, tile size) transform from pixels to points. The reverse direction uses its transpose."""
    scheme = toom.build_scheme(TILE, 1)
    taps = scheme.filter_transform
    return {
        "inputs": scheme.input_transform,
        "outputs": scheme.output_transform.T,
        "taps": taps,
        "flipped": taps[:, ::-1],
    }[name]


@cache
def _emit_transform_kernel(tensor_index: int, name: str, layout: MatrixLayout, lanes: int) -> str:
    """Emit IR that transforms tiles to matrix rows, or back for the result. Weight gradients are accumulated."""
    f, matrix = IrFunction(lanes), _get_transform_matrix(name)
    tensors, (image_count, height, width, first_tile, rows, first_panel) = load_operands(f, 8, 6)
    tile_size, padding = matrix.shape[1], int(name == "inputs")
    tiles_y, tiles_x = (height + (TILE - 1)) // TILE, (width + (TILE - 1)) // TILE
    panel, start = f.task // (rows // _TASK_ROWS), f.task % (rows // _TASK_ROWS) * _TASK_ROWS
    fallback = tensors[_DISCARD if tensor_index == _RESULT else _ZEROS]
    for row in f.emit_loop(start, start + _TASK_ROWS):
        tile = first_tile + row
        image, top, left = tile // (tiles_y * tiles_x), tile // tiles_x % tiles_y * TILE, tile % tiles_x * TILE
        offset = ((image * height + top - padding) * width + left - padding) * layout.channels
        origin = tensors[tensor_index] + offset + (first_panel + panel) * layout.width
        valid_rows = [
            f.is_in_range(top + (y - padding), height) & f.is_in_range(image, image_count) for y in range(tile_size)
        ]
        columns = [f.is_in_range(left + (x - padding), width) for x in range(tile_size)]
        pixels = [
            [f.emit_select(valid_row & column, origin + width * (y * layout.channels) + x * layout.channels, fallback)
             for x, column in enumerate(columns)]
            for y, valid_row in enumerate(valid_rows)
        ]  # fmt: skip
        entries = tensors[_MATRICES + tensor_index] + (panel * rows + row) * layout.width
        for channel in f.emit_loop(0, layout.width, lanes):
            entry = entries + channel
            points = [[entry + (6 * i + j) * layout.point_stride for j in range(6)] for i in range(6)]
            addresses = [[pixel + channel for pixel in pixel_row] for pixel_row in pixels]
            if tensor_index == _RESULT:
                _emit_transform_2d(matrix.T, points, addresses, add=name == "taps")
            else:
                _emit_transform_2d(matrix, addresses, points, add=False)
    return f.render_ir()


def _emit_transform_2d(
    matrix: np.ndarray, sources: list[list[Pointer]], targets: list[list[Pointer]], add: bool
) -> None:
    """Emit targets = matrix @ sources @ matrix.T for one vector of channels."""
    row_results = [toom.emit_transform(matrix, [source.load() for source in row]) for row in sources]
    for j, column in enumerate(zip(*row_results)):
        for i, value in enumerate(toom.emit_transform(matrix, column)):
            targets[i][j].store(value + targets[i][j].load() if add else value)


@cache
def _emit_product_kernel(
    left: MatrixLayout, right: MatrixLayout, result: MatrixLayout, transposed: bool, target: CpuTarget
) -> str:
    """Emit IR for result = left @ right, or left.T @ right, for one point and one panel."""
    f = IrFunction(target.lanes)
    tensors, (tiles, panels) = load_operands(f, 6, 2)
    point, panel, vectors = f.task // panels, f.task % panels, right.width // target.lanes
    a, b, c = (
        tensor + point * layout.point_stride for tensor, layout in zip(tensors[_MATRICES:], (left, right, result))
    )
    depth: Index = tiles if transposed else left.channels
    count: Index = left.channels if transposed else tiles
    b, c = b + panel * depth * right.width, c + panel * count * right.width
    height = 8 if vectors <= target.registers // 16 else 4
    for first in f.emit_loop(0, count, height):
        block = AccumulatorBlock(f, height, [f.make_constant(0)] * vectors)
        if transposed:
            start = a + first // left.width * tiles * left.width + first % left.width
            for k in f.emit_loop(0, tiles, 4):
                block_start = start + k * left.width
                block.add_product([block_start + r for r in range(height)], b + k * right.width, 4, left.width)
        else:
            for k in f.emit_loop(0, left.channels, left.width):
                block_start = a + tiles * k + first * left.width
                rows = [block_start + r * left.width for r in range(height)]
                block.add_product(rows, b + k * right.width, left.width)
        out = c + first * right.width
        for r, row in enumerate(block.result()):
            for v, value in enumerate(row):
                (out + (r * right.width + v * target.lanes)).store(value)
    return f.render_ir()


@lru_cache(maxsize=512)
def _build_routine(
    mode: str, shape: tuple[int, int, int, int], outputs: int, target: CpuTarget
) -> tuple[KernelRoutine, list[int]]:
    """Return the routine and its buffer sizes, for the left tensor's `shape` and `outputs` result channels."""
    image_count, channels, height, width = shape
    widths = [math.gcd(count, target.lanes * target.registers // 8) for count in (channels, outputs)]
    max_tiles = max(_MIN_TILES, _POINT_FLOATS // max(channels, outputs) // _TASK_ROWS * _TASK_ROWS)
    tile_count = image_count * ceil_div(height, TILE) * ceil_div(width, TILE)
    tiles = ceil_div(ceil_div(tile_count, ceil_div(tile_count, max_tiles)), _TASK_ROWS) * _TASK_ROWS
    columns = min(outputs, max(1, _POINT_FLOATS // channels // widths[1]) * widths[1])
    by_tile, by_channel = (MatrixLayout(outputs, widths[1], rows * columns) for rows in (max_tiles, channels))
    left = MatrixLayout(channels, widths[0], max_tiles * channels)
    for_weights = mode == "weights"
    right, result = (by_tile, by_channel) if for_weights else (by_channel, by_tile)
    names = ("outputs", "inputs", "taps") if for_weights else ("inputs", mode, "outputs")
    texts = [
        _emit_transform_kernel(*arguments, target.lanes) for arguments in zip(range(3), names, (left, right, result))
    ]
    product, filters = _emit_product_kernel(left, right, result, for_weights, target), (channels, 3, 3, 0, channels)

    def make_transform_step(
        tensor_index: int, extent: tuple[int, ...], column: int, panels: int
    ) -> tuple[Kernel, list[int]]:
        return Kernel(texts[tensor_index], panels * extent[-1] // _TASK_ROWS), [*extent, column // widths[1]]

    steps = []
    for first in range(0, tile_count, tiles):
        maps = image_count, height, width, first, tiles
        steps.append(make_transform_step(_LEFT, maps, 0, channels // widths[0]))
        for column in range(0, outputs, columns):
            panels = min(columns, outputs - column) // widths[1]
            if for_weights or columns < outputs or not first:  # otherwise the transformed weights are reused
                steps.append(make_transform_step(_RIGHT, maps if for_weights else filters, column, panels))
            steps.append((Kernel(product, POINTS * panels), [tiles, panels]))
            steps.append(make_transform_step(_RESULT, filters if for_weights else maps, column, panels))
    return KernelRoutine(steps, target), [POINTS * layout.point_stride for layout in (left, right, result)]


def _run_routine(mode: str, left: Tensor, right: Tensor, result: Tensor, target: CpuTarget) -> Tensor:
    routine, sizes = _build_routine(mode, tuple(left.shape), result.shape[1], target)
    inputs = (tensor.contiguous(memory_format=torch.channels_last) for tensor in (left, right))
    routine(*inputs, result, *map(left.new_empty, sizes), left.new_zeros(64), left.new_empty(64))
    return result


def _allocate_channels_last(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


def convolve(x: Tensor, weights: Tensor, target: CpuTarget) -> Tensor:
    """Compute conv2d(x, weights, padding=1) in float32. Both channel counts must be multiples of 16."""
    return _run_routine(
        "taps", x, weights.transpose(0, 1), _allocate_channels_last(x, len(x), len(weights), *x.shape[2:]), target
    )


def compute_input_gradient(gradient: Tensor, weights: Tensor, target: CpuTarget) -> Tensor:
    """Compute the gradient of `convolve` with respect to `x`."""
    result = _allocate_channels_last(gradient, len(gradient), weights.shape[1], *gradient.shape[2:])
    return _run_routine("flipped", gradient, weights, result, target)


def compute_weight_gradient(gradient: Tensor, x: Tensor, target: CpuTarget) -> Tensor:
    """Compute the gradient of `convolve` with respect to `weights`."""
    return _run_routine(
        "weights", gradient, x, _allocate_channels_last(x, gradient.shape[1], x.shape[1], 3, 3).zero_(), target
    )
