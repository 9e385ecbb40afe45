"""The plot of `calc_anchors -show`."""

import numpy as np

from darknet_py.utils.opencv import cv2

from .fit import AnchorClusters
from .kmeans import MAX_SAMPLE_COUNT, compute_shape_iou


def plot_clusters(clusters: AnchorClusters, image_size: int = 700) -> np.ndarray:
    """Return a square BGR plot of box widths against heights, colored by anchor, with the anchors outlined."""
    canvas = np.full((image_size, image_size, 3), 32, np.uint8)
    scale = (image_size - 1) / max(clusters.size)
    hues = np.linspace(0, 255, len(clusters.anchors)).astype(np.uint8)
    colors = cv2.applyColorMap(hues[:, None], cv2.COLORMAP_RAINBOW)[:, 0].tolist()
    box_sizes = clusters.box_sizes[:: 1 + clusters.box_count // MAX_SAMPLE_COUNT]
    cluster_ids = compute_shape_iou(box_sizes, clusters.anchors).argmax(0)
    for point, cluster_id in zip((box_sizes * scale).astype(int).tolist(), cluster_ids):
        cv2.circle(canvas, point, 1, colors[cluster_id], cv2.FILLED)
    for corner in (clusters.anchors * scale).astype(int).tolist():
        cv2.rectangle(canvas, (0, 0), corner, (255, 255, 255))
    return canvas
