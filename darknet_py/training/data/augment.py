"""Training augmentation, as in each fork of Darknet. Images are (H, W, 3) BGR uint8 throughout."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator

from darknet_py.cfg.options import NetOptions
from darknet_py.graph import Graph
from darknet_py.ops.boxes import xyxy_to_cxcywh
from darknet_py.ops.image_io import read_image_size
from darknet_py.training.schedule import (
    MIN_VISIBLE_FRACTION,
    RngStream,
    apply_augmentation_schedule,
    create_rng,
    sample_random_scale,
)
from darknet_py.types import PathLike, Size
from darknet_py.utils.opencv import cv2

from .image_store import ImageStore
from .tile_store import TileStore

_TURN_SIGNS = np.array([(1, 1), (-1, 1), (-1, -1), (1, -1)])  # of each quarter turn; an odd one transposes first
# A sample is (image, targets). A detector's targets are (boxes, 5) rows of center x, center y, width and height
# as fractions, then the class. A classifier's are (parts, 2) rows of a class and its fraction of the image.
SampleLoader = Callable[[], tuple[np.ndarray, np.ndarray]]


def generate_augmented_samples(
    graph: Graph, paths: Sequence[PathLike], targets: Sequence[np.ndarray], count: int = 16, seed: int = 0
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the first `count` samples that training would see, at the cfg's size."""
    store, size = ImageStore(paths, targets), graph.input_size
    if graph.info.tile:
        store = TileStore(paths, targets, list(map(read_image_size, paths)), None, graph.info.tile)
    return [generate_sample(graph, store, size, create_rng(seed, RngStream.SAMPLE, 1, index)) for index in range(count)]


def generate_sample(
    graph: Graph, store: ImageStore, size: Size, rng: Generator, first_index: int | None = None, iteration: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Augment random images of `store` into one sample. `first_index` selects the first of them."""
    graph, indices = apply_augmentation_schedule(graph, iteration), iter([first_index])

    def load_sample() -> tuple[np.ndarray, np.ndarray]:
        return store.load_sample(rng, next(indices, None))

    return (_generate_detector_sample if graph.detectors else _generate_classifier_sample)(
        graph, load_sample, size, rng
    )


def _generate_detector_sample(
    graph: Graph, load_sample: SampleLoader, size: Size, rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    net = graph.net
    should_mix = rng.random() < 0.5
    if should_mix and net.mosaic:
        image, quadrant_targets = np.empty((*size[::-1], 3), np.uint8), []
        for corner, start, end in _sample_quadrants(rng, size):
            window = np.s_[start[1] : end[1], start[0] : end[0]]
            image[window], targets = _augment_image(graph, load_sample, size, rng, (corner, end - start))
            quadrant_targets.append(targets + np.array([*start, 0, 0, 0]))
        targets = np.concatenate(quadrant_targets)
    elif should_mix and net.mixup and not net.cutmix:
        images, target_pair = zip(*(_augment_image(graph, load_sample, size, rng) for _ in range(2)))
        image, targets = _blend_images(*images), np.concatenate(target_pair)
    else:
        image, targets = _augment_image(graph, load_sample, size, rng)
    # Of two boxes assigned to the same anchor and cell, the order decides which is used, so C shuffles them.
    return image, rng.permutation(targets / (*size, *size, 1)).astype(np.float32)


def _augment_image(
    graph: Graph,
    load_sample: SampleLoader,
    size: Size,
    rng: Generator,
    quadrant: tuple[np.ndarray, np.ndarray] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Augment one image, or its part for a mosaic's (corner, size) quadrant. The targets are in pixels."""
    source_image, targets = load_sample()
    source_size = np.array(source_image.shape[1::-1])
    start, extent = _sample_placement(graph, source_size, np.array(size), rng)
    visible_size, axes = np.array(size), [0, 1]
    turn_count = int(rng.integers(4)) if graph.settings.quarter_turns else 0
    if turn_count % 2:  # the objects turn, but each axis of the input keeps its scale, as in detection
        axes, turned_extent = [1, 0], extent / source_size * source_size[::-1]
        start, extent = start + (extent - turned_extent) * rng.random(2), turned_extent
    if quadrant is not None:
        # Align the visible region of the image, excluding padding, with the mosaic's center point.
        corner, visible_size = quadrant
        visible_start, visible_end = np.maximum(start, 0), np.minimum(start + extent, size)
        start = start - np.where(corner, visible_start, visible_end - visible_size)
    signs = _sample_flip_signs(graph, rng) * _TURN_SIGNS[turn_count]
    origin, signed_extent = np.where(signs < 0, start + extent, start), extent * signs
    matrix = np.column_stack((np.diag(signed_extent / source_size[axes])[:, axes], origin))
    border_color = cv2.mean(source_image[::8, ::8]) if graph.dialect.jitter_crops else (128,) * 3
    image = _warp_affine(source_image, matrix, visible_size, border_color)
    centers, half_sizes = origin + targets[:, axes] * signed_extent, targets[:, 2:4][:, axes] * extent / 2
    top_left, bottom_right = (centers - half_sizes).clip(0, visible_size), (centers + half_sizes).clip(0, visible_size)
    min_size = 1 if graph.dialect.jitter_crops else 0.001 * np.array(size)
    is_visible = (bottom_right - top_left >= min_size).all(1)
    if graph.settings.recipe == "dynamic":
        is_visible &= (bottom_right - top_left).prod(1) >= MIN_VISIBLE_FRACTION * (2 * half_sizes).prod(1)
    targets = np.column_stack((xyxy_to_cxcywh(np.hstack((top_left, bottom_right))), targets[:, 4]))[is_visible]
    return _apply_blur_and_noise(graph.net, _jitter_hsv(graph.net, image, rng), targets, rng), targets


def _sample_flip_signs(graph: Graph, rng: Generator) -> np.ndarray:
    """Return -1 for each of the x and y axes that is flipped, and otherwise 1."""
    is_allowed = graph.net.flip, graph.settings.flip_vertical
    return np.array([-1 if may_flip and rng.random() < 0.5 else 1 for may_flip in is_allowed])


def _sample_placement(
    graph: Graph, source_size: np.ndarray, size: np.ndarray, rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Sample the image's top left corner and size within the input, in pixels."""
    head = graph.detectors[-1]
    jitter, resize = head.sampling.jitter, head.sampling.resize
    max_shrink, max_enlargement = max(resize, 1 / resize), max(resize, 1)  # `resize` below 1 only zooms out
    scale_offsets = rng.uniform((1 - max_shrink) / 2, (1 - 1 / max_enlargement) / 2, (2, 1))
    if graph.fitting == "letterbox" and not graph.dialect.jitter_crops:
        stretched_size = source_size * np.maximum(1 + rng.uniform(-jitter, jitter, 2), 0.1)
        extent = stretched_size * (size / stretched_size).min() / (1 - scale_offsets.sum())
        return (size - extent) * rng.random(2), extent
    crop_fractions = rng.uniform(-jitter, jitter, (2, 2)) + scale_offsets  # left and top, then right and bottom
    if (crop_fractions.sum(0) > 0.95).any() or crop_fractions.max() > 0.95:
        crop_fractions = np.zeros((2, 2))
    if graph.fitting == "letterbox":
        crop_fractions -= ((source_size / size).max() * size / source_size - 1) / 2
    extent = size / (1 - crop_fractions.sum(0))
    return -crop_fractions[0] * extent, extent


def _generate_classifier_sample(
    graph: Graph, load_sample: SampleLoader, size: Size, rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    net = graph.net
    image, class_id = _sample_crop(graph, load_sample, size, rng)
    mix_types = [mix_type for mix_type in ("mosaic", "cutmix") if getattr(net, mix_type)]
    if net.mixup and not mix_types:
        mix_types = ["mixup"]
    mix_type = rng.choice(mix_types) if mix_types and rng.random() < 0.5 else None
    mixed_targets, patches = [], []
    if mix_type == "mixup":
        other_image, other_class_id = _sample_crop(graph, load_sample, size, rng)
        image = _blend_images(image, other_image)
        mixed_targets.append((other_class_id, 0.5))
    elif mix_type == "mosaic":
        patches = [(start, end) for _, start, end in _sample_quadrants(rng, size)[1:]]
    elif mix_type == "cutmix":
        extent = (rng.uniform(0.3, 0.8, 2) * size).astype(int)
        start = rng.integers(0, size - extent)
        patches = [(start, start + extent)]
    for start, end in patches:
        other_image, other_class_id = _sample_crop(graph, load_sample, size, rng)
        window = np.s_[start[1] : end[1], start[0] : end[0]]
        image[window] = other_image[window]
        mixed_targets.append((other_class_id, math.prod(end - start) / math.prod(size)))
    if net.blur and rng.random() < 0.25:
        image = _apply_gaussian_blur(image, 15 if net.blur == 1 else net.blur)
    return image, np.array([(class_id, 1 - sum(fraction for _, fraction in mixed_targets)), *mixed_targets], np.float32)


def _sample_crop(graph: Graph, load_sample: SampleLoader, size: Size, rng: Generator) -> tuple[np.ndarray, int]:
    """Return a stretched, scaled and rotated window of one image, and its class."""
    source_image, targets = load_sample()
    net, turn_count = graph.net, int(rng.integers(4)) if graph.settings.quarter_turns else 0
    source_image = np.ascontiguousarray(np.rot90(source_image, turn_count))
    source_size = np.array(source_image.shape[1::-1])
    if net.center:
        scales, shift, angle = np.divide(size, source_size.min()), np.zeros(2), 0.0
    else:
        aspect = sample_random_scale(rng, net.aspect)
        min_crop, max_crop = sorted((net.min_crop, net.max_crop))
        min_dimension = rng.integers(max(min_crop, 1), max(max_crop, 1) + 1) * size[0] / net.width
        scales = min_dimension / min(source_size[0] * aspect, source_size[1]) * np.array([1 / aspect, 1])
        shift = (source_size * scales - size) * rng.uniform(-0.5, 0.5, 2)
        angle = math.radians(net.angle * rng.uniform(-1, 1))
    signs = _sample_flip_signs(graph, rng)
    linear_transform = np.diag(scales * signs) @ [
        [math.cos(angle), math.sin(angle)],
        [-math.sin(angle), math.cos(angle)],
    ]
    matrix = np.column_stack((linear_transform, np.divide(size, 2) + shift - linear_transform @ source_size / 2))
    return _jitter_hsv(net, _warp_affine(source_image, matrix, np.array(size), (0, 0, 0)), rng), int(targets[0])


def _sample_quadrants(rng: Generator, size: Size) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Return the (corner, start, end) of each mosaic quadrant; `corner` is 1 right of or below the center."""
    center = np.ceil(rng.uniform(0.2, 0.8, 2) * np.subtract(size, 1)).astype(int)
    corners = np.array([(0, 0), (1, 0), (0, 1), (1, 1)])
    return [(corner, np.where(corner, center, 0), np.where(corner, size, center)) for corner in corners]


def _warp_affine(
    source_image: np.ndarray, matrix: np.ndarray, size: np.ndarray, border_color: Sequence[float]
) -> np.ndarray:
    """Apply a (2, 3) affine matrix whose origin is the image's corner. OpenCV's origin is a pixel center."""
    matrix = np.column_stack((matrix[:, :2], matrix @ (0.5, 0.5, 1) - 0.5))
    return cv2.warpAffine(source_image, matrix, size.tolist(), borderValue=border_color)


def _jitter_hsv(net: NetOptions, image: np.ndarray, rng: Generator) -> np.ndarray:
    if (net.hue, net.saturation, net.exposure) == (0, 1, 1):
        return image
    levels, hue_shift = np.arange(256), 180 * net.hue * rng.uniform(-1, 1)
    saturation, exposure = sample_random_scale(rng, net.saturation), sample_random_scale(rng, net.exposure)
    lookup_table = np.stack(((levels + round(hue_shift)) % 180, levels * saturation, levels * exposure), -1)
    lookup_table = lookup_table.round().clip(0, 255).astype(np.uint8)[None]
    if net.channels == 1:
        return cv2.LUT(image, lookup_table[..., 2].copy())
    return cv2.cvtColor(cv2.LUT(cv2.cvtColor(image, cv2.COLOR_BGR2HSV), lookup_table), cv2.COLOR_HSV2BGR)


def _apply_blur_and_noise(net: NetOptions, image: np.ndarray, targets: np.ndarray, rng: Generator) -> np.ndarray:
    """Apply `blur` and `gaussian_noise`. The targets are in pixels."""
    # C blurs nothing, the background or everything; a blur of 1 means the background.
    blur_size = (0, 1, net.blur)[rng.integers(3)] if net.blur else 0
    if blur_size > 1:
        blur_size = int(targets[:, 2:4].min(initial=8 * blur_size) // 8)
    if blur_size:
        unblurred_image, image = image, _apply_gaussian_blur(image, 17 if blur_size == 1 else blur_size)
        for x, y, width, height, _ in targets if blur_size == 1 else ():
            window = np.s_[int(y - height / 2) : int(y + height / 2), int(x - width / 2) : int(x + width / 2)]
            image[window] = unblurred_image[window]
    if net.gaussian_noise and rng.random() < 0.5:
        noise = rng.standard_normal(image.shape, np.float32) * min(net.gaussian_noise, 127)
        image = (image + noise).clip(0, 255).astype(np.uint8)
    return image


def _apply_gaussian_blur(image: np.ndarray, kernel_size: int) -> np.ndarray:
    return cv2.GaussianBlur(image, (kernel_size | 1, kernel_size | 1), 0)


def _blend_images(first_image: np.ndarray, second_image: np.ndarray) -> np.ndarray:
    return cv2.addWeighted(first_image, 0.5, second_image, 0.5, 0)
