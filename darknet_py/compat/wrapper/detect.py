"""The wrappers' functions that detect or classify an image in one call."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from darknet_py.cfg.dialect import ALEXEYAB
from darknet_py.cfg.resolve import resolve_dialect_and_fitting
from darknet_py.model import Model
from darknet_py.ops.image_io import read_image
from darknet_py.pipeline.window import open_window
from darknet_py.types import Fitting
from darknet_py.utils.opencv import cv2

from .boxes import DetectionTuple, class_colors, decode_detection, do_nms_obj, do_nms_sort, draw_boxes, remove_negatives
from .images import IMAGE, load_image
from .networks import METADATA, Path, decode_boxes, load_meta, load_net_custom, predict_image, run_image

# performDetect keeps its model under these names, which scripts read from the wrapper.
cached_model: dict[str, Any] = {"netMain": None, "metaMain": None, "altNames": None}


def detect_image(
    network: Model,
    class_names: Sequence[str] | METADATA,
    image: IMAGE,
    thresh: float = 0.5,
    hier_thresh: float = 0.5,
    nms: float = 0.45,
    debug: bool = False,
) -> list[DetectionTuple]:
    """Return (name, percentage string, box) tuples, in ascending order of that string.

    If `class_names` is the result of `load_meta`, return the format of `detect`, as the wrapper did until 2020.
    """
    names = _get_class_names(class_names) if isinstance(class_names, METADATA) else class_names
    # Only the fork has this function, so it fits images as the fork would, however the network was loaded.
    fitting: Fitting = resolve_dialect_and_fitting(
        network.graph.sections, network.header.version, ALEXEYAB.name
    ).fitting
    candidates = decode_boxes(network, run_image(network, image, fitting), (image.w, image.h), thresh, hier_thresh)
    do_nms_sort(candidates, len(candidates), len(names), nms)
    detections = remove_negatives(candidates, list(names), len(candidates))
    if isinstance(class_names, METADATA):
        return _sort_by_score(detections)
    return sorted(decode_detection(detections), key=lambda result: result[1])


def detect(
    net: Model,
    meta: METADATA,
    image: Path,
    thresh: float = 0.5,
    hier_thresh: float = 0.5,
    nms: float = 0.45,
    debug: bool = False,
) -> list[DetectionTuple]:
    """Return (name as bytes, score from 0 to 1, box) tuples for an image file, by descending score."""
    c_image = load_image(image)
    detections = decode_boxes(net, run_image(net, c_image, net.fitting), (c_image.w, c_image.h), thresh, hier_thresh)
    apply_nms = do_nms_obj if net.graph.dialect.wrapper_nms_across_classes else do_nms_sort
    apply_nms(detections, len(detections), meta.classes, nms)
    return _sort_by_score(remove_negatives(detections, _get_class_names(meta), len(detections)))


def classify(net: Model, meta: METADATA, im: IMAGE) -> list[tuple[Any, float]]:
    """Return the name and the probability of every class, by descending probability."""
    return _sort_by_score(list(zip(_get_class_names(meta), predict_image(net, im).tolist())))


def performDetect(
    imagePath: str = "data/dog.jpg",
    thresh: float = 0.25,
    configPath: str = "./cfg/yolov4.cfg",
    weightPath: str = "yolov4.weights",
    metaPath: str = "./cfg/coco.data",
    showImage: bool = True,
    makeImageOnly: bool = False,
    initOnly: bool = False,
) -> list[DetectionTuple] | dict[str, Any] | None:
    """Detect with the model that the first call loaded. With `showImage`, the result includes the drawn image."""
    if cached_model["netMain"] is None:
        meta = load_meta(metaPath)
        network = load_net_custom(configPath, weightPath)
        cached_model.update(netMain=network, metaMain=meta, altNames=[name.decode() for name in meta.names])
    if initOnly:
        print("Initialized detector")
        return None
    detections = detect(cached_model["netMain"], cached_model["metaMain"], imagePath, thresh)
    if not showImage:
        return detections
    lines = [f"{name}: {np.rint(100 * score)}%" for name, score, _ in detections]
    print(f"*** {len(detections)} Results, color coded by class ***", *lines, sep="\n")
    annotated_image = draw_boxes(detections[::-1], read_image(imagePath), class_colors(cached_model["altNames"]))
    if not makeImageOnly:
        with open_window() as show:
            show(annotated_image, True)
    rgb = cv2.cvtColor(annotated_image, cv2.COLOR_BGR2RGB)
    return {"detections": detections, "image": rgb, "caption": "\n<br/>".join(lines)}


def _get_class_names(meta: METADATA) -> Sequence[Any]:
    return cached_model["altNames"] if meta is cached_model["metaMain"] else meta.names


def _sort_by_score(results: list[Any]) -> list[Any]:
    return sorted(results, key=lambda result: -result[1])
