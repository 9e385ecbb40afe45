"""`detect` and `classify`."""

import csv
import io
import json
import os
import queue
import shutil
import threading
from pathlib import Path

import pytest

import darknet_py as dn

SPECIAL_CHARACTER_NAMES = ['say "hi", ok', "=1+1", "ü,\\", "<b>&amp;"]


def test_one_image_is_annotated_and_the_output_is_not_a_later_input(cli, demo_image):
    shutil.copy(demo_image, "a.jpg")
    status, out, _ = cli("detect", "demo", "a.jpg")
    expected = {f"{detection.name}: {detection.confidence:.0%}" for detection in dn.load("demo").detect(demo_image)}
    assert status == 0 and out.startswith("a.jpg: Predicted in") and set(out.splitlines()[1:]) == expected
    annotated_bytes = Path("predictions.jpg").read_bytes()
    for _ in range(2):
        assert [record["source"] for record in json.loads(cli("detect", "demo", ".", "--json").out)] == ["./a.jpg"]
    assert (
        cli("detect", "demo", "predictions.jpg").status == 2 and Path("predictions.jpg").read_bytes() == annotated_bytes
    )


def test_official_tiny_model_matches_c(cli, shared, get_model_files):
    status, out, _ = cli(
        "detect", *get_model_files("yolov3-tiny"), shared / "images", "--dialect", "alexeyab", "--json"
    )
    expected = json.loads((shared / "expected/yolov3-tiny.json").read_text())
    assert status == 0 and len(json.loads(out)) == len(expected)
    for actual in json.loads(out):
        (reference,) = (record for record in expected if actual["source"].endswith(record["filename"]))
        ranked = sorted(reference["objects"], key=lambda record: -record["confidence"])
        for actual_object, reference_object in zip(actual["objects"], ranked, strict=True):
            x, y, w, h = reference_object["relative_coordinates"].values()
            box_xyxy = [(x - w / 2), (y - h / 2), (x + w / 2), (y + h / 2)]
            expected_xyxy = [
                coordinate * dimension
                for coordinate, dimension in zip(box_xyxy, [actual["width"], actual["height"]] * 2)
            ]
            assert (actual_object["name"], actual_object["confidence"]) == (
                reference_object["name"],
                pytest.approx(reference_object["confidence"], abs=1e-3),
            )
            assert [actual_object[key] for key in ("left", "top", "right", "bottom")] == pytest.approx(
                expected_xyxy, abs=0.5
            )


def test_names_stay_text_in_json_and_csv(cli, demo_image):
    Path("odd.names").write_text("\n".join(SPECIAL_CHARACTER_NAMES), "utf-8")
    shutil.copy(demo_image, '=a,"b".jpg')
    argv = "detect", "demo", '=a,"b".jpg', "--names", "odd.names", "--no-draw"
    (result,) = json.loads(cli(*argv, "--json").out)
    assert {record["name"] for record in result["objects"]} == set(SPECIAL_CHARACTER_NAMES)
    rows = list(csv.DictReader(io.StringIO(cli(*argv, "--csv").out)))
    assert {row["name"] for row in rows} == {*SPECIAL_CHARACTER_NAMES, "'=1+1"} - {"=1+1"}
    assert {row["source"] for row in rows} == {'\'=a,"b".jpg'}
    assert sorted(os.listdir()) == ['=a,"b".jpg', "odd.names"]


def test_classes_filter_by_name_or_id(cli, demo_image):
    (result,) = json.loads(cli("detect", "demo", demo_image, "--classes", "star, 0", "--json").out)
    assert {record["name"] for record in result["objects"]} == {"circle", "star"}
    assert "did you mean star?" in cli("detect", "demo", demo_image, "--classes", "stars").err


def test_per_class_thresholds_and_class_agnostic_nms(cli, demo_image):
    def detect_names(*argv):
        (result,) = json.loads(cli("detect", "demo", demo_image, "--no-draw", "--json", *argv).out)
        return [record["name"] for record in result["objects"]]

    assert set(detect_names("--thresh", 1, "--class-thresh", "star=0.5", "--class-thresh", "0=0.5")) == {
        "star",
        "circle",
    }
    assert "star" not in detect_names("--class-thresh", "star=1") != []
    low_threshold_options = "--thresh", 0.0001, "--nms", 0.1
    assert len(detect_names(*low_threshold_options, "--agnostic")) < len(detect_names(*low_threshold_options))
    for thresholds in ("star=0.5,0=0.5", "star,circle=0.5"):
        assert set(detect_names("--thresh", 1, "--class-thresh", thresholds)) == {"star", "circle"}
    assert "such as CLASS=VALUE" in cli("detect", "demo", demo_image, "--class-thresh", "star=0=0.1").err


def test_the_first_line_names_the_device_and_both_spellings_set_the_fitting(cli, demo_image):
    for option in "--fitting", "--fit":
        first = cli("detect", "demo", demo_image, "--device", "cpu", option, "stretch").err.splitlines()[0]
        assert "the CPU" in first and "stretch" in first


def test_csv_has_a_row_with_its_time_for_a_frame_without_objects(cli, demo_video):
    out = cli("detect", "demo", demo_video, "--thresh", 1, "--every", 5, "--no-draw", "--csv").out
    rows = [(row["frame"], row["time"], row["name"]) for row in csv.DictReader(io.StringIO(out))]
    assert rows == [("1", "0.0", ""), ("6", "0.4", ""), ("11", "0.8", "")]


def test_csv_is_utf8_whatever_the_files_name_and_the_consoles_code_page(cli, demo_image, monkeypatch):
    shutil.copy(demo_image, name := os.fsdecode(b"caf\xe9 " + "犬.jpg".encode()))
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert cli("detect", "demo", name, "--csv").status == 0
    rows = csv.DictReader(io.StringIO(out.buffer.getvalue().decode()))
    assert {row["source"] for row in rows} == {"caf\\xe9 犬.jpg"}


def test_piped_path_is_processed_before_the_next_is_written(cli, demo_image, monkeypatch):
    read_fd, write_fd = os.pipe()
    output_queue, received_outputs = queue.Queue(), []

    def write_paths():
        with open(write_fd, "w") as pipe:
            for lines in f"{demo_image}\n\n", f"missing.jpg\n{demo_image}\n":
                print(end=lines, file=pipe, flush=True)
                received_outputs.append(output_queue.get(timeout=20))

    monkeypatch.setattr("darknet_py.cli.detect.print_above_progress_bar", lambda *lines: output_queue.put(lines))
    with open(read_fd) as pipe:
        monkeypatch.setattr("sys.stdin", pipe)
        threading.Thread(target=write_paths).start()
        status, _, err = cli("detect", "demo", "--no-draw")
    assert len(received_outputs) == 2 and status == 2 and "missing.jpg" in err


def test_unreadable_files_are_reported_and_the_others_are_processed(cli, demo_image, demo_video):
    os.mkdir("in")
    for name in ("a.jpg", "c.mp4"):
        Path("in", name).write_text("not an image")
    os.symlink("gone", "in/e.png")
    shutil.copy(demo_image, "in/b.jpg")
    shutil.copy(demo_video, "in/d.avi")
    status, out, err = cli("detect", "demo", "in", "--json")
    assert status == 2 and all(name in err for name in ("a.jpg", "c.mp4", "e.png", "3 of the inputs"))
    assert [record["frame"] for record in json.loads(out)] == [None, *range(1, 13)]
    assert sorted(path.name for path in Path("predictions").glob("[!.]*")) == ["b.jpg", "d.mp4"]


def test_size_and_tiles_reach_the_model(cli, demo_image):
    (result,) = json.loads(cli("detect", "demo", demo_image, "--size", "256x128", "--tile", "300", "--json").out)
    expected = dn.detect_tiled(dn.load("demo", size=(256, 128)), demo_image, tile=300)
    assert [record["left"] for record in result["objects"]] == pytest.approx(expected.xyxy[:, 0], abs=0.02)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--out", "x.mp4"], "cannot hold the result"),
        (["--out", "x.json"], "--json"),
        (["--out", "x.jpg", "--crops"], "need an output directory"),
        (["--every", "2"], "only images"),
        (["--json", "--csv"], "choose one"),
        (["-out", "x", "--json"], "two dashes"),
        (["-fulscreen"], "-fulscreen"),
        (["--show"], "cannot open a window"),
    ],
)
def test_wrong_options_are_explained_and_nothing_is_written(cli, demo_image, monkeypatch, argv, message):
    monkeypatch.setattr("darknet_py.pipeline.window._get_unavailable_reason", lambda: "no display")
    status, _, err = cli("detect", "demo", demo_image, *argv)
    assert status == 2 and message in err and not os.listdir()


def test_missing_model_or_weights_argument_is_reported(cli, root, demo_image):
    for argv in [demo_image], [root / "weights/demo.cfg", demo_image], [root / "weights/demo.weights", "."]:
        assert "a .cfg and its .weights" in cli("detect", *argv).err
    assert "did you mean demo?" in cli("detect", "demmo", demo_image).err


def test_hier_sets_the_word_tree_depth(cli, write_random_model, demo_image):
    argv = "detect", *write_random_model("region-tree"), demo_image, "--json", "-thresh", "0.01", "-hier"
    shallow, deep = (
        {record["class_id"] for record in json.loads(cli(*argv, hier).out)[0]["objects"]} for hier in (1, 0)
    )
    assert shallow <= {0, 1} and deep - {0, 1} and not deep & {0, 2}  # roots; then only leaves


def test_classify_ranks_the_classes_of_each_image(cli, write_random_model, demo_image):
    files = write_random_model("classifier")
    results = json.loads(cli("classify", *files, demo_image, demo_image, "--top", "2", "--json").out)
    expected = [prediction.class_id for prediction in dn.load(*files).classify(demo_image, 2)]
    assert [[record["class_id"] for record in result["classes"]] for result in results] == [expected] * 2
    assert "use classify" in cli("detect", *files, demo_image).err


def test_graph_diagram_has_every_edge_and_escapes_names(cli, root):
    pytest.importorskip("pygraphviz")
    from xml.etree import ElementTree

    cfg = shutil.copy(root / "tests/cases/yolov3.cfg", '<i>"\\N.cfg')
    Path(cfg).with_suffix(".names").write_text("\n".join(SPECIAL_CHARACTER_NAMES[1:]), "utf-8")
    assert cli("info", cfg, "--plot", "net.svg").status == 0
    svg = ElementTree.parse("net.svg")
    texts = [element.text for element in svg.findall(".//{*}text")]
    assert texts[:3:2] == [cfg, ", ".join(SPECIAL_CHARACTER_NAMES[1:])]
    layers = dn.read_cfg(cfg).layers
    edges = sorted(element.text for element in svg.findall(".//{*}g[@class='edge']/{*}title"))
    assert edges == sorted(f"{source}->{layer.index}" for layer in layers for source in layer.inputs)
    assert all(any(str(layer.shape) in text for text in texts) for layer in layers)


@pytest.mark.parametrize(
    ("command", "suffix"),
    [("detect demo --out", "jpg"), ("detect demo -out", "jpg"), ("detector demo a.data demo -out_filename", "avi")],
)
def test_an_expanded_wildcard_after_an_output_option_overwrites_nothing(cli, demo_image, demo_video, command, suffix):
    Path("a.data").write_text("classes=4")
    source = demo_image if suffix == "jpg" else demo_video
    paths = [shutil.copy(source, f"p{index}.{suffix}") for index in (1, 2)]
    status, _, err = cli(*command.split(), *paths)
    assert status == 2 and "expanded wildcard" in err
    assert Path(paths[0]).read_bytes() == source.read_bytes()
    assert cli(*f"{command}={paths[0]}".split(), paths[1], "-dont_show" if suffix == "avi" else "-nogpu").status == 0
    assert Path(paths[0]).read_bytes() != source.read_bytes()
