"""Tiles of large images to train on, at the images' own resolution."""

import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from darknet_py.data.tiles import count_epoch_tiles, crop_boxes, sample_tile_region
from darknet_py.inference.options import DEFAULT_TILE_OVERLAP
from darknet_py.inference.tiles import compute_tile_boxes
from darknet_py.types import PathLike, Size
from darknet_py.utils.files import write_atomically

from .image_store import ImageStore
from .transform import TransformAdapter

logger = logging.getLogger(__name__)
MAX_DISK_FRACTION = 0.5  # of the temporary directory's free space, for all ranks of this machine


class TileStore(ImageStore):
    """An ImageStore whose samples are tiles. With `is_random=False` they are the grid that detection uses.

    An image is decoded once. If it does not fit in the memory cache, its pixels go to a temporary file,
    from which a tile reads only its own rows.
    """

    def __init__(
        self,
        paths: Sequence[PathLike],
        targets: Sequence[np.ndarray],
        sizes: Sequence[Size],
        transform: TransformAdapter | None,
        tile: int,
        is_random: bool = True,
    ) -> None:
        super().__init__(paths, targets, sizes, transform)
        self._tile, self._is_random = tile, is_random
        tile_counts = [
            count_epoch_tiles(size, len(boxes), tile) if is_random else len(self._compute_grid(size))
            for size, boxes in zip(sizes, targets)
        ]
        self._tile_offsets = np.cumsum([0, *tile_counts])
        self._directory = Path(tempfile.mkdtemp(prefix="darknet_py-tiles-"))
        weakref.finalize(self, _remove_directory, self._directory, os.getpid())
        rank_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._max_disk_bytes = MAX_DISK_FRACTION * shutil.disk_usage(self._directory).free / rank_count
        if self._cache_offsets[-1] > self._max_disk_bytes:
            logger.warning(
                f"{self._directory.parent} has too little space for {self._cache_offsets[-1] / 1e9:.1f} GB of decoded "
                "images, so some may be decoded for every tile; set TMPDIR to a larger disk"
            )

    def __len__(self) -> int:
        return int(self._tile_offsets[-1])

    def describe_epoch(self) -> str:
        return f"{len(self._sizes):,} images, in {len(self):,} tiles of {self._tile} pixels an epoch"

    def _read_sample(self, index: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        image_index = int(np.searchsorted(self._tile_offsets, index, "right")) - 1
        width, height = self._sizes[image_index].tolist()
        size, boxes = (width, height), self._get_targets(image_index)
        if self._is_random:
            region = sample_tile_region(size, boxes, self._tile, rng)
        else:
            region = self._compute_grid(size)[index - self._tile_offsets[image_index]]
        left, top, right, bottom = region
        return np.array(self._get_image(image_index)[top:bottom, left:right]), crop_boxes(boxes, size, region)

    def _compute_grid(self, size: Size) -> np.ndarray:
        return compute_tile_boxes(size, (self._tile, self._tile), DEFAULT_TILE_OVERLAP)

    def _get_image(self, index: int) -> np.ndarray:
        if self._fits_in_cache(index) or self._cache_offsets[index + 1] > self._max_disk_bytes:
            return super()._get_image(index)
        path = self._directory / f"{index}.bgr"
        with suppress(FileNotFoundError):
            return np.memmap(path, np.uint8, "r", shape=(*self._sizes[index, ::-1], 3))
        image = self._decode_image(index)
        with suppress(OSError), write_atomically(path) as temporary_path:  # a full disk only costs time
            temporary_path.write_bytes(np.ascontiguousarray(image).data)
        return image


def _remove_directory(directory: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # not in a forked DataLoader worker
        shutil.rmtree(directory, ignore_errors=True)
