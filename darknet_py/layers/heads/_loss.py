"""Combine the heads' deltas into one differentiable scalar."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from darknet_py.errors import DarknetError
from darknet_py.layers.base import Head, LossContext

from .detector import Detector


class NetworkLoss(NamedTuple):
    """The mean loss per image, and its components."""

    total: Tensor  # its value is the loss that C prints, and its gradient is C's, both for one image
    parts: Tensor  # (3,), that value split into COST_COMPONENTS


def compute_loss(
    heads: Sequence[Head], head_outputs: Sequence[Tensor], targets: Tensor, loss_context: LossContext
) -> NetworkLoss:
    """Compute the mean loss per image from the heads' raw inputs, with `targets` as in `Head.compute_delta`."""
    image_count = len(head_outputs[0])
    deltas = [head.compute_delta(raw.detach().float(), targets, loss_context) for head, raw in zip(heads, head_outputs)]
    parts = torch.stack([head_delta.costs for head_delta in deltas]).mean(0) / image_count
    return NetworkLoss(_DeltaGradient.apply(parts, [head_delta.delta for head_delta in deltas], *head_outputs), parts)


def validate_targets(targets: Tensor, image_count: int, head: Head) -> Tensor:
    """Validate and convert a user's targets for `compute_loss`. On a GPU, an invalid class id would abort."""
    if not isinstance(targets, Tensor):
        raise DarknetError(f"the targets cannot be a {type(targets).__name__}", hint="see Dataset.collate")
    shape = tuple(targets.shape)
    if isinstance(head, Detector):
        if len(shape) == 3 and (shape[0], shape[2]) == (image_count, 5):
            if not (targets[..., :4].abs() <= 2).all():
                raise DarknetError("the targets' boxes are not fractions of the image", hint="divide by its size")
            _validate_class_ids(targets[..., 4], head)
            return targets.float() if shape[1] else targets.new_zeros(image_count, 1, 5, dtype=torch.float32)
        expected = f"({image_count}, boxes, 5) rows of centre x and y, width, height and class, padded with zeros"
    else:
        if (
            targets.is_floating_point()
            and shape[:1] == (image_count,)
            and targets.numel() == image_count * head.classes
        ):
            return targets.float()
        if not targets.is_floating_point() and shape == (image_count,):
            _validate_class_ids(targets, head)
            return targets.long()
        expected = f"({image_count},) integer classes or ({image_count}, {head.classes}) floats"
    raise DarknetError(f"the targets have the shape {shape}", hint=f"for these images give {expected}")


def _validate_class_ids(class_ids: Tensor, head: Head) -> None:
    max_class_id = head.label_class_count - 1
    if len(invalid_ids := class_ids[class_ids != class_ids.long().clamp(0, max_class_id)]):
        raise DarknetError(f"the targets have the class {invalid_ids[0]:g}, not an integer from 0 to {max_class_id}")


class _DeltaGradient(torch.autograd.Function):
    """The sum of the costs, whose backward pass returns the scaled deltas."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, deltas: list[Tensor], *head_outputs: Tensor) -> Tensor:
        ctx.save_for_backward(*deltas)
        return parts.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        factor = gradient / -len(ctx.saved_tensors[0])
        return None, None, *(delta * factor for delta in ctx.saved_tensors)
