"""Import OpenCV, with an installation hint if a system library that `opencv-python` needs is missing."""

from darknet_py.errors import DarknetError

try:
    import cv2 as cv2
except ImportError as error:
    if "cannot open shared object file" not in str(error):
        raise
    library, hint = str(error).partition(":")[0], "on Debian or Ubuntu, run: apt install libgl1 libglib2.0-0"
    raise DarknetError(f"OpenCV needs the system library {library}", hint=hint) from None
