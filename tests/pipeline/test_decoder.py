"""Decoding of intact and corrupt video files."""

import json
import os
import shutil
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

import darknet_py as dn
from darknet_py.pipeline.sources import parse_source
from darknet_py.pipeline.video import read_video


def read_frames(path, thread_count=1):
    with read_video(parse_source(path), thread_count=thread_count) as video:
        return list(video.frames), video.error


def zero_middle_of_file(path):
    data = bytearray(Path(path).read_bytes())
    start, length = len(data) // 2, len(data) // 12
    data[start : start + length] = bytes(length)
    Path(path).write_bytes(data)


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"rotation": 90},
        {"rotation": 180, "pix_fmt": "yuvj420p"},
        {"rotation": -90, "colorspace": 1},
        {"pix_fmt": "yuv420p10le", "width": 94},
    ],
)
def test_pixels_and_timestamps_equal_opencvs(encode_video, tmp_path, attributes):
    path = encode_video(tmp_path / "a.mp4", range(6), **attributes)
    capture, (frames, error) = cv2.VideoCapture(str(path)), read_frames(path)
    assert len(frames) == 6 and error is None
    for frame in frames:
        assert np.array_equal(frame.image, capture.read()[1]) and frame.image.flags.c_contiguous
        assert frame.time == pytest.approx(capture.get(cv2.CAP_PROP_POS_MSEC) / 1000)


@pytest.mark.slow
def test_hdr_is_tone_mapped_as_by_opencv(encode_video, tmp_path):
    hlg_bt2020 = {"pix_fmt": "yuv420p10le", "colorspace": 9, "color_primaries": 9, "color_trc": 18}
    path = encode_video(tmp_path / "a.mp4", range(3), **hlg_bt2020)
    actual, expected = read_frames(path)[0][0].image, cv2.VideoCapture(str(path)).read()[1]
    assert cv2.absdiff(actual, expected).max() <= 1


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.flv", "a.asf", "a.avi", "a.264"])
def test_an_intact_file_has_every_frame_and_no_error(encode_video, tmp_path, name):
    frames, error = read_frames(encode_video(tmp_path / name, range(12)), 2)
    assert [(frame.frame_number, frame.time) for frame in frames] == [(i + 1, pytest.approx(i / 10)) for i in range(12)]
    assert error is None


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_long_run_of_audio_packets_does_not_end_the_video(tmp_path, name):
    with av.open(tmp_path / name, "w") as container:
        video = container.add_stream("mpeg4", 10, width=32, height=32)
        audio = container.add_stream("aac", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        for index in range(4500):  # OpenCV gives up after 4,096 packets of other streams
            silence.pts = 1024 * index
            container.mux(audio.encode(silence))
            if index in (0, 1, 4400):
                frame = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))
                frame.pts = round(index * 1.28)
                container.mux(video.encode(frame))
    frames, error = read_frames(tmp_path / name)
    assert [frame.frame_number for frame in frames] == [1, 2, 3] and error is None


@pytest.mark.parametrize("thread_count", [1, 2])
@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.ts", "libx264"), ("a.avi", "mpeg4"), ("a.webm", "libvpx")],
)
def test_frames_after_corrupt_data_keep_their_numbers(encode_video, tmp_path, name, codec, thread_count):
    path = encode_video(tmp_path / name, codec=codec)
    expected = read_frames(path)[0][-1]
    zero_middle_of_file(path)
    frames, error = read_frames(path, thread_count)
    assert frames[-1][:2] == (40, pytest.approx(3.9)) and np.array_equal(frames[-1].image, expected.image)
    assert len(frames) < 40 and f"lost frames: {40 - len(frames)}" in str(error)


@pytest.mark.parametrize("name", ["a.avi", "a.mkv", "a.mp4"])
def test_a_truncated_file_is_an_error(encode_video, tmp_path, name):
    path = encode_video(tmp_path / name, options={"movflags": "faststart"} if name == "a.mp4" else None)
    os.truncate(path, path.stat().st_size // 2)
    frames, error = read_frames(path)
    assert 10 < len(frames) < 30 and "of 4.0 seconds" in str(error)


def test_a_capture_that_starts_between_keyframes_is_intact(encode_video, tmp_path):
    path = encode_video(tmp_path / "a.ts")
    path.write_bytes(path.read_bytes()[188 * 40 :])
    frames, error = read_frames(path)
    assert 25 <= len(frames) < 40 and error is None


def test_concatenated_files_have_increasing_timestamps(encode_video, tmp_path):
    path = encode_video(tmp_path / "a.ts", range(5))
    path.write_bytes(path.read_bytes() * 2)
    assert [frame.time for frame in read_frames(path)[0]] == pytest.approx(np.arange(10) / 10)


def test_corruption_sets_the_exit_status_after_all_results_are_saved(cli, run_detection, encode_video, decode_video):
    zero_middle_of_file(encode_video("a.mp4"))
    status, stdout, stderr = cli("detect", "demo", "a.mp4", "--json", "--out", "out.mp4")
    records = json.loads(stdout)
    assert status == 2 and "a.mp4: is corrupt or truncated: corrupt packets" in stderr
    assert records[-1]["frame"] == 40 and len(decode_video("out.mp4")[0]) == len(records)


def test_numbered_images_are_a_video(run_detection):
    for frame_number in 100, 101, 102:
        shutil.copy("in/a.jpg", f"in/f{frame_number:04}.jpg")
    assert [result.frame for result in run_detection("in/f%04d.jpg", "out")] == [1, 2, 3]
    with pytest.raises(dn.DarknetError, match=r"g%04d\.jpg: .*(cannot be opened|no frame)"):
        run_detection("in/g%04d.jpg")
