"""`Predictor`: the detection and classification API that a `Model` and a loaded export share."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from darknet_py.errors import DarknetError
from darknet_py.model_info import ModelInfo
from darknet_py.ops.image_io import ImageLike
from darknet_py.types import Fitting, Size

from .batches import InferenceTask
from .decode import find_top_classes
from .detections import Detections
from .options import (
    DEFAULT_HIER,
    DEFAULT_NMS,
    DEFAULT_THRESH,
    DEFAULT_TILE_OVERLAP,
    ClassFilter,
    DetectionOptions,
    Thresholds,
    check_batch_size,
)
from .tiles import TiledTask


class Prediction(NamedTuple):
    """One class of a classifier's result."""

    class_id: int
    name: str
    probability: float


class Predictor(ABC):
    """Detects objects in images, or classifies them. Threads may share one.

    An image is a path, a file's bytes, an open binary file, a PIL image, or an (H, W, 3) BGR uint8 array.

    Attributes:
        names: The class names, by class id.
    """

    names: list[str]  # indexed by class id
    precision: str

    @property
    @abstractmethod
    def info(self) -> ModelInfo:
        """The `input` shape, the number of `classes`, the `dialect`, `is_detector` and `is_classifier`."""

    @property
    @abstractmethod
    def device(self) -> str:
        """Where the model runs, such as "cpu" or "cuda:0"."""

    @property
    @abstractmethod
    def device_name(self) -> str:
        """The device's description, for messages."""

    @property
    @abstractmethod
    def batch_size(self) -> int:
        """The default number of images in one forward pass."""

    @property
    def fitting(self) -> Fitting:
        """The default resize mode: "letterbox", "stretch" or "crop"."""
        return self.info.fitting

    def detect(
        self,
        image: ImageLike,
        thresh: Thresholds = DEFAULT_THRESH,
        nms: float = DEFAULT_NMS,
        *,
        classes: ClassFilter = None,
        agnostic: bool = False,
        hier: float | None = DEFAULT_HIER,
        fitting: Fitting | None = None,
        pixel_nms: bool = False,
        tile: int | Size | None = None,
    ) -> Detections:
        """Detect the objects in one image.

        Args:
            image: A path, a file's bytes, an open binary file, a PIL image, or an (H, W, 3) BGR uint8 array.
            thresh: Keep scores above this value, from 0 to 1. A mapping gives a threshold for each class name or
                id, and its key None for all other classes.
            nms: Suppress a box whose IoU with a higher-scoring one exceeds this value. 0 disables NMS.
            classes: The names or ids of the classes to keep. By default all are kept.
            agnostic: Let boxes of different classes suppress each other.
            hier: The probability that a word tree needs to descend to a child node. None scores every node.
            fitting: How to resize the image to the input. The default is `self.fitting`.
            pixel_nms: Measure DIoU NMS's distances in pixels, as `detector valid` does, not in fractions.
            tile: Detect in tiles of this size, as `detect_tiled` does, or with 0 in the whole image. The default
                is as the model was trained.

        Returns:
            The objects by descending confidence, with boxes in pixels of `image`.

        Raises:
            DarknetError: The image cannot be decoded, an option is invalid, the model is not a detector, or its
                output is not finite.
            OSError: The image file cannot be opened.
        """
        options = DetectionOptions(thresh, nms, classes, agnostic, hier, fitting, pixel_nms, batch=1)
        if tile or (tile is None and self.info.tile):  # the tiles of one image fill batches
            options = replace(options, batch=None)
        (detections,) = stream_outputs(self.create_tiled_task(options, tile), [image], options.batch)
        return detections

    def detect_batch(
        self,
        images: Iterable[ImageLike],
        thresh: Thresholds = DEFAULT_THRESH,
        nms: float = DEFAULT_NMS,
        *,
        classes: ClassFilter = None,
        agnostic: bool = False,
        hier: float | None = DEFAULT_HIER,
        fitting: Fitting | None = None,
        pixel_nms: bool = False,
        tile: int | Size | None = None,
        batch: int | None = None,
    ) -> list[Detections]:
        """Detect the objects in several images. The arguments and errors are those of `detect_stream`.

        Returns:
            One `Detections` for each image, in order.
        """
        options = DetectionOptions(thresh, nms, classes, agnostic, hier, fitting, pixel_nms, batch)
        return list(stream_outputs(self.create_tiled_task(options, tile), images, batch))

    def detect_stream(
        self,
        images: Iterable[ImageLike],
        thresh: Thresholds = DEFAULT_THRESH,
        nms: float = DEFAULT_NMS,
        *,
        classes: ClassFilter = None,
        agnostic: bool = False,
        hier: float | None = DEFAULT_HIER,
        fitting: Fitting | None = None,
        pixel_nms: bool = False,
        tile: int | Size | None = None,
        batch: int | None = None,
    ) -> Iterator[Detections]:
        """Detect the objects in any number of images, holding only a few batches in memory.

        Args:
            images: Images of any sizes. A sequence runs in batches. An iterator may be a camera, so it is
                not read ahead unless `batch` is greater than 1.
            thresh: As for `detect`.
            nms: As for `detect`.
            classes: As for `detect`.
            agnostic: As for `detect`.
            hier: As for `detect`.
            fitting: As for `detect`.
            pixel_nms: As for `detect`.
            tile: As for `detect`.
            batch: The number of images in one forward pass. For a sequence the default is `self.batch_size`.

        Returns:
            An iterator of one `Detections` for each image, in order.

        Raises:
            DarknetError: As for `detect`. An unreadable image raises after the results of those before it.
            OSError: An image file cannot be opened.
        """
        options = DetectionOptions(thresh, nms, classes, agnostic, hier, fitting, pixel_nms, batch)
        return stream_outputs(self.create_tiled_task(options, tile), images, batch)

    def classify(self, image: ImageLike, top: int = 5, fitting: Fitting | None = None) -> list[Prediction]:
        """Classify one image.

        Args:
            image: As for `detect`.
            top: The number of classes to return.
            fitting: How to resize the image to the input. The default is `self.fitting`.

        Returns:
            (class_id, name, probability) tuples, by descending probability.

        Raises:
            DarknetError: The image cannot be decoded, the model is not a classifier, or its output is not finite.
            OSError: The image file cannot be opened.
        """
        (probabilities,) = self.classify_stream([image], fitting, batch=1)
        return self.rank_classes(probabilities, top)

    def classify_stream(
        self, images: Iterable[ImageLike], fitting: Fitting | None = None, batch: int | None = None
    ) -> Iterator[np.ndarray]:
        """Classify any number of images. The arguments are those of `detect_stream`.

        Returns:
            An iterator of one (classes,) array of probabilities for each image, in order.

        Raises:
            DarknetError: As for `classify`.
        """
        check_batch_size(batch)
        return stream_outputs(self.create_classification_task(fitting, batch), images, batch)

    def rank_classes(self, probabilities: np.ndarray, top: int) -> list[Prediction]:
        """Return the `top` most probable classes of a (classes,) array."""
        class_ids = find_top_classes(probabilities, top)
        return [Prediction(class_id, self.names[class_id], float(probabilities[class_id])) for class_id in class_ids]

    def create_tiled_task(
        self, options: DetectionOptions, tile: int | Size | None = None, overlap: float = DEFAULT_TILE_OVERLAP
    ) -> InferenceTask[Detections]:
        """Return the detection task for tiles of `tile` pixels: 0 for whole images, None for as it was trained."""
        tile = self.info.tile if tile is None else tile
        tile = (tile, tile) if isinstance(tile, int) else tile
        task = self.create_detection_task(options)
        if not any(tile):
            return task
        return TiledTask(
            **vars(task),
            tile_task=task,
            tile=tile,
            overlap=overlap,
            agnostic=options.agnostic,
            includes_whole_image=not self.info.tile,  # a model that was trained on tiles has never seen that scale
        )

    @abstractmethod
    def create_detection_task(self, options: DetectionOptions) -> InferenceTask[Detections]:
        """Bind the current weights and `options` for the batch loop."""

    @abstractmethod
    def create_classification_task(
        self, fitting: Fitting | None = None, batch: int | None = None
    ) -> InferenceTask[np.ndarray]:
        """Bind the current weights for the batch loop. Each output is a (classes,) array of probabilities."""

    def _require_classifier(self) -> None:
        if not self.info.is_classifier:
            raise DarknetError("has no [softmax] or [cost] head", self.info.path, hint="use detect")

    def __repr__(self) -> str:
        info = self.info
        return f"<{type(self).__name__} {info.path.name}: {info.input}, {info.classes} classes, {info.dialect.name}>"


def stream_outputs[R](task: InferenceTask[R], images: Iterable[ImageLike], batch: int | None = None) -> Iterator[R]:
    """Run `task` on a caller's images. An iterator is batched and read ahead only if `batch` exceeds 1."""
    is_one_array = isinstance(images, np.ndarray) and images.ndim < 4
    if is_one_array or isinstance(images, str | bytes | io.IOBase) or not isinstance(images, Iterable):
        raise DarknetError("got one image where a list of them is needed", hint="pass [image]")
    if isinstance(images, Sequence | np.ndarray):
        prefetch = len(images) > 1
    elif prefetch := (batch or 1) > 1:
        images = map(_copy_if_writable, images)
    else:
        task = replace(task, batch_size=1)
    return (result.output for result in task.run_batches(images, lambda image: image, prefetch=prefetch))


def _copy_if_writable(image: ImageLike) -> ImageLike:
    """Copy an array that its iterator may refill, as `capture.read(frame)` does, while it is still queued."""
    return image.copy() if isinstance(image, np.ndarray) and image.flags.writeable else image
