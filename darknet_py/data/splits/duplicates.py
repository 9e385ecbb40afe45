"""Find the duplicates of an image: renamed, resized or compressed again.

Thumbnails that are nearly equal give the candidates, and a comparison at a higher resolution confirms each pair.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darknet_py.errors import DarknetError
from darknet_py.ops.image_io import MAX_DECODE_THREADS, read_grayscale
from darknet_py.types import Size
from darknet_py.utils.opencv import cv2
from darknet_py.utils.prefetch import count_usable_cores, prefetch_map
from darknet_py.utils.progress import create_progress_bar

THUMBNAIL_SIZE = 16  # width and height in pixels
MAX_COMPARISON_SIZE = 256  # maximum width and height in pixels when a pair is confirmed
MIN_CONTRAST = 8  # in gray levels; below it, only identical files are duplicates
SORT_COUNT = 24  # random orders of the thumbnails
NEIGHBOR_COUNT = 3  # neighbors compared with a thumbnail in each order; also its maximum of rejected candidates


class Fingerprint(NamedTuple):
    """The properties by which an image's duplicates are identified."""

    image: Path
    size: Size
    byte_count: int
    digest: bytes
    thumbnail: bytes


def compute_fingerprints(images: Sequence[Path], title: str) -> Iterator[Fingerprint | DarknetError | OSError]:
    """Decode each image. One that cannot be read gives its error."""
    with closing(prefetch_map(compute_fingerprint, images, min(count_usable_cores(), MAX_DECODE_THREADS))) as results:
        yield from create_progress_bar(results, title, len(images))


def compute_digest(image: Path) -> bytes:
    """Return the SHA-256 digest of an image file."""
    return hashlib.sha256(image.read_bytes()).digest()


def group_duplicates(fingerprints: Sequence[Fingerprint]) -> list[list[int]]:
    """Return the indices of `fingerprints`, with one list for each distinct image."""
    first_index_by_digest: dict[bytes, int] = {}
    parents = [
        first_index_by_digest.setdefault(fingerprint.digest, index) for index, fingerprint in enumerate(fingerprints)
    ]

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    distinct, mismatch_counts = list(first_index_by_digest.values()), Counter[int]()
    for pair in find_similar_pairs([fingerprints[index].thumbnail for index in distinct]):
        a, b = (distinct[index] for index in pair)
        # Frames of a fixed camera are all candidates, so the comparisons for each are limited.
        if find_root(a) != find_root(b) and max(mismatch_counts[a], mismatch_counts[b]) < NEIGHBOR_COUNT:
            if _is_same_image(fingerprints[a], fingerprints[b]):
                parents[find_root(b)] = find_root(a)
            else:
                mismatch_counts.update((a, b))
    groups: dict[int, list[int]] = {}
    for index in range(len(fingerprints)):
        groups.setdefault(find_root(index), []).append(index)
    return list(groups.values())


def compute_fingerprint(image: Path) -> Fingerprint | DarknetError | OSError:
    """Return the fingerprint of `image`, or the error that reading it raised."""
    try:
        gray = read_grayscale(image)
        thumbnail = cv2.pyrDown(
            cv2.resize(gray, (2 * THUMBNAIL_SIZE, 2 * THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)
        )
        height, width = gray.shape
        return Fingerprint(image, (width, height), image.stat().st_size, compute_digest(image), thumbnail.tobytes())
    except (DarknetError, OSError) as error:
        return error.with_traceback(None)  # the traceback would keep the file's bytes in memory


def find_similar_pairs(thumbnails: Sequence[bytes]) -> list[tuple[int, int]]:
    """Return the index pairs of nearly equal thumbnails, the closest first, in O(n log n).

    When sorted by a coarsely quantized subset of their pixels, a thumbnail and its duplicate are usually adjacent.
    """
    cells = np.frombuffer(b"".join(thumbnails), np.uint8).reshape(-1, THUMBNAIL_SIZE * THUMBNAIL_SIZE)
    contrast = np.ptp(cells, axis=1)
    usable, rng = np.flatnonzero(contrast >= MIN_CONTRAST), np.random.default_rng(0)
    distances: dict[tuple[int, int], int] = {}
    for step in np.geomspace(8, 64, SORT_COUNT if len(usable) > 1 else 0):
        chosen = cells[:, rng.choice(THUMBNAIL_SIZE * THUMBNAIL_SIZE, 32, replace=False)][usable]
        keys = (chosen / np.float32(step) + rng.random(32, np.float32)).astype(np.uint8, order="C")
        order = usable[np.argsort(keys.view("S32")[:, 0], kind="stable")]
        rows = cells[order]
        for offset in range(1, min(NEIGHBOR_COUNT + 1, len(order))):
            differences = cv2.absdiff(rows[:-offset], rows[offset:])
            match_indices = np.flatnonzero(differences.max(1) <= _get_tolerance(contrast[order[offset:]]))
            pairs = np.sort(np.column_stack((order[match_indices], order[match_indices + offset]))).tolist()
            distances.update(zip(map(tuple, pairs), differences[match_indices].sum(1).tolist()))
    return sorted(distances, key=distances.__getitem__)


def is_near_duplicate(first: bytes, second: bytes) -> bool:
    """Return whether two thumbnails are nearly equal."""
    a, b = (np.frombuffer(thumbnail, np.uint8) for thumbnail in (first, second))
    return bool(cv2.absdiff(a, b).max() <= _get_tolerance(np.ptp(a)))


def is_similar_scene(first: bytes, second: bytes) -> bool:
    """Return whether two thumbnails show the same scene, as neighboring frames do.

    Most of their gradients then have the same sign; for unrelated images, about half do.
    """
    pair = np.frombuffer(first + second, np.uint8).reshape(2, THUMBNAIL_SIZE, THUMBNAIL_SIZE).astype(int)
    signs = np.hstack([np.sign(np.diff(pair, axis=axis)).prod(0).ravel() for axis in (1, 2)])
    return bool((signs > 0).sum() > max(3 * (signs < 0).sum(), len(signs) // 10))


def _get_tolerance(contrast: np.ndarray | np.integer) -> np.ndarray | np.integer:
    """Return the tolerance in gray levels. Resizing without smoothing errs in proportion to the contrast."""
    return 3 + contrast // 12


def _is_same_image(first: Fingerprint, second: Fingerprint) -> bool:
    """Return whether two images differ only at shared edges, so that neither has an object that the other lacks."""
    size = [min(max(min(lengths) // 2, 1), MAX_COMPARISON_SIZE) for lengths in zip(first.size, second.size)]
    a, b = (
        cv2.blur(cv2.resize(read_grayscale(fingerprint.image), size, interpolation=cv2.INTER_AREA), (3, 3))
        for fingerprint in (first, second)
    )
    edges = [cv2.morphologyEx(image, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8)) for image in (a, b)]
    return bool((cv2.absdiff(a, b) <= 12 + np.minimum(*edges) // 2).all())
