"""Show a video's progress bar or a live source's status line, if stderr is a terminal."""

import os
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from darknet_py.utils.progress import create_progress_bar

from .result import Result
from .sources import Source

_NAME_WIDTH = 26  # characters; the counters then fit in 80 columns
_REFRESH_SECONDS, _STALL_SECONDS = 0.25, 2.0
_RATE_WINDOW_FRAMES = 30


@contextmanager
def open_video_bar(source: Source, frame_count: int | None) -> Iterator[Callable[[Result], None]]:
    """Yield a function that counts a frame of a video file. The bar is replaced by a summary at the end."""

    def update_bar(result: Result) -> None:
        if not bar.disable:
            class_counts.update(detection.name for detection in result.found)
            bar.set_postfix_str(f"{len(result.found)} objects", refresh=False)
            bar.update()

    name, class_counts, start_time = os.path.basename(str(source)), Counter[str](), time.monotonic()
    bar = create_progress_bar(None, _truncate_name(name), frame_count, "frame", delay=0)
    try:
        yield update_bar
    finally:
        _close_bar(bar, f"{source}: {_format_totals(bar.n, start_time)}; {_format_detections(class_counts)}")


class LiveStatus:
    """The frame rate, dropped frames and lag of one live source."""

    def __init__(self, source: Source) -> None:
        self._name, self._class_counts = str(source), Counter[str]()
        self._frame_count, self._dropped_frame_count, self._object_count, self._lag_seconds = 0, 0, 0, 0.0
        self._start_time, self._next_refresh_time = time.monotonic(), 0.0
        self._result_times = deque([self._start_time], _RATE_WINDOW_FRAMES + 1)
        self._bar = create_progress_bar(None, self._name, delay=0, bar_format="{desc}")

    def record_result(self, result: Result, arrival_time: float, dropped_frame_count: int) -> None:
        """Count a result, whose frame was decoded at `arrival_time` by `time.monotonic`."""
        self._result_times.append(now := time.monotonic())
        self._frame_count, self._dropped_frame_count = self._frame_count + 1, dropped_frame_count
        self._object_count, self._lag_seconds = len(result.found), now - arrival_time
        if not self._bar.disable:
            self._class_counts.update(detection.name for detection in result.found)

    def refresh(self) -> None:
        """Redraw the line, at most once in `_REFRESH_SECONDS`."""
        if self._bar.disable or time.monotonic() < self._next_refresh_time:
            return
        self._next_refresh_time = time.monotonic() + _REFRESH_SECONDS
        state = self._describe_stall() or (
            f"{self._compute_fps():4.1f} frames/s, {self._dropped_frame_count:,} dropped, "
            f"lag {self._lag_seconds:.2f} s, {self._object_count} objects"
        )
        self._bar.set_description_str(f"{_truncate_name(self._name):{_NAME_WIDTH}}  {state}")

    def format_caption(self) -> str:
        """Return the text below the source's tile in a grid."""
        return ": ".join(filter(None, (self._name, self._describe_stall())))

    def close(self) -> None:
        """Replace the line by a summary."""
        totals = f"{_format_totals(self._frame_count, self._start_time)}, {self._dropped_frame_count:,} dropped"
        _close_bar(self._bar, f"{self._name}: {totals}; {_format_detections(self._class_counts)}")

    def _compute_fps(self) -> float:
        return _compute_rate(len(self._result_times) - 1, self._result_times[0])

    def _describe_stall(self) -> str | None:
        idle_seconds = time.monotonic() - self._result_times[-1]
        return f"no frame for {idle_seconds:.0f} s" if idle_seconds >= _STALL_SECONDS else None


def _compute_rate(count: int, start_time: float) -> float:
    return count / max(time.monotonic() - start_time, 1e-3)


def _format_totals(frame_count: int, start_time: float) -> str:
    return f"{frame_count:,} frames, {_compute_rate(frame_count, start_time):.1f} frames/s"


def _format_detections(class_counts: Counter[str]) -> str:
    """List the most frequent classes, with their detection counts over all frames."""
    counts = [f"{count:,} {name}" for name, count in class_counts.most_common(5)]
    return "detections: " + (", ".join([*counts, "…"] if len(class_counts) > 5 else counts) or "none")


def _truncate_name(name: str) -> str:
    """Keep the end of a long name, since the URLs of one site differ there."""
    return name if len(name) <= _NAME_WIDTH else f"…{name[1 - _NAME_WIDTH :]}"


def _close_bar(bar: tqdm, summary: str) -> None:
    """Erase `bar` and, if it was visible, print `summary` above any other bars."""
    was_visible = not bar.disable
    bar.close()
    if was_visible:
        bar.write(summary, sys.stderr)
