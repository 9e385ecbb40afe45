"""The result for one image or frame, and the collection of input errors."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from darknet_py.errors import DarknetError, format_error
from darknet_py.inference.detections import Detections
from darknet_py.ops.image_io import read_image

from .sources import Source
from .video import ImageFrame, read_video

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    """The detections of one image, or of one frame of a video."""

    source: Source
    frame: int | None  # counted from 1, skipped frames included; None for an image
    time: float | None  # seconds since the first frame; None for an image
    found: Detections
    seconds: float  # detection time; a batch's time is divided evenly among its images
    _pixels: np.ndarray | Callable[[], np.ndarray] = field(repr=False)

    @property
    def pixels(self) -> np.ndarray:
        """(H, W, 3) BGR, as read."""
        return self._pixels() if callable(self._pixels) else self._pixels


def collect_without_images(results: Iterable[Result]) -> list[Result]:
    """Collect the results without their images, to save memory. `Result.pixels` reloads an image on access."""
    reloader = ImageReloader()
    return [replace(result, _pixels=partial(reloader.load_image, result.source, result.frame)) for result in results]


class ImageReloader:
    """Loader that keeps one video open, so that sequential frame access decodes it once."""

    def __init__(self) -> None:
        self._source: Source | None = None
        self._frames: Iterator[ImageFrame] = iter(())
        self._current_frame: ImageFrame | None = None

    def load_image(self, source: Source, frame_number: int | None) -> np.ndarray:
        """Return frame `frame_number` (from 1) of `source`, or the image itself for None, as (H, W, 3) BGR."""
        if frame_number is None:
            return read_image(source.location)
        if source != self._source or not self._current_frame or self._current_frame.frame_number > frame_number:
            self._source, self._frames, self._current_frame = source, _iterate_frames(source), None
        while not self._current_frame or self._current_frame.frame_number < frame_number:
            self._current_frame = next(self._frames, None)
            if not self._current_frame:
                raise DarknetError(f"no longer has a frame {frame_number}", str(source))
        return self._current_frame.image


def _iterate_frames(source: Source) -> Iterator[ImageFrame]:
    with read_video(source, prefetch_depth=0) as video:
        yield from video.frames


class InputErrorCollector:
    """Counter of unreadable inputs. Each is logged at once, and the run fails after the others are processed."""

    def __init__(self, input_count: int | None = None) -> None:
        self.is_single_input, self.error_count = input_count == 1, 0

    def add_error(self, error: Exception) -> None:
        """Log and count `error`, or raise it if the run has only one input."""
        if self.is_single_input:
            raise error
        logger.error(format_error(error))
        self.error_count += 1

    def raise_if_failed(self) -> None:
        """Raise DarknetError if any input failed."""
        if self.error_count:
            raise DarknetError(f"{self.error_count:,} of the inputs failed, as named above; the others are done")
