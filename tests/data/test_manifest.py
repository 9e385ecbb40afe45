"""The manifest of an output directory."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from darknet_py import DarknetError
from darknet_py.data.manifest import MANIFEST_NAME, OutputManifest


def test_stored_manifest_distinguishes_drawn_undrawn_and_replaced_images(tmp_path):
    names = ["a.jpg", "mine.jpg", "images/a.jpg", "labels/a.txt", "images/b.jpg", "labels/images/b.txt"]
    lines = []
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("drawn")
        lines.append("\n" + json.dumps([name, 5, (tmp_path / name).stat().st_mtime_ns]))
    (tmp_path / MANIFEST_NAME).write_text("".join(lines))
    (tmp_path / "mine.jpg").write_text("the original")
    assert [name for name in names if not OutputManifest(tmp_path).is_unchanged_output(name)] == ["mine.jpg"]
    assert OutputManifest(tmp_path).list_drawn_images() == {"a.jpg", "images/b.jpg"}


@pytest.mark.parametrize("killed_after_rename", [False, True])
def test_a_run_that_is_killed_at_the_rename_can_be_repeated(tmp_path, killed_after_rename):
    OutputManifest(tmp_path).write_file("labels/a.txt", b"first")
    script = f"""
import os, signal, sys
from darknet_py.data.manifest import OutputManifest
def replace_and_kill(source, target, replace=os.replace):
    if {killed_after_rename}:
        replace(source, target)
    os.kill(os.getpid(), signal.SIGKILL)
os.replace = replace_and_kill
OutputManifest(sys.argv[1]).write_file("labels/a.txt", b"second run")
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -signal.SIGKILL
    OutputManifest(tmp_path).write_file("labels/a.txt", b"third")
    assert (tmp_path / "labels/a.txt").read_bytes() == b"third"
    (tmp_path / "labels/a.txt").write_text("corrected by the user")
    with pytest.raises(DarknetError, match="not an unchanged result"):
        OutputManifest(tmp_path).write_file("labels/a.txt", b"fourth")


def test_detect_records_every_output_before_it_appears(cli, demo_image, demo_video, tmp_path, monkeypatch):
    def check_and_replace(source, target, replace=os.replace):
        replace(source, target)
        if Path(target).is_relative_to(tmp_path / "out"):
            name = Path(target).relative_to(tmp_path / "out").as_posix()
            recorded[name] = OutputManifest(tmp_path / "out").is_unchanged_output(name)

    recorded = {}
    monkeypatch.setattr(os, "replace", check_and_replace)
    assert (
        cli("detect", "demo", demo_image, demo_video, "--labels", "--crops", "--every", 6, "--out", "out").status == 0
    )
    assert {Path(name).suffix for name in recorded} >= {".jpg", ".mp4", ".txt", ".yaml"}
    assert all(recorded.values())
