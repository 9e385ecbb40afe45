"""The eager runner: fused operations called in sequence, for any size and device, without compilation."""

from collections.abc import Callable, Collection, Iterator

import numpy as np
import torch
from torch import Tensor

from darknet_py.graph import Graph
from darknet_py.inference.preprocess import ImageBatch
from darknet_py.layers.activation import apply_activation
from darknet_py.layers.base import INPUT_INDEX, Layer
from darknet_py.layers.convolutional import Convolutional
from darknet_py.network import LayerModule
from darknet_py.weights.io import LayerWeights

from .fusion import FusedOp, fold_batch_norm, fuse_layers
from .precision_check import BF16_ERROR_LIMIT, ERROR_LIMIT, exceeds_error_limit
from .runner import Runner

Convolve = Callable[[Tensor], Tensor]  # with the bias and the activation
_SAMPLE_COUNT = 256  # pixels of each output that the precision check copies to the host


def build_layer_forward(
    layer: Layer,
    graph: Graph,
    layer_weights: LayerWeights,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Callable[..., Tensor]:
    """Return the forward function of any `layer`, as `Network` runs it."""
    return LayerModule.from_layer(graph, layer, layer_weights).to(device, dtype).eval().requires_grad_(False).forward


def build_torch_convolution(layer: Convolutional, weights: Tensor, biases: Tensor) -> Convolve:
    """Return a function that applies `torch.conv2d`, the bias and the activation."""
    weights = weights.contiguous(memory_format=torch.channels_last)
    geometry = layer.stride, layer.padding, layer.dilation, layer.groups
    return lambda x: apply_activation(layer.activation, torch.conv2d(x, weights, biases, *geometry))


class EagerRunner(Runner):
    """Runs the fused operations one at a time, with batch norm folded into the weights."""

    def __init__(
        self,
        graph: Graph,
        layer_weights: LayerWeights,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        convolution: Callable[[Convolutional, Tensor, Tensor], Convolve] = build_torch_convolution,
        name: str = "torch",
        float32_layers: Collection[int] = (),
    ) -> None:
        self.graph, self.device, self.dtype, self.name = graph, device, dtype, name
        self._layer_weights, self._build_convolution, self._float32_layers = layer_weights, convolution, float32_layers
        self.fused_ops, self._outputs = fuse_layers(graph)
        self._last_reader = {index: fused_op for fused_op in self.fused_ops for index in fused_op.inputs}
        self._functions = [self._build_function(fused_op) for fused_op in self.fused_ops]
        self._dtypes = [self._get_dtype(fused_op.layer) for fused_op in self.fused_ops]

    def __call__(self, batch: Tensor) -> list[Tensor]:
        live_outputs = self._prepare_input(batch)
        for _ in self._run_ops(live_outputs):
            pass
        return [live_outputs[index].to(torch.float32, copy=index == INPUT_INDEX) for index in self._outputs]

    def run_steps(self, images: ImageBatch) -> Iterator[tuple[FusedOp | None, str]]:
        live_outputs = self._prepare_input(images.to_tensor(self.device))
        yield None, "torch"
        for fused_op in self._run_ops(live_outputs):
            yield fused_op, self._get_method_name(fused_op)

    def find_inexact_layers(self, image: Tensor) -> set[int]:
        """Run each operation in `dtype` on the inputs of a float32 pass, and compare it with that pass."""
        reference, reduced = (
            EagerRunner(self.graph, self._layer_weights, self.device, dtype, self._build_convolution)
            for dtype in (torch.float32, self.dtype)
        )
        limit = BF16_ERROR_LIMIT if self.dtype == torch.bfloat16 else ERROR_LIMIT
        live_outputs, inexact_ops = reference._prepare_input(image), []
        inputs = dict(live_outputs)
        for fused_op, function in zip(reference._run_ops(live_outputs), reduced._functions):
            outputs = (
                function(*(inputs[index].to(self.dtype) for index in fused_op.inputs)),
                live_outputs[fused_op.last.index],
            )
            actual, expected = (_sample_pixels(output) for output in outputs)
            if (
                exceeds_error_limit(actual, expected, limit)
                or outputs[0].isfinite().sum() < outputs[1].isfinite().sum()
            ):
                inexact_ops.append(fused_op)
            inputs = dict(live_outputs)
        # The error may come from rounding an input, so add the preceding operations, back to a convolution.
        layers = {fused_op.layer.index for fused_op in inexact_ops}
        sources = {index for fused_op in inexact_ops for index in fused_op.inputs}
        for fused_op in reversed(self.fused_ops):
            if fused_op.last.index in sources:
                layers.add(fused_op.layer.index)
                sources.update(fused_op.inputs[1:] if fused_op.convolution else fused_op.inputs)
        return layers

    def _get_dtype(self, layer: Layer) -> torch.dtype:
        return torch.float32 if layer.index in self._float32_layers else self.dtype

    def _prepare_input(self, batch: Tensor) -> dict[int, Tensor]:
        dtype = torch.float32 if self._float32_layers else self.dtype
        return {INPUT_INDEX: batch.to(dtype).contiguous(memory_format=torch.channels_last)}

    def _run_ops(self, live_outputs: dict[int, Tensor]) -> Iterator[FusedOp]:
        """Run and yield each operation. `live_outputs` holds the outputs that are still needed, by layer index."""
        for fused_op, function, dtype in zip(self.fused_ops, self._functions, self._dtypes):
            inputs = (
                live_outputs[index].to(dtype) if self._float32_layers else live_outputs[index]
                for index in fused_op.inputs
            )
            live_outputs[fused_op.last.index] = function(*inputs)
            for index in fused_op.inputs:
                if self._last_reader[index] is fused_op and index not in self._outputs:
                    live_outputs.pop(index, None)
            yield fused_op

    def _get_method_name(self, fused_op: FusedOp) -> str:
        return "torch"

    def _build_function(self, fused_op: FusedOp) -> Callable[..., Tensor]:
        if fused_op.convolution is None:
            return self._build_layer_forward(fused_op.layer)
        if fused_op.convolution.subsamples:
            convolve = self._build_layer_forward(fused_op.layer)
        else:
            convolve = self._build_convolution(fused_op.convolution, *self._load_folded_weights(fused_op.convolution))
        if fused_op.last is fused_op.layer:
            return convolve
        fused_forward = self._build_layer_forward(fused_op.last)

        def run(x: Tensor, addend: Tensor | None = None) -> Tensor:
            y = convolve(x)
            if addend is None:
                return fused_forward(y)
            return y.add_(addend) if y.shape == addend.shape else fused_forward(y, addend)

        return run

    def _build_layer_forward(self, layer: Layer) -> Callable[..., Tensor]:
        return build_layer_forward(layer, self.graph, self._layer_weights, self.device, self._get_dtype(layer))

    def _load_folded_weights(self, layer: Convolutional) -> list[Tensor]:
        return [
            torch.from_numpy(array).to(self.device, self._get_dtype(layer))
            for array in fold_batch_norm(layer, self._layer_weights)
        ]


class AnyBatchEagerRunner(EagerRunner):
    """An eager runner that accepts every batch size in the role of a compiled one."""

    def add_batch_size(self, image_count: int) -> bool:
        self.batch = image_count
        return True


def _sample_pixels(output: Tensor) -> np.ndarray:
    """Return a fixed random sample of a (1, C, H, W) output, as (pixels, channels)."""
    pixels = output[0].flatten(1).T
    return pixels[np.random.default_rng(0).permutation(len(pixels))[:_SAMPLE_COUNT].tolist()].float().cpu().numpy()
