"""`Engine`: select between the eager runner and the compiled runner."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from darknet_py.backends.base import Backend, summarize_error
from darknet_py.backends.runner import Runner
from darknet_py.errors import DarknetError
from darknet_py.graph import Graph
from darknet_py.inference.preprocess import ImageBatch
from darknet_py.types import Size
from darknet_py.utils.arrays import Array, concatenate, is_torch_installed, is_torch_loaded, to_numpy, to_tensor
from darknet_py.utils.extras import require_package
from darknet_py.weights.io import LayerWeights

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)
_SECONDS_PER_LAYER = 3e-5  # of Python's work in an eager pass
_LARGE_PARAMETER_COUNT = 30_000_000  # above this, only one packed copy of the weights stays in memory


@dataclass(frozen=True)
class LayerTiming:
    """The duration and the method of one step of a forward pass."""

    layers: tuple[int, ...]  # empty for resizing; two indices for a convolution fused with the next layer
    method: str
    seconds: float


class Engine:
    """Maps (N, C, H, W) RGB in [0, 1] to the heads' raw inputs, as `Network` does. Thread-safe.

    The first `backend.immediate_compile_count` input sizes are compiled on first use. Any other size runs on the eager
    runner until its estimated run time reaches `backend.compile_threshold_seconds`.
    """

    def __init__(self, graph: Graph, layer_weights: LayerWeights, backend: Backend) -> None:
        self.graph, self.backend, self._layer_weights = graph, backend, layer_weights
        self.box_stages = backend.create_box_stages()
        self._resized_graph = graph
        self._eager: Runner | None = None
        self._compiled_by_size: dict[Size, Runner] = {}  # the most recently used is last
        self._compile_count = 0
        self._has_failed = False
        self._estimated_seconds = defaultdict[Size, float](float)  # per size, on a suboptimal runner
        self._compile_threshold_seconds = backend.compile_threshold_seconds
        self._max_batch_by_size: dict[Size, int] = {}  # set after an out-of-memory error

    def __call__(self, batch: Tensor) -> list[Tensor]:
        batch = self._validate_batch(batch)
        return self.run_batch(batch)

    def run_array(self, batch: np.ndarray) -> list[np.ndarray]:
        """Return the head outputs for a float32 (N, C, H, W) array. Compiled CPU kernels need no torch for this."""
        self._check_shape(batch, batch.dtype == np.float32)
        return list(map(to_numpy, self.run_batch(batch)))

    def run_eager(self, batch: Tensor) -> list[Tensor]:
        """Return the head outputs of the eager runner, even if a compiled one exists."""
        batch = self._validate_batch(batch)
        with self.backend.lock, self._enter_torch_context():
            return self._get_eager_runner()(batch)

    def compile(self, size: int | Size | None = None, batch: int = 1) -> None:
        """Compile now. This does nothing if the backend has no compiler, and logs a warning if compilation fails.

        Args:
            size: The input's (width, height) in pixels, or one value for both. The default is the cfg's.
            batch: The number of images in one forward pass.

        Raises:
            DarknetError: `batch` is less than 1, or the network cannot run at `size`.
        """
        if batch < 1:
            raise DarknetError(f"batch={batch} is not 1 or more")
        size = size or self.graph.input_size
        self._compile((size, size) if isinstance(size, int) else (size[0], size[1]), batch, preload=True)

    def _compile(self, size: Size, batch: int, preload: bool) -> None:
        graph = self._get_resized_graph(size)
        batch = min(batch, self.backend.compute_batch_size(graph))
        with self.backend.lock, self._enter_torch_context() if is_torch_loaded() else nullcontext():
            if self._has_failed or not self.backend.can_compile():
                return
            try:
                if not (size in self._compiled_by_size and self._compiled_by_size[size].add_batch_size(batch)):
                    self._evict_compiled(size)
                    self._eager = None  # its memory is needed now, and it is quick to make again
                    self._compiled_by_size[size] = self.backend.compile(graph, self._layer_weights, batch)
                    self._compile_count += 1
                    self.box_stages = self.backend.compile_box_stages(graph, batch)
                if (compiled := self._get_compiled_runner(size)) and preload:
                    compiled.preload()
            except Exception as error:
                self._fall_back_to_eager(error, size, batch)

    def describe(self) -> str:
        """Return the name of the runner in use. Before the first call, select one as that call would."""
        if self.backend.immediate_compile_count and not (self._eager or self._compile_count):
            self._compile(self.graph.input_size, 1, preload=False)
        return self._compiled.name if self._compiled else self.backend.describe_eager()

    @property
    def _compiled(self) -> Runner | None:
        """The most recently used compiled runner."""
        return next(reversed(list(self._compiled_by_size.values())), None)

    def profile_layers(self, images: ImageBatch) -> list[LayerTiming]:
        """Time each step of `run_batch`. A CUDA graph is timed as its individual operations."""
        timings = []
        with (
            self.backend.lock,
            self._enter_torch_context(compiled := self._get_compiled_runner(images.plans[0].target_size)),
        ):
            runner = compiled or self._get_eager_runner()
            start = time.perf_counter()
            for fused_op, method in runner.run_steps(images):
                self.backend.synchronize()
                layers = sorted({fused_op.layer.index, fused_op.last.index}) if fused_op else []
                timings.append(LayerTiming(tuple(layers), method, time.perf_counter() - start))
                start = time.perf_counter()
        return timings

    def run_batch(self, batch: Array | ImageBatch) -> list[Array]:
        """Return the head outputs of a valid batch: arrays from CPU kernels, else tensors.

        The batch runs in one pass, or in several after an out-of-memory error.
        """
        size = batch.plans[0].target_size if isinstance(batch, ImageBatch) else (batch.shape[3], batch.shape[2])
        image_count = len(batch)
        with self.backend.lock:
            while True:
                max_batch = min(image_count, self._max_batch_by_size.get(size, image_count))
                try:
                    head_outputs = [
                        self._run_pass(size, sub_batch) for sub_batch in self._split_batch(batch, max_batch)
                    ]
                    return (
                        head_outputs[0]
                        if len(head_outputs) == 1
                        else [_concatenate_outputs(outputs) for outputs in zip(*head_outputs)]
                    )
                except (RuntimeError, MemoryError) as error:
                    if max_batch == 1 or not _is_out_of_memory(error):
                        raise
                    self._halve_max_batch(size, max_batch)

    def _halve_max_batch(self, size: Size, image_count: int) -> None:
        self._max_batch_by_size[size] = image_count // 2
        logger.info(f"{image_count} images do not fit in memory at once, so a pass takes {image_count // 2}")

    def _split_batch(self, batch: Array | ImageBatch, max_images: int) -> Iterator[Array | ImageBatch]:
        """Yield consecutive parts of `batch` that have at most `max_images` images."""
        if len(batch) <= max_images:
            yield batch
            return
        for start in range(0, len(batch), max_images):
            sub_batch = slice(start, start + max_images)
            yield (
                self.backend.collate_images(batch.images[sub_batch])
                if isinstance(batch, ImageBatch)
                else batch[sub_batch]
            )

    def _run_pass(self, size: Size, batch: Array | ImageBatch) -> list[Array]:
        image_count = len(batch)
        self._compile_if_due(size, image_count)
        if (compiled := self._get_compiled_runner(size)) and compiled.supports_batch_size(image_count):
            try:
                with self._enter_torch_context(compiled):
                    return _bind_batch(compiled, batch)()
            except (RuntimeError, MemoryError) as error:
                self._fall_back_to_eager(error, size, compiled.batch)
        del compiled  # the eager runner may need its memory
        with self._enter_torch_context():
            return _bind_batch(self._get_eager_runner(), batch)()

    def _compile_if_due(self, size: Size, image_count: int) -> None:
        """Compile on first use, or when the estimated time on a suboptimal runner reaches the threshold."""
        graph, compiled = self._get_resized_graph(size), self._get_compiled_runner(size)
        if compiled and compiled.supports_batch_size(image_count) and image_count < 2 * compiled.batch:
            if not compiled.supports_batch_size(1):  # only consecutive small batches count, since cameras' sizes vary
                self._estimated_seconds.pop(size, None)
            return
        if not compiled and (self._compile_count < self.backend.immediate_compile_count or not is_torch_installed()):
            return self._compile(size, 1, preload=False)
        seconds_per_image = (
            graph.flops * self.backend.seconds_per_flop + len(graph.layers) * _SECONDS_PER_LAYER / image_count
        )
        self._estimated_seconds[size] += seconds_per_image * image_count
        # less one image, so that a single image never triggers compilation
        if self._estimated_seconds[size] - seconds_per_image >= self._compile_threshold_seconds:
            self.compile(size, image_count)
            self._estimated_seconds.clear()

    @contextmanager
    def _enter_torch_context(self, runner: Runner | None = None) -> Iterator[None]:
        """Override the caller's torch modes, unless `runner` can run in a process that has not loaded torch."""
        if runner and runner.uses_numpy and not is_torch_loaded():
            yield
            return
        require_package("torch")
        import torch

        # Tensors made in inference mode could not be written to by later calls outside it.
        with torch.inference_mode(False), torch.no_grad(), self.backend.precision_context():
            yield

    def _get_compiled_runner(self, size: Size) -> Runner | None:
        if runner := self._compiled_by_size.pop(size, None):
            self._compiled_by_size[size] = runner
        return runner

    def _get_eager_runner(self) -> Runner:
        if self._eager is None:
            if self.graph.parameters > _LARGE_PARAMETER_COUNT and not self.backend.keeps_both_runners:
                self._drop_compiled(list(self._compiled_by_size))
            self._eager = self.backend.build_eager_runner(self.graph, self._layer_weights)
        return self._eager

    def _evict_compiled(self, size: Size) -> None:
        """Drop the runner for `size`, and the least recently used ones that leave no memory for a new runner."""
        capacity = min(self.backend.max_compiled_sizes, _LARGE_PARAMETER_COUNT // (self.graph.parameters or 1))
        other_sizes = [other for other in reversed(self._compiled_by_size) if other != size]
        self._drop_compiled(self._compiled_by_size.keys() - other_sizes[: max(0, capacity - 1)])

    def _drop_compiled(self, sizes: Collection[Size]) -> None:
        if sizes:
            self._compile_threshold_seconds *= 2  # so that alternating input sizes do not trigger repeated compilation
        for size in sizes:
            del self._compiled_by_size[size]
        self._estimated_seconds.clear()

    def _fall_back_to_eager(self, error: Exception, size: Size, batch: int) -> None:
        """Drop the compiled runner, and disable compilation unless a smaller batch may fit in memory."""
        self._compiled_by_size, self.box_stages = {}, self.backend.create_box_stages()
        if _is_out_of_memory(error) and batch > 1:
            return self._halve_max_batch(size, batch)
        if not is_torch_installed():  # the eager runner needs it
            raise error
        self._has_failed = True
        logger.warning("the fastest path failed (%s); going on with %s", summarize_error(error), self.describe())

    def _validate_batch(self, batch: Tensor) -> Tensor:
        require_package("torch")
        import torch

        if not isinstance(batch, torch.Tensor):
            raise self._make_batch_error(f"a {type(batch).__name__}")
        self._check_shape(batch, batch.is_floating_point())
        return batch.detach().to(self.backend.device, torch.float32)

    def _check_shape(self, batch: Array, has_valid_dtype: bool) -> None:
        if not (
            has_valid_dtype and batch.ndim == 4 and batch.shape[1] == self.graph.input.channels and all(batch.shape)
        ):
            raise self._make_batch_error(f"{batch.dtype} of shape {tuple(batch.shape)}")
        self._get_resized_graph((batch.shape[3], batch.shape[2]))

    def _make_batch_error(self, description: str) -> DarknetError:
        hint = f"pass a float tensor of (images, {self.graph.input.channels}, height, width) with values in [0, 1]"
        return DarknetError(f"a batch cannot be {description}", hint=hint)

    def _get_resized_graph(self, size: Size) -> Graph:
        """Return the graph at `size`. Raise DarknetError, naming valid sizes, if it cannot run at that size."""
        graph = self._resized_graph
        if graph.input_size != size:
            graph = self._resized_graph = self.graph.resized(*size)
        return graph


def _bind_batch(runner: Runner, batch: Array | ImageBatch) -> Callable[[], list[Array]]:
    """Return the call that runs `batch` on `runner`."""
    if isinstance(batch, ImageBatch):
        return partial(runner.run_images, batch)
    if isinstance(batch, np.ndarray) and not runner.uses_numpy:
        batch = to_tensor(batch.copy()).to(runner.device)  # torch rejects negative strides and read-only memory
    return partial(runner, batch)


def _concatenate_outputs(parts: Sequence[Array]) -> Array:
    """Join the outputs of several passes, of which some may be arrays and others tensors."""
    return concatenate(parts if len(set(map(type, parts))) == 1 else list(map(to_tensor, parts)))


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"  # torch's, without importing it
