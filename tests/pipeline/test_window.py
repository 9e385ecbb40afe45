"""Opening a window, and the reasons why none can be opened."""

import shutil
import subprocess
import sys

import cv2
import pytest

import darknet_py as dn
from darknet_py.pipeline import window


def get_refusal_hint():
    assert not window.has_window()
    with pytest.raises(dn.DarknetError, match="cannot open a window") as error, window.open_window():
        pass
    return error.value.hint


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_the_hint_matches_the_cause(monkeypatch):
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    monkeypatch.delenv("DISPLAY", raising=False)
    assert "no display" in get_refusal_hint()
    monkeypatch.setenv("DISPLAY", "closed")
    monkeypatch.setattr(cv2, "getBuildInformation", lambda: "  GUI:    QT5\n")
    assert "cannot use the display closed" in get_refusal_hint()  # trying in this process would abort it
    monkeypatch.setattr(cv2, "getBuildInformation", lambda: "  GUI:    NONE\n")
    assert "uninstall -y opencv-python-headless opencv-python && pip install opencv-python" in get_refusal_hint()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("xvfb-run"), reason="needs Xvfb")
@pytest.mark.parametrize("modules", ["cv2, av", "av, cv2"])
def test_a_window_never_hangs_beside_pyav(demo_video, modules):
    script = f"""
import faulthandler, {modules}
faulthandler.dump_traceback_later(60, exit=True)
from darknet_py.pipeline import sources, video, window
with video.read_video(sources.parse_source({str(demo_video)!r})) as clip, window.open_window() as show_image:
    print(sum(show_image(frame.image, False) for frame in clip.frames))
"""
    process = subprocess.run(["xvfb-run", "-a", sys.executable, "-c", script], capture_output=True, text=True)
    is_refused = modules == "av, cv2" and "put `import cv2` before `import av`" in process.stdout + process.stderr
    assert is_refused or process.stdout.split()[-1:] == ["12"]
