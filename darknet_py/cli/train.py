"""The `train`, `detector train`, `classifier train` and `scenes` commands."""

import logging
from abc import abstractmethod
from argparse import SUPPRESS, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

from darknet_py.errors import DarknetError
from darknet_py.layout import is_checkpoint_name
from darknet_py.utils.shell import format_command_line

from .arguments import Command, CommandParser, print_json
from .flags import get_flag_name
from .values import parse_non_negative_int, parse_positive_int, parse_size

logger = logging.getLogger("darknet_py")


class TrainCommand(Command):
    """Base class of the training commands."""

    def can_distribute(self, args: Namespace) -> bool:
        return True

    @abstractmethod
    def get_train_options(self, args: Namespace) -> dict[str, Any]:
        """Return the arguments of `train` that this command does not share with the others."""

    @abstractmethod
    def build_resume_argv(self, args: Namespace, checkpoint: Path) -> list[str]:
        """Return the arguments with which this command resumes from `checkpoint`."""

    def add_arguments(self, parser: CommandParser) -> None:
        help = "stop early after N consecutive evaluations without improvement; implies evaluation"
        parser.add_argument("--patience", type=parse_positive_int, metavar="N", help=help)
        help = "epochs between evaluations, but at least 100 iterations (default: 4)"
        parser.add_darknet_flag("-mAP_epochs", "--evaluate-epochs", dest="evaluate_epochs", default=4, help=help)
        help = "keep numbered weights every N iterations (default: 1,000, or 10,000 in a long run)"
        parser.add_darknet_flag("-saveweights", "--save-every", dest="save_every", help=help)
        parser.add_flag("--tensorboard", help="write TensorBoard's events to the backup directory too")
        parser.add_argument("--seed", type=parse_non_negative_int, help="(default: 0, or the checkpoint's)")
        help = "data loader processes (default: most of the cores for a GPU, 0 on a CPU)"
        parser.add_argument("--workers", type=parse_non_negative_int, help=help)
        help = "fp32 is exact (default: fp32 on a CPU; on a GPU bf16, or fp16 if it lacks that)"
        parser.add_argument("--precision", choices=("fp32", "bf16", "fp16"), help=help)
        parser.add_device_options(multi_gpu=True)

    def run_training(self, **options: Any) -> None:
        """Call the library function of this command."""
        from darknet_py.training.train import train

        train(**options)

    def run(self, args: Namespace) -> int:
        from darknet_py.training.train import TrainingInterrupt

        try:
            with _print_loss_lines():
                self.run_training(
                    **self.get_train_options(args),
                    seed=args.seed,
                    workers=args.workers,
                    device=args.device,
                    precision=args.precision,
                    evaluate_epochs=args.evaluate_epochs,
                    patience=args.patience,
                    save_every=args.save_every or None,  # in hank-ai's fork, 0 selects the default
                    tensorboard=args.tensorboard,
                )
        except TrainingInterrupt as interrupt:
            argv = ["darknet-py", *self.name.split(), *self.build_resume_argv(args, interrupt.checkpoint)]
            logger.info(f"To resume: {format_command_line(argv)}")
            raise
        return 0


class ProjectTrainCommand(TrainCommand):
    """Train a project from `init`, score it as it goes, and keep its best weights.

    Ctrl-C saves first, and the same command resumes. --epochs, --learning-rate and --freeze are written to
    the project's cfg, so a resumed run keeps them.

    Examples:
      darknet-py train birds
      darknet-py train birds --epochs 100
    """

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("project")
        add("darknet_files", nargs="*", help=SUPPRESS)
        add("--epochs", type=float, metavar="N", help="the length of the whole run; more continues a finished one")
        add("--learning-rate", type=float, metavar="RATE", help="the peak learning rate")
        add("--freeze", type=parse_non_negative_int, metavar="N", help="leave layers 0 to N - 1 unchanged")
        add("--teacher", metavar="OTHER", help="also learn from the outputs of this project, which has the same heads")
        parser.add_flag("--restart", help="replace the project's run with a new one from the starting weights")
        parser.add_flag("--no-score", help="do not score the valid images during the run")
        super().add_arguments(parser)

    def get_train_options(self, args: Namespace) -> dict[str, Any]:
        if args.darknet_files:
            hint = "for DATA CFG WEIGHTS, use `detector train` or `classifier train`"
            raise DarknetError("train takes one project directory", hint=hint)
        options = {name: getattr(args, name) for name in ("epochs", "learning_rate", "freeze", "restart", "teacher")}
        return options | {"data": args.project, "evaluate": not args.no_score}

    def build_resume_argv(self, args: Namespace, checkpoint: Path) -> list[str]:
        return [argument for argument in self.argv if argument != "--restart"]


class DarknetTrainCommand(TrainCommand):
    """Base class of `detector train` and `classifier train`."""

    ignored_flags: ClassVar = {
        "-chart": "the chart is NAME_chart.png in the backup directory, and a resumed run continues it"
    }

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("data")
        add("cfg")
        add("weights", nargs="?", help="a backbone, a complete model for any classes, or a checkpoint")
        parser.add_darknet_flag("-clear", help="start from iteration 0, even from a checkpoint")
        add("--backup", metavar="DIR", help="for weights, log and chart (default: the .data's)")
        parser.add_flag("--overwrite", help="allow replacing another run's weights in that directory")
        add("--upto", type=parse_positive_int, metavar="N", help="load only layers 0 to N - 1 of the weights")
        parser.add_graph_options()
        super().add_arguments(parser)

    def get_train_options(self, args: Namespace) -> dict[str, Any]:
        is_checkpoint = args.weights and is_checkpoint_name(Path(args.cfg), Path(args.weights))
        if args.dialect_flag and is_checkpoint and not args.clear:
            args.dialect = None  # a resumed run keeps its dialect, which the checkpoint's header records
        names = "data cfg weights backup clear overwrite upto dialect size iou_thresh points"
        return {name: getattr(args, name) for name in names.split()} | {"evaluate": args.map}

    def build_resume_argv(self, args: Namespace, checkpoint: Path) -> list[str]:
        argv = [argument.rstrip("\r") for argument in self.argv if argument != "\r"]
        options, files = [], [args.data, args.cfg, args.weights]
        for previous, argument in pairwise(["", *argv]):
            is_upto = "--upto" in (previous, argument.partition("=")[0])
            is_clear = get_flag_name(argument if argument.startswith("-") else previous) == "-clear"  # or `-clear 1`
            if argument in files and previous != "--backup":
                files.remove(argument)
            elif not (is_upto or is_clear or argument == "--overwrite"):
                options.append(argument)
        return [args.data, args.cfg, str(checkpoint), *options]


class DetectorTrainCommand(DarknetTrainCommand):
    """Train a detector as its cfg prescribes. Give NAME_last.weights to resume; Ctrl-C saves first.

    Example:
      darknet-py detector train obj.data yolo-obj.cfg darknet53.conv.74 -map
    """

    ignored_flags: ClassVar = DarknetTrainCommand.ignored_flags | {"-thresh": "mAP does not depend on it"}

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_darknet_flag("-map", help="measure mAP@0.5 on the valid images, and keep the best weights")
        help = "the IoU threshold of a true positive for -map (default: 0.5)"
        parser.add_darknet_flag("-iou_thresh", default=0.5, help=help)
        help = "the recall points that -map averages over: 0 for all (the default), 11 or 101"
        parser.add_darknet_flag("-points", default=0, help=help)
        super().add_arguments(parser)


class ClassifierTrainCommand(DarknetTrainCommand):
    """Train a classifier as its cfg prescribes. Give NAME_last.weights to resume; Ctrl-C saves first.

    Example:
      darknet-py classifier train pets.data darknet19.cfg -topk
    """

    ignored_flags: ClassVar = DarknetTrainCommand.ignored_flags | {"-map": "-topk scores a classifier"}

    def add_arguments(self, parser: CommandParser) -> None:
        help = "measure top-1 accuracy on the valid images, and keep the best weights"
        parser.add_darknet_flag("-topk", dest="map", help=help)
        parser.set_defaults(iou_thresh=0.5, points=0)
        super().add_arguments(parser)


class ScenesCommand(Command):
    """Generate a labelled data set of circles, squares, triangles and stars on clutter.

    Example:
      darknet-py scenes scenes --count 500
    """

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("directory", help="a new or empty output directory")
        parser.add_argument("--count", type=parse_positive_int, default=200, help="the image count (default: 200)")
        parser.add_argument(
            "--size", type=parse_size, help="the image size (default: 320x240, or 64 for classification)"
        )
        parser.add_argument("--seed", type=parse_non_negative_int, default=0)
        parser.add_flag("--classification", help="one shape per image, for a classifier")
        parser.add_json_option()

    def run(self, args: Namespace) -> None:
        from darknet_py.data.synthetic import write_scenes

        data = write_scenes(
            args.directory, args.count, seed=args.seed, size=args.size, classification=args.classification
        )
        if args.json:
            return print_json({"data": str(data), "images": args.count})
        print(f"Wrote {args.count:,} images and {data}")


class _StdoutHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), flush=True)  # a closed pipe raises, so training saves a checkpoint and exits


@contextmanager
def _print_loss_lines() -> Iterator[None]:
    """Redirect the loss log lines to standard output."""
    loss_logger = logging.getLogger("darknet_py.training.console_log")
    loss_logger.addHandler(handler := _StdoutHandler())
    loss_logger.propagate = False
    try:
        yield
    finally:
        loss_logger.removeHandler(handler)
        loss_logger.propagate = True
