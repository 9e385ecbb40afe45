"""Show images in an OpenCV window, where one can be opened."""

import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

from darknet_py.errors import DarknetError
from darknet_py.utils.opencv import cv2

_TITLE = "darknet-py"
_PROBE_TIMEOUT_SECONDS = 10.0


def has_window() -> bool:
    """Return whether a window can be opened."""
    return _get_unavailable_reason() is None


@contextmanager
def open_window() -> Iterator[Callable[[np.ndarray, bool], bool]]:
    """Yield `show_image(image, wait)`, which returns False once the user has pressed q or Esc."""
    if reason := _get_unavailable_reason():
        raise DarknetError("cannot open a window", hint=reason)
    shape: tuple[int, ...] = ()

    def show_image(image: np.ndarray, wait: bool) -> bool:
        nonlocal shape
        if image.shape != shape:  # it opens at 400 x 300; a later resize by the user is preserved
            shape, scale = image.shape, min(1, 1280 / image.shape[1], 720 / image.shape[0])
            cv2.resizeWindow(_TITLE, round(scale * shape[1]), round(scale * shape[0]))
        cv2.imshow(_TITLE, image)
        # Polling lets Python handle SIGINT, and detects a closed window.
        while (key := cv2.waitKey(50 if wait else 1)) < 0 and wait:
            if cv2.getWindowProperty(_TITLE, cv2.WND_PROP_VISIBLE) == 0:
                break
        return key & 0xFF not in (ord("q"), 27)

    cv2.namedWindow(_TITLE, cv2.WINDOW_NORMAL | cv2.WINDOW_GUI_NORMAL)
    try:
        yield show_image
    finally:
        cv2.destroyAllWindows()


def _get_unavailable_reason() -> str | None:
    """Return why no window can be opened and the remedy, or None."""
    display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if sys.platform == "linux" and not display:
        return "there is no display here, but --out saves the drawn images"
    if re.search(r"GUI:\s+NONE", cv2.getBuildInformation()):
        # The two packages share their files, so uninstalling only one breaks the other.
        return (
            "this OpenCV has no windows. To replace it, run: "
            "pip uninstall -y opencv-python-headless opencv-python && pip install opencv-python"
        )
    return _probe_display(display) if sys.platform == "linux" else None


@cache
def _probe_display(display: str | None) -> str | None:
    """Open a window in a subprocess, since Qt aborts without a display. Return the failure's reason, or None."""
    # The wheels of av and cv2 bundle X libraries under the same names. If av's are loaded first, Qt deadlocks.
    is_av_first = next(name for name in list(sys.modules) if name in ("av", "cv2")) == "av"
    script = (
        f"import resource, {'av, ' if is_av_first else ''}cv2;"
        f"resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); cv2.namedWindow({_TITLE!r})"
    )
    timeout = _PROBE_TIMEOUT_SECONDS if is_av_first else None
    try:
        process = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        return "OpenCV's window hangs if av is imported first; put `import cv2` before `import av`"
    if process.returncode:
        return f"OpenCV cannot use the display {display}, but --out saves the drawn images"
    return None
