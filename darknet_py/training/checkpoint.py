"""Read and write the backup directory: standard .weights files, and the state files for resuming."""

import logging
import os
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from darknet_py.cfg.dialect import DIALECTS
from darknet_py.errors import DarknetError
from darknet_py.graph import Graph
from darknet_py.layout import RESUMABLE_TAGS, BackupLayout, is_checkpoint_name
from darknet_py.types import PathLike
from darknet_py.utils.overwrite import check_overwrite
from darknet_py.weights.init import initialize_weights
from darknet_py.weights.io import LayerWeights, WeightsHeader, read_header, read_weights, write_weights

from .metrics_logger import warn_unwritable
from .schedule import get_batch_size
from .state import Checkpoint, read_state, write_state

logger = logging.getLogger(__name__)
_UNREADABLE_CHECKSUM = -1  # sentinel for a file that exists but cannot be read


class Checkpointer:
    """Saves a run's checkpoints, each under a tag: last, best, final or an iteration.

    A failed write is a warning. The weights then go to the numbered file of their iteration, which is
    deleted once later weights have been saved for that tag.
    """

    def __init__(self, directory: Path, graph: Graph) -> None:
        self.directory, self.graph = directory, graph
        self.name = graph.path.stem  # C cuts it at the first dot, so yolo-1.0 and yolo-1.1 overwrite each other
        self.layout = BackupLayout(directory, self.name)
        self.paths_by_tag: dict[str | int, Path] = {}  # by tag, the file with this run's latest weights for it
        self._failed_writes: dict[
            str | int, tuple[LayerWeights, int, OSError]
        ] = {}  # named tags whose last write failed
        self._fallback_state_paths: set[Path] = set()  # of the numbered fallback for NAME_last.weights
        self._last_checksum: int | None = None  # of NAME_last.weights, as this run last read or wrote it
        self._stale_tags: set[str] = set()  # files of an overwritten run, which could be mistaken for this run's

    def make_header(self, iteration: int) -> WeightsHeader:
        """Return the header that records the images seen, the dialect and the resize mode."""
        return WeightsHeader(self.graph.trained_version, iteration * get_batch_size(self.graph.net))

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        """Lock the directory against other runs of this cfg. Process exit also releases the lock."""
        file_lock = filelock.FileLock(self.directory / f".{self.name}.lock", timeout=0)
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.directory).close()
        except OSError as error:
            message = f"cannot be the backup directory: {error.strerror}"
            raise DarknetError(message, self.directory, hint="name another with --backup") from None
        try:
            file_lock.acquire()
        except filelock.Timeout:
            raise self._make_in_use_error() from None
        except (NotImplementedError, OSError):  # some network drives have no locks; `_prepare_write` still checks
            logger.warning(f"{self.directory}: cannot be locked, so a second run here stops only when it saves")
        try:
            yield
        finally:
            file_lock.release()

    def load_initial_checkpoint(
        self, weights_path: Path | None, seed: int, clear: bool, upto: int | None
    ) -> Checkpoint:
        """Return the initial checkpoint: one written for this cfg resumes, and any other file starts a new run."""
        if weights_path is None:
            return Checkpoint(initialize_weights(self.graph, seed), has_all_layers=False)
        weights_file = read_weights(weights_path, self.graph, partial=True, upto=upto)
        if weights_file.missing_layers:
            logger.info(
                f"Layers {_format_indices(self.graph, weights_file.missing_layers)} are not taken from "
                f"{weights_path}, and start fresh"
            )
            return Checkpoint(initialize_weights(self.graph, seed) | weights_file.layer_weights, has_all_layers=False)
        iteration, max_batches = weights_file.header.seen // get_batch_size(self.graph.net), self.graph.net.max_batches
        is_resumable = self._contains_weights(weights_path) or is_checkpoint_name(
            self.graph.path, weights_path, RESUMABLE_TAGS
        )
        state = self._find_state(weights_path, weights_file.layer_weights) if is_resumable and not clear else None
        if state:  # `seen` gives the wrong iteration if `batch` has changed
            iteration = state.iteration
        if clear or not iteration:
            return Checkpoint(weights_file.layer_weights)
        if iteration >= max_batches or not is_resumable:
            reason = (
                f"is past max_batches={max_batches}"
                if iteration >= max_batches
                else f"is not a checkpoint of {self.name}"
            )
            logger.info(f"{weights_path} {reason}, so training starts from iteration 0")
            return Checkpoint(weights_file.layer_weights)
        logger.info(f"Resuming from {weights_path} after iteration {iteration:,} (-clear would start from 0)")
        if state is None:
            logger.warning(
                f"{weights_path}: has no state file with a matching checksum in its directory, "
                "so momentum starts from 0"
            )
        return state or Checkpoint(weights_file.layer_weights, iteration)

    def claim_directory(self, weights_path: Path | None, iteration: int, overwrite: bool) -> None:
        """Raise if writing to the directory would overwrite another run's weights or the input `weights_path`."""
        self._last_checksum = self._compute_last_checksum()
        is_in_directory = weights_path is not None and self._contains_weights(weights_path)
        if is_in_directory and not iteration:
            hint = "name another directory with --backup; or, to continue, raise max_batches and drop -clear"
            raise DarknetError("would be overwritten by the run that starts from it", weights_path, hint=hint)
        conflicting_paths = self.layout.list_weights()
        if is_in_directory and weights_path is not None:
            last_path, seen = self.layout.get_weights_path("last"), read_header(weights_path).seen
            is_latest = last_path.exists() and read_header(last_path).seen == seen
            conflicting_paths = (
                [] if is_latest else [path for path in conflicting_paths if read_header(path).seen > seen]
            )
        if conflicting_paths and not overwrite:
            hint = "name another directory with --backup, or pass --overwrite"
            if self.layout.get_weights_path("last").exists():
                hint = f"give {self.layout.get_weights_path('last')} to resume that run, {hint}"
            raise DarknetError(
                f"already holds {', '.join(path.name for path in conflicting_paths[:4])}", self.directory, hint=hint
            )
        for tag in "last", "best", "final":
            check_overwrite(self.layout.get_weights_path(tag))
        self._stale_tags = {"best", "final"} if conflicting_paths and not iteration else set()

    def save_checkpoint(self, checkpoint: Checkpoint, tags: Sequence[str | int]) -> bool:
        """Write the state, then the weights under `tags` and "last". Return whether the weights were saved.

        The state is written first, under a per-iteration name, so the weights on disk always have a matching state.
        """
        self._prepare_write()
        state_path = self.layout.get_state_path(checkpoint.iteration)
        state_existed = state_path.exists()
        try:
            write_state(state_path, checkpoint)
        except OSError as error:
            warn_unwritable(state_path, error)
        self.retry_best_write()
        write_results = [
            self._write_weights(tag, checkpoint.layer_weights, checkpoint.iteration) for tag in (*tags, "last")
        ]
        if "last" not in self._failed_writes:
            self._last_checksum = self._compute_last_checksum()
            outdated_paths = [path for path in self.layout.list_states().values() if path != state_path]
        elif write_results[-1]:  # NAME_last.weights is still an earlier iteration's, and keeps its state
            outdated_paths, self._fallback_state_paths = [*self._fallback_state_paths - {state_path}], {state_path}
        else:
            outdated_paths = [] if any(write_results) or state_existed else [state_path]
        for path in outdated_paths:
            _delete_file(path)
        return write_results[-1]

    def save_best_weights(self, layer_weights: LayerWeights, iteration: int) -> None:
        """Write NAME_best.weights."""
        self._prepare_write()
        self._write_weights("best", layer_weights, iteration)

    def retry_best_write(self) -> None:
        """Repeat a failed write of NAME_best.weights."""
        if "best" in self._failed_writes:
            self._write_weights("best", *self._failed_writes["best"][:2])

    def check_results_saved(self) -> None:
        """Raise if NAME_final.weights or NAME_best.weights is still unwritten at the end of a run."""
        for tag in "final", "best":
            if tag in self._failed_writes:
                error, path = self._failed_writes[tag][2], self.paths_by_tag.get(tag)
                hint = f"the latest {tag} weights that could be saved are in {path}" if path else None
                raise DarknetError(f"cannot be written: {error.strerror}", self.layout.get_weights_path(tag), hint=hint)

    def _write_weights(self, tag: str | int, layer_weights: LayerWeights, iteration: int) -> bool:
        """Write to the tag's file, or else to the numbered file. Return whether either succeeded."""
        tag_path, previous_path = self.layout.get_weights_path(tag), self.paths_by_tag.get(tag)
        self._failed_writes.pop(tag, None)
        for path in dict.fromkeys((tag_path, self.layout.get_weights_path(iteration))):
            try:
                write_weights(path, self.graph, layer_weights, self.make_header(iteration))
            except OSError as error:
                warn_unwritable(path, error)
                if isinstance(tag, str):
                    self._failed_writes.setdefault(tag, (layer_weights, iteration, error))
                continue
            self.paths_by_tag[tag] = path
            if path != tag_path:
                logger.warning(f"the {tag} weights are in {path} instead")
            elif isinstance(tag, str):
                self._stale_tags.discard(tag)
            if previous_path and previous_path not in (tag_path, *self.paths_by_tag.values()):
                _delete_file(previous_path)
            return True
        return False

    def _prepare_write(self) -> None:
        """Raise if another run has written to the directory, and delete the stale files of an overwritten run."""
        checksums = {self._compute_last_checksum() or self._last_checksum, self._last_checksum}
        if (
            len(checksums) > 1 and _UNREADABLE_CHECKSUM not in checksums
        ):  # file locks do not propagate across a cloud drive
            raise self._make_in_use_error()
        self._stale_tags = {tag for tag in self._stale_tags if not _delete_file(self.layout.get_weights_path(tag))}

    def _make_in_use_error(self) -> DarknetError:
        return DarknetError(
            f"is in use by another run of {self.name}", self.directory, hint="name another with --backup"
        )

    def _compute_last_checksum(self) -> int | None:
        """Checksum both ends of NAME_last.weights. Its mtime is unreliable, because cloud drives change it."""
        path = self.layout.get_weights_path("last")
        if not os.path.isfile(path):
            return None
        with suppress(OSError), open(path, "rb") as file:  # on Windows, another program can deny reading too
            first_block = file.read(4096)
            file.seek(max(0, os.fstat(file.fileno()).st_size - 4096))
            return zlib.crc32(first_block + file.read())
        return _UNREADABLE_CHECKSUM

    def _find_state(self, weights_path: Path, layer_weights: LayerWeights) -> Checkpoint | None:
        """Return the weights with their state, if their directory has a state file with a matching checksum."""
        state_paths = BackupLayout(weights_path.parent, self.name).list_states()
        states = (read_state(path, layer_weights, iteration) for iteration, path in state_paths.items())
        return next(filter(None, states), None)

    def _contains_weights(self, weights_path: PathLike) -> bool:
        return any(path.samefile(weights_path) for path in self.layout.list_weights())


def find_resumed_dialect(cfg: Path, weights_path: Path) -> str | None:
    """Return the dialect of the run that wrote this checkpoint, or None unless darknet_py wrote it for `cfg`."""
    state_paths = BackupLayout(weights_path.parent, cfg.stem).list_states()
    if not (is_checkpoint_name(cfg, weights_path, RESUMABLE_TAGS) and state_paths):
        return None
    version = read_header(weights_path).version
    return next(
        (name for name, dialect in DIALECTS.items() if version in (dialect.version, dialect.letterbox_version)), None
    )


def _delete_file(path: Path) -> bool:
    """Delete a file, ignoring OSError, and return whether it no longer exists."""
    with suppress(OSError):
        path.unlink()
    return not os.path.exists(path)


def _format_indices(graph: Graph, indices: tuple[int, ...]) -> str:
    weighted_indices = [layer.index for layer in graph.layers if layer.parameter_count]
    if len(indices) > 2 and list(indices) == weighted_indices[-len(indices) :]:
        return f"{indices[0]} to {indices[-1]}"
    return ", ".join(map(str, indices))
