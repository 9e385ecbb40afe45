"""A progress bar on a terminal, and otherwise the AlexeyAB fork's log lines, which users' scripts parse."""

from __future__ import annotations

import logging
import sys
from typing import TYPE_CHECKING

from darknet_py.graph import Graph
from darknet_py.utils.progress import create_progress_bar

from .csv_log import AP_METRIC

if TYPE_CHECKING:
    from .metrics_logger import LogEntry

logger = logging.getLogger(__name__)  # only for the lines that C prints on standard output


class ConsoleLog:
    """Shows a run's progress from `iteration` on."""

    def __init__(self, graph: Graph, iteration: int, metric: str, image_count: int) -> None:
        self._graph, self._metric, self._image_count = graph, metric, image_count
        self._average_seconds: float | None = None
        self._score_text = ""
        disable = None if sys.stdout and sys.stdout.isatty() else True
        max_batches = graph.net.max_batches
        self._progress_bar = create_progress_bar(
            None, "training", max_batches, "it", initial=iteration, leave=True, smoothing=0.05, disable=disable
        )

    def add_entry(self, entry: LogEntry) -> None:
        """Advance the bar, or log the lines for `entry`."""
        if self._progress_bar.disable:
            self._log_lines(entry)
            return
        if entry.score is not None:
            self._score_text = f", {self._metric} {entry.score:.3f}"
        if entry.ap is not None:
            self._score_text += f", {AP_METRIC} {entry.ap:.3f}"
        self._progress_bar.set_postfix_str(
            f"loss {entry.average_loss:.4g}, rate {entry.rate:.3g}{self._score_text}", False
        )
        self._progress_bar.update()

    def close(self) -> None:
        """Close the bar."""
        self._progress_bar.close()

    def _log_lines(self, entry: LogEntry) -> None:
        previous_seconds = entry.seconds if self._average_seconds is None else self._average_seconds
        self._average_seconds = 0.9 * previous_seconds + 0.1 * entry.seconds
        remaining_hours = (self._graph.net.max_batches - entry.iteration) * self._average_seconds / 3600
        suffix = (
            f"{entry.rate:f} rate, {entry.seconds:f} seconds, {entry.images} images, {remaining_hours:f} hours left"
        )
        if self._graph.detectors:
            lines = [f" {entry.iteration}: {entry.loss:f}, {entry.average_loss:f} avg loss, {suffix}"]
            lines.append("   " + ", ".join(f"{name} {value:f}" for name, value in entry.parts.items()))
            score_name = f" mean_average_precision (mAP@{float(self._metric.partition('@')[2]):.2f})"
        else:
            epochs = entry.images / self._image_count
            lines = [f"{entry.iteration}, {epochs:.3f}: {entry.loss:f}, {entry.average_loss:f} avg, {suffix}"]
            score_name = " accuracy top1"
        if entry.score is not None:
            lines.append(f"{score_name} = {entry.score:f}")
        if entry.ap is not None:
            lines.append(f" {AP_METRIC} = {entry.ap:f}")
        logger.info("\n".join(lines))
