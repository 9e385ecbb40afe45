"""The split that each image had in earlier projects, and how the image is identified in a new one.

A project only links to its images, which may since have been moved, renamed, exported again or removed.
So its .sides file stores a checksum and a thumbnail of each, and of the images of all earlier projects.
"""

import json
import logging
import os
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from darknet_py.data.datafile import DataFile
from darknet_py.data.dataset import SPLITS
from darknet_py.data.path_resolver import ImagePathResolver
from darknet_py.errors import DarknetError
from darknet_py.layout import ProjectLayout
from darknet_py.utils import limits
from darknet_py.utils.files import iterate_lines, read_text
from darknet_py.utils.progress import create_progress_bar

from .duplicates import (
    THUMBNAIL_SIZE,
    Fingerprint,
    compute_digest,
    compute_fingerprint,
    find_similar_pairs,
    is_near_duplicate,
)

logger = logging.getLogger(__name__)


class SplitRecord(NamedTuple):
    """One line of a .sides file."""

    split: str
    image: Path
    digest: bytes = b""  # both are empty for an image that is in a list but not in the .sides file
    thumbnail: bytes = b""


def format_records(records: Iterable[SplitRecord]) -> Iterator[str]:
    """Yield the lines of a .sides file."""
    for split, image, checksum, thumbnail in records:
        yield json.dumps([split, image.as_posix(), checksum.hex(), b64encode(thumbnail).decode()])


def read_records(data_path: Path) -> dict[Path, list[SplitRecord]]:
    """Read the .sides file beside a .data file, if there is one, and group its records by image path."""
    path = ProjectLayout.from_file(data_path).split_records_path
    records = defaultdict(list)
    for line_number, line in iterate_lines(read_text(path, limits.MAX_TEXT_BYTES) if path.is_file() else ""):
        try:
            split, image, checksum, thumbnail = json.loads(line)
            record = SplitRecord(split, path.parent / image, bytes.fromhex(checksum), b64decode(thumbnail))
        except (ValueError, TypeError, RecursionError):
            record = None
        if not record or record.split not in SPLITS or len(record.thumbnail) != THUMBNAIL_SIZE**2:
            raise DarknetError("is damaged", path, line_number, "restore the file, or remove this line")
        records[record.image].append(record)
    return records


def find_replaced_images(
    project: DataFile, images: Sequence[Path], fingerprints: Iterable[Fingerprint] = ()
) -> Iterator[DarknetError]:
    """Yield an error for each linked image whose pixels changed after `init` wrote its labels.

    A thumbnail cannot tell an edited copy from another frame of a fixed camera, so it must be identical.
    Images that are among `fingerprints` are not read again.
    """
    records = {os.path.abspath(image): group[0] for image, group in read_records(project.path).items()}
    recorded_digests = {record.digest for record in records.values()}
    by_path = {fingerprint.image: fingerprint for fingerprint in fingerprints}
    for image in create_progress_bar(images, "checking links") if records else ():
        record = records.get(os.path.abspath(image))
        cached_fingerprint = by_path.get(image)
        if not record or record.digest == (cached_fingerprint.digest if cached_fingerprint else compute_digest(image)):
            continue
        if not isinstance(current := cached_fingerprint or compute_fingerprint(image), Fingerprint):
            continue
        if current.digest in recorded_digests or current.thumbnail != record.thumbnail:
            hint = "run `darknet-py init` on the data set again, with --from this project"
            yield DarknetError("changed after `init`, so its labels may be those of another image", image, hint=hint)


def read_history(project: DataFile) -> list[SplitRecord]:
    """Return the records of a project and its predecessors. Its lists take precedence, as a user may edit them."""
    records = read_records(project.path)
    listed_splits: dict[Path, str] = {}
    for split in filter(project.has_key, reversed(SPLITS)):
        lines = iterate_lines(read_text(project.resolve_file(split), limits.MAX_TEXT_BYTES))  # a link may be broken
        listed_splits |= {project.path.parent / line: split for _, line in lines}
    history = [SplitRecord(split, image) for image, split in listed_splits.items() if image not in records]
    for image, group in records.items():
        history += [record._replace(split=listed_splits.get(image, record.split)) for record in group]
    return [record._replace(image=record.image.resolve()) for record in history]


def match_records(history: Sequence[SplitRecord], fingerprints: Sequence[Fingerprint]) -> list[int | None]:
    """Return each record's index in `fingerprints`: by its digest, or else by its thumbnail and its name."""
    by_digest = {fingerprint.digest: index for index, fingerprint in reversed(list(enumerate(fingerprints)))}
    by_path = {fingerprint.image: index for index, fingerprint in enumerate(fingerprints)}
    matches = [by_digest.get(record.digest) if record.digest else by_path.get(record.image) for record in history]
    unmatched = [row for row, index in enumerate(matches) if index is None]
    if not unmatched:
        return matches
    matched_digests = {fingerprints[index].digest for index in matches if index is not None}
    available = {index for index, fingerprint in enumerate(fingerprints) if fingerprint.digest not in matched_digests}
    by_name = _match_by_name([history[row] for row in unmatched], fingerprints, available)

    def accept_matches(pairs: Iterable[tuple[int, int]]) -> None:
        for row, index in pairs:
            if matches[row] is None and index in available:
                matches[row] = index
                available.discard(index)

    name_matches = [(row, by_name[history[row]]) for row in unmatched if history[row] in by_name]
    # The frames of a fixed camera all have similar thumbnails, so one that also has the name comes first.
    accept_matches(
        (row, index)
        for row, index in name_matches
        if history[row].thumbnail and is_near_duplicate(history[row].thumbnail, fingerprints[index].thumbnail)
    )
    rows = [row for row in unmatched if matches[row] is None and history[row].thumbnail]
    indices = sorted(available)
    thumbnails = [history[row].thumbnail for row in rows] + [fingerprints[index].thumbnail for index in indices]
    accept_matches((rows[a], indices[b - len(rows)]) for a, b in find_similar_pairs(thumbnails) if a < len(rows) <= b)
    accept_matches(name_matches)
    if missing := [history[row].image for row in unmatched if matches[row] is None]:
        logger.warning(f"{len(missing):,} images of earlier projects are missing and have no match: {missing[0]}")
    return matches


def _match_by_name(
    records: Sequence[SplitRecord], fingerprints: Sequence[Fingerprint], available: Collection[int]
) -> dict[SplitRecord, int]:
    indices = {str(fingerprints[index].image): index for index in available}
    resolver = ImagePathResolver(indices)
    matches = {}
    for record in records:
        try:
            if name := resolver.find_image(str(record.image)):
                matches[record] = indices[name]
        except DarknetError:  # an ambiguous name matters only if the record has no thumbnail
            if not record.thumbnail:
                raise
    return matches
