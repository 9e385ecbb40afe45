"""Deterministic synthetic inputs for a comparison: images, labels and weights."""

import numpy as np
import torch
from torch import Tensor, nn

from darknet_py.graph import Graph
from darknet_py.model import Model
from darknet_py.utils.opencv import cv2
from darknet_py.weights.init import generate_benchmark_weights
from darknet_py.weights.io import LayerWeights

from .libdarknet import Float32Array

BATCH_SIZE = 3  # with two, a batch norm over single values has no gradient


def generate_synthetic_image(width: int, height: int, seed: int = 0) -> np.ndarray:
    """Return (H, W, 3) uint8 multi-scale noise. Flat areas would make batch norm ill-conditioned."""
    rng = np.random.default_rng(seed)
    octaves = [
        cv2.resize(rng.random((grid_size, grid_size, 3), np.float32), (width, height)) for grid_size in (3, 11, 47)
    ]
    return (255 * (2 * np.mean(octaves, axis=0) - 0.5).clip(0, 1)).astype(np.uint8)


def generate_synthetic_batch(graph: Graph) -> Tensor:
    """Return (BATCH_SIZE, H, W, C) uint8 images at the network's input size."""
    channels, height, width = graph.input
    images = np.stack([generate_synthetic_image(width, height, seed) for seed in range(BATCH_SIZE)])
    return torch.from_numpy(images.take(range(channels), 3, mode="wrap"))


def generate_synthetic_boxes(graph: Graph, seed: int = 0) -> list[Float32Array]:
    """Return each image's (x, y, w, h, class) rows. A detector's second image is empty, and some boxes collide."""
    rng = np.random.default_rng(seed)
    class_count = min(head.label_class_count for head in graph.heads)

    def sample_boxes(count: int) -> Float32Array:
        box_sizes = np.geomspace(0.03, 0.8, count)[:, None] * rng.uniform(0.8, 1.2, (count, 2))
        centers = rng.uniform(box_sizes / 2, 1 - box_sizes / 2)
        return np.column_stack((centers, box_sizes, rng.integers(class_count, size=count))).astype(np.float32)

    if not graph.detectors:
        return [sample_boxes(1) for _ in range(BATCH_SIZE)]
    base_boxes = sample_boxes(8)
    near_duplicates = np.column_stack(
        (base_boxes[:, :4] * [1.001, 1.001, 0.97, 0.95], rng.integers(class_count, size=8))
    )
    return [sample_boxes(8), sample_boxes(0), np.vstack((base_boxes, near_duplicates), dtype=np.float32)]


def collate_boxes(graph: Graph, boxes: list[Float32Array]) -> Tensor:
    """Return the boxes as `Head.delta` takes them."""
    padded = nn.utils.rnn.pad_sequence([torch.from_numpy(image_boxes) for image_boxes in boxes], batch_first=True)
    return padded if graph.detectors else padded[:, 0, 4].long()


def generate_synthetic_weights(graph: Graph) -> LayerWeights:
    """Return seeded weights, scaled so that the heads' inputs are near 1 for a synthetic image."""
    image = generate_synthetic_batch(graph)[:1].permute(0, 3, 1, 2) / 255
    return generate_benchmark_weights(
        graph, lambda layer_weights: Model(graph, layer_weights, device="cpu").predict(image)
    )
