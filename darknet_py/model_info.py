"""`ModelInfo`: what a caller must know of a model to give it images and interpret its results."""

from dataclasses import dataclass
from pathlib import Path

from darknet_py.cfg.dialect import Dialect
from darknet_py.layers.base import Shape
from darknet_py.types import Fitting, Size


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """A model's input and output, without its layers. It comes from a cfg or from an export's metadata."""

    path: Path  # of the cfg or the ONNX file
    input: Shape
    classes: int  # the class count
    fitting: Fitting
    dialect: Dialect
    dialect_reason: str
    is_detector: bool
    is_classifier: bool
    diou_exponent: float | None = None  # of DIoU NMS's distance term; None selects standard NMS
    tile: int = 0  # the side in image pixels of the tiles that it was trained on; 0 for whole images
    class_map: tuple[int, ...] = ()  # the network's class id for each label class id, if the cfg has `map`

    @property
    def input_size(self) -> Size:
        """The input's (width, height) in pixels."""
        return self.input.width, self.input.height
