"""The known bugs of C's CPU code, and what a comparison does about each."""

from collections.abc import Iterable
from typing import NamedTuple

_GPU_FORMULA_REMEDY = "applied the GPU's formula"
_SKIP_GRADIENT_REMEDY = "left this gradient out"
_BUGS = {
    "resize": ("resizing blackens the last row at this height", "used our row"),
    "epsilon": ("batch norm divides by sqrt(v) + 1e-6, not sqrt(v + 1e-5)", "adjusted v to make up for it"),
    "statistics": (
        "batch norm in training divides the variance by N - 1, and its backward pass is approximate",
        "gave it exact statistics, at a scale where its formula is the true gradient",
    ),
    "momentum": ("rolling statistics move too fast", _GPU_FORMULA_REMEDY),
    "bias": ("the bias of a batch norm gets no gradient", "ran its bias step separately"),
    "buffers": ("a lone [batchnorm] lacks its buffers, and crashes", "gave it buffers"),
    "fixed": ("the scales of a lone [batchnorm] are never updated", "updated them"),
    "overwrite": (
        "a backward pass may overwrite the delta that later layers left",
        "gave it a zeroed buffer, and added that",
    ),
    "relu6": ("relu6 gives 0", _GPU_FORMULA_REMEDY),
    "shortcut": ("[shortcut] looks at the wrong layer when channel counts differ", "took its general loop"),
    "avx": ("[maxpool] with AVX is wrong in its first columns", "took its general loop"),
    "strided": ("a 1 x 1 convolution ignores its stride or padding", "gave it the cells that it should read"),
    "xnor": ("xnor in floats reads past its weights", "corrected the count; packed bits are not compared"),
    "tree": ("[region] with a tree gives NaN", _GPU_FORMULA_REMEDY),
    "region": ("[region] passes no delta back", _GPU_FORMULA_REMEDY),
    "normalizer": ("delta_normalizer is ignored", _GPU_FORMULA_REMEDY),
    "masked": ("[softmax] with a tree also trains the groups that are off the label's path", _GPU_FORMULA_REMEDY),
    "signs": ("the backward pass of xnor ignores the binarisation", _GPU_FORMULA_REMEDY),
    "untrained": ("[connected] and [local] layers are never updated", "updated them"),
    "borrowed": ("layers that share weights overwrite each other's statistics", "gave each its own"),
    "shared": ("shared weights are updated once for each layer that uses them", "updated them once"),
    "drift": ("float32 sums over more than 50,000 cells drift", _SKIP_GRADIENT_REMEDY),
    **{
        name: (f"{name} has no true gradient", _SKIP_GRADIENT_REMEDY)
        for name in ("gelu", "normalize_channels", "weights_normalization", "antialiasing", "[local_avgpool]")
    },
}


class Correction(NamedTuple):
    """A bug in C, its workaround, and the layers where that was applied."""

    bug: str
    remedy: str
    layers: tuple[int, ...] = ()  # where it was needed; the input image is layer -1
    in_training: bool = False


def collect_corrections(applied: Iterable[tuple[str, int]], in_training: bool = False) -> list[Correction]:
    """Group (bug name, layer index) pairs into one Correction per bug."""
    layers: dict[str, list[int]] = {name: [] for name in _BUGS}
    for name, index in sorted(set(applied)):
        layers[name].append(index)
    return [Correction(*_BUGS[name], tuple(indices), in_training) for name, indices in layers.items() if indices]
