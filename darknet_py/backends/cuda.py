"""The backend for NVIDIA GPUs: eager cuDNN, and Triton kernels in a CUDA graph once compiled."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from darknet_py.errors import DarknetError
from darknet_py.graph import Graph
from darknet_py.inference.decode import Decoder, decode_candidates
from darknet_py.inference.preprocess import ImageBatch, PlannedImage
from darknet_py.utils.prefetch import count_usable_cores
from darknet_py.weights.io import LayerWeights

from . import triton
from .base import Backend, summarize_error
from .cuda_graph import LOCK, Capture, CudaGraphDecoder, CudaGraphRunner, create_graph_capture
from .eager import EagerRunner
from .llvm.backend import compile_nms
from .packed_batch import PackedBatch
from .runner import Runner
from .triton.autotune import Autotuner, Workload, measure_gpu_seconds

logger = logging.getLogger(__name__)
_MAX_TRITON_ELEMENTS = 1 << 30  # in one tensor: the kernels' offsets have 32 bits


@dataclass(kw_only=True)
class CudaBackend(Backend):
    """Runs networks on one CUDA device."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    dtype: torch.dtype = torch.float32
    gpu_name: str = ""
    batch_size: int = 32
    max_batch_elements: int = 1 << 29
    seconds_per_flop: float = 1e-13
    compile_threshold_seconds: float = 3.0
    keeps_both_runners: bool = True
    pin_memory: bool = True
    uses_triton: bool = True
    compile_nms: Callable[[], Any] = compile_nms
    capture: Callable[[], Capture] = create_graph_capture
    seconds: Callable[[Workload], float] = measure_gpu_seconds  # the timer for autotuning

    def collate_images(self, images: Sequence[PlannedImage]) -> ImageBatch:
        return PackedBatch(images, self.pin_memory)

    def can_compile(self) -> bool:
        return True

    def compile(self, graph: Graph, layer_weights: LayerWeights, batch: int) -> Runner:
        return self.build_checked(partial(self._capture_network, graph, layer_weights), batch)

    def _capture_network(
        self, graph: Graph, layer_weights: LayerWeights, batch: int, float32_layers: frozenset[int]
    ) -> Runner:
        shape = (batch, *graph.input)
        max_element_count = batch * max(layer.shape.size for layer in graph.layers)
        if self.uses_triton and max_element_count <= _MAX_TRITON_ELEMENTS:
            try:
                from .triton.network import TritonRunner

                tuner = Autotuner(self.gpu_name, self.seconds)
                network = TritonRunner(graph, layer_weights, self.device, self.dtype, tuner, float32_layers)
                return CudaGraphRunner(network, shape, self.capture())
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # for example, Triton finds no C compiler
                logger.warning("Triton's kernels failed (%s); going on with cuDNN", summarize_error(error))
                self.uses_triton = False
        eager = EagerRunner(
            graph, layer_weights, self.device, self.dtype, self.build_convolution, self.describe_eager(), float32_layers
        )
        return CudaGraphRunner(eager, shape, self.capture())

    def compile_decoder(self, graph: Graph, batch: int) -> Decoder:
        if any(getattr(head, "tree", None) for head in graph.detectors):  # its scores depend on `hier`
            return decode_candidates
        return CudaGraphDecoder(graph, batch, self.device, self.capture())

    def synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize(self.device)

    def describe_eager(self) -> str:
        return f"cuDNN in {str(self.dtype).removeprefix('torch.')}"

    @contextmanager
    def precision_context(self) -> Iterator[None]:
        index = -1 if self.device.index is None else self.device.index  # -1 selects nothing
        with torch.cuda.device(index), exact_float32(), torch.autocast("cuda", enabled=False):
            yield


def create_cuda_backend(name: str, precision: str) -> CudaBackend:
    """Create the backend for `cuda` or `cuda:N`, after a test computation on that device."""
    if name == "cuda" and "LOCAL_RANK" in os.environ:  # under torchrun, one GPU per process
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    if (torch.device(name).index or 0) >= (device_count := torch.cuda.device_count()):
        reason = f"torch {torch.__version__} finds {device_count or 'no'} CUDA device{'' if device_count == 1 else 's'}"
        raise DarknetError(f"cannot use the device {name}: {reason}", hint="use cpu")
    try:
        with LOCK:
            probe = torch.ones(2, device=name).sum()
            probe.item()
        properties = torch.cuda.get_device_properties(probe.device)
    except (RuntimeError, AssertionError) as error:
        raise DarknetError(f"cannot use the device {name}: {summarize_error(error)}", hint="use cpu") from None
    return CudaBackend(
        device=probe.device,
        name=f"{probe.device} ({properties.name})",
        gpu_name=properties.name,
        uses_triton=triton.is_available((properties.major, properties.minor)),
        precision=precision,
        dtype=torch.float32 if precision == "fp32" else torch.float16,
        max_batch_elements=min(CudaBackend.max_batch_elements, properties.total_memory // 64),
        decode_thread_count=max(1, count_usable_cores() - 2),
        lock=LOCK,
    )


class ExactFloat32:
    """Turns TF32 off, which cuDNN uses by default and which moves the heads by about 1e-3.

    torch's settings hold for the whole process, so the first thread in sets them and the last restores them.
    """

    def __init__(self) -> None:
        self._lock, self._user_count = threading.Lock(), 0
        self._overridden: list[tuple[Any, str]] = []

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if self._user_count == 0:
                self._override_settings()
            self._user_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._user_count -= 1
                while self._user_count == 0 and self._overridden:
                    scope, precision = self._overridden.pop()
                    scope.fp32_precision = precision

    def _override_settings(self) -> None:
        """Set parent scopes first, so that an inherited value is never restored as an explicit one."""
        backends: Any = torch.backends
        for scope in backends, backends.cudnn, backends.cudnn.conv, backends.cuda.matmul:
            if scope.fp32_precision != "ieee":
                self._overridden.append((scope, scope.fp32_precision))
                scope.fp32_precision = "ieee"


exact_float32 = ExactFloat32()
