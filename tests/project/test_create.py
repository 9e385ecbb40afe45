"""The project that `init` writes."""

import csv
import json
import resource
import shlex
import shutil
import subprocess

import cv2
import numpy as np
import pytest

import darknet_py as dn
from darknet_py.data.datafile import read_data_file
from darknet_py.data.labels import read_all_labels
from darknet_py.data.synthetic import generate_scene
from darknet_py.project import create as create_module

# pjreddie's C derives a wrong label path for each of these.
PATHS_BREAKING_C_LABEL_LOOKUP = (
    "images/strawberry.jpeg",
    "images/a.jpg.png",
    "raw/images (1).bmp",
    "more/strawberry.JPG",
)


@pytest.fixture
def detection_dataset(write_files):
    labels = {
        f"{name.rpartition('.')[0]}.txt": "0 .3 .3 .2 .3\n1 .6 .6 .5 .4\n" * 3 for name in PATHS_BREAKING_C_LABEL_LOOKUP
    }
    return write_files(dict.fromkeys(PATHS_BREAKING_C_LABEL_LOOKUP) | labels | {"classes.txt": "cat\ndog"})


@pytest.fixture
def classification_dataset(write_files):
    return write_files({f"{name}/{n}.jpg": None for name in ("cat", "bobcat") for n in range(5)}, "pets")


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


HEADS = "yolov3 yolo-new-coords gaussian region region-tree detection classifier softmax-tree connected"


@pytest.mark.parametrize("name", HEADS.split())
def test_every_head_gets_its_classes_and_keeps_the_other_weights(
    name, write_random_model, detection_dataset, classification_dataset, tmp_path
):
    cfg, weights = write_random_model(name)
    before = dn.load(cfg, weights)
    dataset = detection_dataset if before.graph.detectors else classification_dataset
    project = dn.init_project(dataset, cfg, tmp_path / "p", weights=weights)
    after = dn.load(project.cfg, project.weights)
    assert (after.graph.classes, after.header.seen, after.names) == (2, 0, project.names)
    class_layer_indices = {after.graph.find_class_layer(head).index for head in after.graph.heads}
    for index in before.get_layer_weights().keys() - class_layer_indices:
        assert all(
            np.array_equal(x, after.get_layer_weights()[index][key])
            for key, x in before.get_layer_weights()[index].items()
        )
    assert dn.check_data(project.data, picture=tmp_path / "batch.jpg").problems == []


def test_the_cfg_keeps_every_line_that_need_not_change(root, detection_dataset, tmp_path):
    text = (root / "tests/cases/region.cfg").read_text().replace("batch=2", "# mine\n batch = 2\nbatch=64")
    (tmp_path / "my.cfg").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    project = dn.init_project(detection_dataset, tmp_path / "my.cfg", tmp_path / "p", iterations=500, batch=12, size=64)
    old, new = text.split("\n"), project.cfg.read_text().split("\n")
    changed = ["batch", "subdivisions", "max_batches", "width", "height", "classes", "filters"]
    assert [line for line in old if line in new] == [line for line in new if line in old]
    assert all(line.partition("=")[0].strip() in changed for line in old if line not in new)
    assert [line for line in new if line.startswith("batch=")] == ["batch=12"]
    net = dn.read_cfg(project.cfg).net
    assert (net.width, net.max_batches, net.batch % net.subdivisions) == (64, 500, 0)
    assert net.policy == "steps" and net.burn_in < min(net.steps) <= max(net.steps) < 500


def test_new_anchors_fit_the_boxes(root, detection_dataset, tmp_path):
    project = dn.init_project(detection_dataset, root / "tests/cases/region.cfg", tmp_path / "p", anchors=True)
    assert dn.check_data(project.data).anchors.average_iou > 0.999  # there are only two sizes


def test_init_changes_no_input_and_overwrites_no_project(cli, root, detection_dataset, monkeypatch):
    before, argv = read_all_files(detection_dataset), ("init", ".", "--from", root / "tests/cases/yolov3.cfg")
    monkeypatch.chdir(detection_dataset)
    first = json.loads(cli(*argv, "--json").out)
    written = read_all_files(detection_dataset)
    assert before.items() < written.items() and first["cfg"] == "set-yolov3/set-yolov3.cfg"
    assert "exists already" in cli(*argv).err and read_all_files(detection_dataset) == written
    assert json.loads(cli(*argv, "--out", "second", "--json").out)["images"] == first["images"]


@pytest.mark.parametrize("existing", [False, True])
def test_an_interrupted_init_leaves_nothing(root, detection_dataset, tmp_path, monkeypatch, existing):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(create_module, "write_dataset", raise_interrupt)
    if existing:
        (tmp_path / "p").mkdir()
    with pytest.raises(KeyboardInterrupt):
        dn.init_project(detection_dataset, root / "tests/cases/yolov3.cfg", tmp_path / "p")
    assert (tmp_path / "p").exists() == existing and not list(tmp_path.glob("p/*"))


def test_a_copied_project_can_move_and_outlives_its_source(root, detection_dataset, tmp_path):
    dn.init_project(detection_dataset, root / "tests/cases/yolov3.cfg", tmp_path / "p", copy=True)
    shutil.rmtree(detection_dataset)
    data = read_data_file((tmp_path / "p").rename(tmp_path / "moved") / "p.data")
    assert [len(rows) for rows in read_all_labels(data.read_images("train") + data.read_images("valid"), 2)] == [6] * 4


@pytest.mark.parametrize("name", ["yolov3", "classifier"])
def test_the_printed_command_trains(cli, name, write_random_model, detection_dataset, classification_dataset, tmp_path):
    cfg, weights = write_random_model(name)
    dataset = detection_dataset if name == "yolov3" else classification_dataset
    result = cli(
        "init",
        dataset,
        "--from",
        cfg,
        "--weights",
        weights,
        "--out",
        "my run",
        "--iterations",
        2,
        "--batch",
        2,
    )
    assert cli(*shlex.split(result.out.splitlines()[-1])[1:]).status == 0
    assert dn.load("my run/my_run.cfg", "my run/backup/my_run_final.weights").header.seen == 4


def test_the_project_trains_in_c(debian, write_random_model, detection_dataset, tmp_path):
    cfg, weights = write_random_model("yolov3")
    dn.init_project(detection_dataset, cfg, tmp_path / "raw images", weights=weights, iterations=1, batch=64)
    result = subprocess.run(
        ["darknet", "detector", "train", "Raw_Images.data", "Raw_Images.cfg", "Raw_Images-start.weights"],
        cwd=tmp_path / "raw images",
        capture_output=True,
        text=True,
        timeout=60,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30)),
    )
    assert "Couldn't open" not in result.stderr  # a missing label file
    assert (
        dn.load(
            *(tmp_path / f"raw images/{name}" for name in ("Raw_Images.cfg", "backup/Raw_Images_final.weights"))
        ).header.seen
        == 64
    )


@pytest.mark.slow
def test_real_voc_xml_matches_the_datasets_darknet_labels(shared, root, tmp_path):
    project = dn.init_project(shared / "bccd", root / "cfg/yolov3-tiny.cfg", tmp_path / "p")
    assert (project.format, project.images) == ("voc", {"train": 205, "valid": 87, "test": 72})
    actual, reference = (
        read_data_file(path).read_images("train") for path in (project.data, shared / "bccd/bccd.data")
    )
    actual, reference = (np.vstack(read_all_labels(images, 3)) for images in (actual, reference))
    assert actual == pytest.approx(reference, abs=2e-6)  # both have six decimals


@pytest.mark.parametrize(("name", "fitting"), [("yolov3", "letterbox"), ("yolo-ciou", "stretch")])
def test_the_cfg_records_the_fitting_for_every_fork(root, detection_dataset, tmp_path, name, fitting):
    project = dn.init_project(detection_dataset, root / f"tests/cases/{name}.cfg", tmp_path / "p")
    assert f"\nletter_box={int(fitting == 'letterbox')}\n" in project.cfg.read_text()
    assert {dn.read_cfg(project.cfg, dialect).fitting for dialect in (None, "pjreddie", "alexeyab")} == {fitting}


def test_the_official_yolov3_tiny_gets_the_mask_that_it_was_trained_with(get_model_files, detection_dataset, tmp_path):
    cfg, _ = get_model_files("yolov3-tiny")
    assert dn.read_cfg(cfg).detectors[1].mask == (0, 1, 2)
    project = dn.init_project(detection_dataset, cfg, tmp_path / "p")
    head = dn.read_cfg(project.cfg).detectors[1]
    assert [head.anchors[index] for index in head.mask] == [(23, 27), (37, 58), (81, 82)]
    assert len(head.anchors) == 5  # the smallest boxes would be assigned to an anchor in no mask


def test_learning_rate_cap_scales_with_object_count_and_is_idempotent(write_files, tmp_path):
    directory = write_files(
        dict.fromkeys(["a.jpg", "b.jpg"]) | dict.fromkeys(["a.txt", "b.txt"], "0 .5 .5 .1 .1\n" * 100)
    )
    first = dn.init_project(directory, "demo", tmp_path / "p")
    second = dn.init_project(directory, first.cfg, tmp_path / "q")
    assert [dn.read_cfg(project.cfg).net.learning_rate for project in (first, second)] == [0.0002] * 2


@pytest.mark.slow
def test_a_short_run_on_crowded_images_does_not_diverge(write_files, tmp_path):
    """Each image has about 110 objects. At the cfg's learning rate this diverges within 20 iterations."""
    rng, files = np.random.default_rng(0), {}
    for n in range(8):
        tiles, labels = zip(*(generate_scene(rng, (32, 32)) for _ in range(36)))
        image = np.vstack([np.hstack(tiles[row : row + 6]) for row in range(0, 36, 6)])
        files[f"{n}.jpg"] = cv2.imencode(".jpg", image)[1].tobytes()
        files[f"{n}.txt"] = "".join(
            f"{label} {(x + cell % 6) / 6} {(y + cell // 6) / 6} {w / 6} {h / 6}\n"
            for cell, rows in enumerate(labels)
            for x, y, w, h, label in rows
        )
    project = dn.init_project(write_files(files), "demo", tmp_path / "p", iterations=30, batch=4)
    dn.train(project.data, project.cfg, project.weights)
    with open(next(tmp_path.glob("p/backup/*.csv"))) as log:
        losses = [float(row["loss"]) for row in csv.DictReader(log)]
    assert max(losses[-5:]) < 2 * max(losses[:2])


def test_a_chosen_fitting_is_recorded_and_kept_in_the_next_round(root, detection_dataset, tmp_path):
    first = dn.init_project(detection_dataset, root / "tests/cases/yolov3.cfg", tmp_path / "p", fitting="stretch")
    second = dn.init_project(detection_dataset, first.cfg, tmp_path / "q")
    assert dn.read_cfg(first.cfg).fitting == dn.read_cfg(second.cfg).fitting == "stretch"
    first.cfg.write_text(first.cfg.read_text().replace("[net]", "[net]\nmosaic=1"))
    with pytest.raises(dn.DarknetError, match="set mosaic=0"):
        dn.init_project(detection_dataset, first.cfg, tmp_path / "r", fitting="letterbox")
