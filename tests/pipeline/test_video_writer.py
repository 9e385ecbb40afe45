"""Writing video files."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

import darknet_py as dn
from darknet_py.data import manifest
from darknet_py.pipeline.video_writer import write_video


@contextmanager
def limit_file_size(size):
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


@pytest.mark.parametrize("suffix", [".mp4", ".avi", ".mkv", ".webm"])
def test_a_video_keeps_its_frames_their_order_and_its_rate(run_detection, demo_video, decode_video, suffix):
    unusual_path = shutil.copy(demo_video, os.fsdecode(b"12:30 \xe9%d.avi"))
    results = run_detection(unusual_path, f"out{suffix}")
    frames, fps = decode_video(f"out{suffix}")
    assert [result.frame for result in results] == list(range(1, 13)) and (len(frames), fps) == (12, 12.5)
    for frame, result in zip(frames, results):
        drawn = dn.draw_detections(result.pixels, result.found)
        errors = [cv2.absdiff(frame, image).mean() for image in (drawn, result.pixels, np.roll(drawn, 2, 1))]
        assert np.argmin(errors) == 0


def test_an_interrupt_keeps_a_partial_video_unless_a_complete_one_exists(
    model, run_detection, demo_video, decode_video
):
    def interrupt_run():
        results = dn.detect_sources(model, demo_video, "out", stream=True)
        next(results)
        with pytest.raises(KeyboardInterrupt):
            results.throw(KeyboardInterrupt)
        assert sorted(os.listdir("out")) == [manifest.MANIFEST_NAME, "clip.mp4"]
        return len(decode_video("out/clip.mp4")[0])

    assert 0 < interrupt_run() < 12
    run_detection(demo_video, "out")
    assert interrupt_run() == 12


@pytest.mark.parametrize("out", ["out/v.mp4", "out/v.avi", "out/v.mkv", "out/a.png"])
def test_a_full_disk_is_an_error_that_leaves_the_earlier_file(run_detection, demo_video, out):
    source = "in/a.jpg" if out.endswith(".png") else demo_video
    run_detection(source, out)
    expected = Path(out).read_bytes()
    with pytest.raises(OSError, match=out), limit_file_size(len(expected) // 2):
        run_detection(source, out)
    assert Path(out).read_bytes() == expected and len(os.listdir("out")) == 1


@pytest.mark.parametrize("suffix", [".mp4", ".avi", ".mkv", ".webm"])
def test_a_live_recording_plays_after_the_disk_fills(decode_video, tmp_path, suffix):
    path, images = tmp_path / f"a{suffix}", np.random.default_rng(0).integers(0, 256, (500, 48, 64, 3), np.uint8)
    with pytest.raises(OSError, match=path.name), limit_file_size(100_000), write_video(path, 25, True) as append:
        for image in images:
            append(image)
    assert len(decode_video(path)[0]) >= 12


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".avi", ".mkv", ".webm"])
def test_an_unfinalized_live_recording_lacks_at_most_the_last_fragment(decode_video, tmp_path, suffix):
    with write_video(tmp_path / f"a{suffix}", 10, live=True) as append:
        for level in range(30):
            append(np.full((48, 64, 3), level, np.uint8))
        snapshot_path = shutil.copy(tmp_path / f"a{suffix}", tmp_path / f"snapshot{suffix}")
    assert len(decode_video(snapshot_path)[0]) >= 30 - 6


@pytest.mark.parametrize(("rotation", "expected"), [(0, Fraction(2)), (90, Fraction(1, 2))])
@pytest.mark.parametrize("out", ["out.mp4", "out.avi", "out.webm"])
def test_the_pixel_aspect_ratio_is_preserved(run_detection, encode_video, out, rotation, expected):
    run_detection(encode_video("in.mp4", range(2), rotation=rotation, sample_aspect_ratio=Fraction(2)), out)
    with av.open(out) as container:
        assert container.streams.video[0].sample_aspect_ratio == expected


@pytest.mark.parametrize("out", ["out.mp4", "out.mkv"])
def test_a_variable_frame_rate_is_preserved(run_detection, encode_video, out):
    results = run_detection(encode_video("in.mp4", [0, 1, 2, 50, 51]), out)
    expected = pytest.approx([0, 0.1, 0.2, 5, 5.1], abs=1e-3)
    assert [result.frame for result in results] == [1, 2, 3, 4, 5] and [result.time for result in results] == expected
    with av.open(out) as container:
        assert [frame.time for frame in container.decode(video=0)] == expected


@pytest.mark.parametrize("fps", [200 / 3, 30000 / 1001, 120000 / 1001, 0.4])
def test_any_fps_and_odd_sizes_can_be_written(decode_video, tmp_path, fps):
    color = np.full((33, 47, 3), (200, 120, 40), np.uint8)
    with write_video(tmp_path / "a.mp4", fps) as append:
        for _ in range(3):
            append(color)
    frames, actual_fps = decode_video(tmp_path / "a.mp4")
    assert len(frames) == 3 and actual_fps == pytest.approx(fps, rel=1e-4)
    assert frames[0].shape == (32, 46, 3) and frames[0][9, 9].tolist() == pytest.approx(color[0, 0], abs=6)


def test_a_video_is_h264_with_its_index_first(run_detection, demo_video):
    run_detection(demo_video, "out.mp4")
    data = Path("out.mp4").read_bytes()
    assert data.index(b"moov") < data.index(b"avcC") < data.index(b"mdat")
    assert data[data.index(b"avcC") + 5] in (66, 77, 100)  # the profiles that browsers decode


def test_every_third_frame_keeps_its_number_and_time_and_the_video_its_length(run_detection, demo_video, decode_video):
    expected, results = run_detection(demo_video), run_detection(demo_video, "out.avi", every=3)
    assert [(result.frame, result.time) for result in results] == [
        (n + 1, pytest.approx(n / 12.5)) for n in (0, 3, 6, 9)
    ]
    for result in results[::-1]:
        assert np.array_equal(result.pixels, expected[result.frame - 1].pixels)
    frames, fps = decode_video("out.avi")
    assert len(frames) / fps == pytest.approx(12 / 12.5, rel=1e-3)


@pytest.mark.parametrize(("out", "file_type"), [("a.mp4", "a video"), ("a.png", "an image")])
def test_an_output_file_of_another_type_is_not_replaced(run_detection, demo_video, out, file_type):
    Path(out).write_text("notes")
    with pytest.raises(dn.DarknetError, match=f"is not {file_type}"):
        run_detection(demo_video if file_type == "a video" else "in/a.jpg", out)
    assert Path(out).read_text() == "notes"


@pytest.mark.slow
def test_sigterm_to_the_process_group_leaves_valid_json_and_a_playable_video(demo_image, decode_video, tmp_path):
    image = cv2.resize(cv2.imread(str(demo_image)), (160, 120))
    with write_video(tmp_path / "long.avi", 25) as append:
        for _ in range(3000):
            append(image)
    command = [sys.executable, "-m", "darknet_py", "detect", "demo", "long.avi", "--json"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True) as process:
        start = b"".join(process.stdout.readline() for _ in range(30))
        os.killpg(process.pid, signal.SIGTERM)
        record_count = len(json.loads(start + process.stdout.read()))
    assert process.returncode == 143 and 30 <= record_count < 3000
    assert sorted(os.listdir(tmp_path / "predictions")) == [manifest.MANIFEST_NAME, "long.mp4"]
    assert len(decode_video(tmp_path / "predictions/long.mp4")[0]) in (record_count, record_count + 1)
