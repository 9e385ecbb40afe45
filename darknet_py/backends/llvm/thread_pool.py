"""Run a compiled job on several threads, with the same code on Linux, Windows and macOS."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from . import openmp
from .compiler import MachineCode
from .scheduler import COUNTER_STRIDE, emit_functions
from .target import CpuTarget

_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
# CPython's threads and locks are portable, and compiled code can use them without the GIL.
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)
_allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_release_lock = ctypes.pythonapi.PyThread_release_lock
_yield_core = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
_idle_pools: list[_ThreadPool] = []  # concurrent callers each take one
_live_pools: set[_ThreadPool] = set()  # keeps the threads' memory allocated, even if an interrupt loses a pool


def _pack_arguments(*values: Any) -> ctypes.Array[ctypes.c_void_p]:
    """Return an array of integers and of the addresses of C functions."""
    return (ctypes.c_void_p * len(values))(*(ctypes.cast(value, ctypes.c_void_p) for value in values))


class Scheduler:
    """The compiled functions of the `scheduler` module."""

    def __init__(self, target: CpuTarget) -> None:
        self._code = MachineCode(emit_functions(target.architecture), target)
        self.run_steps, self.run_openmp_thread, self.run_pool_thread, self.dispatch_job, self.stop_pool = (
            _SIGNATURE(self._code.get_address(name))
            for name in ("run_steps", "run_openmp_thread", "run_pool_thread", "dispatch_job", "stop_pool")
        )
        self._yield_address = _pack_arguments(_yield_core)[0]

    def run_job(self, arguments: tuple[int, ...], thread_count: int) -> None:
        """Call `run_steps` on up to `thread_count` threads, without the GIL.

        If torch is loaded, borrow its OpenMP threads: they spin after each operator, and would compete with a pool.
        """
        job = (ctypes.c_void_p * (len(arguments) + 3))(None, self._yield_address, *arguments, thread_count)
        if thread_count == 1:
            self.run_steps(job, 0, None)
        elif run_parallel := openmp.find_function("GOMP_parallel"):
            job[0] = ctypes.cast(openmp.find_function("omp_get_thread_num"), ctypes.c_void_p)
            run_parallel(self.run_openmp_thread, job, thread_count, 0)
        else:
            pool = self._take_pool(thread_count)
            try:
                pool.run_job(job, thread_count)
            finally:
                _idle_pools.append(pool)

    def _take_pool(self, thread_count: int) -> _ThreadPool:
        with suppress(IndexError):
            pool = _idle_pools.pop()
            if pool.thread_count >= thread_count:
                return pool
            pool.stop()
        return _ThreadPool(self, thread_count)


get_scheduler = cache(Scheduler)


class _ThreadPool:
    """`thread_count` - 1 native threads, which run only compiled code and so never need the GIL.

    They are not `threading` threads, which gevent replaces by coroutines that would block forever.
    """

    def __init__(self, scheduler: Scheduler, thread_count: int) -> None:
        self._scheduler, self.thread_count, self._started_count = scheduler, thread_count, 1
        self._mailboxes = np.zeros((thread_count, COUNTER_STRIDE), np.uint64)
        self._arguments = _pack_arguments(self._mailboxes.ctypes.data, _yield_core, _acquire_lock, _release_lock)
        self._locks = [_allocate_lock() for _ in range(1, thread_count)]
        _live_pools.add(self)
        for index, lock in enumerate(self._locks, 1):
            _acquire_lock(lock, 1)
            self._mailboxes[index, 1:5] = lock, 0, index, ctypes.addressof(self._arguments)
            if _start_thread(scheduler.run_pool_thread, self._mailboxes[index].ctypes.data) == -1:
                break  # at the process's thread limit, the other threads steal the remaining tasks
            self._started_count += 1

    def run_job(self, job: ctypes.Array[ctypes.c_void_p], thread_count: int) -> None:
        self._scheduler.dispatch_job(self._arguments, min(thread_count, self._started_count), job)

    def stop(self) -> None:
        self._scheduler.stop_pool(self._arguments, self._started_count, None)
        for lock in self._locks:
            _free_lock(lock)
        _live_pools.discard(self)


@atexit.register
def _stop_idle_pools() -> None:
    """Stop the threads before a fork, which would lose them, and before their memory is freed at exit."""
    with suppress(IndexError):
        while True:
            _idle_pools.pop().stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_stop_idle_pools, after_in_child=_idle_pools.clear)
