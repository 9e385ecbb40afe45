"""Create a model from .cfg and .weights paths, an ONNX file, or a model name."""

import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from darknet_py import zoo
from darknet_py.cfg.dialect import DIALECTS
from darknet_py.data.datafile import read_names
from darknet_py.errors import DarknetError
from darknet_py.graph import Graph, read_cfg, reject_non_cfg_file
from darknet_py.model_info import ModelInfo
from darknet_py.types import DialectName, Fitting, PathLike, Precision, Size
from darknet_py.weights.init import initialize_weights
from darknet_py.weights.io import WeightsHeader, read_header, read_weights
from darknet_py.weights.transfer import read_edited_weights
from darknet_py.zoo.published import PublishedModel

if TYPE_CHECKING:
    from darknet_py.export.onnx_model import OnnxModel
    from darknet_py.inference.predictor import Predictor
    from darknet_py.model import Model

logger = logging.getLogger(__name__)
Names = PathLike | Sequence[str] | None


def read_graph(
    cfg: PathLike,
    weights: PathLike | None = None,
    dialect: str | None = None,
    size: int | Size | None = None,
    fitting: Fitting | None = None,
) -> Graph:
    """Read the cfg at `size`. Unless given, the dialect and fitting are inferred from the two files."""
    path = zoo.find_cfg(cfg)
    reject_non_cfg_file(path)
    version = None if weights is None else read_header(zoo.find_weights(weights)).version
    graph = read_cfg(path, dialect, version, fitting)
    if size is None:
        return graph
    return graph.resized(size, size) if isinstance(size, int) else graph.resized(*size)


def load(
    cfg: PathLike,
    weights: PathLike | None = None,
    names: Names = None,
    *,
    dialect: DialectName | None = None,
    size: int | Size | None = None,
    fitting: Fitting | None = None,
    device: str = "auto",
    precision: Precision = "fp32",
    partial: bool = False,
    upto: int | None = None,
    weights_cfg: PathLike | None = None,
) -> "Model | Any":  # Any stands for OnnxModel: a plain union would make every use of `network` a type error
    """Load a model from its .cfg and .weights files, by name, from a project, or from an ONNX export.

    Args:
        cfg: A .cfg file; a published model's name such as "yolov3", which is downloaded once; a project
            directory; or an .onnx file from `export_onnx`.
        weights: A .weights file, or a published one's name. A model's name and an export need none, and a
            project defaults to its best weights.
        names: The class names, or a file of them. The default is a .names file beside the cfg, else a published
            model's own, else the class ids.
        dialect: The fork whose behavior to follow. By default it is inferred from the two files.
        size: The input's (width, height) in pixels, or one number for both. The default is the cfg's.
        fitting: How images are resized to the input. By default it is as the model was trained.
        device: "cpu", "cuda", "cuda:N", or "auto" for a GPU if one works.
        precision: "fp32", "fp16" (GPU only), or "fast" for the device's quickest arithmetic.
        partial: Accept a backbone's weights, or none. The other layers get initial values for training.
        upto: Read only the first `upto` layers from `weights`, and initialize the others.
        weights_cfg: The cfg that `weights` were trained with, if `cfg` is an edit of it. Matching layers keep their
            weights, narrowed or widened to fit, and the others are initialized.

    Returns:
        A `Model`; or for an export, an `OnnxModel`, which has only the members of `Predictor`.

    Raises:
        DarknetError: A file is malformed, the weights do not match the cfg, or an option is invalid.
        OSError: A file cannot be opened.
    """
    if is_export(cfg):
        fixed_options = {"weights": weights, "partial": partial, "upto": upto, "precision": precision != "fp32"}
        fixed_options["weights_cfg"] = weights_cfg
        _reject_export_options(cfg, device=str(device) not in ("auto", "cpu"), **fixed_options)
        return _load_export(cfg, names, dialect, size, fitting)
    requested_source = cfg if weights is None else weights
    cfg, weights = zoo.resolve_model_files(cfg, weights)
    graph, published_model = read_graph(cfg, weights, dialect, size, fitting), None
    if weights is not None:
        if weights_cfg is None:
            weights_file = read_weights(weights, graph, partial, upto)
        else:
            weights_file = read_edited_weights(weights, read_graph(weights_cfg, weights, dialect), graph, upto)
        layer_weights = (
            initialize_weights(graph) | weights_file.layer_weights
            if weights_file.missing_layers
            else weights_file.layer_weights
        )
        header = weights_file.header if dialect is None else _convert_header_dialect(weights_file.header, graph)
        if not weights_file.missing_layers:
            published_model = (
                zoo.MODELS.get(str(requested_source))
                if zoo.is_model_name(requested_source)
                else zoo.identify_coco_model(weights)
            )
    elif not partial and os.path.isdir(requested_source):
        raise DarknetError("has no weights yet", requested_source, hint="run `darknet-py train` on it")
    elif partial and weights_cfg is None:
        layer_weights, header = initialize_weights(graph), WeightsHeader.from_dialect(graph.dialect)
    else:
        raise DarknetError(
            "needs its weights",
            cfg,
            hint="give them after the cfg (in Python, partial=True starts untrained)",
        )
    if published_model:
        check_masks(graph, published_model)
    class_names = find_names(names, graph.info, published_model)
    from darknet_py.model import Model

    return Model(graph, layer_weights, class_names, header, device, precision)


def is_export(path: PathLike) -> bool:
    """Return whether `path` names an ONNX file."""
    return os.fspath(path).lower().endswith(".onnx")


def _load_export(
    path: PathLike, names: Names, dialect: str | None, size: int | Size | None, fitting: Fitting | None
) -> "OnnxModel":
    from darknet_py.export.onnx_model import OnnxModel

    model = OnnxModel(zoo.find_cfg(path), fitting)
    info = model.info
    if size is not None:
        requested_size = (size, size) if isinstance(size, int) else tuple(size)
        _reject_export_options(path, size=requested_size != info.input_size)
    if dialect not in (None, info.dialect.name):
        logger.warning(f"{path}: keeps the dialect that it was exported in, {info.dialect.name}")
    if names is not None:
        model.names = find_names(names, info, None) or model.names
    return model


def _reject_export_options(path: PathLike, **options: object) -> None:
    if option := next(filter(options.get, options), None):
        hint = "it runs as it is, on the CPU"
        raise DarknetError(f"is an export, whose {option} cannot be chosen", path, hint=hint)


def resolve_gpu_index(gpu_index: int) -> str:
    """Return the device for `-i N` or `set_gpu(N)`. As in C's CPU build, a missing GPU is not an error."""
    from darknet_py.backends import gpu_count

    if gpu_index < 0:
        return "cpu"
    if gpu_index >= (device_count := gpu_count()):
        logger.warning(f"there is no GPU {gpu_index}, as torch finds {device_count or 'none'}; going on without it")
        return "auto"
    return f"cuda:{gpu_index}" if gpu_index else "auto"  # which is GPU 0, unless its driver fails


def describe_model(model: "Predictor", dialect_reason: str | None = None) -> str:
    """Format the first line of every command and drop-in: the device, input size, fitting and dialect."""
    info = model.info
    return (
        f"Running on {model.device_name}: {info.input.width} x {info.input.height}, {info.fitting}, "
        f"{f'trained on tiles of {info.tile}, ' if info.tile else ''}"
        f"dialect {info.dialect.name} ({dialect_reason or info.dialect_reason})"
    )


def _convert_header_dialect(header: WeightsHeader, graph: Graph) -> WeightsHeader:
    """Return `header` in the graph's dialect, preserving its letterbox marker."""
    if any(header.version == dialect.letterbox_version for dialect in DIALECTS.values()):
        return WeightsHeader(graph.dialect.letterbox_version, header.seen)
    return WeightsHeader.from_dialect(graph.dialect, header.seen)


def check_masks(graph: Graph, published_model: PublishedModel) -> None:
    """Warn if the cfg gives a published model other anchors than it was trained with."""
    for head, trained_mask in zip(graph.detectors, published_model.masks):
        section = graph.get_section(head)
        if "mask" in section.entries and section.get_ints("mask") != trained_mask:
            mask = ",".join(map(str, trained_mask))
            message = (
                f"has mask={section.get_value('mask')}, but {published_model.weights.name} was trained with {mask}"
            )
            logger.warning(section.make_error(message, "mask", f"set mask={mask}, or small objects get poor boxes"))


def find_names(names: Names, info: ModelInfo, published_model: PublishedModel | None) -> list[str] | None:
    """Return the given names, else those beside the cfg, else the published model's."""
    if names is None and info.path.with_suffix(".names").is_file():
        names = info.path.with_suffix(".names")
    if names is None and published_model:
        names = zoo.fetch_file(published_model.names)
    if isinstance(names, str | os.PathLike):
        return read_names(names, info.classes)
    if names is not None and len(names) != info.classes:
        raise DarknetError(f"{len(names)} names were given, but the network has {info.classes} classes")
    return None if names is None else list(names)
