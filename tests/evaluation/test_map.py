"""`map`, and `evaluate` on a project or a labelled directory."""

import json
import shutil
from pathlib import Path

import pytest

import darknet_py as dn
from darknet_py.data.datafile import read_data_file
from darknet_py.data.labels import find_label_path
from darknet_py.data.synthetic import write_scenes


@pytest.fixture(scope="module")
def scenes_data(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), 30)


@pytest.fixture(scope="module")
def expected_aps(scenes_data):
    """Each class's AP by `detector map`, which is tested against C."""
    return {score.name: score.ap for score in dn.evaluate(dn.load("demo"), scenes_data, iou_thresh=0.8).classes}


def copy_valid_images(data, directory, names):
    """Copy the valid images to `directory`, with the class order reversed and the classes called `names`."""
    Path(directory).mkdir()
    for image in read_data_file(data).read_images("valid"):
        rows = [line.split(maxsplit=1) for line in find_label_path(image).read_text().splitlines()]
        Path(directory, f"{image.stem}.txt").write_text("".join(f"{3 - int(i)} {box}\n" for i, box in rows))
        shutil.copy(image, directory)
    Path(directory, "classes.txt").write_text("\n".join(names))


def test_a_directory_is_matched_to_the_model_by_class_name(cli, scenes_data, expected_aps):
    assert len(set(expected_aps.values())) == 4
    first, second, _, fourth = expected_aps
    copy_valid_images(scenes_data, "photos", [fourth.upper(), "blob", second, first])
    result = cli("map", "demo", "--data", "photos", "--iou-thresh", 0.8, "--json")
    expected = {fourth.upper(): expected_aps[fourth], second: expected_aps[second], first: expected_aps[first]}
    assert {row["name"]: row["ap"] for row in json.loads(result.out)["classes"]} == pytest.approx(expected)
    assert "1 classes are not scored, since demo.cfg lacks them: blob" in result.err
    assert dn.evaluate(dn.load("demo"), "photos", iou_thresh=0.8).value == pytest.approx(sum(expected.values()) / 3)


def test_a_project_is_scored_as_by_detector_map(cli, scenes_data):
    project = dn.init_project(scenes_data, "demo", "shapes")
    expected = cli("detector", "map", project.data, project.cfg, project.weights)
    assert expected.status == 0 and cli("map", "shapes").out == expected.out
    assert f"{dn.evaluate(dn.load(project), project)}\n" == expected.out
    record = json.loads(cli("map", "shapes", "--split", "all", "--json").out)
    assert (record["images"], record["also_in_train"]) == (30, project.images["train"])


def test_several_models_share_one_table(cli, scenes_data, expected_aps):
    dn.init_project(scenes_data, "demo", "two", classes=["star", "circle"])
    arguments = "map", "demo", "two", "two/two-start.weights", "--data", scenes_data, "--iou-thresh", 0.8
    rows = {cells[0]: cells[-2:] for line in cli(*arguments).out.splitlines() if (cells := line.split())}
    assert rows["class"] == ["demo", "two/two-start.weights"]
    assert rows["square"] == [f"{100 * expected_aps['square']:.2f}", "-"]
    assert list(map(float, rows["star"])) == pytest.approx([100 * expected_aps["star"]] * 2, abs=0.01)
    assert float(rows["mean"][0]) == pytest.approx(50 * (expected_aps["star"] + expected_aps["circle"]), abs=0.01)
    assert [record["model"] for record in json.loads(cli(*arguments, "--json").out)] == rows["class"]


def test_a_classifier_gets_its_accuracy_on_class_directories(cli, write_random_model, tmp_path):
    data = write_scenes(tmp_path / "portraits", 20, classification=True)
    cfg, weights = write_random_model("classifier")
    project = dn.init_project(data, cfg, "pets", weights=weights)
    data_file = read_data_file(project.data)
    for image in data_file.read_images("train"):
        directory = Path("photos", project.names[int(image.parent.name.removeprefix("class-"))])
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(image, directory)
    expected = json.loads(cli("classifier", "valid", project.data, "pets", "--split", "train", "--json").out)
    assert json.loads(cli("map", "pets", "--data", "photos", "--json").out)["classes"] == expected["classes"]
    assert "Top-1 accuracy in percent" in cli("map", "pets", "pets").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo"], "there are no images to score"),
        (["demo", "photos"], "photos: is not a model; give a data set with --data"),
        (["demo", "--data", "photos"], "has none of the classes of demo.cfg"),
        (["demo", "--data", "photos", "--split", "test"], "has no split 'test'; choose from all"),
        (["demo", "demo", "--data", "photos", "--report", "a.html"], "take one model"),
    ],
)
def test_errors_name_their_cause(cli, scenes_data, arguments, message):
    copy_valid_images(scenes_data, "photos", ["cat", "dog", "fox", "owl"])
    result = cli("map", *arguments)
    assert result.status == 2 and message in result.err
