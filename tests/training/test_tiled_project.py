"""Training on tiles, and the commands that tile in the same way."""

import gc
import json
import tempfile
from collections import Counter
from contextlib import closing

import cv2
import numpy as np
import pytest

import darknet_py as dn
from darknet_py.cfg.settings import Settings
from darknet_py.data.datafile import read_data_file
from darknet_py.data.tiles import crop_boxes
from darknet_py.ops.boxes import cxcywh_to_xyxy
from darknet_py.training.data import image_store
from darknet_py.training.data.loader import load_batches
from darknet_py.training.data.split import load_split

IMAGE_SIZE, BOX_SIZE, TILE = (320, 200), 12, 64


@pytest.fixture(scope="module")
def large_images(tmp_path_factory):
    """Write 5 dark images, each with 6 white squares that are too small for a 32-pixel input."""
    directory, rng = tmp_path_factory.mktemp("large"), np.random.default_rng(0)
    for index in range(5):
        image, lines = rng.integers(0, 60, (5, 8, 3), np.uint8).repeat(40, 0).repeat(40, 1), []
        for column in range(6):
            left, top = 50 * column + rng.integers(30), rng.integers(IMAGE_SIZE[1] - BOX_SIZE)
            image[top : top + BOX_SIZE, left : left + BOX_SIZE] = 255
            box = np.array([left + BOX_SIZE / 2, top + BOX_SIZE / 2, BOX_SIZE, BOX_SIZE]) / (IMAGE_SIZE * 2)
            lines.append(f"0 {' '.join(map(str, box))}\n")
        cv2.imwrite(str(directory / f"{'abcde'[index]}.png"), image)
        (directory / f"{'abcde'[index]}.txt").write_text("".join(lines))
    return directory


@pytest.fixture
def project(large_images, write_tiny_cfg, write_random_model):
    cfg, weights = write_random_model(write_tiny_cfg())
    project = dn.init_project(large_images, cfg, "tiled", weights=weights, tile=TILE, iterations=2, batch=4)
    assert project.images["train"] == 4
    return project


def load_store(project, **options):
    return load_split(dn.read_cfg(project.cfg), read_data_file(project.data), **options)


@pytest.mark.parametrize(("augment", "tile_count"), [(True, 6), (False, 6 * 4)])
def test_tiles_have_the_images_resolution_and_their_own_boxes(project, augment, tile_count):
    store, rng, whole_box_count = load_store(project, augment=augment), np.random.default_rng(0), 0
    assert len(store) == 4 * tile_count
    for index in range(len(store)):
        image, boxes = store.load_sample(rng, index)
        assert image.shape == (TILE, TILE, 3)
        for left, top, right, bottom in (cxcywh_to_xyxy(boxes) * TILE).round().astype(int):
            assert (image[top:bottom, left:right] == 255).all()
            whole_box_count += right - left == bottom - top == BOX_SIZE
            image[top:bottom, left:right] = 0
        assert cv2.erode(image, np.ones((4, 4)), borderValue=0).max() < 255, "an object has no box"
    assert whole_box_count >= 18


def test_a_truncated_box_is_dropped_only_if_little_of_it_is_visible():
    boxes = np.float32([(0.1, 0.05, 0.02, 0.02, 0), (0.108, 0.05, 0.02, 0.02, 1), (0.33, 0.05, 0.5, 0.02, 2)])
    cropped = crop_boxes(boxes, (1000, 1000), np.array([0, 0, 100, 100]))
    np.testing.assert_allclose(cropped, [(0.95, 0.5, 0.1, 0.2, 0), (0.9, 0.5, 0.2, 0.2, 2)], atol=1e-5)


def test_images_beyond_the_memory_cache_are_decoded_once_into_temporary_files(project, monkeypatch, tmp_path):
    decode_counts, read_image = Counter(), image_store.read_image
    monkeypatch.setattr(image_store, "read_image", lambda path: decode_counts.update([path]) or read_image(path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    disk_store, memory_store = load_store(project), load_store(project)
    memory_store.set_cache(np.zeros(memory_store.get_cache_bytes(1 << 30), np.uint8).data)
    for seed in range(40):
        from_disk, from_memory = (s.load_sample(np.random.default_rng(seed)) for s in (disk_store, memory_store))
        np.testing.assert_equal(from_disk, from_memory)
    assert list(decode_counts.values()) == [2] * 4
    assert len(list(tmp_path.glob("darknet_py-tiles-*/*"))) == 4
    del disk_store, memory_store
    gc.collect()
    assert not list(tmp_path.glob("darknet_py-tiles-*"))


@pytest.mark.slow
def test_workers_give_the_same_tiles(project, caplog):
    graph, results = dn.read_cfg(project.cfg), []
    for worker_count in 0, 1:
        with closing(load_batches(graph, load_store(project), range(1, 3), range(4), 0, worker_count)) as batches:
            results.append([[tensor.numpy() for tensor in batch] for batch in batches])
    np.testing.assert_equal(*results)
    assert "workers have failed" not in caplog.text


def test_init_suggests_tiles_only_where_they_help(large_images, detector_data, write_tiny_cfg, cli):
    cfg = write_tiny_cfg()
    assert "from 12 pixels to 1.2 in the input" in cli("init", large_images, "--from", cfg, "--out", "a").err
    assert "`init --tile 32`" in cli("check", "a").out
    assert "--tile" not in cli("init", large_images, "--from", cfg, "--out", "b", "--tile", 64).err
    assert "--tile" not in cli("init", detector_data, "--from", cfg, "--out", "c", "--size", 64).err


@pytest.mark.parametrize(("options", "input_length", "box_size"), [([], 64, 12), (["--size", 32], 32, 6)])
def test_check_measures_the_boxes_in_a_tile(large_images, write_tiny_cfg, cli, options, input_length, box_size):
    assert cli("init", large_images, "--from", write_tiny_cfg(), "--out", "a", "--tile", 64, *options).status == 0
    report = dn.check_data("a", picture="sheet.jpg")
    assert dn.read_cfg("a/a.cfg").input_size == (input_length, input_length)
    assert report.box_sizes["width"] == pytest.approx([box_size] * 5, abs=0.01)
    assert report.ok and report.picture


def test_an_epoch_counts_tiles(project, large_images, monkeypatch, no_chart):
    entries = []
    dn.train(project, epochs=1, evaluate=False, callback=entries.append)
    assert entries[-1].images == 4 * 6
    monkeypatch.setattr("darknet_py.project.recipe.MIN_ITERATIONS", 1)
    assert dn.init_project(large_images, project, "default", batch=4).iterations == 300  # 40 * 24 / 4, rounded up


def test_a_later_round_keeps_the_settings_unless_they_are_given(project, large_images, cli):
    cli("init", large_images, "--from", "tiled", "--out", "b", "--flip-vertical", "--quarter-turns")
    cli("init", large_images, "--from", "b", "--out", "c", "--tile", 0, "--no-flip-vertical")
    recipe = dn.read_cfg(project.cfg).settings.recipe
    assert dn.read_cfg("b/b.cfg").settings == Settings(recipe, tile=TILE, flip_vertical=True, quarter_turns=True)
    assert dn.read_cfg("c/c.cfg").settings == Settings(recipe, quarter_turns=True)


@pytest.mark.parametrize(("tile", "classifier"), [(31, False), (64, True)])
def test_impossible_tiles_are_rejected(large_images, write_tiny_cfg, tile, classifier):
    with pytest.raises(dn.DarknetError, match=f"cannot train on tiles of {tile}"):
        dn.init_project(large_images, write_tiny_cfg(classifier=classifier), "a", tile=tile)


def test_detection_and_scores_use_the_projects_tiles(cli, demo_image):
    """The demo model finds shapes in each cell of a 4 x 4 mosaic only if it runs on tiles."""
    cli("scenes", "scenes", "--count", 10)
    cli("init", "scenes", "--from", "demo", "--out", "tiled", "--tile", 320, "--size", dn.load("demo").info.input.width)
    cell = cv2.imread(str(demo_image))
    cv2.imwrite("mosaic.png", np.tile(cv2.resize(cell, (320, 240)), (4, 4, 1)))
    model = dn.load("tiled")
    cell_count, tiled_count = len(model.detect(cv2.resize(cell, (320, 240)), 0.5)), len(model.detect("mosaic.png", 0.5))
    assert cell_count and tiled_count == pytest.approx(16 * cell_count, rel=0.2)
    assert len(model.detect("mosaic.png", 0.5, tile=0)) < tiled_count / 2
    result = cli("detect", "tiled", "mosaic.png", "--thresh", 0.5, "--json", "--no-draw")
    assert len(json.loads(result.out)[0]["objects"]) == tiled_count
    assert dn.evaluate(model, "tiled/tiled.data").as_dict()["protocol"]["tile"] == 320
    assert "tile=320" in cli("info", "tiled").out


@pytest.mark.slow
def test_an_export_keeps_the_tiles_and_calibrates_on_them(cli):
    pytest.importorskip("onnxruntime")
    cli("scenes", "scenes", "--count", 10)
    cli("init", "scenes", "--from", "demo", "--out", "tiled", "--tile", 160)
    result = cli("export", "tiled", "--precision", "int8", "--data", "tiled/tiled.data", "--json")
    assert result.status == 0, result.err
    scores = json.loads(result.out)
    assert scores["before"] > 0.3 and scores["after"] == pytest.approx(scores["before"], abs=0.1)
    assert dn.load("tiled.onnx").info.tile == 160
