"""Bilinear resizing and padding as a kernel that writes directly into the network's input."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from darknet_py.errors import DarknetError
from darknet_py.ops.resize import LETTERBOX_FILL, ResizePlan

from .ir import IrFunction, IrInt, Pointer, Vector
from .layout import ceil_div
from .program import Kernel, KernelProgram
from .target import CpuTarget

_TASK_ROWS = 8
_TAP_DTYPE = np.dtype([("low", np.int64), ("high", np.int64), ("weight", np.float32)], align=True)
_TAP_FLOATS = _TAP_DTYPE.itemsize // 4


class ResizeKernel:
    """Resizes images of any size into `batch`, an (N, C, H, W) view. Not thread-safe.

    Tables hold, for each output row and column, the byte offsets of the two that it interpolates.
    """

    def __init__(self, batch: np.ndarray, target: CpuTarget) -> None:
        self._batch, self._strides = batch, [stride // batch.itemsize for stride in batch.strides]
        self._rows, self._columns = (np.zeros(length, _TAP_DTYPE) for length in batch.shape[2:])
        self._region = np.zeros(4, np.int64)  # the offset into `batch`, width, height and the source's address
        addresses = [batch.ctypes.data, *(a.ctypes.data for a in (self._region, self._rows, self._columns))]
        self._program = KernelProgram([(_build_resize_kernel(batch.shape, self._strides), addresses)], target)
        self._layout: object = None

    def __call__(self, image: np.ndarray, plan: ResizePlan, batch_index: int) -> None:
        """Resize an (H, W, C) uint8 BGR or grayscale `image` into the batch at `batch_index`."""
        channels, height, width = self._batch.shape[1:]
        expected = np.uint8, (*plan.source_size[::-1], channels), (width, height)
        if (actual := (image.dtype, image.shape, plan.target_size)) != expected:
            raise DarknetError(f"image dtype, shape and target size {actual} do not match the resize plan's {expected}")
        if image.shape[2] > 1 and image.strides[2] != 1:
            image = np.ascontiguousarray(image)
        if (layout := (plan, image.shape, image.strides)) != self._layout:
            for table, (low, high, weight), stride in zip(
                (self._rows, self._columns), plan.compute_interpolation_tables(), image.strides
            ):
                taps = table[: len(low)]
                taps["low"], taps["high"], taps["weight"] = low * stride, high * stride, weight
            self._layout = layout
        if plan.resized_size != plan.target_size:
            self._batch[batch_index] = LETTERBOX_FILL
        (left, _, top, _), (image_stride, _, row_stride, column_stride) = plan.padding, self._strides
        self._region[:] = (
            batch_index * image_stride + top * row_stride + left * column_stride,
            *plan.resized_size,
            image.ctypes.data,
        )
        self._program.run(0, 1)


def _build_resize_kernel(shape: Sequence[int], strides: Sequence[int]) -> Kernel:
    channels = shape[1]
    f = IrFunction(channels)
    out, region, rows, columns = f.load_arguments(4)
    start, width, height, source = ((region + 2 * i).load_int64() for i in range(4))

    def load_tap(table: Pointer, index: IrInt | int) -> tuple[IrInt, IrInt, Vector]:
        entry = table + index * _TAP_FLOATS
        return entry.load_int64(), (entry + 2).load_int64(), (entry + 4).broadcast()

    def load_pixel(address: IrInt) -> Vector:
        values = Pointer(f, f.emit_value(f"inttoptr i64 {address} to ptr")).load_typed(f"<{channels} x i8>", align=1)
        return Vector(f, f.emit_value(f"uitofp <{channels} x i8> {values} to {f.vector_type}"))

    first = f.task * _TASK_ROWS
    for y in f.emit_loop(first, f.emit_min(first + _TASK_ROWS, height)):
        above, below, y_weight = load_tap(rows, y)
        source_rows = source + above, source + below
        for x in f.emit_loop(0, width):
            left, right, x_weight = load_tap(columns, x)
            pairs = [(load_pixel(row + left), load_pixel(row + right)) for row in source_rows]
            upper, lower = (a + (b - a) * x_weight for a, b in pairs)
            value = (upper + (lower - upper) * y_weight) * (1 / 255)
            output_pixel = out + start + y * strides[2] + x * strides[3]
            for channel in range(channels):
                scalar = f.emit_value(f"extractelement {f.vector_type} {value}, i32 {channels - 1 - channel}")
                (output_pixel + channel * strides[1]).store_typed("float", scalar)
    return Kernel(f.render_ir(), ceil_div(shape[2], _TASK_ROWS))
