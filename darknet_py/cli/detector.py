"""Darknet's `detector test` and `detector demo`."""

import argparse
import logging
import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, ClassVar, TextIO

from darknet_py import zoo
from darknet_py.cfg.dialect import ALEXEYAB, PJREDDIE
from darknet_py.data.datafile import IMAGE_SUFFIXES, read_data_file
from darknet_py.data.labels import get_label_path_candidates
from darknet_py.errors import DarknetError
from darknet_py.pipeline.sources import PREDICTIONS_FILENAME, Source, parse_source
from darknet_py.types import PathLike
from darknet_py.utils.files import write_atomically
from darknet_py.utils.overwrite import IMAGE_FILE_TYPE, JSON_ARRAY_FILE_TYPE, check_overwrite

from .arguments import Command, CommandParser, load_model
from .scripted import (
    add_darknet_file_arguments,
    add_detection_flags,
    add_display_flags,
    add_live_options,
    build_detection_options,
    extract_source_argument,
    format_timing_line,
    is_stdin_regular_file,
    run_prompt_loop,
)

if TYPE_CHECKING:
    from darknet_py.inference.detections import Detections
    from darknet_py.inference.predictor import Predictor

logger = logging.getLogger(__name__)
_THRESH_HELP = f"{ALEXEYAB.test_thresh} for the AlexeyAB fork, {PJREDDIE.test_thresh} for pjreddie's"


class DetectorTestCommand(Command):
    """Detect objects in an image, or in each path on standard input, and draw them in predictions.jpg.

    Example:
      darknet-py detector test my.data my.cfg my.weights -dont_show -ext_output -out result.json < list.txt
    """

    def add_arguments(self, parser: CommandParser) -> None:
        add_darknet_file_arguments(parser, "image")
        add_detection_flags(parser, _THRESH_HELP)
        add_display_flags(parser)
        add_test_flags(parser)
        parser.set_defaults(boxes=False)

    def run(self, args: Namespace) -> None:
        extract_source_argument(args)
        model = _load_model_with_data_names(args)
        run_detector_test(args, model, args.source, model.info.dialect.test_thresh)


class DetectorDemoCommand(Command):
    """Detect objects in a video, a stream or a camera's frames. Stop with Ctrl-C, or q in the window.

    Example:
      darknet-py detector demo my.data my.cfg my.weights in.mp4 -dont_show -out_filename out.mp4
    """

    ignored_flags: ClassVar = {"-out": "-out_filename saves the annotated video, and -json_file_output the objects"}
    refused_flags: ClassVar = {"-http_post_host": "read the objects from standard output, or use -json_file_output"}

    def add_arguments(self, parser: CommandParser) -> None:
        add_darknet_file_arguments(parser, "video")
        add_detection_flags(parser, _THRESH_HELP)
        add_display_flags(parser)
        parser.add_darknet_flag("-c", default=0, help="the camera index, if no video is given (0)")
        parser.add_darknet_flag("-out_filename", help="save the annotated video")
        parser.add_darknet_flag("-json_file_output", help="save the objects as JSON")
        parser.add_darknet_flag("-prefix", help="save each annotated frame as PREFIX_00000001.jpg and so on")
        parser.add_darknet_flag("-time_limit_sec", help="stop after N seconds; 0 disables the limit")
        add_live_options(parser)
        parser.add_darknet_flag("-benchmark", help="open no window, and print only the frame rates")
        parser.add_darknet_flag("-dontdraw_bbox", help=argparse.SUPPRESS)

    def run(self, args: Namespace) -> None:
        extract_source_argument(args)
        if args.dontdraw_bbox and (args.out_filename or args.prefix):
            raise DarknetError(
                "-dontdraw_bbox is not supported with -out_filename or -prefix", hint="both always draw the boxes"
            )
        if args.dontdraw_bbox:
            logger.warning("-dontdraw_bbox is ignored: a window always shows the boxes")
        from darknet_py.pipeline.video_writer import CODECS

        source = parse_source(args.c if args.source is None else args.source)
        source = source if source.is_live else Source(source.location, "video")
        if args.out_filename and (
            not args.out_filename.lower().endswith(tuple(CODECS)) or os.path.isdir(args.out_filename)
        ):
            raise DarknetError("does not name a video file", args.out_filename, hint="use the suffix .mp4 or .avi")
        _run_demo(args, _load_model_with_data_names(args), source)


def add_test_flags(parser: CommandParser) -> None:
    """Add -out and -save_labels."""
    parser.add_darknet_flag("-out", dest="darknet_out", help="a .json file of the objects; or the output image's name")
    parser.add_darknet_flag("-save_labels", help="write a label file beside each image that has none")


def run_detector_test(args: Namespace, model: "Predictor", image_path: str | None, default_thresh: float) -> None:
    """Run Darknet's `detector test` on `image_path`, or on each path on standard input if it is None."""
    from darknet_py.ops.image_io import write_image
    from darknet_py.pipeline.result import InputErrorCollector
    from darknet_py.pipeline.text_formats import build_darknet_record, format_darknet_lines
    from darknet_py.pipeline.window import has_window, open_window
    from darknet_py.viz.draw import draw_detections

    json_path, output_image_path = args.darknet_out, PREDICTIONS_FILENAME
    if json_path and not (model.info.dialect.out_is_json or json_path.endswith(".json")):
        output_image_path = json_path if json_path.lower().endswith(IMAGE_SUFFIXES) else f"{json_path}.jpg"
        json_path = None
    task = model.create_tiled_task(build_detection_options(args, model.names, default_thresh))
    error_collector = InputErrorCollector(None if image_path is None else 1)
    check_overwrite(output_image_path, [image_path], IMAGE_FILE_TYPE)
    writes_every_image = (
        image_path is not None or not is_stdin_regular_file()
    )  # for a list file, only the last output image is written
    last_result = None
    with (
        _open_json_output(
            json_path, args, image_path, is_unbounded=image_path is None and sys.stdin.isatty()
        ) as append_record,
        open_window()
        if has_window() and not args.dont_show and output_image_path == PREDICTIONS_FILENAME
        else nullcontext() as show_image,
    ):
        for source, image, detections, seconds in run_prompt_loop(task, image_path, error_collector):
            frame_id, path = int(source.name), source.location
            if image_path is None and os.path.basename(path) == PREDICTIONS_FILENAME:
                logger.info(f"{path}: skipped, as it is the output image of an earlier run")
                continue
            for output in filter(None, (json_path, output_image_path)):
                check_overwrite(output, [path])
            lines = [
                format_timing_line(model, path, seconds),
                *format_darknet_lines(detections, args.ext_output or args.boxes),
            ]
            if image_path is None and model.info.dialect.prompt_has_own_line:
                lines.insert(0, "")
            last_result = image, detections
            if writes_every_image:
                write_image(output_image_path, draw_detections(*last_result))
            append_record(build_darknet_record(detections, frame_id, path))
            print(*lines, sep="\n", flush=True)
            if args.save_labels and (error := _save_labels(path, detections)):
                error_collector.add_error(error)
            if show_image and not show_image(draw_detections(*last_result), True):
                break
    if last_result and not writes_every_image:
        write_image(output_image_path, draw_detections(*last_result))
    error_collector.raise_if_failed()


def _run_demo(args: Namespace, model: "Predictor", source: Source) -> None:
    from darknet_py.ops.image_io import write_image
    from darknet_py.pipeline.run import detect_sources
    from darknet_py.pipeline.text_formats import build_darknet_record, format_darknet_lines
    from darknet_py.pipeline.window import has_window
    from darknet_py.viz.draw import draw_detections

    show = not (args.dont_show or args.prefix or args.benchmark)
    if show and not has_window():
        show = False
        logger.info("No window can be opened here; -out_filename saves the annotated video")
    options = build_detection_options(args, model.names, model.info.dialect.test_thresh)
    results = detect_sources(
        model,
        [source],
        args.out_filename,
        show=show,
        stream=True,
        seconds=args.time_limit_sec or None,
        drop=not args.no_drop,
        reconnect=args.reconnect,
        **vars(options),
    )
    start_time = time.perf_counter()
    with (
        _open_json_output(args.json_file_output, args, source.location, source.is_live) as append_record,
        closing(results),
    ):
        for frame_count, result in enumerate(results, 1):
            append_record(build_darknet_record(result.found, frame := result.frame or frame_count))
            if args.prefix:
                check_overwrite(path := f"{args.prefix}_{frame:08}.jpg", [source.location], IMAGE_FILE_TYPE)
                write_image(path, draw_detections(result.pixels, result.found))
            # Frames are processed in batches, so the interval between two results is not the frame time.
            fps_line = f"FPS:{1 / result.seconds:.1f} \t AVG_FPS:{frame_count / (time.perf_counter() - start_time):.1f}"
            lines = [] if args.benchmark else format_darknet_lines(result.found, args.ext_output, join_classes=True)
            print_above_progress_bar("Objects:", "", *lines, "", fps_line)


def print_above_progress_bar(*lines: str, file: TextIO | None = None) -> None:
    """Print and flush `lines`, above any progress bar."""
    from darknet_py.utils.progress import ProgressBar

    with ProgressBar.external_write_mode() if sys.stdout.isatty() else nullcontext():
        print(*lines, sep="\n", file=file, flush=True)


def _load_model_with_data_names(args: Namespace) -> "Predictor":
    data = read_data_file(args.data)
    args.names = data.resolve_file("names") if data.has_key("names") else None
    return load_model(args, args.names)


@contextmanager
def _open_json_output(
    path: str | None, args: Namespace, source: PathLike | None, is_unbounded: bool
) -> Iterator[Callable[[Any], None]]:
    """Yield a function that appends a record to the JSON array at `path`, or does nothing if `path` is None."""
    from darknet_py.pipeline.outputs import keep_partial_on_interrupt
    from darknet_py.pipeline.text_formats import open_json_array

    if path is None:
        yield lambda record: None
        return
    input_path = "/dev/stdin" if source is None and is_stdin_regular_file() else source
    inputs = (
        input_path,
        args.data if "data" in args else None,
        args.names,
        *zoo.resolve_model_files(args.cfg, args.weights),
    )
    check_overwrite(path, inputs, JSON_ARRAY_FILE_TYPE)
    with (
        keep_partial_on_interrupt(path, is_unbounded) as temporary_path,
        open(temporary_path, "w", encoding="ascii") as file,
        open_json_array(file) as append_record,
    ):
        yield append_record


def _save_labels(image_path: str, detections: "Detections") -> DarknetError | None:
    """Write the image's label file, or return an error if one exists."""
    from darknet_py.pipeline.text_formats import format_label_file

    candidate_paths = get_label_path_candidates(image_path)
    if existing_path := next(filter(os.path.lexists, candidate_paths), None):
        return DarknetError(
            "may be ground truth, so it was not overwritten", existing_path, hint="remove it to relabel"
        )
    with write_atomically(candidate_paths[0]) as temporary_path:
        temporary_path.write_text(format_label_file(detections, decimals=4), "ascii")
    return None
