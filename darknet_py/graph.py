"""A cfg as an immutable graph of layers, with every shape known."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from darknet_py.cfg.dialect import Dialect, Version
from darknet_py.cfg.edit import edit_sections
from darknet_py.cfg.options import NetOptions, parse_net_options
from darknet_py.cfg.resolve import ResolvedSettings, resolve_dialect_and_fitting
from darknet_py.cfg.sections import Section, parse_sections
from darknet_py.cfg.settings import Settings, parse_settings
from darknet_py.errors import DarknetError
from darknet_py.layers import LAYER_TYPES
from darknet_py.layers.base import Context, Head, Layer, LayerSchedule, Shape
from darknet_py.layers.heads.classifier import Classifier
from darknet_py.layers.heads.detector import Detector
from darknet_py.model_info import ModelInfo
from darknet_py.types import Fitting, PathLike, Size
from darknet_py.utils import limits
from darknet_py.utils.files import read_text
from darknet_py.utils.messages import suggest_closest_match, truncate_repr
from darknet_py.utils.signatures import detect_file_type
from darknet_py.utils.tables import format_table

_NON_VISION_SECTIONS = ("rnn", "gru", "lstm", "crnn", "conv_lstm", "history", "contrastive")
_UNUSED_BY_STOCK_CFGS = ("deconvolutional", "deconv", "normalization", "lrn", "l2norm", "iseg", "implicit")
_NON_CFG_SIGNATURES = {
    bytes(4): ("binary like a .weights file", "give a .cfg and its .weights; are the two swapped?"),
    b"\x08": ("an ONNX model", "this command needs the .cfg and .weights that it was made from"),
}


@dataclass(frozen=True, repr=False)
class Graph:
    """A parsed cfg. `print(graph)` shows the layer table.

    Attributes:
        net: The [net] options, such as `net.batch`.
        layers: `layers[i]` is Darknet's layer i, with its `index`, `shape` and `inputs`.
        dialect: The fork whose rules apply; `dialect.name` names it.
    """

    net: NetOptions
    layers: tuple[Layer, ...]
    dialect: Dialect
    dialect_reason: str = field(compare=False)
    fitting: Fitting  # of an image to the input
    fitting_reason: str = field(compare=False)
    sections: tuple[Section, ...] = field(compare=False)  # [net], then one for each layer
    settings: Settings = field(default=Settings(), compare=False)  # from the `# darknet_py:` comment

    @property
    def path(self) -> Path:
        """The path of the .cfg file."""
        return self.sections[0].path

    @property
    def input(self) -> Shape:
        """The input's (channels, height, width)."""
        return Shape(self.net.channels, self.net.height, self.net.width)

    @property
    def input_size(self) -> Size:
        """The input's (width, height) in pixels."""
        return self.net.width, self.net.height

    @property
    def heads(self) -> tuple[Head, ...]:
        """The output layers, in the cfg's order."""
        return tuple(layer for layer in self.layers if isinstance(layer, Head))

    @property
    def detectors(self) -> tuple[Detector, ...]:
        """The detection heads. A classifier has none."""
        return tuple(layer for layer in self.layers if isinstance(layer, Detector))

    @property
    def classifiers(self) -> tuple[Classifier, ...]:
        """The heads that give one score for each class."""
        return tuple(layer for layer in self.layers if isinstance(layer, Classifier))

    @property
    def has_only_yolo_heads(self) -> bool:
        """Whether every head is a [yolo] section, as `recipe=dynamic` requires."""
        return all(head.sections[0] == "yolo" for head in self.heads)

    @property
    def outputs(self) -> tuple[int, ...]:
        """The layers whose outputs the network returns: each head's input, or else the last layer."""
        return tuple(head.inputs[0] for head in self.heads) or (self.layers[-1].index,)

    @property
    def classes(self) -> int:
        """The number of classes, or 0 for a network without a head."""
        return (self.detectors or self.heads)[-1].classes if self.heads else 0

    @cached_property
    def info(self) -> ModelInfo:
        """The input and output, as detection and evaluation need them."""
        head = self.detectors[-1] if self.detectors else None
        return ModelInfo(
            path=self.path,
            input=self.input,
            classes=self.classes,
            fitting=self.fitting,
            dialect=self.dialect,
            dialect_reason=self.dialect_reason,
            is_detector=bool(self.detectors),
            is_classifier=bool(self.classifiers),
            diou_exponent=head.nms_exponent if head else None,
            tile=self.settings.tile if head else 0,
            class_map=head.map if head else (),
        )

    @property
    def trained_version(self) -> Version:
        """The header version for trained weights. It marks a letterbox that the cfg does not state."""
        if self.detectors and self.fitting == "letterbox" and not self.net.letter_box:
            return self.dialect.letterbox_version
        return self.dialect.version

    @property
    def parameters(self) -> int:
        """The number of float32 values in a complete .weights file."""
        return sum(layer.parameter_count for layer in self.layers)

    @property
    def flops(self) -> int:
        """Twice the multiply-adds of one image, counted as `darknet ops` does."""
        return sum(layer.flops for layer in self.layers)

    def get_section(self, layer: Layer) -> Section:
        """Return the cfg section that defines `layer`."""
        return self.sections[layer.index + 1]

    def find_class_layer(self, head: Head) -> Layer | None:
        """Return the last layer with weights before `head`, whose filter count depends on the class count."""
        index = head.inputs[0]
        while index >= 0 and not self.layers[index].params():
            index = self.layers[index].inputs[0]
        return self.layers[index] if index >= 0 else None

    def rebuild_from_sections(self, sections: Sequence[Section]) -> "Graph":
        """Build a graph from edited `sections`, with this graph's dialect, fitting and settings."""
        resolved = ResolvedSettings(self.dialect, self.dialect_reason, self.fitting, self.fitting_reason)
        return _build_graph(sections, resolved, self.settings)

    def resized(self, width: int, height: int) -> "Graph":
        """Return the same network for another input size.

        Args:
            width: The input width in pixels.
            height: The input height in pixels.

        Raises:
            DarknetError: The size is invalid for the network, or would change the shape of a layer's weights.
        """
        graph = self.rebuild_from_sections(edit_sections(self.sections, {0: {"width": width, "height": height}}))
        for layer, resized_layer in zip(self.layers, graph.layers):
            if layer.params() != resized_layer.params():
                message = f"has weights for {self.net.width}×{self.net.height} inputs only"
                raise self.get_section(layer).make_error(message, hint=f"it cannot run at {width}×{height}")
        return graph

    def check_trainable(self) -> None:
        """Raise DarknetError unless this cfg can be trained as C would train it."""
        if not self.heads:
            raise DarknetError("has no head, such as [yolo] or [softmax], so nothing gives a loss", self.path)
        for section in self.sections:
            if errors := section.syntax_errors + section.training_errors:
                raise errors[0]

    def __repr__(self) -> str:
        return f"<Graph {self.path.name}: {len(self.layers)} layers, {self.input}, {self.dialect.name}>"

    def __str__(self) -> str:
        rows = [("layer", "section", "", "output", "parameters", "BFLOPs")]
        for layer in self.layers:
            parameters = f"{layer.parameter_count:,}" if layer.parameter_count else ""
            flops = f"{layer.flops / 1e9:.3f}" if layer.flops else ""
            rows.append((str(layer.index), layer.sections[0], layer.describe(), str(layer.shape), parameters, flops))
        rows.append(("", "total", "", "", f"{self.parameters:,}", f"{self.flops / 1e9:.3f}"))
        return format_table(rows, "><<>")


def read_cfg(
    path: PathLike, dialect: str | None = None, version: Version | None = None, fitting: Fitting | None = None
) -> Graph:
    """Parse a .cfg file, without importing torch.

    Args:
        path: The .cfg file.
        dialect: "pjreddie" or "alexeyab". By default it is inferred from the cfg and `version`.
        version: The header version of the accompanying .weights file.
        fitting: How images are resized to the input. By default it is inferred like `dialect`.

    Returns:
        The layers with their (C, H, W) shapes, and the [net] options.

    Raises:
        DarknetError: The file is malformed, has an unsupported section, or exceeds a size limit.
        OSError: The file cannot be opened.
    """
    reject_non_cfg_file(path)
    return parse_cfg(read_text(path, limits.MAX_CFG_BYTES), path, dialect, version, fitting)


def reject_non_cfg_file(cfg: PathLike) -> None:
    """Raise DarknetError, naming the file type, if `cfg` has the signature of another format."""
    with open(cfg, "rb") as file:
        prefix = file.read(32) if os.path.isfile(cfg) else b""
    for magic, (file_type, hint) in _NON_CFG_SIGNATURES.items():
        if prefix.startswith(magic):
            raise DarknetError(f"is {file_type}, not a cfg", cfg, hint=hint)
    if detected_type := detect_file_type(prefix):
        raise DarknetError(f"is {detected_type}, not a cfg", cfg, hint="give a .cfg and its .weights first")


def parse_cfg(
    text: str,
    path: PathLike = "<cfg>",
    dialect: str | None = None,
    version: Version | None = None,
    fitting: Fitting | None = None,
) -> Graph:
    """Parse cfg `text` like `read_cfg`. `path` appears in messages and locates the files that the cfg names."""
    sections = parse_sections(text, Path(path))
    if not sections or sections[0].name not in ("net", "network"):
        raise DarknetError("does not start with [net]", path, sections[0].line if sections else None)
    if not 1 <= len(sections) - 1 <= limits.MAX_LAYERS:
        raise DarknetError(f"has {len(sections) - 1:,} layers; from 1 to {limits.MAX_LAYERS:,} are allowed", path)
    resolved = resolve_dialect_and_fitting(sections, version, dialect, fitting)
    graph = _build_graph(sections, resolved, parse_settings(text, Path(path)))
    for section in graph.sections:
        section.log_warnings()
    return graph


def _build_graph(sections: Sequence[Section], resolved: ResolvedSettings, settings: Settings) -> Graph:
    dialect = resolved.dialect
    sections = [replace(section, training_errors=[]) for section in sections]
    layer_types = [_get_layer_type(section) for section in sections[1:]]
    context = Context(parse_net_options(sections[0], dialect), dialect, sections[1:])
    parameter_count = element_count = 0
    _check_size(sections[0], context.shape)
    for layer_type, section in zip(layer_types, sections[1:]):
        section.reject_keys("dontload", "dontloadscales", "numload")
        section.reject_keys("dontsave", "onlyforward", "truth", "smooth", training=True)
        layer = replace(
            layer_type.parse(section, context), index=len(context.layers), schedule=section.read_options(LayerSchedule)
        )
        _check_size(section, layer.shape)
        if (parameter_count := parameter_count + layer.parameter_count) > limits.MAX_PARAMETERS:
            raise section.make_error(f"takes the network past the limit of {limits.MAX_PARAMETERS:,} parameters")
        if (element_count := element_count + layer.shape.size) > limits.MAX_TOTAL_TENSOR_ELEMENTS:
            raise section.make_error(
                f"takes the layers' outputs past the limit of {limits.MAX_TOTAL_TENSOR_ELEMENTS:,} values"
            )
        context.layers.append(layer)
    graph = Graph(context.net, tuple(context.layers), *resolved, tuple(sections), settings)
    for head in graph.detectors:
        if head.classes != graph.classes:
            message = f"has classes={head.classes}, but the last head has {graph.classes}"
            raise context.sections[head.index].make_error(message, "classes", "give every head the same classes")
    return graph


def _get_layer_type(section: Section) -> type[Layer]:
    if section.name in LAYER_TYPES:
        return LAYER_TYPES[section.name]
    if section.name in _NON_VISION_SECTIONS:
        raise section.make_error("is not supported: recurrent, text and tracking sections are out of scope")
    if section.name in _UNUSED_BY_STOCK_CFGS:
        raise section.make_error("is not supported")
    hint = suggest_closest_match(section.name, LAYER_TYPES) or "it may belong to a private fork"
    raise DarknetError(f"unknown section {truncate_repr(section.name)}", section.path, section.line, hint)


def _check_size(section: Section, shape: Shape) -> None:
    if min(shape) < 1:
        raise section.make_error(f"would have an empty output, {shape}", hint="use a larger width and height")
    if shape.size > limits.MAX_TENSOR_ELEMENTS:
        raise section.make_error(f"has an output of {shape}, past the limit of {limits.MAX_TENSOR_ELEMENTS:,} values")


def find_required_layers(graph: Graph) -> tuple[Layer, ...]:
    """Return the layers that the graph's outputs depend on. This excludes heads that no layer reads."""
    required_indices = set(graph.outputs)
    for layer in reversed(graph.layers):
        if layer.index in required_indices:
            required_indices.update(layer.inputs)
    return tuple(layer for layer in graph.layers if layer.index in required_indices)
