"""Convert decoded images to the network's input, a batch at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, get_args

import numpy as np

from darknet_py.errors import DarknetError
from darknet_py.layers.base import Shape
from darknet_py.ops.resize import LETTERBOX_FILL, ResizePlan, resize_bilinear
from darknet_py.types import Fitting
from darknet_py.utils.arrays import to_tensor
from darknet_py.utils.opencv import cv2

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class PlannedImage(NamedTuple):
    """A decoded image with the plan for resizing it."""

    pixels: np.ndarray  # (H, W, C) uint8, BGR or grey
    plan: ResizePlan


def plan_resize(image: np.ndarray, shape: Shape, fitting: Fitting) -> PlannedImage:
    """Convert a BGR `image` to the network's channel count, and plan its resize to `shape`."""
    if fitting not in get_args(Fitting):
        raise DarknetError(f"unknown fitting {fitting!r}", hint=f"use {', '.join(get_args(Fitting))}")
    if shape.channels not in (1, 3):
        raise DarknetError(f"the network takes {shape.channels} channels", hint="pass tensors to model.predict")
    if shape.channels == 1:
        image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)[..., None]
    source = image.shape[1], image.shape[0]
    return PlannedImage(image, ResizePlan(source, (shape.width, shape.height), fitting))


def preprocess_image(image: np.ndarray, shape: Shape, fitting: Fitting) -> tuple[np.ndarray, ResizePlan]:
    """Return a BGR uint8 `image` as (H, W, C) float32 RGB or gray in [0, 1], and its resize plan."""
    image, plan = plan_resize(image, shape, fitting)
    return resize_and_pad(image, plan), plan


def resize_and_pad(image: np.ndarray, plan: ResizePlan) -> np.ndarray:
    """Resize and pad the result of `plan_resize` to (H, W, C) float32 RGB or gray in [0, 1]."""
    resized = resize_bilinear(image, plan)
    if image.shape[2] == 3:
        resized = cv2.cvtColor(resized, cv2.COLOR_BGR2RGB)
    resized /= 255
    if plan.resized_size != plan.target_size:
        left, right, top, bottom = plan.padding
        resized = cv2.copyMakeBorder(resized, top, bottom, left, right, cv2.BORDER_CONSTANT, value=[LETTERBOX_FILL] * 3)
    return resized.reshape(*plan.target_size[::-1], -1)


class ImageBatch:
    """Images of any sizes that go through the network together. They are resized on the host."""

    def __init__(self, images: Sequence[PlannedImage]) -> None:
        self.images, self.plans = images, [image.plan for image in images]

    def __len__(self) -> int:
        return len(self.images)

    def to_array(self) -> np.ndarray:
        """Return the network's input: (N, C, H, W) RGB in [0, 1]."""
        return np.stack([resize_and_pad(*image) for image in self.images]).transpose(0, 3, 1, 2)

    def to_tensor(self, device: torch.device | str) -> Tensor:
        """Return the network's input on `device`."""
        return to_tensor(self.to_array()).to(device)
