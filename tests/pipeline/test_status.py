"""The progress bar and the status lines, in a pseudo-terminal."""

import json
import os
import pty
import re
import termios
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout, suppress
from types import SimpleNamespace

import pytest

from darknet_py.cli import main
from darknet_py.pipeline import status
from darknet_py.pipeline.sources import parse_source

pytestmark = pytest.mark.usefixtures("run_detection")  # for its working directory


def capture_terminal(function, redirects_stdout=True):
    """Call `function` with stderr, and optionally stdout, on an 80-column terminal. Return what it received."""

    def read_all():
        chunks = []
        with suppress(OSError):  # Linux reports the end as EIO
            while chunk := os.read(master_fd, 65536):
                chunks.append(chunk)
        return b"".join(chunks).decode()

    master_fd, slave_fd = pty.openpty()
    termios.tcsetwinsize(slave_fd, (24, 80))
    with ThreadPoolExecutor(1) as pool:
        output = pool.submit(read_all)
        with open(slave_fd, "w", 1, "utf-8") as terminal, redirect_stderr(terminal):
            if redirects_stdout:
                with redirect_stdout(terminal):
                    function()
            else:
                function()
    os.close(master_fd)
    return output.result()


def run_in_terminal(video_path, *options, redirects_stdout=True):
    return capture_terminal(lambda: main(["detect", "demo", str(video_path), "--no-draw", *options]), redirects_stdout)


def test_a_bar_replaces_the_objects_only_in_a_terminal(demo_video, capsys):
    terminal_text = run_in_terminal(demo_video)
    assert "0/12" in terminal_text and "frame 1" not in terminal_text
    run_in_terminal(demo_video, redirects_stdout=False)
    piped_text = capsys.readouterr().out
    assert re.findall(r"clip.avi: frame (\d+)\n", piped_text) == list(map(str, range(1, 13))) and "\r" not in piped_text
    assert re.search(rf"clip.avi: 12 frames, .*detections:.* {piped_text.count('circle:')} circle", terminal_text)


def test_requested_records_are_printed_in_a_terminal(demo_video):
    assert "clip.avi: frame 12" in run_in_terminal(demo_video, "--boxes")
    terminal_text = run_in_terminal(demo_video, "--json")
    assert len(json.loads(terminal_text[terminal_text.index("[") :])) == 12


def test_a_status_line_has_the_rate_the_dropped_frames_and_the_lag(monkeypatch):
    def show_status():
        live_status = status.LiveStatus(parse_source("rtsp://admin:SECRET@127.0.0.1/a/long/path/live"))
        for clock.seconds in 0.25, 0.5, 0.75, 1.0:
            live_status.record_result(result, clock.seconds - 0.125, dropped_frame_count=1234)
        for clock.seconds in 1.0, 8.0:
            live_status.refresh()
        live_status.close()

    clock, result = SimpleNamespace(seconds=0.0), SimpleNamespace(found=[SimpleNamespace(name="car")] * 3)
    monkeypatch.setattr(status, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    terminal_text = capture_terminal(show_status)
    assert "…27.0.0.1/a/long/path/live   4.0 frames/s, 1,234 dropped, lag 0.12 s, 3 objects"[:79] in terminal_text
    assert "no frame for 7 s" in terminal_text and "SECRET" not in terminal_text
    assert "live: 4 frames, 0.5 frames/s, 1,234 dropped; detections: 12 car" in terminal_text
