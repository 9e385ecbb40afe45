"""Find the published models and bundled cfgs that a weights file fits, without downloading anything."""

from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Literal, NamedTuple

from darknet_py.graph import read_cfg
from darknet_py.weights.io import get_bytes_per_class, read_header, solve_class_count

from . import DEMO_MODEL_NAME, find_cfg
from .mirrors import describe_mismatch
from .published import BACKBONES, MODELS

_MAX_CLASS_COUNT = 10_000  # beyond it, a size that fits is a coincidence
# (parameter count, class count, bytes of weights per class) of the published detectors whose cfg is not bundled
REMOTE_CFG_SIZES = {
    "yolov3-openimages": (64_807_342, 601, 21_540),
    "yolov2": (50_983_561, 80, 20_500),
    "yolov2-tiny": (11_237_145, 80, 10_260),
    "yolov4": (64_429_405, 80, 21_540),
    "yolov4-tiny": (6_062_814, 80, 9_240),
    "yolov7-tiny": (6_241_885, 80, 10_788),
}


class ModelMatch(NamedTuple):
    """A model that a weights file fits."""

    name: str
    evidence: Literal["checksum", "size"]
    class_count: int | None = None  # if the file holds the whole model for another number of classes
    layer_count: int | None = None  # if the file is a backbone of the model


def find_matching_models(weights_path: Path) -> list[ModelMatch]:
    """Return the published file with the checksum of `weights_path`, or else every model that its size fits."""
    published_files = {name: model.weights for name, model in MODELS.items()} | BACKBONES
    for name, file in published_files.items():
        if file.sha256 and not describe_mismatch(weights_path, file):
            return [ModelMatch(name, "checksum")]
    file_size = weights_path.stat().st_size
    byte_count = file_size - read_header(weights_path).format.size
    matches = [ModelMatch(name, "size") for name, file in BACKBONES.items() if file_size in file.sizes]
    return matches + [match for name in (DEMO_MODEL_NAME, *MODELS) for match in _match_by_size(name, byte_count)]


def _match_by_size(name: str, byte_count: int) -> Iterator[ModelMatch]:
    """Yield the match, if any, of the model `name` with `byte_count` bytes of parameters."""
    if name in REMOTE_CFG_SIZES:
        parameter_count, class_count, bytes_per_class = REMOTE_CFG_SIZES[name]
        layer_ends = [4 * parameter_count]
    else:
        graph = read_cfg(find_cfg(name))
        class_count, bytes_per_class = graph.classes, sum(get_bytes_per_class(graph).values())
        layer_ends = list(accumulate(4 * layer.parameter_count for layer in graph.layers))
    file_class_count = solve_class_count(class_count, byte_count - layer_ends[-1], bytes_per_class)
    if file_class_count and file_class_count <= _MAX_CLASS_COUNT:
        yield ModelMatch(name, "size", None if file_class_count == class_count else file_class_count)
    elif byte_count in layer_ends:
        yield ModelMatch(name, "size", layer_count=layer_ends.index(byte_count) + 1)
