"""Expand files, directories, patterns, lists, camera indices and URLs into the sources of a run."""

import errno
import glob
import itertools
import logging
import os
import re
import secrets
import time
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal

from darknet_py.data.datafile import IMAGE_SUFFIXES, read_image_list
from darknet_py.data.manifest import OutputManifest
from darknet_py.errors import DarknetError, redact_urls
from darknet_py.types import PathLike
from darknet_py.utils import limits
from darknet_py.utils.files import iterate_lines, read_text
from darknet_py.utils.names import make_unique_name
from darknet_py.utils.paths import resolve_path, walk_files

logger = logging.getLogger(__name__)
PREDICTIONS_FILENAME = "predictions.jpg"  # Darknet's name for the drawn image
_VIDEO_EXTENSIONS = """
    mp4 m4v f4v mov qt 3gp 3g2 lrv avi divx mkv webm mpg mpeg mpe m1v m2v mpv vob ts mts m2ts m2t tod wmv asf flv
    ogv ogm rm rmvb mxf dv nut gif apng y4m ivf obu dav 264 h264 avc 265 h265 hevc 266 h266 vvc mjpeg mjpg
"""
VIDEO_SUFFIXES = tuple(f".{extension}" for extension in _VIDEO_EXTENSIONS.split())
# Image formats that may be unsupported are included, so that they raise an error and are not ignored.
MEDIA_SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, ".heic", ".heif", ".jp2", ".jxl")
# Files that usually accompany images. Any other ignored file in a directory is reported.
_SIDECAR_SUFFIXES = ("", ".txt", ".xml", ".json", ".csv", ".yaml", ".yml", ".names", ".data", ".md", ".db", ".ini")
_FRAME_NUMBER_PATTERN = re.compile(r"%[0-9]*d")
_URL_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+://")
SourceType = Literal["image", "video", "camera", "stream", "pipe"]
_MAX_NAME_BYTES = 251  # with a suffix, the limit of common file systems


@dataclass(frozen=True, repr=False)
class Source:
    """One input: an image, video, camera, stream or named pipe."""

    location: str  # a path, a camera index or a URL
    source_type: SourceType
    name: str = ""  # of its results: a relative path without a suffix, unique in the run
    url_suffix: str = ""  # such as `#2`, if the run has other URLs that are equal to this one after redaction

    @property
    def is_live(self) -> bool:
        """Whether the source may be endless. For a URL, only its decoder can tell."""
        return self.source_type in ("camera", "stream", "pipe")

    def __str__(self) -> str:
        """Return the location, without a URL's credentials and parameters."""
        if self.source_type == "stream":
            return redact_urls(re.sub(r"\s", "%20", self.location)) + self.url_suffix
        return f"camera {self.location}" if self.source_type == "camera" else self.location

    def __repr__(self) -> str:
        return f"<Source {self}>"


def parse_source(location: PathLike | int) -> Source:
    """Classify a location as a source. A file named `0` takes precedence over camera 0."""
    text = str(location) if isinstance(location, int) else os.fspath(location)
    camera = re.fullmatch(r"(?:/dev/video)?([0-9]{1,3})", text)
    if camera and (isinstance(location, int) or not (os.path.isfile(text) or os.path.isdir(text))):
        return Source(camera[1], "camera")
    return _parse_path_or_url(text)


def find_sources(locations: Iterable[PathLike | int]) -> list[Source]:
    """Expand directories recursively, and patterns and .txt lists, excluding hidden files and earlier results.

    Names are relative to the files' common directory, so `a/1.jpg` and `b/1.jpg` do not collide.
    """
    sources: list[Source] = []
    directories: set[str] = set()
    parsed_sources = list(map(parse_source, locations))
    image_paths = [source.location for source in parsed_sources if source.location.lower().endswith(IMAGE_SUFFIXES)]
    label_paths = {
        f"{os.path.splitext(image_path)[0]}.txt" for image_path in image_paths
    }  # a shell's `photos/*` names these too
    label_paths |= {os.path.join(os.path.dirname(image_path), "classes.txt") for image_path in image_paths}
    for source in (source for source in parsed_sources if source.location not in label_paths):
        paths, directory = _expand_location(source.location) if not source.is_live else ([], None)
        sources += [source] if source.is_live else map(_parse_path_or_url, paths)
        local_paths = itertools.filterfalse(_URL_SCHEME.match, paths)
        directories.update({directory} if directory is not None else map(os.path.dirname, local_paths))
    sources = _disambiguate_urls(sources)
    levels = zip(*(Path(os.path.abspath(directory)).parts for directory in directories))
    common_depth = sum(1 for _ in itertools.takewhile(lambda names: len(set(names)) == 1, levels))
    name_counts: dict[str, int] = {}
    for index, source in enumerate(sources):
        if source.is_live:  # the random part separates processes that start in the same second
            name = f"{source.source_type}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        else:
            name = "/".join(Path(os.path.splitext(os.path.abspath(source.location))[0]).parts[common_depth or 1 :])
        sources[index] = replace(source, name=truncate_name(make_unique_name(name, name_counts, "-"), _MAX_NAME_BYTES))
    return sources


def truncate_name(name: str, max_bytes: int) -> str:
    """Truncate the last path component to `max_bytes`, appending a checksum that keeps it unique."""
    directory, slash, basename = name.rpartition("/")
    if len(encoded := os.fsencode(basename)) <= max_bytes:
        return name
    return f"{directory}{slash}{encoded[: max_bytes - 9].decode(errors='ignore')}-{zlib.crc32(encoded):08x}"


def _disambiguate_urls(sources: list[Source]) -> list[Source]:
    """Add a suffix to the URLs that redaction makes equal, such as `?channel=1` and `?channel=2`."""
    total_counts = Counter(str(source) for source in sources if source.source_type == "stream")
    counters = {url: itertools.count(1) for url, count in total_counts.items() if count > 1}
    return [
        replace(source, url_suffix=f"#{next(counters[str(source)])}") if str(source) in counters else source
        for source in sources
    ]


def _read_source_list(path: str) -> list[str]:
    """Return the paths and URLs of a list file. A list with a URL may have comment lines, which start with `#`."""
    lines = [(index, line.strip("\"'")) for index, line in iterate_lines(read_text(path, limits.MAX_TEXT_BYTES))]
    if not any(_URL_SCHEME.match(line) for _, line in lines):
        return list(map(str, read_image_list(path)))
    return [
        line if _URL_SCHEME.match(line) else str(resolve_path(line, Path(path), line_number))
        for line_number, line in lines
        if not line.startswith("#")
    ]


def _is_image_sequence(path: str) -> bool:
    """Return whether `path` is a printf pattern of numbered images, such as `f%04d.jpg`."""
    is_pattern = path.lower().endswith(IMAGE_SUFFIXES) and _FRAME_NUMBER_PATTERN.search(os.path.basename(path))
    return bool(is_pattern) and not os.path.exists(path)


def _parse_path_or_url(path: str) -> Source:
    """Classify a URL as a stream, and a path by its suffix."""
    if _URL_SCHEME.match(path):
        return Source(path, "stream")
    if _is_image_sequence(path):
        return Source(path, "video")
    if not path.lower().endswith(VIDEO_SUFFIXES):
        return Source(path, "image")
    return Source(path, "pipe" if os.path.exists(path) and Path(path).is_fifo() else "video")


def _expand_location(location: str) -> tuple[list[str], str | None]:
    """Return the matching paths, and the directory that was searched or None."""
    if os.path.isdir(location):
        errors: list[OSError] = []  # an unreadable directory is reported later, as a failed input
        directory, candidate_paths = (
            location,
            [*walk_files(location, errors.append), *(error.filename for error in errors)],
        )
    elif os.path.exists(location) or _is_image_sequence(location):
        return _read_source_list(location) if location.lower().endswith(".txt") else [location], None
    elif glob.escape(location) != location:
        pattern = os.path.expanduser(location)
        literal_parts = itertools.takewhile(lambda part: glob.escape(part) == part, Path(pattern).parts)
        directory, candidate_paths = str(Path(*literal_parts)), glob.glob(pattern, recursive=True)
    else:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), location)
    media_paths = list(filter(_is_input, candidate_paths))
    ignored_paths = sorted(
        path for path in {*candidate_paths} - {*media_paths} if Path(path).suffix.lower() not in _SIDECAR_SUFFIXES
    )
    if ignored_paths:
        suffixes = " ".join(sorted({Path(path).suffix for path in ignored_paths})[:10])
        logger.warning(f"{location}: ignored {len(ignored_paths):,} files with no image or video suffix ({suffixes})")
    paths = sorted(_exclude_results(media_paths, directory), key=_get_natural_sort_key)
    if len(paths) < len(media_paths):
        logger.info(f"{location}: left out {len(media_paths) - len(paths):,} images and videos of an earlier run")
    if not paths:
        raise DarknetError("has no images or videos" if os.path.isdir(location) else "matches no images", location)
    return paths, directory


def _is_input(path: str) -> bool:
    """Return whether `path` is a media file, or an unreadable directory that must be reported."""
    return not os.access(path, os.R_OK) if os.path.isdir(path) else path.lower().endswith(MEDIA_SUFFIXES)


def _exclude_results(paths: list[str], root_directory: str) -> Iterator[str]:
    """Yield the paths that no earlier run wrote."""
    load_manifest = cache(lambda parts: OutputManifest(Path(root_directory, *parts)))
    for path in paths:
        parts = Path(os.path.relpath(path, root_directory)).parts
        matches = (
            load_manifest(parts[:depth]).is_unchanged_output("/".join(parts[depth:])) for depth in range(len(parts))
        )
        if parts[-1] != PREDICTIONS_FILENAME and not any(matches):
            yield path


def _get_natural_sort_key(path: str) -> list[str | int]:
    """Return a key that sorts frame2 before frame10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", path))]
