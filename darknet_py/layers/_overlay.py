"""Shape matching for a [shortcut] whose inputs differ in shape."""

from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import wrap_torch_function


@wrap_torch_function(lambda other, x: (other, x))  # torch.fx records the call, and needs no shapes
def match_shape(other: Tensor, x: Tensor) -> Tensor:
    """Subsample or dilate, then crop or zero-pad `other` to the shape of `x`, as pjreddie's shortcut_cpu does."""
    if other.shape[1:] == x.shape[1:]:
        return other
    step, dilation = max(other.shape[3] // x.shape[3], 1), max(x.shape[3] // other.shape[3], 1)
    other = other[:, : x.shape[1], ::step, ::step]
    if dilation > 1:
        other = pad(other[:, :, :, None, :, None], (0, dilation - 1, 0, 0, 0, dilation - 1)).flatten(4).flatten(2, 3)
    other = other[:, :, : x.shape[2], : x.shape[3]]
    return pad(other, [amount for axis in (3, 2, 1) for amount in (0, x.shape[axis] - other.shape[axis])])
