"""A torch `Dataset` for custom training loops, with the same loading and augmentation as `train`."""

import operator
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from darknet_py.data.datafile import read_data_file
from darknet_py.errors import DarknetError
from darknet_py.graph import Graph
from darknet_py.inference.preprocess import preprocess_image
from darknet_py.training.checks import check_image_support
from darknet_py.types import PathLike

from .augment import generate_sample
from .loader import collate_targets, write_input_image
from .split import load_split, read_class_names
from .transform import UserTransform


class Dataset(torch.utils.data.Dataset):
    """One split of a .data file, as a torch `Dataset` of `(image, targets)` pairs.

    An image is (C, H, W) float32 RGB in [0, 1], at the cfg's size. A detector's targets are (n, 5) rows of
    center x, center y, width and height as fractions of the image, then the class. A classifier's are (n, 2)
    rows of a class and its fraction of the image. `collate` makes a batch for `model.loss`. If the cfg has a
    `tile`, the items are tiles: random ones with `augment`, and otherwise those that detection uses.

    Args:
        data: Path of the .data file.
        graph: The network, as `model.graph`. It sets the input size and the augmentation.
        split: The image list to read.
        transform: Called first, as `transform(image=, bboxes=)`, with the (H, W, 3) RGB uint8 image and its
            (n, 5) boxes. It returns a dict with the same keys, as Albumentations' pipelines do.
        augment: Whether to augment as the cfg says, differently at every access. Otherwise images are resized
            as `detect` resizes them. By default only the train split is augmented.

    Raises:
        DarknetError: The cfg cannot be trained, or a list, image or label file is missing or invalid.
    """

    def __init__(
        self,
        data: PathLike,
        graph: Graph,
        split: Literal["train", "valid", "test"] = "train",
        *,
        transform: UserTransform | None = None,
        augment: bool | None = None,
    ) -> None:
        if not isinstance(graph, Graph):
            raise DarknetError(f"the graph cannot be a {type(graph).__name__}", hint="pass model.graph")
        check_image_support(graph)
        data_file = read_data_file(data)
        self.graph, self.augment = graph, split == "train" if augment is None else augment
        self.names = read_class_names(graph, data_file)
        self._store = load_split(graph, data_file, split, transform, augment=self.augment)

    def __len__(self) -> int:
        return len(self._store)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        index = range(len(self))[operator.index(index)]
        # A DataLoader seeds torch differently in each worker and epoch, and from `torch.manual_seed`.
        rng = np.random.default_rng((int(torch.randint(1 << 62, (), device="cpu")), index))
        image, targets = self._load_augmented(index, rng) if self.augment else self._load_resized(index, rng)
        return torch.from_numpy(image).permute(2, 0, 1), torch.from_numpy(targets)

    def collate(self, items: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """Stack items into a batch; pass this as a DataLoader's `collate_fn`.

        Args:
            items: N `(image, targets)` pairs of this dataset.

        Returns:
            (N, C, H, W) images, and the targets for `model.loss`: (N, T, 5) rows padded with zeros for a
            detector; (N,) classes for a classifier, or (N, classes) probabilities if it mixes images.
        """
        images = torch.stack([image.permute(1, 2, 0) for image, _ in items])  # channels-last is faster
        return images.permute(0, 3, 1, 2), collate_targets(self.graph, [targets.numpy() for _, targets in items])

    def _load_augmented(self, index: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        net = self.graph.net
        image, targets = generate_sample(self.graph, self._store, (net.width, net.height), rng, index)
        input_image = np.empty((net.height, net.width, net.channels), np.uint8)
        write_input_image(image, input_image)
        return np.divide(input_image, 255, dtype=np.float32), targets

    def _load_resized(self, index: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        source_image, targets = self._store.load_sample(rng, index)
        image, resize_plan = preprocess_image(source_image, self.graph.input, self.graph.fitting)
        if not self.graph.detectors:
            return image, np.array([(targets[0], 1)], np.float32)
        boxes = targets.copy()
        boxes[:, :4] = resize_plan.map_boxes_to_input(targets[:, :4])
        return image, boxes
