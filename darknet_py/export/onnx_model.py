"""`OnnxModel`: run, time and score an exported file like the model that it came from."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from darknet_py.backends.base import summarize_error
from darknet_py.cfg.dialect import DIALECTS
from darknet_py.errors import DarknetError
from darknet_py.inference.batches import InferenceTask
from darknet_py.inference.decode import Candidates, check_finite
from darknet_py.inference.detections import Detections
from darknet_py.inference.options import DEFAULT_NMS, DetectionOptions
from darknet_py.inference.postprocess import Postprocessor
from darknet_py.inference.predictor import Predictor
from darknet_py.inference.preprocess import PlannedImage, resize_and_pad
from darknet_py.layers.base import Shape
from darknet_py.model_info import ModelInfo
from darknet_py.ops.boxes import cxcywh_to_xyxy, xyxy_to_cxcywh
from darknet_py.ops.resize import ResizePlan
from darknet_py.types import Fitting, PathLike

from .runtime import create_session, import_runtime

logger = logging.getLogger(__name__)
_MODEL_MEMBERS = {"graph", "network", "engine", "backend", "header", "create_task"}
_MODEL_MEMBERS |= {"predict", "postprocess", "loss", "features", "get_layer_weights", "save_weights"}
Feed = dict[str, np.ndarray]  # the session's input for one image
SessionOutputs = list[np.ndarray]


class UnsupportedByExportError(DarknetError, AttributeError):
    """A member of `Model` was requested from an `OnnxModel`."""


class OnnxModel(Predictor):
    """A file from `export_onnx`, run by ONNX Runtime on the CPU, one image at a time."""

    precision = "fp32"
    device = "cpu"
    device_name = "the CPU, in ONNX Runtime"
    batch_size = 1

    def __init__(self, path: PathLike, fitting: Fitting | None = None) -> None:
        import_runtime()
        try:
            self._session = create_session(path)
        except Exception as error:  # the runtime's errors share no class
            raise DarknetError(f"cannot be read as ONNX ({summarize_error(error)})", path) from None
        self._absolute_path = Path(path).absolute()
        self._has_warned = False
        self.metadata = metadata = self._session.get_modelmeta().custom_metadata_map
        output_names = {output.name for output in self._session.get_outputs()}
        if not {"names", "fitting"} <= set(metadata):
            raise DarknetError("was not written by `darknet-py export`, so its outputs are unknown", path)
        if not output_names & {"scores", "xyxy", "probabilities"}:
            raise DarknetError("holds the raw heads, without their anchors", path, hint="export without --raw")
        session_input = self._session.get_inputs()[0]
        self._has_preprocessing, self._has_nms = session_input.name == "bgr", "xyxy" in output_names
        self._fixed_batch_size = session_input.shape[0] if isinstance(session_input.shape[0], int) else 1
        self.names = json.loads(metadata["names"])
        # Release 0.1.0 stored neither `input` nor `dialect`.
        shape = json.loads(metadata["input"]) if "input" in metadata else session_input.shape[1:]
        dialect = metadata.get("dialect", "pjreddie" if metadata["fitting"] == "letterbox" else "alexeyab")
        if dialect not in DIALECTS:
            raise DarknetError(f"has the unknown dialect {dialect!r} in its metadata", path)
        self._info = ModelInfo(
            path=Path(path),
            input=Shape(*shape),
            classes=len(self.names),
            fitting=fitting or metadata["fitting"],
            dialect=DIALECTS[dialect],
            dialect_reason="as it was exported",
            is_detector="probabilities" not in output_names,
            is_classifier="probabilities" in output_names,
            tile=int(metadata.get("tile", 0)),
            diou_exponent=float(metadata["diou_exponent"]) if "diou_exponent" in metadata else None,
        )
        self._check_fitting(self.fitting)
        if self._has_nms:
            logger.info(f"{path} has thresh={metadata['thresh']} and nms={metadata['nms']} built in")

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_session": self._absolute_path.read_bytes()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_session": create_session(state["_session"])}

    if not TYPE_CHECKING:  # a type checker would accept every name

        def __getattr__(self, name: str) -> object:
            if name not in _MODEL_MEMBERS:
                return super().__getattribute__(name)
            hint = f"`{name}` needs the .cfg and .weights that it was made from"
            raise UnsupportedByExportError("is an export, which only detects and classifies", self.info.path, hint=hint)

    @property
    def info(self) -> ModelInfo:
        """The input shape, class count, fitting and dialect, from the file's metadata."""
        return self._info

    def create_detection_task(self, options: DetectionOptions) -> InferenceTask[Detections]:
        """Bind `options` for the batch loop. A built-in NMS replaces the default one."""
        if self._has_nms and options.nms == DEFAULT_NMS and not options.agnostic:
            options = replace(options, nms=0)
        postprocessor = Postprocessor(self.info, self.names, options)
        built_in_thresh = self.metadata.get("thresh", 0)
        if postprocessor.min_threshold < np.float32(built_in_thresh) and not self._has_warned:
            message = f"gives no box under its built-in thresh={built_in_thresh}, which also lowers an mAP"
            logger.warning(DarknetError(message, self.info.path, hint="export with a lower --thresh"))
            self._has_warned = True
        convert = self._convert_objects if self._has_nms else self._convert_scores
        return self._create_task(partial(convert, postprocessor), options.fitting, options.batch)

    def create_classification_task(
        self, fitting: Fitting | None = None, batch: int | None = None
    ) -> InferenceTask[np.ndarray]:
        """Create the batch loop's task. Each output is a (classes,) array of probabilities."""
        self._require_classifier()
        return self._create_task(self._get_probabilities, fitting, batch)

    def _create_task[R](
        self, convert: Callable[[SessionOutputs, ResizePlan], R], fitting: Fitting | None, batch: int | None
    ) -> InferenceTask[R]:
        self._check_fitting(fitting or self.fitting)
        return InferenceTask(
            input=self.info.input,
            fitting=fitting or self.fitting,
            collate=lambda images: [self._build_feed(image) for image in images],
            forward=self._run_session,
            postprocess=lambda outputs, plans: list(map(convert, outputs, plans)),
            batch_size=batch or self.batch_size,
        )

    def _check_fitting(self, fitting: Fitting) -> None:
        if self._has_preprocessing and fitting != self.metadata["fitting"]:
            raise DarknetError(f"has the fitting {self.metadata['fitting']} built in", self.info.path)

    def _build_feed(self, image: PlannedImage) -> Feed:
        if self._has_preprocessing:
            return {"bgr": np.ascontiguousarray(np.broadcast_to(image.pixels, (*image.pixels.shape[:2], 3)))}
        return {"images": np.repeat(resize_and_pad(*image).transpose(2, 0, 1)[None], self._fixed_batch_size, 0)}

    def _run_session(self, feeds: Sequence[Feed]) -> list[SessionOutputs]:
        return [self._session.run(None, feed) for feed in feeds]

    def _get_probabilities(self, outputs: SessionOutputs, _: ResizePlan) -> np.ndarray:
        check_finite(self.info, outputs[0][0])
        return outputs[0][0]

    def _convert_scores(self, postprocessor: Postprocessor, outputs: SessionOutputs, plan: ResizePlan) -> Detections:
        """Convert the outputs `boxes` and `scores` for one image."""
        boxes, scores = (output[0] for output in outputs)
        max_scores = scores.max(1)
        check_finite(self.info, max_scores)
        rows = np.flatnonzero(max_scores > postprocessor.min_threshold)
        return postprocessor(Candidates(np.zeros_like(rows), boxes[rows], scores[rows]), [plan])[0]

    def _convert_objects(self, postprocessor: Postprocessor, outputs: SessionOutputs, plan: ResizePlan) -> Detections:
        """Convert the outputs of a built-in NMS for one image."""
        xyxy, scores, class_ids, image_indices = outputs
        check_finite(self.info, scores)
        keep = (image_indices == 0) & (scores > postprocessor.thresholds[class_ids])
        if self._has_preprocessing:
            boxes = xyxy[keep] / np.array(plan.source_size * 2, np.float32)
        else:
            boxes = xyxy[keep] / np.array(plan.target_size * 2, np.float32)
            boxes = cxcywh_to_xyxy(plan.map_boxes_to_source(xyxy_to_cxcywh(boxes)))
        return postprocessor.apply_nms(boxes, scores[keep], class_ids[keep], image_indices[keep], [plan])[0]
