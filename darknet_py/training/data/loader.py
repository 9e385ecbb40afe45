"""Make each iteration's batch, in this process or in workers, with the same result.

Workers import this module, so torch is imported only inside the functions that the trainer's process runs.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from darknet_py.graph import Graph
from darknet_py.training.schedule import RngStream, create_rng, get_max_input_size, sample_input_size
from darknet_py.utils.opencv import cv2
from darknet_py.utils.prefetch import prefetch_map

from .augment import generate_sample
from .image_store import ImageStore
from .workers import WorkerError, WorkerPool

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)
_IMAGES_PER_TASK = 8  # small enough to spread a batch over all workers, large enough to amortize messaging
_MIN_CACHE_BYTES, _CACHE_BYTES_PER_WORKER = 1 << 30, 256 << 20
_LoadTask = tuple[int, Sequence[int]]  # an iteration, and sample indices in its batch


class TrainingBatch(NamedTuple):
    """The input of `Trainer.run_step`."""

    images: Tensor  # (N, H, W, C) uint8, RGB or gray
    targets: Tensor  # as `Head.delta` takes them


def load_batches(
    graph: Graph,
    store: ImageStore,
    iterations: range,
    sample_indices: Sequence[int],
    seed: int,
    worker_count: int = 0,
    pin_memory: bool = False,
) -> Generator[TrainingBatch, None, None]:
    """Yield the samples at `sample_indices` of each iteration's batch. Closing the generator stops the workers."""
    loader, worker_error = _BatchLoader(graph, store, sample_indices, seed), None
    if worker_count:
        try:
            with closing(loader.load_in_workers(iterations, worker_count, pin_memory)) as batches:
                for batch in batches:
                    iterations = iterations[1:]
                    yield batch
            return
        except WorkerError as error:
            worker_error = str(error)
    store.set_cache(np.zeros(store.get_cache_bytes(_MIN_CACHE_BYTES), np.uint8).data)
    for iteration in iterations:
        batch = loader.load_in_process(iteration)  # a bad image or transform raises its own error
        if worker_error:
            logger.warning(f"the workers have failed ({worker_error}), so images are now loaded without them")
            worker_error = None
        yield batch


def collate_targets(graph: Graph, targets: Sequence[np.ndarray]) -> Tensor:
    """Stack the targets of several samples as `Head.delta` takes them."""
    import torch

    padded = np.zeros((len(targets), max(1, *map(len, targets)), targets[0].shape[1]), np.float32)
    for rows, destination in zip(targets, padded):
        destination[: len(rows)] = rows
    stacked, net = torch.from_numpy(padded), graph.net
    if graph.detectors:
        return stacked
    class_ids, fractions = stacked[..., 0].long(), stacked[..., 1:]
    if not (net.mixup or net.cutmix or net.mosaic):
        return class_ids[:, 0]
    return (graph.classifiers[0].encode_targets(class_ids)[0] * fractions).sum(1)


def write_input_image(image: np.ndarray, destination: np.ndarray) -> None:
    """Copy a BGR image to an (H, W, C) array, as RGB or gray."""
    cv2.cvtColor(image, cv2.COLOR_BGR2GRAY if destination.shape[2] == 1 else cv2.COLOR_BGR2RGB, destination)


@dataclass(frozen=True)
class _BatchLoader:
    """Generates batches. A sample depends only on the seed, iteration and sample index, not on the process."""

    graph: Graph
    store: ImageStore
    sample_indices: Sequence[int]
    seed: int

    def load_in_process(self, iteration: int) -> TrainingBatch:
        import torch

        images = np.empty((len(self.sample_indices), *self._get_image_shape(iteration)), np.uint8)

        def write_row(row_index: int) -> np.ndarray:
            return self._write_samples((iteration, [self.sample_indices[row_index]]), images[row_index].data)[0]

        # torch's threads are idle during loading. For small images the GIL dominates, so threads are slower.
        use_threads = images.shape[1] * images.shape[2] >= 256 * 256 and not self.store.transform
        thread_count, row_indices = min(torch.get_num_threads(), 4) if use_threads else 1, range(len(images))
        targets = list(
            prefetch_map(write_row, row_indices, thread_count) if thread_count > 1 else map(write_row, row_indices)
        )
        return TrainingBatch(torch.from_numpy(images), collate_targets(self.graph, targets))

    def load_in_workers(
        self, iterations: range, worker_count: int, pin_memory: bool
    ) -> Generator[TrainingBatch, None, None]:
        """Assemble the next batch in a thread while the trainer works on this one."""
        slot_bytes = _IMAGES_PER_TASK * math.prod(get_max_input_size(self.graph)) * self.graph.net.channels
        cache_bytes = self.store.get_cache_bytes(max(_MIN_CACHE_BYTES, worker_count * _CACHE_BYTES_PER_WORKER))
        # The workers are closed first, which unblocks the thread if it is waiting for them.
        with (
            ThreadPoolExecutor(1) as executor,
            closing(WorkerPool(worker_count, slot_bytes, cache_bytes)) as worker_pool,
        ):
            batches = self._assemble_batches(iterations, worker_pool, pin_memory)
            future = executor.submit(next, batches, None)
            while batch := future.result():
                future = executor.submit(next, batches, None)
                yield batch

    def _assemble_batches(
        self, iterations: range, worker_pool: WorkerPool, pin_memory: bool
    ) -> Iterator[TrainingBatch]:
        import torch

        chunks = [
            slice(start, start + _IMAGES_PER_TASK) for start in range(0, len(self.sample_indices), _IMAGES_PER_TASK)
        ]
        tasks = ((iteration, self.sample_indices[chunk]) for iteration in iterations for chunk in chunks)
        results = worker_pool.map(self._set_up_worker, tasks)
        for iteration in iterations:
            shape, targets = (len(self.sample_indices), *self._get_image_shape(iteration)), []
            images = torch.empty(shape, dtype=torch.uint8, pin_memory=pin_memory)
            for chunk, (chunk_targets, slot) in zip(chunks, results):
                destination = images.numpy()[chunk]
                destination[:] = np.ndarray(destination.shape, np.uint8, slot)
                targets += chunk_targets
            stacked = collate_targets(self.graph, targets)
            yield TrainingBatch(images, torch.empty_like(stacked, pin_memory=pin_memory).copy_(stacked))

    def _set_up_worker(self, cache: memoryview) -> Callable[[_LoadTask, memoryview], list[np.ndarray]]:
        cv2.setNumThreads(0)
        self.store.set_cache(cache)
        return self._write_samples

    def _write_samples(self, task: _LoadTask, memory: memoryview) -> list[np.ndarray]:
        """Write the task's (N, H, W, C) images to the start of `memory`, and return their targets."""
        iteration, sample_indices = task
        height, width, channels = self._get_image_shape(iteration)
        images = np.ndarray((len(sample_indices), height, width, channels), np.uint8, memory)
        task_targets = []
        for sample_index, destination in zip(sample_indices, images):
            rng = create_rng(self.seed, RngStream.SAMPLE, iteration, sample_index)
            image, targets = generate_sample(self.graph, self.store, (width, height), rng, iteration=iteration)
            write_input_image(image, destination)
            task_targets.append(targets)
        return task_targets

    def _get_image_shape(self, iteration: int) -> tuple[int, int, int]:
        width, height = sample_input_size(self.graph, iteration, self.seed)
        return height, width, self.graph.net.channels
