"""Bounded background work in threads: prefetching a loop's inputs and consuming its outputs."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice

# The limit on decoded image bytes in one batch or one stage's queue, so large images go in smaller batches.
QUEUE_BYTES = 128 << 20
_THREAD_BYTES = 1 << 30  # the limit on image bytes that a stage's threads process at once


def count_usable_cores() -> int:
    """Count the cores that this process may use, given its affinity and its container's quota."""
    from .opencv import cv2

    return cv2.getNumberOfCPUs()


def take_batch[T](items: Iterator[T], count: int, nbytes: Callable[[T], int]) -> list[T]:
    """Take the next `count` items, or fewer once their total size reaches QUEUE_BYTES."""
    batch, size = [], 0
    for item in islice(items, count):
        batch.append(item)
        if (size := size + nbytes(item)) >= QUEUE_BYTES:
            break
    return batch


class PrefetchDepth:
    """A `depth` callable that covers a full batch of small images and shrinks for large ones."""

    def __init__(self, threads: int, batch: int) -> None:
        self._threads, self._batch, self._image_bytes = threads, batch, QUEUE_BYTES

    def record_image_size(self, nbytes: int) -> None:
        self._image_bytes = max(nbytes, self._image_bytes // 2)

    def __call__(self) -> int:
        active_threads = min(self._threads, max(1, _THREAD_BYTES // self._image_bytes))
        return max(active_threads, min(self._batch + 2 * self._threads, QUEUE_BYTES // self._image_bytes))


def prefetch_map[T, R](
    function: Callable[[T], R], items: Iterable[T], threads: int = 1, depth: Callable[[], int] | None = None
) -> Generator[R, None, None]:
    """Map `function` over `items` in threads, yielding results and raising errors in input order.

    `depth()` is the current prefetch count, by default two per thread; one thread makes the calls in order.
    Closing the generator waits for running calls, so close it before any resource that they use.
    """
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            while len(pending) > (depth() if depth else 2 * threads):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextmanager
def submit_in_background[T](function: Callable[[T], object], depth: Callable[[], int]) -> Iterator[Callable[[T], None]]:
    """Yield a function that submits an item to a background thread, blocking only beyond `depth()` pending items.

    The calls are made in order, and all of them before the block ends. An error is raised a few items later.
    """
    pending: deque[Future[object]] = deque()

    def submit_item(item: T) -> None:
        pending.append(pool.submit(function, item))
        while len(pending) > depth():
            pending.popleft().result()

    with ThreadPoolExecutor(1) as pool:
        yield submit_item
        for future in pending:
            future.result()
