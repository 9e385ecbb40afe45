"""Fixtures: a model, a working directory, and video helpers."""

import http.server
import os
import shutil
import threading
from contextlib import contextmanager

import av
import numpy as np
import pytest

import darknet_py as dn
from darknet_py.pipeline.sources import parse_source
from darknet_py.pipeline.video import read_video


@pytest.fixture(scope="module")
def model():
    return dn.load("demo")


@pytest.fixture
def run_detection(model, demo_image, tmp_path, monkeypatch):
    """Return a function that runs `detect_sources`, in a working directory with in/a.jpg and in/sub/a.jpg."""
    monkeypatch.chdir(tmp_path)
    os.makedirs("in/sub")
    for name in ("in/a.jpg", "in/sub/a.jpg"):
        shutil.copy(demo_image, name)
    return lambda *arguments, **options: list(dn.detect_sources(model, *arguments, **options))


@pytest.fixture
def serve_http(monkeypatch):
    """Return a context manager that serves a handler class on loopback, and yields the base URL."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    @contextmanager
    def run_server(handler, tls_context=None):
        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
            if tls_context:
                server.socket = tls_context.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield f"{'https' if tls_context else 'http'}://127.0.0.1:{server.server_port}"
            finally:
                server.shutdown()

    return run_server


@pytest.fixture(scope="session")
def encode_video():
    """Return a function that encodes noise at 10 frames per second, with a keyframe every 5 frames."""

    def encode(path, timestamps=range(40), codec="libx264", rotation=0, options=None, **codec_attributes):
        rng = np.random.default_rng(0)
        with av.open(str(path), "w", container_options=options) as container:
            stream = container.add_stream(codec, 10)
            stream.set_display_rotation(rotation)
            defaults = {"width": 96, "height": 64, "gop_size": 5, "pix_fmt": "yuv420p"}
            for name, value in (defaults | codec_attributes).items():
                setattr(stream.cctx, name, value)
            for timestamp in timestamps:
                frame = av.VideoFrame.from_ndarray(rng.integers(0, 256, (64, 96, 3), np.uint8), format="bgr24")
                frame.pts = timestamp
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        return path

    return encode


@pytest.fixture(scope="session")
def decode_video():
    """Return a function that decodes a video file to its images and its fps."""

    def read(path):
        with read_video(parse_source(path)) as video:
            return [frame.image for frame in video.frames], video.fps

    return read
