"""The base class of classification heads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from darknet_py.layers.base import Head, HeadDelta
from darknet_py.utils.arrays import Array

from .tree import WordTree

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Classifier(Head):
    """A head that outputs one score for each class."""

    label_smooth_eps: float
    tree: WordTree | None = None

    def compute_probabilities(self, raw: Array) -> Array:
        """Compute (N, classes) probabilities from the head's input."""
        raise NotImplementedError

    def encode_targets(self, labels: Tensor) -> tuple[Tensor, Tensor | None]:
        """Encode class ids as (N, classes) targets, with a tree's loss mask. Float labels pass through unchanged."""
        from torch.nn.functional import one_hot

        if labels.is_floating_point():
            return labels.flatten(1), None
        if self.tree:
            path, group_mask = self.tree.compute_path_masks(labels)
            return path.float(), group_mask
        class_one_hot, eps = one_hot(labels, self.classes).float(), self.label_smooth_eps
        return class_one_hot * (1 - eps) + (1 - class_one_hot) * (eps / max(self.classes - 1, 1)), None

    def compute_errors(self, labels: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        """Return the encoded targets, and the targets minus `output`."""
        target, loss_mask = self.encode_targets(labels)
        return target, target - output if loss_mask is None else (target - output).where(loss_mask, 0)

    def make_class_delta(self, raw: Tensor, delta: Tensor, cost: Tensor) -> HeadDelta:
        from torch.nn.functional import pad

        return HeadDelta(delta.reshape(raw.shape), pad(cost[None], (2, 0)))  # no cost for boxes or objectness
