"""[route]: earlier outputs, joined along the channels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from darknet_py.cfg.sections import Section

from .base import Context, Layer, Tensors

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Route(Layer):
    """Concatenation of earlier outputs, or of one channel slice of each."""

    sections = ("route",)
    groups: int  # each input is cut into this many slices of channels, and slice `group_id` is taken
    group_id: int

    @classmethod
    def parse(cls, section: Section, ctx: Context) -> Route:
        section.ignore_keys("stream", "wait_stream")
        inputs = ctx.resolve_inputs(section, "layers")
        groups = section.get_int("groups", 1, 1)
        shapes = [ctx.get_shape(index) for index in inputs]
        for index, shape in zip(inputs, shapes):
            if shape[1:] != shapes[0][1:]:
                raise ctx.make_shape_error(
                    section, f"cannot join layer {inputs[0]} ({shapes[0]}) and {index} ({shape})"
                )
            if shape.channels % groups:
                raise section.make_error(f"groups={groups} does not divide layer {index} ({shape})", "groups")
        shape = shapes[0]._replace(channels=sum(shape.channels for shape in shapes) // groups)
        group_id = section.get_int("group_id", 0, 0, groups - 1)
        return cls(inputs=inputs, shape=shape, groups=groups, group_id=group_id)

    def forward(self, p: Tensors, /, *inputs: Tensor) -> Tensor:
        import torch

        if self.groups > 1:
            widths = [x.shape[1] // self.groups for x in inputs]
            inputs = tuple(x.narrow(1, self.group_id * width, width) for x, width in zip(inputs, widths))
        return torch.cat(inputs, 1) if len(inputs) > 1 else inputs[0]

    def describe(self) -> str:
        part = f" (slice {self.group_id} of {self.groups})" if self.groups > 1 else ""
        return ", ".join(map(str, self.inputs)) + part
