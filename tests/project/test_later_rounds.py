"""Incremental projects: changed classes, merged datasets and transferred weights."""

import json

import numpy as np
import pytest
import torch

import darknet_py as dn
from darknet_py.data.datafile import read_data_file
from darknet_py.inference.decode import decode_heads

LABEL_LINES = ["0 .2 .2 .2 .2", "1 .5 .5 .2 .2", "2 .8 .8 .2 .2"]
EXPECTED_BOXES = (10, 10, 30, 30), (40, 40, 60, 60), (70, 70, 90, 90)


@pytest.fixture
def write_labeled_dataset(write_files):
    """Write a dataset of two images, each with one box of each class in `names`."""

    def write_samples(names, prefix=""):
        files = {f"{prefix}{n}.jpg": None for n in "ab"} | {f"{prefix}classes.txt": "\n".join(names)}
        return write_files(files | {f"{prefix}{n}.txt": "\n".join(LABEL_LINES[: len(names)]) for n in "ab"}) / prefix

    return write_samples


def decode_random_image(model):
    images = torch.rand(1, *model.graph.input, generator=torch.Generator().manual_seed(0))
    return decode_heads(model.graph, model.predict(images), (model.graph.net.width, model.graph.net.height), 0.5)


@pytest.mark.parametrize("name", ["yolov3", "yolo-new-coords", "gaussian", "detection"])
def test_known_classes_keep_their_boxes_and_scores_in_any_order(
    name, write_random_model, write_labeled_dataset, tmp_path
):
    (case, weights), cfg = write_random_model(name), tmp_path / "old.cfg"
    cfg.write_text(case.read_text().replace("softmax=1", "softmax=0"))
    before = dn.load(cfg, weights)
    old = [f"Old {n}" for n in range(before.graph.classes)]
    (tmp_path / "old.names").write_text("\n".join(old))
    project = dn.init_project(write_labeled_dataset(["old_1", "new", "Old 0"]), cfg, tmp_path / "p", weights=weights)
    assert project.known_names == ["old_1", "Old 0"]
    expected, actual = decode_random_image(before), decode_random_image(dn.load(project.cfg, project.weights))
    torch.testing.assert_close(actual.boxes, expected.boxes)
    torch.testing.assert_close(actual.scores[..., [2, 0]], expected.scores[..., :2])
    assert name == "detection" or actual.scores[..., 1].max() < 0.05


def test_weights_with_more_classes_than_the_cfg_still_give_their_boxes(
    write_random_model, write_labeled_dataset, tmp_path
):
    cfg, weights = write_random_model("yolov3")
    one = dn.init_project(write_labeled_dataset(["cat"]), cfg, tmp_path / "one")
    project = dn.init_project(write_labeled_dataset(["a", "b"]), one.cfg, tmp_path / "two", weights=weights)
    expected, actual = (
        decode_random_image(dn.load(cfg, weights)),
        decode_random_image(dn.load(project.cfg, project.weights)),
    )
    torch.testing.assert_close(actual.boxes, expected.boxes)


def test_a_classifier_keeps_the_rows_of_its_classes(write_random_model, write_files, tmp_path):
    cfg, weights = write_random_model("classifier")
    before = dn.load(cfg, weights)
    weights.with_suffix(".names").write_text("\n".join(f"c{n}" for n in range(before.graph.classes)))
    directory = write_files({f"{name}/{n}.jpg": None for name in ("a", "c1") for n in range(2)})
    project = dn.init_project(directory, cfg, tmp_path / "p", weights=weights)
    index = before.graph.find_class_layer(before.graph.heads[0]).index
    after = dn.load(project.cfg, project.weights).get_layer_weights()[index]
    assert all(np.array_equal(after[key][1], rows[1]) for key, rows in before.get_layer_weights()[index].items())


def test_yolov4_tiny_detections_of_kept_classes_are_unchanged(shared, get_model_files, write_labeled_dataset, tmp_path):
    cfg, weights = get_model_files("yolov4-tiny")
    project = dn.init_project(write_labeled_dataset(["drone"]), cfg, tmp_path / "p", classes=["truck", "drone", "dog"])
    photo = shared / "images/dog.png"
    expected = [detection for detection in dn.load(cfg, weights).detect(photo) if detection.name in ("dog", "truck")]
    actual = list(dn.load(project.cfg, project.weights).detect(photo))
    assert [detection.name for detection in actual] == [detection.name for detection in expected] == ["dog", "truck"]
    for a, b in zip(actual, expected):
        assert (*a.xyxy, a.confidence) == pytest.approx((*b.xyxy, b.confidence), abs=1e-3)


def test_datasets_are_merged_by_name_and_classes_renamed_merged_and_filtered(write_labeled_dataset, run_init):
    datasets = [write_labeled_dataset(["car", "cat"], "x/"), write_labeled_dataset(["dog", "bus", "car"], "y/")]
    actual = run_init(datasets)
    assert run_init.project.names == ["car", "cat", "dog", "bus"]
    assert actual["y/a.jpg"][1] == [(name, *box) for name, box in zip(["dog", "bus", "car"], EXPECTED_BOXES)]
    actual = run_init(datasets, rename={"car": "vehicle", "bus": "vehicle"}, classes=["dog", "vehicle"])
    assert run_init.project.names == ["dog", "vehicle"] and actual["x/a.jpg"][1] == [("vehicle", *EXPECTED_BOXES[0])]
    assert [name for name, *_ in actual["y/a.jpg"][1]] == ["dog", "vehicle", "vehicle"]


def test_a_later_sets_labels_replace_those_of_its_classes_on_the_same_image(write_labeled_dataset, run_init, caplog):
    first, second = write_labeled_dataset(["cat", "dog"], "x/"), write_labeled_dataset(["dog"], "y/")
    (second / "a.jpg").write_bytes((first / "a.jpg").read_bytes())
    actual = run_init([first, second])
    assert "1 images are in two sets" in caplog.text
    assert len(actual) == 3 and actual["y/a.jpg"][1] == [("cat", *EXPECTED_BOXES[0]), ("dog", *EXPECTED_BOXES[0])]


def test_command_applies_class_options_and_reports_a_misspelled_class(cli, write_labeled_dataset):
    argv = "init", write_labeled_dataset(["star", "box"], "x/"), write_labeled_dataset(["ring"], "y/"), "--from", "demo"
    assert "did you mean ring?" in cli(*argv, "--classes", "rink").err
    assert "--rename names 'bx'" in cli(*argv, "--rename", "bx=square").err
    record = json.loads(cli(*argv, "--rename", "box=square", "ring=circle", "--json").out)
    assert record["names"] == record["known"] == ["star", "square", "circle"]
    class_options = (
        "--rename",
        "box=square,ring=round, hollow",
        "--classes",
        "square,star",
        "--classes",
        "round, hollow",
    )
    assert json.loads(cli(*argv, *class_options, "--out", "commas", "--json").out)["names"] == [
        "square",
        "star",
        "round, hollow",
    ]


def test_dataset_without_names_is_not_merged_by_class_id(write_labeled_dataset, run_init):
    datasets = [write_labeled_dataset(["cat"], "x/"), write_labeled_dataset(["dog"], "y/")]
    (datasets[1] / "classes.txt").unlink()
    with pytest.raises(dn.DarknetError, match="y: has no class names"):
        run_init(datasets)


def test_a_class_added_in_a_labelling_tool_counts_and_another_order_is_not_guessed(
    write_labeled_dataset, write_files, run_init
):
    """LabelImg rewrites the classes.txt beside the labels, and no other list of names."""
    directory = write_labeled_dataset(["cat", "dog"], "images/").parent
    write_files({"data.yaml": "train: images\nnames: [cat]", "classes.txt": "cat"})
    write_files({"predictions/data.yaml": "names: [bus]", "predictions/classes.txt": "bus"})
    assert [name for name, *_ in run_init(directory)["images/a.jpg"][1]] == ["cat", "dog"]
    write_files({"images/classes.txt": "dog\ncat", "data.yaml": "train: images\nnames: [cat, dog]"})
    with pytest.raises(dn.DarknetError, match="has class names that differ"):
        run_init(directory)
    assert run_init(directory, names=directory / "images/classes.txt")["images/a.jpg"][1][0] == (
        "dog",
        *EXPECTED_BOXES[0],
    )


@pytest.mark.parametrize("files", [{}, {"data.yaml": "train: images\nnames: [cat]"}])
def test_images_may_be_named_like_the_files_of_names_and_lists(write_files, run_init, files):
    for stem in "classes", "train", "test":
        write_files({f"images/{stem}.jpg": None, f"labels/{stem}.txt": LABEL_LINES[0]})
    actual = run_init(write_files(files | {"classes.txt": "cat"}))
    assert [boxes for _, boxes in actual.values()] == [[("cat", *EXPECTED_BOXES[0])]] * 3


def test_names_option_does_not_rename_a_datasets_classes(write_labeled_dataset, write_files, run_init):
    datasets = [write_labeled_dataset(["cat", "dog"], "old/"), write_labeled_dataset(["Fox"], "new/")]
    with pytest.raises(dn.DarknetError, match="another order than --names, starting with 'Fox'"):
        run_init(datasets, names=["cat", "dog", "fox"])


def test_a_names_file_does_not_hide_the_labelling_tools_list(write_labeled_dataset, write_files, run_init):
    directory = write_labeled_dataset(["cat", "dog"])
    write_files({"obj.names": "cat"})
    assert [box[0] for box in run_init(directory)["a.jpg"][1]] == ["cat", "dog"]
    write_files({"obj.names": "dog\ncat"})
    with pytest.raises(dn.DarknetError, match="class names that differ"):
        run_init(directory)


@pytest.mark.parametrize(("old", "new"), [(["0", "1"], ["cat", "dog"]), (["cat", "dog"], ["0", "1"])])
def test_classes_that_gain_or_lose_their_names_keep_their_rows(write_labeled_dataset, tmp_path, old, new):
    first = dn.init_project(write_labeled_dataset(old), "demo", tmp_path / "one")
    assert dn.init_project(write_labeled_dataset(new), first.cfg, tmp_path / "two").known_names == new


def test_label_correction_applies_to_every_duplicate_image(write_labeled_dataset, write_files, tmp_path):
    old = write_labeled_dataset(["cat"], "old/")
    image_bytes = (old / "a.jpg").read_bytes()
    write_files(
        {
            "old/copy.jpg": image_bytes,
            "old/copy.txt": LABEL_LINES[0],
            "new/a.jpg": image_bytes,
            "new/classes.txt": "cat",
        }
    )
    dn.init_project([old, write_files({"new/a.txt": ""}) / "new"], "demo", tmp_path / "p")
    assert sorted(path.stat().st_size > 0 for path in tmp_path.glob("p/p-set/*.txt")) == [False, False, True]


def test_missing_backup_directory_resolves_inside_the_project(write_labeled_dataset, tmp_path, caplog):
    first = dn.init_project(write_labeled_dataset(["cat"]), "demo", tmp_path / "one")
    (tmp_path / "one/backup").rmdir()
    assert read_data_file(first.data).resolve_directory("backup") == tmp_path / "one/backup"
    dn.init_project(tmp_path / "set", tmp_path / "one", tmp_path / "two")
    assert "has no trained weights" in caplog.text
