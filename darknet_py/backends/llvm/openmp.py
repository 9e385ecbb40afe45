"""Access torch's OpenMP thread pool if torch is loaded. Importing this module makes that pool fork-safe."""

import ctypes
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

from darknet_py.utils.prefetch import count_usable_cores

_SOFT_PAUSE = 1  # omp_pause_soft


def _get_loaded_torch() -> Any:
    """Return the torch module, or None if it is not loaded. Never import it."""
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "get_num_threads") else None  # another thread may still be importing it


_load_library = cache(ctypes.CDLL)


def find_function(name: str) -> Any:
    """Return a function of torch's OpenMP library, or None if torch is not loaded or does not export it."""
    torch = _get_loaded_torch()
    return torch and getattr(_load_library(torch._C.__file__), name, None)


@cache
def _count_default_threads() -> int:
    """Count the usable cores. Where the system lists hardware threads by core, count each core once."""
    cores = {path.read_text() for path in Path("/sys/devices/system/cpu").glob("cpu*/topology/core_cpus_list")}
    return min(count_usable_cores(), len(cores) or sys.maxsize)


@cache
def _get_quota_limit() -> int:
    """Return the container's CPU quota in cores, which torch ignores, or sys.maxsize if it does not bind."""
    has_quota = hasattr(os, "sched_getaffinity") and count_usable_cores() < len(os.sched_getaffinity(0))
    return count_usable_cores() if has_quota else sys.maxsize


def _read_count(variable: str, default: int) -> int:
    """Parse the first entry of an OpenMP environment variable. Like OpenMP, ignore an invalid value."""
    text = os.environ.get(variable, "").partition(",")[0].strip()
    return int(text) if text.isdecimal() and int(text) else default


def get_thread_count() -> int:
    """Return the thread count of a kernel call: torch's if it is loaded, else OMP_NUM_THREADS or the core count."""
    torch = _get_loaded_torch()
    count = torch.get_num_threads() if torch else _read_count("OMP_NUM_THREADS", _count_default_threads())
    return min(count, _read_count("OMP_THREAD_LIMIT", count), _get_quota_limit())


def set_thread_count(count: int) -> None:
    """Set the thread count of the kernels, of torch whenever it is loaded, and of child processes."""
    os.environ["OMP_NUM_THREADS"] = str(count)
    if torch := _get_loaded_torch():
        torch.set_num_threads(count)


def clamp_thread_count() -> None:
    """Limit torch's thread count to what OpenMP will provide. Call this in the thread that runs the network.

    oneDNN partitions its work in advance, and deadlocks if OMP_THREAD_LIMIT, OMP_MAX_ACTIVE_LEVELS or
    OMP_DYNAMIC gives it fewer threads.
    """
    if set_dynamic := find_function("omp_set_dynamic"):
        set_dynamic(0)
        limit = get_thread_count() if find_function("omp_get_max_active_levels")() else 1
        if _get_loaded_torch().get_num_threads() > limit:
            _get_loaded_torch().set_num_threads(limit)


def _can_pause() -> bool:
    return find_function("omp_pause_resource_all") is not None


def _pause_threads() -> None:
    """Stop the pool before a fork, or the child would deadlock on it. Each process then starts a new pool."""
    if _can_pause() and _get_loaded_torch().get_num_threads() > 1:
        find_function("omp_pause_resource_all")(_SOFT_PAUSE)


def _limit_child_threads() -> None:
    # Before OpenMP 5 the pool cannot be stopped, so the child must not use it.
    if (torch := _get_loaded_torch()) and not _can_pause():
        torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause_threads, after_in_child=_limit_child_threads)
