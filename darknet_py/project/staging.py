"""Build a project in a temporary directory, then rename it to the output directory."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from darknet_py.errors import DarknetError
from darknet_py.layout import ProjectLayout

_STAGING_PREFIX = ".darknet-py-init-"
_STALE_SECONDS = 24 * 3600


def check_output_directory(directory: Path) -> None:
    """Raise unless `directory` is missing, or empty but for the staging directories of other runs."""
    is_empty = directory.is_dir() and all(name.startswith(_STAGING_PREFIX) for name in os.listdir(directory))
    if os.path.lexists(directory) and not is_empty:
        raise DarknetError("exists already", directory, hint="name a new directory with --out")


@contextmanager
def stage_project(layout: ProjectLayout) -> Iterator[ProjectLayout]:
    """Yield a hidden layout to write into, and move it to `layout` if the block succeeds.

    Of concurrent runs the first to finish wins, since a rename cannot replace a directory that has files.
    An existing directory is filled, not replaced: it may be a mount point or a shell's working directory.
    """
    directory_exists = layout.directory.is_dir()
    parent_directory = layout.directory if directory_exists else layout.directory.parent
    parent_directory.mkdir(parents=True, exist_ok=True)
    _remove_stale_directories(parent_directory)
    with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=parent_directory) as temporary_directory:
        staged_layout = ProjectLayout(Path(temporary_directory, "project"), layout.name)
        staged_layout.directory.mkdir()  # unlike its parent, it gets the umask's permissions
        yield staged_layout
        try:
            if directory_exists:
                staged_layout.image_directory.rename(layout.image_directory)
            else:
                staged_layout.directory.rename(layout.directory)
        except OSError:
            check_output_directory(layout.directory)
            raise
        if directory_exists:  # the .data file marks a project, so it goes last
            for path in sorted(staged_layout.directory.iterdir(), key=lambda path: path == staged_layout.data_path):
                path.rename(layout.directory / path.name)


def _remove_stale_directories(parent_directory: Path) -> None:
    """Remove the staging directories that killed runs left more than a day ago."""
    for path in parent_directory.glob(f"{_STAGING_PREFIX}*"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _STALE_SECONDS:
                shutil.rmtree(path)
