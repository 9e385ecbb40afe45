"""Label formats and split layouts as labeling tools and users save them."""

import json

import pytest

import darknet_py as dn
from darknet_py.data.yaml_file import read_yaml
from darknet_py.evaluation import build_eval_set

CAT_BOXES = [("cat", 10, 20, 50, 80)]  # the expected result of the next three constants in a 100 × 50 image
LABEL_LINE = "0 0.3 0.5 0.4 0.6\n"
VOC_OBJECT = (
    "<object><name>cat</name><bndbox><xmin>10</xmin><ymin>10</ymin><xmax>50</xmax><ymax>40</ymax></bndbox></object>"
)
COCO_RECORD = {"id": 0, "image_id": 0, "category_id": 0, "bbox": [10, 10, 40, 30]}


def make_voc_xml(objects=VOC_OBJECT, size=(100, 50), name="stale.jpg"):
    size = "<size><width>{}</width><height>{}</height></size>".format(*size) if size else ""
    return f"<annotation>\n<filename>{name}</filename>{size}\n{objects}</annotation>"


def make_coco_json(*files, records=(COCO_RECORD,), categories=({"id": 0, "name": "cat"},)):
    images = [{"id": n, "file_name": name, "width": 100, "height": 50} for n, name in enumerate(files)]
    return {"images": images, "categories": categories, "annotations": records}


@pytest.fixture
def read_voc_boxes(write_files, run_init):
    """Return the boxes that `init` reads from one XML annotation."""

    def read_boxes(text, image=None, **options):
        return run_init(
            write_files({"a.jpg": image, "a.xml": text, "b.jpg": None, "b.xml": make_voc_xml()}), **options
        )["a.jpg"][1]

    return read_boxes


@pytest.mark.parametrize(
    "text",
    [
        make_voc_xml(),
        "\ufeff\r\n<?xml version='1.0' encoding='utf-8'?>\r\n" + make_voc_xml().replace("\n", "\r\n\t"),
        ("<?xml version='1.0' encoding='utf-16'?>" + make_voc_xml()).encode("utf-16"),
        make_voc_xml(size=(0, 0)),
        make_voc_xml(size=("", "")),
        make_voc_xml(size=None),
        make_voc_xml(size=(20, 20)),
        make_voc_xml(size=(101, 50)),
        make_voc_xml().replace(">10<", ">10.00<").replace(">50<", "> 50,0 <").replace("cat", "\n  cat "),
        make_voc_xml().replace("xmin", "swap").replace("xmax", "xmin").replace("swap", "xmax"),
        make_voc_xml().replace("<name>", "<part><name>ear</name><bndbox><xmin>1</xmin></bndbox></part><name>"),
        make_voc_xml().replace("<annotation>", "<annotation verified='yes' xmlns='urn:voc'>"),
        make_voc_xml(VOC_OBJECT + VOC_OBJECT.replace("<name>", "<difficult>1</difficult><name>")),
        make_voc_xml(VOC_OBJECT + VOC_OBJECT.replace(">50<", ">10<")),
        make_voc_xml(VOC_OBJECT.replace("0<", "00<"), size=(1000, 500)),
    ],
    ids=range(15),
)
def test_voc_variants_give_the_same_box(read_voc_boxes, text):
    assert read_voc_boxes(text) == CAT_BOXES


def test_entities_are_decoded_but_never_fetched(read_voc_boxes, tmp_path):
    assert read_voc_boxes(make_voc_xml().replace("cat", "R&amp;D &#233;"))[0][0] == "R&D é"
    (tmp_path / "note.txt").write_text("private")
    header = f"<!DOCTYPE annotation [<!ENTITY e SYSTEM '{(tmp_path / 'note.txt').as_uri()}'>]>"
    with pytest.raises(dn.DarknetError, match="undefined entity"):
        read_voc_boxes(header + make_voc_xml().replace("cat", "&e;"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (make_voc_xml().replace("cat", "R&D"), r"a\.xml:3: is not valid XML.*&amp;"),
        ("", r"a\.xml:1: is not valid XML"),
        ("<?xml version='1.0' encoding='no-such'?>" + make_voc_xml(), "save it as UTF-8"),
        (make_voc_xml(VOC_OBJECT + VOC_OBJECT.replace(">40<", ">NaN<")), "object 2: <ymax> is 'NaN'"),
        (make_voc_xml().replace("bndbox", "robndbox"), "<bndbox> is missing"),
        (make_voc_xml(size=(60, 45)), "60 x 45, but .* is 100 x 50.*--sizes"),
    ],
    ids=range(6),
)
def test_invalid_voc_error_names_the_cause(read_voc_boxes, text, message):
    with pytest.raises(dn.DarknetError, match=message):
        read_voc_boxes(text)


def test_sizes_option_resolves_an_ambiguous_image_size(read_voc_boxes):
    assert read_voc_boxes(make_voc_xml(size=(50, 40)), sizes="actual") == CAT_BOXES
    assert read_voc_boxes(make_voc_xml(size=(50, 40)), sizes="stated") == [("cat", 20, 25, 100, 100)]


@pytest.mark.parametrize(
    ("orientation", "box"),
    [(5, (20, 10, 60, 50)), (6, (40, 10, 80, 50)), (7, (40, 50, 80, 90)), (8, (20, 50, 60, 90))],
)
def test_boxes_on_stored_pixels_follow_the_exif_orientation(read_voc_boxes, orientation, box):
    text = VOC_OBJECT.replace(">40<", ">30<")
    assert read_voc_boxes(make_voc_xml(text), (100, 50, orientation)) == [("cat", *box)]
    assert read_voc_boxes(make_voc_xml(text, size=(50, 100)), (100, 50, orientation)) == [("cat", 20, 10, 100, 30)]


def test_cvat_rotated_box_becomes_its_bounding_box(read_voc_boxes):
    rotation_xml = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes></object>"
    assert read_voc_boxes(make_voc_xml(VOC_OBJECT.replace("</object>", rotation_xml))) == [("cat", 15, 10, 45, 90)]


def test_voc_devkit_keeps_its_split_and_difficult_boxes(write_files, run_init):
    difficult_object = VOC_OBJECT.replace("<name>", "<difficult>1</difficult><name>")
    files = {f"VOC2007/JPEGImages/{n}.jpg": None for n in "1234"} | {"VOC2007/SegmentationClass/1.png": None}
    files |= {f"VOC2007/Annotations/{n}.xml": make_voc_xml(VOC_OBJECT + difficult_object) for n in "123"}
    lists = {"train": "1", "val": "2", "trainval": "1\n2", "test": "3", "cat_train": "1  1"}
    files |= {f"VOC2007/ImageSets/Main/{name}.txt": text for name, text in lists.items()}
    actual = run_init(write_files(files | {"VOC2007/ImageSets/Layout/train.txt": "2  1"}))
    assert actual == {
        f"VOC2007/JPEGImages/{n}.jpg": (s, CAT_BOXES) for n, s in enumerate(("train", "valid", "test"), 1)
    }
    for split in ("valid", "test"):
        (ground_truth,) = build_eval_set(
            dn.read_cfg(run_init.project.cfg).info, run_init.project.data, split=split
        ).ground_truths
        assert ground_truth.ignored.tolist() == [False, True]


@pytest.mark.parametrize(
    "content",
    [
        make_coco_json("a.jpg", "b.jpg"),
        make_coco_json("C:\\Users\\me\\A.JPG", "/data/upload/1/%62.jpg"),
        make_coco_json("../../a.jpg", "b.jpg"),
        make_coco_json("a.jpg", "b.jpg", records=[{"image_id": "0", "category_id": 0.0, "bbox": ["10", 10, 40, 30]}]),
        make_coco_json("a.jpg", "b.jpg", records=[COCO_RECORD, COCO_RECORD | {"iscrowd": 1}]),
        make_coco_json(
            "a.jpg", "b.jpg", records=[COCO_RECORD | {"bbox": [], "segmentation": [[10, 10, 50, 20, 30, 40]]}]
        ),
        make_coco_json("a.jpg", "b.jpg", records=[COCO_RECORD | {"bbox": [50, 40, -40, -30]}]),
    ],
    ids=range(7),
)
def test_coco_variants_give_the_same_box(write_files, run_init, content):
    directory = write_files({"images/a.jpg": None, "images/b.jpg": None, "annotations/default.json": content})
    for dataset in (directory, directory / "annotations/default.json"):
        assert {name: boxes for name, (_, boxes) in run_init(dataset).items()} == {
            "images/a.jpg": CAT_BOXES,
            "images/b.jpg": [],
        }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make_coco_json("../outside.jpg", "b.jpg"), "no image in .* is '../outside.jpg'"),
        (
            make_coco_json("a.jpg", records=[COCO_RECORD | {"category_id": 3}, COCO_RECORD | {"bbox": [1]}]),
            "(?s)category_id.*bbox",
        ),
        (
            make_coco_json("a.jpg", "b.jpg", records=[COCO_RECORD | {"bbox": [0.1, 0.1, 0.5, 0.5]}]),
            "fractions, not pixels",
        ),
        (make_coco_json("a.jpg", categories=[{"id": 0, "name": "cat"}] * 2), "id is used twice"),
        (make_coco_json() | {"images": [{"file_name": "a.jpg"}]}, r"images\[0\].*id is missing"),
        ('{"images": [],\n"annotations": [', "set.json:2: is not valid JSON"),
    ],
    ids=range(6),
)
def test_invalid_coco_error_names_the_cause(write_files, run_init, content, message):
    with pytest.raises(dn.DarknetError, match=message):
        run_init(write_files({"a.jpg": None, "b.jpg": None, "../outside.jpg": None, "set.json": content}))


def test_roboflows_coco_keeps_its_split_and_drops_the_parent_category(write_files, run_init):
    categories = [
        {"id": 0, "name": "cat", "supercategory": "none"},
        {"id": 1, "name": "cat", "supercategory": "cat"},
    ]
    content = make_coco_json("x_jpg.rf.1.jpg", records=[COCO_RECORD | {"category_id": 1}], categories=categories)
    splits = ("train", "valid", "test")
    files = {f"{s}/x_jpg.rf.1.jpg": None for s in splits} | {f"{s}/_annotations.coco.json": content for s in splits}
    assert run_init(write_files(files)) == {f"{split}/x_jpg.rf.1.jpg": (split, CAT_BOXES) for split in splits}
    assert run_init.project.names == ["cat"]


@pytest.mark.parametrize(
    ("images", "labels", "others"),
    [
        (
            ("images/train/1", "images/val/1"),
            ("labels/train/1", "labels/val/1"),
            {"data.yaml": "names:\n  0: cat"},
        ),
        (
            ("train/images/1", "valid/images/1"),
            ("train/labels/1", "valid/labels/1"),
            {"data.yaml": "names: ['cat']"},
        ),
        (("train/1", "valid/1"), None, {"train/_darknet.labels": "cat", "README.roboflow.txt": "Made with"}),
        (("a/1", "b/1"), None, {"pets.yml": "train: ../a\nval: ./b/ # few\nnames:\n- cat"}),
        (
            ("obj_Train_data/1", "obj_Validation_data/1"),
            None,
            {
                "obj.names": "cat\r\n",
                "Train.txt": "data/obj_Train_data/1.jpg",
                "Validation.txt": "data/obj_Validation_data/1.jpg",
            },
        ),
        (
            ("obj/1", "obj/2"),
            None,
            {"obj/classes.txt": "cat", "obj.data": "train=data/a.txt\nvalid=data/test.txt"}
            | {"a.txt": "D:\\old\\obj\\1.jpg\r\nobj/2.jpg", "test.txt": "/content/obj/2.jpg"},
        ),
    ],
    ids=["ultralytics", "roboflow-yolo", "roboflow-darknet", "yaml-directories", "cvat", "moved"],
)
def test_text_label_layouts_keep_their_names_and_split(write_files, run_init, images, labels, others):
    files = {f"{name}.jpg": None for name in images} | {"__MACOSX/._1.jpg": "", "._1.txt": ""}
    files |= {f"{name}.txt": LABEL_LINE * count for count, name in enumerate(labels or images, 1)}
    assert run_init(write_files(files | others)) == {
        f"{images[0]}.jpg": ("train", CAT_BOXES),
        f"{images[1]}.jpg": ("valid", CAT_BOXES * 2),
    }


@pytest.mark.parametrize(
    "text",
    [
        "nc: 3\r\nnames: ['a, b', \"caf\\xe9\", it's]  # three\r\nroboflow:\r\n  version: 1",
        "names: [ 'a, b', café,  # more\n         'it''s' ]\ndownload: |\n  names: no",
        "names:\n  2: it's  # last\n\n  # first\n  0: a, b\n  1: 'café'\n",
        "names: {0: 'a, b', 1: café, 2: it's}",
        'names:\n- a, b\n- café\n-   "it\'s"\nnc: 3',
    ],
    ids=range(5),
)
def test_yaml_names_in_every_style(write_files, text):
    assert read_yaml(write_files({"data.yaml": text}) / "data.yaml").names == ["a, b", "café", "it's"]


def test_an_unlabelled_image_is_not_guessed_to_be_background(write_files, run_init):
    files = {f"images/{name}.jpg": None for name in ("train/1", "val/1", "val/2")}
    directory = write_files(files | {f"labels/{name}.txt": LABEL_LINE for name in ("train/1", "val/1", "train/2")})
    with pytest.raises(dn.DarknetError, match=r"val/2\.jpg: has no labels.*--unlabelled"):
        run_init(directory)
    assert run_init(directory, unlabelled="background")["images/val/2.jpg"] == ("valid", [])
    assert len(run_init(directory, unlabelled="skip")) == 2


def test_generated_split_is_deterministic_and_groups_duplicates(write_files, run_init):
    directory = write_files({f"{n}.jpg": None for n in range(10)} | {f"{n}.txt": LABEL_LINE for n in range(20)})
    for n in range(10):
        (directory / f"{n + 10}.jpg").write_bytes((directory / f"{n}.jpg").read_bytes())
    actual = run_init(directory)
    assert actual == run_init(directory)
    assert all(actual[f"{n}.jpg"] == actual[f"{n + 10}.jpg"] for n in range(10))


def test_given_names_set_the_order_and_must_cover_the_labels(read_voc_boxes, run_init):
    assert read_voc_boxes(make_voc_xml(), names=["dog", "cat"]) == CAT_BOXES and run_init.project.names == [
        "dog",
        "cat",
    ]
    with pytest.raises(dn.DarknetError, match=r"the class 'cat'.*did you mean Cat"):
        read_voc_boxes(make_voc_xml(), names=["Cat"])


def test_image_labeled_in_another_format_is_not_background(write_files, run_init):
    directory = write_files(
        {f"{name}.jpg": None for name in "abc"}
        | {"a.xml": make_voc_xml(), "b.xml": make_voc_xml(), "c.txt": LABEL_LINE}
    )
    with pytest.raises(dn.DarknetError, match=r"c\.txt: is the only label"):
        run_init(directory, unlabelled="background")


def test_labelimgs_predefined_classes_give_only_the_order(write_files, run_init):
    files = {
        "a.jpg": None,
        "a.xml": make_voc_xml(),
        "b.jpg.jpg": None,
        "b.jpg.xml": make_voc_xml().replace("cat", "dog"),
    }
    run_init(write_files(files | {"classes.txt": "dog\nperson\ncat"}))
    assert run_init.project.names == ["dog", "cat"]


@pytest.mark.parametrize("layout", ["{split}/{name}", "{name}/{split}", "all/{split}/{name}/images"])
def test_classifier_directories_give_class_and_split(write_files, root, tmp_path, layout):
    names = ["test tube", "train" if layout == "{split}/{name}" else "tram"]
    files = {f"{layout.format(split=s, name=n)}/1.jpg": None for s in ("train", "val") for n in names}
    project = dn.init_project(
        write_files(files | {"chart.png": None}), root / "tests/cases/classifier.cfg", tmp_path / "p"
    )
    assert (project.names, project.images) == (names, {"train": 2, "valid": 2, "test": 0})
    eval_set = build_eval_set(dn.read_cfg(project.cfg).info, project.data)
    expected = [tmp_path / "set" / layout.format(split="val", name=names[n]) for n in eval_set.class_ids]
    assert [image.resolve().parent for image in eval_set.images] == expected


def test_names_in_another_order_than_text_labels_use_are_refused(write_files, run_init):
    directory = write_files(
        {"a.jpg": None, "a.txt": LABEL_LINE, "b.jpg": None, "b.txt": LABEL_LINE, "classes.txt": "cat\ndog\n"}
    )
    with pytest.raises(dn.DarknetError, match="in another order"):
        run_init(directory, names=["dog", "cat"])


def test_originals_beside_a_split_are_not_trained_on(write_files, run_init):
    stems = "train/a", "val/b", "all/b"
    files = {f"{stem}.jpg": None for stem in stems} | {f"{stem}.txt": LABEL_LINE for stem in stems}
    actual = run_init(write_files(files | {"classes.txt": "cat\n"}))
    assert actual == {"train/a.jpg": ("train", CAT_BOXES), "val/b.jpg": ("valid", CAT_BOXES)}


def test_an_image_in_both_the_test_and_the_train_file_is_only_scored(write_files, run_init):
    files = {
        "test.json": make_coco_json("a.jpg"),
        "train.json": make_coco_json("a.jpg", "b.jpg"),
        "val.json": make_coco_json("c.jpg"),
    }
    assert run_init(write_files(files | dict.fromkeys(["a.jpg", "b.jpg", "c.jpg"])))["a.jpg"] == ("test", CAT_BOXES)


def test_directories_of_unlabeled_images_are_not_classes(write_files, root, tmp_path):
    names = [f"{directory}/images/{n}.jpg" for directory in ("train/cat", "train/dog", "val", "test") for n in range(3)]
    project = dn.init_project(write_files(dict.fromkeys(names)), root / "tests/cases/classifier.cfg", tmp_path / "p")
    assert project.names == ["cat", "dog"]


def test_a_project_made_from_a_project_keeps_its_difficult_boxes(write_files, run_init):
    text = make_voc_xml(VOC_OBJECT + VOC_OBJECT.replace("<bndbox>", "<difficult>1</difficult><bndbox>"))
    run_init(write_files({"train/a.jpg": None, "train/a.xml": text, "val/b.jpg": None, "val/b.xml": text}))
    run_init(run_init.project.data)
    (ground_truth,) = build_eval_set(dn.read_cfg(run_init.project.cfg).info, run_init.project.data).ground_truths
    assert sorted(ground_truth.ignored.tolist()) == [False, True]


def make_text_files(*stems, line=LABEL_LINE):
    images = {f"{stem}.jpg": None for stem in stems}
    return images | {f"{stem.replace('images', 'labels')}.txt": line for stem in stems}


@pytest.mark.parametrize("path", ["datasets/d", "d", "{root}/datasets/d"])
def test_yaml_path_selects_one_of_several_datasets(write_files, run_init, tmp_path, path):
    files = make_text_files(*(f"datasets/{name}/images/{split}/1" for name in "de" for split in ("train", "val")))
    text = f"path: {path.format(root=tmp_path / 'set')}\ntrain: images/train\nval: images/val\nnames: [cat]"
    directory = write_files(files | {"d.yaml": text})
    expected = {
        "datasets/d/images/train/1.jpg": ("train", CAT_BOXES),
        "datasets/d/images/val/1.jpg": ("valid", CAT_BOXES),
    }
    assert run_init(directory / "d.yaml") == run_init(directory) == expected


@pytest.mark.parametrize(
    "text",
    [
        "path: /content/gone\ntrain: images/a\nval: [images/b]\ntest: images/none",
        "train: /content/gone/images/a\nval: C:\\gone\\images\\b\ntest:",
        "path: .\ntrain: a.txt\nval: b.txt",
        "train: set/images/a\nval: ../old/images/b",
    ],
)
def test_a_yaml_file_gives_only_the_images_that_it_names(write_files, run_init, text):
    files = make_text_files("images/a/1", "images/b/1", "images/c/1")
    directory = write_files(files | {"a.txt": "./images/a/1.jpg", "b.txt": "data/images/b/1.jpg"})
    write_files({"data.yaml": text + "\nnames: [cat]", "args.yaml": "{ broken"})
    assert run_init(directory) == {"images/a/1.jpg": ("train", CAT_BOXES), "images/b/1.jpg": ("valid", CAT_BOXES)}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.yaml": "train: a\nnames: [x]", "b.yaml": "train: b\nnames: [x]"}, "several data sets"),
        ({"a.data": "train=a.txt", "b.data": "train=b.txt"}, "several data sets"),
        ({"a.yaml": "path: old\ntrain: a\nnames: [x]"} | make_text_files("old/a/1"), "has a, but its a.yaml means"),
    ],
)
def test_directory_with_ambiguous_datasets_is_rejected(write_files, run_init, files, message):
    with pytest.raises(dn.DarknetError, match=message):
        run_init(write_files(make_text_files("a/1", "a/2", "b/1") | files))


@pytest.mark.parametrize(
    ("line", "key"), [("0 .1 .2 .5 .3 .2 .8", ""), ("0 .3 .5 .4 .6 .9 .9 .1 .1", "kpt_shape: [2, 2]")]
)
def test_polygons_and_keypoints_of_an_ultralytics_set_become_boxes(write_files, run_init, line, key):
    directory = write_files(
        make_text_files("a", "b", line=f"{LABEL_LINE}{line}") | {"data.yaml": f"train: .\nnames: [cat]\n{key}"}
    )
    assert run_init(directory)["a.jpg"][1] == CAT_BOXES * 2


@pytest.mark.parametrize("pattern", ["{}.xml.txt", "{}.jpg.txt", "labels/0a1b2c3d-{}.txt", "labels/01234567__{}.txt"])
def test_labels_under_the_names_that_tools_give_are_paired(write_files, run_init, pattern):
    files = {"a.jpg": None, "b.jpg": None, "labels.txt": "cat"} | {pattern.format(n): LABEL_LINE for n in "ab"}
    assert run_init(write_files(files))["a.jpg"][1] == CAT_BOXES


def test_labels_that_match_no_image_are_named(write_files, run_init):
    with pytest.raises(dn.DarknetError, match=r"no image is named like label_a\.txt"):
        run_init(write_files({"a.jpg": None, "label_a.txt": LABEL_LINE}))


def test_a_converters_leftover_labels_are_ignored(write_files, run_init):
    leftovers = {f"Label/{name}.txt": "Cat 10 10 50 40" for name in "ab"}
    assert (
        run_init(write_files(make_text_files("a", "b") | leftovers | {"classes.txt": "cat"}))["a.jpg"][1] == CAT_BOXES
    )


def test_a_data_file_whose_valid_list_was_never_written_gets_a_split(write_files, run_init):
    files = {"a.data": "train=train.txt\nvalid=data/test.txt", "train.txt": "a.jpg\nb.jpg"}
    run_init(write_files(make_text_files("a", "b") | files) / "a.data")
    assert run_init.project.images == {"train": 1, "valid": 1, "test": 0}


def test_a_data_file_with_more_names_than_classes_is_refused(write_files, run_init):
    files = {
        "a.data": "classes=1\ntrain=t.txt\nnames=a.names",
        "t.txt": "a.jpg\nb.jpg",
        "a.names": "none\ncat",
    }
    with pytest.raises(dn.DarknetError, match="classes=1, but there are 2 names"):
        run_init(write_files(make_text_files("a", "b") | files) / "a.data")


@pytest.mark.parametrize(("info", "other"), [({"contributor": "Label Studio"}, [0, 0, 5, 5]), ({}, [10, 70, 20, 20])])
def test_oriented_boxes_with_the_stored_size_are_not_rotated(write_files, run_init, info, other):
    records = [COCO_RECORD, COCO_RECORD | {"image_id": 1, "bbox": other}]
    content = make_coco_json("a.jpg", "b.jpg", records=records) | {"info": info}
    directory = write_files({"a.jpg": (100, 50, 6), "b.jpg": (100, 50, 6), "result.json": content})
    assert run_init(directory)["a.jpg"][1] == [("cat", 20, 10, 100, 40)]


def test_images_annotated_by_detect_are_rejected(write_files, run_init):
    directory = write_files({"a.jpg": None, "b.jpg": None, "labels/a.txt": LABEL_LINE, "labels/b.txt": LABEL_LINE})
    entries = [json.dumps([name, (directory / name).stat().st_size, 0]) for name in ("a.jpg", "b.jpg")]
    with pytest.raises(dn.DarknetError, match="boxes drawn in"):
        run_init(write_files({".darknet-py-results": "\n".join(entries)}))


def test_image_with_text_labels_beside_a_coco_file_is_not_background(write_files, run_init):
    files = {
        "a.jpg": None,
        "b.jpg": None,
        "c.jpg": None,
        "c.txt": LABEL_LINE,
        "result.json": make_coco_json("a.jpg", "b.jpg"),
    }
    with pytest.raises(dn.DarknetError, match="only label of its image, but is in another format"):
        run_init(write_files(files), unlabelled="background")


def test_coco_files_of_two_tools_are_read_and_keypoint_files_are_ignored(write_files, run_init):
    files = {"instances_default.json": make_coco_json("a.jpg"), "result.json": make_coco_json("b.jpg")}
    files["person_keypoints_default.json"] = make_coco_json("a.jpg", records=[])
    assert set(run_init(write_files(files | {"a.jpg": None, "b.jpg": None}))) == {"a.jpg", "b.jpg"}


def test_labels_without_an_image_are_reported_in_a_flat_directory(write_files, run_init, caplog):
    files = {"a.jpg": None, "a.txt": LABEL_LINE, "b.jpg": None, "b.txt": LABEL_LINE, "README.txt": "4 classes"}
    run_init(write_files(files | {"c.heic": b"", "c.txt": LABEL_LINE}))
    assert "1 label files have no image" in caplog.text and "c.txt" in caplog.text


def test_output_images_of_detect_and_check_are_not_backgrounds(write_files, run_init):
    files = {"a.jpg": None, "a.txt": LABEL_LINE, "b.jpg": None, "predictions.jpg": None, "birds-batch.jpg": None}
    assert set(run_init(write_files(files), unlabelled="background")) == {"a.jpg", "b.jpg"}
