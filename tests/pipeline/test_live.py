"""Cameras, streams and pipes."""

import csv
import functools
import http.server
import itertools
import os
import queue
import shutil
import ssl
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

import darknet_py as dn
from darknet_py.pipeline.decoder import open_decoder
from darknet_py.pipeline.sources import parse_source


class FakeCamera:
    """Fake `cv2.VideoCapture`. Each queued gray level is a frame, and None a disconnection."""

    def __init__(self):
        self.gray_levels, self.open_count, self.is_unplugged = queue.Queue(), 0, False
        self.read_semaphore = threading.Semaphore(0)

    def send_frames(self, *gray_levels):
        """Return once all have been read and published."""
        for gray_level in gray_levels:
            self.gray_levels.put(gray_level)
            assert self.read_semaphore.acquire(timeout=20)

    def read(self):
        self.read_semaphore.release()
        gray_level = self.gray_levels.get()
        return gray_level is not None, None if gray_level is None else np.full((48, 64, 3), gray_level, np.uint8)

    def isOpened(self):
        self.open_count += 1
        return not self.is_unplugged

    def get(self, _):
        return 0

    def set(self, *_):
        pass

    def release(self):
        pass


@pytest.fixture
def camera(monkeypatch):
    """Camera 3, whose first frame is black."""
    fake, video_capture = FakeCamera(), cv2.VideoCapture
    monkeypatch.setattr(
        cv2, "VideoCapture", lambda *arguments: fake if arguments == (3,) else video_capture(*arguments)
    )
    monkeypatch.setattr("darknet_py.pipeline.live._MAX_BACKOFF_SECONDS", 0.05)
    monkeypatch.setattr("darknet_py.pipeline.live._MIN_BACKOFF_SECONDS", 0.01)
    fake.gray_levels.put(0)
    yield fake
    fake.gray_levels.put(None)


def get_first_result(results, camera):
    result = next(results)
    for _ in range(2):
        assert camera.read_semaphore.acquire(timeout=20)
    return result


def test_a_slow_consumer_gets_the_newest_frame(model, camera):
    with closing(dn.detect_sources(model, 3)) as results:
        assert get_first_result(results, camera).time == 0
        camera.send_frames(10, 20, 30)
        result = next(results)
        assert (result.frame, result.pixels[0, 0, 0]) == (4, 30) and result.time > 0


def test_drop_false_yields_every_frame(model, camera):
    for gray_level in 10, 20, 30, None:
        camera.gray_levels.put(gray_level)
    results = dn.detect_sources(model, 3, drop=False, reconnect=0)
    assert [(result.frame, result.pixels[0, 0, 0]) for result in results] == [(1, 0), (2, 10), (3, 20), (4, 30)]


def test_a_camera_reconnects_and_a_timeout_keeps_the_recording(model, run_detection, camera, decode_video):
    results = dn.detect_sources(model, 3, "camera.mp4", reconnect=0.1)
    get_first_result(results, camera)
    camera.send_frames(None, 200)
    assert next(results).frame == 2 and camera.open_count == 2
    camera.is_unplugged = True
    camera.gray_levels.put(None)
    with pytest.raises(dn.DarknetError, match="camera 3: has sent no frame"):
        next(results)
    assert decode_video("camera.mp4")[0][-1].mean() > 150


@pytest.mark.parametrize("out", ["camera.avi", "camera.mp4"])
def test_a_recording_plays_in_real_time_and_never_replaces_a_file(
    model, run_detection, camera, decode_video, demo_video, out
):
    run_detection(demo_video, out)
    with closing(dn.detect_sources(model, 3, out)) as results:
        get_first_result(results, camera)
        time.sleep(0.3)
        camera.send_frames(200)
        timestamp = next(results).time
    with av.open(out) as container:
        frames = [(frame.time, frame.to_ndarray(format="bgr24").mean() > 100) for frame in container.decode(video=0)]
    assert frames == [(0, False), (pytest.approx(timestamp, abs=0.021), True)]
    assert [len(decode_video(path)[0]) for path in Path().glob("camera-*")] == [12]


def test_a_file_at_a_url_is_read_completely_and_once(run_detection, demo_video, decode_video, serve_http):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=demo_video.parent)
    with serve_http(handler) as url:
        results = run_detection(f"{url}/clip.avi", "out")
    assert len(results) == len(decode_video(next(Path("out").glob("stream-*.mp4")))[0]) == 12


class ChunkedFileHandler(http.server.SimpleHTTPRequestHandler):
    """Serves files without Content-Length, and logs nothing."""

    protocol_version = "HTTP/1.1"

    def send_header(self, keyword, value):
        super().send_header(*("Transfer-Encoding", "chunked") if keyword == "Content-Length" else (keyword, value))

    def copyfile(self, source, destination):
        data = source.read()
        destination.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(data), data))

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("handler", [http.server.SimpleHTTPRequestHandler, ChunkedFileHandler])
@pytest.mark.parametrize(("name", "frame_count"), [("a.png", 1), ("a.mjpeg", 6), ("a.mkv", 6), ("a.ts", 6)])
def test_a_url_without_a_duration_is_read_once(
    model, run_detection, encode_video, serve_http, handler, name, frame_count
):
    cv2.imwrite("a.png", cv2.imread("in/a.jpg"))
    encode_video("a.mjpeg", range(6), "mjpeg", pix_fmt="yuvj420p")
    encode_video("a.mkv", range(6), options={"live": "1"})
    encode_video("a.ts", range(6))
    with (
        serve_http(handler) as url,
        closing(dn.detect_sources(model, f"{url}/{name}", drop=False)) as results,
    ):
        assert [result.frame for result in itertools.islice(results, 20)] == list(range(1, frame_count + 1))


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.parametrize("name", ["a.mkv", "a.m3u8"])
def test_https_is_read_only_with_a_trusted_certificate(
    run_detection, encode_video, monkeypatch, serve_http, capfd, name
):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out certificate.pem -subj /CN=127.0.0.1"
    subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain("certificate.pem", "key.pem")
    encode_video(name, range(10))
    with serve_http(ChunkedFileHandler, tls_context) as base_url:
        url = f"{base_url}/{name}?token=SECRET"
        with pytest.raises(dn.DarknetError, match="cannot be opened"):
            run_detection(url)
        monkeypatch.setenv("SSL_CERT_FILE", os.path.abspath("certificate.pem"))
        assert [result.time for result in run_detection(url)] == pytest.approx(np.arange(10) / 10)
    assert "SECRET" not in capfd.readouterr().err


class MjpegCameraHandler(http.server.BaseHTTPRequestHandler):
    """Serves 25 identical frames per second until the client disconnects."""

    jpegs = itertools.repeat(cv2.imencode(".jpg", np.zeros((48, 64, 3), np.uint8))[1].tobytes())

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=x")
        self.end_headers()
        with suppress(ConnectionError):
            for jpeg in self.jpegs:
                self.wfile.write(
                    b"--x\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(jpeg), jpeg)
                )
                time.sleep(0.04)


def test_a_stream_of_undecodable_packets_times_out(run_detection, monkeypatch, serve_http, caplog):
    jpegs = itertools.chain([next(MjpegCameraHandler.jpegs)] * 2, itertools.repeat(b"not a JPEG"))
    monkeypatch.setattr(MjpegCameraHandler, "jpegs", jpegs)
    monkeypatch.setattr("darknet_py.pipeline.decoder._FRAME_TIMEOUT_SECONDS", 0.5)
    with serve_http(MjpegCameraHandler) as url:
        assert len(run_detection(url, drop=False, reconnect=0)) == 2
    assert "no decodable frame for 0.5 seconds); corrupt packets" in caplog.text


def test_a_file_url_without_a_duration_is_not_live(encode_video, tmp_path):
    source = parse_source(encode_video(tmp_path / "a.ts", range(3)).as_uri())
    with closing(open_decoder(source, 1)) as decoder:
        assert not decoder.is_live and len(list(decoder.decode_frames())) == 3


@pytest.mark.slow
def test_a_recording_survives_sigkill_and_a_restart(run_detection, decode_video, serve_http):
    with serve_http(MjpegCameraHandler) as url:
        command = [sys.executable, "-m", "darknet_py", "detect", "demo", url, "--out", "out", "--csv", "--no-drop"]
        with subprocess.Popen([*command, "-dont_show"], stdout=subprocess.PIPE) as process:
            times = (float(row["time"]) for row in csv.DictReader(map(bytes.decode, process.stdout)))
            assert any(seconds > 2 for seconds in times)
            process.kill()
        (killed_path,) = Path("out").glob("stream-*.mp4")
        run_detection(url, "out", seconds=0.5)
    assert len(list(Path("out").glob("stream-*.mp4"))) == 2 and len(decode_video(killed_path)[0]) > 1


def test_a_live_json_file_is_written_in_place_and_never_replaces_a_file(cli, run_detection, camera):
    Path("my.data").write_text("classes=4\n")
    Path("objects.json").write_text("[]")
    camera.gray_levels.put(None)
    options = "-c", 3, "-dont_show", "--reconnect", 0, "-json_file_output", "objects.json"
    assert cli("detector", "demo", "my.data", "demo", *options).status == 0
    assert "frame_id" in Path("objects.json").read_text()
    assert [path.read_text() for path in Path().glob("objects-*.json")] == ["[]"]


def test_no_output_contains_a_password(cli, run_detection, demo_video, serve_http):
    shutil.copy(demo_video, "pass=SECRET.avi")
    Path("my.data").write_text("classes=4\n")
    with serve_http(ChunkedFileHandler) as base_url:
        base_url = base_url.replace("//", "//admin:SECRET@")
        url = f"{base_url}/notes.txt?token=SECRET"
        Path("notes.txt").write_text("not a video")
        Path("cameras.txt").write_text(f"{url}\n")
        for arguments, expected_status in [
            (("detect", "demo", f"{base_url}/pass=SECRET.avi", "--csv", "-dont_show"), 0),
            (("detect", "demo", url), 2),
            (("detect", "demo", url, url), 2),
            (("detect", "demo", "cameras.txt"), 2),
            (("detect", url), 2),
            (("detect", "demo", "in/a.jpg", "--every", url), 2),
            (("classify", "demo", url), 2),
            (("detector", "test", "my.data", "demo", url), 2),
            (("detector", "demo", "my.data", "demo", url), 2),
            ((url,), 2),
        ]:
            status, stdout, stderr = cli(*arguments)
            assert status == expected_status and "SECRET" not in stdout + stderr, arguments


def test_an_http_camera_is_reconnected(model, serve_http):
    gray_levels = itertools.count(50, 100)

    class WebCamera(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            jpeg = cv2.imencode(".jpg", np.full((48, 64, 3), min(next(gray_levels), 250), np.uint8))[1].tobytes()
            part = b"--x\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(jpeg), jpeg)
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=x")
            self.end_headers()
            self.wfile.write(part * 3)

    with (
        serve_http(WebCamera) as url,
        closing(dn.detect_sources(model, url, drop=False)) as results,
    ):
        mean_levels = [result.pixels.mean() for result in itertools.islice(results, 6)]
    assert mean_levels == pytest.approx([50] * 3 + [150] * 3, abs=3)


def test_hls_frames_are_paced_by_their_timestamps(model, run_detection, encode_video, serve_http):
    encode_video("live.m3u8", range(100), options={"hls_flags": "omit_endlist"})
    with serve_http(http.server.SimpleHTTPRequestHandler) as url:
        with closing(dn.detect_sources(model, f"{url}/live.m3u8", drop=False)) as results:
            timestamps = [result.time for result in itertools.islice(results, 5)]
        assert timestamps[-1] > 3 / 10


def test_a_pipe_yields_frames_without_waiting_for_a_batch(model, run_detection):
    os.mkfifo("pipe.mjpeg")
    jpeg, result_received = Path("in/a.jpg").read_bytes(), threading.Event()

    def write_frames():
        with open("pipe.mjpeg", "wb", buffering=0) as pipe:
            pipe.write(jpeg * 6)
            wait_results.append(result_received.wait(10))

    wait_results, writer = [], threading.Thread(target=write_frames, daemon=True)
    writer.start()
    results = dn.detect_sources(model, "pipe.mjpeg")
    next(results)
    result_received.set()
    assert [result.frame for result in results] == [2, 3, 4, 5, 6] and wait_results == [True]
    writer.join()
