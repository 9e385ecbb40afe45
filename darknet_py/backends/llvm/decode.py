"""A kernel that decodes [yolo] heads to candidates, which saves about 1 ms per image."""

from collections.abc import Sequence

import numpy as np

from darknet_py.graph import Graph
from darknet_py.inference.decode import Candidates, check_finite, decode_candidates
from darknet_py.layers.heads.yolo import Yolo
from darknet_py.types import Size
from darknet_py.utils.arrays import Array, to_numpy

from .activations import ACTIVATIONS
from .ir import IrFunction, Pointer
from .serial import LaneMask, SerialKernels, emit_math_call
from .target import CpuTarget


class DecodeKernel:
    """A thread-safe decoder that falls back to `inference.decode` for other heads, sizes and memory layouts."""

    def __init__(self, graph: Graph, target: CpuTarget) -> None:
        heads = [head for head in graph.heads if type(head) is Yolo and head.shape.size >= target.lanes]
        self._size = graph.input_size if len(heads) == len(graph.heads) else None
        self._prediction_count, self._lanes = sum(head.box_count for head in heads), target.lanes
        self._entry_count = 5 + graph.classes
        self._priors = [_compute_priors(head, graph.input_size) for head in heads]
        self._addresses = [priors.ctypes.data for priors in self._priors]
        self._kernels = SerialKernels([_emit_decode_kernel(head, target.lanes) for head in heads], target)

    def __call__(
        self, graph: Graph, head_outputs: Sequence[Array], size: Size, thresh: float, hier: float | None
    ) -> Candidates:
        head_outputs = list(map(to_numpy, head_outputs))
        is_channels_last = all(head_output.transpose(0, 2, 3, 1).flags.c_contiguous for head_output in head_outputs)
        if size != self._size or not is_channels_last:
            return decode_candidates(graph, head_outputs, size, thresh, hier)
        # `state` holds the int64 row count, the threshold, and a checksum per lane.
        image_count, state = len(head_outputs[0]), np.zeros(3 + self._lanes, np.float32)
        state[2] = thresh
        table = np.empty((image_count * self._prediction_count + self._lanes, self._entry_count), np.float32)
        output_addresses = table.ctypes.data, state.ctypes.data
        for head_index, head_output in enumerate(head_outputs):
            self._kernels.run(
                head_index, image_count, head_output.ctypes.data, self._addresses[head_index], *output_addresses
            )
        check_finite(graph, state[3:])
        return Candidates.from_table(table[: state[:2].view(np.int64)[0]])


def _compute_priors(head: Yolo, size: Size) -> np.ndarray:
    """Return (predictions, 4): each anchor centered in its cell, as decoded by the head."""
    neutral = np.full((1, *head.shape), 0.5 if head.new_coords else 0.0, np.float32)
    return np.ascontiguousarray(head.decode(neutral, size).boxes[0])


def _emit_decode_kernel(head: Yolo, lanes: int) -> str:
    """Emit IR that appends a row per prediction with objectness above the threshold. `task` is the image count."""
    f = IrFunction(lanes)
    head_output, priors, table, state = f.load_arguments(4)
    entry_count, activate = 5 + head.classes, ACTIVATIONS["linear" if head.new_coords else "logistic"]
    _emit_checksum(f, head_output, head.shape.size, state + 3)
    for image in f.emit_loop(0, f.task):
        for index in f.emit_loop(0, head.box_count):
            prediction, prior = head_output + (image * head.box_count + index) * entry_count, priors + index * 4
            objectness = activate((prediction + 4).broadcast())
            with f.emit_if(LaneMask.compare_greater(objectness, (state + 2).broadcast()).any()):
                row = table + state.load_int64() * entry_count
                state.store_typed("i64", state.load_int64() + 1)
                # Scalars are stored as whole vectors in ascending order; each overwrites the previous one's tail.
                row.store_typed("float", f.emit_value(f"sitofp i64 {image} to float"))
                for k, cell_count in enumerate((head.shape.width, head.shape.height)):
                    shift = (activate((prediction + k).broadcast()) - 0.5) * (head.scale_x_y / cell_count)
                    (row + 1 + k).store((prior + k).broadcast() + shift)
                for k in 2, 3:
                    encoded_size = (prediction + k).broadcast()
                    scale = encoded_size * encoded_size * 4 if head.new_coords else emit_math_call("exp", encoded_size)
                    (row + 1 + k).store((prior + k).broadcast() * scale)
                vector_classes = head.classes // lanes * lanes
                for c in f.emit_loop(5, 5 + vector_classes, lanes):
                    (row + c).store(objectness * activate((prediction + c).load()))
                for c in f.emit_loop(5 + vector_classes, entry_count):
                    (row + c).store(objectness * activate((prediction + c).broadcast()))
    return f.render_ir()


def _emit_checksum(f: IrFunction, head_output: Pointer, float_count: int, total: Pointer) -> None:
    """Add all values to `total`, some twice, so that it is non-finite if any value is."""
    sums, last = f.make_variable(total.load()), f.task * float_count - f.lanes
    for start in f.emit_loop(0, last, f.lanes):
        sums.store(sums.load() + (head_output + start).load())
    total.store(sums.load() + (head_output + last).load())
