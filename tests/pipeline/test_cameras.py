"""Several live sources in one run."""

import http.server
import itertools
import json
import queue
import threading
from collections import defaultdict
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

import darknet_py as dn
from darknet_py.pipeline.decoder import DecodedFrame

TIMEOUT_SECONDS = 60  # reached only by a failing test


class FakeDecoder:
    """A live decoder that the test feeds. None is a disconnection."""

    is_live, is_playlist, fps, pixel_aspect_ratio, replay_checksum = True, False, 10.0, 1, None

    def __init__(self):
        self.images, self.published = queue.Queue(), threading.Semaphore(0)
        self.conversion_count = 0

    def send_frames(self, *gray_levels):
        """Return once all have been published."""
        for gray_level in gray_levels:
            self.images.put(np.full((48, 64, 3), gray_level, np.uint8))
            assert self.published.acquire(timeout=TIMEOUT_SECONDS)

    def decode_frames(self):
        while (image := self.images.get()) is not None:
            yield DecodedFrame(0, 0, lambda image=image: self.convert_image(image))
            self.published.release()

    def convert_image(self, image):
        self.conversion_count += 1
        if isinstance(image, Exception):
            raise image
        return image

    def describe_corruption(self):
        return None

    def close(self):
        pass


@pytest.fixture
def decoders(monkeypatch):
    """The decoders of cameras 0 to 3."""
    fakes = [FakeDecoder() for _ in range(4)]
    monkeypatch.setattr("darknet_py.pipeline.live.open_decoder", lambda source, _: fakes[int(source.location)])
    monkeypatch.setattr("darknet_py.pipeline.cameras._JOIN_TIMEOUT_SECONDS", 0)
    yield fakes
    for fake in fakes:
        fake.images.put(None)


@pytest.fixture
def batch_sizes(model, monkeypatch):
    """The number of images in each of the model's passes."""
    sizes, create_task = [], model.create_detection_task

    def create_counting_task(options):
        task = create_task(options)
        return replace(task, collate=lambda images: sizes.append(len(images)) or task.collate(images))

    monkeypatch.setattr(model, "create_detection_task", create_counting_task)
    return sizes


def start_cameras(model, decoders, *arguments, **options):
    """Run all four cameras, and return the results after camera 0's first frame."""
    results = dn.detect_sources(model, range(4), *arguments, reconnect=0, **options)
    decoders[0].images.put(np.zeros((48, 64, 3), np.uint8))
    assert take_frames(results, 1) == [(0, 1, 0)] and decoders[0].published.acquire(timeout=TIMEOUT_SECONDS)
    return closing(results)


def take_frames(results, count):
    """Return the camera index, frame number and gray level of the next `count` results, sorted."""
    return sorted(
        (int(result.source.location), result.frame, result.pixels[0, 0, 0])
        for result in itertools.islice(results, count)
    )


def test_one_pass_takes_the_newest_frame_of_each_camera_that_has_one(model, decoders, batch_sizes):
    with start_cameras(model, decoders) as results:
        decoders[0].send_frames(10, 20, 30)
        decoders[2].send_frames(40)
        decoders[3].send_frames(50, 60)
        assert take_frames(results, 3) == [(0, 4, 30), (2, 1, 40), (3, 2, 60)]
    assert batch_sizes == [1, 3]
    assert [decoder.conversion_count for decoder in decoders] == [2, 0, 1, 1]


def test_cameras_get_equal_shares_of_a_smaller_batch(model, decoders, batch_sizes):
    served_indices = []
    with start_cameras(model, decoders, batch=3) as results:
        for _ in range(4):
            for decoder in decoders:
                decoder.send_frames(1)
            served_indices += [index for index, _, _ in take_frames(results, 3)]
    assert np.bincount(served_indices).tolist() == [3] * 4 and batch_sizes == [1, 3, 3, 3, 3]


def test_varying_batch_sizes_compile_only_for_growth(decoders, monkeypatch):
    model, compiled_batch_sizes = dn.load("demo"), []
    if not model.engine.backend.can_compile():
        pytest.skip("this CPU gets no compiled kernels")
    compile_engine = model.engine.compile
    monkeypatch.setattr("darknet_py.engine._SECONDS_PER_LAYER", 1000)  # every suboptimal pass reaches the threshold
    with start_cameras(model, decoders) as results:
        monkeypatch.setattr(
            model.engine,
            "compile",
            lambda size, batch=1: compiled_batch_sizes.append(batch) or compile_engine(size, batch),
        )
        for camera_count in (2, 1, 4, 3, 1) * 3:
            for decoder in decoders[:camera_count]:
                decoder.send_frames(1)
            assert len(take_frames(results, camera_count)) == camera_count
    assert compiled_batch_sizes == [2, 4]


def test_each_camera_has_a_recording_and_outlives_the_others(model, run_detection, decoders, decode_video, caplog):
    with start_cameras(model, decoders, "out") as results:
        decoders[1].send_frames(100)
        assert take_frames(results, 1) == [(1, 1, 100)]
        decoders[0].images.put(None)
        decoders[2].images.put(None)
        decoders[3].images.put(dn.DarknetError("cannot convert", "camera 3"))
        for frame_number in 2, 3:
            decoders[1].send_frames(100)
            assert take_frames(results, 1) == [(1, frame_number, 100)]
        decoders[1].images.put(None)
        with pytest.raises(dn.DarknetError, match="2 of the inputs failed"):
            next(results)
    assert "camera 2: has no frame" in caplog.text and "camera 3: cannot convert" in caplog.text
    recordings = sorted([image.mean() for image in decode_video(path)[0]] for path in Path("out").glob("camera-*.mp4"))
    assert recordings == [pytest.approx([0], abs=4), pytest.approx([100] * 3, abs=4)]


@pytest.mark.slow
def test_each_camera_has_a_tracker(model, decoders, demo_image):
    image = cv2.imread(str(demo_image))
    for decoder, camera_image in zip(decoders, (image, image[:, ::-1].copy())):
        for queued_image in camera_image, camera_image, camera_image, None:
            decoder.images.put(queued_image)
    results = dn.detect_sources(model, [0, 1], track=True, drop=False, reconnect=0)
    last_ids = {result.source: sorted(result.found.tracker_id) for result in results}
    assert len(last_ids) == 2
    assert all(ids and ids == list(range(1, len(ids) + 1)) for ids in last_ids.values())


def test_seconds_ends_cameras_that_have_stalled(model, decoders):
    for decoder in decoders:
        decoder.images.put(np.zeros((48, 64, 3), np.uint8))
    assert take_frames(dn.detect_sources(model, range(4), seconds=0.01), 5) == [(index, 1, 0) for index in range(4)]


def test_the_window_shows_a_grid_and_a_key_stops_stalled_cameras(model, decoders, monkeypatch):
    def show_image(image, wait):
        views.append(image)
        return image.shape == (48, 64, 3)

    views = []
    monkeypatch.setattr("darknet_py.pipeline.run.open_window", lambda: nullcontext(show_image))
    with start_cameras(model, decoders, show=True) as results:
        for index, decoder in enumerate(decoders):
            decoder.send_frames(50 * (index + 1))
        assert len(list(results)) == 4
    height, width = views[-1].shape[:2]
    assert views[-1][height // 4 :: height // 2, width // 4 :: width // 2, 0].tolist() == [[50, 100], [150, 200]]


@pytest.fixture
def server(serve_http, demo_video):
    """HTTP sources, whose behavior is selected by the path's first segment."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            behavior = self.path.split("/")[1]
            request_counts[behavior] += 1
            if behavior == "silent":
                finished.wait(TIMEOUT_SECONDS)
            elif behavior == "missing":
                self.send_error(404)
            elif behavior == "file":
                self.send_response(200)
                self.send_header("Content-Length", str(demo_video.stat().st_size))
                self.end_headers()
                with suppress(ConnectionError):
                    self.wfile.write(demo_video.read_bytes())
            else:
                self.send_response(200)
                self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=x")
                self.end_headers()
                with suppress(ConnectionError):
                    self.send_parts(behavior)

        def send_parts(self, behavior):
            for index in range(3) if behavior in ("disconnect", "stall") else itertools.count():
                body = b"not a JPEG" if behavior == "garbage" and index >= 3 else jpeg
                self.wfile.write(b"--x\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(body))
                self.wfile.write(body + b"\r\n")
                if finished.wait(0.01):
                    return
            if behavior == "stall":
                finished.wait(TIMEOUT_SECONDS)

        def log_message(self, *_):
            pass

    jpeg = cv2.imencode(".jpg", np.zeros((48, 64, 3), np.uint8))[1].tobytes()
    finished, request_counts = threading.Event(), defaultdict(int)
    with serve_http(Handler) as url:
        yield SimpleNamespace(url=url, request_counts=request_counts)
        finished.set()


def test_faulty_cameras_do_not_block_the_others_whatever_their_suffixes(model, server, monkeypatch, caplog):
    for name in "OPEN", "READ", "FRAME":  # so that no timeout can unblock the run before the test's own
        monkeypatch.setattr(f"darknet_py.pipeline.decoder._{name}_TIMEOUT_SECONDS", 10 * TIMEOUT_SECONDS)
    monkeypatch.setattr("darknet_py.pipeline.cameras._JOIN_TIMEOUT_SECONDS", 0)
    expected_counts = {"stall/a": 3, "garbage/a": 3, "disconnect/a": 6, "live/a.mp4": 20, "live/b.jpg": 20}
    urls = [f"{server.url}/{path}" for path in ("silent/a", "missing/a", *expected_counts)]
    frame_numbers = defaultdict(list)
    with closing(dn.detect_sources(model, urls, drop=False, seconds=TIMEOUT_SECONDS)) as results:
        for result in results:
            frame_numbers[str(result.source).removeprefix(f"{server.url}/")].append(result.frame)
            has_all_frames = all(len(frame_numbers[path]) >= count for path, count in expected_counts.items())
            if has_all_frames and "missing/a" in caplog.text:
                break
    for path, count in expected_counts.items():
        assert frame_numbers[path][:count] == list(range(1, count + 1)), path
    assert "missing/a: cannot be opened" in caplog.text and "silent/a" not in caplog.text
    assert server.request_counts["live"] == 2 and server.request_counts["stall"] == 1


def test_files_are_read_whole_and_in_order_beside_a_camera(model, server, demo_image):
    camera_url, locations = f"{server.url}/live/a", [f"{server.url}/file/a", str(demo_image), f"{server.url}/file/b"]
    with closing(dn.detect_sources(model, [camera_url, *locations])) as results:
        frames = ((result.source.location, result.frame) for result in results)
        file_frames = list(itertools.islice((frame for frame in frames if frame[0] != camera_url), 25))
        assert next(frames)[0] == camera_url
    frame_ranges = range(1, 13), [None], range(1, 13)
    assert file_frames == [(location, frame) for location, frames in zip(locations, frame_ranges) for frame in frames]


def test_the_only_url_is_requested_once(model, server):
    assert len(list(dn.detect_sources(model, f"{server.url}/file/a"))) == 12 and server.request_counts["file"] == 1


def test_a_list_of_urls_is_recorded_and_printed_without_passwords(cli, server):
    url = server.url.replace("//", "//admin:SECRET@")
    paths = "disconnect/a?channel=1&key=SECRET", "disconnect/a?channel=2&key=SECRET", "missing/a"
    Path("cameras.txt").write_text("".join(f"{url}/{path}\n" for path in paths))
    options = "--json", "--no-drop", "--reconnect", 0, "--out", "out", "-dont_show"
    status, stdout, stderr = cli("detect", "demo", "cameras.txt", *options)
    assert sorted((record["source"], record["frame"]) for record in json.loads(stdout)) == [
        (f"{server.url}/disconnect/a#{suffix}", frame) for suffix in (1, 2) for frame in (1, 2, 3)
    ]
    assert status == 2 and "SECRET" not in stdout + stderr and "disconnect/a#2: recording to out" in stderr
    assert len(list(Path("out").glob("stream-*.mp4"))) == 2
    assert not any(b"SECRET" in bytes(path) + path.read_bytes() for path in Path("out").iterdir())
