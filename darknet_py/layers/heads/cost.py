"""[cost]: squared or absolute error against a classifier's targets."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from darknet_py.cfg.sections import Section
from darknet_py.layers.base import Context, HeadDelta, LossContext, Tensors
from darknet_py.utils.arrays import Array

from .classifier import Classifier
from .softmax import Softmax

if TYPE_CHECKING:
    from torch import Tensor

MASKED_TARGET = -1234  # C's sentinel for a target that is excluded from the loss


@dataclass(frozen=True, kw_only=True)
class Cost(Classifier):
    """After a [softmax] it reads the same logits, since C passes its delta back through that unchanged.

    Together the two thus give twice the gradient of cross-entropy, which stock learning rates assume.
    """

    sections = ("cost",)
    type: str
    scale: float
    softmax: Softmax | None

    @classmethod
    def parse(cls, section: Section, ctx: Context) -> Cost:
        section.reject_keys("ratio", "thresh", training=True)
        section.reject_keys("noobj", training=True, neutral=1)
        cost_type = section.get_choice("type", "sse", ("sse", "masked", "L1", "smooth", "seg", "wgan"))
        if cost_type not in ("sse", "masked", "L1"):
            section.training_errors.append(section.make_error(f"type={cost_type} is not supported in training", "type"))
        softmax = ctx.layers[-1] if ctx.layers and isinstance(ctx.layers[-1], Softmax) else None
        return cls(
            inputs=softmax.inputs if softmax else (ctx.previous,),
            shape=ctx.shape,
            classes=ctx.shape.size,
            label_smooth_eps=ctx.net.label_smooth_eps,
            tree=softmax.tree if softmax else None,
            type=cost_type,
            scale=section.get_float("scale", 1),
            softmax=softmax,
        )

    def forward(self, p: Tensors, /, *inputs: Tensor) -> Tensor:
        return self.compute_probabilities(inputs[0]).reshape(inputs[0].shape)

    def compute_probabilities(self, raw: Array) -> Array:
        return self.softmax.compute_conditional_probabilities(raw) if self.softmax else raw.reshape(raw.shape[0], -1)

    def compute_delta(self, raw: Tensor, targets: Tensor, loss_context: LossContext) -> HeadDelta:
        target, error = self.compute_errors(targets, self.compute_probabilities(raw))
        if self.type == "masked":
            error = error.where(target != MASKED_TARGET, 0)
        if self.type == "L1":
            return self.make_class_delta(raw, self.scale * error.sign(), error.abs().sum())
        return self.make_class_delta(raw, self.scale * error, error.square().sum())

    def describe(self) -> str:
        return self.type
