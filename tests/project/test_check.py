"""`check` finds every problem in one run."""

import json
import struct

import cv2
import pytest

import darknet_py as dn

VALID_FILES = {
    "a.jpg": None,
    "a.txt": "0 .5 .5 .2 .4\n1 .5 .5 .5 .5",
    "b.jpg": None,
    "b.txt": "2 .5 .5 1 1",
    "c.jpg": None,
    "c.txt": "",
    "train.txt": "a.jpg\nc.jpg",
    "valid.txt": "b.jpg",
    "set.names": "x\ny\nz",
    "set.data": "classes=3\ntrain=train.txt\nvalid=valid.txt\nnames=set.names",
}


@pytest.fixture
def cfg(root):
    return root / "tests/cases/region.cfg"


def test_valid_dataset_gives_counts_sizes_anchor_fit_and_a_sample_sheet(cli, write_files, cfg):
    result = cli("check", write_files(VALID_FILES) / "set.data", cfg, "--json")
    report = json.loads(result.out)
    assert (result.status, report["problems"]) == (0, [])
    assert report["splits"]["train"] == {"images": 2, "backgrounds": 1, "objects": [1, 1, 0]}
    assert "not in train, and cannot be learnt: z" in report["warnings"][0]
    # Letterboxed to 32 × 16, the boxes are 6.4 × 6.4 and 16 × 8; their nearest anchors are 4 × 6 and 10 × 8.
    assert report["box_sizes"]["width"][::4] == pytest.approx([6.4, 16])
    assert report["anchors"]["average_iou"] == pytest.approx((24 / 6.4**2 + 80 / 128) / 2)
    assert cv2.imread(report["picture"]).shape[0] > 4 * 32


def test_every_problem_is_listed_at_once(cli, write_files, cfg):
    invalid_files = {"d.jpg": None, "e.jpg": "<html>", "e.txt": "", "f.jpg": None, "set.names": "x\ny"}
    invalid_files |= {"f.txt": "7 .5 .5 .1 .1\n0 .5 .5 .1 .1\n0 30 30 9 9", "a.txt": "0 .5 .5 .2 .4\n" * 2}
    directory = write_files(
        VALID_FILES | invalid_files | {"train.txt": "a.jpg\ngone.jpg\nd.jpg\ne.jpg\nf.jpg\ncopy.jpg\ncut.jpg\na.jpg"}
    )
    image_bytes = (directory / "b.jpg").read_bytes()
    write_files({"copy.jpg": image_bytes, "copy.txt": "", "cut.jpg": image_bytes[:-30], "cut.txt": ""})
    result = cli("check", directory / "set.data", cfg)
    assert result.status == 1
    for expected in (
        "the number of classes differs: 3 in",
        "train.txt:2: cannot find gone.jpg",
        "d.jpg: has no label file",
        "e.jpg: is not an image",
        "f.txt:1: class 7",
        "f.txt:3: '0 30 30 9 9' seems to be in pixels",
        "copy.jpg: is in train and also in valid",
        "cut.jpg: ",
        "a.txt: 1 of its lines repeat",
        "train lists 1 images more than once",
        "Problems: 8.",
    ):
        assert expected in result.out


def test_invalid_cfg_or_list_does_not_stop_the_other_checks(write_files, cfg):
    directory = write_files(
        VALID_FILES | {"set.cfg": cfg.read_text().replace("classes=3", "classes=4"), "valid.txt": ""}
    )
    report = dn.check_data(directory / "set.data")
    assert len(report.problems) == 2 and "set filters=27" in report.problems[0]
    assert "lists no images" in report.problems[1] and report.counts == {"train": [1, 1, 0]}


def test_unassignable_and_small_boxes_give_warnings(write_files, root):
    directory = write_files(VALID_FILES | {"a.txt": f"0 .5 .5 {10 / 416} {14 / 208}\n1 .5 .5 .004 .1"})
    warnings = "\n".join(dn.check_data(directory / "set.data", root / "cfg/yolov3-tiny.cfg").warnings)
    assert "2 boxes are closest to an anchor that is in no mask" in warnings
    assert "1 boxes have a dimension under 4 pixels" in warnings


def test_sample_sheet_never_overwrites_an_input_image(cli, write_files, cfg):
    directory = write_files(VALID_FILES)
    assert "is an input" in cli("check", directory / "set.data", cfg, "--picture", directory / "b.jpg").err


def test_problems_are_truncated_per_category(cli, write_files, cfg):
    lines = [f"gone {n}.jpg" for n in range(50)]
    directory = write_files(
        VALID_FILES | {"train.txt": "\n".join([*lines, "a.jpg"]), "a.txt": "9 .5 .5 .1 .1\n0 .5 .5 .1 .1"}
    )
    out = cli("check", directory, cfg).out
    assert out.count("cannot find") == 3 and "and 47 more in this category" in out and "class 9" in out
    assert cli("check", directory, cfg, "--all").out.count("cannot find") == 50


def test_directory_without_a_data_file_is_checked_as_init_reads_it(write_files):
    report = dn.check_data(write_files({name: content for name, content in VALID_FILES.items() if name != "set.data"}))
    assert report.ok and report.counts == {"train": [1, 1, 0], "valid": [0, 0, 1]}


def test_starting_weights_select_the_fitting_as_in_training(write_files, cfg):
    directory = write_files(VALID_FILES | {"set.cfg": cfg.read_text()})
    assert dn.check_data(directory / "set.data").box_sizes["height"][0] == pytest.approx(0.4 * 16)
    write_files({"set-start.weights": struct.pack("<3iQ", 0, 2, 5, 0)})
    assert dn.check_data(directory / "set.data").box_sizes["height"][0] == pytest.approx(0.4 * 32)


def test_the_sheet_names_each_image(write_files, cfg, tmp_path):
    sheets, directory = [], write_files(VALID_FILES)
    for name in "a", "w":
        for suffix in ".jpg", ".txt":
            (directory / f"a{suffix}").rename(directory / f"{name}{suffix}")
        write_files({"train.txt": f"{name}.jpg"})
        dn.check_data(directory / "set.data", cfg, tmp_path / "sheet.png")
        sheets.append(cv2.imread(str(tmp_path / "sheet.png")))
    assert (sheets[0][:34] == sheets[1][:34]).all() and (sheets[0][34:55] != sheets[1][34:55]).any()
