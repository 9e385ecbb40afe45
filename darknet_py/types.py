"""Type aliases that several packages share."""

import os
from typing import Literal

PathLike = str | os.PathLike[str]
Size = tuple[int, int]  # width, height
Fitting = Literal["letterbox", "stretch", "crop", "square"]  # how an image is resized to the network's input
DialectName = Literal["pjreddie", "alexeyab"]
Precision = Literal["fp32", "fp16", "fast"]
