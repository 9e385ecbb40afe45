"""The `bench` and `speed` commands."""

import logging
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from darknet_py import zoo
from darknet_py.factory import describe_model, is_export, read_graph
from darknet_py.utils.paths import get_bundled_directory
from darknet_py.utils.tables import format_table

from .arguments import Command, CommandParser, load_model, print_json
from .values import parse_positive_int

if TYPE_CHECKING:
    from darknet_py.model import Model

logger = logging.getLogger(__name__)


class BenchCommand(Command):
    """Time a model from an image file to its result, by stage and by layer.

    Without weights, random weights are used, which does not affect the network's speed.

    Example:
      darknet-py bench cfg/yolov3.cfg --size 608
    """

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("cfg")
        parser.add_argument("weights", nargs="?")
        parser.add_argument("--image", help="the image to decode and resize (default: the demo image)")
        parser.add_argument("--runs", type=parse_positive_int, default=20, help="runs for each median time (20)")
        parser.add_model_options()
        parser.add_json_option()

    def run(self, args: Namespace) -> None:
        model = (
            load_model(args)
            if args.weights or args.cfg == zoo.DEMO_MODEL_NAME or is_export(args.cfg)
            else _create_random_model(args)
        )
        from darknet_py.benchmark import profile_model

        timings = profile_model(model, args.image or get_bundled_directory("weights") / "demo.jpg", args.runs)
        rows: list[dict[str, Any]] = []
        for layer_timing in timings.layers:
            layer = model.graph.layers[layer_timing.layers[0]]
            row: dict[str, Any] = {
                "layers": layer_timing.layers,
                "section": layer.sections[0],
                "options": layer.describe(),
            }
            rows.append(row | {"method": layer_timing.method, "ms": 1e3 * layer_timing.seconds, "flops": layer.flops})
        stages_ms = {name: 1e3 * seconds for name, seconds in timings.stages.items()}
        if args.json:
            return print_json(
                {"engine": timings.engine, "threads": timings.thread_count, "stages_ms": stages_ms, "layers": rows}
            )
        table = [("layer", "section", "", "method", "ms", "GFLOP/s")]
        for row in rows:
            gflops = f"{row['flops'] / row['ms'] / 1e6:.0f}" if row["flops"] else ""
            layer_indices = "+".join(map(str, row["layers"]))
            table.append((layer_indices, row["section"], row["options"], row["method"], f"{row['ms']:.3f}", gflops))
        if rows:  # an ONNX export has no per-layer timings
            print(format_table(table, "><<<>"), end="\n\n")
        total_ms = sum(stages_ms.values())
        print(f"{model.info.input}, {timings.engine}, threads: {timings.thread_count}")
        for name, ms in stages_ms.items():
            print(f"{name:8}{ms:9.2f} ms {ms / total_ms:4.0%}")
        print(f"{'total':8}{total_ms:9.2f} ms, {1e3 / total_ms:.1f} images a second")


class SpeedCommand(Command):
    """Time N forward passes with random weights, as Darknet does.

    Example:
      darknet-py speed cfg/yolov3-tiny.cfg 100
    """

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("cfg")
        parser.add_argument(
            "runs", nargs="?", type=parse_positive_int, default=1000, metavar="N", help="(default: 1000)"
        )
        parser.add_model_options()

    def run(self, args: Namespace) -> None:
        model = _create_random_model(args)
        from darknet_py.benchmark import measure_forward_seconds

        seconds, bflops = measure_forward_seconds(model, args.runs), model.graph.flops / 1e9
        print(f"{args.runs} evals, {seconds:f} Seconds")
        print(f"Floating Point Operations: {bflops:.2f} Bn\nFLOPS: {bflops * args.runs / seconds:.2f} Bn")
        print(f"Speed: {seconds / args.runs:f} sec/eval\nSpeed: {args.runs / seconds:f} Hz")


def _create_random_model(args: Namespace) -> "Model":
    graph = read_graph(zoo.find_cfg(args.cfg), None, args.dialect, args.size, args.fitting)
    from darknet_py.benchmark import create_benchmark_model

    model = create_benchmark_model(graph, args.device, args.precision)
    logger.info(describe_model(model))
    return model
