"""A classifier's labels come from its images' paths."""

import pytest

from darknet_py import DarknetError
from darknet_py.data.class_labels import read_class_ids
from darknet_py.data.datafile import read_data_file


@pytest.fixture
def data(tmp_path):
    (tmp_path / "labels.txt").write_bytes(b"\xef\xbb\xbfcat\r\nbobcat\r\n/dog/\r\nn0144\r\n")
    (tmp_path / "pets.data").write_text("labels=labels.txt")
    return read_data_file(tmp_path / "pets.data")


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/set/17_cat.png", 0),
        ("/set/bobcat17.png", 1),
        ("/education/dog/cat_chaser.jpg", 2),
        ("/cat-or-dog/train/dog.12.jpg", 2),
        ("/set/n0144/boxes/1.JPEG", 3),
        ("/set/ILSVRC2012_val_1.n0144.JPEG", 3),
    ],
)
def test_the_label_nearest_to_the_image_decides(data, path, expected):
    assert read_class_ids(data, [path], 4).tolist() == [expected]


def test_paths_with_no_label_or_two_are_all_reported(data):
    with pytest.raises(DarknetError, match=r"(?s)2 problems.*has no label.*fits the labels cat and dog"):
        read_class_ids(data, ["/education/set/1.jpg", "/set/cat.jpg", "/set/cat_dog.jpg"], 4)


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["train/0_bus.png", "train/1_train.png", "test/2_train.png"], [0, 1, 1]),
        (["bus/train/1.png", "train/train/1.png", "train/test/1.png"], [0, 1, 1]),
        (["train/bus/1.png", "train/train/rail_bus.png"], [0, 1]),
    ],
    ids=["split", "class-split", "split-class"],
)
def test_the_directory_of_a_split_is_not_the_class_of_that_name(data, tmp_path, paths, expected):
    (tmp_path / "labels.txt").write_text("bus\ntrain")
    for path in paths:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
    assert read_class_ids(data, [tmp_path / path for path in paths], 2).tolist() == expected
