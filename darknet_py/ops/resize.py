"""Resize an image to a network's input, with C's interpolation and padding."""

from dataclasses import dataclass

import numpy as np

from darknet_py.types import Fitting, Size
from darknet_py.utils.opencv import cv2

InterpolationTable = tuple[
    np.ndarray, np.ndarray, np.ndarray
]  # per output row or column: two source indices, the second's weight

LETTERBOX_FILL = 0.5  # the padding value of a letterboxed image


@dataclass(frozen=True)
class ResizePlan:
    """The mapping from an image of `source_size` to a network input of `target_size`."""

    source_size: Size
    target_size: Size
    fitting: Fitting

    @property
    def resized_size(self) -> Size:
        """The size of the image within the input; C truncates it."""
        (width, height), (target_width, target_height) = self.source_size, self.target_size
        if self.fitting != "letterbox":
            return self.target_size
        if target_width * height < target_height * width:
            return target_width, max(1, height * target_width // width)
        return max(1, width * target_height // height), target_height

    @property
    def padding(self) -> tuple[int, int, int, int]:
        """The padding in pixels: left, right, top and bottom."""
        horizontal, vertical = (
            target_length - resized_length for target_length, resized_length in zip(self.target_size, self.resized_size)
        )
        return horizontal // 2, horizontal - horizontal // 2, vertical // 2, vertical - vertical // 2

    def compute_interpolation_tables(self) -> tuple[InterpolationTable, InterpolationTable]:
        """Compute the interpolation tables for the rows and the columns of the resized image."""
        min_length, tables = min(self.source_size), []
        for source_length, length in zip(self.source_size[::-1], self.resized_size[::-1]):
            if self.fitting == "crop":  # the AlexeyAB fork's resize_min, then crop_image, which repeats edges
                scaled_length = source_length * self.target_size[0] // min_length
                output_indices = (np.arange(length) + int((scaled_length - length) / 2)).clip(0, scaled_length - 1)
                tables.append(_compute_interpolation_table(source_length, scaled_length, output_indices))
            else:
                crop_length = min_length if self.fitting == "square" else source_length
                low, high, weight = _compute_interpolation_table(crop_length, length, np.arange(length))
                tables.append(
                    (low + (source_length - crop_length) // 2, high + (source_length - crop_length) // 2, weight)
                )
        return tables[0], tables[1]

    @property
    def scale(self) -> tuple[float, float]:
        """The horizontal and vertical ratios of `target_size` to `resized_size`."""
        (width, height), (resized_width, resized_height) = self.target_size, self.resized_size
        return width / resized_width, height / resized_height

    def map_boxes_to_source(self, boxes: np.ndarray) -> np.ndarray:
        """Map (N, 4) cxcywh boxes from fractions of the input to fractions of the source image."""
        return undo_letterbox(boxes, np.array(self.scale, boxes.dtype))

    def map_boxes_to_input(self, boxes: np.ndarray) -> np.ndarray:
        """Map (N, 4) cxcywh boxes from fractions of the source image onto its pixels, as fractions of the input."""
        left, _, top, _ = self.padding
        centers = (boxes[:, :2] * self.resized_size + (left, top)) / self.target_size
        return np.concatenate((centers, boxes[:, 2:4] / self.scale), 1, dtype=boxes.dtype)


def undo_letterbox(boxes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Apply `ResizePlan.map_boxes_to_source` to a batch, given the (N, 2) scale of each box's plan.

    As in C's correct_yolo_boxes, the padding is not rounded as it is for the pixels.
    """
    return np.concatenate(((boxes[:, :2] - 0.5) * scales + 0.5, boxes[:, 2:4] * scales), 1)


def resize_image(image: np.ndarray, size: Size) -> np.ndarray:
    """Resize (H, W, C) as C does: bilinear, corners aligned, float32. OpenCV's result differs by up to 0.2."""
    return resize_bilinear(image, ResizePlan((image.shape[1], image.shape[0]), size, "stretch"))


def resize_bilinear(image: np.ndarray, plan: ResizePlan) -> np.ndarray:
    """Resize an (H, W, C) image to `plan.resized_size`, as float32."""
    for low, high, weight in plan.compute_interpolation_tables():  # rows, then columns; only those read become floats
        low_values = image[low]
        interpolated = np.subtract(image[high], low_values, dtype=np.float32)
        interpolated *= weight[:, None, None]
        interpolated += low_values
        image = cv2.transpose(interpolated).reshape(interpolated.shape[1], len(low), -1)
    return image


def _compute_interpolation_table(
    source_length: int, output_length: int, output_indices: np.ndarray
) -> InterpolationTable:
    """Compute the table for `output_indices` when an axis is resized from `source_length` to `output_length`."""
    position = output_indices.astype(np.float32) * np.float32((source_length - 1) / max(output_length - 1, 1))
    low = np.minimum(position.astype(np.intp), source_length - 1)
    return low, np.minimum(low + 1, source_length - 1), position - low.astype(np.float32)
