"""Behavior common to all commands."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from darknet_py.cli import COMMANDS


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command, cli):
    status, out, _ = cli(*command.split(), "--help")
    assert status == 0
    assert f"darknet-py {command} " in out.partition("Example")[2]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["infp"], "unknown command 'infp'; did you mean info?"),
        (["info", "gone.cfg"], "gone.cfg"),
        (["info", "a.cfg", "-mjpeg_port", "80"], "unrecognized arguments: -mjpeg_port"),
        (["info", "a.cfg", "--size", "big"], "'big' is not a size"),
    ],
)
def test_bad_input_gives_one_line_and_status_2(argv, message, cli):
    status, out, err = cli(*argv)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def run_info_command(root, stdout):
    command = [sys.executable, "-m", "darknet_py", "info", root / "cfg/yolov3.cfg"]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True)


def test_closed_pipe_exits_without_a_message(root):
    reader, writer = os.pipe()
    os.close(reader)
    result = run_info_command(root, writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_one_message(root):
    with open("/dev/full", "w") as full:
        result = run_info_command(root, full)
    assert (result.returncode, result.stderr) == (2, "error: No space left on device\n")


def test_info_reports_the_class_count_of_the_weights(cli, write_random_model, tmp_path):
    cfg, weights = write_random_model("yolov3")
    (tmp_path / "one.cfg").write_text(cfg.read_text().replace("classes=3", "classes=1").replace("=24", "=18"))
    assert "these weights fit classes=3" in cli("info", "one.cfg", weights).err


def test_torch_running_out_of_memory_is_one_message(cli, monkeypatch):
    import torch

    monkeypatch.setattr("darknet_py.cli.network.read_graph", lambda *_: torch.empty(1 << 60))
    assert cli("info", "demo").err.startswith("error: out of memory")


@pytest.mark.parametrize("argv", [["info", "m.onnx"], ["detector", "train", "a.data", "m.onnx", "demo"]])
def test_onnx_file_given_as_cfg_is_reported(cli, argv):
    Path("a.data").write_text("train=a.data")
    with open("m.onnx", "wb") as file:
        file.write(b"\x08\x0a\x12\x07pytorch")
        file.truncate(5 << 20)
    assert "m.onnx: is an ONNX model, not a cfg" in cli(*argv).err


def test_partial_replaces_only_the_same_backbone(cli, root):
    trained_weights = Path(shutil.copy(root / "weights/demo.weights", "X_best.weights"))
    for layer_count in (5, 35):
        assert "it is not a backbone" in cli("partial", "demo", "demo", trained_weights, layer_count).err
    assert trained_weights.read_bytes() == (root / "weights/demo.weights").read_bytes()
    assert [cli("partial", "demo", "demo", "demo.conv.5", 5).status for _ in range(2)] == [0, 0]


def test_diagram_does_not_overwrite_another_file_type(cli):
    Path("notes.svg").write_text("my notes")
    assert "it is not an image" in cli("info", "demo", "--plot", "notes.svg").err


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("valid", "detector valid or classifier valid"),
        ("detector tarin", "detector train"),
        ("detecter", "detector"),
        ("detector export", "export"),
        ("anchors", "detector calc_anchors"),
    ],
)
def test_the_nearest_command_is_suggested(cli, name, expected):
    assert cli(*name.split()).err == f"error: unknown command {name!r}; did you mean {expected}?\n"


def test_help_groups_commands_and_options_by_task(cli):
    groups = [group for group in cli("--help").out.split("\n\n") if group.splitlines()[0].endswith(":")]
    assert len(groups) > 3 and sum(len(group.splitlines()) - 1 for group in groups) == len(COMMANDS)
    assert "classif" not in cli("detector", "--help").out
    assert "--track" in cli("detect", "--help").out.partition("videos, cameras and streams:")[2].split("\n\n")[0]


def test_the_program_exits_without_teardown_after_its_atexit_handlers():
    """At teardown, nanobind reports the extension objects that the collector has not freed."""
    script = """
import atexit, os
import darknet_py.__main__ as program

class Leak:
    def __del__(self, write=os.write):
        write(2, b"teardown")

def main():
    atexit.register(print, "handler", end="")
    return 3

leak, program.main = Leak(), main
raise SystemExit(program.run())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (3, "handler", "")
