"""User-defined augmentation, with the calling convention of Albumentations."""

import inspect
import pickle
import random as python_random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from darknet_py.errors import DarknetError
from darknet_py.utils.extras import require_package
from darknet_py.utils.opencv import cv2

UserTransform = Callable[..., Mapping[str, Any]]


class TransformAdapter:
    """Calls `function(image=, bboxes=)` on each image as it is read, before the cfg's augmentation.

    The image is RGB uint8. The boxes, which a classifier lacks, are (n, 5) rows of center x, center y, width
    and height as fractions, then the class. The function returns a dict with the same keys.
    """

    def __init__(self, function: UserTransform, class_count: int | None) -> None:
        """Validate the signature of `function`. `class_count` bounds the class IDs, and is None for a classifier."""
        if not callable(function):
            hint = "pass a function, or albumentations.Compose([...])"
            raise DarknetError(f"a transform cannot be a {type(function).__name__}", hint=hint)
        self.function, self.class_count = function, class_count
        self.label_fields = _get_label_fields(function) if class_count else ()
        keys = ["image", "bboxes", *self.label_fields] if class_count else ["image"]
        try:
            inspect.signature(function).bind(**dict.fromkeys(keys))
        except TypeError as error:
            hint = f"it is called as transform({', '.join(f'{key}=' for key in keys)})"
            raise DarknetError(f"the transform takes other arguments: {error}", hint=hint) from None

    def __reduce__(self) -> tuple[Any, ...]:
        """Serialize with cloudpickle, since pickle stores functions by name and workers lack the main script."""
        require_package("cloudpickle")
        import cloudpickle

        return _unpickle_transform, (cloudpickle.dumps(self.function), self.class_count)

    def __call__(
        self, bgr_image: np.ndarray, targets: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        inputs = {"image": cv2.cvtColor(bgr_image, cv2.COLOR_BGR2RGB)}
        if self.class_count:
            # Albumentations rejects a box that exceeds the image by a rounding error.
            inputs["bboxes"] = targets - np.array([0, 0, 4e-7, 4e-7, 0], np.float32)
            inputs |= {field: targets[:, 4].astype(int) for field in self.label_fields}
        with _seed_global_rngs(self.function, int(rng.integers(1 << 32))):
            result = self.function(**inputs)
        keys = ["image", "bboxes"] if self.class_count else ["image"]
        if not (isinstance(result, Mapping) and all(key in result for key in keys)):
            raise DarknetError(f"the transform did not return a dict with the keys {' and '.join(keys)}")
        if self.class_count:
            targets = _validate_boxes(result["bboxes"], self.class_count)
        return _validate_image(result["image"]), targets


def _unpickle_transform(pickled: bytes, class_count: int | None) -> TransformAdapter:
    return TransformAdapter(pickle.loads(pickled), class_count)


def _get_label_fields(function: Any) -> tuple[str, ...]:
    """Return the names of the extra arguments in which an Albumentations pipeline expects the class IDs."""
    if not (hasattr(function, "processors") or hasattr(function, "set_processors")):
        return ()
    bbox_processor = getattr(function, "processors", {}).get("bboxes")
    if bbox_processor is None or bbox_processor.params.format != "yolo":
        hint = 'use Compose([...], bbox_params=BboxParams(format="yolo"))'
        raise DarknetError("the transform does not take Darknet's boxes", hint=hint)
    return tuple(bbox_processor.params.label_fields or ())


@contextmanager
def _seed_global_rngs(function: Any, seed: int) -> Iterator[None]:
    """Temporarily seed every RNG that a transform may use, so that workers do not repeat the same values."""
    if hasattr(function, "set_random_state"):  # Albumentations has private generators
        function.set_random_state(np.random.default_rng(seed), python_random.Random(seed))
    with ExitStack() as stack:
        stack.callback(python_random.setstate, python_random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        python_random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):  # a worker has it only if the transform uses it
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(seed)
        yield


def _validate_image(image: Any) -> np.ndarray:
    if not (isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,)):
        actual = f"{getattr(image, 'dtype', type(image).__name__)} {tuple(getattr(image, 'shape', ()))}"
        hint = "leave out Normalize and ToTensor: Darknet scales the pixels itself"
        raise DarknetError(f"the transform returned {actual}, not uint8 (height, width, 3)", hint=hint)
    return cv2.cvtColor(image, cv2.COLOR_RGB2BGR)


def _validate_boxes(boxes: Any, class_count: int) -> np.ndarray:
    rows = np.array(boxes, np.float32) if len(boxes) else np.zeros((0, 5), np.float32)
    if rows.shape[1:] != (5,) or not (np.abs(rows[:, :4]) <= 2).all():
        hint = "each row is center x, center y, width and height as fractions of the image, then the class"
        raise DarknetError(f"the transform returned boxes such as {rows[0].tolist()}", hint=hint)
    if not np.isin(rows[:, 4], np.arange(class_count)).all():
        raise DarknetError(f"the transform returned a class that is not an integer from 0 to {class_count - 1}")
    return rows
