"""The progress bar of long jobs."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm


class ProgressBar(tqdm):
    """tqdm with a thread lock. Its default lock is a semaphore, whose tracker process SIGHUP kills."""

    _lock = threading.RLock()
    is_hidden = False

    def close(self) -> None:
        """Erase the bar, even if only `external_write_mode` drew it, before its delay had elapsed."""
        self.delay = 0
        super().close()


@contextmanager
def hide_progress_bars() -> Iterator[None]:
    """Disable the bars that are created within the block."""
    was_hidden, ProgressBar.is_hidden = ProgressBar.is_hidden, True
    try:
        yield
    finally:
        ProgressBar.is_hidden = was_hidden


def create_progress_bar(
    items: Iterable[Any] | None, title: str, total: int | None = None, unit: str = "image", **options: Any
) -> tqdm:
    """Create a progress bar on stderr, shown only on a terminal and only after one second."""
    defaults = {"disable": None, "delay": 1, "leave": False, "dynamic_ncols": True}
    if ProgressBar.is_hidden or int(os.environ.get("RANK", 0)):  # the processes of torchrun share one terminal
        options["disable"] = True
    return ProgressBar(items, title, total, unit=unit, **defaults | options)
