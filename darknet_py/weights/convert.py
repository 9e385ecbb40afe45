"""Convert a PyTorch port's checkpoint to a .weights file and its cfg."""

import logging
import pickle
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from darknet_py.cfg.edit import edit_text
from darknet_py.cfg.sections import Section, parse_sections
from darknet_py.errors import DarknetError
from darknet_py.graph import Graph, parse_cfg
from darknet_py.layers.base import BATCH_NORM_EPS, Layer
from darknet_py.layers.heads.yolo import Yolo
from darknet_py.types import PathLike
from darknet_py.utils import limits
from darknet_py.utils.extras import require_package
from darknet_py.utils.files import read_text, write_atomically
from darknet_py.utils.messages import truncate_repr
from darknet_py.utils.overwrite import check_overwrite, make_signature_matcher

from .io import WEIGHTS_FILE_TYPE, LayerWeights, WeightsHeader, validate_layer_weights, write_weights
from .ports import PORTS, KeyEdits, PortBehavior, compute_cfg_edits, get_port, list_differences

logger = logging.getLogger(__name__)
_HEADING = "# Written by darknet-py convert"
_CONVERTED_CFG_FILE_TYPE = make_signature_matcher("a cfg that `convert` wrote", _HEADING.encode())
_STATE_KEY_PATTERN = re.compile(r"(?:module\.)?module_list\.([0-9]{1,9})\.(.+)")  # DataParallel adds the first part
_STATE_DICT_KEYS = ("model", "state_dict", "model_state_dict")  # the ports' key, and those of custom scripts
_IGNORED_KEY_SUFFIXES = ("num_batches_tracked", "total_ops", "total_params", "anchor_grid")
_DARKNET_NAMES = {
    r"(conv_\d+|Conv2d)\.weight|w": "weights",
    r"(conv_\d+|Conv2d|batch_norm_\d+|BatchNorm2d)\.bias": "biases",
    r"(batch_norm_\d+|BatchNorm2d)\.weight": "scales",
    r"(batch_norm_\d+|BatchNorm2d)\.running_mean": "rolling_mean",
    r"(batch_norm_\d+|BatchNorm2d)\.running_var": "rolling_variance",
    r"yolo_\d+\.anchors": "anchors",
}


PortName = Literal["eriklindernoren", "ultralytics", "ultralytics-2019", "wongkinyiu"]


class Conversion(NamedTuple):
    """The result of `convert`: output paths, the port's name, the changes made and the remaining differences."""

    cfg: Path
    weights: Path
    port: str
    changes: list[str]  # made to the cfg and the weights, so that Darknet computes what the port did
    differences: list[str]  # that remain


def convert(
    checkpoint: PathLike, cfg: PathLike, out: PathLike | None = None, *, port: PortName | None = None
) -> Conversion:
    """Convert a PyTorch port's checkpoint to a .weights file, and a cfg that computes what the port did.

    Args:
        checkpoint: A .pt or .pth file. No code in it is run.
        cfg: The cfg that the port was given.
        out: The .weights file to write; the new cfg is written beside it. By default `NAME-darknet.weights`
            in the working directory, where NAME is the checkpoint's.
        port: The port that wrote the checkpoint. Needed only where the checkpoint does not identify it.

    Returns:
        The two paths, the port's name, the changes made, and the remaining differences from the port.

    Raises:
        DarknetError: The checkpoint is unreadable, holds Python objects or does not match `cfg`; the port is
            ambiguous; or an output would replace an input or another type of file.
        OSError: A file cannot be opened or written.
    """
    weights = Path(out or f"{Path(checkpoint).stem}-darknet.weights")
    if weights.suffix != ".weights":
        raise DarknetError("does not name a weights file", weights, hint="end it in .weights")
    new_cfg = weights.with_suffix(".cfg")
    check_overwrite(weights, (checkpoint, cfg), WEIGHTS_FILE_TYPE)
    check_overwrite(new_cfg, (checkpoint, cfg), _CONVERTED_CFG_FILE_TYPE)
    content = _load_checkpoint(checkpoint)
    state_dict = _extract_state_dict(checkpoint, content)
    source_port = get_port(port) if port else _detect_port(checkpoint, content, state_dict)
    text = read_text(cfg, limits.MAX_CFG_BYTES)
    sections = parse_sections(text, Path(cfg))
    if not sections:
        raise DarknetError("does not start with [net]", cfg)
    edits = compute_cfg_edits(source_port, sections)
    text = f"{_HEADING}, for weights that were trained with {source_port.name}.\n{edit_text(text, sections, edits)}"
    text = text.replace("[route_lhalf]", "[route]")
    graph = _parse_edited_cfg(text, new_cfg, sections)
    layer_weights = _build_layer_weights(checkpoint, state_dict, graph)
    changes = _describe_edits(edits) + _adapt_weights(layer_weights, graph, source_port)
    with write_atomically(new_cfg) as temporary_path:
        temporary_path.write_text(text, "utf-8", "surrogateescape")
        write_weights(weights, graph, layer_weights, WeightsHeader.from_dialect(graph.dialect))
    remaining = list_differences(source_port, sections)
    for difference in remaining:
        logger.warning(difference)
    return Conversion(new_cfg, weights, source_port.name, changes, remaining)


def _load_checkpoint(path: PathLike) -> Any:
    """Load only tensors and primitive data, so that a checkpoint cannot execute code."""
    require_package("torch")
    import torch

    from .legacy_checkpoint import load_legacy_checkpoint

    # The ports store their best scores as NumPy values, whose constructors moved in NumPy 2.
    safe_globals: list[Any] = [np.ndarray, np.dtype, np.dtypes.Float32DType, np.dtypes.Float64DType]
    for value in np.zeros(1), np.float64(0):
        constructor: Any = value.__reduce__()[0]
        safe_globals += [(constructor, f"numpy.{core}.multiarray.{constructor.__name__}") for core in ("core", "_core")]
    with open(path, "rb") as file, torch.serialization.safe_globals(safe_globals):
        try:
            if not file.peek(2).startswith(b"PK"):
                return load_legacy_checkpoint(file)
            return torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # a corrupt file raises many exception types
            global_match = isinstance(error, pickle.UnpicklingError) and re.search(r"GLOBAL (\S+)", str(error))
            if global_match:
                message = f"holds Python objects ({global_match[1]}), and reading those could run any code"
                hint = "if it is a model made from a cfg, save its state_dict() and convert that"
                raise DarknetError(message, path, hint=hint) from None
            hint = "the checkpoint comes first, then the cfg; or was its download cut short?"
            raise DarknetError("cannot be read as a PyTorch checkpoint", path, hint=hint) from error


def _extract_state_dict(path: PathLike, content: Any) -> dict[str, Any]:
    wrapped = [content.get(key) for key in _STATE_DICT_KEYS] if isinstance(content, Mapping) else []
    candidates = (candidate for candidate in (content, *wrapped) if isinstance(candidate, Mapping))
    if not (
        state := next(
            (candidate for candidate in candidates if any(_STATE_KEY_PATTERN.fullmatch(str(key)) for key in candidate)),
            None,
        )
    ):
        hint = "only models that a port built from a .cfg can be converted, not those from a .yaml"
        raise DarknetError("has no tensors named module_list.N", path, hint=hint)
    return {str(key): value for key, value in state.items() if not str(key).endswith(_IGNORED_KEY_SUFFIXES)}


def _detect_port(path: PathLike, content: Mapping[str, Any], state: Mapping[str, Any]) -> PortBehavior:
    if not any(".Conv2d." in key for key in state):
        has_anchors = any(key.endswith(".anchors") for key in state)
        return PORTS["ultralytics-2019" if "model" in content and not has_anchors else "eriklindernoren"]
    if "best_fitness_ap" in content:
        return PORTS["wongkinyiu"]
    hint = (
        "give --port ultralytics (also for WongKinYiu's before 17 November 2020), "
        "--port ultralytics-2019 (before 14 March 2020) or --port wongkinyiu"
    )
    raise DarknetError("could come from several ports, which compute different boxes from it", path, hint=hint)


def _parse_edited_cfg(text: str, path: Path, originals: Sequence[Section]) -> Graph:
    """Parse the edited cfg. It is not written yet, so errors refer to the section in the original cfg."""
    try:
        return parse_cfg(text, path)
    except DarknetError as error:
        section_index = sum(section.line <= (error.line or 0) for section in parse_sections(text, path)) - 1
        original = originals[max(section_index, 0)]
        raise DarknetError(error.message, original.path, original.line, error.hint) from None


def _build_layer_weights(path: PathLike, state: Mapping[str, Any], graph: Graph) -> LayerWeights:
    """Return the tensors under Darknet's names, after validating them against the graph."""
    import torch

    layer_weights: LayerWeights = defaultdict(dict)
    hint = "give the cfg that it was trained with"
    for key, tensor in state.items():
        match = _STATE_KEY_PATTERN.fullmatch(key)
        names = [name for pattern, name in _DARKNET_NAMES.items() if match and re.fullmatch(pattern, match[2])]
        if not (match and names and isinstance(tensor, torch.Tensor)):
            raise DarknetError(f"holds {truncate_repr(key)}, which has no equivalent in Darknet", path)
        if int(match[1]) >= len(graph.layers):
            raise DarknetError(f"has a layer {match[1]}, and the cfg does not", path, hint=hint)
        layer_weights[int(match[1])][names[0]] = tensor.detach().float().numpy().copy()
    for layer in graph.layers:
        if mismatch := _describe_mismatch(layer, layer_weights[layer.index]):
            raise DarknetError(f"layer {layer.index} [{layer.sections[0]}] {mismatch}", path, hint=hint)
        validate_layer_weights(path, layer, layer_weights[layer.index])
    return layer_weights


def _describe_mismatch(layer: Layer, tensors: dict[str, np.ndarray]) -> str | None:
    if isinstance(layer, Yolo) and "anchors" in tensors:
        checkpoint_anchors, cfg_anchors = (
            tensors["anchors"].ravel().tolist(),
            np.ravel([layer.anchors[n] for n in layer.mask]),
        )
        if checkpoint_anchors != cfg_anchors.astype(np.float32).tolist():
            return (
                f"was trained with the anchors {','.join(f'{length:g}' for length in checkpoint_anchors)}, "
                "not the cfg's"
            )
        return None
    shapes = {param.name: param.shape for param in layer.params()}
    if layer.sums_inputs and shapes:
        shapes["weights"] = (len(layer.inputs),)
    for name in sorted(shapes.keys() | tensors.keys(), reverse=True):
        if name not in tensors or name not in shapes:
            return f"has {name} in the {'cfg' if name in shapes else 'checkpoint'} only"
        if tensors[name].shape != shapes[name]:
            return f"has {name} of shape {tensors[name].shape}, where the cfg has {shapes[name]}"
    return None


def _adapt_weights(layer_weights: LayerWeights, graph: Graph, port: PortBehavior) -> list[str]:
    """Fold the port's arithmetic differences into the weights in place, and describe each change."""
    changes = []
    if port.eps != BATCH_NORM_EPS:
        changes.append(f"variances take up the port's batch-norm epsilon of {port.eps:g}")
    for layer in graph.layers:
        tensors = layer_weights[layer.index]
        if "rolling_variance" in tensors:
            tensors["rolling_variance"] += port.eps - BATCH_NORM_EPS
        if layer.sums_inputs and tensors:
            tensors["weights"] = (1 + np.tanh(tensors["weights"] / 2)) / len(layer.inputs)  # 2 sigmoid(w) / n
            changes.append(f"layer {layer.index}: the shortcut's weights have the port's sigmoid applied")
    if port.skips_only_class and graph.classes == 1:
        for head in graph.detectors:
            if class_layer := graph.find_class_layer(head):
                tensors = layer_weights[class_layer.index]
                tensors["weights"][5::6], tensors["biases"][5::6] = 0, 20  # each anchor's class entry
        changes.append("the only class, which the port never trained, has probability 1")
    return changes


def _describe_edits(edits: Mapping[int, KeyEdits]) -> list[str]:
    """Return one line for each distinct edit, with the layers that it applies to."""
    layers = defaultdict(list)
    for section_index, keys in edits.items():
        assignments = [f"no {key}" if value is None else f"{key}={value}" for key, value in keys.items()]
        layers[", ".join(assignments)].append(str(section_index - 1) if section_index else "[net]")
    return [f"{assignments} in {', '.join(locations)}" for assignments, locations in layers.items()]
