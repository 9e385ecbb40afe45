"""The tolerances within which C's results and this package's count as equal."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from darknet_py.model import Model

# The largest relative L2 errors, set by what float32 rounding alone can reach.
_LAYER_LIMITS = {
    "rule": 1e-5,  # a few operations on equal inputs
    "cost": 1e-4,  # one running sum in C: 2e-5 over 22,000 classes
    **dict.fromkeys(("accumulated", "own", "output", "delta"), 1e-4),  # 100 layers deep
    **dict.fromkeys(("gradients", "update"), 1e-3),  # sums that nearly cancel: 2e-4 in real first layers
}
PIXEL_TOLERANCE = 0.5


@dataclass(frozen=True)
class Tolerance:
    """The limits that depend on the numeric precision."""

    heads: float  # the relative L2 error of the heads' inputs, from the paths that `detect` uses
    score: float
    box: float  # edge error as a fraction of the box's longer dimension, if that exceeds half a pixel
    tie: float  # scores this close may swap order, or cross the threshold
    iou: float  # an IoU this close to the NMS threshold may cross it

    @property
    def layer_limits(self) -> dict[str, float]:
        """The largest relative L2 error of a layer, by the report's column name."""
        return _LAYER_LIMITS | {"engine": self.heads, "compiled": self.heads}

    def compute_pixel_limits(self, xyxy: np.ndarray) -> np.ndarray:
        """Return the largest allowed edge error, in pixels, for each of the (N, 4) boxes."""
        rounding = 1e-4 * abs(xyxy).max(1)  # more than half a pixel only beyond 5,000
        return np.maximum(self.box * (xyxy[:, 2:] - xyxy[:, :2]).max(1), rounding).clip(PIXEL_TOLERANCE)

    def __str__(self) -> str:
        relative_limit = f", or {self.box:.0%} of a box" if self.box else ""
        return f"{self.score:g} in score and {PIXEL_TOLERANCE:g} pixels{relative_limit}"


FLOAT32_TOLERANCE = Tolerance(heads=1e-4, score=1e-3, box=0, tie=1e-4, iou=1e-4)
# For fp16 and TF32, which keep 11 bits of each factor, and for the CPU's 16-bit integers.
FLOAT16_TOLERANCE = Tolerance(heads=2e-2, score=0.03, box=0.03, tie=0.03, iou=0.03)
BFLOAT16_TOLERANCE = Tolerance(heads=5e-2, score=0.1, box=0.06, tie=0.1, iou=0.06)  # which keeps only 8


def select_tolerance(model: "Model", c_reduced_precision: bool = False) -> Tolerance:
    """Return the limits for the lower of the two precisions. Call it after the model's engine has compiled."""
    if "bf16" in model.engine.describe():
        return BFLOAT16_TOLERANCE
    return FLOAT16_TOLERANCE if c_reduced_precision or model.precision != "fp32" else FLOAT32_TOLERANCE
