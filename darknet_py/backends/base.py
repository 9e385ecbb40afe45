"""The backend interface, whose default implementation runs torch's kernels and imports torch on first use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from darknet_py.graph import Graph
from darknet_py.inference.decode import Decoder, decode_candidates
from darknet_py.inference.postprocess import BoxStages
from darknet_py.inference.preprocess import ImageBatch, PlannedImage
from darknet_py.layers.convolutional import Convolutional
from darknet_py.utils.locks import create_fork_safe_lock
from darknet_py.weights.io import LayerWeights

from .precision_check import CheckedRunner
from .runner import Runner

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from .eager import Convolve


@dataclass(kw_only=True)
class Backend:
    """Runs networks on one device. Device differences are fields, so a CPU test can use a GPU's values."""

    device: torch.device | str = "cpu"
    name: str = "the CPU"
    precision: str = "fp32"
    dtype: torch.dtype | None = None  # of the eager runner; None is float32
    batch_size: int = 8  # maximum images in one pass
    max_batch_elements: int = 50_000_000  # in one layer's output, over the batch
    decode_thread_count: int = 1
    # Work is estimated, not timed, so that the same calls always take the same paths.
    seconds_per_flop: float = 2.5e-12
    compile_threshold_seconds: float = 0.5  # estimated run time at one size that triggers compilation
    immediate_compile_count: int = 0  # compilations that ignore the threshold, each on the first use of a size
    max_compiled_sizes: int = 1  # input sizes whose compiled runners stay in memory
    keeps_both_runners: bool = False  # otherwise a large network drops its compiled runner to run eagerly
    compile_nms: Callable[[], Any] = lambda: None  # returns an NMS kernel for the host, if there is one
    lock: Any = field(default_factory=create_fork_safe_lock)  # held while a network runs or compiles

    def collate_images(self, images: Sequence[PlannedImage]) -> ImageBatch:
        """Build a batch on the host. This may run in a prefetch thread."""
        return ImageBatch(images)

    def build_eager_runner(self, graph: Graph, layer_weights: LayerWeights) -> Runner:
        """Build a runner for any input size and batch size, without compiling."""
        import torch

        from .eager import EagerRunner

        dtype = self.dtype or torch.float32
        build_eager = partial(
            EagerRunner, graph, layer_weights, self.device, dtype, self.build_convolution, self.describe_eager()
        )
        if dtype == torch.float32:
            return build_eager()
        return self.build_checked(lambda _, float32_layers: build_eager(float32_layers), 1)

    def build_checked(self, build_runner: Callable[[int, frozenset[int]], Runner], batch: int) -> Runner:
        """Build a runner from a batch size and its float32 layers. In `fast`, a check determines those layers."""
        return CheckedRunner(build_runner, batch) if self.precision == "fast" else build_runner(batch, frozenset())

    def can_compile(self) -> bool:
        """Return whether `compile` can build a runner that is faster than the eager one."""
        return False

    def compile(self, graph: Graph, layer_weights: LayerWeights, batch: int) -> Runner:
        """Build the fastest runner for `batch` images of the graph's size. On an error the engine falls back."""
        raise NotImplementedError

    def create_box_stages(self) -> BoxStages:
        """Return the decoder and NMS function for the eager runner's outputs."""
        return BoxStages()

    def compile_box_stages(self, graph: Graph, batch: int) -> BoxStages:
        """Return the fastest decoding and NMS for the compiled runner's outputs."""
        if not graph.detectors:
            return BoxStages()
        stages = BoxStages(self.compile_decoder(graph, batch))
        return stages._replace(nms_function=kernel) if (kernel := self.compile_nms()) else stages

    def compile_decoder(self, graph: Graph, batch: int) -> Decoder:
        return decode_candidates

    def build_convolution(self, layer: Convolutional, weights: Tensor, biases: Tensor) -> Convolve:
        from .eager import build_torch_convolution

        return build_torch_convolution(layer, weights, biases)

    def describe_eager(self) -> str:
        return "torch"

    def precision_context(self) -> AbstractContextManager[object]:
        """Return a context that disables reduced precision set by the caller or by torch's defaults."""
        import torch

        return torch.autocast("cpu", enabled=False)

    def synchronize(self) -> None:
        """Block until the device has finished all queued work."""

    def compute_batch_size(self, graph: Graph) -> int:
        max_element_count = max(graph.input.size, *(layer.shape.size for layer in graph.layers))
        return max(1, min(self.batch_size, self.max_batch_elements // max_element_count))


def summarize_error(error: BaseException) -> str:
    """Return the error's type and first line, truncated for a warning."""
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]
