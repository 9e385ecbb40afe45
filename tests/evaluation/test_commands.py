"""`detector map`, `valid`, `recall` and `calc_anchors`, and `classifier valid`."""

import json
import re
import shutil
import subprocess
import tracemalloc

import cv2
import numpy as np
import pytest
from pytest import approx

import darknet_py as dn
from darknet_py.evaluation import result_writers as results


def test_map_states_its_protocol_as_text_and_json(cli, region_files, write_dataset):
    arguments = (
        "detector",
        "map",
        write_dataset(2),
        *region_files,
        "-iou_thresh",
        "0.2",
        "-points",
        "11",
        "-thresh",
        "0.1",
    )
    text, record = cli(*arguments).out, json.loads(cli(*arguments, "--json").out)
    assert "input 32 x 32, letterbox, dialect pjreddie, scores above 0.005, NMS 0.45" in text
    assert "used 11 Recall-points" in text and f"(mAP@0.20) = {record['map']:f}" in text
    assert (record["protocol"]["points"], record["counts"]["thresh"], record["images"]) == (11, 0.1, 5)
    coco = json.loads(cli(*arguments[:5], "--metric", "coco", "--dialect", "alexeyab", "--json").out)["protocol"]
    assert (coco["fitting"], coco["min_score"], coco["nms"]) == ("stretch", 0.001, 0.6)


def test_valid_writes_coco_results_with_the_annotation_files_ids(
    cli, region_files, write_dataset, write_annotations, tmp_path
):
    (tmp_path / "set.names").write_text("a\nb\nc\n")
    data = write_dataset(2, "names=set.names\neval=coco")
    assert (
        cli(
            "detector", "valid", data, *region_files, "--annotations", write_annotations({"b": 0, "a": 9, "c": 4})
        ).status
        == 0
    )
    results = json.loads((tmp_path / "results/coco_results.json").read_text())
    best = dn.load(*region_files).detect(tmp_path / "shot_0.png", 0.005)
    left, top, right, bottom = best.xyxy[0].clip(0, (80, 60, 80, 60))
    assert results[0] == {
        "image_id": "i0",
        "category_id": (9, 0, 4)[best.class_id[0]],
        "bbox": approx([left, top, right - left, bottom - top], abs=1e-3),
        "score": approx(best.confidence[0], abs=1e-5),
    }
    assert cli("detector", "valid", data, *region_files, "-out", "plain").status == 0
    results = json.loads((tmp_path / "results/plain.json").read_text())
    assert {record["image_id"] for record in results} == set(range(5))
    assert "--annotations" in cli("detector", "valid", write_dataset(2, "eval=coco", "x{}y"), *region_files).err


def test_valid_sanitizes_class_names_in_voc_filenames(cli, region_files, write_dataset, tmp_path):
    (tmp_path / "set.names").write_text("/../../a\nB\nb\n")
    assert cli("detector", "valid", write_dataset(2, "names=set.names"), *region_files).status == 0
    names = sorted(path.name.removeprefix("comp4_det_test_") for path in (tmp_path / "results").iterdir())
    assert names == ["B.txt", "_.._.._a.txt", "b_2.txt"]
    detections = dn.load(*region_files).detect(tmp_path / "shot_0.png", 0.005)
    best = detections[detections.class_id == 1]
    stem, *values = (tmp_path / "results/comp4_det_test_B.txt").read_text().split()[:6]
    expected = [best.confidence[0], *(best.xyxy[0] + 1).clip(1, (80, 60, 80, 60))]
    assert (stem, [float(value) for value in values]) == ("shot_0", approx(expected, abs=1e-3))


def test_classifier_valid_counts_top_one_and_top_k_on_center_crops(cli, write_random_model, tmp_path):
    files, image_array = (
        write_random_model("classifier"),
        np.random.default_rng(0).integers(0, 255, (40, 70, 3), np.uint8),
    )
    labels = ["ant", "bee", "cat", "doe", "eel"]
    ranked = [prediction.class_id for prediction in dn.load(*files).classify(image_array, fitting="square")]
    images = [f"{n}_{labels[ranked[rank]]}.png" for n, rank in enumerate((0, 1, 1, 4))]
    for image in images:
        cv2.imwrite(image, image_array)
    (tmp_path / "list.txt").write_text("\n".join(images))
    (tmp_path / "labels.txt").write_text("\n".join(labels))
    (tmp_path / "set.data").write_text("valid=list.txt\nlabels=labels.txt\ntop=2")
    result = cli("classifier", "valid", "set.data", *files, "--pictures", "out")
    assert "32 x 32, square" in result.out and "3: top 1: 0.250000, top 2: 0.750000" in result.out
    assert (tmp_path / "out/confusion.png").exists()
    assert dn.evaluate(dn.load(*files), "set.data", top=5).top_k == 1
    assert "classifier valid" in cli("detector", "map", "set.data", *files).err


@pytest.mark.parametrize("command", ["map", "valid", "recall"])
def test_the_forks_flags_select_the_fork_and_the_first_line_names_the_device(cli, region_files, write_dataset, command):
    flags = "-dont_show", "-ext_output", "-gpus", "0", "-hier", "0.5", "-benchmark_layers"
    status, out, err = cli("detector", *flags, command, write_dataset(2), *region_files)
    assert status == 0 and "stretch, dialect alexeyab" in out and "-ext_output is ignored" in err
    assert next(line for line in err.split("\n") if "warning" not in line).startswith("Running on ")
    assert ("Total Detection Time: " in err) == (command != "recall")
    assert "letterbox, dialect alexeyab" in cli("detector", command, write_dataset(2), *region_files, "-letter_box").out


def test_without_valid_the_train_list_is_scored_and_the_report_says_so(cli, region_files, write_dataset):
    data = write_dataset(2)
    expected = cli("detector", "map", data, *region_files).out
    data.write_text("train=list.txt")
    assert cli("detector", "map", data, *region_files).out == expected
    assert "5 of these images are in the train list" in expected
    assert cli("detector", "valid", data, *region_files).status == 0
    assert "has no test entry" in cli("detector", "map", data, *region_files, "--split", "test").err


def test_valid_writes_bdd_kitti_and_imagenet_as_the_fork_does(cli, region_files, write_dataset, tmp_path):
    (tmp_path / "set.names").write_text('a "b"\nc\nd\n')
    detections = dn.load(*region_files, names=tmp_path / "set.names").detect(
        write_dataset(2).with_name("shot_0.png"), 0.005
    )
    _, score, label, name = next(iter(detections))
    box = detections.xyxy[0].clip(0, (80, 60, 80, 60)).tolist()
    for format_name in ("bdd", "kitti", "imagenet") * 2:  # the second time, each replaces its own files
        assert (
            cli("detector", "valid", write_dataset(2, f"names=set.names\neval={format_name}"), *region_files).status
            == 0
        )
    record = json.loads((tmp_path / "results/bdd_results.json").read_text())[0]
    assert (record["name"], record["category"]) == ("shot_0.png", name)
    assert [*record["bbox"], record["score"]] == approx([*box, score], abs=1e-3)
    category, *values = (tmp_path / "results/kitti_results/data/shot_0.txt").read_text().split()[:16]
    expected = [-1, -1, -10, *box, -1, -1, -1, -1000, -1000, -1000, -10, score]
    assert (category, list(map(float, values))) == (name.replace(" ", "_"), approx(expected, abs=1e-3))
    values = (tmp_path / "results/imagenet-detection.txt").read_text().split()[:7]
    assert list(map(float, values)) == approx([1, label + 1, score, *box], abs=1e-3)


def test_valid_streams_results_and_keeps_earlier_files_on_failure(region_files, write_dataset, tmp_path, monkeypatch):
    model, data = dn.load(*region_files), write_dataset(2)
    paths, _ = results.write_results(model, data, output_directory=tmp_path / "out")
    expected = [path.read_text() for path in paths]
    monkeypatch.setattr(results, "MAX_BUFFERED_CHARACTERS", 10_000)
    assert [
        path.read_text() for path in results.write_results(model, data, output_directory=tmp_path / "out")[0]
    ] == expected
    (tmp_path / "shot_4.png").write_text("text")
    with pytest.raises(dn.DarknetError, match="shot_4"):
        results.write_results(model, data, output_directory=tmp_path / "out")
    assert [path.read_text() for path in sorted((tmp_path / "out").iterdir())] == expected

    def generate_detections(*_):
        tracemalloc.start()
        box, classes = np.ones((2000, 4), np.float32), np.arange(2000) % 3
        return (dn.Detections(box.copy(), box[:, 0] / 2, classes.copy(), "abc", (9, 9)) for _ in range(20))

    monkeypatch.setattr(results, "predict_shard", generate_detections)
    (tmp_path / "list.txt").write_text("shot_0.png\n" * 20)
    results.write_results(model, data, output_directory=tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20  # the text has 2 MB


@pytest.mark.parametrize(
    ("arguments", "existing_name"),
    [
        ("valid --results . -out shot_", "shot_0.txt"),
        ("valid --results . -out other --annotations coco.json", "other.json"),
        ("map --pictures .", "curves.png"),
        ("map --report index.html", "index.html"),
        ("map --report labels.html", "labels.csv"),
        ("calc_anchors -show", "cloud.png"),
    ],
)
def test_no_output_replaces_a_file_of_another_type(
    cli, region_files, write_dataset, write_annotations, tmp_path, arguments, existing_name
):
    data, (command, *flags) = write_dataset(2), arguments.split()
    write_annotations({"0": 1, "1": 2, "2": 3})
    content = "0 0.500000 0.500000 0.500000 0.500000\n" if existing_name.startswith("shot") else '{"images": []}'
    (tmp_path / existing_name).write_text(content)
    status, out, err = cli("detector", command, data, *region_files[: 1 if command == "calc_anchors" else 2], *flags)
    assert (status, out) == (2, "") and f"{existing_name}: would be overwritten" in err
    assert (tmp_path / existing_name).read_text() == content


def test_calc_anchors_writes_the_forks_two_files_and_draws_on_request(cli, write_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("darknet_py.pipeline.window.has_window", lambda: False)
    arguments = "detector", "calc_anchors", write_dataset(2, "classes=3"), "-num_of_clusters", 1, "-width", 400
    for _ in range(2):
        assert "counters_per_class = 3, 2, 0\n" in cli(*arguments, "-height", 200, "-show").out
    assert (tmp_path / "anchors.txt").read_text() == "200,100"
    assert (tmp_path / "counters_per_class.txt").read_text() == "counters_per_class = 3, 2, 0"
    assert cv2.imread("cloud.png").std() > 0
    assert json.loads(cli(*arguments, "-height", 200, "--json").out)["lines"] == ["200,100"]


def test_recall_output_matches_c(cli, debian, region_files, tmp_path):
    rng, images = np.random.default_rng(0), [f"data/{index}.jpg" for index in range(4)]
    (tmp_path / "data").mkdir()
    for image in images:  # C finds the labels of a .jpg only, and reads a PNG under that name exactly
        cv2.imwrite("image.png", rng.integers(0, 255, (60, 80, 3), np.uint8))
        shutil.copy("image.png", image)
        boxes = np.hstack((rng.uniform(0.3, 0.7, (9, 2)), rng.uniform(0.05, 0.5, (9, 2))))
        np.savetxt(image.replace(".jpg", ".txt"), boxes, "0 %f %f %f %f")
    (tmp_path / "data/coco_val_5k.list").write_text("\n".join(images) + "\n")  # the only list that it reads
    (tmp_path / "set.data").write_text("valid=data/coco_val_5k.list")
    arguments = "detector", "recall", "set.data", *region_files
    c_process = subprocess.run(["darknet", *arguments], capture_output=True, text=True, check=True, cwd=tmp_path)
    actual = cli(*arguments, "--fitting", "stretch")
    expected = re.findall(".*RPs/Img.*", c_process.stderr)
    assert len(expected) == 4 and not expected[-1].endswith((":0.00%", ":100.00%"))
    assert re.findall(".*RPs/Img.*", actual.err) == expected


def test_valid_rejects_images_with_the_same_stem(cli, region_files, write_dataset, tmp_path):
    data = write_dataset(2)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/shot_0.png").write_bytes((tmp_path / "shot_1.png").read_bytes())
    (tmp_path / "list.txt").write_text("shot_0.png\nother/shot_0.png")
    assert "would share its results with" in cli("detector", "valid", data, *region_files).err
