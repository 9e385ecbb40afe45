"""Recall and precision on a mosaic of labelled images, in one pass and in tiles.

python benchmarks/tiles.py CFG WEIGHTS LIST
"""

import argparse
import time
from pathlib import Path

import cv2
import numpy as np

import darknet_py as dn
from darknet_py.data.datafile import read_image_list
from darknet_py.data.labels import read_all_labels
from darknet_py.ops.boxes import compute_pairwise_iou, cxcywh_to_xyxy
from darknet_py.ops.image_io import read_image, write_image

CELL_SIZE = 640, 480


def build_mosaic(images: list[Path], column_count: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mosaic and its (n, 5) xyxy and class rows. Each image is downscaled to fit its cell."""
    canvas, ground_truth = np.full((column_count * CELL_SIZE[1], column_count * CELL_SIZE[0], 3), 128, np.uint8), []
    for index, (path, labels) in enumerate(zip(images, read_all_labels(images, classes))):
        image = read_image(path)
        scale = min(CELL_SIZE[0] / image.shape[1], CELL_SIZE[1] / image.shape[0], 1)
        image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        (height, width), left, top = (
            image.shape[:2],
            index % column_count * CELL_SIZE[0],
            index // column_count * CELL_SIZE[1],
        )
        canvas[top : top + height, left : left + width] = image
        ground_truth.append(
            np.hstack((cxcywh_to_xyxy(labels) * ((width, height) * 2) + (left, top) * 2, labels[:, 4:]))
        )
    return canvas, np.vstack(ground_truth)


def match_ground_truth(detections: dn.Detections, ground_truth: np.ndarray) -> set[int]:
    """Return the indices of matched ground truth. A detection matches its best box if their IoU exceeds 0.5."""
    iou = compute_pairwise_iou(detections.xyxy, ground_truth[:, :4]) * (
        detections.class_id[:, None] == ground_truth[:, 4]
    )
    return set(iou.argmax(1)[iou.max(1) > 0.5].tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("cfg", "weights", "list"):
        parser.add_argument(name)
    parser.add_argument("--across", type=int, default=8, help="images on each side")
    parser.add_argument("--tile", type=int, nargs="+", default=[416, 640, 832])
    parser.add_argument("--save", help="draw the last result into this file")
    args = parser.parse_args()
    model, images = dn.load(args.cfg, args.weights), read_image_list(args.list)[: args.across**2]
    image, ground_truth = build_mosaic(images, args.across, model.graph.classes)
    print(f"{image.shape[1]} x {image.shape[0]} pixels, {len(ground_truth)} objects; score above 0.25, IoU 0.5")
    model.engine.compile()
    single_pass_matches = match_ground_truth(model.detect(image), ground_truth)
    for tile in (max(image.shape), *args.tile):
        start = time.perf_counter()
        detections = dn.detect_tiled(model, image, tile=tile)
        seconds, matches = time.perf_counter() - start, match_ground_truth(detections, ground_truth)
        name = f"tiles of {tile}" if tile in args.tile else "one pass"
        print(
            f"{name:14}recall {len(matches) / len(ground_truth):5.1%}  "
            f"precision {len(matches) / max(len(detections), 1):5.1%} of {len(detections):3}  "
            f"{len(matches - single_pass_matches):3} that one pass misses  {seconds:.2f} s"
        )
    per_image_detections = [model.detect(image) for image in images]  # what tiles that fitted the images would give
    rows = [
        np.hstack((cxcywh_to_xyxy(labels), labels[:, 4:])) for labels in read_all_labels(images, model.graph.classes)
    ]
    count = sum(
        len(match_ground_truth(image_detections, row * (*image_detections.size * 2, 1)))
        for image_detections, row in zip(per_image_detections, rows)
        if len(row)
    )
    print(
        f"each alone    recall {count / len(ground_truth):5.1%}  precision "
        f"{count / sum(map(len, per_image_detections)):5.1%}"
    )
    if args.save:
        write_image(args.save, dn.draw_detections(image, detections))


if __name__ == "__main__":
    main()
