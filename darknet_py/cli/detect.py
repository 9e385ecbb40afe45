"""The `detect` command."""

import argparse
import copy
import io
import itertools
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from darknet_py.distributed import require_single_process
from darknet_py.errors import DarknetError
from darknet_py.inference.options import DEFAULT_THRESH, DEFAULT_TILE_OVERLAP, ClassKey, DetectionOptions
from darknet_py.pipeline.sources import MEDIA_SUFFIXES, PREDICTIONS_FILENAME, Source, find_sources, parse_source
from darknet_py.utils.shell import split_class_list

from .arguments import Command, CommandParser, load_model
from .detector import add_test_flags, print_above_progress_bar, run_detector_test
from .scripted import (
    add_detection_flags,
    add_display_flags,
    add_live_options,
    add_model_and_source_arguments,
    build_detection_options,
    extract_weights_argument,
    format_timing_line,
    is_stdin_regular_file,
    read_stdin_paths,
)
from .values import parse_class_thresholds, parse_fraction, parse_positive_int, parse_size

if TYPE_CHECKING:
    from darknet_py.inference.predictor import Predictor
    from darknet_py.pipeline.result import InputErrorCollector, Result

logger = logging.getLogger(__name__)
_CSV_COLUMNS = ("source", "frame", "class_id", "name", "confidence", "left", "top", "right", "bottom", "time")


class DetectCommand(Command):
    """Detect objects, print them, and save annotated images and videos.

    Without a SOURCE, paths are read from standard input. The flags with one dash are Darknet's.

    Examples:
      darknet-py detect yolov3 photo.jpg
      darknet-py detect birds photos/
      darknet-py detect my.cfg my.weights photos/ clip.mp4 --classes car,bus --crops --csv > cars.csv
    """

    def add_arguments(self, parser: CommandParser) -> None:
        add_model_and_source_arguments(
            parser, "an image, video, directory, glob pattern, .txt list, camera index or URL", multi_gpu=True
        )
        parser.begin_group("detection filtering")
        add_detection_flags(parser, str(DEFAULT_THRESH))
        parser.add_argument("--classes", action="append", metavar="A,B", help="keep only these class names or ids")
        parser.add_argument(
            "--class-thresh",
            action="append",
            type=parse_class_thresholds,
            metavar="CLASS=T,...",
            help="per-class score thresholds",
        )
        parser.add_argument(
            "--agnostic",
            action=argparse.BooleanOptionalAction,
            help="apply NMS across classes (default: only with --track)",
        )
        parser.begin_group("small objects in large images")
        parser.add_argument(
            "--tile",
            type=parse_size,
            metavar="SIZE",
            help="detect in tiles of this size in pixels; 0 for none (default: as in training)",
        )
        parser.add_argument(
            "--overlap",
            type=parse_fraction,
            default=DEFAULT_TILE_OVERLAP,
            help=f"the overlap of adjacent tiles, as a fraction ({DEFAULT_TILE_OVERLAP})",
        )
        parser.begin_group("videos, cameras and streams")
        parser.add_flag("--track", help="assign a tracker id to each object in a video")
        parser.add_argument(
            "--every", type=parse_positive_int, default=1, metavar="N", help="process every Nth video frame"
        )
        add_live_options(parser)
        parser.begin_group("file output and display")
        parser.add_argument(
            "--out",
            metavar="PATH",
            help=(
                f"a directory, or an image or video file (default: {PREDICTIONS_FILENAME} for one image, "
                "or predictions/)"
            ),
        )
        parser.add_flag(
            "--labels", help="save a data set in the output directory: original images, YOLO labels and names"
        )
        parser.add_flag("--crops", help="save a crop of each object in the output directory")
        parser.add_flag("--no-draw", help="save no annotated images or videos")
        parser.add_flag("--show", help="open a window (default for a camera or a stream, if one can be opened)")
        parser.add_argument("--font", metavar="FILE", help="a .ttf or .otf file for the labels")
        parser.begin_group("standard output")
        parser.add_flag("--boxes", help="print each box too, and a video's objects even in a terminal")
        parser.add_json_option()
        parser.add_flag("--csv", help="print one row for each object")
        parser.begin_group("output flags of Darknet's scripts")
        add_display_flags(parser)
        add_test_flags(parser)

    def can_distribute(self, args: Namespace) -> bool:
        extract_weights_argument(args := copy.copy(args))
        is_live = any(parse_source(text).is_live for text in args.sources)
        file_count = sum(os.path.isfile(text) and text.lower().endswith(MEDIA_SUFFIXES) for text in args.sources)
        is_one_file = len(args.sources) == file_count == 1
        return bool(args.sources) and not (is_one_file or is_live or args.show or args.darknet_out or args.save_labels)

    def run(self, args: Namespace) -> None:
        extract_weights_argument(args)
        if args.darknet_out or args.save_labels or not args.sources:
            require_single_process("-out or -save_labels" if args.sources else "reading paths from standard input")
        native_options = _list_native_options(args)
        if args.darknet_out or args.save_labels or not (args.sources or native_options):
            image_paths = [
                argument
                for argument in args.sources
                if parse_source(argument).source_type == "image" and not os.path.isdir(argument)
            ]
            if native_options or args.sources != image_paths[:1]:
                message = (
                    "-out and -save_labels do not go with "
                    f"{native_options[0] if native_options else 'videos or several images'}"
                )
                raise DarknetError(message, hint="use --out and --labels, with two dashes")
            return run_detector_test(args, load_model(args, args.names), next(iter(args.sources), None), DEFAULT_THRESH)
        if args.json and args.csv:
            raise DarknetError("--json and --csv both print to standard output", hint="choose one")
        # Output file names depend on all input paths, so only a run that saves nothing can start before EOF.
        prints_only = args.no_draw and not (args.labels or args.crops or args.track or args.show)
        is_piped = prints_only and not args.sources and not is_stdin_regular_file()
        sources = [] if is_piped else find_sources(args.sources or read_stdin_paths())
        model = load_model(args, args.names)
        output_path, draw = _choose_output(args, sources)
        results = (
            _detect_piped_sources(args, model)
            if is_piped
            else _detect_listed_sources(args, model, sources, output_path, draw)
        )
        with closing(results), _open_printer(args, model) as print_result:
            for result in results:
                print_result(result)
        if draw or args.labels or args.crops:
            logger.info(
                f"Results are in {os.path.join(output_path, '') if os.path.isdir(output_path) else output_path}"
            )


def _list_native_options(args: Namespace) -> list[str]:
    """List the given options that Darknet's `detect` lacks."""
    values = {
        "--out": args.out,
        "--labels": args.labels,
        "--crops": args.crops,
        "--no-draw": args.no_draw,
        "--show": args.show,
        "--font": args.font,
        "--json": args.json,
        "--csv": args.csv,
        "--classes": args.classes,
        "--class-thresh": args.class_thresh,
        "--agnostic": args.agnostic,
        "--tile": args.tile,
        "--track": args.track,
    }
    return [option for option, value in values.items() if value]


def _build_options(args: Namespace, names: list[str]) -> DetectionOptions:
    """Build the options from Darknet's detection flags and this command's class options."""
    options = build_detection_options(args, names, DEFAULT_THRESH)
    thresholds = options.class_thresholds
    for text, threshold in itertools.chain.from_iterable(args.class_thresh or ()):
        thresholds |= dict.fromkeys(_parse_classes(text, names), threshold)
    if args.classes:
        options = replace(options, classes=[key for text in args.classes for key in _parse_classes(text, names)])
    return replace(options, thresh=thresholds, agnostic=args.track if args.agnostic is None else args.agnostic)


def _choose_output(args: Namespace, sources: list[Source]) -> tuple[str, bool]:
    """Return the output path, and whether to save annotated images there."""
    draw = not args.no_draw and bool(args.out or not any(source.is_live for source in sources))
    is_one_image = (
        [source.source_type for source in sources] == ["image"] and args.sources and os.path.isfile(args.sources[0])
    )
    return args.out or (
        PREDICTIONS_FILENAME if is_one_image and not (args.labels or args.crops) else "predictions"
    ), draw


def _detect_listed_sources(
    args: Namespace, model: "Predictor", sources: list[Source], output_path: str, draw: bool
) -> Generator["Result"]:
    from darknet_py.pipeline.run import detect_sources
    from darknet_py.pipeline.window import has_window

    return detect_sources(
        model,
        sources,
        output_path,
        draw=draw,
        show=args.show or (any(source.is_live for source in sources) and not args.dont_show and has_window()),
        drop=not args.no_drop,
        resume=True,
        labels=args.labels,
        crops=args.crops,
        font=args.font,
        tile=args.tile,
        overlap=args.overlap,
        track=args.track,
        every=args.every,
        reconnect=args.reconnect,
        **vars(_build_options(args, model.names)),
    )


def _detect_piped_sources(args: Namespace, model: "Predictor") -> Generator["Result"]:
    """Process each path from a pipe without waiting for the next. Paths that are already buffered run as a batch."""
    from darknet_py.pipeline.live import FrameOptions
    from darknet_py.pipeline.outputs import OutputWriter
    from darknet_py.pipeline.result import InputErrorCollector
    from darknet_py.pipeline.run import SourceRun

    error_collector, frame_options = (
        InputErrorCollector(),
        FrameOptions(args.every, None, not args.no_drop, args.reconnect),
    )
    run = SourceRun(
        model,
        OutputWriter(),
        error_collector,
        _build_options(args, model.names),
        frame_options,
        args.tile,
        args.overlap,
    )
    return run.iterate_results(_find_valid_sources(paths, error_collector) for paths in _read_available_paths())


def _find_valid_sources(paths: list[str], error_collector: "InputErrorCollector") -> list[Source]:
    sources = []
    for path in paths:
        try:
            sources += find_sources([path])
        except (DarknetError, OSError) as error:
            error_collector.add_error(error)
    return sources


def _read_available_paths() -> Iterator[list[str]]:
    """Yield the paths that are buffered on standard input, blocking only until there is one."""
    paths, buffer = read_stdin_paths(), cast(io.BufferedReader, sys.stdin.buffer)
    while buffered_bytes := buffer.peek():
        lines = [line for line in buffered_bytes.split(b"\n")[:-1] if line.strip()]
        yield list(itertools.islice(paths, max(1, len(lines))))


def _parse_classes(text: str, names: list[str]) -> list[ClassKey]:
    """Parse a list of class names and ids. A name takes precedence, as it may be a number."""
    return [int(item) if item.isdecimal() and item not in names else item for item in split_class_list(text, names)]


@contextmanager
def _open_printer(args: Namespace, model: "Predictor") -> Iterator[Callable[["Result"], None]]:
    """Yield a function that prints a result in the chosen format."""
    from darknet_py.pipeline.text_formats import open_json_array
    from darknet_py.utils.progress import hide_progress_bars

    bar_context = hide_progress_bars() if sys.stdout.isatty() else nullcontext()  # a bar would overwrite the records
    if int(os.environ.get("RANK", 0)):  # under torchrun, rank 0 gets and prints all results
        yield lambda result: None
    elif args.json:
        with bar_context, open_json_array(sys.stdout) as append_record:
            yield lambda result: append_record(_build_json_record(result))
    elif args.csv:
        if isinstance(sys.stdout, io.TextIOWrapper):  # the Windows code page would replace non-ASCII characters with ?
            sys.stdout.reconfigure(encoding="utf-8")
        columns = (*_CSV_COLUMNS, "tracker_id") if args.track else _CSV_COLUMNS
        print(",".join(columns))
        with bar_context:
            yield partial(_print_csv_rows, columns)
    else:
        yield partial(_print_lines, model, args.boxes or args.ext_output)


def _print_lines(model: "Predictor", include_boxes: bool, result: "Result") -> None:
    from darknet_py.pipeline.text_formats import format_darknet_lines

    lines = format_darknet_lines(result.found, include_boxes)
    if result.frame is None:
        print_above_progress_bar(format_timing_line(model, result.source, result.seconds), *lines)
    elif lines and (include_boxes or not (sys.stdout.isatty() and sys.stderr.isatty())):  # a terminal shows a status
        print_above_progress_bar(f"{result.source}: frame {result.frame}", *lines)


def _build_source_fields(result: "Result") -> dict[str, Any]:
    timestamp = None if result.time is None else round(result.time, 3)
    return {"source": str(result.source), "frame": result.frame, "time": timestamp}


def _build_json_record(result: "Result") -> dict[str, Any]:
    from darknet_py.pipeline.text_formats import build_rounded_records

    width, height = result.found.size
    return _build_source_fields(result) | {
        "width": width,
        "height": height,
        "objects": build_rounded_records(result.found),
    }


def _print_csv_rows(columns: tuple[str, ...], result: "Result") -> None:
    from darknet_py.pipeline.text_formats import build_rounded_records, format_csv

    fields, records = _build_source_fields(result), build_rounded_records(result.found)
    if not records and result.frame is not None:
        records = [{}]
    print(end=format_csv(map((fields | record).get, columns) for record in records), flush=True)
