"""Select each convolution's algorithm and blocking from its shape, with a cost model in CPU cycles."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from . import toom
from .channelwise import DepthwiseConv
from .direct import DirectConv
from .gemm import FilterPanels
from .layout import CACHE_FLOATS, ConvSpec, ceil_div, select_lanes
from .pointwise import PointwiseConv
from .target import CpuTarget
from .winograd import WinogradConv

DenseMethod = DirectConv | PointwiseConv | WinogradConv
ConvMethod = DenseMethod | DepthwiseConv

_TRANSFORM_CYCLES = 6  # to move one vector through a Winograd transform
_QUANTIZE_CYCLES, _ROW_CYCLES = 1.5, 4  # to quantize one vector, and to compute one row's scale
_SCALE_CYCLES = 1.2  # to turn one vector of integer sums into floats
_SMALL_CHUNK = 12  # tiles: whole blocks of 3, 4, 6 or 12 rows
_MAX_BLOCK_ROWS = 14  # a larger register block is no faster


def _estimate_product_cycles(panels: FilterPanels, rows: float, channels: int, target: CpuTarget) -> float:
    """Estimate one block times all panels, at two FMAs and two loads per cycle and an FMA latency of four."""
    vectors, depth = panels.vectors, panels.get_depth(channels)
    throughput, latency = 2.0, 4
    if panels.int16 and not target.vnni:  # the additions are separate instructions
        throughput, latency = 1.5, 1
    weight_load = 0.1 if depth < 512 else 0.4  # a deep panel exceeds the L1 cache
    step = max(rows * vectors / throughput, (rows + vectors) / 2, latency) + 0.12 * rows + weight_load * vectors
    scaling = rows * vectors * _SCALE_CYCLES if panels.int16 else 0
    return panels.count * (depth * step + scaling)


def _estimate_quantize_cycles(panels: FilterPanels, channels: int) -> float:
    return ceil_div(channels, panels.lanes) * _QUANTIZE_CYCLES + _ROW_CYCLES if panels.int16 else 0


def _iter_blockings(conv: ConvSpec, target: CpuTarget, int16: bool = False) -> Iterator[tuple[FilterPanels, int]]:
    """Yield each split of the filters into panels, with the maximum row count that fits in the registers."""
    filters = conv.target.channels
    group_filters = filters // conv.groups
    lanes = select_lanes(filters, target.lanes) if conv.groups == 1 else math.gcd(group_filters, target.lanes)
    reserved_registers = 2 if int16 and not target.vnni else 1  # for an input, and for an intermediate product
    for vectors in range(1, min(5, ceil_div(group_filters, lanes)) + 1):
        if conv.groups == 1 or group_filters % (vectors * lanes) == 0:
            rows = min(_MAX_BLOCK_ROWS, (target.registers - reserved_registers - vectors) // vectors)
            yield FilterPanels(filters, lanes, vectors, int16), rows


def _iter_direct_methods(conv: ConvSpec, target: CpuTarget) -> Iterator[tuple[float, DenseMethod]]:
    for panels, rows in _iter_blockings(conv, target):
        length = DirectConv(conv, panels, 1, 1, False).row_shape[1]
        for columns in range(1, min(length, rows // conv.pool**2) + 1):
            method = DirectConv(conv, panels, columns, 1, False)
            block_cycles = _estimate_product_cycles(panels, columns * conv.pool**2, method.depth, target)
            yield method.block_count * conv.size**2 * block_cycles, method


def _iter_pointwise_methods(conv: ConvSpec, target: CpuTarget) -> Iterator[tuple[float, DenseMethod]]:
    if (conv.size, conv.stride, conv.padding, conv.groups, conv.pool) != (1, (1, 1), 0, 1, 1):
        return
    pixel_count, channels = conv.target.pixel_count, conv.source.channels
    for panels, rows in _iter_blockings(conv, target, int16=True):
        products = ceil_div(pixel_count, rows) * _estimate_product_cycles(
            panels, min(rows, pixel_count), channels, target
        )
        yield (
            products + pixel_count * _estimate_quantize_cycles(panels, channels),
            PointwiseConv(conv, panels, rows, 1, True),
        )


def _iter_winograd_methods(conv: ConvSpec, target: CpuTarget, int16: bool) -> Iterator[tuple[float, DenseMethod]]:
    if (conv.size, conv.dilation, conv.groups) != (3, 1, 1) or max(conv.stride) > 2:
        return
    sizes = [range(2, 7 if stride == 1 else 5, conv.pool) for stride in conv.stride]
    for tile in ((height, width) for height in sizes[0] for width in sizes[1] if abs(height - width) <= conv.pool):
        tile_count = ceil_div(conv.height, tile[0]) * ceil_div(conv.width, tile[1])
        points = math.prod(len(toom.build_scheme(m, stride).filter_rows) for m, stride in zip(tile, conv.stride))
        for panels, rows in _iter_blockings(conv, target, int16):
            block_count, channels = ceil_div(tile_count, rows), conv.source.channels
            products = block_count * _estimate_product_cycles(panels, tile_count / block_count, channels, target)
            vectors = ceil_div(channels, panels.lanes) + panels.count * panels.vectors
            transforms = tile_count * (vectors * _TRANSFORM_CYCLES + _estimate_quantize_cycles(panels, channels))
            yield (
                points * (products + transforms),
                WinogradConv(conv, panels, tile, rows, tile_count, shared_inputs=True),
            )


@lru_cache(maxsize=256)
def _list_candidates(conv: ConvSpec, target: CpuTarget, int16: bool) -> list[tuple[float, DenseMethod]]:
    """Return (compute cycles, method) for each method that supports `conv`."""
    candidates = list(_iter_direct_methods(conv, target))
    if conv.source.plane == 1:
        candidates += _iter_winograd_methods(conv, target, int16=False)
        if int16:
            candidates += [*_iter_winograd_methods(conv, target, int16=True), *_iter_pointwise_methods(conv, target)]
    return candidates


def _estimate_total_cycles(compute_cycles: float, weight_count: int, target: CpuTarget) -> float:
    """Combine compute and weight-loading cycles, which mostly overlap."""
    memory_cycles = weight_count * target.memory_cycles
    return max(compute_cycles, memory_cycles) + 0.35 * min(compute_cycles, memory_cycles)


@lru_cache(maxsize=1024)
def select_method(conv: ConvSpec, target: CpuTarget, int16: bool, memory_penalty: float) -> ConvMethod:
    """Return the cheapest method for one image, at `memory_penalty` cycles per float of packed weights.

    This fixes the output bit for bit: `tune_panels` and `partition_work` do not change it.
    """
    if conv.groups == conv.source.channels == conv.target.channels > 1:
        return DepthwiseConv(conv, target.lanes)

    def estimate_cost(candidate: tuple[float, DenseMethod]) -> float:
        compute_cycles, method = candidate
        return _estimate_total_cycles(compute_cycles, method.packed_size, target) + method.packed_size * memory_penalty

    return min(_list_candidates(conv, target, int16), key=estimate_cost)[1]


def tune_panels(method: ConvMethod, target: CpuTarget, thread_count: int) -> ConvMethod:
    """Choose panels that balance threads and minimize weight loads, where threads partition the filters."""
    partitioned = partition_work(method, thread_count)
    if not (
        isinstance(partitioned, WinogradConv)
        and partitioned.shared_inputs
        and partitioned.panels.count < 4 * thread_count
    ):
        return method

    def estimate_cost(candidate: tuple[float, WinogradConv]) -> float:
        compute_cycles, other = candidate[0], _partition_winograd(candidate[1], thread_count)
        load_fraction = ceil_div(other.task_count, thread_count) / other.task_count  # of the busiest thread
        return load_fraction * _estimate_total_cycles(compute_cycles, other.chunk_count * other.packed_size, target)

    equivalent_methods = [
        (compute_cycles, other)
        for compute_cycles, other in _list_candidates(method.conv, target, partitioned.panels.int16)
        if isinstance(other, WinogradConv)
        and (other.tile, other.panels.int16) == (partitioned.tile, partitioned.panels.int16)
    ]
    return min(equivalent_methods, key=estimate_cost)[1]


def should_batch(method: ConvMethod) -> bool:
    """Return whether to run a batch in one pass. Otherwise images run in turn, so their maps stay in cache."""
    conv = method.conv
    if isinstance(method, DepthwiseConv) or conv.source.plane > 1 or method.packed_size <= CACHE_FLOATS:
        return False
    return method.packed_size > 3 * sum(layout.pixel_count * layout.channels for layout in (conv.source, conv.target))


def partition_work(method: ConvMethod, thread_count: int) -> ConvMethod:
    """Return `method` with its work split into enough tasks for `thread_count` threads."""
    match method:
        case DirectConv():
            return _partition_direct(method, thread_count)
        case PointwiseConv():
            return _partition_pointwise(method, thread_count)
        case WinogradConv():
            return _partition_winograd(method, thread_count)
    return replace(method, thread_count=thread_count)


def _compute_chunk_size(item_count: int, max_size: int, multiple: int) -> int:
    """Return a chunk size of at most `max_size` that splits the items into about a `multiple` of equal chunks."""
    size = ceil_div(item_count, ceil_div(ceil_div(item_count, max(1, max_size)), multiple) * multiple)
    return size if ceil_div(item_count, size) >= multiple else max(1, size - 1)


def _partition_direct(method: DirectConv, thread_count: int) -> DirectConv:
    conv, block_count = method.conv, method.block_count
    if method.packed_size > conv.image_count * conv.source.pixel_count * conv.source.channels:
        chunk_size = _compute_chunk_size(block_count, block_count, ceil_div(4 * thread_count, method.panels.count))
        return replace(method, by_panel=True, chunk_size=chunk_size)
    block_floats = method.block_columns * conv.pool**2 * (conv.source.channels + conv.target.channels)
    return replace(method, chunk_size=_compute_chunk_size(block_count, CACHE_FLOATS // 4 // block_floats, thread_count))


def _partition_pointwise(method: PointwiseConv, thread_count: int) -> PointwiseConv:
    conv, block_count = method.conv, ceil_div(method.pixel_count, method.block_rows)
    shared = method.pixel_count < 48 * thread_count or method.packed_size > method.pixel_count * conv.source.channels
    if shared:
        max_size, multiple = CACHE_FLOATS // conv.source.channels, ceil_div(2 * thread_count, method.panels.count)
    else:
        max_size, multiple = max(48, CACHE_FLOATS // 8 // (conv.source.channels + conv.target.channels)), thread_count
    # The last chunk is as long as the others, so choose a nearby size that minimizes redundant work.
    nominal_size = _compute_chunk_size(block_count, max_size // method.block_rows, multiple)
    sizes = [
        size
        for size in range(ceil_div(2 * nominal_size, 3), 2 * nominal_size)
        if ceil_div(block_count, size) >= multiple
    ]
    size = min(sizes or [nominal_size], key=lambda size: ceil_div(block_count, size * multiple) * (size + 0.1))
    return replace(method, shared_inputs=shared, chunk_size=min(size * method.block_rows, method.pixel_count))


def _partition_winograd(method: WinogradConv, thread_count: int) -> WinogradConv:
    tile_count = method.tile_count
    if method.packed_size <= 2 * CACHE_FLOATS and tile_count >= thread_count * method.block_rows:
        # The weights stay in cache, so chunks can be small.
        return replace(method, shared_inputs=False, chunk_size=min(tile_count // thread_count, _SMALL_CHUNK))
    # A chunk must reuse each weight often enough to hide its load latency.
    min_size, max_size = (12, 24) if method.packed_size <= 5 * CACHE_FLOATS else (20, 44)
    if method.packed_size > (10 if method.panels.int16 else 20) * CACHE_FLOATS:
        min_size = 2 * max_size
    if tile_count >= thread_count * min_size and method.conv.image_count == 1:
        return replace(method, shared_inputs=False, chunk_size=_compute_chunk_size(tile_count, max_size, thread_count))
    return replace(
        method,
        shared_inputs=True,
        chunk_size=_compute_chunk_size(tile_count, 100, ceil_div(thread_count, method.panels.count)),
    )
