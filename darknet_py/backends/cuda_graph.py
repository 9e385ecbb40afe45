"""Capture operations as a CUDA graph, which the host launches with one call."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from darknet_py.graph import Graph
from darknet_py.inference.decode import Candidates, copy_tables_to_host, decode_candidates, decode_heads
from darknet_py.inference.preprocess import ImageBatch
from darknet_py.types import Size
from darknet_py.utils.locks import create_fork_safe_lock

from .fusion import FusedOp
from .packed_batch import PackedBatch, resize_packed
from .runner import Runner

# A capture fails if another thread waits for the whole device, as a second capture does when it starts.
LOCK = create_fork_safe_lock()
Replay = Callable[[], tuple[Tensor, ...]]
Capture = Callable[[Replay], Replay]  # records without running; each replay fills the same outputs again


def create_graph_capture() -> Capture:
    """Return a capture function. Its graphs share a memory pool, since only one runs at a time."""
    pool = torch.cuda.graph_pool_handle()

    def capture(run: Replay) -> Replay:
        try:
            graph, outputs = _record_graph(run, pool)
        except Exception:
            # A failed capture leaves torch unable to draw random numbers on the GPU until one succeeds.
            _record_graph(lambda: (torch.zeros(1, device=torch.cuda.current_stream().device),), None)
            raise

        def replay() -> tuple[Tensor, ...]:
            graph.replay()
            return outputs

        return replay

    return capture


def _record_graph(run: Replay, pool: Any) -> tuple[torch.cuda.CUDAGraph, tuple[Tensor, ...]]:
    graph = torch.cuda.CUDAGraph()
    # The loader's thread may be pinning memory meanwhile. A failed capture does not restore the stream.
    current_stream = torch.cuda.current_stream()
    recording = torch.cuda.graph(
        graph, pool, _get_capture_stream(current_stream.device), capture_error_mode="thread_local"
    )
    with LOCK, torch.cuda.stream(current_stream), recording:
        return graph, run()


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return a stream for `device`. By default torch captures every graph on the first GPU's stream."""
    return torch.cuda.Stream(device)


class CudaGraphCache:
    """Calls a function of tensors. For each signature, the first call warms up and the second is captured."""

    def __init__(self, capture: Capture) -> None:
        self.started = False  # whether it has tried to record anything
        self._capture = capture
        self._replays: dict[Hashable, Replay | None] = {}
        self._inputs: dict[Hashable, Tensor] = {}
        self._last_stream: Any = None

    def __call__(
        self, function: Callable[..., tuple[Tensor, ...]], settings: Hashable, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        """Call or replay `function`. `settings` is the cache key for everything it depends on besides `tensors`."""
        signatures = tuple((index, tensor.shape, tensor.dtype) for index, tensor in enumerate(tensors))
        if (settings, signatures) not in self._replays:
            outputs = function(*tensors)
            self._replays[settings, signatures] = None
            return outputs
        stream = torch.get_device_module(tensors[0].device).current_stream(tensors[0].device)
        if self._last_stream not in (None, stream):  # the last caller may still be reading the outputs
            stream.wait_stream(self._last_stream)
        self._last_stream = stream
        for signature, tensor in zip(signatures, tensors):
            if signature not in self._inputs:
                self._inputs[signature] = torch.empty_like(tensor)
            self._inputs[signature].copy_(tensor)
        if (replay := self._replays[settings, signatures]) is None:
            self.started, inputs = True, [self._inputs[signature] for signature in signatures]
            replay = self._replays[settings, signatures] = self._capture(lambda: function(*inputs))
        return tuple(output.clone() for output in replay())


class CudaGraphRunner(Runner):
    """Replays `runner` for one batch shape. Batches of other sizes are padded or split."""

    def __init__(self, runner: Runner, shape: tuple[int, ...], capture: Capture) -> None:
        self.name, self.device, self.batch = f"a CUDA graph of {runner.name}", runner.device, shape[0]
        self._runner, self._graph_cache = runner, CudaGraphCache(capture)
        for _ in range(2):  # to warm up, and to record
            self(torch.zeros(shape, device=self.device).contiguous(memory_format=torch.channels_last))

    def __call__(self, batch: Tensor) -> list[Tensor]:
        parts = [self._replay_batch(part) for part in batch.split(self.batch)]
        return parts[0] if len(parts) == 1 else [torch.cat(outputs) for outputs in zip(*parts)]

    def run_images(self, images: ImageBatch) -> list[Tensor]:
        if not isinstance(images, PackedBatch) or len(images.plans) != self.batch:
            return super().run_images(images)
        height = images.plans[0].target_size[1]
        pixels, interpolation_table = images.upload(self.device)
        return self(
            *self._graph_cache(lambda a, b: (resize_packed(a, b, height),), "resize", pixels, interpolation_table)
        )

    def supports_batch_size(self, image_count: int) -> bool:
        return self.batch / 4 < image_count <= 8 * self.batch

    def run_steps(self, images: ImageBatch) -> Iterator[tuple[FusedOp | None, str]]:
        return self._runner.run_steps(images)

    def find_inexact_layers(self, image: Tensor) -> set[int]:
        return self._runner.find_inexact_layers(image)

    def _replay_batch(self, images: Tensor) -> list[Tensor]:
        padding_count = self.batch - len(images)
        padded = pad(images, (0, 0, 0, 0, 0, 0, 0, padding_count)) if padding_count else images
        outputs = self._graph_cache(lambda x: tuple(self._runner(x)), "network", padded)
        return [output[: len(images)] for output in outputs] if padding_count else list(outputs)


class CudaGraphDecoder:
    """A `Decoder` that decodes every prediction, since a CUDA graph cannot have data-dependent shapes."""

    def __init__(self, graph: Graph, batch: int, device: torch.device, capture: Capture) -> None:
        self._size, self._batch = graph.input_size, batch
        self._decode_table = partial(
            CudaGraphCache(capture), partial(_build_prediction_table, graph, self._size), "decode"
        )
        shapes = [graph.layers[index].shape for index in graph.outputs]
        head_outputs = [
            torch.zeros(batch, *shape, device=device).contiguous(memory_format=torch.channels_last) for shape in shapes
        ]
        for _ in range(2):  # to warm up, and to record
            self._decode_table(*head_outputs)

    def __call__(
        self, graph: Graph, head_outputs: Sequence[Tensor], size: Size, thresh: float, hier: float | None
    ) -> Candidates:
        if (size, len(head_outputs[0])) == (self._size, self._batch):
            with suppress(torch.OutOfMemoryError):  # `decode_candidates` needs far less memory
                with LOCK:
                    table, max_scores, head_sums = self._decode_table(*head_outputs)
                return copy_tables_to_host(graph, [table[max_scores > thresh]], head_sums)
        return decode_candidates(graph, head_outputs, size, thresh, hier)


def _build_prediction_table(graph: Graph, size: Size, *head_outputs: Tensor) -> tuple[Tensor, ...]:
    boxes, _, scores = decode_heads(graph, head_outputs, size)
    image_indices = torch.arange(len(boxes), device=boxes.device)[:, None, None].expand(-1, boxes.shape[1], 1)
    return (
        torch.cat((image_indices, boxes, scores), 2),
        scores.amax(2),
        torch.stack([head_output.sum() for head_output in head_outputs]),
    )
