"""A run's metrics as TensorBoard events."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from darknet_py.utils.extras import require_extra

if TYPE_CHECKING:
    from .metrics_logger import LogEntry


class TensorBoardLog:
    """Writes scalars into the directory `path`, and hides an earlier run's that come after `iteration`."""

    def __init__(self, path: Path, iteration: int, metric: str) -> None:
        self.path, self._score_tag = path, f"valid/{metric.replace('@', '_')}"
        self._writer = import_summary_writer()(str(path), purge_step=iteration + 1)

    def add_entry(self, entry: LogEntry) -> None:
        """Write the scalars of `entry`."""
        scalars = {"loss/total": entry.loss, "rate": entry.rate, "seconds": entry.seconds}
        scalars |= {f"loss/{name}": value for name, value in entry.parts.items()}
        if entry.score is not None:
            scalars[self._score_tag] = entry.score
        if entry.ap is not None:
            scalars["valid/AP"] = entry.ap
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, entry.iteration)

    def close(self) -> None:
        """Flush and close the event file."""
        self._writer.close()


def import_summary_writer() -> Any:
    """Return torch's `SummaryWriter` class, or raise if TensorBoard is not installed."""
    require_extra("tensorboard", "tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter
