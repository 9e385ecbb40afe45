"""Prepare `train PROJECT`: choose the weights to continue from, and store the run's options in the cfg."""

import logging
import math
import os
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darknet_py.cfg.edit import edit_text
from darknet_py.cfg.settings import edit_settings
from darknet_py.data.datafile import DataFile, read_data_file
from darknet_py.data.project_files import require_project
from darknet_py.errors import DarknetError
from darknet_py.graph import Graph, parse_cfg
from darknet_py.layout import BackupLayout
from darknet_py.types import PathLike
from darknet_py.utils import limits
from darknet_py.utils.files import read_text, write_atomically
from darknet_py.weights.io import read_header

from .checkpoint import Checkpointer
from .checks import check_graph, check_minimum, check_positive
from .data.split import load_split
from .schedule import get_batch_size, make_schedule_edits

logger = logging.getLogger(__name__)


class ProjectRun(NamedTuple):
    """The files that a project's next run trains from."""

    data: Path
    cfg: Path
    weights: Path | None  # the latest checkpoint, or else the starting weights
    is_finished: bool  # no iteration is left


def prepare_project_run(
    directory: PathLike, epochs: float | None, learning_rate: float | None, freeze: int | None, restart: bool
) -> ProjectRun:
    """Find the project's files, and write the options that are not None to its cfg. `train` documents them."""
    layout = require_project(directory, "make one with `init`, or give a .data file and a cfg to `detector train`")
    check_minimum(0, freeze=freeze)
    check_positive(epochs=epochs, learning_rate=learning_rate)
    data, text = read_data_file(layout.data_path), read_text(layout.cfg_path, limits.MAX_CFG_BYTES)
    graph = parse_cfg(text, layout.cfg_path)
    backup = BackupLayout(data.resolve_output_directory("backup"), layout.name)
    checkpoint_path = None if restart else _find_latest_checkpoint(backup)
    batch_size, completed_iterations = get_batch_size(graph.net), 0
    if checkpoint_path:  # `seen` gives the wrong iteration if `batch` has changed
        completed_iterations = min(backup.list_states(), default=read_header(checkpoint_path).seen // batch_size)
    iterations_per_epoch = compute_iterations_per_epoch(graph, data)
    iterations = graph.net.max_batches if epochs is None else math.ceil(epochs * iterations_per_epoch)
    new_text = _edit_options(text, graph, iterations, learning_rate, freeze)
    is_finished = completed_iterations >= max(iterations, 1)
    if is_finished:
        status = f"has finished {completed_iterations / iterations_per_epoch:.4g} epochs"
        status += f" ({completed_iterations:,} iterations)"
        hint = "give a larger --epochs to continue, or --restart to replace the run"
        if new_text != text:
            raise DarknetError(f"{status}, so these options leave nothing to train", layout.directory, hint=hint)
        logger.info(f"{layout.directory} {status}; {hint}")
    elif new_text != text:
        check_graph(parse_cfg(new_text, layout.cfg_path))
        # A run in progress keeps its cfg. All ranks of one run write the same text.
        lock = nullcontext() if "RANK" in os.environ else Checkpointer(backup.directory, graph).lock_directory()
        with lock, write_atomically(layout.cfg_path) as temporary_path:
            temporary_path.write_text(new_text, "utf-8", "surrogateescape", newline="\n")
        logger.info(f"Saved the options in {layout.cfg_path}, for a run of {iterations:,} iterations")
    start_weights = layout.start_weights_path if layout.start_weights_path.is_file() else None
    return ProjectRun(layout.data_path, layout.cfg_path, checkpoint_path or start_weights, is_finished)


def compute_iterations_per_epoch(graph: Graph, data: DataFile) -> float:
    """Return the number of batches in the train images or, if the cfg has a `tile`, in their tiles."""
    return len(load_split(graph, data) if graph.info.tile else data.read_images("train")) / get_batch_size(graph.net)


def _find_latest_checkpoint(backup: BackupLayout) -> Path | None:
    """Return NAME_last.weights, or else the checkpoint with the most images seen, or None."""
    if (last_path := backup.get_weights_path("last")).is_file():
        return last_path
    return max(backup.list_weights(), key=lambda path: read_header(path).seen, default=None)


def _edit_options(text: str, graph: Graph, iterations: int, learning_rate: float | None, freeze: int | None) -> str:
    """Return the cfg `text` with the options that differ from those of `graph`."""
    net_edits = make_schedule_edits(graph, iterations) if iterations != graph.net.max_batches else {}
    settings: dict[str, float] = {} if freeze in (None, graph.settings.freeze) else {"freeze": freeze or 0}
    if graph.settings.recipe == "darknet":
        if learning_rate not in (None, graph.net.learning_rate):  # hank-ai's parser aborts on an exponent
            net_edits["learning_rate"] = np.format_float_positional(learning_rate, trim="-")
    elif learning_rate and learning_rate != graph.settings.learning_rate:
        settings["learning_rate"] = learning_rate
    text = edit_text(text, graph.sections, {0: net_edits})
    return edit_settings(text, **settings) if settings else text
