"""The `export` command."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from darknet_py import zoo
from darknet_py.data.datafile import read_data_file
from darknet_py.errors import DarknetError
from darknet_py.factory import load
from darknet_py.inference.options import DEFAULT_NMS, DEFAULT_THRESH
from darknet_py.utils.overwrite import check_overwrite

from .arguments import Command, CommandParser, load_model, print_json
from .values import parse_fraction, parse_positive_int


class ExportCommand(Command):
    """Write a model as one ONNX file, and check that ONNX Runtime reproduces the model's outputs.

    Examples:
      darknet-py export yolov3-tiny --out tiny.onnx --size 608x352
      darknet-py export birds --nms --preprocess
      darknet-py export my.cfg my.weights --precision int8 --data my.data
    """

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("cfg", metavar="NAME|PROJECT|CFG")
        add("weights", nargs="?")
        add("--out", metavar="FILE", help="default: the cfg's name with .onnx, in the working directory")
        add("--names", metavar="FILE", help="class names, one per line")
        parser.add_flag("--raw", help="output the heads' raw inputs, not decoded boxes and scores")
        add("--batch", type=parse_positive_int, metavar="N", help="fix the batch size (default: any)")
        add(
            "--nms",
            type=parse_fraction,
            nargs="?",
            const=DEFAULT_NMS,
            metavar="IOU",
            help=f"embed the threshold and NMS ({DEFAULT_NMS})",
        )
        add("--thresh", type=parse_fraction, help=f"with --nms, the score threshold ({DEFAULT_THRESH})")
        parser.add_flag("--preprocess", help="embed the resize: the input is an image, and the boxes are in its pixels")
        add(
            "--precision",
            dest="export_precision",
            choices=("fp32", "fp16", "int8"),
            default="fp32",
            help="int8 needs --data",
        )
        add("--data", metavar="DATA", help="a .data file: print the score before and after, and calibrate int8")
        parser.add_graph_options()
        parser.add_fitting_options()
        parser.add_json_option()
        parser.set_defaults(device="cpu", precision="fp32")

    def run(self, args: Namespace) -> None:
        if args.thresh is not None and args.nms is None:
            raise DarknetError("--thresh needs --nms")
        if args.data and args.raw:
            raise DarknetError("--data cannot score the heads of --raw")
        model = load_model(args, args.names)
        output_path = args.out or f"{model.graph.path.stem}.onnx"
        check_overwrite(output_path, (args.names, args.data, *zoo.resolve_model_files(args.cfg, args.weights)))
        from darknet_py.evaluation import build_eval_set, score_model
        from darknet_py.export.calibration import sample_calibration_images
        from darknet_py.export.exporter import export_onnx

        calibration_images, eval_set = [], None
        if args.data:
            data = read_data_file(args.data)
            eval_set = build_eval_set(model.info, data, names=model.names)
            if args.export_precision == "int8":
                calibration_images = sample_calibration_images(data, eval_set.images)
                eval_set = eval_set.exclude_images(calibration_images)
        thresh = DEFAULT_THRESH if args.thresh is None else args.thresh
        max_error = export_onnx(
            model,
            output_path,
            thresh=thresh,
            precision=args.export_precision,
            calibration=calibration_images,
            raw=args.raw,
            batch=args.batch,
            nms=args.nms,
            preprocess=args.preprocess,
        )
        result: dict[str, Any] = {"path": output_path, "error": max_error, "bytes": Path(output_path).stat().st_size}
        if eval_set:
            score_before, score_after = (
                score_model(scored_model, eval_set).value for scored_model in (model, load(output_path))
            )
            result |= {"before": score_before, "after": score_after, "images": len(eval_set.images)}
        if args.json:
            return print_json(result)
        print(f"Saved {output_path}, of {result['bytes'] / 1e6:.1f} MB.")
        if not calibration_images:
            print(f"ONNX Runtime gives the same outputs to within {max_error:.0e}.")
        if eval_set:
            metric = "mAP@0.5" if model.graph.detectors else "Top-1 accuracy"
            calibration_text = f" ({len(calibration_images)} others calibrated it)" if calibration_images else ""
            print(
                f"{metric} on {len(eval_set.images):,} images{calibration_text}: "
                f"{score_before:.2%} before, {score_after:.2%} after."
            )
