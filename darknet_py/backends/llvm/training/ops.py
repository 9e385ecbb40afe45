"""CPU training ops: compiled convolution and batch norm kernels with gradients, where they are faster."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from darknet_py.backends.llvm.target import CpuTarget
from darknet_py.backends.training_ops import TrainingOps, concatenate_subdivisions, split_subdivisions
from darknet_py.layers.activation import apply_activation
from darknet_py.layers.base import BATCH_NORM_EPS, Tensors
from darknet_py.layers.convolutional import Convolutional
from darknet_py.layers.maxpool import Maxpool

from . import winograd as winograd
from .batch_norm import BatchNormKernels

_SLOPES = {"leaky": 0.1, "relu": 0.0, "linear": 1.0}
# Below these sizes, a layer does not amortize compilation or the weight transform.
MIN_NORM_FLOATS, MIN_WINOGRAD_FLOPS, MIN_WINOGRAD_PIXELS = 200_000, 5e8, 300


class CompiledTrainingOps(TrainingOps):
    """Training ops that use compiled kernels for large layers and torch for the rest."""

    fusable_layer_types = (Maxpool,)

    def __init__(self, target: CpuTarget) -> None:
        self.target = target

    def convolve(self, layer: Convolutional, p: Tensors, x: Tensor) -> Tensor:
        weights, pixel_count = p["weights"], x.numel() // x.shape[1]
        geometry = layer.size, layer.stride, layer.padding, layer.dilation, layer.groups
        is_supported = geometry == (3, (1, 1), 1, 1, 1)
        is_large = pixel_count >= MIN_WINOGRAD_PIXELS and 2 * pixel_count * weights.numel() >= MIN_WINOGRAD_FLOPS
        if is_supported and is_large and layer.channels % 16 == layer.filters % 16 == 0:
            return _WinogradFunction.apply(x, weights, self.target)
        return super().convolve(layer, p, x)

    def normalize(
        self,
        x: Tensor,
        scales: Tensor,
        biases: Tensor,
        subdivisions: int,
        activation: str,
        pool: bool = False,
        addend: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if x.numel() < MIN_NORM_FLOATS or len(scales) % 4 or addend is not None:
            return super().normalize(x, scales, biases, subdivisions, activation, pool, addend)
        # Only a monotonic activation is fused with a pool, so the two commute.
        norm = BatchNormKernels(len(scales), _SLOPES.get(activation, 1.0), 2 if pool else 1, self.target)
        results = [_BatchNormFunction.apply(part, scales, biases, norm) for part in split_subdivisions(x, subdivisions)]
        y, batch_statistics = (
            concatenate_subdivisions([y for y, _ in results]),
            torch.stack([statistics for _, statistics in results]),
        )
        return y if activation in _SLOPES else apply_activation(activation, y), batch_statistics

    def recompute_unpooled(self, pooled: Tensor) -> Tensor | None:
        node: Any = pooled.grad_fn
        # not from `_BatchNormFunction`, which without the pool would sum in another order
        if not hasattr(node, "norm"):
            return None
        return dataclasses.replace(node.norm, pool=1).forward(*node.saved_tensors[:2])


class _WinogradFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, target: CpuTarget) -> Tensor:
        ctx.save_for_backward(x, weights)
        ctx.target = target
        return winograd.convolve(x, weights, target)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights), needs_gradient = ctx.saved_tensors, ctx.needs_input_grad
        return (
            winograd.compute_input_gradient(gradient, weights, ctx.target) if needs_gradient[0] else None,
            winograd.compute_weight_gradient(gradient, x, ctx.target) if needs_gradient[1] else None,
            None,
        )


class _BatchNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scales: Tensor, biases: Tensor, norm: BatchNormKernels) -> tuple[Tensor, Tensor]:
        x, count = x.contiguous(memory_format=torch.channels_last), x.numel() // norm.channels
        mean, variance = norm.compute_moments(x)
        batch_statistics = torch.stack((mean, variance * (count / max(count - 1, 1))))
        inverse_std = (variance + BATCH_NORM_EPS).rsqrt()
        terms = torch.stack((mean, scales * inverse_std, biases))
        ctx.save_for_backward(x, terms, inverse_std)
        ctx.norm, ctx.count = norm, count
        ctx.mark_non_differentiable(batch_statistics)
        return norm.forward(x, terms), batch_statistics

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (x, terms, inverse_std), norm = ctx.saved_tensors, ctx.norm
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        bias_gradient, centered_sum = norm.compute_gradient_sums(x, terms, gradient)
        corrections = torch.stack((bias_gradient, centered_sum * inverse_std * inverse_std)) * (terms[1] / -ctx.count)
        x_gradient = norm.compute_input_gradient(x, torch.cat((terms, corrections)), gradient)
        return x_gradient, centered_sum * inverse_std, bias_gradient, None
