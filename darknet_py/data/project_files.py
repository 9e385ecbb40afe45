"""Find a project in a directory, and the weights that its commands use."""

import logging
from pathlib import Path

from darknet_py.data.datafile import read_data_file
from darknet_py.errors import DarknetError
from darknet_py.layout import BACKUP_NAME, ProjectLayout
from darknet_py.types import PathLike

logger = logging.getLogger(__name__)


def require_project(directory: PathLike, hint: str = "`darknet-py init` makes one") -> ProjectLayout:
    """Return the layout of the project in `directory`, or raise DarknetError with `hint`."""
    if layout := ProjectLayout.find(Path(directory)):
        return layout
    raise DarknetError("is not a project directory", directory, hint=hint)


def find_project_weights(layout: ProjectLayout) -> Path | None:
    """Return the project's best trained weights, or else its starting weights with a warning, or None."""
    declared_directory = read_data_file(layout.data_path).resolve_directory("backup")
    # A bare `backup` is in the working directory, and may belong to another project.
    weights = layout.find_weights(None if declared_directory == Path(BACKUP_NAME) else declared_directory)
    if weights == layout.start_weights_path:
        logger.warning(f"{layout.directory} has no trained weights, so {weights} is used")
    return weights
