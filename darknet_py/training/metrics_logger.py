"""Send each iteration's metrics to the console, the CSV log, the chart and TensorBoard."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from darknet_py.graph import Graph
from darknet_py.layers.base import COST_COMPONENTS
from darknet_py.layout import BackupLayout
from darknet_py.types import PathLike

from .chart import TrainingChart
from .console_log import ConsoleLog
from .csv_log import AP_METRIC, CsvLog
from .tensorboard_log import TensorBoardLog

logger = logging.getLogger(__name__)


class LogEntry(NamedTuple):
    """One iteration of training, as `train` passes it to its callback."""

    iteration: int  # the first is 1
    loss: float  # per image; with recipe=darknet, as C prints it
    average_loss: float
    rate: float  # the learning rate
    seconds: float
    images: int  # cumulative count of training images
    score: float | None  # validation mAP or top-1 accuracy, or None if this iteration was not evaluated
    parts: dict[str, float]  # a detector's loss, as box, objectness and class
    ap: float | None = None  # a detector's validation AP@[.5:.95], if this iteration was evaluated


def warn_unwritable(path: PathLike, error: OSError) -> None:
    """Log a failed write that does not end training."""
    logger.warning(f"{path}: cannot be written: {error.strerror or error}")


class MetricsLogger:
    """Writes all logs of a run. An unwritable log causes one warning, and training continues."""

    def __init__(
        self, layout: BackupLayout, graph: Graph, iteration: int, metric: str, image_count: int, tensorboard: bool
    ) -> None:
        """Continue the reports after `iteration`. `metric` names the score, and `image_count` is one epoch."""
        self.selection_metric = AP_METRIC if graph.settings.recipe == "dynamic" else metric  # of NAME_best.weights
        self._failed_paths: set[PathLike] = set()
        part_names = COST_COMPONENTS if graph.detectors else ()
        self._metric_names = (metric, AP_METRIC) if graph.detectors else (metric,)
        self._chart = TrainingChart(layout.chart_path, graph.net.max_batches, self.selection_metric)
        self._csv_log = CsvLog(layout.log_path, iteration, self._metric_names, part_names)
        with self._warn_on_write_error(self._csv_log.path):
            for point in self._csv_log.read_points():
                self._chart.add_point(*point)
            self._csv_log.flush()
        self._tensorboard_log = None
        if tensorboard:
            path = layout.directory / f"{layout.name}_tensorboard"
            with self._warn_on_write_error(path):
                self._tensorboard_log = TensorBoardLog(path, iteration, metric)
        self._console_log = ConsoleLog(graph, iteration, metric, image_count)

    def add_entry(self, entry: LogEntry) -> None:
        """Report one iteration."""
        scores = {name: score for name, score in zip(self._metric_names, (entry.score, entry.ap)) if score is not None}
        self._chart.add_point(entry.iteration, entry.average_loss, entry.parts, scores)
        with self._warn_on_write_error(self._csv_log.path):
            self._csv_log.add_entry(entry)
        if self._tensorboard_log:
            with self._warn_on_write_error(self._tensorboard_log.path):
                self._tensorboard_log.add_entry(entry)
        with self._warn_on_write_error("standard output"):
            self._console_log.add_entry(entry)

    def flush(self, best_score: float | None) -> None:
        """Write the chart, and any CSV rows that are pending after a write error."""
        with self._warn_on_write_error(self._csv_log.path):
            self._csv_log.flush()
        with self._warn_on_write_error(self._chart.path):
            self._chart.write_png(best_score)

    def close(self) -> None:
        """Close the progress bar and TensorBoard's writer."""
        self._console_log.close()
        if self._tensorboard_log:
            with self._warn_on_write_error(self._tensorboard_log.path):
                self._tensorboard_log.close()

    @contextmanager
    def _warn_on_write_error(self, path: PathLike) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:  # a closed pipe ends the run, as for any command; the loop then saves
            raise
        except OSError as error:
            if path not in self._failed_paths:
                self._failed_paths.add(path)
                warn_unwritable(path, error)
