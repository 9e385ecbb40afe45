"""Flags, prompt loop and timing line shared by the commands that Darknet shell scripts call."""

import argparse
import io
import os
import stat
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from darknet_py import zoo
from darknet_py.errors import DarknetError
from darknet_py.factory import is_export
from darknet_py.graph import reject_non_cfg_file
from darknet_py.inference.options import DEFAULT_HIER, DEFAULT_NMS, DetectionOptions
from darknet_py.pipeline.sources import MEDIA_SUFFIXES, Source
from darknet_py.utils.shell import decode_path_line

from .arguments import CommandParser

if TYPE_CHECKING:
    from darknet_py.inference.batches import InferenceTask, ItemResult
    from darknet_py.inference.predictor import Predictor
    from darknet_py.pipeline.result import InputErrorCollector

IMAGE_PATH_PROMPT = "Enter Image Path: "
_WEIGHTS_SUFFIXES = (".weights", ".backup")


def add_model_and_source_arguments(parser: CommandParser, source_help: str, multi_gpu: bool = False) -> None:
    """Add MODEL [WEIGHTS] SOURCE... and the model options. Call `extract_weights_argument` on the result."""
    parser.add_argument("cfg", metavar="MODEL", help="a published model's name, a project, or a cfg and then weights")
    parser.add_argument("sources", nargs="*", metavar="[WEIGHTS] SOURCE", help=source_help)
    parser.begin_group("model and device")
    parser.add_argument("--names", metavar="FILE", help="class names, one per line")
    parser.add_model_options(multi_gpu)


def extract_weights_argument(args: argparse.Namespace) -> None:
    """Move the weights path, if present, from `args.sources` to `args.weights`."""
    first_source, args.weights = "".join(args.sources[:1]), None
    if not zoo.implies_weights(args.cfg) and not is_export(args.cfg):
        if not (os.path.isdir(args.cfg) or (cfg := zoo.find_cfg(args.cfg)).name.lower().endswith(MEDIA_SUFFIXES)):
            reject_non_cfg_file(cfg)  # a wrong file type and a misspelled name have specific error messages
        if not first_source or any(
            os.path.isdir(argument) or argument.lower().endswith(MEDIA_SUFFIXES)
            for argument in (args.cfg, first_source)
        ):
            hint = "give a name such as yolov3, a project, or a .cfg and its .weights; then the images"
            raise DarknetError("the model is missing or incomplete", hint=hint)
        args.weights = args.sources.pop(0)
    elif first_source.lower().endswith(_WEIGHTS_SUFFIXES):
        args.weights = args.sources.pop(0)


def add_darknet_file_arguments(parser: CommandParser, source_metavar: str) -> None:
    """Add Darknet's DATA CFG WEIGHTS, and an image or a video. Call `extract_source_argument` on the result."""
    parser.add_argument("data")
    parser.add_argument("cfg", help="a cfg; or a published model's name or an export, which need no weights")
    parser.add_argument("weights", nargs="?")
    parser.add_argument("source", nargs="?", metavar=source_metavar)
    parser.add_model_options()


def extract_source_argument(args: argparse.Namespace) -> None:
    """Move `args.weights` to `args.source` if it follows a model name or an export, and is not a weights file."""
    third_argument = args.weights or ""
    is_weights = zoo.is_model_name(third_argument) or third_argument.lower().endswith(_WEIGHTS_SUFFIXES)
    if (zoo.is_model_name(args.cfg) or is_export(args.cfg)) and not (is_weights or args.source):
        args.source, args.weights = args.weights, None


def add_detection_flags(parser: CommandParser, default_thresh_text: str) -> None:
    """Add the thresholds and the class filter. `default_thresh_text` describes the default of -thresh."""
    parser.add_darknet_flag("-thresh", "--thresh", help=f"the score threshold (default: {default_thresh_text})")
    parser.add_darknet_flag(
        "-nms", "--nms", default=DEFAULT_NMS, help=f"the IoU above which a box is suppressed ({DEFAULT_NMS})"
    )
    parser.add_darknet_flag(
        "-hier", "--hier", default=DEFAULT_HIER, help=f"the threshold within a word tree ({DEFAULT_HIER})"
    )
    parser.add_darknet_flag("-skipclasses", default=(), help="hide these classes")


def add_display_flags(parser: CommandParser) -> None:
    """Add -ext_output and -dont_show."""
    parser.add_darknet_flag("-ext_output", help="print each box too")
    parser.add_darknet_flag("-dont_show", help="open no window")


def add_live_options(parser: CommandParser) -> None:
    """Add --no-drop and --reconnect."""
    parser.add_flag("--no-drop", help="process every frame of a camera or a stream, regardless of latency")
    help = "the reconnection timeout for a camera or a stream (60); inf disables the timeout"
    parser.add_argument("--reconnect", type=float, default=60, metavar="SECONDS", help=help)


def build_detection_options(args: argparse.Namespace, names: list[str], default_thresh: float) -> DetectionOptions:
    """Read Darknet's detection flags. As in the fork, classes whose names start with dont_show are hidden."""
    class_ids = [
        class_id
        for class_id, name in enumerate(names)
        if not (name.startswith("dont_show") or any(class_id in class_range for class_range in args.skipclasses))
    ]
    return DetectionOptions(
        thresh=default_thresh if args.thresh is None else args.thresh,
        nms=args.nms,
        hier=args.hier,
        classes=class_ids if len(class_ids) < len(names) else None,
    )


def is_stdin_regular_file() -> bool:
    """Return whether stdin is a regular file. `seekable` is also true for terminals and for pipes on Windows."""
    try:
        return stat.S_ISREG(os.fstat(sys.stdin.fileno()).st_mode)
    except io.UnsupportedOperation:  # a program has replaced sys.stdin
        return False


def read_stdin_paths() -> Iterator[str]:
    """Yield the path on each line of standard input as soon as it arrives."""
    for line in iter(sys.stdin.buffer.readline, b""):
        if b"\0" in line:
            raise DarknetError("standard input is binary or UTF-16", hint="give one path per line, in UTF-8")
        if path := decode_path_line(line):
            yield path


def run_prompt_loop[R](
    task: "InferenceTask[R]", image_path: str | None, error_collector: "InputErrorCollector"
) -> Iterator["ItemResult[Source, R]"]:
    """Yield the result for `image_path`, or else for each path on standard input, and print C's prompts.

    A source's name is its 1-based index in the input.
    """

    def skip_image(error: Exception) -> None:
        error_collector.add_error(error)
        print(end=prompt, flush=True)

    paths = read_stdin_paths() if image_path is None else [image_path]
    sources = (Source(path, "image", str(index)) for index, path in enumerate(paths, 1))
    prompt = IMAGE_PATH_PROMPT if image_path is None else ""
    # A process that writes to a pipe may block on each result, so only a regular file is prefetched.
    prefetch = image_path is None and is_stdin_regular_file()
    task = task if prefetch else replace(task, batch_size=1)
    print(end=prompt, flush=True)
    for result in task.run_batches(sources, lambda source: source.location, prefetch=prefetch, on_error=skip_image):
        yield result
        print(end=prompt, flush=True)
    if prompt:
        print()


def format_timing_line(model: "Predictor", path: object, seconds: float) -> str:
    """Return the "Predicted in" line of the model's dialect."""
    return model.info.dialect.timing_line.format(path=path, seconds=seconds, milliseconds=1000 * seconds)
