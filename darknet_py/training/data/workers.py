"""Worker processes that write their results to shared memory.

torch's DataLoader is unsuitable: without fork, each of its workers imports torch and reruns the user's script,
and its workers are terminated by the signals that should only trigger a checkpoint.
"""

import atexit
import multiprocessing
import os
import pickle
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

from darknet_py.utils.signals import STOP_SIGNALS

_SLOTS_PER_WORKER = 3  # queued tasks, so that a worker never waits for the next one
# Takes the buffer shared by all workers, and returns a function that runs one task in one memory slot.
WorkerInitializer = Callable[[memoryview], Callable[[Any, memoryview], Any]]


class WorkerError(Exception):
    """A worker could not start, died, or raised an error."""


class WorkerPool:
    """A pool of worker processes, which exit on `close` or when the parent process exits for any reason."""

    def __init__(self, worker_count: int, slot_bytes: int, shared_bytes: int) -> None:
        self._slot_bytes = slot_bytes
        self._processes: list[Any] = []
        self._pipes: list[Any] = []
        atexit.register(self.close)
        try:
            self._start_workers(worker_count, shared_bytes)
        except (OSError, AssertionError) as error:  # AssertionError: a daemon process cannot have children
            self.close()
            raise WorkerError(error) from None

    def map(self, initializer: WorkerInitializer, tasks: Iterable[Any]) -> Iterator[tuple[Any, memoryview]]:
        """Yield each task's result and memory slot, in order. A slot is valid until the next item is requested."""
        try:
            pickled = pickle.dumps(initializer)
        except (pickle.PicklingError, TypeError) as error:
            raise WorkerError(error) from None
        worker_count, pending_slots = len(self._pipes), deque[int]()
        try:
            for pipe in self._pipes:
                pipe.send_bytes(pickled)
            for task_index, task in enumerate(tasks):
                if len(pending_slots) == _SLOTS_PER_WORKER * worker_count:
                    yield self._receive_result(pending_slots.popleft())
                pending_slots.append(task_index % (_SLOTS_PER_WORKER * worker_count))
                self._pipes[task_index % worker_count].send((task, pending_slots[-1]))
            while pending_slots:
                yield self._receive_result(pending_slots.popleft())
        except (EOFError, OSError):
            raise WorkerError("one has died") from None

    def close(self) -> None:
        atexit.unregister(self.close)
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()

    def _start_workers(self, worker_count: int, shared_bytes: int) -> None:
        context = multiprocessing.get_context("spawn")  # a fork would inherit locks, threads and the GPU
        self._slots = context.RawArray("B", _SLOTS_PER_WORKER * worker_count * self._slot_bytes)
        self._shared_buffer = context.RawArray("B", shared_bytes)
        for _ in range(worker_count):
            parent_pipe, child_pipe = context.Pipe()
            arguments = child_pipe, self._slots, self._slot_bytes, self._shared_buffer
            process = context.Process(target=_run_worker, args=arguments, daemon=True)
            with child_pipe, _hide_main_module():
                process.start()
            self._processes.append(process)
            self._pipes.append(parent_pipe)

    def _receive_result(self, slot_index: int) -> tuple[Any, memoryview]:
        result = self._pipes[slot_index % len(self._pipes)].recv()
        if isinstance(result, WorkerError):
            raise result
        return result, _get_slot(self._slots, slot_index, self._slot_bytes)


@contextmanager
def _hide_main_module() -> Iterator[None]:
    """Replace `__main__` temporarily, so that a spawned process does not rerun the parent's script."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _run_worker(pipe: Any, slots: Any, slot_bytes: int, shared_buffer: Any) -> None:
    for signal_number in STOP_SIGNALS:  # terminals and job schedulers signal every process; the parent decides
        signal.signal(signal_number, signal.SIG_IGN)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    try:
        run_task = pipe.recv()(memoryview(shared_buffer))
        while True:
            task, slot_index = pipe.recv()
            pipe.send(run_task(task, _get_slot(slots, slot_index, slot_bytes)))
    except Exception as error:
        with suppress(OSError, EOFError):  # the parent is gone
            pipe.send(WorkerError(f"{type(error).__name__}: {error}"))
            while True:  # exiting now would lose the message
                pipe.recv_bytes()


def _get_slot(slots: Any, slot_index: int, slot_bytes: int) -> memoryview:
    return memoryview(slots)[slot_index * slot_bytes : (slot_index + 1) * slot_bytes]
