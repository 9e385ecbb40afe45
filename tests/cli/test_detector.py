"""Darknet's own command lines, and the formats that scripts parse."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import cv2
import pytest

import darknet_py as dn
from darknet_py.cli.scripted import is_stdin_regular_file
from darknet_py.engine import Engine

EXT_OUTPUT_PATTERN = r"\w+: \d+%\t\(left_x: [ \d-]{4}   top_y: [ \d-]{4}   width: [ \d]{4}   height: [ \d]{4}\)"


@pytest.fixture
def model_files(cli, root, demo_image):
    """DATA, CFG and WEIGHTS. The working directory also holds a.jpg and b.jpg."""
    Path("my.data").write_text(f"classes = 4\nnames = {root / 'weights/demo.names'}\ntrain = gone.txt\n")
    for name in ("a.jpg", "b.jpg"):
        shutil.copy(demo_image, name)
    return "my.data", root / "weights/demo.cfg", root / "weights/demo.weights"


@pytest.fixture
def redirect_stdin(monkeypatch):
    def redirect_to_file(text):
        Path("list.txt").write_bytes(text.encode())
        monkeypatch.setattr(sys, "stdin", open("list.txt"))  # noqa: SIM115

    return redirect_to_file


@pytest.mark.parametrize("name", ["yolov3-tiny", "yolo-fastest-1.1"])
def test_detector_test_json_matches_c(cli, shared, get_model_files, redirect_stdin, name):
    expected = json.loads((shared / f"expected/{name}.json").read_text())
    os.symlink(shared / "images", "images")
    Path("coco.data").write_text(f"classes=80\nnames={get_model_files(name)[0].with_suffix('.names')}")
    redirect_stdin("".join(record["filename"] + "\n" for record in expected))
    status, out, _ = cli("detector", "test", "coco.data", *get_model_files(name), "-ext_output", "-out", "result.json")
    results = json.loads(Path("result.json").read_text())
    assert status == 0 and out.count("left_x") == sum(len(record["objects"]) for record in expected)
    for actual, reference in zip(results, expected, strict=True):
        ranked = sorted(reference.pop("objects"), key=lambda record: -record["confidence"])
        for actual_object, reference_object in zip(actual.pop("objects"), ranked, strict=True):
            assert list(actual_object) == list(reference_object)
            # Half a pixel of the largest image, and the agreed tolerance for scores.
            assert actual_object.pop("relative_coordinates") == pytest.approx(
                reference_object.pop("relative_coordinates"), abs=6e-4
            )
            assert actual_object == pytest.approx(reference_object, abs=1e-3)
        assert actual == reference


def test_stdin_paths_get_prompts_and_keep_their_frame_ids(cli, model_files, redirect_stdin):
    redirect_stdin("\ufeffa.jpg\r\ngone.jpg\n\n'b.jpg'")
    status, out, err = cli("detector", "test", *model_files, "-dont_show", "-ext_output", "-out", "r.json")
    assert status == 2 and "gone.jpg" in err and os.path.exists("predictions.jpg")
    timing_line, *objects = out.split("Enter Image Path: ")[1].splitlines()[1:]
    assert re.fullmatch(r"a\.jpg: Predicted in [\d.]+ milli-seconds\.", timing_line) and objects
    assert all(re.fullmatch(EXT_OUTPUT_PATTERN, line) for line in objects)
    left_coordinates = [int(line.split()[3]) for line in objects]
    assert left_coordinates == sorted(left_coordinates)
    results = json.loads(Path("r.json").read_text())
    assert [(record["frame_id"], record["filename"]) for record in results] == [(1, "a.jpg"), (3, "b.jpg")]


def test_out_names_the_output_image_in_the_pjreddie_dialect(cli, model_files):
    status, out, _ = cli("detector", "test", *model_files, "a.jpg", "-out", "seen", "--dialect", "pjreddie")
    assert status == 0 and " seconds.\n" in out and os.path.exists("seen.jpg")
    assert "is an input" in cli("detect", "demo", "a.jpg", "-out", "a", "--dialect", "pjreddie").err
    assert "is an input" in cli("detector", "test", *model_files, "a.jpg", "-dont_show", "-out", "my.data").err


def test_save_labels_does_not_overwrite_ground_truth(cli, model_files, redirect_stdin):
    Path("a.txt").write_text("")
    redirect_stdin("a.jpg\nb.jpg\n")
    status, _, err = cli("detector", "test", *model_files, "-save_labels", "-dont_show")
    assert status == 2 and "a.txt: may be ground truth" in err and Path("a.txt").read_text() == ""
    assert re.fullmatch(r"(\d( [01]\.\d{4}){4}\n)+", Path("b.txt").read_text())


def test_demo_writes_video_json_and_frames(cli, model_files, demo_video):
    flags = (
        "-dont_show",
        "-ext_output",
        "-out_filename",
        "o.avi",
        "-json_file_output",
        "o.json",
        "-prefix",
        "f/p",
    )
    status, out, _ = cli("detector", "demo", *model_files, demo_video, *flags)
    assert status == 0 and out.count("Objects:") == out.count("AVG_FPS:") == len(os.listdir("f")) == 12
    assert [record["frame_id"] for record in json.loads(Path("o.json").read_text())] == list(range(1, 13))
    assert cv2.VideoCapture("o.avi").get(cv2.CAP_PROP_FRAME_COUNT) == 12


def test_a_name_or_an_export_needs_no_weights(cli, model_files, root, demo_video):
    def detect_objects(*argv):
        status, out, err = cli("detector", *argv)
        assert status == 0, err
        return re.findall(r"\w+: \d+%", out)

    expected = detect_objects("test", *model_files, "a.jpg")
    assert detect_objects("test", "my.data", "demo", "a.jpg") == expected != []
    assert detect_objects("test", "my.data", "demo", model_files[2], "a.jpg") == expected
    assert detect_objects("demo", "my.data", "demo", demo_video, "-dont_show") == detect_objects(
        "demo", *model_files, demo_video, "-dont_show"
    )
    Path("bare.data").write_text("classes = 3\n")
    assert detect_objects("test", "bare.data", root / "tests/export/yolov3-0.1.0.onnx", "a.jpg", "-thresh", 0.1)


def test_demo_can_take_every_frame_of_a_camera_and_end_with_it(cli, model_files, demo_video, monkeypatch):
    capture = cv2.VideoCapture
    monkeypatch.setattr(cv2, "VideoCapture", lambda *camera: capture(str(demo_video)))
    flags = "-c", 3, "-dont_show", "-time_limit_sec", 0, "--no-drop", "--reconnect", 0
    status, out, _ = cli("detector", "demo", *model_files, *flags)
    assert (status, out.count("Objects:")) == (0, 12)


@pytest.mark.parametrize(("dialect", "line"), [("pjreddie", "{1:6.2%}: {0}"), ("alexeyab", "{0}: {1:.4f}")])
def test_classifier_predict_prints_each_forks_lines(cli, write_random_model, demo_image, dialect, line):
    cfg, weights = write_random_model("classifier")
    Path("n.list").write_text("\n".join("abcde"))
    Path("c.data").write_text("labels = n.list\ntop = 2\n")
    argv = "classifier", "predict", "c.data", cfg, weights, demo_image, "--dialect", dialect
    predictions = dn.load(cfg, weights, "n.list", dialect=dialect).classify(demo_image, 2)
    _, out, err = cli(*argv)
    assert "Predicted in" in (err if dialect == "pjreddie" else out)  # the stream that each fork uses
    for printed, prediction in zip(out.splitlines()[-2:], predictions, strict=True):
        assert printed[:5] == line.format(prediction.name, prediction.probability)[:5] and prediction.name in printed
    assert len(cli(*argv, "-t", "3").out.splitlines()) == len(out.splitlines()) + 1


@pytest.mark.slow
def test_piped_output_is_flushed_per_image_and_the_reader_may_close(model_files):
    command = [sys.executable, "-m", "darknet_py", "detector", "test", *model_files, "--dialect", "pjreddie"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, env=os.environ | {"DISPLAY": ""}, **pipes) as process:
        process.stdin.write(b"a.jpg\n")
        assert b"a.jpg: Predicted in" in process.stdout.readline() and os.path.exists("predictions.jpg")
        process.stdout.close()
        assert process.communicate(b"b.jpg\n", timeout=60)[1].count(b"\n") == 1 and process.returncode == 141


def test_previous_output_image_in_the_list_is_skipped(cli, model_files, redirect_stdin):
    shutil.copy("a.jpg", "predictions.jpg")
    redirect_stdin("a.jpg\npredictions.jpg\nb.jpg\n")
    assert cli("detector", "test", *model_files, "-dont_show", "-out", "r.json").status == 0
    assert [record["filename"] for record in json.loads(Path("r.json").read_text())] == ["a.jpg", "b.jpg"]


def test_an_unknown_video_suffix_is_refused(cli, model_files):
    assert "does not name a video file" in cli("detector", "demo", *model_files, "a.mp4", "-out_filename", "o.xyz").err


def test_seekable_pipe_is_not_a_regular_file(monkeypatch):
    reader, writer = os.pipe()
    with open(reader) as pipe, open(writer):
        monkeypatch.setattr(pipe, "seekable", lambda: True)  # as on Windows
        monkeypatch.setattr(sys, "stdin", pipe)
        assert not is_stdin_regular_file()


def test_no_printed_time_is_less_than_the_network_took(cli, model_files, demo_video, redirect_stdin, monkeypatch):
    original_method = Engine.run_batch

    def run_with_delay(engine, images):
        time.sleep(0.01 * len(images.plans))
        return original_method(engine, images)

    monkeypatch.setattr(Engine, "run_batch", run_with_delay)
    out = cli("detector", "demo", *model_files, demo_video, "-benchmark", "-out_filename", "o.avi").out
    fps_values = [float(fps) for fps in re.findall(r"FPS:([\d.]+)", out)]
    assert len(fps_values) == 24 and max(fps_values) <= 100 and "%" not in out
    redirect_stdin("a.jpg\nb.jpg\na.jpg\n")
    times = re.findall(r"in ([\d.]+) milli", cli("detector", "test", *model_files, "-dont_show").out)
    assert len(times) == 3 and min(map(float, times)) >= 10


def test_skipclasses_hides_classes_by_id(cli, model_files):
    out = cli("detector", "test", *model_files, "a.jpg", "-dont_show", "--skip-classes=0,2-3").out
    assert {line.split(":")[0] for line in out.splitlines()[1:]} == {"square"}


def test_results_do_not_overwrite_another_file_type(cli, model_files):
    Path("truth.json").write_text('{"annotations": []}')
    assert "it is not a JSON array" in cli("detector", "test", *model_files, "a.jpg", "-out", "truth.json").err
