"""Replacements for `cv2.dnn.DetectionModel` and `ClassificationModel`, which accept only OpenCV's own `Net`."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from darknet_py.cfg.dialect import ALEXEYAB
from darknet_py.cfg.resolve import resolve_dialect_and_fitting
from darknet_py.errors import DarknetError
from darknet_py.ops.nms import apply_batched_nms
from darknet_py.ops.resize import LETTERBOX_FILL, ResizePlan
from darknet_py.types import PathLike, Size
from darknet_py.utils.opencv import cv2

from .dnn import Net, readNet, readNetFromDarknet


class DnnModel:
    """`cv2.dnn.Model`: a net, and how a frame becomes its input. The setters can be chained."""

    def __init__(self, model: Net | PathLike = "", config: PathLike = "", *, network: Net | None = None) -> None:
        if network or isinstance(model, Net):
            self._net: Net = network or model  # type: ignore[assignment]
        else:
            self._net = readNet(model, config, "darknet") if config else readNetFromDarknet(model)
        self._output_names = self._net.getUnconnectedOutLayersNames()
        # OpenCV stretches, as AlexeyAB's fork does. Unlike OpenCV, this class also honors letter_box=1 in the cfg.
        self._fitting = resolve_dialect_and_fitting(
            self._net.graph.sections, self._net.header.version, ALEXEYAB.name
        ).fitting
        self.setInputParams()

    def setInputParams(
        self, scale: float = 1.0, size: Size = (0, 0), mean: Any = 0, swapRB: bool = False, crop: bool = False
    ) -> None:
        self.setInputScale(scale).setInputSize(size).setInputMean(mean).setInputSwapRB(swapRB).setInputCrop(crop)

    def setInputScale(self, scale: float | Sequence[float]) -> Self:
        """Set one scale factor for all channels, or one per channel."""
        self._scale = _make_cv_scalar(scale) if np.any(np.ravel(scale)[1:]) else (float(np.ravel(scale)[0]),) * 4
        return self

    def setInputSize(self, width: Any = 0, height: int | None = None, *, size: Size | None = None) -> Self:
        self._size: Size = size or (tuple(width) if height is None else (width, height))
        return self

    def setInputMean(self, mean: float | Sequence[float]) -> Self:
        self._mean = _make_cv_scalar(mean)
        return self

    def setInputSwapRB(self, swapRB: bool) -> Self:
        self._swap_rb = bool(swapRB)
        return self

    def setInputCrop(self, crop: bool) -> Self:
        self._crop = crop
        return self

    def setOutputNames(self, outNames: Sequence[str]) -> Self:
        self._output_names = tuple(outNames)
        return self

    def setPreferableBackend(self, backendId: int) -> Self:
        return self

    def setPreferableTarget(self, targetId: int) -> Self:
        self._net.setPreferableTarget(targetId)
        return self

    def enableWinograd(self, useWinograd: bool) -> Self:
        self._net.enableWinograd(useWinograd)
        return self

    def predict(self, frame: np.ndarray) -> tuple[np.ndarray, ...]:
        """Preprocess an (H, W, C) `frame`, and return the output layers' arrays."""
        if frame is None:
            raise DarknetError("the frame is None", hint="did cv2.imread fail to read its file?")
        if not all(self._size):
            raise DarknetError("the input size is not set", hint="call setInputParams or setInputSize first")
        mode = cv2.dnn.DNN_PMODE_CROP_CENTER if self._crop else cv2.dnn.DNN_PMODE_NULL
        options = cv2.dnn.Image2BlobParams()
        options.scalefactor, options.size, options.mean = self._scale, self._size, self._mean
        options.swapRB, options.paddingmode = self._swap_rb, mode
        self._net.setInput(cv2.dnn.blobFromImageWithParams(frame, options))
        outputs: tuple[np.ndarray, ...] = self._net.forward(self._output_names)
        return outputs


class ClassificationModel(DnnModel):
    """`cv2.dnn.ClassificationModel` for a Darknet classifier, from a `Net` or the paths of its two files."""

    _softmax = False

    def setEnableSoftmaxPostProcessing(self, enable: bool) -> Self:
        self._softmax = enable
        return self

    def getEnableSoftmaxPostProcessing(self) -> bool:
        return self._softmax

    def classify(self, frame: np.ndarray) -> tuple[int, float]:
        """Return the id and the score of the top class for an (H, W, C) `frame`."""
        scores = self.predict(frame)[-1].ravel()
        top_score = 1 / np.exp(scores - scores.max()).sum() if self._softmax else scores.max()
        return int(scores.argmax()), float(top_score)


class DetectionModel(DnnModel):
    """`cv2.dnn.DetectionModel` for a Darknet detector, from a `Net` or the paths of its two files."""

    _across_classes = False

    def setNmsAcrossClasses(self, value: bool) -> Self:
        self._across_classes = value
        return self

    def getNmsAcrossClasses(self) -> bool:
        return self._across_classes

    def detect(self, frame: np.ndarray, confThreshold: float = 0.5, nmsThreshold: float = 0.0) -> tuple[Any, Any, Any]:
        """Detect objects in one image.

        Args:
            frame: (H, W, C) image.
            confThreshold: Minimum score of a box's top class.
            nmsThreshold: IoU threshold of NMS, or 0 for no NMS.

        Returns:
            (N,) class ids, (N,) scores, and (N, 4) left, top, width and height in integer pixels.
            As in OpenCV, all three are empty tuples if there is no box.

        Raises:
            DarknetError: The network has no detection head, or the input size is not set.
        """
        if not self._net.graph.detectors:
            raise DarknetError("has no head that gives boxes", self._net.graph.path, hint="use ClassificationModel")
        frame = frame.get() if isinstance(frame, cv2.UMat) else frame
        rows, size = self._predict_rows(frame), np.array(frame.shape[1::-1])
        top_scores = rows[:, 5:].max(1)
        # OpenCV's NMS takes only scores above the threshold, so it drops the zeros even at a threshold of 0.
        rows = rows[top_scores > confThreshold if nmsThreshold else top_scores >= confThreshold]
        if not len(rows):
            return (), (), ()
        class_ids, scores = rows[:, 5:].argmax(1), rows[:, 5:].max(1)
        centers, box_sizes = np.hsplit((rows[:, :4] * np.tile(size, 2).astype(np.float32)).astype(np.int32), 2)
        top_left = (centers - box_sizes // 2).clip(0, size - 1)
        boxes = np.hstack((top_left, box_sizes.clip(1, size - top_left)))
        keep_indices = np.arange(len(rows))
        if nmsThreshold:
            groups = np.zeros_like(class_ids) if self._across_classes else class_ids
            keep_indices = apply_batched_nms(
                np.hstack((top_left, top_left + boxes[:, 2:]), dtype=float), scores, groups, nmsThreshold
            )
            keep_indices = keep_indices[np.argsort(groups[keep_indices], kind="stable")]
        return class_ids[keep_indices].astype(np.int32), scores[keep_indices], boxes[keep_indices].astype(np.int32)

    def _predict_rows(self, frame: np.ndarray) -> np.ndarray:
        """Return the rows of all heads, with boxes normalized to `frame`."""
        if self._fitting != "letterbox" or self._crop or not all(self._size):
            return np.vstack(self.predict(frame))
        plan = ResizePlan((frame.shape[1], frame.shape[0]), self._size, "letterbox")
        left, right, top, bottom = plan.padding
        resized, padding_color = cv2.resize(frame, plan.resized_size), [255 * LETTERBOX_FILL] * 3
        letterboxed = cv2.copyMakeBorder(resized, top, bottom, left, right, cv2.BORDER_CONSTANT, value=padding_color)
        rows = np.vstack(self.predict(letterboxed))
        rows[:, :4] = plan.map_boxes_to_source(rows[:, :4])
        return rows


def _make_cv_scalar(values: float | Sequence[float]) -> tuple[float, ...]:
    """Return `values` as a cv::Scalar: four floats, padded with zeros."""
    return (*map(float, np.ravel(values)), 0.0, 0.0, 0.0)[:4]
