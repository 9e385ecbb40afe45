"""Choose the images that calibrate an int8 export."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from darknet_py.data.datafile import DataFile
from darknet_py.data.tiles import sample_tile_region
from darknet_py.ops.image_io import ImageLike, read_image

MAX_CALIBRATION_IMAGES = 64


def sample_calibration_images(data: DataFile, valid_images: Sequence[Path]) -> list[Path]:
    """Return evenly spaced train images, or valid images if `data` has no train list.

    If the candidates include every valid image, at most a quarter are taken, so that the rest can be scored.
    """
    candidates = data.read_images("train") if data.has_key("train") else valid_images
    if set(candidates) >= set(valid_images):
        candidates = candidates[::4]
    return list(candidates[:: max(1, len(candidates) // MAX_CALIBRATION_IMAGES)][:MAX_CALIBRATION_IMAGES])


def crop_calibration_tiles(images: Sequence[ImageLike], tile: int) -> list[np.ndarray]:
    """Return equally many random tiles of each image, for a model that was trained on tiles."""
    rng, tiles = np.random.default_rng(0), []
    for image in map(read_image, images):
        for _ in range(max(1, MAX_CALIBRATION_IMAGES // len(images))):
            left, top, right, bottom = sample_tile_region(image.shape[1::-1], np.zeros((0, 5)), tile, rng)
            tiles.append(image[top:bottom, left:right].copy())
    return tiles
