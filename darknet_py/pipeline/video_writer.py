"""Encode video with PyAV."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np

from darknet_py.utils.extras import require_package
from darknet_py.utils.opencv import cv2
from darknet_py.utils.overwrite import make_signature_matcher

VIDEO_FILE_TYPE = make_signature_matcher("a video", rb"....(ftyp|moov|mdat|wide|free)|RIFF....AVI|\x1a\x45\xdf\xa3")
# suffix: (container format, encoder)
CODECS = {
    ".mp4": ("mp4", "libx264"),
    ".m4v": ("mp4", "libx264"),
    ".mov": ("mov", "libx264"),
    ".mkv": ("matroska", "libx264"),
    ".avi": ("avi", "mpeg4"),
    ".webm": ("webm", "libvpx"),
}
_ENCODER_OPTIONS = {
    "libx264": {"preset": "ultrafast", "crf": "25"},
    "mpeg4": {"qmin": "3", "qmax": "3"},
    "libvpx": {"deadline": "realtime", "cpu-used": "8", "crf": "10", "b": "20M", "lag-in-frames": "0"},
}
# A live recording is flushed in self-contained fragments of half a second, so it plays without a trailer.
_FRAGMENTED_MP4 = {"movflags": "empty_moov+default_base_moof", "frag_duration": "500000"}
_CLUSTERED_MATROSKA = {"cluster_time_limit": "500"}
_LIVE_OPTIONS = {
    "mp4": _FRAGMENTED_MP4,
    "mov": _FRAGMENTED_MP4,
    "matroska": _CLUSTERED_MATROSKA,
    "webm": _CLUSTERED_MATROSKA,
}
_MAX_LIVE_GAP_SECONDS = 5.0
_MAX_GAP_TICKS = {"avi": 50_000}  # FFmpeg's AVI muxer rejects a gap of over 60,000 frames
_MAX_TIMESCALE = 65_535  # of MPEG-4


@contextmanager
def write_video(
    path: Path, fps: float, live: bool = False, pixel_aspect_ratio: Fraction = Fraction(1)
) -> Iterator[Callable[..., None]]:
    """Yield `append_frame(image, seconds=None)`, and finalize the file however the block exits.

    `image` is (H, W, 3) BGR, and is resized to the first image's size. `seconds` is its timestamp, by default
    one frame after the previous one. A `live` file stays playable if the process is killed or the disk fills.
    """
    require_package("av")
    import av

    format_name, encoder = CODECS[path.suffix.lower()]
    options = {"movflags": "+faststart"} if format_name in ("mp4", "mov") else {}
    options = _LIVE_OPTIONS.get(format_name, {}) | {"flush_packets": "1"} if live else options
    rate = 1 / Fraction(1 / fps).limit_denominator(_MAX_TIMESCALE)
    # AVI stores an empty chunk for every tick without a frame, so its tick is one frame.
    ticks_per_second = rate if format_name == "avi" else Fraction(_MAX_TIMESCALE // rate.numerator * rate.numerator)
    ticks_per_frame = int(ticks_per_second / rate)
    max_gap = round(_MAX_LIVE_GAP_SECONDS * ticks_per_second) if live else _MAX_GAP_TICKS.get(format_name, 2**30)
    container = av.open(f"file:{os.path.abspath(path)}", "w", format_name, container_options=options)
    stream = container.add_stream(encoder, rate, _ENCODER_OPTIONS[encoder])
    assert isinstance(stream, av.VideoStream)
    context = stream.cctx
    context.time_base = stream.time_base = 1 / ticks_per_second
    context.sample_aspect_ratio = pixel_aspect_ratio
    # OpenCV converts by BT.601. Unless the file says so, players guess from its size.
    context.pix_fmt, context.colorspace = "yuv420p", 6  # AVCOL_SPC_SMPTE170M
    context.thread_type = "SLICE" if live else "AUTO"  # frame threads would hold frames back
    if live and encoder == "libx264":
        context.options["tune"] = "zerolatency"
    pts, previous_tick = -ticks_per_frame, -ticks_per_frame

    def encode_frame(frame: av.VideoFrame | None) -> None:
        for packet in stream.encode(frame):
            packet.duration = ticks_per_frame
            container.mux_one(packet)

    def append_frame(image: np.ndarray, seconds: float | None = None) -> None:
        nonlocal pts, previous_tick
        height, width = (max(2, length - length % 2) for length in image.shape[:2])  # 4:2:0 needs even sizes
        if not context.is_open:
            context.width, context.height = width, height
        image, size = image[:height, :width], (context.width, context.height)
        image = image if image.shape[1::-1] == size else cv2.resize(image, size)
        frame = av.VideoFrame.from_ndarray(
            np.asarray(cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420), np.uint8), format="yuv420p"
        )
        tick = previous_tick + ticks_per_frame if seconds is None else round(seconds * ticks_per_second)
        tick = max(tick, previous_tick + -(-ticks_per_second // 1000))  # Matroska's resolution is 1 ms
        pts, previous_tick = pts + min(tick - previous_tick, max(max_gap, ticks_per_frame)), tick
        frame.pts, frame.time_base = pts, context.time_base
        encode_frame(frame)

    try:
        try:
            yield append_frame
        finally:
            with container:
                if context.is_open:
                    encode_frame(None)
    except av.FFmpegError as error:
        raise OSError(error.errno, f"could not be written: {error.strerror}", str(path)) from None
