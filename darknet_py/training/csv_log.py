"""NAME_log.csv, with one row for each iteration. Its columns are a stored format."""

from __future__ import annotations

import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from darknet_py.utils.files import write_atomically

if TYPE_CHECKING:
    from .metrics_logger import LogEntry

AP_METRIC = "AP@[.5:.95]"
_COLUMNS = ("iteration", "loss", "average_loss", "rate", "seconds", "images")


class CsvLog:
    """Appends a row for each entry. After a failed write, rows stay in memory until `flush` succeeds."""

    def __init__(self, path: Path, iteration: int, metric_names: Sequence[str], part_names: Sequence[str]) -> None:
        """Keep the file's rows up to `iteration`. A resumed run repeats the later ones."""
        self.path, self._metric_names, self._part_names = path, metric_names, part_names
        self._columns = [*_COLUMNS, metric_names[0], *part_names, *metric_names[1:]]  # 0.2.0's keep their index
        self._written_iteration = iteration
        self._pending_rows: list[dict[str, object]] = []
        self._needs_rewrite = True  # the file may have a different header, later rows or a truncated row

    def add_entry(self, entry: LogEntry) -> None:
        """Append the row for `entry`."""
        values = entry.iteration, entry.loss, entry.average_loss, entry.rate, entry.seconds, entry.images
        cells = dict(zip(_COLUMNS, values)) | entry.parts | dict(zip(self._metric_names, (entry.score, entry.ap)))
        row: dict[str, object] = {
            key: f"{cell:.6g}" if isinstance(cell, float) else cell for key, cell in cells.items()
        }
        self._pending_rows.append(row)
        if not self._needs_rewrite:
            self._needs_rewrite = True
            with open(self.path, "a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns).writerow(row)
            self._mark_written()

    def flush(self) -> None:
        """Rewrite the file with its kept rows and the pending ones, unless it is up to date."""
        if not self._needs_rewrite:
            return
        first_row = next(self._read_rows(), {})
        self._columns += [name for name in first_row if name not in self._columns]  # such as the mAP at another IoU
        with (
            write_atomically(self.path) as temporary_path,
            open(temporary_path, "w", newline="", encoding="utf-8") as file,
        ):
            writer = csv.DictWriter(file, self._columns)
            writer.writeheader()
            writer.writerows(self._read_rows())
            writer.writerows(self._pending_rows)
        self._mark_written()

    def read_points(self) -> Iterator[tuple[int, float, dict[str, float], dict[str, float]]]:
        """Yield the iteration, average loss, loss parts and scores of each kept row."""
        for row in self._read_rows():
            with suppress(ValueError, KeyError):  # a malformed row is only omitted from the chart
                loss_parts = {name: float(row[name]) for name in self._part_names if row.get(name)}
                scores = {name: float(row[name]) for name in self._metric_names if row.get(name)}
                yield int(row["iteration"]), float(row["average_loss"]), loss_parts, scores

    def _mark_written(self) -> None:
        self._written_iteration += len(self._pending_rows)
        self._pending_rows, self._needs_rewrite = [], False

    def _read_rows(self) -> Iterator[dict[str, str]]:
        """Yield the complete rows up to `_written_iteration`. A killed run may have left a truncated row."""
        if self.path.is_file():
            with open(self.path, newline="", encoding="utf-8-sig", errors="replace") as file:
                reader = csv.reader(line for line in file if line.endswith("\n"))
                header = next(reader, [])
                for row in (dict(zip(header, cells)) for cells in reader if len(cells) == len(header)):
                    if row.get("iteration", "").isdecimal() and int(row["iteration"]) <= self._written_iteration:
                        yield row
