"""Commands that prepare and check a data set."""

import os
from argparse import BooleanOptionalAction, Namespace
from pathlib import Path

from darknet_py.cfg.dialect import DIALECTS
from darknet_py.cfg.forks import describe_forks
from darknet_py.cfg.settings import RECIPES
from darknet_py.data.accounting import MAX_LOSS_FRACTION
from darknet_py.errors import DarknetError
from darknet_py.graph import read_cfg
from darknet_py.utils.shell import format_command_line

from .arguments import Command, CommandParser, print_json
from .values import parse_assignments, parse_non_negative_int, parse_positive_int, parse_size


class InitCommand(Command):
    """Write a project that is ready to train: cfg, .data, .names, image lists and starting weights.

    DATASET is a directory of images with YOLO text labels, VOC XML or COCO JSON (for a classifier, one
    directory per class), or a .data, .json or .yaml file. It is not modified, and its split is kept. Several
    are merged by class name. The weights of classes with the same names are kept.

    Examples:
      darknet-py init photos --from yolov3-tiny --out birds
      darknet-py init photos more-photos --from birds --out birds2
    """

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("dataset", nargs="+")
        add("--from", dest="model", required=True, metavar="MODEL", help="a published model, a cfg or a project")
        add("--weights", help="a complete model or a backbone (default: the model's, or the project's best)")
        add("--weights-cfg", metavar="CFG", help="the cfg of the weights, if MODEL is an edit of it")
        add("--out", metavar="DIR", help="a new or empty directory (default: ./DATASET-MODEL)")
        add("--classes", nargs="+", action="extend", metavar="A,B", help="keep only these, in this order")
        add(
            "--rename",
            nargs="+",
            action="extend",
            type=parse_assignments,
            default=[],
            metavar="OLD=NEW,...",
            help="rename classes; two with one new name are merged",
        )
        add("--iterations", type=parse_positive_int, metavar="N", help="max_batches (default: by the number of images)")
        add("--batch", type=parse_positive_int, metavar="N", help="the batch size")
        add("--size", type=parse_size, help="the input size, as 608 or 608x352 (default: the cfg's)")
        add("--fitting", choices=("letterbox", "stretch"), help="the resize mode (default: the one the forks share)")
        add("--recipe", choices=RECIPES, help="how to train (default: dynamic for [yolo] heads; darknet trains as C)")
        parser.add_flag("--anchors", help="fit new anchors to the training boxes")
        add("--tile", type=parse_non_negative_int, metavar="N", help="train and detect on tiles of N image pixels")
        add("--flip-vertical", action=BooleanOptionalAction, help="also flip the training images upside down")
        add("--quarter-turns", action=BooleanOptionalAction, help="also rotate them by multiples of 90 degrees")
        add_dataset_options(parser)
        add("--copy", action="store_true", default=os.name == "nt", help="copy the images instead of linking them")
        parser.add_json_option()

    def run(self, args: Namespace) -> None:
        from darknet_py.project.create import init_project

        rename_pairs = [pair for pairs in args.rename for pair in pairs]
        if len(rename := dict(rename_pairs)) < len(set(rename_pairs)):
            raise DarknetError("--rename gives one class two new names")
        project = init_project(
            args.dataset,
            args.model,
            args.out,
            rename=rename,
            weights=args.weights,
            weights_cfg=args.weights_cfg,
            names=args.names,
            classes=args.classes,
            iterations=args.iterations,
            batch=args.batch,
            size=args.size,
            fitting=args.fitting,
            recipe=args.recipe,
            anchors=args.anchors,
            tile=args.tile,
            flip_vertical=args.flip_vertical,
            quarter_turns=args.quarter_turns,
            format=args.format,
            unlabelled=args.unlabelled,
            sizes=args.sizes,
            max_loss=args.max_loss,
            copy=args.copy,
        )
        if args.json:
            return print_json(
                {
                    "data": str(project.data),
                    "cfg": str(project.cfg),
                    "weights": project.weights and str(project.weights),
                    "names": project.names,
                    "format": project.format,
                    "images": project.images,
                    "iterations": project.iterations,
                    "source": project.source_weights and str(project.source_weights),
                    "known": project.known_names,
                    "command": project.command,
                }
            )
        format_names = {
            "voc": "VOC XML",
            "coco": "COCO JSON",
            "createml": "CreateML JSON",
            "darknet": "text labels",
            "folders": "class directories",
        }
        counts_text = ", ".join(f"{count:,} {split}" for split, count in project.images.items() if count)
        names = ", ".join([*project.names[:10], "..."] if len(project.names) > 10 else project.names)
        print(f"Read {format_names[project.format]}: {counts_text} images; {len(project.names)} classes: {names}")
        print(f"Wrote {project.cfg} ({project.iterations:,} iterations) and {project.data}")
        print(f"C forks that run it: {describe_forks(read_cfg(project.cfg).sections)}")
        if project.weights:
            print(
                f"Training starts from {project.source_weights}, "
                f"which knows {len(project.known_names):,} of the classes"
            )
        else:
            print("There are no weights to start from, so training starts from scratch; see --weights")
        commands = (["darknet-py", name, project.command[-1]] for name in ("check", "train"))
        print("Next:", *map(format_command_line, commands), sep="\n  ")


class CheckCommand(Command):
    """List every problem of a data set, with its class counts, box sizes and anchor fit.

    With a cfg (by default the one named like the .data file), also save an image of augmented samples.
    DATA may also be a directory, or any other data set that `init` reads. The exit status is 1 if there is a problem.

    Example:
      darknet-py check birds
    """

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("data")
        parser.add_argument("cfg", nargs="?")
        parser.add_argument("weights", nargs="?", help="the starting weights (default: the project's)")
        parser.add_argument("--dialect", choices=DIALECTS, help="as given to training")
        parser.add_flag("--all", help="list every problem, not only the first few of each category")
        parser.add_argument("--picture", metavar="FILE", help="where to save the batch (default: NAME-batch.jpg)")
        parser.add_json_option()

    def run(self, args: Namespace) -> int:
        from darknet_py.project.check import check_data

        sample_sheet_path = args.picture or f"{Path(os.path.abspath(args.data)).stem}-batch.jpg"
        report = check_data(args.data, args.cfg, sample_sheet_path, weights=args.weights, dialect=args.dialect)
        if args.json:
            print_json(report.as_dict())
        else:
            print(report.format_text(None) if args.all else report)
        return int(not report.ok)


def add_dataset_options(parser: CommandParser) -> None:
    """Add the options with which `load_dataset` reads labels."""
    add = parser.add_argument
    add("--names", metavar="FILE", help="all class names, one per line; for text labels, in class id order")
    add(
        "--format",
        choices=("voc", "coco", "darknet", "createml"),
        help="the label format to read (default: the first found)",
    )
    add("--unlabelled", choices=("error", "skip", "background"), default="error", help="images without labels")
    add("--sizes", choices=("stated", "actual"), help="the image size that the boxes refer to, if the two differ")
    add(
        "--max-loss",
        type=float,
        default=MAX_LOSS_FRACTION,
        metavar="FRACTION",
        help="the fraction of images, label files or boxes that may be dropped or clipped (default: %(default)s)",
    )
