"""[convolutional]: a convolution, then batch normalization or a bias, then an activation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from darknet_py.cfg.sections import Section
from darknet_py.utils import limits

from . import window
from .activation import apply_activation, read_activation
from .base import Context, Layer, Param, Tensors

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True, kw_only=True)
class Convolutional(Layer):
    """A 2D convolution with optional batch normalization and an activation."""

    sections = ("convolutional", "conv")
    channels: int  # of the input
    filters: int
    size: int
    stride: window.Stride
    padding: int  # cells on each side, dilation included
    dilation: int
    groups: int
    activation: str
    batch_normalize: bool
    binary: bool  # each filter is reduced to its signs and one magnitude
    xnor: bool  # as binary, and the input is reduced to its signs
    antialiasing: int
    share_index: int | None  # the layer whose tensors this one uses

    @classmethod
    def parse(cls, section: Section, ctx: Context) -> Convolutional:
        section.reject_keys("flipped", "cbn", "coordconv", "sway", "rotate", "stretch", "stretch_sway")
        section.reject_keys("assisted_excitation", "grad_centr", "reverse", training=True)
        section.ignore_keys("bin_output", "dot", "angle", "stream", "wait_stream")
        filters, groups = section.get_int("filters", 1, 1), section.get_int("groups", 1, 1)
        size, stride = section.get_int("size", 1, 1, limits.MAX_WINDOW_SIZE), window.read_stride(section)
        padding = section.get_int("padding", 0, 0, limits.MAX_WINDOW_SIZE)
        padding = size // 2 if section.get_bool("pad") else padding  # pad is a flag, not an amount
        dilation = section.get_int("dilation", 1, 1, limits.MAX_WINDOW_SIZE)
        dilation = dilation if size > 1 else 1
        antialiasing = section.get_int("antialiasing", 0, 0, 2)
        if dilation > 1 and 2 * padding != size - 1:
            raise section.make_error("with dilation needs pad=1 and an odd size", "dilation")
        if ctx.shape.channels % groups or filters % groups:
            message = f"groups={groups} must divide its {ctx.shape.channels} input channels and {filters} filters"
            raise section.make_error(message, "groups")
        layer = cls(
            inputs=(ctx.previous,),
            shape=window.compute_output_shape(ctx.shape, filters, size, stride, 2 * padding, antialiasing),
            channels=ctx.shape.channels,
            filters=filters,
            size=size,
            stride=stride,
            padding=padding * dilation,
            dilation=dilation,
            groups=groups,
            activation=read_activation(section, "logistic"),
            batch_normalize=section.get_bool("batch_normalize"),
            binary=section.get_bool("binary"),
            xnor=section.get_bool("xnor"),
            antialiasing=antialiasing,
            share_index=ctx.layers[ctx.parse_layer_indices(section, "share_index")[0]].owner_index
            if section.get_value("share_index")
            else None,
        )
        if layer.share_index is not None and ctx.layers[layer.share_index].params() != layer._declare_params():
            raise section.make_error(
                f"cannot share layer {layer.share_index}, whose weights differ in shape", "share_index"
            )
        return layer

    def params(self) -> tuple[Param, ...]:
        return self._declare_params() if self.share_index is None else ()

    def create_modules(self) -> dict[str, nn.Module]:
        from torch import nn

        if self.share_index is not None:
            return {}
        sizes = self.channels, self.filters, self.size
        return {"conv": nn.Conv2d(*sizes, *self._geometry, bias=not self.batch_normalize, device="meta")}

    def forward(self, p: Tensors, /, *inputs: Tensor) -> Tensor:
        x = self.convolve(p, inputs[0])
        x = apply_activation(self.activation, p.norm(x) if self.batch_normalize else x)
        return window.apply_blur(x, self.antialiasing, self.stride) if self.antialiasing else x

    def convolve(self, p: Tensors, x: Tensor) -> Tensor:
        """Apply the convolution, without batch normalization or the activation."""
        from torch.nn.functional import conv2d

        if self.binary or self.xnor or self.share_index is not None:  # the module has other weights or strides
            weights = p["weights"]
            if self.xnor:
                x = _apply_straight_through(_binarize(x), x.clamp(-1, 1))
            if self.xnor or self.binary:
                magnitudes = weights.abs().mean((1, 2, 3), keepdim=True)
                weights = _apply_straight_through(_binarize(weights) * magnitudes, weights)
            x = conv2d(x, weights, None if self.batch_normalize else p["biases"], *self._geometry)
        else:
            x = p.conv(x)
        return x[:, :, :: self.stride[0], :: self.stride[1]] if self.subsamples else x

    @property
    def subsamples(self) -> bool:
        """Whether to convolve at stride 1 and subsample, to avoid two bugs in oneDNN's strided convolution.

        With unequal strides it gives wrong values for an output one pixel wide. A strided 1×1 kernel over
        fewer channels than a vector holds overruns a buffer in the weights' gradient (oneDNN's issue 6035).
        """
        if self.antialiasing or self.stride == (1, 1):
            return False
        return self.stride[0] != self.stride[1] or (self.size == 1 and self.channels // self.groups < 16)

    def describe(self) -> str:
        groups = f" groups={self.groups}" if self.groups > 1 else ""
        return f"{window.format_window(self.size, self.stride)}{groups} {self.activation}"

    @property
    def owner_index(self) -> int:
        return self.index if self.share_index is None else self.share_index

    @property
    def flops(self) -> int:
        return 2 * self.size**2 * (self.channels // self.groups) * self.shape.size

    @property
    def _geometry(self) -> tuple[window.Stride, int, int, int]:
        stride = (1, 1) if self.antialiasing or self.subsamples else self.stride
        return stride, self.padding, self.dilation, self.groups

    def _declare_params(self) -> tuple[Param, ...]:
        group_channels = self.channels // self.groups
        return (
            Param("biases", (self.filters,)),
            *(Param.make_batch_norm(self.filters) if self.batch_normalize else ()),
            Param.make_kernel((self.filters, group_channels, self.size, self.size), group_channels * self.size**2),
        )


def _binarize(x: Tensor) -> Tensor:
    return (x > 0).type_as(x) * 2 - 1


def _apply_straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    """Return `value`, with the gradient of `surrogate`."""
    return value.detach() + (surrogate - surrogate.detach())
