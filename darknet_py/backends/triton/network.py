"""A runner whose convolutions use the fused kernel and write directly into the buffers of their routes."""

from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import Tensor

from darknet_py.backends.eager import EagerRunner
from darknet_py.backends.fusion import FusedOp, fold_batch_norm, fuse_layers
from darknet_py.graph import Graph
from darknet_py.layers.base import INPUT_INDEX
from darknet_py.layers.route import Route
from darknet_py.weights.io import LayerWeights

from . import conv
from .autotune import TORCH, Autotuner


class TritonRunner(EagerRunner):
    """For inputs of the graph's size. The first call with each number of images tunes the kernels."""

    def __init__(
        self,
        graph: Graph,
        layer_weights: LayerWeights,
        device: torch.device,
        dtype: torch.dtype,
        tuner: Autotuner,
        float32_layers: Collection[int] = (),
    ) -> None:
        self._tuner = tuner
        self._kernels: dict[int, conv.FusedConvolution] = {}
        self._route_destinations = _find_route_destinations(
            graph, [fused_op for fused_op in fuse_layers(graph)[0] if fused_op.layer.index not in float32_layers]
        )
        self._route_buffers: dict[int, Tensor] = {}  # the routes that this pass has begun to fill
        name = f"Triton kernels in {str(dtype).removeprefix('torch.')}"
        super().__init__(graph, layer_weights, device, dtype, name=name, float32_layers=float32_layers)

    def _get_method_name(self, fused_op: FusedOp) -> str:
        kernel = self._kernels.get(fused_op.layer.index)
        return "Triton" if kernel and kernel.method != TORCH else TORCH

    def _build_function(self, fused_op: FusedOp) -> Callable[..., Tensor]:
        if any(route == fused_op.layer.index for route, _ in self._route_destinations.values()):
            return partial(self._complete_route, fused_op)
        if fused_op.convolution is None or not _is_fused(fused_op):
            return super()._build_function(fused_op)
        weights, biases = (
            torch.from_numpy(array).to(self.device)
            for array in fold_batch_norm(fused_op.convolution, self._layer_weights)
        )
        kernel = conv.FusedConvolution(
            fused_op.convolution, weights, biases, self._get_dtype(fused_op.layer), self._tuner
        )
        self._kernels[fused_op.layer.index] = kernel
        if fused_op.pool:
            pool = self._build_layer_forward(fused_op.pool)
            return lambda x: pool(kernel(x))
        if fused_op.last.index not in self._route_destinations:
            return kernel
        route, start = self._route_destinations[fused_op.last.index]
        end = start + fused_op.last.shape.channels
        return lambda x, addend=None: kernel(x, addend, self._get_route_buffer(route, x)[:, start:end])

    def _get_route_buffer(self, index: int, like: Tensor) -> Tensor:
        if index not in self._route_buffers:
            channels, height, width = self.graph.layers[index].shape
            self._route_buffers[index] = like.new_empty(len(like), height, width, channels).permute(0, 3, 1, 2)
        return self._route_buffers[index]

    def _complete_route(self, fused_op: FusedOp, *inputs: Tensor) -> Tensor:
        """Copy the inputs that were not written in place into the route's buffer, and return it."""
        route, start = self._route_buffers.pop(fused_op.layer.index), 0
        for index, part in zip(fused_op.inputs, inputs):
            if self._route_destinations.get(index) != (fused_op.layer.index, start):
                route[:, start : start + part.shape[1]] = part
            start += part.shape[1]
        return route


def _is_fused(fused_op: FusedOp) -> bool:
    layer = fused_op.convolution
    return (
        layer is not None
        and conv.is_supported(layer)
        and not (fused_op.shortcut and layer.filters % conv.FILTER_GROUP_SIZE)
    )


def _find_route_destinations(graph: Graph, fused_ops: list[FusedOp]) -> dict[int, tuple[int, int]]:
    """Map each layer that can write into a route to that route's index and its channel offset."""
    writers = {fused_op.last.index for fused_op in fused_ops if _is_fused(fused_op) and not fused_op.pool}
    destinations: dict[int, tuple[int, int]] = {}
    for fused_op in fused_ops:
        if isinstance(fused_op.layer, Route) and fused_op.layer.groups == 1:
            start = 0
            for index in fused_op.inputs:
                channels = (graph.input if index == INPUT_INDEX else graph.layers[index].shape).channels
                if index in writers and channels % conv.FILTER_GROUP_SIZE == 0:
                    destinations.setdefault(index, (fused_op.layer.index, start))
                start += channels
    return destinations
