"""Every image, label file and box is accounted for, and declarations take precedence over inference."""

import json
import logging

import pytest

import darknet_py as dn
from darknet_py.data.accounting import LoadReport

LABEL_LINE = "0 0.3 0.5 0.4 0.6\n"
BOX = (10, 20, 50, 80)  # LABEL_LINE as xyxy, in percent of the image size


def make_text_files(stems, line=LABEL_LINE):
    stems = list(stems)
    return {f"{stem}.jpg": None for stem in stems} | {f"{stem.replace('images', 'labels')}.txt": line for stem in stems}


def make_stems(directory, count):
    return [f"{directory}/{directory.replace('/', '_').replace('images', '')}{index}" for index in range(count)]


def make_voc_xml(name="cat", box_xyxy=(10, 10, 50, 40)):
    box = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*box_xyxy)
    return f"<annotation><object><name>{name}</name><bndbox>{box}</bndbox></object></annotation>"


def make_coco_files(**fields):
    images = [{"id": index, "file_name": f"{index}.jpg"} for index in range(6)]
    records = [{"image_id": index, "category_id": 1, "bbox": [10, 10, 40, 30]} | fields for index in range(6)]
    content = {"images": images, "categories": [{"id": 1, "name": "cat"}], "annotations": records}
    return {image["file_name"]: None for image in images} | {"result.json": content}


def get_class_names(actual):
    return {image: [box[0] for box in boxes] for image, (_, boxes) in actual.items()}


def test_init_logs_the_totals(write_files, run_init, caplog):
    files = make_text_files("abc") | {"c.txt": LABEL_LINE + "0 0.5 0.5 0 0", "d.jpg": None, "e.txt": LABEL_LINE}
    with caplog.at_level(logging.INFO, "darknet_py"):
        run_init(write_files(files), unlabelled="skip")
    assert (
        "images: 4 seen, 3 kept, 1 dropped; label files: 4 seen, 3 kept, 1 dropped; boxes: 4 seen, 3 kept, 1 dropped"
    ) in caplog.text


def test_a_reader_that_drops_a_box_without_recording_it_is_caught():
    report = LoadReport()
    report.seen["boxes"] = 5
    with pytest.raises(RuntimeError, match="saw 5 boxes, kept 4 and dropped 0"):
        report.check_balance({"boxes": 4})


STEMS = list("abcdef")
SPLIT_FILES = make_text_files(["train/images/a", "val/images/b"])
YAML_FILES = {"data.yaml": "train: train/images\nval: val/images\nnames: [cat]"}
DATA_LOSS_CASES = {
    "corners": (make_text_files(STEMS, "0 0.1 0.1 0.6 0.7"), "6 of 6 boxes .* clipped.*another convention"),
    "left-top-size": (make_text_files(STEMS, "0 0.05 0.1 0.3 0.3"), "6 of 6 boxes .* clipped"),
    "no-area": (make_text_files(STEMS, LABEL_LINE + "0 0.5 0.5 0 0"), "6 of 12 boxes .* no area"),
    "coco-corners": (make_coco_files(bbox=[60, 20, 90, 40]), "6 of 6 boxes .* clipped"),
    "crowds": (make_coco_files() | make_coco_files(iscrowd=1), "iscrowd=1.*every mask"),
    "voc-overhang": (
        {f"{stem}.jpg": None for stem in STEMS}
        | {f"{stem}.xml": make_voc_xml(box_xyxy=(9, 9, 200, 99)) for stem in STEMS},
        "6 of 6 boxes .* clipped",
    ),
    "orphans": (
        make_text_files("xy") | {f"{stem}.txt": LABEL_LINE for stem in STEMS},
        "6 of 8 label files .* no image",
    ),
    "orphans-elsewhere": (
        SPLIT_FILES | {f"test/labels/{index}.txt": LABEL_LINE for index in range(6)},
        "6 of 8 label files",
    ),
    "orphans-yaml": (
        SPLIT_FILES | YAML_FILES | {f"val/labels/{index}.txt": LABEL_LINE for index in range(6)},
        "6 of 8 label files",
    ),
    "jp2-yaml": (
        SPLIT_FILES | YAML_FILES | {f"train/images/{index}.jp2": b"" for index in range(6)},
        "6 of 8 images .* to JPEG",
    ),
    "heic": (make_text_files("xy") | {f"{stem}.heic": b"" for stem in STEMS}, "6 of 8 images .* unsupported"),
    "no-split": (SPLIT_FILES | make_text_files(make_stems("extra", 6)), "6 of 8 images .* in no split"),
}


@pytest.mark.parametrize(("files", "message"), DATA_LOSS_CASES.values(), ids=DATA_LOSS_CASES)
def test_a_large_loss_fails_init_and_check(write_files, run_init, files, message):
    directory = write_files(files)
    with pytest.raises(dn.DarknetError, match=message) as error:
        run_init(directory)
    assert dn.check_data(directory).problems[0] == str(error.value)


def test_max_loss_accepts_an_intended_loss(write_files, run_init):
    assert run_init(write_files(DATA_LOSS_CASES["corners"][0]), max_loss=1)["a.jpg"][1] == [("0", 0, 0, 40, 45)]


def test_check_reports_clipped_boxes_behind_a_data_file(write_files):
    files = {"a.data": "train=train.txt", "train.txt": "\n".join(f"{stem}.jpg" for stem in STEMS)}
    (problem,) = dn.check_data(write_files(DATA_LOSS_CASES["corners"][0] | files) / "a.data").problems
    assert "6 of 6 boxes" in problem


@pytest.mark.parametrize(
    "declaration", [{}, YAML_FILES, {"a.data": "train=t.txt", "t.txt": "train/images/a.jpg\nval/images/c.jpg"}]
)
@pytest.mark.parametrize("unlabelled", ["error", "background"])
def test_an_image_with_labels_in_an_unread_format_is_not_background(write_files, run_init, declaration, unlabelled):
    directory = write_files(
        SPLIT_FILES | declaration | {"val/images/c.jpg": None, "val/images/c.json": {"shapes": [{"label": "cat"}]}}
    )
    with pytest.raises(dn.DarknetError, match=r"c\.json: is the only label"):
        run_init(directory / "a.data" if "a.data" in declaration else directory, unlabelled=unlabelled)


def make_createml_json(image, name):
    coordinates = {"x": 30, "y": 25, "width": 40, "height": 30}
    return json.dumps(
        [{"image": image, "verified": False, "annotations": [{"label": name, "coordinates": coordinates}]}]
    )


@pytest.mark.parametrize(
    "labels",
    [
        {"a.txt": LABEL_LINE, "classes.txt": "cat"},
        {"a.xml": make_voc_xml()},
        {"a.json": make_createml_json("a.jpg", "cat")},
    ],
    ids=["darknet", "voc", "createml"],
)
def test_createml_files_are_read_beside_labelimgs_other_formats(write_files, run_init, labels):
    directory = write_files({"a.jpg": None, "b.jpg": None, "b.json": make_createml_json("stale.jpg", "dog")} | labels)
    actual = run_init(directory, unlabelled="background")
    assert (actual["a.jpg"][1], actual["b.jpg"][1]) == ([("cat", *BOX)], [("dog", *BOX)])


def test_invalid_createml_names_its_cause(write_files, run_init):
    with pytest.raises(dn.DarknetError, match=r"a\.json: is not valid CreateML JSON: 'width' is missing"):
        run_init(write_files({"a.jpg": None, "a.json": make_createml_json("a.jpg", "cat").replace("width", "w")}))


@pytest.mark.parametrize(
    ("name", "content"),
    [("annotations.xml", '<annotations><image name="a.jpg"/></annotations>'), ("a.json", '{"shapes": []}')],
)
def test_an_unsupported_label_format_is_named_as_the_cause(write_files, run_init, name, content):
    with pytest.raises(dn.DarknetError, match=f"{name} is in a format that is not read"):
        run_init(write_files({"a.jpg": None, name: content}))


@pytest.mark.parametrize("names", [None, ["washer", "nut", "bolt"]])
@pytest.mark.parametrize("layout", ["{}/{}", "{}/images/{}"])
def test_each_directory_is_numbered_by_its_own_names_file(write_files, run_init, names, layout):
    first, second = layout.format("one", "a"), layout.format("two", "b")
    files = make_text_files([first]) | make_text_files([second], LABEL_LINE.replace("0", "1", 1))
    directory = write_files(files | {"one/classes.txt": "bolt\nnut", "two/classes.txt": "washer\nbolt\nnut"})
    assert get_class_names(run_init(directory, names=names)) == {f"{first}.jpg": ["bolt"], f"{second}.jpg": ["bolt"]}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"one/classes.txt": "a\nb", "two/classes.txt": "b\na"}, "three: has class names that differ"),
        ({"data.yaml": "train: .\nnames: [a, b]", "two/classes.txt": "b\na"}, "two: has class names that differ"),
        ({"coco.names": "person\nbicycle", "cfg/obj.names": "a\nb"}, "has class names that differ"),
        ({"data.yaml": "train: .\nnc: 1", "one/a.txt": LABEL_LINE.replace("0", "1", 1)}, "nc: 1, but a label has"),
    ],
)
def test_conflicting_class_id_mappings_are_rejected(write_files, run_init, files, message):
    with pytest.raises(dn.DarknetError, match=message):
        run_init(write_files(make_text_files(["one/a", "two/b", "three/c"]) | files))


@pytest.mark.parametrize(
    "files",
    [
        {"obj.data": "classes=2\nnames=obj.txt", "obj.txt": "mask\nface"},
        {"obj.data": "classes=2\nnames=/content/gone/obj.txt", "cfg/obj.txt": "mask\nface"},
        {"obj.data": "classes=2", "cfg/obj.names": "mask\nface"},
        {"obj/classes.txt": "mask\nface"},
        {"data.yaml": "names: [mask, face]", "other/classes.txt": "dog"},
    ],
    ids=["data", "stale-path", "class-count", "beside-labels", "yaml"],
)
def test_declared_names_override_an_unrelated_names_file(write_files, run_init, files):
    run_init(write_files(make_text_files(["obj/a", "obj/b"]) | {"coco.names": "person\nbicycle\ncar"} | files))
    assert run_init.project.names == ["mask", "face"]


@pytest.mark.parametrize("names", [{"classes.txt": "Bus\nTrain\nTest tube"}, {}], ids=["named", "numbered"])
def test_a_class_directory_is_not_a_split(write_files, run_init, names):
    splits = {"train": "train", "validation": "valid", "test": "test"}
    expected = {
        f"{name}/{label}/{name}.jpg": split for name, split in splits.items() for label in ("Train", "Test tube")
    }
    actual = run_init(write_files(make_text_files(image.removesuffix(".jpg") for image in expected) | names))
    assert {image: split for image, (split, _) in actual.items()} == expected


def test_a_class_directory_without_a_split_above_it_is_not_a_split(write_files, run_init):
    run_init(write_files(make_text_files(["Bus/a", "Bus/b", "Test tube/c"]) | {"classes.txt": "Bus\nTest tube"}))
    assert run_init.project.images["test"] == 0


def test_test_images_are_never_trained_on(write_files, run_init):
    held_out = write_files(make_text_files(make_stems("test", 6)), "set/hold")
    with pytest.raises(dn.DarknetError, match="is in the test split, as are all other images"):
        run_init(held_out)
    actual = run_init([write_files(make_text_files("ab"), "set/photos"), held_out])
    assert [split for image, (split, _) in actual.items() if image.startswith("hold")] == ["test"] * 6


def test_cvats_masks_are_objects_unless_an_attribute_says_crowd(write_files, run_init):
    mask = {"iscrowd": 1, "segmentation": {"counts": [1], "size": [50, 100]}}
    assert run_init(write_files(make_coco_files(**mask, attributes={"occluded": False})))["0.jpg"][1] == [("cat", *BOX)]
    with pytest.raises(dn.DarknetError, match="iscrowd=1"):
        run_init(write_files(make_coco_files(**mask, attributes={"occluded": False, "iscrowd": True})))


POLYGON = "0 0.3 0.4 0.1 0.5 0 0.7 0.1 0.9 0.3 1 0.5 0.9 0.6 0.6"


def test_a_polygon_that_looks_like_three_boxes_needs_a_declaration(write_files, run_init):
    with pytest.raises(dn.DarknetError, match="could be 3 boxes or one polygon"):
        run_init(write_files(make_text_files("ab", POLYGON)))
    assert run_init(write_files({"data.yaml": "train: .\nnames: [cat]"}))["a.jpg"][1] == [("cat", 0, 40, 60, 100)]


def test_two_spellings_of_a_class_need_a_decision(write_files, run_init):
    directory = write_files(
        {"a.jpg": None, "a.xml": make_voc_xml("Helmet"), "b.jpg": None, "b.xml": make_voc_xml("helmet")}
    )
    for options in ({}, {"classes": ["helmet"]}):
        with pytest.raises(dn.DarknetError, match=r"could be one class or two.*--rename 'helmet=Helmet'"):
            run_init(directory, **options)
    assert not dn.check_data(directory).ok
    assert get_class_names(run_init(directory, rename={"helmet": "Helmet"})) == {
        "a.jpg": ["Helmet"],
        "b.jpg": ["Helmet"],
    }
    for option in ("names", "classes"):
        run_init(directory, **{option: ["helmet", "Helmet"]})
        assert run_init.project.names == ["helmet", "Helmet"]


def test_two_spellings_in_two_data_sets_need_a_decision(write_files, run_init):
    first = write_files(make_text_files("a") | {"classes.txt": "hard hat"}, "set/one")
    with pytest.raises(dn.DarknetError, match="could be one class or two"):
        run_init([first, write_files(make_text_files("b") | {"classes.txt": "Hard_Hat"}, "set/two")])


def test_upper_and_lower_case_letters_are_two_classes(write_files, run_init):
    run_init(write_files(make_text_files("ab") | {"classes.txt": "A\na"}))
    assert run_init.project.names == ["A", "a"]


@pytest.mark.parametrize("entry", ["", "cats.data"])
def test_darkmarks_originals_are_split_instead_of_its_cache(write_files, run_init, tmp_path, entry):
    cached = [
        f"darkmark_image_cache/{cache_type}/0000000{index}" for cache_type in ("resize", "zoom") for index in range(3)
    ]
    listing = "\n".join(f"{tmp_path}/set/{stem}.jpg" for stem in cached)
    files = {
        "cats.data": "classes=1\ntrain=cats_train.txt\nvalid=cats_valid.txt\nnames=cats.names",
        "cats.names": "cat",
    }
    files |= {"cats_train.txt": listing, "cats_valid.txt": listing, "day/a.json": {"mark": []}}
    directory = write_files(make_text_files([*cached, "day/a", "day/b"]) | files)
    assert sorted(run_init(directory / entry)) == ["day/a.jpg", "day/b.jpg"]


@pytest.mark.parametrize(
    ("declared", "name"), [("gb2312", "猫"), ("GB2312", "貓"), ("Shift_JIS", "ねこ"), ("euc-kr", "고양이")]
)
def test_xml_is_read_in_the_encoding_that_it_declares(write_files, run_init, declared, name):
    text = f'<?xml version="1.0" encoding="{declared}"?>{make_voc_xml(name)}'
    content = text.encode("gbk" if declared == "GB2312" else declared)
    assert run_init(write_files({"a.jpg": None, "a.xml": content, "b.jpg": None, "b.xml": content}))["a.jpg"][1] == [
        (name, *BOX)
    ]


@pytest.mark.parametrize("name", ["x.dataset", "obj.txt", "obj"])
def test_a_data_file_may_have_any_suffix(write_files, run_init, name):
    directory = write_files(make_text_files("ab") | {name: "classes=1\r\ntrain = t.txt", "t.txt": "a.jpg\nb.jpg"})
    assert sorted(run_init(directory / name)) == ["a.jpg", "b.jpg"]


@pytest.fixture
def relabeled_datasets(write_files):
    """Two data sets with the same images. The first has a cat and a dog in each, the second only another dog."""
    names = {"classes.txt": "cat\ndog"}
    first = write_files(make_text_files(STEMS, LABEL_LINE + LABEL_LINE.replace("0", "1", 1)) | names, "set/one")
    files = {f"images/{stem}.jpg": (first / f"{stem}.jpg").read_bytes() for stem in STEMS}
    return first, write_files(files | {f"labels/{stem}.txt": "1 0.5 0.5 1 1" for stem in STEMS} | names, "set/two")


def test_a_later_data_set_cannot_erase_a_class_that_it_never_uses(run_init, relabeled_datasets):
    with pytest.raises(dn.DarknetError, match=r"6 of 12 boxes .* erased by a later data set"):
        run_init(list(relabeled_datasets))


def test_a_later_data_set_replaces_only_the_classes_that_it_declares_complete(
    write_files, run_init, relabeled_datasets
):
    write_files({"data.yaml": "train: images\nnames: [cat, dog]\ncomplete_names: [dog]"}, "set/two")
    assert run_init(list(relabeled_datasets))["two/images/a.jpg"][1] == [("cat", *BOX), ("dog", 0, 0, 100, 100)]
