"""Sizes past which input is refused before anything is allocated. All are far above real use."""

from darknet_py.errors import DarknetError

MAX_CFG_BYTES = 4 << 20  # also .data files; the largest stock cfg has 60 kB
MAX_TEXT_BYTES = 1 << 30  # image lists, names, trees and annotation files
MAX_LABEL_BYTES = 16 << 20  # one image's labels
MAX_LAYERS = 10_000
MAX_INPUT_SIZE = 16_384  # a network input's width or height
MAX_WINDOW_SIZE = 128  # any kernel's or pool's size, stride, padding or dilation
MAX_TENSOR_ELEMENTS = 1 << 29  # one layer's output for one image: yolov3 at 4096 × 4096
MAX_TOTAL_TENSOR_ELEMENTS = 1 << 32  # all layers' outputs together
MAX_PARAMETERS = 1 << 30  # the whole network: 17 times yolov3
MAX_ANCHORS = 1_000
MAX_IMAGE_PIXELS = 1 << 28  # a photo or a video frame: 268 megapixels


def check_fractions(**values: float) -> None:
    """Raise unless each keyword argument is in [0, 1]."""
    for name, value in values.items():
        if not 0 <= value <= 1:
            raise DarknetError(f"{name}={value} is not between 0 and 1", hint="give a fraction, such as 0.25")
