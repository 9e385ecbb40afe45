"""[softmax]: a classifier's head, over the whole flattened input."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from darknet_py.cfg.sections import Section
from darknet_py.layers.base import Context, HeadDelta, LossContext, Tensors
from darknet_py.utils.arrays import Array, compute_softmax, get_namespace

from .classifier import Classifier
from .tree import read_tree

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Softmax(Classifier):
    """A softmax over equal groups, or over the sibling groups of a word tree."""

    sections = ("softmax", "soft")
    groups: int
    temperature: float
    noloss: bool

    @classmethod
    def parse(cls, section: Section, ctx: Context) -> Softmax:
        section.reject_keys("spatial")
        classes, groups = ctx.shape.size, section.get_int("groups", 1, 1)
        if classes % groups:
            raise section.make_error(f"groups={groups} does not divide its {classes} inputs", "groups")
        return cls(
            inputs=(ctx.previous,),
            shape=ctx.shape,
            classes=classes,
            label_smooth_eps=ctx.net.label_smooth_eps,
            tree=read_tree(section, classes),
            groups=groups,
            temperature=section.get_float("temperature", 1, 1e-6),
            noloss=section.get_bool("noloss"),
        )

    def forward(self, p: Tensors, /, *inputs: Tensor) -> Tensor:
        return self.compute_conditional_probabilities(inputs[0]).reshape(inputs[0].shape)

    def compute_conditional_probabilities(self, raw: Array) -> Array:
        """Compute (N, classes) probabilities that sum to 1 within each group."""
        logits = raw.reshape(raw.shape[0], -1) / self.temperature
        if self.tree:
            return self.tree.compute_softmax(logits)
        return compute_softmax(logits.reshape(raw.shape[0], self.groups, -1)).reshape(logits.shape)

    def compute_probabilities(self, raw: Array) -> Array:
        """Compute probabilities; with a tree, the product along each leaf's path, and 0 for other classes."""
        conditional = self.compute_conditional_probabilities(raw)
        if not self.tree:
            return conditional
        absolute = self.tree.compute_absolute_probabilities(conditional)
        return get_namespace(raw).where(self.tree.get_leaf_mask(raw), absolute, 0)

    def compute_delta(self, raw: Tensor, targets: Tensor, loss_context: LossContext) -> HeadDelta:
        """Compute the cross-entropy delta, without the temperature's factor, as in C."""
        if self.noloss:
            return self.make_class_delta(raw, raw.new_zeros(raw.shape), raw.new_zeros(()))
        probability = self.compute_conditional_probabilities(raw)
        target, error = self.compute_errors(targets, probability)
        return self.make_class_delta(raw, error, -probability.clamp(min=1e-38).log().where(target > 0, 0).sum())
