"""A detection job over many files: sharded among processes in chunks, and resumable after a stop.

Each finished chunk is one file in the cache. Its path is a digest of the model, the options and its input files'
stamps, so stale results are never found, and processes need no lock and no coordination to share the cache.
"""

import hashlib
import io
import itertools
import json
import logging
import os
import shutil
import struct
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import astuple, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import __version__
from .distributed import DistributedContext
from .errors import DarknetError, format_error
from .inference.detections import Detections
from .inference.predictor import Predictor
from .model import Model
from .types import PathLike
from .utils.files import write_atomically
from .utils.paths import get_cache_directory

logger = logging.getLogger(__name__)
CHUNK_SIZE = 32  # images; a multiple of each backend's batch size, so batches do not depend on the process count
_FORMAT_VERSION = 1
# File index, frame (0 for an image), time, seconds, width, height, box count, and the four arrays' dtype characters.
_ENTRY_HEADER = struct.Struct("<qqddqqq4s")
_MAX_CHUNK_BYTES = 256 << 20
_MAX_STORED_BOXES = 10_000  # in one image; an untrained head gives far more, and would fill the disk
_EXPIRY_SECONDS = 30 * 24 * 3600


class Entry(NamedTuple):
    """The detections of one image or video frame of a job."""

    file_index: int
    detections: Detections
    frame: int | None = None
    time: float | None = None
    seconds: float = 0.0
    output_paths: Sequence[PathLike] = ()  # the files saved for it; if one changes, its chunk runs again


ChunkRunner = Callable[[list[range]], Generator[Entry]]  # from chunks of file indices to their entries, in order


def split_into_chunks(start: int, stop: int) -> list[range]:
    """Split the file indices from `start` to `stop` into ranges of CHUNK_SIZE."""
    return [range(index, min(index + CHUNK_SIZE, stop)) for index in range(start, stop, CHUNK_SIZE)]


class Job:
    """One process's part of a job. Rank r runs every `world_size`-th chunk, from index r."""

    def __init__(
        self,
        model: Predictor,
        context: DistributedContext,
        paths: Sequence[PathLike],
        chunks: Sequence[range],
        options: object,
    ) -> None:
        """Check that all ranks have the same job. The repr of `options` must cover all that changes a result."""
        self._names, self._context, self._paths, self._chunks = model.names, context, paths, chunks
        self._parent_id = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._directory: Path | None = None
        self._is_writable = True
        if len(chunks) < 2 and context.world_size == 1:
            return
        digest = _compute_digest(itertools.chain((_FORMAT_VERSION, _compute_model_digest(model), options), paths))
        if len(set(self.all_gather(digest))) > 1:
            hint = "give each machine the same version, command and files, under the same paths"
            raise DarknetError("the processes differ in their model, options or list of files", hint=hint)
        self._directory = get_cache_directory("jobs") / _compute_digest((digest, os.getcwd()))

    def run_shard(
        self, run_chunks: ChunkRunner, get_error_count: Callable[[], int] = lambda: 0
    ) -> Generator[Iterable[Entry]]:
        """Yield the entries of each of this rank's chunks, stored or computed. Exhaust each before the next.

        A chunk is not stored if one of its files has no entry, or if `get_error_count` rises during its video.
        """
        chunks = self._chunks[self._context.rank :: self._context.world_size]
        chunk_paths = list(map(self._locate_chunk, chunks))
        is_stored = [_read_chunk(path) is not None for path in chunk_paths]
        if stored_count := sum(self.all_gather(sum(map(len, itertools.compress(chunks, is_stored))))):
            logger.info(f"Resuming: {stored_count:,} of {len(self._paths):,} files are done")
        with closing(run_chunks([chunk for chunk, stored in zip(chunks, is_stored) if not stored])) as entries:
            lookahead: list[Entry] = []
            for chunk, path, stored in zip(chunks, chunk_paths, is_stored):
                if self._parent_id and self._parent_id != os.getppid():  # a killed torchrun cannot stop its workers
                    raise DarknetError("torchrun has exited", hint="run the command again to resume")
                if not stored:
                    yield self._store_entries(_take_chunk(entries, lookahead, chunk), chunk, path, get_error_count)
                elif (data := _read_chunk(path)) is not None:
                    yield _decode_entries(data, self._names)
                else:  # a concurrent run of the same job has finished, and removed the file
                    yield run_chunks([chunk])

    def gather_entries(self, shard: Iterator[Iterable[Entry]]) -> Generator[Entry]:
        """Yield all ranks' entries in file order on rank 0, and none elsewhere. `shard` is from `run_shard`."""
        for _ in range(0, len(self._chunks), self._context.world_size):
            entries, data = next(shard, ()), b""
            if self._context.is_main_process:
                yield from entries
            else:
                data = b"".join(map(_encode_entry, entries))
            gathered_data = self.all_gather(data)
            if self._context.is_main_process:
                yield from _decode_entries(b"".join(gathered_data), self._names)
        next(shard, None)  # finishes `run_chunks`, and starts a shard that has no chunk

    def all_gather[T](self, value: T) -> list[T]:
        """Return every rank's `value`, or raise DarknetError if a rank has exited."""
        try:
            return self._context.all_gather(value)
        except RuntimeError:
            raise DarknetError("another process has stopped", hint="run the command again to resume") from None

    def remove_progress(self) -> None:
        """Remove this job's chunks once all ranks have finished, and those of jobs abandoned for 30 days."""
        if self._directory:
            shutil.rmtree(self._directory, ignore_errors=True)
            with suppress(OSError):
                for directory in self._directory.parent.iterdir():
                    if time.time() - directory.stat().st_mtime > _EXPIRY_SECONDS:
                        shutil.rmtree(directory)

    def _locate_chunk(self, chunk: range) -> Path | None:
        """Return the path for the results of the chunk's files as they are now, or None if they cannot be stored."""
        if self._directory is None or not all(stamps := [_read_stamp(self._paths[index]) for index in chunk]):
            return None
        return self._directory / _compute_digest((chunk, stamps))

    def _store_entries(
        self, entries: Iterable[Entry], chunk: range, path: Path | None, get_error_count: Callable[[], int]
    ) -> Generator[Entry]:
        """Yield `entries` as they come, and then write them to `path` if the chunk is complete."""
        data, missing_indices, output_paths = bytearray(), set(chunk), set[PathLike]()
        video_error_count = None
        for entry in entries:
            if len(entry.detections) > _MAX_STORED_BOXES or len(data) > _MAX_CHUNK_BYTES:
                path = None
            if path:
                data += _encode_entry(entry)
                missing_indices.discard(entry.file_index)
                output_paths.update(entry.output_paths)
            if entry.frame is not None and video_error_count is None:
                video_error_count = get_error_count()
            yield entry
        if path and self._is_writable and not missing_indices and video_error_count in (None, get_error_count()):
            try:
                _write_chunk(path, data, output_paths)
            except OSError as error:
                logger.warning(f"progress is not saved ({format_error(error)}); set XDG_CACHE_HOME to keep it")
                self._is_writable = False


def _take_chunk(entries: Iterator[Entry], lookahead: list[Entry], chunk: range) -> Generator[Entry]:
    """Yield the next entries that belong to `chunk`. The first that does not is left in `lookahead`."""
    while entry := lookahead.pop() if lookahead else next(entries, None):
        if entry.file_index not in chunk:
            lookahead.append(entry)
            return
        yield entry


def _compute_digest(values: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(ascii(value).encode() + b"\n")
    return digest.hexdigest()[:32]


def _compute_model_digest(model: Predictor) -> str:
    """Digest the weights in memory, since training may have replaced their file after it was loaded."""
    info = replace(model.info, path=Path(), dialect_reason="")
    settings = __version__, model.names, model.precision, model.device.partition(":")[0], info
    if not isinstance(model, Model):
        with open(model.info.path, "rb") as file:
            return _compute_digest((settings, hashlib.file_digest(file, "sha256").digest()))
    weights_digest = hashlib.sha256()
    for tensors in model.get_layer_weights().values():
        for values in tensors.values():
            weights_digest.update(np.ascontiguousarray(values).data)
    layers = [(type(layer), astuple(layer)) for layer in model.graph.layers]
    return _compute_digest((settings, weights_digest.digest(), layers))


def _read_stamp(path: PathLike) -> list[int] | None:
    """Return a file's size, mtime and ctime, or None. The ctime reveals a copy that preserved the mtime."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _write_chunk(path: Path, data: bytes | bytearray, output_paths: Iterable[PathLike]) -> None:
    """Write a line of JSON with the digest of `data` and the output files' stamps, and then `data`."""
    stamps = {os.fspath(output_path): _read_stamp(output_path) for output_path in output_paths}
    header = json.dumps({"sha256": hashlib.sha256(data).hexdigest(), "outputs": stamps})
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(f"{header}\n".encode() + data)


def _read_chunk(path: Path | None) -> bytes | None:
    """Return a chunk's encoded entries, or None if its file is missing or damaged or an output file has changed."""
    if path:
        with suppress(OSError, ValueError):
            line, _, data = path.read_bytes().partition(b"\n")
            match json.loads(line):
                case {"sha256": digest, "outputs": dict(stamps)} if digest == hashlib.sha256(data).hexdigest():
                    return data if all(_read_stamp(name) == stamp for name, stamp in stamps.items()) else None
    return None


def _encode_entry(entry: Entry) -> bytes:
    detections = entry.detections
    columns = [detections.xyxy, detections.confidence, detections.class_id]
    columns += [] if detections.tracker_id is None else [detections.tracker_id]
    dtype_codes = "".join(column.dtype.char for column in columns).encode()
    fields = entry.file_index, entry.frame or 0, entry.time or 0, entry.seconds, *detections.size, len(detections)
    return _ENTRY_HEADER.pack(*fields, dtype_codes) + b"".join(column.tobytes() for column in columns)


def _decode_entries(data: bytes, names: Sequence[str]) -> Generator[Entry]:
    stream = io.BytesIO(data)
    while header := stream.read(_ENTRY_HEADER.size):
        file_index, frame, timestamp, seconds, width, height, box_count, dtype_codes = _ENTRY_HEADER.unpack(header)
        shapes = (box_count, 4), box_count, box_count, box_count
        columns = [np.empty(shape, code) for shape, code in zip(shapes, dtype_codes.rstrip(b"\0").decode())]
        for column in columns if box_count else ():
            stream.readinto(column.data)
        xyxy, confidence, class_id, *tracker_id = columns
        detections = Detections(xyxy, confidence, class_id, names, (width, height), *tracker_id)
        yield Entry(file_index, detections, frame or None, timestamp if frame else None, seconds)
