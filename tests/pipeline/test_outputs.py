"""Saving detections as a pseudo-labeled data set, and as crops."""

import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from PIL import Image

import darknet_py as dn
from darknet_py.data.load import load_dataset
from darknet_py.data.merge import merge_datasets
from darknet_py.ops.image_io import read_image, write_image


@pytest.mark.parametrize("image_directory", ["in", "in/images"])
def test_init_uses_unmarked_images_and_the_model_class_names(
    model, run_detection, demo_video, demo_image, image_directory
):
    os.makedirs(image_directory, exist_ok=True)
    exif = Image.Exif()
    exif[0x0112] = 6
    with Image.open(demo_image) as image:
        image.rotate(90, expand=True).save(f"{image_directory}/turned.tif", exif=exif)
    shutil.copy(demo_video, "in")
    results = run_detection("in", "out", labels=True, crops=True, every=6)
    for result in results:
        name = result.source.name + (f"/{result.frame:06}" if result.frame else "")
        (path,) = Path("out/images").glob(f"{name}.*")
        with Image.open(path) as stored:  # as a tool that ignores EXIF sees it
            assert cv2.absdiff(np.array(stored)[..., ::-1].copy(), result.pixels).mean() < 2
        assert Path(f"out/labels/{name}").with_name("classes.txt").read_text().split() == model.names
    assert len(results) == len(list(Path("out/images").rglob("*.*"))) == 5
    assert Path("out/images/a.jpg").read_bytes() == demo_image.read_bytes()
    assert yaml.safe_load(Path("out/data.yaml").read_text())["names"] == model.names
    dn.init_project("out", "demo", "project")
    project_images = {path.read_bytes() for path in Path("project").rglob("*") if path.suffix in (".jpg", ".png")}
    assert project_images == {path.read_bytes() for path in Path("out/images").rglob("*.*")}
    assert Path("project/project.names").read_text().split() == model.names


def test_labeling_in_place_copies_no_images(run_detection):
    os.makedirs("set/images")
    shutil.copy("in/a.jpg", "set/images/a.jpeg")
    run_detection("set/images", "set", labels=True, draw=False)
    assert os.listdir("set/images") == ["a.jpeg"] and Path("set/labels/a.txt").read_text()


def test_an_existing_image_with_the_same_stem_is_not_relabeled(run_detection):
    write_image("set/images/a.jpg", read_image("in/a.jpg")[::-1])
    with pytest.raises(dn.DarknetError, match="is a different image"):
        run_detection("in/a.jpg", "set", labels=True)
    assert not os.path.exists("set/labels")


def test_labels_of_other_classes_may_replace_but_not_mix_with_existing_labels(run_detection):
    other_model = dn.load("demo", names=list("abcd"))
    run_detection("in", "out", labels=True)
    with pytest.raises(dn.DarknetError, match="other classes"):
        dn.detect_sources(other_model, "in/a.jpg", "out", labels=True)
    dn.detect_sources(other_model, "in", "out", labels=True)
    assert Path("out/labels/sub/classes.txt").read_text() == Path("out/classes.txt").read_text() == "a\nb\nc\nd\n"


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.bmp"])
def test_a_labeled_image_is_not_replaced_by_one_with_the_same_stem(run_detection, name):
    """Its labels may have been reviewed, a project may link to it, and it may be the only copy."""
    run_detection("in/a.jpg", "out", labels=True)
    expected = {path: path.read_bytes() for path in Path("out").rglob("a.*")}
    write_image(name, read_image("in/a.jpg")[::-1])
    with pytest.raises(dn.DarknetError, match=r"images/a\.jpg: is a different image"):
        run_detection(name, "out", labels=True)
    assert {path: path.read_bytes() for path in Path("out").rglob("a.*")} == expected
    run_detection("in/a.jpg", "out", labels=True, thresh=1)
    assert not Path("out/labels/a.txt").read_text()


@pytest.mark.parametrize("order", [1, -1])
def test_drawing_does_not_overwrite_dataset_images(run_detection, demo_image, order):
    os.makedirs("set/images")
    shutil.copy(demo_image, "set/images/a.jpg")
    for source, labels in [("set/images", True), ("set", False)][::order]:
        run_detection(source, "out", labels=labels)
    assert Path("out/images/a.jpg").read_bytes() == demo_image.read_bytes()


@pytest.mark.parametrize("label_directory", ["images", "labels"])
def test_pseudo_labels_inside_a_dataset_are_not_read_as_ground_truth(
    run_detection, demo_image, label_directory, caplog
):
    for directory in "set/images", f"set/{label_directory}":
        os.makedirs(directory, exist_ok=True)
    shutil.copy(demo_image, "set/images/a.jpg")
    Path(f"set/{label_directory}/a.txt").write_text("0 .5 .5 .2 .2")
    run_detection("set/images", "set/predictions", labels=True)
    assert dn.check_data("set").counts == {"train": [1]} and "name it as a second set" in caplog.text


def test_a_later_run_adds_images_and_keeps_corrected_labels(run_detection, demo_image, caplog):
    run_detection("in", "out", labels=True, draw=False)
    Path("out/labels/a.txt").write_text("0 .5 .5 .1 .1")
    shutil.copy(demo_image, "in/b.jpg")
    run_detection("in", "out", labels=True, draw=False)
    assert Path("out/labels/a.txt").read_text() == "0 .5 .5 .1 .1" and "are preserved" in caplog.text
    assert Path("out/labels/b.txt").read_text() == Path("out/labels/sub/a.txt").read_text() != ""
    with pytest.raises(dn.DarknetError, match="names other classes"):
        dn.detect_sources(dn.load("demo", names=list("wxyz")), "in", "out", labels=True)


def test_an_image_with_labels_beside_it_gets_no_second_file(run_detection):
    os.makedirs("set"), os.rename("in", "set/images")
    Path("set/images/a.txt").write_text("0 .5 .5 .1 .1")
    run_detection("set/images", "set", labels=True, draw=False)
    assert not Path("set/labels/a.txt").exists() and Path("set/labels/sub/a.txt").exists()


def test_an_mpo_file_is_copied_unchanged_as_jpeg(run_detection, demo_image):
    with Image.open(demo_image) as image:
        image.save("in/a.jpg", "MPO", save_all=True, append_images=[image.resize((32, 32))])
    run_detection("in", "out", labels=True, draw=False)
    assert Path("out/images/a.jpg").read_bytes() == Path("in/a.jpg").read_bytes()


def test_crop_directory_names_keep_combining_marks(demo_image, tmp_path):
    dn.detect_sources(dn.load("demo", names=["बिल्ली ../x"] * 4), demo_image, tmp_path, crops=True)
    assert {path.name[2:] for path in (tmp_path / "crops").iterdir()} == {"बिल्ली_x"}


def test_label_files_in_a_shell_expansion_are_ignored(run_detection):
    Path("in/a.txt").write_text("0 .5 .5 .1 .1")
    assert [str(result.source) for result in run_detection(["in/a.jpg", "in/a.txt", "in/classes.txt"])] == ["in/a.jpg"]


def test_merging_labels_of_one_class_keeps_the_other_classes(model, run_detection):
    run_detection("in", "all", labels=True)
    expected = load_dataset(Path("all"), classifier=False)
    class_ids = sorted(expected.samples[0].boxes[:, 4])
    assert len(set(class_ids)) > 1
    run_detection("in", "one", labels=True, classes=[model.names[int(class_ids[0])]])
    merged = merge_datasets([expected, load_dataset(Path("one"), classifier=False)], {}, None, ())
    assert sorted(merged.samples[0].boxes[:, 4]) == class_ids


def test_only_the_classes_of_every_remaining_run_are_complete(model, run_detection):
    shutil.copy("in/a.jpg", "other.jpg")
    run_detection("in", "out", labels=True, classes=[0, 1])
    run_detection("other.jpg", "out", labels=True, classes=[1, 2])
    assert yaml.safe_load(Path("out/data.yaml").read_text())["complete_names"] == [model.names[1]]
