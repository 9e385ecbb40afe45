"""Decode a batch's head outputs into boxes and scores, in NumPy or in torch on their device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from darknet_py.errors import DarknetError
from darknet_py.graph import Graph
from darknet_py.layers.heads.detector import DecodedPredictions, Detector
from darknet_py.model_info import ModelInfo
from darknet_py.types import Size
from darknet_py.utils.arrays import Array, cast_indices, concatenate, get_namespace, to_numpy


class NonFiniteOutputError(DarknetError):
    """A network computed NaN or overflowed. C would report no objects."""


class Candidates(NamedTuple):
    """The predictions of a batch that may exceed a threshold, on the host."""

    image_indices: np.ndarray  # (n,) indices within the batch
    boxes: np.ndarray  # (n, 4) centre x, centre y, width and height, as fractions of the network's input
    scores: np.ndarray  # (n, classes)

    @classmethod
    def from_table(cls, table: np.ndarray) -> "Candidates":
        return cls(table[:, 0].astype(np.intp), table[:, 1:5], table[:, 5:])


Decoder = Callable[[Graph, Sequence[Array], Size, float, float | None], Candidates]


def decode_heads(
    graph: Graph, head_outputs: Sequence[Array], size: Size, hier: float | None = 0.5
) -> DecodedPredictions:
    """Decode all predictions as (N, predictions, ...), without data-dependent shapes, so that it can be exported."""
    heads = [head.decode(head_output, size, hier) for head, head_output in get_detector_inputs(graph, head_outputs)]
    return DecodedPredictions(*(concatenate(parts, 1) for parts in zip(*heads)))


def decode_candidates(
    graph: Graph, head_outputs: Sequence[Array], size: Size, thresh: float, hier: float | None
) -> Candidates:
    """Decode only the predictions that may exceed `thresh`, and transfer them to the host in one copy."""
    tables, xp = [], get_namespace(head_outputs[0])
    with np.errstate(all="ignore") if xp is np else xp.inference_mode():  # `check_finite` reports an overflow
        for head, head_output in get_detector_inputs(graph, head_outputs):
            predictions = head.to_predictions(head_output)
            image_indices, prediction_indices = xp.where(head.compute_candidate_mask(predictions, thresh))
            if len(prediction_indices):
                selected = predictions[image_indices, prediction_indices]
                boxes = head.decode_boxes(selected, prediction_indices, head.get_geometry(head_output, size))
                columns = cast_indices(image_indices)[:, None], boxes, head.compute_scores(selected, hier)
                tables.append(concatenate(columns, 1))
        return copy_tables_to_host(graph, tables, xp.stack([head_output.sum() for head_output in head_outputs]))


def copy_tables_to_host(graph: Graph, tables: Sequence[Array], head_sums: Array) -> Candidates:
    """Copy rows of (image index, box, scores) to the host at once. `head_sums` reveals any NaN in the heads."""
    values = to_numpy(concatenate([*(table.flatten() for table in tables), head_sums]))
    check_finite(graph, values)
    return Candidates.from_table(values[: -len(head_sums)].reshape(-1, 5 + graph.classes))


def compute_probabilities(graph: Graph, head_outputs: Sequence[Array]) -> Array:
    """Return a classifier's (N, classes) probabilities."""
    head = graph.classifiers[0]
    return head.compute_probabilities(head_outputs[graph.heads.index(head)])


def find_top_classes(scores: np.ndarray, count: int) -> list[int]:
    """Return the ids of the `count` most probable classes, best first. Ties go to the lowest id."""
    return list(map(int, np.argsort(-scores, kind="stable")[:count]))


def get_detector_inputs(graph: Graph, head_outputs: Sequence[Array]) -> list[tuple[Detector, Array]]:
    """Pair each detection head with its input tensor."""
    return [(head, head_output) for head, head_output in zip(graph.heads, head_outputs) if isinstance(head, Detector)]


def check_finite(model: Graph | ModelInfo, values: np.ndarray) -> None:
    """Raise NonFiniteOutputError if the network's `values` contain NaN or infinity."""
    if not np.isfinite(values).all():
        raise NonFiniteOutputError(
            "the network's output is NaN or overflows",
            model.path,
            hint="the weights may have diverged in training, or be another cfg's; in 16 bits, try fp32",
        )
