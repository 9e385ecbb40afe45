"""`classify`, and Darknet's `classifier predict`."""

import logging
import sys
from argparse import Namespace
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from darknet_py.data.datafile import read_data_file
from darknet_py.errors import DarknetError
from darknet_py.pipeline.sources import Source, find_sources

from .arguments import Command, CommandParser, load_model
from .detector import print_above_progress_bar
from .scripted import (
    add_darknet_file_arguments,
    add_model_and_source_arguments,
    extract_source_argument,
    extract_weights_argument,
    format_timing_line,
    read_stdin_paths,
    run_prompt_loop,
)
from .values import parse_positive_int

if TYPE_CHECKING:
    import numpy as np

    from darknet_py.inference.batches import ItemResult
    from darknet_py.inference.predictor import Predictor

logger = logging.getLogger(__name__)


class ClassifyCommand(Command):
    """Print the most probable classes of each image. Without a SOURCE, paths are read from standard input.

    Example:
      darknet-py classify darknet53 photos/ --top 3 --json
    """

    def add_arguments(self, parser: CommandParser) -> None:
        add_model_and_source_arguments(parser, "an image, directory, glob pattern or .txt list")
        parser.begin_group("output")
        parser.add_darknet_flag(
            "-t", "--top", type=parse_positive_int, default=5, help="the number of classes to print (5)"
        )
        parser.add_json_option()

    def run(self, args: Namespace) -> None:
        extract_weights_argument(args)
        if not (args.sources or args.json):
            return _classify_with_prompts(load_model(args, args.names), None, args.top)
        all_sources = find_sources(args.sources or read_stdin_paths())
        sources = list(filter(_is_still_image, all_sources))
        if not sources:
            raise DarknetError("there are no images to classify", hint="classify does not take video")
        if videos := [source for source in all_sources if not _is_still_image(source)]:
            logger.warning(f"classify does not take video, so {len(videos):,} are skipped, such as {videos[0]}")
        model = load_model(args, args.names)
        from darknet_py.pipeline.result import InputErrorCollector
        from darknet_py.pipeline.text_formats import open_json_array
        from darknet_py.utils.progress import create_progress_bar

        error_collector, task = InputErrorCollector(len(sources)), model.create_classification_task()
        results = task.run_batches(sources, lambda source: source.location, on_error=error_collector.add_error)
        with open_json_array(sys.stdout) if args.json else nullcontext() as append_record:
            for result in create_progress_bar(results, "images", len(sources), delay=0):
                if append_record:
                    append_record(
                        {"source": str(result.item), "classes": _build_records(model, result.output, args.top)}
                    )
                else:
                    _print_result(model, result, args.top)
        error_collector.raise_if_failed()


class ClassifierPredictCommand(Command):
    """Print the most probable classes of an image, or of each path on standard input.

    Example:
      darknet-py classifier predict imagenet1k.data darknet53.cfg darknet53.weights dog.jpg -t 5
    """

    def add_arguments(self, parser: CommandParser) -> None:
        add_darknet_file_arguments(parser, "image")
        parser.add_darknet_flag("-t", help="the number of classes to print (default: the .data file's top)")

    def run(self, args: Namespace) -> None:
        extract_source_argument(args)
        data = read_data_file(args.data)
        names = next((data.resolve_file(key) for key in ("names", "labels") if data.has_key(key)), None)
        top_k = args.t or data.section.get_int("top", 1, 1)
        _classify_with_prompts(load_model(args, names), args.source, top_k)


def _is_still_image(source: Source) -> bool:
    return source.source_type == "image" or (not source.is_live and source.location.lower().endswith(".gif"))


def _classify_with_prompts(model: "Predictor", image_path: str | None, top_k: int) -> None:
    from darknet_py.pipeline.result import InputErrorCollector

    error_collector = InputErrorCollector(None if image_path is None else 1)
    for result in run_prompt_loop(model.create_classification_task(), image_path, error_collector):
        _print_result(model, result, top_k)
    error_collector.raise_if_failed()


def _build_records(model: "Predictor", probabilities: "np.ndarray", top_k: int) -> list[dict[str, Any]]:
    """Return the --json records of the `top_k` most probable classes."""
    return [
        {"class_id": class_id, "name": name, "probability": probability}
        for class_id, name, probability in model.rank_classes(probabilities, top_k)
    ]


def _print_result(model: "Predictor", result: "ItemResult[Source, np.ndarray]", top_k: int) -> None:
    dialect = model.info.dialect
    stream = sys.stderr if dialect.classifier_times_to_stderr else sys.stdout
    print_above_progress_bar(format_timing_line(model, result.item, result.seconds), file=stream)
    print_above_progress_bar(
        *(dialect.class_line.format(**record) for record in _build_records(model, result.output, top_k))
    )
