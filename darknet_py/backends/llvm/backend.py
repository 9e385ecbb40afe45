"""The CPU backend: LLVM kernels compiled for the network, and oneDNN for eager execution."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from darknet_py.backends.base import Backend
from darknet_py.backends.runner import Runner
from darknet_py.graph import Graph
from darknet_py.inference.decode import Decoder
from darknet_py.layers.convolutional import Convolutional
from darknet_py.ops.image_io import MAX_DECODE_THREADS
from darknet_py.utils.arrays import is_torch_installed
from darknet_py.weights.io import LayerWeights

from . import openmp
from . import target as cpu_target

if TYPE_CHECKING:
    from torch import Tensor

    from darknet_py.backends.eager import Convolve

_AMX_MIN_FLOPS_PER_VALUE = 300  # per output value; the estimated break-even point of AMX matrix products
_AMX_MAX_THREADS = 4  # with 8 and 16 threads, torch's bf16 measured slower than the float32 kernels


def compile_nms() -> Any:
    """Return the NMS kernel, or None if this CPU runs no kernels. NMS runs on the host for every device."""
    if target := cpu_target.detect_host():
        from .nms import NmsKernel

        return NmsKernel(target)
    return None


@dataclass(kw_only=True)
class LlvmBackend(Backend):
    """CPU inference with oneDNN and compiled LLVM kernels."""

    decode_thread_count: int = field(default_factory=lambda: min(MAX_DECODE_THREADS, openmp.get_thread_count()))
    immediate_compile_count: int = 4
    max_compiled_sizes: int = 4
    target: Callable[[], cpu_target.CpuTarget | None] = cpu_target.detect_host  # lazy, since calling it loads LLVM
    compile_nms: Callable[[], Any] = compile_nms

    def build_convolution(self, layer: Convolutional, weights: Tensor, biases: Tensor) -> Convolve:
        from darknet_py.backends import eager, onednn

        build_convolution = onednn.OneDnnConvolution if onednn.is_available() else eager.build_torch_convolution
        return build_convolution(layer, weights, biases)

    def describe_eager(self) -> str:
        from darknet_py.backends import onednn

        return "oneDNN" if onednn.is_available() else "torch"

    def precision_context(self) -> AbstractContextManager[object]:
        openmp.clamp_thread_count()
        return super().precision_context()

    def can_compile(self) -> bool:
        return self.target() is not None

    def compile(self, graph: Graph, layer_weights: LayerWeights, batch: int) -> Runner:
        from .compiled import CompiledRunner

        target = self.target() or cpu_target.AVX2
        is_compute_bound = graph.flops >= _AMX_MIN_FLOPS_PER_VALUE * sum(layer.shape.size for layer in graph.layers)
        prefers_bf16 = target.amx and is_compute_bound and openmp.get_thread_count() <= _AMX_MAX_THREADS
        if self.precision == "fast" and prefers_bf16 and is_torch_installed():
            import torch

            from darknet_py.backends.eager import AnyBatchEagerRunner

            name = f"{self.describe_eager()} in bf16"
            build_bf16 = partial(
                AnyBatchEagerRunner, graph, layer_weights, self.device, torch.bfloat16, self.build_convolution, name
            )
            return self.build_checked(lambda _, float32_layers: build_bf16(float32_layers), batch)
        return self.build_checked(
            lambda size, layers: CompiledRunner(graph, layer_weights, target, size, self.precision, layers), batch
        )

    def compile_decoder(self, graph: Graph, batch: int) -> Decoder:
        from .decode import DecodeKernel

        return DecodeKernel(graph, self.target() or cpu_target.AVX2)
