"""Run a model on images, videos and cameras, in batches, with reading and saving in the background."""

import itertools
import logging
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from darknet_py.distributed import require_single_process
from darknet_py.errors import DarknetError
from darknet_py.inference.batches import ItemResult
from darknet_py.inference.detections import Detections
from darknet_py.inference.options import (
    DEFAULT_HIER,
    DEFAULT_NMS,
    DEFAULT_THRESH,
    DEFAULT_TILE_OVERLAP,
    ClassFilter,
    DetectionOptions,
    Thresholds,
)
from darknet_py.inference.postprocess import resolve_thresholds
from darknet_py.inference.predictor import Predictor
from darknet_py.types import Fitting, PathLike, Size
from darknet_py.utils.prefetch import PrefetchDepth, prefetch_map
from darknet_py.utils.progress import create_progress_bar
from darknet_py.utils.signals import stop_on_signals

from .cameras import CameraGroup
from .decoder import Decoder
from .file_job import run_file_job
from .live import RECONNECT_SECONDS, FrameOptions, LiveReader
from .outputs import OutputWriter
from .result import InputErrorCollector, Result, collect_without_images
from .sources import Source, find_sources
from .status import open_video_bar
from .tracker import Tracker, import_trackers, lower_thresholds
from .video import read_video
from .window import open_window

logger = logging.getLogger(__name__)
SourceLike = PathLike | int
_IMAGE_SEQUENCE_FPS = 25.0  # assumed for tracking in a directory of frames


class _Item(NamedTuple):
    """The payload of one image or frame in the batch loop."""

    source: Source
    image: str | np.ndarray  # an image's path, or a frame
    frame_number: int | None = None
    timestamp: float | None = None


def detect_sources(
    model: Predictor,
    sources: SourceLike | Source | Iterable[SourceLike | Source],
    out: PathLike | None = None,
    *,
    draw: bool = True,
    labels: bool = False,
    crops: bool = False,
    font: PathLike | None = None,
    show: bool = False,
    tile: int | Size | None = None,
    overlap: float = DEFAULT_TILE_OVERLAP,
    track: bool = False,
    every: int = 1,
    seconds: float | None = None,
    drop: bool = True,
    reconnect: float = RECONNECT_SECONDS,
    stream: bool = False,
    thresh: Thresholds = DEFAULT_THRESH,
    nms: float = DEFAULT_NMS,
    classes: ClassFilter = None,
    agnostic: bool | None = None,
    hier: float | None = DEFAULT_HIER,
    fitting: Fitting | None = None,
    pixel_nms: bool = False,
    batch: int | None = None,
    resume: bool = False,
) -> Generator[Result]:
    """Detect objects in images, videos, cameras and streams, and optionally save or show the results.

    With `out` or `show`, the work is done when the call returns. With neither, with `stream`, or for a camera
    or a stream, it is done as the results are iterated. Files are processed in order. Live sources run together,
    so their results are interleaved.

    Args:
        model: A model or a loaded export.
        sources: One or more files, directories, glob patterns, .txt lists, camera numbers or stream URLs.
        out: The output directory; or, for one input, an image or video file.
        draw: Save the images and videos with their boxes drawn.
        labels: Save a dataset of unmarked images and YOLO labels.
        crops: Save each object's pixels.
        font: A .ttf or .otf file for the drawn class names.
        show: Open a window.
        tile: As for `Model.detect`.
        overlap: As for `detect_tiled`.
        track: Give each object of a video a `tracker_id`.
        every: Process only every n-th frame of a video.
        seconds: End each video after running for this long.
        drop: Take a live source's newest frame, and drop those that were not reached in time.
        reconnect: How many seconds to keep retrying a live source that fails.
        stream: Yield each result as it is computed, even with `out` or `show`.
        thresh: As for `Model.detect`.
        nms: As for `Model.detect`.
        classes: As for `Model.detect`.
        agnostic: As for `Model.detect`. The default is the value of `track`.
        hier: As for `Model.detect`.
        fitting: As for `Model.detect`.
        pixel_nms: As for `Model.detect`.
        batch: The number of images or frames in one forward pass. The default is `model.batch_size`.
        resume: Run files as the command does: save progress, continue a stopped call, and divide the files among
            the processes of `torchrun`, of which rank 0 gets all results. It implies `stream`.

    Returns:
        A generator of one `Result` for each image and frame.

    Raises:
        DarknetError: An option is invalid, or an output would replace an input. Among several inputs, one that
            cannot be read is logged and skipped, and this error follows the last result.
        OSError: A path does not exist.
    """
    agnostic = track if agnostic is None else agnostic
    options = DetectionOptions(thresh, nms, classes, agnostic, hier, fitting, pixel_nms, batch)
    locations: list[Any] = [sources] if isinstance(sources, str | os.PathLike | int | Source) else list(sources)
    inputs = locations if all(isinstance(source, Source) for source in locations) else find_sources(locations)
    class_ids = np.flatnonzero(resolve_thresholds(options, model.names) < 1).tolist() if labels else None
    outputs, input_errors = (
        OutputWriter(out, inputs, model.names, draw, labels, crops, font, class_ids),
        InputErrorCollector(len(inputs)),
    )
    frame_options = FrameOptions(every, seconds, drop, reconnect)
    if every > 1 and all(source.source_type == "image" for source in inputs):
        raise DarknetError(f"every={every} skips a video's frames, but there are only images")
    run = SourceRun(model, outputs, input_errors, options, frame_options, tile, overlap, track, show)
    if resume and not show and not any(source.is_live for source in inputs):
        output_options = out and os.fspath(out), draw, labels, crops, font and os.fspath(font)
        return run_file_job(run, inputs, (options, output_options, tile, overlap, track, every, seconds))
    if resume:
        require_single_process("a window or a live source")
    if stream or resume:
        return run.iterate_results([inputs])
    if (out is not None or show) and not any(source.is_live for source in inputs):
        with stop_on_signals(), closing(run.iterate_results([inputs], raise_if_skipped=False)) as results:
            return _replay_results(collect_without_images(results), input_errors)

    def iterate_on_demand() -> Generator[Result]:
        unused_warning.detach()
        yield from run.iterate_results([inputs])

    results = iterate_on_demand()
    unused_warning = weakref.finalize(results, logger.warning, "detect_sources did nothing: iterate its results")
    return results


def _replay_results(results: Iterable[Result], input_errors: InputErrorCollector) -> Generator[Result]:
    """Yield `results`, and then raise if any input failed."""
    yield from results
    input_errors.raise_if_failed()


@dataclass
class SourceRun:
    """The stages between sources and their saved results. `detect_sources` documents the options."""

    model: Predictor
    outputs: OutputWriter
    input_errors: InputErrorCollector
    options: DetectionOptions
    frame_options: FrameOptions = field(default_factory=FrameOptions)
    tile: int | Size | None = None
    overlap: float = DEFAULT_TILE_OVERLAP
    track: bool = False
    show: bool = False

    def __post_init__(self) -> None:
        if self.track:
            import_trackers()
        options = lower_thresholds(self.options) if self.track else self.options
        self._task = self.model.create_tiled_task(options, self.tile, self.overlap)
        self._batch_size = self.options.batch or (1 if self.show else self._task.batch_size)
        self._thread_count = self._task.decode_thread_count
        self._queue_depth = PrefetchDepth(self._thread_count, self._batch_size)
        self._is_stopped = False  # by a key press in the window

    def iterate_results(
        self, source_lists: Iterable[Sequence[Source]], raise_if_skipped: bool = True
    ) -> Generator[Result]:
        """Yield the results of each list of sources in turn. A list is finished before the next is requested."""
        with (
            open_window() if self.show else nullcontext() as self._show_image,
            closing(self._list_streams(source_lists)) as streams,
        ):
            while not self._is_stopped and (stream := next(streams, None)):
                with stream as results:
                    yield from results
        if raise_if_skipped:
            self.input_errors.raise_if_failed()

    def _list_streams(
        self, source_lists: Iterable[Sequence[Source]]
    ) -> Generator[AbstractContextManager[Iterable[Result]]]:
        """Yield a context manager of results for each video, each run of consecutive images, and the live sources."""
        for sources in source_lists:
            live_sources = [source for source in sources if source.is_live]
            file_count = len(sources) - len(live_sources)
            with CameraGroup(
                live_sources,
                self.frame_options,
                self.options.batch or self._task.batch_size,
                self._thread_count,
                self._open_camera,
                self.input_errors.add_error,
            ) as cameras:
                readers = iter(cameras.readers)
                with create_progress_bar(None, "files", file_count, "file", disable=file_count < 2 or None) as bar:
                    for (is_image, _), group in itertools.groupby(sources, self._get_group_key):
                        if is_image:
                            yield self._open_images(list(group), bar.update)
                            continue
                        for source in group:
                            if not source.is_live:
                                yield self._open_video(source)
                                bar.update()
                                continue
                            yield closing(self._run_cameras(cameras, reader := next(readers)))
                            if reader.is_file:
                                yield self._open_video(source, reader.file_decoder)
                yield closing(self._run_cameras(cameras))

    def _get_group_key(self, source: Source) -> tuple[bool, str]:
        """Group consecutive images. For tracking, each directory of them is one video."""
        return source.source_type == "image", os.path.dirname(source.location) if self.track else ""

    @contextmanager
    def _open_images(self, sources: Sequence[Source], on_result: Callable[[], object]) -> Iterator[Iterable[Result]]:
        def count_result(result: Result) -> Result:
            on_result()
            return result

        items = (_Item(source, source.location) for source in sources)
        with self._run_items(items, _IMAGE_SEQUENCE_FPS, prefetch=len(sources) > 1) as results:
            yield self._attach_window(map(count_result, results))

    @contextmanager
    def _open_video(self, source: Source, decoder: Decoder | None = None) -> Iterator[Iterable[Result]]:
        def record_result(result: Result) -> Result:
            record_frame(result)
            update_bar(result)
            return result

        with ExitStack() as stack:
            try:
                video = stack.enter_context(
                    read_video(source, self.frame_options, self._thread_count, self._batch_size, decoder)
                )
            except (DarknetError, OSError) as error:
                self.input_errors.add_error(error)
                yield ()
                return
            record_frame = stack.enter_context(
                self.outputs.open_recording(source, video.fps, video.pixel_aspect_ratio, self._queue_depth)
            )
            update_bar = stack.enter_context(open_video_bar(source, video.frame_count))
            items = (_Item(source, image, frame_number, timestamp) for frame_number, timestamp, image in video.frames)
            with self._run_items(items, video.fps, prefetch=self._batch_size > 1) as results:
                yield self._attach_window(map(record_result, results))
        if video.error:
            self.input_errors.add_error(video.error)

    @contextmanager
    def _open_camera(self, source: Source, decoder: Decoder) -> Iterator[Callable[[ItemResult], Result]]:
        """Yield a function that tracks, saves and records one frame of a live source."""

        def process_frame(item_result: ItemResult[_Item, Detections]) -> Result:
            result = self.outputs.save(self._build_result(tracker, item_result))
            record_frame(result)
            return result

        fps = decoder.fps / self.frame_options.every
        tracker = self._create_tracker(fps)
        with self.outputs.open_recording(
            source, fps, decoder.pixel_aspect_ratio, self._queue_depth, is_live=True
        ) as record_frame:
            yield process_frame

    def _run_cameras(self, cameras: CameraGroup, probed_reader: LiveReader | None = None) -> Generator[Result]:
        """Yield the live sources' results until `probed_reader` has opened its source or, without it, until all end."""
        for batch in cameras.read_batches(probed_reader):
            items = [_Item(camera.source, image, frame.frame_number, frame.time) for camera, frame, image in batch]
            item_results = self._detect_items(items, len(items), prefetch=False)
            for (camera, frame, _), item_result in zip(batch, item_results, strict=True):
                yield camera.process_result(frame, item_result)
            view = cameras.render_view(self.outputs.draw_result) if self.show else None
            if view is not None and not self._update_window(view, wait=False):
                return cameras.close()

    @contextmanager
    def _run_items(self, items: Iterable[_Item], fps: float, prefetch: bool) -> Iterator[Iterable[Result]]:
        """Detect, track and save. Leaving the block waits for the threads that do so."""
        with closing(self._detect_items(items, self._batch_size, prefetch)) as item_results:
            results = map(partial(self._build_result, self._create_tracker(fps)), item_results)
            if not self.outputs.has_output:
                yield results
            else:
                with closing(prefetch_map(self.outputs.save, results, self._thread_count, self._queue_depth)) as saved:
                    yield saved

    def _create_tracker(self, fps: float) -> Tracker | None:
        return Tracker(self.model.names, self.options, fps) if self.track else None

    def _attach_window(self, results: Iterable[Result]) -> Iterable[Result]:
        return self._show_results(results) if self.show else results

    def _show_results(self, results: Iterable[Result]) -> Iterator[Result]:
        """Yield each result and then show it, until the user stops the run."""
        for result in results:
            yield result
            if not self._update_window(self.outputs.draw_result(result), wait=result.frame is None):
                return

    def _update_window(self, image: np.ndarray, wait: bool) -> bool:
        """Show `image`, and return whether the run continues."""
        self._is_stopped = self._show_image is not None and not self._show_image(image, wait)
        return not self._is_stopped

    def _detect_items(
        self, items: Iterable[_Item], batch_size: int, prefetch: bool
    ) -> Generator[ItemResult[_Item, Detections]]:
        task = replace(self._task, batch_size=batch_size)
        return task.run_batches(items, _get_image, prefetch=prefetch, on_error=self.input_errors.add_error)

    def _build_result(self, tracker: Tracker | None, item_result: ItemResult[_Item, Detections]) -> Result:
        item, image, detections, seconds = item_result
        self._queue_depth.record_image_size(image.nbytes)
        detections = tracker.update(detections, item.timestamp) if tracker else detections
        return Result(item.source, item.frame_number, item.timestamp, detections, seconds, image)


def _get_image(item: _Item) -> str | np.ndarray:
    return item.image
