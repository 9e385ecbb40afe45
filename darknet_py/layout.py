"""The file names in a project directory and in a backup directory. They are a stored format."""

from __future__ import annotations

import csv
import os
import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from darknet_py.weights.io import read_header

BACKUP_NAME = "backup"
ALL_TAGS = r"last|best|final|\d+"
RESUMABLE_TAGS = r"last|\d+"
_IMAGE_DIRECTORY_SUFFIX = "-set"


@dataclass(frozen=True)
class BackupLayout:
    """The files that training writes into `directory` for the cfg `NAME.cfg`."""

    directory: Path
    name: str

    @property
    def log_path(self) -> Path:
        return self.directory / f"{self.name}_log.csv"

    @property
    def chart_path(self) -> Path:
        return self.directory / f"{self.name}_chart.png"

    def get_weights_path(self, tag: str | int) -> Path:
        """Return the checkpoint path for `tag`: last, best, final or an iteration."""
        return self.directory / f"{self.name}_{tag}.weights"

    def get_state_path(self, iteration: int) -> Path:
        """Return the path of the training state that is saved after `iteration`."""
        return self.directory / f"{self.name}_{iteration}.state.npz"

    def list_weights(self) -> list[Path]:
        """List the existing checkpoints, sorted by name."""
        return [self.directory / match[0] for match in self._match_files(rf"({ALL_TAGS})\.weights")]

    def list_states(self) -> dict[int, Path]:
        """Map the iteration of each existing state file to its path."""
        return {int(match[1]): self.directory / match[0] for match in self._match_files(r"(\d+)\.state\.npz")}

    def find_best_weights(self) -> Path | None:
        """Return the best checkpoint, or the latest if the run's last part was never scored; None if there is none."""
        best, final, last = map(self.get_weights_path, ("best", "final", "last"))
        seen = {path: read_header(path).seen for path in (best, final, last) if path.is_file()}
        latest = max(seen, key=seen.__getitem__, default=None)
        if latest is None or best not in seen or latest == best:
            return latest
        if not self.log_path.is_file():  # trained by C
            return best if seen[best] else latest
        scored_at = [0, *self._read_scored_image_counts()]
        # A scored run ends with a score, and an interrupted one stops within an interval of the last.
        interval = 0 if latest == final else max((end - start for start, end in pairwise(scored_at)), default=0)
        unscored_count = seen[latest] - scored_at[-1]
        return best if unscored_count < max(interval, 1) else latest

    def _read_scored_image_counts(self) -> list[int]:
        """Return the `images` column of the log's rows that have a score."""
        with open(self.log_path, newline="", encoding="utf-8-sig", errors="replace") as file:
            reader = csv.DictReader(file, restval="")
            metrics = [name for name in reader.fieldnames or () if name.startswith(("mAP", "top-"))]
            cells = [row.get("images", "") for row in reader if any(row[name] for name in metrics)]
        return [int(cell) for cell in cells if cell.isdecimal()]

    def _match_files(self, suffix_pattern: str) -> list[re.Match[str]]:
        names = sorted(os.listdir(self.directory)) if self.directory.is_dir() else []
        return [match for name in names if (match := re.fullmatch(f"{re.escape(self.name)}_{suffix_pattern}", name))]


@dataclass(frozen=True)
class ProjectLayout:
    """The files of the project `name` in `directory`. None of them has to exist."""

    directory: Path
    name: str

    @classmethod
    def from_file(cls, path: Path) -> ProjectLayout:
        """Return the layout that has `path` as its .cfg or .data file."""
        return cls(path.parent, path.stem)

    @classmethod
    def find(cls, directory: Path) -> ProjectLayout | None:
        """Return the project that `init` wrote into `directory`, or None."""
        paths = sorted(directory.glob(f"*{_IMAGE_DIRECTORY_SUFFIX}"))
        layouts = (cls(directory, path.name.removesuffix(_IMAGE_DIRECTORY_SUFFIX)) for path in paths)
        return next((layout for layout in layouts if layout.data_path.is_file()), None)

    @property
    def cfg_path(self) -> Path:
        return self.directory / f"{self.name}.cfg"

    @property
    def data_path(self) -> Path:
        return self.directory / f"{self.name}.data"

    @property
    def names_path(self) -> Path:
        return self.directory / f"{self.name}.names"

    @property
    def split_records_path(self) -> Path:
        return self.directory / f"{self.name}.sides"

    @property
    def start_weights_path(self) -> Path:
        return self.directory / f"{self.name}-start.weights"

    @property
    def image_directory(self) -> Path:
        return self.directory / f"{self.name}{_IMAGE_DIRECTORY_SUFFIX}"

    @property
    def backup(self) -> BackupLayout:
        return BackupLayout(self.directory / BACKUP_NAME, self.name)

    def find_weights(self, other_backup_directory: Path | None = None) -> Path | None:
        """Return the best trained weights in either backup directory, or else the starting weights, or None."""
        for directory in filter(None, (other_backup_directory, self.backup.directory)):
            if weights := BackupLayout(directory, self.name).find_best_weights():
                return weights
        return self.start_weights_path if self.start_weights_path.is_file() else None

    def get_list_path(self, key: str) -> Path:
        """Return the path of the list that the .data file names under `key`, such as train."""
        return self.directory / f"{self.name}-{key}.txt"


def is_checkpoint_name(cfg: Path, weights: Path, tags: str = ALL_TAGS) -> bool:
    """Return whether this package or a C fork would name a checkpoint of `cfg` like `weights`."""
    names = "|".join(map(re.escape, (cfg.stem, cfg.stem.split(".")[0])))
    return bool(re.fullmatch(rf"({names})(_({tags})\.weights|\.backup)", weights.name))
