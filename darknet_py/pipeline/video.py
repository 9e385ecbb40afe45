"""Read the frames of a video file, which may be at a URL."""

from __future__ import annotations

import itertools
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from darknet_py.errors import DarknetError
from darknet_py.utils.prefetch import QUEUE_BYTES, prefetch_map

from .decoder import Decoder, open_decoder
from .live import FrameOptions
from .sources import Source


class ImageFrame(NamedTuple):
    """One frame of a video."""

    frame_number: int  # from 1
    time: float  # seconds since the first frame
    image: np.ndarray  # (H, W, 3) BGR, upright


@dataclass
class Video:
    """An open video."""

    frames: Iterator[ImageFrame]  # at least one
    fps: float  # after skipping by `every`
    frame_count: int | None  # according to the header, after skipping by `every`
    pixel_aspect_ratio: Fraction = Fraction(1)  # a pixel's displayed width divided by its height
    # Set when `frames` is exhausted, if data was lost. It is not raised, so that the last batch is processed.
    error: DarknetError | None = None


@contextmanager
def read_video(
    source: Source,
    options: FrameOptions | None = None,
    thread_count: int = 1,
    prefetch_depth: int = 2,
    decoder: Decoder | None = None,
) -> Iterator[Video]:
    """Open a file, unless its `decoder` is given. `thread_count` threads decode up to `prefetch_depth` frames ahead."""
    options, decoder = options or FrameOptions(), decoder or open_decoder(source, thread_count)
    frame_count = decoder.frame_count and -(-decoder.frame_count // options.every)
    video = Video(iter(()), decoder.fps / options.every, frame_count)

    def read_frames() -> Generator[ImageFrame]:
        if (yield from _read_all_frames(decoder, options, prefetch_depth)):
            video.error = DarknetError(f"is corrupt or truncated: {decoder.describe_corruption()}", str(source))

    with closing(read_frames()) as frames:
        if (first_frame := next(frames, None)) is None:
            raise DarknetError("has no frame that can be decoded", str(source))
        video.frames, video.pixel_aspect_ratio = itertools.chain([first_frame], frames), decoder.pixel_aspect_ratio
        yield video


def _read_all_frames(decoder: Decoder, options: FrameOptions, prefetch_depth: int) -> Generator[ImageFrame, None, bool]:
    """Yield every selected frame, and close the decoder. Return whether it reached the end with data lost."""
    deadline = options.compute_deadline()
    frames: Generator[ImageFrame | None] = (
        ImageFrame(frame.index + 1, frame.time, frame.to_image())
        for frame in decoder.decode_frames()
        if frame.index % options.every == 0
    )
    with closing(decoder):
        frame = next(frames, None)
        if frame and prefetch_depth:
            prefetch_depth, decoded_frames = min(prefetch_depth, max(1, QUEUE_BYTES // frame.image.nbytes)), frames
            frames = prefetch_map(lambda _: next(decoded_frames, None), itertools.count(), depth=lambda: prefetch_depth)
        with closing(frames):
            while frame:
                yield frame
                if time.monotonic() >= deadline:
                    return False
                frame = next(frames, None)
    return decoder.describe_corruption() is not None
