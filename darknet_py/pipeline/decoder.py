"""Decode a video file or stream with PyAV, or a local camera with OpenCV."""

from __future__ import annotations

import os
import re
import warnings
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

import numpy as np

from darknet_py.errors import DarknetError
from darknet_py.utils import limits
from darknet_py.utils.extras import require_package
from darknet_py.utils.opencv import cv2
from darknet_py.utils.prefetch import count_usable_cores

from .sources import Source

if TYPE_CHECKING:
    import av

_DEFAULT_FPS = 25.0
_OPEN_TIMEOUT_SECONDS, _READ_TIMEOUT_SECONDS, _FRAME_TIMEOUT_SECONDS = 30.0, 10.0, 30.0
_MAX_CONSECUTIVE_DEMUX_ERRORS = 100
_MAX_BLOCK_OVERHEAD_BYTES = 512  # Matroska's headers between two packets are shorter than this
_PLACEHOLDER_CONTENT_LENGTHS = 2**31 - 1, 2**32 - 1, 2**63 - 1  # sent by servers of endless streams
# Code points of ITU-T H.273: PQ and HLG; BT.2020 and the two variants of P3.
_BT709, _HDR_TRANSFERS, _WIDE_GAMUT_PRIMARIES = 1, (16, 18), (9, 11, 12)
# Keyed by FFmpeg's rotation, which is counterclockwise.
_ROTATIONS = {90: cv2.ROTATE_90_COUNTERCLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_CLOCKWISE}


@dataclass(frozen=True)
class DecodedFrame:
    """A frame whose color conversion is deferred, so that skipping it costs nothing more."""

    index: int  # from 0; frames lost to corruption are counted
    time: float  # seconds since the first frame, by the source's timestamps
    to_image: Callable[[], np.ndarray]  # (H, W, 3) BGR, upright


class OpenCvDecoder:
    """A local camera, which OpenCV opens by index on every operating system, or HLS over HTTPS."""

    pixel_aspect_ratio, replay_checksum = Fraction(1), None

    def __init__(self, source: Source) -> None:
        self.is_playlist, self._decoded_frame_count = source.source_type == "stream", 0
        if self.is_playlist:
            os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # quiet: FFmpeg's messages include URLs
            parameters = [cv2.CAP_PROP_READ_TIMEOUT_MSEC, round(1000 * _READ_TIMEOUT_SECONDS)]
            url = source.location.encode(errors="replace").decode()  # a surrogate crashes OpenCV
            self._capture = cv2.VideoCapture(url, cv2.CAP_FFMPEG, parameters)
        else:
            self._capture = cv2.VideoCapture(int(source.location))
            self._capture.set(cv2.CAP_PROP_BUFFERSIZE, 1)
        if not self._capture.isOpened():
            raise DarknetError("cannot be opened", str(source), hint="check that it is on, and not in use")
        self.fps = _validate_fps(self._capture.get(cv2.CAP_PROP_FPS))
        frame_count = self._capture.get(cv2.CAP_PROP_FRAME_COUNT)
        self.frame_count = int(frame_count) if self.is_playlist and 0 < frame_count < 1e9 else None
        self.is_live = self.frame_count is None

    def decode_frames(self) -> Iterator[DecodedFrame]:
        """Yield frames until the source ends or fails."""
        while (image := self._capture.read()[1]) is not None:
            index, self._decoded_frame_count = self._decoded_frame_count, self._decoded_frame_count + 1
            yield DecodedFrame(index, self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, partial(np.asarray, image))

    def describe_corruption(self) -> str | None:
        """Return the shortfall, if over a second is missing. OpenCV reports no corrupt packets."""
        if self.frame_count and self._decoded_frame_count < self.frame_count - self.fps:
            return f"it has {self._decoded_frame_count:,} of {self.frame_count:,} frames"
        return None

    def close(self) -> None:
        """Release the device or the connection."""
        self._capture.release()


class PyAvDecoder:
    """A file, pipe or URL. Corrupt packets are skipped and counted. Use it from one thread at a time."""

    def __init__(self, source: Source, thread_count: int) -> None:
        require_package("av")
        from av import VideoStream
        from av.video.reformatter import VideoReformatter

        self._name = str(source)
        self._container = container = _open_container(source)
        stream = container.streams.best("video")
        if not isinstance(stream, VideoStream) or stream.cctx is None:
            container.close()
            raise DarknetError("has no video stream in a supported codec", str(source))
        if stream.cctx.width * stream.cctx.height > limits.MAX_IMAGE_PIXELS:
            container.close()
            raise DarknetError(f"has frames past the limit of {limits.MAX_IMAGE_PIXELS:,} pixels", str(source))
        stream.cctx.options = {"max_pixels": str(limits.MAX_IMAGE_PIXELS)}
        stream.cctx.thread_type, stream.cctx.thread_count = "AUTO", min(thread_count, 16)
        self._stream, self._reformatter, self._format = stream, VideoReformatter(), container.format.name
        self._duration = self._get_stated_duration()
        self._end_time, self._corrupt_packet_count, self._lost_frame_count = 0.0, 0, 0
        self._has_skipped_bytes, self._read_error = False, ""
        self._is_http = source.location.lower().startswith(("http://", "https://"))
        self.is_playlist = self._format == "hls"
        has_size = self._format not in ("hls", "sdp") and container.size not in _PLACEHOLDER_CONTENT_LENGTHS
        has_end = self._duration or (has_size and container.size)
        self.is_live = source.source_type == "pipe" or (source.source_type == "stream" and not has_end)
        # A stream that sends only audio or corrupt data never reaches the read timeout.
        self._has_frame_timeout, self._last_frame_time = self.is_live and source.source_type == "stream", monotonic()
        # Without a duration, average_rate may be the demuxer's default and not the bitstream's rate.
        self.fps = _validate_fps(float((container.duration and stream.average_rate) or stream.guessed_rate or 0))
        self.frame_count = None if self.is_live else stream.frames or round(self._duration * self.fps) or None
        self.pixel_aspect_ratio = Fraction(1)  # of the upright image; set by the first frame
        self.replay_checksum: int | None = None  # of the first packet, if this may be a file of unstated size

    def decode_frames(self) -> Iterator[DecodedFrame]:
        """Yield every decodable frame, in presentation order."""
        index, time, time_offset, duration = -1, 0.0, None, 0.0
        for frame in self._decode_packets():
            if index < 0 and (ratio := self._stream.sample_aspect_ratio):
                self.pixel_aspect_ratio = Fraction(ratio.num, ratio.den) ** (-1 if frame.rotation % 180 == 90 else 1)
            # Raw bitstreams have no timestamps, and those of concatenated files restart.
            step = duration
            if frame.best_effort_timestamp is not None:
                timestamp = float(frame.best_effort_timestamp * self._stream.time_base)
                if time_offset is None or timestamp + time_offset <= time:
                    time_offset = time + duration - timestamp
                step = timestamp + time_offset - time
            # In an intact file, a gap between timestamps is a variable frame rate.
            if self._corrupt_packet_count or self._has_skipped_bytes:
                lost_frame_count = max(0, round(step * self.fps) - 1)
                self._lost_frame_count, index = self._lost_frame_count + lost_frame_count, index + lost_frame_count
            index, time = index + 1, time + step
            duration = float(frame.duration * self._stream.time_base) or 1 / self.fps
            yield DecodedFrame(index, time, partial(self._convert_to_image, frame))

    def describe_corruption(self) -> str | None:
        """Return what was lost, or None. Call this after `decode_frames` is exhausted."""
        losses = [f"reading failed ({self._read_error})"] if self._read_error else []
        if self._corrupt_packet_count or self._lost_frame_count:
            losses.append(f"corrupt packets: {self._corrupt_packet_count:,}; lost frames: {self._lost_frame_count:,}")
        if not self.is_live and self._end_time < self._duration - max(1, 2 / self.fps):
            losses.append(f"it ends at {self._end_time:.1f} of {self._duration:.1f} seconds")
        return "; ".join(losses) or None

    def close(self) -> None:
        """Close the file or the connection."""
        self._container.close()

    def _get_stated_duration(self) -> float:
        """Return the duration in the header, in seconds, or 0."""
        container, stream = self._container, self._stream
        if self._format == "avi":  # FFmpeg scales a truncated AVI's duration to its size
            return float(stream.frames * stream.time_base) if stream.frames < 2**30 else 0.0
        if self._format.startswith("mov") and not stream.frames:  # fragmented: it covers only the fragments read
            return 0.0
        return (container.duration or 0) / 1e6 if container.duration_estimation_method == "stream" else 0.0

    def _decode_packets(self) -> Iterator[av.VideoFrame]:
        """Yield decoded frames, and count the packets that are corrupt."""
        from av import FFmpegError

        has_keyframe = False  # a capture may start between keyframes, which is not corruption
        for packet in self._demux_packets():
            has_keyframe = has_keyframe or packet is None or packet.is_keyframe
            try:
                frames = self._stream.decode(packet)
                is_corrupt = any(frame.is_corrupt or frame.decode_error_flags for frame in frames)
            except FFmpegError:
                frames, is_corrupt = [], True
            if has_keyframe and (is_corrupt or (packet is not None and packet.is_corrupt)):
                self._corrupt_packet_count += 1
            if frames:
                yield from frames
                self._last_frame_time = monotonic()

    def _demux_packets(self) -> Iterator[av.Packet | None]:
        """Yield the video stream's packets, and then None to flush the decoder."""
        from av import FFmpegError, InvalidDataError

        error_count, position = 0, None
        may_be_file = self._is_http and not self.is_playlist and self._format != "mpjpeg"
        while error_count < _MAX_CONSECUTIVE_DEMUX_ERRORS:
            try:
                # All streams are read, since the stated duration is that of the longest.
                for packet in (packet for packet in self._container.demux() if packet.size):
                    if self._has_frame_timeout and monotonic() - self._last_frame_time > _FRAME_TIMEOUT_SECONDS:
                        self._read_error = f"no decodable frame for {_FRAME_TIMEOUT_SECONDS:g} seconds"
                        return
                    error_count, timestamp = 0, packet.dts if packet.pts is None else packet.pts
                    if timestamp is not None:
                        end_time = float((timestamp + (packet.duration or 0)) * packet.time_base)
                        self._end_time = max(self._end_time, end_time)
                    # This demuxer skips to the next intact cluster without reporting an error.
                    if self._format.startswith("matroska") and packet.pos is not None:
                        self._has_skipped_bytes |= packet.pos - (position or packet.pos) > _MAX_BLOCK_OVERHEAD_BYTES
                        size = packet.size + sum(side_data.data_size for side_data in packet.iter_sidedata())
                        position = max(position or 0, packet.pos) + size
                    if packet.stream_index == self._stream.index:
                        if may_be_file and self.replay_checksum is None:
                            self.replay_checksum = zlib.crc32(packet)
                        yield packet
                break
            except FFmpegError as error:
                self._read_error, error_count = str(error.strerror), error_count + 1
                if not isinstance(error, InvalidDataError):
                    break
        yield None

    def _convert_to_image(self, frame: av.VideoFrame) -> np.ndarray:
        """Convert a frame to an upright BGR array, with the same values as `cv2.VideoCapture`."""
        from av import FFmpegError

        try:
            image = self._reformatter.reformat(
                frame,
                format="bgr24",
                interpolation="BICUBIC",
                dst_color_trc=_BT709 if frame.color_trc in _HDR_TRANSFERS else None,
                dst_color_primaries=_BT709 if frame.color_primaries in _WIDE_GAMUT_PRIMARIES else None,
                threads=1,
            ).to_ndarray()
        except FFmpegError as error:
            message = f"cannot convert {frame.format.name} in color space {frame.colorspace}: {error.strerror}"
            raise DarknetError(message, self._name) from None
        rotation = _ROTATIONS.get(frame.rotation % 360)
        return np.ascontiguousarray(image) if rotation is None else cv2.rotate(image, rotation)


Decoder = OpenCvDecoder | PyAvDecoder


def open_decoder(source: Source, thread_count: int) -> Decoder:
    """Open the decoder for a source's type."""
    # FFmpeg does not pass `ca_file` on to a playlist's segments, so PyAV's wheel fails to verify them.
    if source.source_type == "camera" or re.match(r"(?i)https://.*\.m3u8\b", source.location):
        return OpenCvDecoder(source)
    if source.is_live:  # each additional thread adds one frame of latency
        thread_count = min(3, max(1, count_usable_cores() // 4))
    return PyAvDecoder(source, thread_count)


def _open_container(source: Source) -> av.container.InputContainer:
    """Open a source for demuxing. No error names its URL's credentials."""
    import av
    import certifi

    # sortdts makes the AVI demuxer follow the index, so frames keep their timestamps after corrupt data.
    url, timeout = f"file:{source.location}", None
    options = {"fflags": "+sortdts", "start_number_range": "100000"}
    if source.source_type == "stream":
        url, timeout = source.location, (_OPEN_TIMEOUT_SECONDS, _READ_TIMEOUT_SECONDS)
        # The wheel's TLS library looks for certificates only at Red Hat's path.
        options = {"rtsp_flags": "prefer_tcp", "ca_file": os.environ.get("SSL_CERT_FILE") or certifi.where()}
    elif source.source_type == "pipe":
        options = {"probesize": "32768"}  # the default delays the first frame until 5 MB have arrived
    # `catch_warnings` is not thread-safe, and several sources are opened at once.
    warnings.filterwarnings("ignore", category=av.error.UnusedOptionWarning, module=__name__)
    try:
        return av.open(url, "r", container_options=options, timeout=timeout)
    except av.FFmpegError as error:
        hint = "check the URL, and that the camera is on" if source.source_type == "stream" else None
        hint = "it is corrupt, or is not a video" if isinstance(error, av.InvalidDataError) else hint
        raise DarknetError(f"cannot be opened: {error.strerror}", str(source), hint=hint) from None


def _validate_fps(fps: float) -> float:
    """Replace an implausible rate by the default. Streams report 0, or their 90 kHz clock."""
    return fps if 0 < fps <= 1000 else _DEFAULT_FPS
