"""The `map` command."""

import os
from argparse import Namespace
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from darknet_py import zoo
from darknet_py.data.datafile import read_names
from darknet_py.distributed import init_job_processes
from darknet_py.errors import DarknetError
from darknet_py.factory import is_export
from darknet_py.layout import ProjectLayout

from .arguments import Command, CommandParser, load_model, print_json
from .evaluate import add_detection_options, add_scoring_options, build_json_record, score_and_print
from .project import add_dataset_options

if TYPE_CHECKING:
    from darknet_py.data.dataset import AnnotatedDataset
    from darknet_py.evaluation import EvalSet
    from darknet_py.inference.predictor import Predictor


class MapCommand(Command):
    """Score a model, or compare several in one table by class. A classifier gets its top-1 accuracy.

    A MODEL is a project, which stands for its best weights; a published model's name; an export; or a cfg
    or a project followed by weights. The labels' classes are matched to each model's by name.

    Examples:
      darknet-py map birds
      darknet-py map birds birds2 yolov4-tiny --data new-photos --metric coco
    """

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("models", nargs="+", metavar="MODEL")
        add("--data", metavar="DATASET", help="anything that `init` reads (default: the first project)")
        add("--split", default="valid", help="train, valid, test or all (default: valid, or else test, or else all)")
        add_scoring_options(parser)
        add_detection_options(parser)
        parser.add_json_option()
        parser.begin_group("reading the labels of --data")
        add_dataset_options(parser)
        parser.begin_group("model and device")
        parser.add_model_options(multi_gpu=True)

    def can_distribute(self, args: Namespace) -> bool:
        return True

    def run(self, args: Namespace) -> None:
        model_files = _pair_models_with_weights(args.models)
        args.data = args.data or next((cfg for cfg, _ in model_files if ProjectLayout.find(Path(cfg))), None)
        if args.data is None:
            raise DarknetError("there are no images to score", hint="give a project, or a labelled set with --data")
        if len(model_files) > 1 and (args.pictures or args.report):
            raise DarknetError("--pictures and --report take one model")
        models = [load_model(Namespace(**vars(args), cfg=cfg, weights=weights)) for cfg, weights in model_files]
        if len({model.info.is_detector for model in models}) > 1:
            raise DarknetError("a detector cannot be compared with a classifier")
        eval_sets = _build_eval_sets(args, models)
        if len(models) == 1:
            return score_and_print(args, models[0], eval_sets[0])
        from darknet_py.evaluation import score_as_job
        from darknet_py.evaluation.table import format_score_table

        with init_job_processes() as context:
            reports = [score_as_job(model, eval_set, context) for model, eval_set in zip(models, eval_sets)]
        names = [weights or cfg for cfg, weights in model_files]
        if context.is_main_process and args.json:
            print_json(
                [{"model": name} | record for name, record in zip(names, map(build_json_record, models, reports))]
            )
        elif context.is_main_process:
            print(format_score_table(names, reports))


def _pair_models_with_weights(arguments: Sequence[str]) -> list[tuple[str, str | None]]:
    """Group `arguments` into (model, weights or None) pairs."""
    pairs: list[tuple[str, str | None]] = []
    for argument in arguments:
        is_model = zoo.implies_weights(argument) or is_export(argument) or argument.lower().endswith(".cfg")
        if not is_model and (os.path.isdir(argument) or argument.lower().endswith((".data", ".json", ".yaml", ".yml"))):
            raise DarknetError("is not a model", argument, hint="give a data set with --data")
        if not is_model and pairs and pairs[-1][1] is None:
            pairs[-1] = pairs[-1][0], argument
        else:
            pairs.append((argument, None))
    return pairs


def _build_eval_sets(args: Namespace, models: Sequence["Predictor"]) -> list["EvalSet"]:
    """Read and validate the labels for every model, before any of them runs."""
    from darknet_py.data.load import load_dataset
    from darknet_py.evaluation import build_eval_set
    from darknet_py.evaluation.datasets import build_dataset_eval_set, find_own_data_file

    @cache
    def read_dataset() -> "AnnotatedDataset":
        names = read_names(args.names) if args.names else None
        options = args.format, args.unlabelled, args.sizes, args.max_loss
        dataset = load_dataset(Path(args.data), not models[0].info.is_detector, names, *options)
        dataset.report.log_warnings()
        return dataset

    keys = "split", "thresh", "iou_thresh", "points", "fitting", "min_score", "nms", "tile"
    eval_sets = []
    for model in models:
        options: dict[str, Any] = {key: getattr(args, key) for key in keys} | {"names": model.names}
        options["metric"] = None if args.metric == "voc" else args.metric  # a classifier's default is "top"
        if args.split != "all" and (data_file := find_own_data_file(model.info, args.data)):
            eval_sets.append(build_eval_set(model.info, data_file, **options))
        else:
            eval_sets.append(build_dataset_eval_set(model.info, read_dataset(), args.data, **options))
    return eval_sets
