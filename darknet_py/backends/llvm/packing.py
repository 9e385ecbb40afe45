"""Fold batch norm into the weights, and store them in the layout of each convolution's method.

Transformed and int16 weights are written by a kernel, in one pass on all threads.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

import numpy as np

from darknet_py.backends.fusion import compute_folding_factors, fold_batch_norm
from darknet_py.weights.io import LayerWeights

from .arena import Arena
from .ir import IrFunction, Pointer, Vector
from .plan import PackedLayer, PlanStep
from .pointwise import PointwiseConv
from .program import Kernel, KernelProgram
from .quantize import emit_weight_quantization
from .target import CpuTarget
from .winograd import WinogradConv


class WeightPacker:
    """Writes the weights and biases of `layers` to their views in `arena`."""

    def __init__(
        self, layers: Mapping[int, PackedLayer], layer_weights: LayerWeights, arena: Arena, target: CpuTarget
    ) -> None:
        self._layers, self._layer_weights, self._arena = layers, layer_weights, arena
        self._jobs: dict[int, tuple[Kernel, list[np.ndarray]]] = {}  # this keeps the arguments alive
        for index, packed in layers.items():
            factors, biases = compute_folding_factors(packed.layer, layer_weights)
            arena.get_array(packed.biases)[: len(biases)] = biases
            if isinstance(packed.method, WinogradConv | PointwiseConv):
                weights = layer_weights[packed.layer.owner_index]["weights"]
                self._jobs[index] = _create_job(packed.method, weights, factors, arena.get_array(packed.weights))
        steps = [(kernel, [array.ctypes.data for array in arguments]) for kernel, arguments in self._jobs.values()]
        self._program = KernelProgram(steps, target)

    def prepare_step(self, step: PlanStep) -> None:
        """Write the weights that `step` reads, if any."""
        if step.fused_op.layer.index in self._layers and isinstance(step.operation, Kernel):
            self.pack_layer(step.fused_op.layer.index)

    def pack_layer(self, index: int) -> None:
        """Write the weights of the layer `index`."""
        packed = self._layers[index]
        if isinstance(packed.method, WinogradConv | PointwiseConv):
            step = list(self._jobs).index(index)
            self._program.run(step, step + 1)
        else:
            weights, _ = fold_batch_norm(packed.layer, self._layer_weights)
            packed.method.pack_weights(weights, self._arena.get_array(packed.weights))


def _create_job(
    method: WinogradConv | PointwiseConv, weights: np.ndarray, factors: np.ndarray, out: np.ndarray
) -> tuple[Kernel, list[np.ndarray]]:
    """Return the kernel that packs one layer, with one task per panel, and its argument arrays."""
    panels, channels, transform = method.panels, method.conv.source.channels, method.filter_transform
    matrix_count, tap_count = transform.shape
    padded_factors = np.zeros(panels.last_start + panels.width, np.float32)
    padded_factors[: panels.filters] = factors
    sizes = panels.filters, channels, panels.width, panels.last_start, matrix_count, method.matrix_size
    arguments = [np.ascontiguousarray(weights, np.float32).reshape(panels.filters, channels, tap_count), padded_factors]
    arguments += [np.ascontiguousarray(transform, np.float32), out, np.array(sizes, np.int64)]
    scratch_size = ((tap_count + 1) * channels + panels.lanes) * panels.width
    return Kernel(_emit_packing_kernel(tap_count, panels.lanes, panels.int16), panels.count, scratch_size), arguments


@cache
def _emit_packing_kernel(tap_count: int, lanes: int, int16: bool) -> str:
    """Emit out[panel, matrix, channel, filter] = transform[matrix] @ weights[filter, channel] * factors[filter]."""
    f = IrFunction(lanes)
    weights, factors, transform, out, sizes = f.load_arguments(5)
    filters, channels, width, last_start, matrix_count, matrix_size = ((sizes + 2 * i).load_int64() for i in range(6))
    first_filter, float_count = f.emit_min(f.task * width, last_start), channels * width
    taps, float_matrix = f.scratch, f.scratch + float_count * tap_count  # taps[channel, vector, tap, lane]
    for column in f.emit_loop(0, width, lanes):
        first = first_filter + column
        rows = [weights + f.emit_min(first + lane, filters - 1) * channels * tap_count for lane in range(lanes)]
        for i in f.emit_loop(0, channels * tap_count):
            destination = taps + ((i // tap_count * width + column) * tap_count + i % tap_count * lanes)
            destination.store(_emit_gather([row + i for row in rows]) * (factors + first).load())
    for index in f.emit_loop(0, matrix_count):
        coefficients = [(transform + index * tap_count + tap).broadcast() for tap in range(tap_count)]
        matrix = out + (f.task * matrix_count + index) * matrix_size
        for offset in f.emit_loop(0, float_count, lanes):
            source, total = taps + offset * tap_count, f.make_constant(0)
            for tap, coefficient in enumerate(coefficients):
                total += coefficient * (source + tap * lanes).load()
            ((float_matrix if int16 else matrix) + offset).store(total)
        if int16:
            emit_weight_quantization(float_matrix, channels, width, matrix)
    return f.render_ir()


def _emit_gather(addresses: list[Pointer]) -> Vector:
    """Emit a vector of the floats at `addresses`."""
    f, vector = addresses[0].f, "poison"
    for lane, address in enumerate(addresses):
        vector = f.emit_value(
            f"insertelement {f.vector_type} {vector}, float {address.load_typed('float')}, i32 {lane}"
        )
    return Vector(f, vector)
