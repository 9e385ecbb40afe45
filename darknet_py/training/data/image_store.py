"""The images to train on, and their targets."""

import os
from collections.abc import Sequence

import numpy as np

from darknet_py.ops.image_io import read_image
from darknet_py.types import PathLike, Size
from darknet_py.utils.opencv import cv2

from .transform import TransformAdapter


class ImageStore:
    """Image paths with their targets: (boxes, 5) rows for a detector, or a (1,) class for a classifier.

    Images are resized to `sizes` when decoded. Without `sizes`, they are neither resized nor cached.
    """

    def __init__(
        self,
        paths: Sequence[PathLike],
        targets: Sequence[np.ndarray],
        sizes: Sequence[Size] = (),
        transform: TransformAdapter | None = None,
    ) -> None:
        # Packed, since each worker would hold a copy of every Python object.
        encoded_paths = [os.fsencode(path) for path in paths]
        self._packed_paths, self._path_offsets = b"".join(encoded_paths), np.cumsum([0, *map(len, encoded_paths)])
        self._targets, self._target_offsets = np.concatenate(targets), np.cumsum([0, *map(len, targets)])
        self._sizes = np.array(sizes, np.int64).reshape(-1, 2)
        # Each cache entry is a one-byte valid flag, followed by the image's pixels.
        self._cache_offsets = np.cumsum(np.append(0, 1 + 3 * self._sizes.prod(1)))
        self._cache = np.zeros(0, np.uint8)
        self.transform = transform

    def __len__(self) -> int:
        return len(self._path_offsets) - 1

    def describe_epoch(self) -> str:
        """Return what one epoch holds, for messages."""
        return f"{len(self):,} images"

    def get_cache_bytes(self, max_bytes: int) -> int:
        """Return the total size in bytes of as many decoded images as fit in `max_bytes`."""
        return int(self._cache_offsets[self._cache_offsets <= max_bytes][-1])

    def set_cache(self, memory: memoryview) -> None:
        """Cache decoded images in `memory`, which must be zero-filled and may be shared between processes."""
        self._cache = np.frombuffer(memory, np.uint8)

    def load_sample(self, rng: np.random.Generator, index: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return a read-only BGR image and its targets. Without `index`, sample with replacement, as C does."""
        if index is None:
            index = int(rng.integers(len(self)))
        image, targets = self._read_sample(index, rng)
        return self.transform(image, targets, rng) if self.transform else (image, targets)

    def _read_sample(self, index: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return self._get_image(index), self._get_targets(index)

    def _get_targets(self, index: int) -> np.ndarray:
        return self._targets[slice(*self._target_offsets[index : index + 2])]

    def _fits_in_cache(self, index: int) -> bool:
        return bool(len(self._sizes) and self._cache_offsets[index + 1] <= len(self._cache))

    def _get_image(self, index: int) -> np.ndarray:
        if not self._fits_in_cache(index):
            return self._decode_image(index)
        entry = self._cache[slice(*self._cache_offsets[index : index + 2])]
        image = entry[1:].reshape(*self._sizes[index, ::-1], 3)
        if not entry[0]:  # a benign race: two processes would write identical bytes
            image[:] = self._decode_image(index)
            entry[0] = 1
        return image

    def _decode_image(self, index: int) -> np.ndarray:
        image = read_image(os.fsdecode(self._packed_paths[slice(*self._path_offsets[index : index + 2])]))
        if len(self._sizes) and (self._sizes[index] != image.shape[1::-1]).any():
            return cv2.resize(image, self._sizes[index].tolist())
        return image


def get_cached_size(size: Size, input_length: int) -> Size:
    """Divide `size` by an integer to save cache memory, keeping at least 1.5 times `input_length`."""
    factor = max(1, int(min(size) / (1.5 * input_length)))
    return size[0] // factor, size[1] // factor
