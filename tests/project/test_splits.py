"""No image leaks between train and evaluation splits, including after the dataset grows."""

import shutil

import cv2
import numpy as np
import pytest

import darknet_py as dn
from darknet_py.data.datafile import read_data_file
from darknet_py.data.synthetic import generate_scene

LABEL_LINE = "0 0.3 0.5 0.4 0.6\n"


@pytest.fixture
def write_scene_images(write_files):
    """Write one labeled synthetic scene per seed to the directory `set`."""

    def write_samples(seeds, subdirectory=""):
        files = {}
        for seed in seeds:
            image, _ = generate_scene(np.random.default_rng(seed), (96, 64))
            files[f"{subdirectory}{seed}.jpg"] = cv2.imencode(".jpg", image)[1].tobytes()
            files[f"{subdirectory}{seed}.txt"] = LABEL_LINE
        return write_files(files)

    return write_samples


def get_splits(samples):
    return {name: split for name, (split, _) in samples.items()}


def write_resized_copy(source, target):
    cv2.imwrite(str(target), cv2.resize(cv2.imread(str(source)), (64, 64)), [cv2.IMWRITE_JPEG_QUALITY, 60])
    target.with_suffix(".txt").write_text(LABEL_LINE)


def test_image_keeps_its_split_after_additions_and_renaming(write_scene_images, run_init):
    before = get_splits(run_init(write_scene_images(range(10, 110))))
    assert 10 <= list(before.values()).count("valid") <= 30
    directory = write_scene_images(range(10))
    for suffix in ".jpg", ".txt":
        (directory / f"10{suffix}").rename(directory / f"z{suffix}")
    before["z.jpg"] = before.pop("10.jpg")
    assert before.items() < get_splits(run_init(directory)).items()


@pytest.mark.parametrize("start", ["cfg", "weights", "moved"])
def test_splits_of_the_project_that_trained_the_weights_are_preserved(
    write_scene_images, write_random_model, tmp_path, start
):
    """As in 0.1.0, the first project has no .sides file, and its split is not the one of the hash."""
    cfg, weights = write_random_model("yolov3")
    directory, valid = write_scene_images(range(30)), range(0, 30, 3)
    first = dn.init_project(write_split_lists(directory, range(30), valid), cfg, tmp_path / "first", weights=weights)
    for name in "train.txt", "valid.txt", "../first/first.sides":
        (directory / name).unlink()
    write_scene_images(range(30, 40))
    if start == "moved":
        directory = directory.rename(tmp_path / "elsewhere")
    best = shutil.copy(first.weights, tmp_path / "first/backup/first_best.weights")
    model, weights = (cfg, best) if start == "weights" else (first.cfg, None)
    second = dn.init_project(directory, model, tmp_path / "second", weights=weights)
    assert second.source_weights == best and sum(second.images.values()) == 40
    valid_paths = (tmp_path / "second/second-valid.txt").read_text().split()
    assert {name for name in valid_paths if int(name[11:-4]) < 30} == {f"second-set/{n}.jpg" for n in valid}


def test_resized_copies_share_a_generated_split(write_scene_images, run_init):
    directory = write_scene_images(range(30))
    before = get_splits(run_init(directory))
    for n in range(30):
        write_resized_copy(directory / f"{n}.jpg", directory / f"small{n}.jpg")
    assert get_splits(run_init(directory)) == before | {f"small{name}": split for name, split in before.items()}


def test_a_resized_copy_across_a_declared_split_is_found_and_moved(write_scene_images, run_init):
    write_scene_images(range(3), "train/")
    directory = write_scene_images(range(3, 6), "val/")
    write_resized_copy(directory / "val/3.jpg", directory / "train/copy.jpg")
    (problem,) = dn.check_data(directory).problems
    assert "copy.jpg: is in train and also in valid, resized or saved again, as" in problem
    assert run_init(directory)["train/copy.jpg"][0] == "valid" and dn.check_data(run_init.project.data).ok


def test_images_that_differ_in_one_small_object_are_not_duplicates(write_files):
    background, files = cv2.resize(np.uint8([[40, 120], [90, 200]]), (640, 480)), {}
    for n, subdirectory in enumerate(["train", "val"] * 3):
        image = cv2.circle(background.copy(), (60 + 90 * n, 200), 4, 255, cv2.FILLED)
        files |= {
            f"{subdirectory}/{n}.png": cv2.imencode(".png", image)[1].tobytes(),
            f"{subdirectory}/{n}.txt": LABEL_LINE,
        }
    assert dn.check_data(write_files(files)).problems == []


@pytest.mark.parametrize(("valid", "count"), [("4.jpg\n5.jpg", 1), ("5.jpg", None)])
def test_a_test_list_inside_the_valid_list_is_a_problem_and_is_kept(
    write_scene_images, write_files, run_init, valid, count
):
    write_scene_images(range(6))
    lists = {"train.txt": "0.jpg\n1.jpg\n2.jpg\n3.jpg", "valid.txt": valid, "test.txt": "5.jpg"}
    data = write_files(lists | {"a.data": "train=train.txt\nvalid=valid.txt\ntest=test.txt"}) / "a.data"
    (problem,) = dn.check_data(data).problems
    assert "5.jpg: is in valid and also in test" in problem
    assert run_init(data)["5.jpg"][0] == "test"
    assert run_init.project.images["valid"] == count if count else run_init.project.images["valid"] > 0


def test_each_class_of_a_small_classifier_dataset_is_in_both_splits(write_files, root, tmp_path):
    directory = write_files({f"{name}/{n}.jpg": None for name in "abcdef" for n in range(2)})
    project = dn.init_project(directory, root / "tests/cases/classifier.cfg", tmp_path / "p")
    assert dn.check_data(project.data).counts == {"train": [1] * 6, "valid": [1] * 6}


def write_split_lists(directory, seeds, valid_seeds):
    (directory / "valid.txt").write_text("".join(f"{n}.jpg\n" for n in valid_seeds))
    (directory / "train.txt").write_text("".join(f"{n}.jpg\n" for n in seeds if n not in valid_seeds))
    return directory


def get_valid_stems(project):
    return {image.stem for image in read_data_file(project.data).read_images("valid")}


@pytest.mark.parametrize("prefix", ["", "export"])
@pytest.mark.parametrize("save_image", [shutil.copy, write_resized_copy])
def test_splits_are_preserved_when_the_dataset_is_exported_again(write_scene_images, tmp_path, save_image, prefix):
    directory = write_split_lists(write_scene_images(range(12)), range(12), [0, 1, 2])
    first = dn.init_project(directory, "demo", tmp_path / "first")
    old = directory.rename(tmp_path / "old")
    directory.mkdir()
    for n in range(12):
        save_image(old / f"{n}.jpg", directory / f"{prefix}{11 - n}.jpg")
        (directory / f"{prefix}{11 - n}.txt").write_text(LABEL_LINE)
    shutil.rmtree(old)
    second = dn.init_project(directory, first.cfg, tmp_path / "second")
    assert get_valid_stems(second) == {f"{prefix}{n}" for n in (9, 10, 11)}


def test_splits_are_preserved_across_a_project_that_omits_their_images(write_scene_images, tmp_path):
    old = write_split_lists(write_scene_images(range(12), "old/") / "old", range(12), [0, 1, 2])
    new = write_split_lists(write_scene_images(range(12, 16), "new/") / "new", range(12, 16), [12])
    dn.init_project(old, "demo", tmp_path / "first")
    second = dn.init_project(new, tmp_path / "first", tmp_path / "second")
    shutil.rmtree(tmp_path / "first")
    third = dn.init_project([write_split_lists(old, range(12), [9, 10, 11]), new], second.cfg, tmp_path / "third")
    assert get_valid_stems(third) == {"0", "1", "2", "12"}


def test_corrupt_split_record_is_reported(write_scene_images, tmp_path):
    first = dn.init_project(write_scene_images(range(4)), "demo", tmp_path / "first")
    record = tmp_path / "first/first.sides"
    record.write_text(record.read_text()[:-20])
    with pytest.raises(dn.DarknetError, match=r"first\.sides:4: is damaged"):
        dn.init_project(write_scene_images([]), first.cfg, tmp_path / "second")


def test_link_to_a_replaced_image_is_rejected(write_scene_images, tmp_path):
    directory = write_scene_images(range(4))
    project = dn.init_project(directory, "demo", tmp_path / "p")
    jpeg = (directory / "0.jpg").read_bytes()
    (directory / "0.jpg").write_bytes(jpeg[:2] + b"\xff\xfe\x00\x05tag" + jpeg[2:])  # a comment changes no pixel
    write_scene_images([9]).joinpath("9.jpg").replace(directory / "1.jpg")
    (problem,) = dn.check_data(project.data).problems
    assert "1.jpg: changed after `init`" in problem
    split = "train" if "1.jpg" in project.data.with_name("p-train.txt").read_text() else "valid"
    with pytest.raises(dn.DarknetError, match=r"1\.jpg: changed after"):
        dn.evaluate(dn.load(project.cfg, project.weights), project.data, split=split)
    with pytest.raises(dn.DarknetError, match=r"1\.jpg: changed after"):
        dn.Dataset(project.data, dn.read_cfg(project.cfg), split)


def test_unsplit_dataset_gets_the_same_splits_alone_and_merged(write_scene_images, run_init):
    write_scene_images(range(2), "a/train/"), write_scene_images([2], "a/val/")
    directory = write_scene_images(range(3, 23), "b/train/")
    assert (
        get_splits(run_init(directory / "b")).items() < get_splits(run_init([directory / "a", directory / "b"])).items()
    )


def test_a_split_may_be_given_as_two_sets(write_scene_images, run_init):
    write_scene_images(range(20), "a/train/")
    directory = write_scene_images([20], "b/val/")
    run_init([directory / "a", directory / "b"])
    assert run_init.project.images == {"train": 20, "valid": 1, "test": 0}


@pytest.mark.parametrize("frame_stride", [3, 25])
def test_adjacent_frames_of_a_labeled_video_share_a_split(write_files, frame_stride, tmp_path):
    files = {".darknet-py-results": "", "classes.txt": "thing\n"}
    for seed in range(20):
        image, _ = generate_scene(np.random.default_rng(seed), (96, 64))
        files[f"images/clip/{seed * frame_stride:06}.jpg"] = cv2.imencode(".jpg", image)[1].tobytes()
        files[f"labels/clip/{seed * frame_stride:06}.txt"] = LABEL_LINE
    data = read_data_file(dn.init_project(write_files(files), "demo", tmp_path / "project").data)
    train, valid = ({int(image.resolve().stem) for image in data.read_images(split)} for split in ("train", "valid"))
    assert len(train) == 16 and valid == {index * frame_stride for index in range(16, 20)}


@pytest.mark.parametrize("image_subdirectory", ["", "images/"])
def test_splits_may_be_given_as_datasets(write_scene_images, run_init, image_subdirectory):
    seeds_by_directory = {"train": range(6), "val": range(6, 9), "test": range(9, 12)}
    directories = [
        write_scene_images(seeds, f"{subdirectory}/{image_subdirectory}") / subdirectory / image_subdirectory
        for subdirectory, seeds in seeds_by_directory.items()
    ]
    for name, split in get_splits(run_init(directories)).items():
        assert split.startswith(name.partition("/")[0])


def test_a_set_that_lists_every_image_twice_has_no_split(write_scene_images, write_files, run_init):
    write_scene_images(range(20), "a/images/"), write_scene_images(range(20, 40), "b/")
    directory = write_files({"a/data.yaml": "train: images\nval: images\nnames: [cat]", "b/classes.txt": "cat"})
    alone = get_splits(run_init(directory / "a")) | get_splits(run_init(directory / "b"))
    assert get_splits(run_init([directory / "a", directory / "b"])) == alone


def test_a_link_to_a_moved_image_is_explained(write_scene_images, tmp_path):
    project = dn.init_project(write_scene_images(range(4)), "demo", tmp_path / "p")
    (tmp_path / "set").rename(tmp_path / "moved")
    with pytest.raises(dn.DarknetError, match=r"is a link to .*set/\d\.jpg, which does not exist"):
        read_data_file(project.data).read_images("train")


def test_dataset_whose_name_only_contains_a_split_name_is_split_normally(write_scene_images, run_init):
    directories = [
        write_scene_images(range(n, n + 5), f"{subdirectory}/") / subdirectory
        for n, subdirectory in ((0, "old"), (5, "field_test"))
    ]
    assert "test" not in get_splits(run_init(directories)).values()
