"""Training batch norm fused with leaky ReLU and an optional 2×2 max-pool, in two passes per direction."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache, reduce

import torch
from torch import Tensor

from darknet_py.backends.llvm.ir import IrFunction, Pointer, Vector
from darknet_py.backends.llvm.layout import ceil_div
from darknet_py.backends.llvm.program import Kernel
from darknet_py.backends.llvm.routine import KernelRoutine, load_operands
from darknet_py.backends.llvm.target import CpuTarget

_TASK_FLOATS = 32 * 1024  # fixed, so that sums do not depend on the number of threads


@dataclass(frozen=True)
class BatchNormKernels:
    """y = pool(leaky((x - mean) * gain + bias)) on channels-last float32. pool=2 needs an even height and width.

    `terms` is (rows, channels): mean, gain and bias, then offset and factor for `compute_input_gradient`.
    """

    channels: int
    slope: float
    pool: int
    target: CpuTarget

    def compute_moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return each channel's mean and biased variance."""
        count, origin = x.numel() // self.channels, x[0, :, 0, 0]  # shifting by a sample avoids cancellation
        shift, square = self._compute_sums("moments", x, origin, x) / count
        return (origin + shift).float(), (square - shift * shift).clamp_(min=0).float()

    def forward(self, x: Tensor, terms: Tensor) -> Tensor:
        shape = *x.shape[:2], x.shape[2] // self.pool, x.shape[3] // self.pool
        y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
        _build_routine(self, "forward", x.numel(), x.shape[3])[0](x, terms, y, y)
        return y

    def compute_gradient_sums(self, x: Tensor, terms: Tensor, gradient: Tensor) -> Tensor:
        """Return (2, channels): Σd and Σd·(x - mean), where d is the gradient before the activation."""
        return self._compute_sums("sums", x, terms, gradient).float()

    def compute_input_gradient(self, x: Tensor, terms: Tensor, gradient: Tensor) -> Tensor:
        """Return d * gain + offset + (x - mean) * factor."""
        result = torch.empty_like(x)
        _build_routine(self, "backward", x.numel(), x.shape[3])[0](x, terms, gradient, result)
        return result

    def _compute_sums(self, mode: str, x: Tensor, terms: Tensor, gradient: Tensor) -> Tensor:
        routine, task_count = _build_routine(self, mode, x.numel(), x.shape[3])
        partial_sums = x.new_zeros(task_count, 2, self.channels)
        routine(x, terms, gradient, partial_sums)
        return partial_sums.sum(0).double()


@lru_cache(maxsize=2048)
def _build_routine(norm: BatchNormKernels, mode: str, float_count: int, width: int) -> tuple[KernelRoutine, int]:
    """Return the routine for `mode` and its task count. A task is a range of output rows."""
    row_size = width * norm.channels * norm.pool
    row_count, task_rows = float_count // row_size, ceil_div(_TASK_FLOATS, row_size)
    kernel = Kernel(_emit_kernel(norm, mode), ceil_div(row_count, task_rows))
    return KernelRoutine([(kernel, [row_count, task_rows, width // norm.pool])], norm.target), kernel.task_count


@cache
def _emit_kernel(norm: BatchNormKernels, mode: str) -> str:
    f, channels, pool = IrFunction(math.gcd(norm.channels, norm.target.lanes)), norm.channels, norm.pool
    (x, terms, y, out), (row_count, task_rows, width) = load_operands(f, 4, 3)
    for row in f.emit_loop(f.task * task_rows, f.emit_min(f.task * task_rows + task_rows, row_count)):
        for column in f.emit_loop(0, width):
            for channel in f.emit_loop(0, channels, f.lanes):
                origin = (width * row * pool + column) * (pool * channels) + channel
                window = [origin + (width * (i * pool) + j) * channels for i in range(pool) for j in range(pool)]
                channel_terms, pooled = terms + channel, y + (width * row + column) * channels + channel
                mean, sums = channel_terms.load(), out + f.task * (2 * channels) + channel
                centered = [(x + index).load() - mean for index in window]
                if mode == "moments":
                    _accumulate(sums, centered)
                    _accumulate(sums + channels, [value * value for value in centered])
                    continue
                gain, bias = (channel_terms + channels).load(), (channel_terms + 2 * channels).load()
                values = [value * gain + bias for value in centered]
                maximum = reduce(Vector.maximum, values)
                if mode == "forward":
                    pooled.store(maximum.maximum(maximum * norm.slope))
                    continue
                gradient = _emit_select(maximum, "ogt", f.make_constant(0), pooled.load(), pooled.load() * norm.slope)
                routed_gradients = list(_route_to_first_maximum(gradient, values, maximum))
                if mode == "sums":
                    _accumulate(sums, [gradient])
                    _accumulate(
                        sums + channels,
                        [routed_gradient * value for routed_gradient, value in zip(routed_gradients, centered)],
                    )
                    continue
                offset, factor = (channel_terms + 3 * channels).load(), (channel_terms + 4 * channels).load()
                for index, routed_gradient, value in zip(window, routed_gradients, centered):
                    (out + index).store(routed_gradient * gain + (value * factor + offset))
    return f.render_ir()


def _accumulate(total: Pointer, values: list[Vector]) -> None:
    total.store(total.load() + reduce(Vector.__add__, values))


def _route_to_first_maximum(gradient: Vector, values: list[Vector], maximum: Vector) -> Iterator[Vector]:
    for value in values[:-1]:
        routed_gradient = _emit_select(value, "oge", maximum, gradient, gradient.f.make_constant(0))
        gradient -= routed_gradient
        yield routed_gradient
    yield gradient


def _emit_select(a: Vector, comparison: str, b: Vector, then: Vector, otherwise: Vector) -> Vector:
    f, llvm_type = a.f, a.f.vector_type
    mask = f.emit_value(f"fcmp {comparison} {llvm_type} {a}, {b}")
    return Vector(f, f.emit_value(f"select <{f.lanes} x i1> {mask}, {llvm_type} {then}, {llvm_type} {otherwise}"))
