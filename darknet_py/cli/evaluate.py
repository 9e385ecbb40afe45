"""Commands that evaluate a model on a labeled dataset, and that fit anchors to one."""

import logging
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from darknet_py.data.datafile import read_data_file
from darknet_py.distributed import init_job_processes
from darknet_py.errors import DarknetError
from darknet_py.inference.options import DEFAULT_THRESH
from darknet_py.utils.files import write_atomically
from darknet_py.utils.overwrite import IMAGE_FILE_TYPE, check_overwrite

from .arguments import Command, CommandParser, load_model, print_json
from .values import parse_fraction, parse_non_negative_int, parse_positive_int

if TYPE_CHECKING:
    from darknet_py.evaluation import EvalSet, Report
    from darknet_py.inference.predictor import Predictor

logger = logging.getLogger(__name__)
_ANCHOR_FILES = ("anchors.txt", "counters_per_class.txt")
_ANCHOR_PLOT_FILE = "cloud.png"


class DetectorMapCommand(Command):
    """Evaluate a detector on the `valid` images: Darknet's mAP, or the COCO metrics by pycocotools.

    Examples:
      darknet-py detector map voc.data yolov3-voc.cfg voc.weights -points 11
      darknet-py detector map birds.data birds.cfg birds.weights --split train --report labels.html
      darknet-py detector map coco.data yolov3 --metric coco --annotations instances_val2014.json
    """

    def add_arguments(self, parser: CommandParser) -> None:
        _add_model_arguments(parser, multi_gpu=True)
        add_detection_options(parser, "read the ground truth from this COCO file, not from label files")
        add_scoring_options(parser)

    def can_distribute(self, args: Namespace) -> bool:
        return True

    def run(self, args: Namespace) -> None:
        _run_evaluation(
            args,
            args.metric,
            annotations=args.annotations,
            min_score=args.min_score,
            nms=args.nms,
            tile=args.tile,
            points=args.points,
            iou_thresh=args.iou_thresh,
            thresh=args.thresh,
        )


class DetectorValidCommand(Command):
    """Write the detections on the `valid` images for an external evaluator, in the .data file's `eval` format.

    eval=coco gives one JSON file, eval=voc (the default) one text file for each class. The others are
    imagenet, bdd and kitti.

    Example:
      darknet-py detector valid coco.data yolov3 --annotations image_info_test-dev2017.json
    """

    def add_arguments(self, parser: CommandParser) -> None:
        _add_model_arguments(parser)
        add_detection_options(parser, "write COCO results, with this file's image and category ids")
        parser.add_darknet_flag("-out", dest="stem", metavar="NAME", help="the file's stem, or VOC's prefix")
        parser.add_argument(
            "--results", dest="output_directory", metavar="DIR", help="the output directory (default: the .data file's)"
        )

    def run(self, args: Namespace) -> None:
        read_data_file(args.data)
        from darknet_py.evaluation.result_writers import write_results

        model = load_model(args)
        with _log_elapsed_time():
            paths, eval_set = write_results(
                model,
                args.data,
                split=args.split,
                fitting=args.fitting,
                annotations=args.annotations,
                min_score=args.min_score,
                nms=args.nms,
                tile=args.tile,
                stem=args.stem,
                output_directory=args.output_directory,
            )
        if args.json:
            metadata = {"protocol": eval_set.protocol.as_dict(), "images": len(eval_set.images)}
            return print_json(metadata | {"files": [str(path) for path in paths]})
        other_files_text = f" and {len(paths) - 1} more files" if len(paths) > 1 else ""
        print(
            f"{eval_set.protocol}\nWrote the detections in {len(eval_set.images):,} images to "
            f"{paths[0]}{other_files_text}"
        )


class DetectorRecallCommand(Command):
    """Compute the recall of ground-truth boxes, regardless of class and score. C's lines go to stderr.

    Example:
      darknet-py detector recall voc.data yolov3-voc.cfg voc.weights
    """

    def add_arguments(self, parser: CommandParser) -> None:
        _add_model_arguments(parser)

    def run(self, args: Namespace) -> None:
        data = read_data_file(args.data)
        from darknet_py.evaluation import build_eval_set, recall

        model = load_model(args)
        eval_set = build_eval_set(
            model.info,
            data,
            "voc",
            min_score=recall.MIN_OBJECTNESS,
            nms=recall.NMS_THRESHOLD,
            tile=0,
            split=args.split,
            fitting=args.fitting,
        )
        for totals in recall.iterate_recall_totals(model, eval_set):
            print(totals, file=sys.stderr)
        if args.json:
            metrics = {
                "images": totals.image_count,
                "found": totals.matched_count,
                "truths": totals.ground_truth_count,
                "proposals": totals.proposal_count,
                "iou_sum": totals.iou_sum,
                "recall": totals.recall,
                "average_iou": totals.average_iou,
            }
            return print_json(eval_set.as_dict() | metrics)
        print(f"Recall of {totals.image_count:,} images, against {eval_set.source}\n{eval_set.conditions}\n")
        print(
            f"{totals.matched_count:,} of {totals.ground_truth_count:,} objects, or {totals.recall:.2%}, "
            f"by {totals.proposal_count:,} proposals"
        )


class ClassifierValidCommand(Command):
    """Measure a classifier's top-1 and top-k accuracy on the centre crops of the `valid` images.

    Example:
      darknet-py classifier valid imagenet1k.data darknet19.cfg darknet19.weights -t 5
    """

    def add_arguments(self, parser: CommandParser) -> None:
        _add_model_arguments(parser)
        parser.add_darknet_flag("-t", "--top", type=parse_positive_int, help="default: the .data file's top, or 1")
        parser.add_argument("--pictures", metavar="DIR", help="save a confusion matrix")
        parser.set_defaults(report=None)

    def run(self, args: Namespace) -> None:
        _run_evaluation(args, "top", top=args.top)


class CalcAnchorsCommand(Command):
    """Cluster the training boxes into anchors. The result is deterministic.

    A cfg gives the number of anchors, the input size and the unit, and its anchors' average IoU is printed too.
    As in C, anchors.txt and counters_per_class.txt are written in the working directory.

    Examples:
      darknet-py detector calc_anchors birds.data birds.cfg
      darknet-py detector calc_anchors birds.data -num_of_clusters 9 -width 416 -height 416
    """

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("data")
        parser.add_argument("cfg", nargs="?")
        parser.add_darknet_flag("-num_of_clusters", help="default: the cfg's, or 5")
        parser.add_darknet_flag("-width", help="the input width in pixels")
        parser.add_darknet_flag("-height", help="the input height in pixels")
        parser.add_darknet_flag("-show", help="plot the box sizes and the anchors in cloud.png, and show it")
        parser.add_graph_options()
        parser.add_fitting_options()
        parser.add_json_option()

    def run(self, args: Namespace) -> None:
        if bool(args.width) != bool(args.height):
            raise DarknetError("-width and -height go together")
        for name in _ANCHOR_FILES:
            check_overwrite(name)
        if args.show:
            check_overwrite(_ANCHOR_PLOT_FILE, read_data_file(args.data).read_images("train"), IMAGE_FILE_TYPE)
        from darknet_py.data.anchors import fit, plot
        from darknet_py.factory import read_graph

        graph = read_graph(args.cfg, None, args.dialect, fitting=args.fitting) if args.cfg else None
        size = (args.width, args.height) if args.width else args.size
        result = fit.calc_anchors(args.data, graph, args.num_of_clusters, size)
        counters_line = f"counters_per_class = {', '.join(map(str, result.class_counts))}"
        for name, text in zip(_ANCHOR_FILES, ("\n".join(result.lines), counters_line)):
            with write_atomically(name) as temporary_path:
                temporary_path.write_text(text, "ascii")
        if args.json:
            print_json(result.as_dict())
        else:
            current_iou_text = f" (the cfg's anchors: {100 * result.current_iou:.2f} %)" if result.current_iou else ""
            print(f"{result.box_count:,} boxes, at an input of {result.size[0]} x {result.size[1]}\n{counters_line}")
            print(
                f"Saving anchors to the file: anchors.txt\navg IoU = {100 * result.average_iou:.2f} %{current_iou_text}"
            )
            print("\n".join(f"anchors = {line}" for line in result.lines), flush=True)
        if args.show:
            _show_anchor_plot(plot.plot_clusters(result))


def _show_anchor_plot(image: Any) -> None:
    from darknet_py.ops.image_io import write_image
    from darknet_py.pipeline.window import has_window, open_window

    write_image(_ANCHOR_PLOT_FILE, image)
    logger.info(f"Saved {_ANCHOR_PLOT_FILE}")
    if has_window():
        with open_window() as show_image:
            show_image(image, True)


def _add_model_arguments(parser: CommandParser, multi_gpu: bool = False) -> None:
    parser.add_argument("data")
    parser.add_argument("cfg", help="a cfg, or a published model's name")
    parser.add_argument("weights", nargs="?")
    parser.add_argument("--split", default="valid", metavar="KEY", help="the .data file's list to use (valid)")
    parser.add_model_options(multi_gpu)
    parser.add_json_option()


def add_detection_options(parser: CommandParser, annotations_help: str = "") -> None:
    """Add the options that change the detections, and with `annotations_help` also --annotations."""
    add = parser.add_argument
    if annotations_help:
        add("--annotations", metavar="JSON", help=annotations_help)
    help = "detect in tiles of N image pixels; 0 for none (default: as in training)"
    add("--tile", type=parse_non_negative_int, metavar="N", help=help)
    add("--min-score", type=parse_fraction, metavar="S", help="drop lower scores (default: as the C command)")
    add("--nms", type=parse_fraction, help="the IoU threshold of NMS (default: as the C command)")


def add_scoring_options(parser: CommandParser) -> None:
    """Add the metric, its options, and the files that explain the result."""
    add = parser.add_argument
    add("--metric", choices=("voc", "coco"), default="voc", help="voc is C's `detector map` (the default)")
    parser.add_darknet_flag("-points", "--points", default=0, help="11 for VOC 2007; 0 is the area under the curve")
    parser.add_darknet_flag(
        "-iou_thresh", "--iou-thresh", default=0.5, help="the IoU that a true positive must exceed (0.5)"
    )
    parser.add_darknet_flag(
        "-thresh",
        "--thresh",
        default=DEFAULT_THRESH,
        help=f"the score above which TP, FP and FN count ({DEFAULT_THRESH})",
    )
    add("--pictures", metavar="DIR", help="save curves, a confusion matrix and the worst images")
    add("--report", metavar="HTML", help="save a report of curves and likely label errors, and the errors as CSV")


def _run_evaluation(args: Namespace, metric: Any, **options: Any) -> None:
    data = read_data_file(args.data)
    from darknet_py.evaluation import build_eval_set

    model = load_model(args)
    eval_set = build_eval_set(
        model.info, data, metric, names=model.names, split=args.split, fitting=args.fitting, **options
    )
    score_and_print(args, model, eval_set)


def score_and_print(args: Namespace, model: "Predictor", eval_set: "EvalSet") -> None:
    """Print the report, and save the pictures and the page that `args` asks for."""
    from darknet_py.evaluation import score_as_job

    if args.report:
        from darknet_py.evaluation import html_report

        html_report.get_report_paths(args.report)  # validate the path before the evaluation runs
    if args.pictures:
        from darknet_py.evaluation import pictures

        pictures.get_plot_paths(args.pictures, eval_set.images)
    with init_job_processes() as context, _log_elapsed_time() if model.info.is_detector else nullcontext():
        report = score_as_job(model, eval_set, context, keep_detections=bool(args.pictures or args.report))
    if not context.is_main_process:
        return
    if args.json:
        print_json(build_json_record(model, report))
    else:
        print(report, flush=True)
    saved_paths = pictures.save_pictures(report, args.pictures) if args.pictures else []
    if args.report:
        saved_paths += html_report.save_report(report, args.report)
    if saved_paths:
        logger.info(f"Saved {', '.join(map(str, saved_paths))}")


def build_json_record(model: "Predictor", report: "Report") -> dict[str, Any]:
    """Return the record that --json prints for one model."""
    return report.as_dict() | {"device": model.device_name, "precision": model.precision}


@contextmanager
def _log_elapsed_time() -> Iterator[None]:
    start_time = time.perf_counter()
    yield
    logger.info(f"Total Detection Time: {time.perf_counter() - start_time:f} Seconds")  # C's line, on stderr
