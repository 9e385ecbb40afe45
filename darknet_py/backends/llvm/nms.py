"""Greedy NMS as a kernel, several times faster than the array implementation for any box count."""

import numpy as np

from .ir import IrFunction, Vector
from .serial import LaneMask, SerialKernels, emit_math_call
from .target import CpuTarget

_TABLE_ROWS = 6  # left, top, right, bottom, group, and a keep flag (1 or 0)


class NmsKernel:
    """A thread-safe callable that returns the NMS keep mask of (4, N) xyxy boxes sorted by group and score."""

    def __init__(self, target: CpuTarget) -> None:
        self._lanes = target.lanes
        self._kernels = SerialKernels([_emit_nms_kernel(target.lanes, diou) for diou in (False, True)], target)

    def __call__(self, boxes_xyxy: np.ndarray, groups: np.ndarray, nms: float, exponent: float | None) -> np.ndarray:
        count, group_ends = len(groups), np.searchsorted(groups, groups, "right")
        # The last vector may start at the last box.
        table = np.zeros((_TABLE_ROWS, count + self._lanes), np.float32)
        table[:4, :count], table[5] = boxes_xyxy, 1
        table[4, :count].view(np.int32)[:] = group_ends
        parameters = np.array((nms, exponent or 0), np.float32)
        self._kernels.run(
            exponent is not None, count, table.ctypes.data, group_ends.ctypes.data, parameters.ctypes.data
        )
        return table[5, :count] > 0


def _emit_nms_kernel(lanes: int, diou: bool) -> str:
    """Emit IR in which each unsuppressed box suppresses the later overlapping boxes of its group."""
    f = IrFunction(lanes)
    count, (table, group_ends, parameters) = f.task, f.load_arguments(3)
    *boxes_xyxy, groups, keep_flags = (table + (count + lanes) * row for row in range(_TABLE_ROWS))
    iou_threshold, exponent = parameters.broadcast(), (parameters + 1).broadcast()
    for i in f.emit_loop(0, count):
        with f.emit_if(LaneMask.compare_greater((keep_flags + i).broadcast(), f.make_constant(0)).any()):
            a, group = [(coordinate + i).broadcast() for coordinate in boxes_xyxy], (groups + i).broadcast()
            for j in f.emit_loop(i + 1, (group_ends + 2 * i).load_int64(), lanes):
                b, flags = [(coordinate + j).load() for coordinate in boxes_xyxy], (keep_flags + j).load()
                iou = _emit_iou(a, b) * flags
                suppressed = LaneMask.compare_bits(group, (groups + j).load()) & LaneMask.compare_greater(
                    iou, iou_threshold
                )
                with f.emit_if(suppressed.any()):
                    if diou:
                        suppressed &= LaneMask.compare_greater(
                            iou - emit_math_call("pow", _emit_center_distance(a, b), exponent), iou_threshold
                        )
                    (keep_flags + j).store(suppressed.zero_lanes(flags))
    return f.render_ir()


def _emit_iou(a: list[Vector], b: list[Vector]) -> Vector:
    width, height = ((a[k + 2].minimum(b[k + 2]) - a[k].maximum(b[k])).maximum(0) for k in (0, 1))
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - width * height
    return width * height / union.maximum(1e-30)


def _emit_center_distance(a: list[Vector], b: list[Vector]) -> Vector:
    dx, dy = ((a[k] + a[k + 2] - b[k] - b[k + 2]) * 0.5 for k in (0, 1))
    width, height = (a[k + 2].maximum(b[k + 2]) - a[k].minimum(b[k]) for k in (0, 1))
    return (dx * dx + dy * dy) / (width * width + height * height).maximum(1e-30)
