"""Read and write .weights files, validating the header and the size."""

import logging
import os
import struct
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darknet_py.cfg.dialect import Dialect
from darknet_py.errors import DarknetError
from darknet_py.graph import Graph
from darknet_py.layers.base import Layer
from darknet_py.types import PathLike
from darknet_py.utils.files import write_atomically
from darknet_py.utils.overwrite import FileType, check_overwrite
from darknet_py.utils.signatures import detect_file_type

logger = logging.getLogger(__name__)
LayerWeights = dict[int, dict[str, np.ndarray]]  # layer index -> Darknet's name for a tensor -> float32 values
_OTHER_CFG_HINT = (
    "use the cfg that it was trained with; after editing a layer, give that cfg as weights_cfg to `init` or `dn.load`, "
    "or set upto to that layer's index"
)


class WeightsHeader(NamedTuple):
    """The version and image counter at the start of a .weights file."""

    version: tuple[int, int, int]
    seen: int = 0  # images trained on

    @classmethod
    def from_dialect(cls, dialect: Dialect, seen: int = 0) -> "WeightsHeader":
        return cls(dialect.version, seen)

    @property
    def transposed(self) -> bool:
        """Whether this is the oldest format, with floats as the version and transposed [connected] matrices."""
        return max(self.version[:2]) > 1000

    @property
    def format(self) -> struct.Struct:
        has_64_bit_seen = 10 * self.version[0] + self.version[1] >= 2 and not self.transposed
        return struct.Struct("<3iQ" if has_64_bit_seen else "<3iI")


@dataclass(frozen=True)
class LoadedWeights:
    """The contents of a .weights file."""

    header: WeightsHeader
    layer_weights: LayerWeights
    missing_layers: tuple[int, ...]  # the layers with parameters that the file does not provide


def read_header(path: PathLike) -> WeightsHeader:
    """Read the header of a .weights file. For another file type, raise an error that names the type."""
    with open(path, "rb") as file:
        prefix = file.read(256)
    if file_type := _detect_other_format(prefix):
        raise DarknetError(f"is {file_type}, not Darknet weights", path)
    header = WeightsHeader(struct.unpack_from("<3i", prefix))
    return header._replace(seen=header.format.unpack_from(prefix)[3])


def _is_weights_file(path: Path) -> bool:
    """Check for a version, or in the oldest files three fractions, since the format has no signature."""
    try:
        header = read_header(path)
    except DarknetError:
        return False
    if header.transposed:
        return all(0 <= value <= 1 for value in np.fromfile(path, "<f4", 3))
    return all(0 <= value < 100 for value in header.version)


WEIGHTS_FILE_TYPE = FileType("a Darknet weights file", _is_weights_file)


def read_weights(path: PathLike, graph: Graph, partial: bool = False, upto: int | None = None) -> LoadedWeights:
    """Read a file that matches the graph exactly.

    `partial` also accepts a backbone, which ends on a layer boundary, and a whole model made for another
    number of classes, whose class layers are left out. `upto=N` takes layers 0 to N - 1 and ignores the rest.
    """
    header, size = read_header(path), os.path.getsize(path)
    offset = header.format.size
    if has_port_header(path, graph):
        logger.warning(f"{path}: has a 20-byte header without a version, as PyTorch ports write; C misreads it")
        header, offset = header._replace(version=(0, 2, 0)), 20
    layer_weights: LayerWeights = {}
    with open(path, "rb") as file:
        layer_offsets = _compute_layer_offsets(path, graph, offset, size, partial, upto)
        for layer, start in layer_offsets:
            file.seek(start)
            values = np.fromfile(file, "<f4", layer.parameter_count)
            layer_weights[layer.index] = _split_tensors(values, layer, header)
            validate_layer_weights(path, layer, layer_weights[layer.index])
    size_matches = size - offset == 4 * graph.parameters or infer_class_count(graph, size - offset)
    if upto is not None and layer_offsets and not size_matches:
        _check_filter_count(path, graph, *layer_offsets[-1])
    missing = tuple(layer.index for layer in graph.layers if layer.parameter_count and layer.index not in layer_weights)
    return LoadedWeights(header, layer_weights, missing)


def has_port_header(path: PathLike, graph: Graph) -> bool:
    """Detect the ports' header: no version, and an int32 0 where the oldest files have their first bias."""
    float_count, fields = (os.path.getsize(path) - 16) // 4, np.fromfile(path, "<i4", 5)
    if fields[:3].any() or float_count in accumulate(layer.parameter_count for layer in graph.layers):
        return False
    return float_count == graph.parameters + 1 or not fields[4]


def write_weights(
    path: PathLike, graph: Graph, layer_weights: LayerWeights, header: WeightsHeader, upto: int | None = None
) -> None:
    """Atomically write the layers before `upto` (all by default).

    Only a weights file can be overwritten; with `upto`, only one of the same size.
    """
    if upto is None:
        check_overwrite(path, file_type=WEIGHTS_FILE_TYPE)
    else:
        size = header.format.size + 4 * sum(layer.parameter_count for layer in graph.layers[:upto])
        file_type = FileType(
            "a backbone of this size",
            lambda existing_path: existing_path.stat().st_size == size and _is_weights_file(existing_path),
        )
        check_overwrite(path, file_type=file_type)
    with write_atomically(path, durable=True) as temporary_path, open(temporary_path, "wb") as file:
        file.write(header.format.pack(*header.version, header.seen))
        for layer in graph.layers[:upto]:
            for param in layer.params():
                array = layer_weights[layer.index][param.name].reshape(param.shape)
                array = array.T if header.transposed and array.ndim == 2 else array
                file.write(np.ascontiguousarray(array, "<f4").data)


def _detect_other_format(prefix: bytes) -> str | None:
    content = prefix.lstrip(b"\xef\xbb\xbf \r\n")
    if file_type := detect_file_type(content):
        return file_type
    if content.startswith(b"<"):
        return "a web page (the download failed)"
    if not prefix:
        return "empty"
    if b"\0" not in prefix and min(prefix) >= ord("\t"):
        return "text (if it is the cfg, the two are swapped: the cfg comes first)"
    return f"only {len(prefix)} bytes long" if len(prefix) < 20 else None


def _compute_layer_offsets(
    path: PathLike, graph: Graph, offset: int, size: int, partial: bool, upto: int | None
) -> list[tuple[Layer, int]]:
    """Return the layers to read, each with its byte offset in the file."""
    if upto is not None and not 0 < upto <= len(graph.layers):
        raise DarknetError(f"has layers 0 to {len(graph.layers) - 1}, so it cannot be cut at {upto}", graph.path)
    layers = [layer for layer in graph.layers[:upto] if layer.parameter_count]
    starts = list(accumulate((4 * layer.parameter_count for layer in layers), initial=offset))
    if size == starts[-1] or (upto is not None and size > starts[-1]):
        return list(zip(layers, starts))
    size_text = f"{size:,} bytes, where {graph.path.name} needs {starts[-1]:,}"
    if size in starts[1:]:
        backbone_layers = layers[: starts.index(size)]
        if partial:
            return list(zip(backbone_layers, starts))
        message = f"is a backbone with layers 0 to {backbone_layers[-1].index} only ({size_text})"
        raise DarknetError(message, path, hint="train from it, or load it with partial=True")
    if upto is None and (class_count := infer_class_count(graph, size - offset)):
        bytes_per_class = get_bytes_per_class(graph)
        extra_classes = class_count - graph.classes
        if partial:
            lengths = (
                4 * layer.parameter_count + extra_classes * bytes_per_class.get(layer.index, 0) for layer in layers
            )
            layer_offsets = zip(layers, accumulate(lengths, initial=offset))
            return [(layer, start) for layer, start in layer_offsets if layer.index not in bytes_per_class]
        message = f"these weights fit classes={class_count}, not classes={graph.classes} ({size_text})"
        hint = "use the cfg that they were trained with, or give them to `detector train` as a backbone"
        raise DarknetError(message, path, hint=hint)
    if size > starts[-1]:
        raise DarknetError(f"is too long: {size_text}", path, hint=_OTHER_CFG_HINT)
    truncated_layer = next(layer for layer, end in zip(layers, starts[1:]) if size < end)
    hint = f"the download was cut short, or it belongs to another cfg: {_OTHER_CFG_HINT}"
    raise DarknetError(
        f"ends inside layer {truncated_layer.index} [{truncated_layer.sections[0]}]: {size_text}", path, hint=hint
    )


def infer_class_count(graph: Graph, byte_count: int) -> int | None:
    """Return the class count at which the graph's weights take `byte_count` bytes, or None if there is none."""
    bytes_per_class = sum(get_bytes_per_class(graph).values())
    return solve_class_count(graph.classes, byte_count - 4 * graph.parameters, bytes_per_class)


def solve_class_count(class_count: int, surplus_bytes: int, bytes_per_class: int) -> int | None:
    """Return the class count that explains `surplus_bytes` beyond a model of `class_count` classes, or None."""
    if not bytes_per_class or surplus_bytes % bytes_per_class:
        return None
    return max(0, class_count + surplus_bytes // bytes_per_class) or None


def _check_filter_count(path: PathLike, graph: Graph, layer: Layer, start: int) -> None:
    """Refuse a cut whose last layer appears to have more filters in the file, which stores no shapes.

    Other misalignments read signed weights as some layer's variances, which are rejected on reading. This one
    can read scales instead. So look for a larger filter count that explains the signs in the file better.
    """
    if not _has_leading_batch_norm(layer):
        return
    values, filters = np.memmap(path, "<f4", "r", start, (os.path.getsize(path) - start) // 4), layer.shape.channels
    next_layer = next((other for other in graph.layers[layer.index + 1 :] if other.parameter_count), None)
    next_filters = next_layer.shape.channels if next_layer and _has_leading_batch_norm(next_layer) else 0

    def get_positive_fraction(offset: int, count: int) -> float:
        return np.count_nonzero(values[offset : offset + count] > 0) / max(count, 1)

    def aligns_next_layer(count: int) -> bool:
        return get_positive_fraction(layer.parameter_count // filters * count + 3 * next_filters, next_filters) == 1

    if aligns_next_layer(filters):
        return
    for count in range(filters + 1, 8 * filters + 1):
        if get_positive_fraction(3 * count, count) < 1:  # the variances
            continue
        scale_gain = get_positive_fraction(count, count) - get_positive_fraction(filters, filters)
        if aligns_next_layer(count) or (scale_gain > 0.2 and 16 <= count <= layer.parameter_count // 4):
            message = f"layer {layer.index} appears to have more filters in this file than the cfg's {filters}"
            raise DarknetError(message, path, hint=_OTHER_CFG_HINT)


def _has_leading_batch_norm(layer: Layer) -> bool:
    return [param.name for param in layer.params()][3:] == ["rolling_variance", "weights"]


def get_bytes_per_class(graph: Graph) -> dict[int, int]:
    """Map each layer that depends on `classes` to the bytes that one more class adds to it."""
    return {
        layer.index: 4 * head.channels_per_class * layer.parameter_count // layer.shape.channels
        for head in graph.heads
        if (layer := graph.find_class_layer(head))
    }


def _split_tensors(values: np.ndarray, layer: Layer, header: WeightsHeader) -> dict[str, np.ndarray]:
    params = layer.params()
    chunks = np.split(values, list(accumulate(param.size for param in params[:-1])))
    return {
        param.name: chunk.reshape(param.shape[::-1]).T.copy()
        if header.transposed and len(param.shape) == 2
        else chunk.reshape(param.shape)
        for param, chunk in zip(params, chunks)
    }


def validate_layer_weights(path: PathLike, layer: Layer, tensors: dict[str, np.ndarray]) -> None:
    """Raise if a layer's tensors contain NaN, infinity or a negative variance."""
    for name, values in tensors.items():
        location = f"layer {layer.index} [{layer.sections[0]}]"
        if not np.isfinite(values).all():
            hint = "the training that wrote it had diverged; use an earlier checkpoint"
            raise DarknetError(f"{location} has NaN or infinity in its {name}", path, hint=hint)
        if name == "rolling_variance" and values.min() < 0:
            hint = "the file is damaged, or belongs to another cfg"
            raise DarknetError(f"{location} has a negative rolling_variance", path, hint=hint)
