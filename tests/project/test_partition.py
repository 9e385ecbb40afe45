"""Images of one source share a split, and the valid fraction stays near 0.2."""

import hashlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import darknet_py as dn
from darknet_py.data.datafile import read_data_file
from darknet_py.data.dataset import Sample
from darknet_py.data.splits.partition import partition_samples
from darknet_py.data.splits.sources import find_sources

LABEL = "0 0.3 0.5 0.4 0.6\n"


def hash_name(name):
    return hashlib.sha256(name.encode()).digest()


def partition_names(names, previous_splits=None):
    """Return the split of each name, for images with unrelated content."""
    samples = {name: Sample(Path(name), (previous_splits or {}).get(name)) for name in names}
    thumbnails = {Path(name): hashlib.shake_128(name.encode()).digest(256) for name in names}
    partition_samples([(hash_name(name), [sample]) for name, sample in samples.items()], find_sources(thumbnails))
    return {name: sample.split for name, sample in samples.items()}


def get_valid_fraction(splits):
    return list(splits.values()).count("valid") / len(splits)


def encode_frame(index):
    """Return a PNG of a fixed background with a small object whose position depends on `index`."""
    background = cv2.resize(np.random.default_rng(0).integers(40, 160, (4, 4), np.uint8), (320, 240))
    return cv2.imencode(".png", cv2.circle(background, (10 + 12 * index, 100), 4, 255, cv2.FILLED))[1].tobytes()


@pytest.mark.parametrize(
    "pattern",
    [
        "shot{source}_jpg.rf.{hash}.jpg",
        "shot{source}_png_jpg.rf.{hash}.jpg",
        "shot{source}_aug_{index}.jpg",
        "shot{source}_tile_0_{index}.jpg",
        "DSCN{source}_frame_{index:06}.jpg",
        "clip{source}/frame{index}.jpg",
        "clip{source}_mp4-{index}_jpg.rf.{hash}.jpg",
        "clip{source}.MP4_{index}.jpg",
    ],
)
def test_images_of_one_source_share_a_split(pattern):
    sources = [
        [pattern.format(source=source, index=index, hash=hash_name(f"{source} {index}").hex()) for index in range(5)]
        for source in range(100)
    ]
    splits = partition_names([name for names in sources for name in names])
    assert all(len({splits[name] for name in names}) == 1 for names in sources)
    assert 0.1 <= get_valid_fraction(splits) <= 0.3


def test_a_set_whose_photos_all_have_one_name_still_gets_a_valid_split():
    names = [f"image_jpg.rf.{hash_name(str(index)).hex()}.jpg" for index in range(50)]
    assert get_valid_fraction(partition_names(names)) == 0.2


def test_an_original_joins_its_augmented_copies():
    splits = partition_names([f"{index}{suffix}.jpg" for index in range(50) for suffix in ("", "_flip", "_rot90")])
    assert all(splits[f"{n}.jpg"] == splits[f"{n}_flip.jpg"] == splits[f"{n}_rot90.jpg"] for n in range(50))


@pytest.mark.parametrize("lengths", [(105,), (100, 5), (99, 6, 3), (50, 50), (40, 40, 40), (500, 30, 30, 30, 30), (3,)])
def test_valid_is_near_a_fifth_and_at_most_one_video_is_cut(lengths):
    for seed in range(10):
        videos = [[f"v{seed}-{n}_frame_{index}.jpg" for index in range(length)] for n, length in enumerate(lengths)]
        splits = partition_names([name for video in videos for name in video])
        assert 0.1 <= get_valid_fraction(splits) <= 0.35
        sequences = [[splits[name] for name in video] for video in videos]
        assert all(sequence == sorted(sequence) for sequence in sequences)  # train, then valid
        assert sum(len(set(sequence)) > 1 for sequence in sequences) <= (len(lengths) <= 2 or lengths == (99, 6, 3))


def test_a_large_group_of_duplicates_does_not_fill_valid():
    duplicates = [Sample(Path(f"{index}.jpg")) for index in range(99)]
    others = [(hash_name(name), [Sample(Path(name))]) for name in "abcdef"]
    partition_samples([(bytes(32), duplicates), *others], {})
    assert {sample.split for sample in duplicates} == {"train"}
    assert any(sample.split == "valid" for _, (sample,) in others)


def test_new_images_join_the_split_of_their_source():
    previous_splits = {"a_frame_1.jpg": "valid", "b_frame_1.jpg": "train", "c_aug1.jpg": "train"}
    new_splits = {"a_frame_9.jpg": "valid", "b_frame_9.jpg": "train", "c_aug2.jpg": "train"}
    assert partition_names(previous_splits | new_splits, previous_splits) == previous_splits | new_splits


PHOTO_NAMES = st.builds("photo{}.jpg".format, st.integers(100, 10_000))
FRAME_NAMES = st.builds("clip{}_frame_{}.jpg".format, st.integers(0, 4), st.integers(0, 300))


@settings(max_examples=40)
@given(st.sets(PHOTO_NAMES | FRAME_NAMES), st.sets(PHOTO_NAMES | FRAME_NAMES))
def test_the_split_is_stable_as_the_set_grows(names, added_names):
    names |= {f"photo{index}.jpg" for index in range(20)}  # enough for both splits
    before = partition_names(names)
    photo_splits = {name: split for name, split in before.items() if name.startswith("photo")}
    assert photo_splits.items() <= partition_names(names | added_names).items()
    after = partition_names(names | added_names, before)
    assert before.items() <= after.items() and set(after.values()) == {"train", "valid"}
    assert partition_names(sorted(names, reverse=True)) == before


def test_numbered_files_that_show_one_scene_are_a_video(write_files, tmp_path):
    files = {f"cam_{index}.png": encode_frame(index) for index in range(20)}
    directory = write_files(files | {f"cam_{index}.txt": LABEL for index in range(20)})
    project = dn.init_project(directory, "demo", tmp_path / "p")
    assert {image.stem for image in read_data_file(project.data).read_images("valid")} == {
        f"cam_{n}" for n in range(16, 20)
    }


def test_frames_extracted_again_under_the_same_names_are_refused(write_files, tmp_path):
    write_files({f"{index}.txt": LABEL for index in range(6)})
    project = dn.init_project(
        write_files({f"{index}.png": encode_frame(index) for index in range(6)}), "demo", tmp_path / "p"
    )
    write_files({f"{index}.png": encode_frame(index + 10) for index in range(6)})
    assert sum("changed after `init`" in problem for problem in dn.check_data(project.data).problems) == 6


def test_check_reports_a_source_that_a_declared_split_separates(write_files):
    names = ["train/a_frame_1", "train/b_frame_1", "valid/a_frame_2", "valid/c_frame_1"]
    directory = write_files({f"{name}.jpg": None for name in names} | {f"{name}.txt": LABEL for name in names})
    assert any("1 images in valid share a video or photo" in warning for warning in dn.check_data(directory).warnings)
