"""Run several live sources together: batch their newest frames, and show them as a grid."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple

import numpy as np

from darknet_py.errors import DarknetError
from darknet_py.inference.batches import ErrorHandler, ItemResult
from darknet_py.utils.opencv import cv2
from darknet_py.viz.grid import make_image_grid

from .decoder import Decoder
from .live import FrameOptions, LiveFrame, LiveReader
from .result import Result
from .sources import Source
from .status import LiveStatus

_POLL_SECONDS, _JOIN_TIMEOUT_SECONDS = 0.1, 2.0
_GRID_SIZE, _MAX_GRID_FPS = (1280, 720), 30
OpenOutputs = Callable[[Source, Decoder], AbstractContextManager[Callable[[ItemResult], Result]]]
DrawResult = Callable[[Result], np.ndarray]


class Camera(ExitStack):
    """The outputs and status of one live source, from its first frame until it ends."""

    def __init__(self, reader: LiveReader, open_outputs: OpenOutputs) -> None:
        super().__init__()
        self.source, self.deadline = reader.source, reader.options.compute_deadline()
        self._reader = reader
        self._process_frame = self.enter_context(open_outputs(reader.source, reader.decoder))
        self.status = LiveStatus(reader.source)
        self.callback(self.status.close)
        self.result: Result | None = None
        self._tile: np.ndarray | None = None
        self.callback(self._release_images)

    def process_result(self, frame: LiveFrame, item_result: ItemResult) -> Result:
        """Track, save and record the detections of `frame`."""
        self.result, self._tile = self._process_frame(item_result), None
        self.status.record_result(self.result, frame.arrival_time, self._reader.dropped_frame_count)
        return self.result

    def draw_frame(self, draw_result: DrawResult) -> np.ndarray:
        """Return the latest frame with its detections drawn."""
        assert self.result
        return draw_result(self.result)

    def render_tile(self, draw_result: DrawResult, width: int, height: int) -> np.ndarray:
        """Return the latest drawn frame, letterboxed to (height, width, 3)."""
        if self._tile is None or self._tile.shape[:2] != (height, width):
            image = self.draw_frame(draw_result)
            scale = min(width / image.shape[1], height / image.shape[0])
            size = max(1, int(scale * image.shape[1])), max(1, int(scale * image.shape[0]))
            left, top = (width - size[0]) // 2, (height - size[1]) // 2
            self._tile = np.zeros((height, width, 3), np.uint8)
            self._tile[top : top + size[1], left : left + size[0]] = cv2.resize(
                image, size, interpolation=cv2.INTER_AREA
            )
        return self._tile

    def _release_images(self) -> None:
        """Free the last frame, since the group's exit stack references this object until the run ends."""
        self.result = self._tile = None


class CameraFrame(NamedTuple):
    """One element of a batch."""

    camera: Camera
    frame: LiveFrame
    image: np.ndarray  # (H, W, 3) BGR, upright


class CameraGroup(ExitStack):
    """The readers of a run's cameras, pipes and URLs. None is opened before the first call of `read_batches`."""

    def __init__(
        self,
        sources: Sequence[Source],
        options: FrameOptions,
        batch_size: int,
        thread_count: int,
        open_outputs: OpenOutputs,
        on_error: ErrorHandler,
    ) -> None:
        super().__init__()
        self._batch_size, self._open_outputs, self._on_error = batch_size, open_outputs, on_error
        self._condition = threading.Condition()
        self.readers = [LiveReader(source, options, self._condition, len(sources) == 1) for source in sources]
        self._unstarted_readers = deque(self.readers)
        self._running_readers: list[LiveReader] = []  # the least recently served comes first
        self._cameras: dict[LiveReader, Camera] = {}
        self._next_start_time = self._next_render_time = 0.0
        self._pool = self.enter_context(ThreadPoolExecutor(thread_count))
        self.callback(self._stop_readers)

    def read_batches(self, probed_reader: LiveReader | None = None) -> Iterator[list[CameraFrame]]:
        """Yield batches of the newest frames, with at most one per source, and an empty one after each poll timeout.

        End when `probed_reader` has determined whether its URL is a file or, if it is None, when all sources end.
        """

        def is_done() -> bool:
            if probed_reader:
                return not probed_reader.is_probing
            return not (self._running_readers or self._unstarted_readers)

        def has_update() -> bool:
            return is_done() or any(reader.frame or reader.has_ended for reader in self._running_readers)

        while True:
            self._remove_ended_readers()
            self._start_readers()
            if is_done():
                return
            with self._condition:
                self._condition.wait_for(has_update, _POLL_SECONDS)
                frames = self._take_frames()
            yield self._build_batch(frames)
            for camera in self._cameras.values():
                camera.status.refresh()

    def render_view(self, draw_result: DrawResult) -> np.ndarray | None:
        """Return the only camera's drawn frame or a grid of all, or None if no update is due."""
        cameras = [self._cameras[reader] for reader in self.readers if reader in self._cameras]
        if len(cameras) == 1:
            return cameras[0].draw_frame(draw_result)
        if not cameras or time.monotonic() < self._next_render_time:
            return None
        self._next_render_time = time.monotonic() + 1 / _MAX_GRID_FPS
        width, height = (length // math.ceil(math.sqrt(len(cameras))) for length in _GRID_SIZE)
        tiles = [camera.render_tile(draw_result, width, height) for camera in cameras]
        return make_image_grid(tiles, [camera.status.format_caption() for camera in cameras])

    def _start_readers(self) -> None:
        """Open URLs one at a time, since a list may name thousands of files, but wait at most one poll for each."""
        while self._unstarted_readers and (
            time.monotonic() >= self._next_start_time or not any(reader.is_probing for reader in self._running_readers)
        ):
            reader, self._next_start_time = self._unstarted_readers.popleft(), time.monotonic() + _POLL_SECONDS
            reader.thread.start()
            self._running_readers.append(reader)

    def _take_frames(self) -> dict[LiveReader, LiveFrame]:
        """Empty up to `batch_size` buffers, in round-robin order. The caller holds the condition's lock."""
        frames: dict[LiveReader, LiveFrame] = {}
        for reader in self._running_readers:
            if reader.frame and len(frames) < self._batch_size:
                frames[reader], reader.frame = reader.frame, None
        self._running_readers.sort(key=lambda reader: reader in frames)
        self._condition.notify_all()
        return frames

    def _build_batch(self, frames: dict[LiveReader, LiveFrame]) -> list[CameraFrame]:
        """Convert the frames to images, and open the outputs of each source that has its first one."""
        batch, futures = [], [self._pool.submit(frame.to_image) for frame in frames.values()]
        for (reader, frame), future in zip(frames.items(), futures):
            try:
                image = future.result()
            except DarknetError as error:
                reader.close(error)
                continue
            if reader not in self._cameras:
                self._cameras[reader] = self.enter_context(Camera(reader, self._open_outputs))
            batch.append(CameraFrame(self._cameras[reader], frame, image))
        return batch

    def _remove_ended_readers(self) -> None:
        """Finalize the outputs of each source that has ended or passed its deadline, and report its error."""
        for reader in list(self._running_readers):
            camera = self._cameras.get(reader)
            if camera and time.monotonic() >= camera.deadline:
                reader.close(reader.error)
            if reader.has_ended and not reader.frame:
                self._running_readers.remove(reader)
                if camera:
                    self._cameras.pop(reader).close()
                if isinstance(reader.error, DarknetError | OSError):
                    self._on_error(reader.error)
                elif reader.error:
                    raise reader.error

    def _stop_readers(self) -> None:
        live_readers = [reader for reader in self.readers if reader.thread.is_alive()]
        for reader in live_readers:
            reader.close()
        deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
        for reader in live_readers:
            reader.thread.join(max(0, deadline - time.monotonic()))
