"""Label files as tools and people write them."""

import numpy as np
import pytest

from darknet_py import DarknetError
from darknet_py.data.labels import find_label_path, read_all_labels, read_labels


def write_text_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


@pytest.mark.parametrize(
    "text",
    [
        "1 0.5 0.25 0.2 0.1\n0 0.3 0.3 0.1 0.1\n",
        "\ufeff1 0.5 0.25 0.2 0.1\r\n\r\n0 0.3 0.3 0.1 0.1",
        "1.0\t.5\t.25\t2e-1\t1E-1 \n  0.0 +0.3  0.3 0.1 0.1\n\n",
        "1 0.5 0.25 0.2 0.1 0 0.3 0.3 0.1 0.1",
        "1 0,5 0,25 0,2 0,1\n0 0,3 0,3 0,1 0,1\n",
    ],
)
def test_variants_read_the_same(text, tmp_path):
    boxes = read_labels(write_text_file(tmp_path / "a.txt", text), 2)
    np.testing.assert_allclose(boxes, [[0.5, 0.25, 0.2, 0.1, 1], [0.3, 0.3, 0.1, 0.1, 0]], rtol=1e-6)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dog 0.5 0.5 0.2 0.2", "text where a number belongs"),
        ("0 320 240 50 80", "in pixels"),
        ("0 0.5 0.5 0.2 0.2 0.93", "sixth column"),
        ("0 0.1 0.1 0.5 0.1 0.5 0.5 0.1 0.5", "polygons"),
        ("0,0.5,0.5,0.2,0.2", "with spaces"),
        ("0, 0.5, 0.5, 0.2, 0.2", "with spaces"),
        ("0 0.5 0.5 0.2", "a value is missing"),
        ("2 0.5 0.5 0.2 0.2", "class 2 does not exist; with classes=2"),
        ("-1 0.5 0.5 0.2 0.2", "class -1 does not exist"),
        ("0.5 0.5 0.2 0.2 1", "class 0.5 does not exist"),
        ("0 nan 0.5 0.2 0.2", "not finite"),
        ("0 0.5 0.5 -0.2 0.2", "negative size"),
        ("0 1.3 0.5 0.2 0.2", "center outside"),
    ],
)
def test_errors_name_the_file_and_line(line, message, tmp_path):
    with pytest.raises(DarknetError, match=rf"a\.txt:3: .*{message}"):
        read_labels(write_text_file(tmp_path / "a.txt", f"0 0.5 0.5 0.1 0.1\n\n{line}\n"), 2)


def test_boxes_are_clipped_to_the_image_and_empty_ones_reported(tmp_path, caplog):
    write_text_file(tmp_path / "a.txt", "0 1.0 0.5 0.2 1.000002\n0 0.5 0.5 0 0.1")
    (boxes,) = read_all_labels([tmp_path / "a.jpg"], 1)
    np.testing.assert_allclose(boxes, [[0.95, 0.5, 0.1, 1, 0]], rtol=1e-6)
    assert f"1 boxes have no area inside their image and are dropped, such as {tmp_path / 'a.txt'}:2" in caplog.text


def test_repeated_lines_and_thousands_of_boxes_are_all_kept(tmp_path):
    assert read_labels(write_text_file(tmp_path / "a.txt", "0 0.5 0.5 0.1 0.1\n" * 2000), 1).shape == (2000, 5)


@pytest.mark.parametrize(
    ("image", "labels"),
    [
        ("strawberry/a.b.JPEG", "strawberry/a.b.txt"),
        ("images/train/a.jpg", "labels/train/a.txt"),
        ("images/set/train/images/a.webp", "images/set/train/labels/a.txt"),
        ("VOC/JPEGImages/a.jpg", "VOC/labels/a.txt"),
        ("train_images/images_1.png", "train_labels/images_1.txt"),
        ("raw/a.jpg", "labels/a.txt"),
    ],
)
def test_label_paths_of_both_forks_are_found(image, labels, tmp_path):
    assert write_text_file(tmp_path / labels, "") == find_label_path(tmp_path / image)


def test_two_label_files_must_agree(tmp_path):
    write_text_file(tmp_path / "images/a.txt", "0 .5 .5 .1 .1\r\n")
    write_text_file(tmp_path / "labels/a.txt", "0 .5 .5 .1 .1")
    assert find_label_path(tmp_path / "images/a.jpg").name == "a.txt"
    write_text_file(tmp_path / "labels/a.txt", "")
    with pytest.raises(DarknetError, match="has label files that differ"):
        find_label_path(tmp_path / "images/a.jpg")


def test_all_invalid_files_are_reported_together(tmp_path):
    write_text_file(tmp_path / "a.txt", "")
    write_text_file(tmp_path / "b.txt", "7 .5 .5 .1 .1")
    assert read_all_labels([tmp_path / "a.jpg"], 2)[0].shape == (0, 5)
    with pytest.raises(DarknetError, match=r"(?s)2 problems.*b\.txt:1: class 7.*c\.jpg: .*marks a background"):
        read_all_labels([tmp_path / f"{name}.jpg" for name in "abc"], 2)
