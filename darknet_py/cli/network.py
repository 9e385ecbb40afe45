"""Commands that inspect or truncate a network without running it."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from darknet_py import zoo
from darknet_py.backends.llvm.target import describe_cpu_backend
from darknet_py.cfg.forks import describe_forks
from darknet_py.cfg.settings import format_settings
from darknet_py.errors import DarknetError
from darknet_py.factory import check_masks, find_names, read_graph
from darknet_py.graph import Graph
from darknet_py.layers.base import Shape
from darknet_py.layout import ProjectLayout
from darknet_py.utils.overwrite import IMAGE_FILE_TYPE, check_overwrite, make_signature_matcher
from darknet_py.weights.io import WEIGHTS_FILE_TYPE, WeightsHeader, read_header, read_weights, write_weights
from darknet_py.zoo.match import find_matching_models

from .arguments import Command, CommandParser, print_json
from .values import parse_positive_int


class InfoCommand(Command):
    """Print a network's layers, parameters and BFLOPs, and check a weights file against it.

    For a weights file alone, print its header and the published models that it matches.

    Examples:
      darknet-py info yolov3 --plot yolov3.svg
      darknet-py info unknown.weights
    """

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("cfg", metavar="NAME|PROJECT|CFG|WEIGHTS")
        parser.add_argument("weights", nargs="?")
        parser.add_argument("--plot", metavar="FILE", help="draw the network as .svg, .png or .pdf")
        parser.add_graph_options()
        parser.add_json_option()

    def run(self, args: Namespace) -> None:
        if args.weights is None and _is_weights_file(Path(args.cfg)):
            return _print_weights_info(args)
        if ProjectLayout.find(Path(args.cfg)):
            args.cfg, args.weights = zoo.resolve_model_files(args.cfg, args.weights)
        graph = read_graph(args.cfg, args.weights, args.dialect, args.size)
        if args.plot:
            check_overwrite(args.plot, (graph.path, args.weights), IMAGE_FILE_TYPE)
        metadata, published_model = _serialize_graph(graph), None
        if args.weights:
            weights_path = zoo.find_weights(args.weights)
            loaded_weights = read_weights(weights_path, graph, partial=True)
            expected_byte_count = loaded_weights.header.format.size + 4 * sum(
                graph.layers[i].parameter_count for i in loaded_weights.layer_weights
            )
            if loaded_weights.missing_layers and weights_path.stat().st_size != expected_byte_count:
                read_weights(weights_path, graph)  # not a backbone: this raises, and names the matching class count
            if published_model := zoo.identify_coco_model(weights_path):
                check_masks(graph, published_model)
            version = ".".join(map(str, loaded_weights.header.version))
            metadata["weights"] = {
                "path": str(weights_path),
                "version": version,
                "seen": loaded_weights.header.seen,
                "missing_layers": loaded_weights.missing_layers,
            }
        if args.plot:
            from darknet_py.viz.diagram import plot_graph

            plot_graph(graph, args.plot, find_names(None, graph.info, published_model))
        if args.json:
            return print_json(metadata)
        print(f"{graph}\n\ninput    {graph.input}\ndialect  {graph.dialect.name} ({graph.dialect_reason})")
        print(f"C forks  {describe_forks(graph.sections)}")
        if settings_text := format_settings(graph.settings):
            print(f"settings {settings_text}")
        if graph.heads:
            print(f"fitting  {graph.fitting} ({graph.fitting_reason})")
            box_count_text = f", {metadata['boxes']:,} boxes" if graph.detectors else ""
            print(f"heads    {', '.join(map(str, metadata['heads']))}: {graph.classes} classes{box_count_text}")
        if args.weights:
            backbone_text = (
                f"a backbone, without {len(loaded_weights.missing_layers)} layers from "
                f"{min(loaded_weights.missing_layers or [0])} on"
            )
            print(f"weights  version {version}, {loaded_weights.header.seen:,} images seen, ", end="")
            print(backbone_text if loaded_weights.missing_layers else "complete")
            print(f"         {weights_path}")
        else:
            print(f"weights  {metadata['weights_bytes']:,} bytes")
        print(f"engine   {metadata['engine']}")


class PartialCommand(Command):
    """Save layers 0 to N - 1 as a backbone to train from.

    Example:
      darknet-py partial cfg/yolov3.cfg weights/yolov3.weights yolov3.conv.81 81
    """

    def add_arguments(self, parser: CommandParser) -> None:
        for name in ("cfg", "weights", "output"):
            parser.add_argument(name)
        parser.add_argument("layers", type=parse_positive_int, metavar="N")
        parser.add_graph_options()

    def run(self, args: Namespace) -> None:
        cfg, weights = zoo.find_cfg(args.cfg), zoo.find_weights(args.weights)
        # A backbone with all layers has the file size of a trained model, but its header has seen=0.
        check_overwrite(args.output, (cfg, weights), make_signature_matcher("a backbone", rb".{12}\0{4}"))
        graph = read_graph(cfg, weights, args.dialect, args.size)
        loaded_weights = read_weights(weights, graph, upto=args.layers)
        write_weights(
            args.output, graph, loaded_weights.layer_weights, WeightsHeader.from_dialect(graph.dialect), args.layers
        )
        print(f"Saved layers 0 to {args.layers - 1} to {args.output}")


class OpsCommand(Command):
    """Count the floating point operations of one forward pass, as Darknet does.

    Example:
      darknet-py ops cfg/yolov3.cfg
    """

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("cfg")
        parser.add_graph_options()

    def run(self, args: Namespace) -> None:
        flops = read_graph(args.cfg, None, args.dialect, args.size).flops
        print(f"Floating Point Operations: {flops}\nFloating Point Operations: {flops / 1e9:.2f} Bn")


def _is_weights_file(path: Path) -> bool:
    """Test the suffix, and then the header: backbones have names such as yolov4.conv.137."""
    return path.is_file() and (path.suffix.lower() == ".weights" or WEIGHTS_FILE_TYPE.matches(path))


def _print_weights_info(args: Namespace) -> None:
    """Print the header of the weights file `args.cfg`, and the models that it matches."""
    path = Path(args.cfg)
    if args.plot or args.size or args.dialect:
        raise DarknetError("--plot, --size and --dialect need a cfg", hint=f"use darknet-py info CFG {path}")
    header, byte_count, matches = read_header(path), path.stat().st_size, find_matching_models(path)
    version = ".".join(map(str, header.version))
    if args.json:
        records = [
            {"name": match.name, "evidence": match.evidence, "classes": match.class_count, "layers": match.layer_count}
            for match in matches
        ]
        return print_json(
            {"weights": {"version": version, "seen": header.seen}, "weights_bytes": byte_count, "matches": records}
        )
    print(f"weights  version {version}, {header.seen:,} images seen, {byte_count:,} bytes")
    for match in matches:
        classes_text = f" with classes={match.class_count}" if match.class_count else ""
        layers_text = f", layers 0 to {match.layer_count - 1}" if match.layer_count else ""
        print(f"fits     {match.name}{classes_text}{layers_text} (by {match.evidence})")
    if not matches:
        print("fits     no published model or bundled cfg; `darknet-py info CFG WEIGHTS` checks another cfg")


def _serialize_shape(shape: Shape) -> dict[str, int]:
    return {"channels": shape.channels, "height": shape.height, "width": shape.width}


def _serialize_graph(graph: Graph) -> dict[str, Any]:
    return {
        "input": _serialize_shape(graph.input),
        "dialect": graph.dialect.name,
        "dialect_reason": graph.dialect_reason,
        "fitting": graph.fitting,
        "fitting_reason": graph.fitting_reason,
        "engine": describe_cpu_backend(),
        "classes": graph.classes,
        "heads": [head.index for head in graph.heads],
        "boxes": sum(head.box_count for head in graph.detectors),
        "parameters": graph.parameters,
        "weights_bytes": 20 + 4 * graph.parameters,
        "flops": graph.flops,
        "layers": [
            {"index": layer.index, "section": layer.sections[0], "inputs": layer.inputs}
            | _serialize_shape(layer.shape)
            | {"parameters": layer.parameter_count, "flops": layer.flops}
            for layer in graph.layers
        ],
    }
