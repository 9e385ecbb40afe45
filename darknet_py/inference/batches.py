"""The batch loop that every command and API call shares: read ahead, batch, run, and pair results with items."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from darknet_py.errors import DarknetError
from darknet_py.layers.base import Shape
from darknet_py.ops.image_io import ImageLike, read_image
from darknet_py.ops.resize import ResizePlan
from darknet_py.types import Fitting
from darknet_py.utils.prefetch import PrefetchDepth, prefetch_map, take_batch

from .preprocess import PlannedImage, plan_resize

_DECODERS_PER_COLLATOR = 5  # one thread collates the batches of this many decoding threads
ErrorHandler = Callable[[Exception], None]


class LoadedItem[T](NamedTuple):
    """An item with its decoded image, or with the error that decoding raised."""

    item: T
    image: np.ndarray | Exception

    @property
    def nbytes(self) -> int:
        """The memory that the image holds."""
        return self.image.nbytes if isinstance(self.image, np.ndarray) else 0


class ItemResult[T, R](NamedTuple):
    """An item with its image and the model's output for it."""

    item: T
    image: np.ndarray  # (H, W, 3) BGR, as decoded
    output: R
    seconds: float  # the batch's inference time, without reading, divided by its image count


def raise_error(error: Exception) -> None:
    """Raise `error`. This is the default `ErrorHandler`."""
    raise error


@dataclass(frozen=True, kw_only=True)
class InferenceTask[R]:
    """The stages that map images to outputs of type R, for one model with fixed options."""

    input: Shape
    fitting: Fitting
    collate: Callable[[Sequence[PlannedImage]], Any]  # the host's work on a batch; may run in another thread
    forward: Callable[[Any], Any]  # from the result of `collate` to the network's outputs
    postprocess: Callable[[Any, Sequence[ResizePlan]], Iterable[R]]  # from those to one output for each image
    batch_size: int
    decode_thread_count: int = 1

    def run_batches[T](
        self,
        items: Iterable[T],
        get_image: Callable[[T], ImageLike],
        *,
        prefetch: bool = True,
        on_error: ErrorHandler = raise_error,
    ) -> Generator[ItemResult[T, R]]:
        """Yield a result for each item, in order, holding only a few batches in memory.

        Args:
            items: Payloads of any type, such as paths or video frames.
            get_image: Returns an item's image, or its path.
            prefetch: Decode and collate the next batches in other threads. If False, `items` is not advanced
                until the previous batch has been consumed, as a camera or an interactive prompt requires.
            on_error: Called, in place of the result, with the error of each image that cannot be read.
        """
        source_errors: list[Exception] = []
        loaded_items = self.load_images(_defer_error(items, source_errors), get_image, prefetch)
        groups = iter(partial(take_batch, loaded_items, self.batch_size, lambda loaded: loaded.nbytes), [])
        threads = ceil(self.decode_thread_count / _DECODERS_PER_COLLATOR)
        batches = prefetch_map(self._prepare_batch, groups, threads) if prefetch else map(self._prepare_batch, groups)
        for group, plans, batch in batches:
            start = time.perf_counter()
            outputs = iter(list(self.postprocess(self.forward(batch), plans)) if plans else ())
            seconds = (time.perf_counter() - start) / max(len(plans), 1)
            for item, image in group:
                if isinstance(image, Exception):
                    on_error(image)
                else:
                    yield ItemResult(item, image, next(outputs), seconds)
        if source_errors:
            raise source_errors[0]

    def load_images[T](
        self, items: Iterable[T], get_image: Callable[[T], ImageLike], prefetch: bool = True
    ) -> Iterator[LoadedItem[T]]:
        """Decode each item's image, in order."""

        def load_image(item: T) -> LoadedItem[T]:
            try:
                return LoadedItem(item, read_image(get_image(item)))
            except (DarknetError, OSError) as error:
                return LoadedItem(item, error)

        threads = self.decode_thread_count
        depth = PrefetchDepth(threads, self.batch_size)
        for loaded in prefetch_map(load_image, items, threads, depth) if prefetch else map(load_image, items):
            depth.record_image_size(loaded.nbytes)
            yield loaded

    def _prepare_batch[T](self, group: list[LoadedItem[T]]) -> tuple[list[LoadedItem[T]], list[ResizePlan], Any]:
        """Return `group`, and the resize plans and collated batch of its readable images."""
        images = [plan_resize(image, self.input, self.fitting) for _, image in group if isinstance(image, np.ndarray)]
        return group, [image.plan for image in images], self.collate(images) if images else None


def _defer_error[T](items: Iterable[T], errors: list[Exception]) -> Iterator[T]:
    """End at an error of the iterator and append it to `errors`, so that prefetched items get their results."""
    try:
        for item in items:  # noqa: UP028 - `yield from` would close the caller's generator
            yield item
    except Exception as error:
        errors.append(error)
