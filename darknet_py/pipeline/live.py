"""Read a camera, stream or pipe in a background thread, so that a slow model never lags behind it."""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from darknet_py.errors import DarknetError

from .decoder import DecodedFrame, Decoder, open_decoder
from .sources import Source

logger = logging.getLogger(__name__)
RECONNECT_SECONDS = 60.0
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.1, 2.0
_MAX_PACING_SECONDS = 2.0  # a longer delay before a frame is a timestamp discontinuity


class LiveFrame(NamedTuple):
    """A buffered frame. Its color conversion is deferred, since most frames may be dropped."""

    frame_number: int  # from 1
    time: float  # seconds since the first frame
    arrival_time: float  # by `time.monotonic`
    to_image: Callable[[], np.ndarray]


@dataclass(frozen=True)
class FrameOptions:
    """The selection of a video's frames. `detect_sources` documents the fields."""

    every: int = 1
    seconds: float | None = None
    drop: bool = True
    reconnect: float = RECONNECT_SECONDS

    def __post_init__(self) -> None:
        if not isinstance(self.every, int) or self.every < 1:
            raise DarknetError(f"every={self.every} is not an integer of 1 or more")
        if not self.reconnect >= 0:
            raise DarknetError(f"reconnect={self.reconnect} is not 0 or more seconds")

    def compute_deadline(self) -> float:
        """Return the `time.monotonic` value at which to stop a video that starts now."""
        return float("inf") if self.seconds is None else time.monotonic() + self.seconds


class LiveReader:
    """A thread that opens a source and, if it is live, fills a one-frame buffer and reconnects.

    `condition` is shared by all readers of a run. It guards `frame`, and is notified of every change of state.
    """

    decoder: Decoder  # of the current connection

    def __init__(
        self, source: Source, options: FrameOptions, condition: threading.Condition, keeps_file_open: bool
    ) -> None:
        self.source, self.options = source, options
        self.frame: LiveFrame | None = None
        self.dropped_frame_count = 0
        self.is_probing = source.source_type == "stream"  # only the response shows whether a URL is live
        self.is_file, self.has_ended = False, False
        self.file_decoder: Decoder | None = None  # set if `keeps_file_open`; the caller must close it
        self.error: Exception | None = None
        self.thread = threading.Thread(target=self._run_thread, daemon=True)
        self._condition, self._closed, self._keeps_file_open = condition, threading.Event(), keeps_file_open
        self._is_pipe = source.source_type == "pipe"
        self._open_decoder = partial(open_decoder, source, 1)

    def close(self, error: Exception | None = None) -> None:
        """End the source now. A thread that is blocked on the network exits at its read timeout."""
        with self._condition:
            self.frame, self.error, self.has_ended = None, error, True
            self._closed.set()
            self._condition.notify_all()

    def _run_thread(self) -> None:
        try:
            self.decoder = self._open_decoder()
            if self.decoder.is_live:
                with self._condition:
                    self.is_probing = False
                    self._condition.notify_all()
                self._publish_frames()
            else:
                self.is_file = True
                if self._keeps_file_open:
                    self.file_decoder = self.decoder
                else:  # the server might time out an idle connection while earlier files are processed
                    self.decoder.close()
        except Exception as error:
            if not self._closed.is_set():
                self.error = error
        finally:
            with self._condition:
                self.is_probing, self.has_ended = False, True
                self._condition.notify_all()

    def _publish_frames(self) -> None:
        """Publish numbered frames until the source ends or the reader is closed."""
        start_time = None
        with closing(self._decode_with_reconnection()) as frames:
            for count, frame in enumerate(frames):
                now = time.monotonic()
                start_time = now if start_time is None else start_time
                index, timestamp = (frame.index, frame.time) if self._is_pipe else (count, now - start_time)
                if index % self.options.every == 0:
                    self._publish_frame(LiveFrame(index + 1, timestamp, now, frame.to_image))
                if self._closed.is_set():
                    return
        if start_time is None:
            raise DarknetError("has no frame that can be decoded", str(self.source))
        if self._is_pipe and (corruption := self.decoder.describe_corruption()):
            raise DarknetError(f"is corrupt or truncated: {corruption}", str(self.source))

    def _decode_with_reconnection(self) -> Generator[DecodedFrame]:
        """Yield the frames of successive connections. Yield nothing if the first has no frame."""
        frames = self._start_decoding()
        while frames:
            try:
                yield from self._pace_frames(frames) if self.decoder.is_playlist else frames
            finally:
                self.decoder.close()
                if not self._is_pipe and (corruption := self.decoder.describe_corruption()):
                    logger.warning(f"{self.source}: {corruption}")
            frames = self._reconnect()

    def _start_decoding(self) -> Iterator[DecodedFrame] | None:
        """Return the decoder's frames, or close it and return None if it has none."""
        frames = self.decoder.decode_frames()
        if first_frame := next(frames, None):
            return itertools.chain([first_frame], frames)
        self.decoder.close()
        return None

    def _pace_frames(self, frames: Iterator[DecodedFrame]) -> Iterator[DecodedFrame]:
        """Delay each frame until its timestamp. HLS delivers seconds of video at once."""
        start_time = time.monotonic()
        for frame in frames:
            delay = start_time + frame.time - time.monotonic()
            if delay > _MAX_PACING_SECONDS:
                start_time -= delay
            else:
                self._closed.wait(delay)
            yield frame

    def _publish_frame(self, frame: LiveFrame) -> None:
        """Replace the buffered frame, or wait until it is consumed if no frame may be dropped."""
        with self._condition:
            if self._is_pipe or not self.options.drop:
                self._condition.wait_for(lambda: not self.frame)
            if not self._closed.is_set():
                self.dropped_frame_count += self.frame is not None
                self.frame = frame
                self._condition.notify_all()

    def _reconnect(self) -> Iterator[DecodedFrame] | None:
        """Return the frames of a new connection, or None if the source has ended."""
        if self._is_pipe or not self.options.reconnect or self._closed.is_set():
            return None
        logger.warning(f"{self.source}: the connection ended; reconnecting")
        start_time, backoff, checksum = time.monotonic(), _MIN_BACKOFF_SECONDS, self.decoder.replay_checksum
        while not self._closed.wait(backoff):
            with suppress(DarknetError):
                self.decoder = self._open_decoder()
                if frames := self._start_decoding():
                    if checksum is not None and checksum == self.decoder.replay_checksum:
                        logger.info(f"{self.source}: restarts with the same data, so it is a file and has ended")
                        self.decoder.close()
                        return None
                    logger.info(f"{self.source}: reconnected after {time.monotonic() - start_time:.1f} seconds")
                    return frames
            if time.monotonic() - start_time > self.options.reconnect:
                message = f"has sent no frame for {self.options.reconnect:g} seconds"
                raise DarknetError(message, str(self.source), hint="--reconnect inf retries without a timeout")
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)
        return None
