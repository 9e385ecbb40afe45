"""What `init` and `check` need for tiles: a sample of an epoch's tiles, and the advice to use them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from darknet_py.data.anchors.fit import compute_box_sizes
from darknet_py.data.dataset import Sample
from darknet_py.data.tiles import count_epoch_tiles, crop_boxes, sample_tile_region
from darknet_py.graph import Graph
from darknet_py.ops.image_io import read_image_size
from darknet_py.types import Size

# The square root of the median box's area, in pixels of the input: below the first, tiles are suggested,
# and the suggested ones are as large as keeps it above the second.
SMALL_BOX_SIZE, TARGET_BOX_SIZE = 12, 32
MIN_MAGNIFICATION = 2  # that tiles must give to be worth their extra passes


def sample_epoch_tiles(samples: Sequence[Sample], tile: int) -> list[Sample]:
    """Return the tiles of one epoch, each with the boxes that it shows."""
    rng, tiles = np.random.default_rng(0), []
    for sample in samples:
        size = read_image_size(sample.image)
        for _ in range(count_epoch_tiles(size, len(sample.boxes), tile)):
            region = sample_tile_region(size, sample.boxes, tile, rng)
            tiles.append(Sample(sample.image, sample.split, crop_boxes(sample.boxes, size, region)))
    return tiles


def suggest_tiles(
    graph: Graph, images: Sequence[Path], labels: Sequence[np.ndarray], image_sizes: Sequence[Size] | None = None
) -> str | None:
    """Return a message that suggests `--tile`, if the boxes are too small for the input and tiles would help."""
    if graph.info.tile or not graph.detectors or not any(map(len, labels)):
        return None
    size_in_input = np.median(np.sqrt(compute_box_sizes(graph, images, labels, image_sizes).prod(1)))
    if size_in_input >= SMALL_BOX_SIZE:
        return None
    box_sizes = [boxes[:, 2:4] * size for boxes, size in zip(labels, image_sizes or map(read_image_size, images))]
    size_in_image = np.median(np.sqrt(np.concatenate(box_sizes).prod(1)))
    if size_in_image <= MIN_MAGNIFICATION * size_in_input:
        return None
    input_length, factor = max(graph.input_size), int(size_in_image // TARGET_BOX_SIZE)
    options = f"--tile {factor * input_length} --size {input_length}" if factor > 1 else f"--tile {input_length}"
    return (
        f"the median box shrinks from {size_in_image:.0f} pixels to {size_in_input:.1f} in the input, which is too "
        f"small to detect well; `init {options}` trains on tiles instead"
    )
