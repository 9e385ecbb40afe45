"""Infer from file names which images have a common source: a photo that was augmented, or a video."""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from darknet_py.data import manifest
from darknet_py.data.path_resolver import strip_upload_hash

from .duplicates import is_similar_scene

MIN_SEQUENCE_LENGTH = 10  # of numbered files that count as a video by their content alone
_ROBOFLOW_SUFFIX = re.compile(r"(?:[._](?:jpe?g|png|bmp|webp|tiff?))*[._]rf[._][0-9a-z]{16,}$")
_AUGMENTATION_SUFFIX = re.compile(r"[ _-](?:aug(?:mented)?|[hv]?flip(?:ped)?|rot(?:ated?)?|tile)(?:[_-]?\d+)*$")
_NUMBERED_NAME = re.compile(r"(.*?)(?<!\d)(\d{1,18})\)?")
_FRAME_PREFIX = re.compile(r"(.*?)(?:(?<![a-z])frame|[._](?:mp4|avi|mov|mkv|webm))[ _#.-]*")


class ImageSource(NamedTuple):
    """A photo or a video, and the image's position in it."""

    name: str  # independent of the data set's location
    directory: str = ""  # distinguishes videos whose frames have only generic names
    frame_index: int | None = None  # None for a photo


def find_sources(thumbnails: Mapping[Path, bytes]) -> dict[Path, ImageSource]:
    """Return the source of each image whose name reveals one. `thumbnails` maps all images to theirs.

    Numbered files are frames if their names say so, or if most of them show the same scene as the previous one.
    """
    stems = {image: _strip_derivation_suffixes(image.stem.casefold()) for image in thumbnails}
    photo_names = {stem for image, stem in stems.items() if stem != image.stem.casefold()}
    sources = {image: ImageSource(stem) for image, stem in stems.items() if stem in photo_names}
    sequences: dict[tuple[Path, str], dict[Path, int]] = defaultdict(dict)
    for image, stem in stems.items():
        if match := _NUMBERED_NAME.fullmatch(strip_upload_hash(stem)):
            sequences[image.parent, match[1]][image] = int(match[2])
    for (directory, prefix), frame_indices in sequences.items():
        match = _FRAME_PREFIX.fullmatch(prefix)
        frames = {frame_index: thumbnails[image] for image, frame_index in frame_indices.items()}
        if match and match[1]:
            video = ImageSource(prefix)
        elif match or (not prefix and _is_extracted_video(directory)) or _is_continuous(frames):
            video = ImageSource(f"{directory.name}/{prefix}", str(directory))
        else:
            continue
        sources |= {image: video._replace(frame_index=index) for image, index in frame_indices.items()}
    return sources


def _strip_derivation_suffixes(stem: str) -> str:
    while (stripped := _AUGMENTATION_SUFFIX.sub("", _ROBOFLOW_SUFFIX.sub("", stem))) not in (stem, ""):
        stem = stripped
    return stem


def _is_extracted_video(directory: Path) -> bool:
    """Return whether `directory` is the `images/VIDEO` of an output directory of `detect --labels`."""
    images_directory = next((parent for parent in directory.parents if parent.name == "images"), None)
    return bool(images_directory and (images_directory.parent / manifest.MANIFEST_NAME).is_file())


def _is_continuous(frames: Mapping[int, bytes]) -> bool:
    if len(frames) < MIN_SEQUENCE_LENGTH:
        return False
    pairs = pairwise(frames[index] for index in sorted(frames))
    return sum(is_similar_scene(first, second) for first, second in pairs) > 0.75 * len(frames)
