"""One camera behind a real RTSP server, MediaMTX, on loopback."""

import csv
import itertools
import json
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import av
import cv2
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("mediamtx"), reason="needs mediamtx")]
TIMEOUT_SECONDS = 120  # reached only by a failing test
FPS = 10


@pytest.fixture
def address(tmp_path, monkeypatch):
    """A free loopback address, for which mediamtx.yml enables only RTSP over TCP, with a password."""
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    settings = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {
        "rtspAddress": address,
        "rtspTransports": ["tcp"],
        "readTimeout": f"{TIMEOUT_SECONDS}s",
        "authInternalUsers": [
            {"user": "admin", "pass": "SECRET@1", "permissions": [{"action": "publish"}, {"action": "read"}]}
        ],
        "paths": {"live": {}},
    }
    Path("mediamtx.yml").write_text(json.dumps(settings))
    return address


@contextmanager
def run_camera(address, image):
    """Start the server and publish `image` to it as H.264. Kill the server when the block ends."""

    def publish_frames():
        for index in itertools.count(1):
            if is_stopped.wait(1 / FPS):
                return
            try:
                publish_frame(index)
            except av.FFmpegError:  # the server was killed
                return

    def publish_frame(index):
        frame = av.VideoFrame.from_ndarray(image, format="bgr24")
        frame.pts = index
        container.mux(stream.encode(frame))

    with ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(["mediamtx", "mediamtx.yml"], stdout=subprocess.PIPE, text=True))
        stack.callback(server.kill)
        assert f"[RTSP] listener opened on {address} " in next(line for line in server.stdout if "listener" in line)
        url, options = f"rtsp://admin:SECRET%401@{address}/live", {"rtsp_transport": "tcp"}
        container = stack.enter_context(closing(av.open(url, "w", "rtsp", container_options=options)))
        stream = container.add_stream("libx264", FPS, {"preset": "ultrafast", "tune": "zerolatency"})
        stream.cctx.height, stream.cctx.width = image.shape[:2]
        stream.cctx.gop_size, stream.cctx.pix_fmt = 5, "yuv420p"
        publish_frame(0)
        is_stopped, publisher = threading.Event(), threading.Thread(target=publish_frames)
        publisher.start()
        stack.callback(publisher.join)
        stack.callback(is_stopped.set)
        stack.callback(server.kill)
        yield


def test_a_camera_survives_a_server_restart_and_its_password_is_never_printed(address, demo_image, decode_video):
    image = cv2.imread(str(demo_image))
    image = image[: image.shape[0] // 2 * 2, : image.shape[1] // 2 * 2].copy()
    command = [sys.executable, "-m", "darknet_py", "detect", "demo", f"rtsp://admin:SECRET%401@{address}/live"]
    command += "--csv", "--out", "out", "--reconnect", str(TIMEOUT_SECONDS), "-dont_show"
    with ExitStack() as stack:
        with run_camera(address, image):
            process = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
            )
            watchdog = threading.Timer(TIMEOUT_SECONDS, process.kill)
            watchdog.start()
            stack.callback(watchdog.cancel)
            stack.callback(process.kill)
            rows = csv.DictReader(process.stdout)
            first_row = next(row for row in rows if row["name"])
        with run_camera(address, image * 0):
            black_row = next(row for row in rows if not row["name"])
            process.terminate()
            stdout, stderr = process.communicate()
    assert first_row["source"] == black_row["source"] == f"rtsp://{address}/live"
    assert int(black_row["frame"]) > int(first_row["frame"]) and float(black_row["time"]) > float(first_row["time"])
    assert "reconnected after" in stderr and "SECRET" not in stdout + stderr and process.returncode == 143
    (recording_path,) = Path("out").glob("stream-*.mp4")
    images = decode_video(recording_path)[0]
    assert images[0].mean() == pytest.approx(image.mean(), abs=10) and images[-1].mean() < 5


def test_a_wrong_password_is_reported_without_the_password(cli, address, demo_image):
    with run_camera(address, cv2.resize(cv2.imread(str(demo_image)), (64, 48))):
        status, stdout, stderr = cli("detect", "demo", f"rtsp://admin:SECRET2@{address}/live", "-dont_show")
    assert status == 2 and "401 Unauthorized" in stderr and "SECRET" not in stdout + stderr
