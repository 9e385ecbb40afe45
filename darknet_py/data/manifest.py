"""An output directory's record of the files that `detect` wrote there.

Only those files are ever replaced, and only while they are unchanged, so photos, ground truth and corrected
labels are safe whichever directory is named. They are also not taken for inputs on the next run.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from darknet_py.errors import DarknetError
from darknet_py.types import PathLike
from darknet_py.utils import limits
from darknet_py.utils.files import read_text, write_atomically
from darknet_py.utils.overwrite import check_overwrite
from darknet_py.utils.paths import get_file_identity

MANIFEST_NAME = ".darknet-py-results"
FileStamp = tuple[int, int]  # size in bytes, modification time in nanoseconds


class OutputManifest:
    """Writer that replaces only the files that it recorded. Names are relative, with forward slashes.

    The paths in `inputs` are never replaced or removed, even if an earlier run wrote them.
    """

    def __init__(self, directory: PathLike, inputs: Iterable[str] = ()) -> None:
        self.directory = Path(directory)
        self._input_identities = set(map(get_file_identity, inputs)) - {None}
        # Every stamp of a name counts: a run may be killed between recording a file and renaming it.
        self.recorded_stamps: dict[str, set[FileStamp]] = {}
        if os.path.isfile(self.directory / MANIFEST_NAME):
            for line in read_text(self.directory / MANIFEST_NAME, limits.MAX_TEXT_BYTES).split("\n"):
                with suppress(ValueError, TypeError, RecursionError):  # skip a truncated or damaged line
                    name, size, mtime_ns = json.loads(line)
                    self.recorded_stamps.setdefault(str(name), set()).add((size, mtime_ns))

    def is_unchanged_output(self, name: str) -> bool:
        """Return whether an earlier run wrote this file, and it is unchanged."""
        return name in self.recorded_stamps and _get_stamp(self.directory / name) in self.recorded_stamps[name]

    def is_input(self, name: str) -> bool:
        """Return whether this file is one of the run's inputs."""
        return get_file_identity(os.path.join(self.directory, name)) in self._input_identities

    def check_replaceable(self, name: str) -> Path:
        """Return the file's path, or raise if something there must not be replaced."""
        path = self.directory / name
        if self.is_input(name):
            raise DarknetError("is an input, and would be overwritten", path, hint="save elsewhere")
        if os.path.lexists(path) and not self.is_unchanged_output(name):
            message = "would be overwritten, but it is not an unchanged result of an earlier run"
            raise DarknetError(message, path, hint="move it away, or save into another directory")
        check_overwrite(path)
        return path

    @contextmanager
    def record_on_exit(self, name: str, path: Path) -> Iterator[None]:
        """Record the stamp of `path` under `name`, however the block exits.

        A rename keeps the stamp, so record a temporary file before renaming it. A killed run can then be repeated.
        """
        try:
            yield
        finally:
            if stamp := _get_stamp(path):
                with open(self.directory / MANIFEST_NAME, "a", encoding="ascii") as file:
                    file.write("\n" + json.dumps([name, *stamp]))

    def write_file(self, name: str, content: bytes) -> None:
        """Write and record a file atomically."""
        with (
            write_atomically(self.check_replaceable(name)) as temporary_path,
            self.record_on_exit(name, temporary_path),
        ):
            temporary_path.write_bytes(content)

    def remove_file(self, name: str) -> None:
        """Remove the file if it is an unchanged earlier result, and not an input."""
        path = self.directory / name
        if (
            self.is_unchanged_output(name)
            and not self.is_input(name)
            and path.resolve().is_relative_to(self.directory.resolve())
        ):
            path.unlink()

    def list_labeled_images(self) -> set[str]:
        """Return the names of the undrawn images that `detect --labels` copied here."""
        images = (name for name in self.recorded_stamps if name.startswith("images/"))
        return {
            name
            for name in images
            if f"labels{os.path.splitext(name)[0].removeprefix('images')}.txt" in self.recorded_stamps
        }

    def list_drawn_images(self) -> set[str]:
        """Return the names of the drawn images and the crops, which must not be trained on.

        Only sizes are compared, so a copy of the directory gives the same result.
        """
        drawn_names = set()
        for name in self.recorded_stamps.keys() - self.list_labeled_images():
            with suppress(OSError, ValueError):
                sizes = [size for size, _ in self.recorded_stamps[name]]
                if name.endswith(".jpg") and os.path.getsize(self.directory / name) in sizes:
                    drawn_names.add(name)
        return drawn_names


def _get_stamp(path: Path) -> FileStamp | None:
    if not os.path.isfile(path):
        return None
    status = os.lstat(path)
    return status.st_size, status.st_mtime_ns
