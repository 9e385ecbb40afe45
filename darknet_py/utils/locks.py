"""Locks that are acquired around `fork`, so that a child never inherits one held by another thread."""

import concurrent.futures.thread  # noqa: F401  (a fork must take our locks before that module's)
import os
import threading
from typing import Any
from weakref import WeakValueDictionary

_LOCKS: WeakValueDictionary[int, Any] = WeakValueDictionary()
_fork_state = threading.local()


def create_fork_safe_lock() -> Any:
    """Create a fork-safe `threading.RLock`. No thread may acquire one of these while it holds another."""
    lock = threading.RLock()
    _LOCKS[id(lock)] = lock
    return lock


def _acquire_locks() -> None:
    _fork_state.held = [lock for reference in _LOCKS.valuerefs() if (lock := reference()) and lock.acquire()]


def _release_locks() -> None:
    for lock in vars(_fork_state).pop("held", ()):
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire_locks, after_in_parent=_release_locks, after_in_child=_release_locks)
