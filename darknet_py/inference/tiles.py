"""Detect small objects in large images by running overlapping tiles and merging their boxes."""

import math
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass

import numpy as np

from darknet_py.errors import DarknetError
from darknet_py.ops.boxes import compute_iou
from darknet_py.ops.image_io import ImageLike
from darknet_py.types import Size

from .batches import ErrorHandler, InferenceTask, ItemResult, raise_error
from .detections import Detections

_EDGE_MARGIN = 0.02  # a box within this fraction of a tile's size from its inner edge counts as truncated
MIN_TILE_SIZE, _MAX_OVERLAP = 32, 0.9
_MERGE_IOU_THRESHOLD = 0.4  # computed within the intersection of the two boxes' tiles


@dataclass(frozen=True, kw_only=True)
class TiledTask(InferenceTask[Detections]):
    """A detection task that runs each image in tiles, which fill the batches."""

    tile_task: InferenceTask[Detections]  # keeps its batch size when a caller asks for one image at a time
    tile: Size
    overlap: float
    agnostic: bool
    includes_whole_image: bool  # for objects that are larger than a tile

    def run_batches[T](
        self,
        items: Iterable[T],
        get_image: Callable[[T], ImageLike],
        *,
        prefetch: bool = True,
        on_error: ErrorHandler = raise_error,
    ) -> Generator[ItemResult[T, Detections]]:
        for item, image in self.load_images(items, get_image, prefetch):
            if isinstance(image, Exception):
                on_error(image)
                continue
            start = time.perf_counter()
            detections = self._detect_image(image)
            yield ItemResult(item, image, detections, time.perf_counter() - start)

    def _detect_image(self, image: np.ndarray) -> Detections:
        height, width = image.shape[:2]
        regions = compute_tile_boxes((width, height), self.tile, self.overlap)
        if len(regions) == 1:
            return next(self.tile_task.run_batches([image], lambda crop: crop, prefetch=False)).output
        if self.includes_whole_image:
            regions = np.vstack((regions, (0, 0, width, height)))
        crops = [image[top:bottom, left:right] for left, top, right, bottom in regions]
        from darknet_py.utils.progress import create_progress_bar  # tqdm would delay every first result

        results = create_progress_bar(self.tile_task.run_batches(crops, lambda crop: crop), "tiles", len(crops), "tile")
        return merge_tile_detections([result.output for result in results], regions, (width, height), self.agnostic)


def compute_tile_boxes(size: Size, tile: Size, overlap: float) -> np.ndarray:
    """Return the (N, 4) xyxy boxes of the fewest evenly spaced tiles that cover an image."""
    if min(tile) < MIN_TILE_SIZE or not 0 <= overlap <= _MAX_OVERLAP:
        hint = f"tiles need {MIN_TILE_SIZE} or more pixels per dimension, and an overlap from 0 to {_MAX_OVERLAP}"
        raise DarknetError(f"cannot cut tiles of {tile[0]} x {tile[1]} that overlap by {overlap}", hint=hint)
    spans = []
    for image_length, tile_length in zip(size, map(min, tile, size)):
        tile_count = 1 + math.ceil((image_length - tile_length) / (tile_length * (1 - overlap)))
        spans.append(
            [(start, start + tile_length) for start in np.linspace(0, image_length - tile_length, tile_count).round()]
        )
    return np.array([(x[0], y[0], x[1], y[1]) for y in spans[1] for x in spans[0]], int)


def merge_tile_detections(
    tile_detections: list[Detections], regions: np.ndarray, size: Size, agnostic: bool = False
) -> Detections:
    """Merge the detections of the (N, 4) xyxy `regions` of one image.

    Two boxes are one object if they match within the intersection of their regions. An untruncated box represents
    the object; if all are truncated, their enclosing box does. The score is the maximum over the merged boxes.
    With `agnostic`, their classes may differ, and the class of the highest score is used.
    """
    region_indices = np.repeat(np.arange(len(tile_detections)), [len(detections) for detections in tile_detections])
    box_regions = regions[region_indices].astype(np.float32)
    xyxy = _clip_to_regions(
        np.vstack([detections.xyxy for detections in tile_detections]) + np.tile(box_regions[:, :2], 2), box_regions
    )
    confidence = np.concatenate([detections.confidence for detections in tile_detections])
    class_id = np.concatenate([detections.class_id for detections in tile_detections])
    near_edge = np.abs(xyxy - box_regions) <= _EDGE_MARGIN * np.tile(box_regions[:, 2:] - box_regions[:, :2], 2)
    is_truncated = (near_edge & (box_regions != (0, 0, *size))).any(1)
    group_ids = np.zeros_like(class_id) if agnostic else class_id.copy()
    rows_by_region = np.split(
        np.arange(len(region_indices)), np.cumsum([len(detections) for detections in tile_detections])[:-1]
    )
    may_match = _find_overlapping_rows(xyxy, group_ids, regions, rows_by_region)
    is_unmerged, keep_indices = np.ones(len(region_indices), bool), []
    for anchor_row in np.lexsort((-confidence, is_truncated)):
        if not is_unmerged[anchor_row]:
            continue
        is_unmerged[anchor_row] = False
        keep_indices.append(anchor_row)
        if not may_match[anchor_row]:
            continue
        merged_regions = {region_indices[anchor_row]}  # NMS has already removed duplicates within each region
        while (
            adjacent_regions := set(np.flatnonzero(_compute_intersection_mask(regions, xyxy[anchor_row])))
            - merged_regions
        ):
            candidate_rows = np.concatenate([rows_by_region[region_index] for region_index in sorted(adjacent_regions)])
            matching_rows = _find_matching_rows(
                anchor_row,
                candidate_rows[is_unmerged[candidate_rows] & (group_ids[candidate_rows] == group_ids[anchor_row])],
                xyxy,
                box_regions,
            )
            if not len(matching_rows):
                break
            is_unmerged[matching_rows] = False
            merged_regions.update(region_indices[matching_rows])
            top_row = max((anchor_row, *matching_rows), key=confidence.__getitem__)
            confidence[anchor_row], class_id[anchor_row] = confidence[top_row], class_id[top_row]
            if not is_truncated[anchor_row]:
                break
            xyxy[anchor_row], box_regions[anchor_row] = (
                _compute_enclosing_box(xyxy[[anchor_row, *matching_rows]]),
                _compute_enclosing_box(box_regions[[anchor_row, *matching_rows]]),
            )
    rows = np.array(sorted(keep_indices, key=lambda row: -confidence[row]), int)
    return Detections(xyxy[rows], confidence[rows], class_id[rows], tile_detections[0].names, size)


def _find_overlapping_rows(
    xyxy: np.ndarray, group_ids: np.ndarray, regions: np.ndarray, rows_by_region: list[np.ndarray]
) -> np.ndarray:
    """Return the mask of the boxes that intersect a box of the same group in another region.

    Evaluation keeps thousands of low scores, and most of them can skip the merge loop.
    """
    mask = np.zeros(len(xyxy), bool)
    for index, region in enumerate(regions):
        for other_index in np.flatnonzero(_compute_intersection_mask(regions[:index], region)):
            rows, other_rows = rows_by_region[index], rows_by_region[other_index]
            rows = rows[_compute_intersection_mask(xyxy[rows], regions[other_index])]
            other_rows = other_rows[_compute_intersection_mask(xyxy[other_rows], region)]
            pairs = _compute_intersection_mask(xyxy[other_rows], xyxy[rows].T[..., None])
            pairs &= group_ids[rows, None] == group_ids[other_rows]
            mask[rows[pairs.any(1)]] = mask[other_rows[pairs.any(0)]] = True
    return mask


def _find_matching_rows(row: int, candidate_rows: np.ndarray, xyxy: np.ndarray, box_regions: np.ndarray) -> np.ndarray:
    """Return the `candidate_rows` whose boxes match that of `row`, with each clipped to the other's region."""
    candidate_rows = candidate_rows[_compute_intersection_mask(xyxy[candidate_rows], xyxy[row])]
    if not len(candidate_rows):
        return candidate_rows
    clipped_box, clipped_candidates = (
        _clip_to_regions(xyxy[row], box_regions[candidate_rows]),
        _clip_to_regions(xyxy[candidate_rows], box_regions[row]),
    )
    return candidate_rows[compute_iou(clipped_box.T, clipped_candidates.T) > _MERGE_IOU_THRESHOLD]


def _compute_intersection_mask(boxes: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return the (N,) mask of the xyxy `boxes` that intersect `box`."""
    left, top, right, bottom = boxes.T
    return (left < box[2]) & (right > box[0]) & (top < box[3]) & (bottom > box[1])


def _clip_to_regions(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    min_corners, max_corners = np.tile(regions[..., :2], 2), np.tile(regions[..., 2:], 2)
    return np.clip(boxes, min_corners, max_corners)


def _compute_enclosing_box(boxes: np.ndarray) -> np.ndarray:
    return np.hstack((boxes[:, :2].min(0), boxes[:, 2:].max(0)))
