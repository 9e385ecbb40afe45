"""Save results: drawn images and videos, a labeled data set, and crops."""

import logging
import os
import re
import secrets
import time
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from fractions import Fraction
from pathlib import Path

import numpy as np

from darknet_py.data.datafile import IMAGE_SUFFIXES
from darknet_py.data.manifest import OutputManifest
from darknet_py.errors import DarknetError
from darknet_py.ops.image_io import encode_image, write_image
from darknet_py.types import PathLike
from darknet_py.utils.files import write_atomically
from darknet_py.utils.overwrite import IMAGE_FILE_TYPE, check_overwrite
from darknet_py.utils.prefetch import submit_in_background
from darknet_py.viz.draw import draw_detections
from darknet_py.viz.fonts import load_font

from .label_writer import PseudoLabelWriter
from .result import Result
from .sources import VIDEO_SUFFIXES, Source, truncate_name
from .video_writer import CODECS, VIDEO_FILE_TYPE, write_video

logger = logging.getLogger(__name__)
_NON_DIRECTORY_SUFFIXES = (".json", ".csv", ".txt", *VIDEO_SUFFIXES)
_MAX_CROP_NAME_BYTES = 240  # leaves room for the crop's number


class OutputWriter:
    """The destination of a run's results: none, one image or video file, or a directory."""

    def __init__(
        self,
        out: PathLike | None = None,
        sources: Sequence[Source] = (),
        names: Sequence[str] = (),
        draw: bool = True,
        labels: bool = False,
        crops: bool = False,
        font: PathLike | None = None,
        class_ids: Collection[int] | None = None,
    ) -> None:
        self.draw, self.crops, self.font = draw and out is not None, crops, font
        self.has_output, self.out = self.draw or labels or crops, Path(out or "")
        is_single_file = self.out.suffix.lower() in (*IMAGE_SUFFIXES, *CODECS) and not self.out.is_dir()
        if (labels or crops) and (is_single_file or out is None):
            raise DarknetError("labels and crops need an output directory", out)
        if is_single_file:
            if self.draw:
                _check_output_file(self.out, sources)
        elif self.out.is_file() or (self.out.suffix.lower() in _NON_DIRECTORY_SUFFIXES and not self.out.is_dir()):
            hint = "name a directory, a .jpg or an .mp4; --json and --csv print, so redirect them with >"
            raise DarknetError("cannot hold drawn images", out, hint=hint)
        if font is not None:
            load_font(os.fspath(font), 11)
        self._manifest: OutputManifest | None = None
        self._label_writer: PseudoLabelWriter | None = None
        self._has_dataset_images = False  # under images/
        self._old_crops = defaultdict[str, list[str]](list)
        if is_single_file or out is None or not self.has_output:
            return
        self._manifest = OutputManifest(out, (source.location for source in sources))
        self._label_writer = PseudoLabelWriter(self._manifest, sources, names, class_ids) if labels else None
        self._has_dataset_images = labels or bool(self._manifest.list_labeled_images())
        for name in self._manifest.recorded_stamps if crops else ():
            if match := re.fullmatch(r"crops/[^/]+/(.+)-[0-9]+\.jpg", name):
                self._old_crops[match[1]].append(name)

    def save(self, result: Result) -> Result:
        """Save a result, except for a video's drawn frame, which `open_recording` writes. Thread-safe."""
        name = _get_result_name(result)
        if self._label_writer:
            self._label_writer.save(name, result)
        if self.draw and result.frame is None:
            if self._manifest:
                self._manifest.write_file(
                    self._get_drawn_name(name), encode_image(f"{name}.jpg", self.draw_result(result))
                )
            else:
                write_image(self.out, self.draw_result(result))
        if self.crops and self._manifest:
            self._save_crops(self._manifest, truncate_name(name, _MAX_CROP_NAME_BYTES), result)
        return result

    def list_output_paths(self, result: Result) -> list[str]:
        """List the files in the output directory that may hold `result`, so that a resumed job can check them."""
        name, names = _get_result_name(result), list[str]()
        if self._label_writer:
            names += f"labels/{name}.txt", f"images/{name}.jpg", f"images/{name}.png"
        if self.draw:
            names.append(self._get_drawn_name(name) if result.frame is None else f"{result.source.name}.mp4")
        if self.crops:
            names += _list_crop_names(truncate_name(name, _MAX_CROP_NAME_BYTES), result)
        return [os.path.join(self.out, output_name) for output_name in names]

    def _get_drawn_name(self, name: str) -> str:
        prefix = "drawn/" if self._has_dataset_images and name.casefold().startswith("images/") else ""
        return f"{prefix}{name}.jpg"

    @contextmanager
    def open_recording(
        self,
        source: Source,
        fps: float,
        pixel_aspect_ratio: Fraction,
        get_queue_depth: Callable[[], int],
        is_live: bool = False,
    ) -> Iterator[Callable[[Result], None]]:
        """Yield a function that draws a frame and appends it to the video, in a background thread."""
        if not self.draw:
            yield lambda result: None
            return

        def write_result(result: Result) -> None:
            append_frame(self.draw_result(result), result.time)

        name, manifest = f"{source.name}.mp4", self._manifest
        path = manifest.check_replaceable(name) if manifest else self.out
        if is_live and manifest:  # the file's name does not identify the source
            logger.info(f"{source}: recording to {path}")
        with (
            keep_partial_on_interrupt(path, is_live) as output_path,
            manifest.record_on_exit(name, output_path) if manifest else nullcontext(),
            write_video(output_path, fps, is_live, pixel_aspect_ratio) as append_frame,
            submit_in_background(write_result, get_queue_depth) as submit_result,
        ):
            yield submit_result

    def draw_result(self, result: Result) -> np.ndarray:
        """Return the result's image with its detections drawn."""
        return draw_detections(result.pixels, result.found, font=self.font)

    def _save_crops(self, manifest: OutputManifest, name: str, result: Result) -> None:
        """Save each detection's pixels, replacing the earlier crops of this image."""
        for old_name in self._old_crops.pop(name, ()):  # an earlier run may have found more, or other classes
            manifest.remove_file(old_name)
        for crop_name, detection in zip(_list_crop_names(name, result), result.found):
            left, top, right, bottom = np.clip(detection.xyxy, 0, result.found.size * 2).round().astype(int)
            if (crop := result.pixels[top:bottom, left:right]).size:
                manifest.write_file(crop_name, encode_image(f"{name}.jpg", crop))


def _get_result_name(result: Result) -> str:
    return result.source.name + ("" if result.frame is None else f"/{result.frame:06}")


def _list_crop_names(name: str, result: Result) -> list[str]:
    """List each detection's file. The class id makes a directory unique, and avoids Windows's reserved names."""
    return [
        f"crops/{detection.class_id}-{_sanitize_class_name(detection.name)[:40]}/{name}-{crop_number}.jpg"
        for crop_number, detection in enumerate(result.found, 1)
    ]


@contextmanager
def keep_partial_on_interrupt(path: PathLike, is_live: bool) -> Iterator[Path]:
    """Yield the path to write to, such that an interrupt keeps a partial file but never loses an earlier one.

    If `is_live`, the output cannot be produced again. It is written in place, so that it survives a crash,
    and an earlier file is renamed. Other output is atomic, and is partial only if no file existed.
    """
    if is_live:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        _archive_file(Path(os.path.realpath(path)))
        yield Path(path)
        return
    interrupt = None
    with write_atomically(path) as temporary_path:
        try:
            yield temporary_path
        except (KeyboardInterrupt, GeneratorExit, BrokenPipeError) as error:
            if not temporary_path.stat().st_size:
                raise
            if os.path.isfile(path):
                logger.warning(f"{path}: stopped early, so the earlier file stays")
                raise
            logger.warning(f"{path}: stopped early; it holds the results so far")
            interrupt = error
    if interrupt:
        raise interrupt


def _archive_file(path: Path) -> None:
    """Rename the file at `path`, if it has content, by appending its modification time and a random suffix."""
    if path.is_file() and path.stat().st_size:
        timestamp = time.strftime("%Y%m%d-%H%M%S", time.localtime(path.stat().st_mtime))
        archive_path = path.rename(path.with_stem(f"{path.stem[:50]}-{timestamp}-{secrets.token_hex(3)}"))
        logger.info(f"{path}: the earlier file is now {archive_path.name}")


def _sanitize_class_name(text: str) -> str:
    """Replace everything but letters, combining marks and digits by `_`."""
    return "_".join(
        "".join(character if unicodedata.category(character)[0] in "LMN" else " " for character in text).split()
    )


def _check_output_file(out: Path, sources: Sequence[Source]) -> None:
    """Raise unless the single file `out` can hold the results of `sources` and may be replaced."""
    if len(sources) != 1:
        raise DarknetError(f"is one file, but there are {len(sources):,} inputs", out, hint="name a directory")
    is_video = out.suffix.lower() in CODECS
    check_overwrite(out, [sources[0].location], VIDEO_FILE_TYPE if is_video else IMAGE_FILE_TYPE)
    if (sources[0].source_type == "image") == is_video:
        hint = "use .jpg or .png for an image, and .mp4 or .avi for a video"
        raise DarknetError(f"cannot hold the result for {sources[0]}", out, hint=hint)
