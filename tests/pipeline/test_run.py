"""Runs over files: what is saved, and what survives a failure."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

import darknet_py as dn
from darknet_py.data import manifest
from darknet_py.data.labels import read_labels
from darknet_py.pipeline.sources import parse_source
from darknet_py.utils.prefetch import take_batch


def list_files(directory):
    """Return the sorted relative paths of all files under `directory`."""
    return sorted(path.relative_to(directory).as_posix() for path in Path(directory).rglob("*") if path.is_file())


def test_images_labels_and_crops_mirror_the_input_directory(run_detection):
    first, _ = run_detection("in", "out", labels=True, crops=True)
    assert {"a.jpg", "sub/a.jpg", "labels/a.txt", "labels/sub/a.txt"} < set(list_files("out"))
    np.testing.assert_allclose(read_labels("out/labels/a.txt", 4)[:, :4], first.found.xywh, atol=0.01)
    best = next(iter(first.found))
    crop = cv2.imread(f"out/crops/{best.class_id}-{best.name}/a-1.jpg")
    assert crop.shape[1::-1] == pytest.approx(np.subtract(best.xyxy[2:], best.xyxy[:2]), abs=1)


@pytest.mark.parametrize("location", ["in", "in/**/*.jpg"])
def test_a_second_run_skips_and_replaces_the_first_ones_results(run_detection, location):
    run_detection(location, "in/out", crops=True)
    assert len(run_detection(location, "in/out", crops=True, thresh=1)) == 2
    assert list_files("in/out") == [manifest.MANIFEST_NAME, "a.jpg", "sub/a.jpg"]  # and no stale crops


def test_inputs_ground_truth_and_corrected_labels_are_never_overwritten(run_detection, demo_image):
    for out in ("in", "in/a.jpg"):
        with pytest.raises(dn.DarknetError, match="is an input"):
            run_detection("in/a.jpg", out)
    with pytest.raises(dn.DarknetError, match="would be overwritten"):
        run_detection("in/a.jpg", "in/sub")
    assert Path("in/a.jpg").read_bytes() == Path("in/sub/a.jpg").read_bytes() == demo_image.read_bytes()
    run_detection("in", "out", labels=True)
    Path("out/labels/a.txt").write_text("0 .5 .5 .1 .1\n")
    run_detection("in", "out", labels=True)
    assert Path("out/labels/a.txt").read_text() == "0 .5 .5 .1 .1\n"


def test_class_names_cannot_cause_path_traversal(run_detection, tmp_path):
    model = dn.load("demo", names=["../../x", str(tmp_path / "y"), "..", "C:\\" + "z" * 999])
    (result,) = dn.detect_sources(model, "in/a.jpg", "out", crops=True, draw=False)
    crops = [name for name in list_files(".") if name.endswith(".jpg") and not name.startswith("in/")]
    assert len(crops) == len(result.found) > 0
    assert all(name.startswith("out/crops/") and name.count("/") == 3 for name in crops)


def test_the_manifest_cannot_remove_files_outside_its_directory(run_detection):
    os.makedirs("out/crops")
    os.symlink("../../in", "out/crops/link")
    status = Path(shutil.copy("in/a.jpg", "in/a-1.jpg")).stat()
    entry = json.dumps(["crops/link/a-1.jpg", status.st_size, status.st_mtime_ns])
    Path("out", manifest.MANIFEST_NAME).write_text(f'{entry}\n7\n["cut sh')
    run_detection("in/a.jpg", "out", crops=True)
    assert os.path.exists("in/a-1.jpg")


def test_classes_may_be_an_iterator(run_detection, model, demo_image):
    expected = len(model.detect(demo_image, classes=[0]))
    assert expected
    assert [len(result.found) for result in run_detection("in", classes=iter([0]))] == [expected] * 2


@pytest.mark.parametrize(
    "url",
    [
        "rtsp://me:secret@cam/v",
        "rtsp://cam/user=me&password=secret&channel=1",
        "http://cam/v?u=a@b.c&pwd=secret",
    ],
)
def test_a_stream_name_contains_no_password(url):
    assert "secret" not in str(parse_source(url))


def test_an_unreadable_directory_is_reported_and_other_inputs_are_processed(run_detection, monkeypatch):
    def scandir(path, original_scandir=os.scandir):
        if str(path).endswith("sub"):
            raise PermissionError(13, "Permission denied", path)
        return original_scandir(path)

    with monkeypatch.context() as patch, pytest.raises(dn.DarknetError, match="1 of the inputs failed"):
        patch.setattr(os, "scandir", scandir)
        patch.setattr(os, "access", lambda path, mode: not str(path).endswith("sub"))
        run_detection("in", "out")
    assert Path("out/a.jpg").exists()


def test_a_call_that_is_never_iterated_saves_results_or_warns(model, run_detection, caplog):
    with pytest.raises(FileNotFoundError):
        dn.detect_sources(model, "missing.jpg", out="out")
    dn.detect_sources(model, "in", out="out")
    assert list_files("out") == [manifest.MANIFEST_NAME, "a.jpg", "sub/a.jpg"] and not caplog.text
    dn.detect_sources(model, "in")
    assert "did nothing" in caplog.text


def test_the_longest_file_names_get_their_crops_and_labels(run_detection):
    os.mkdir("long")
    for last in "ab":
        shutil.copy("in/a.jpg", f"long/{'é' * 125}{last}.jpg")
    shutil.copy("in/a.jpg", f"long/{'é' * 125}a.png")
    for _ in range(2):
        results = run_detection("long", "out", crops=True, labels=True)
        assert len(list_files("out/crops")) == 3 * len(results[0].found) and len(list_files("out/images")) == 3


def test_batch_time_is_divided_among_images_and_excludes_reading(model, run_detection, monkeypatch):
    clock, batch_sizes, on_images = [0.0], [], type(model.engine).run_batch

    def run_timed(engine, batch):
        clock[0] += 8
        batch_sizes.append(len(batch.plans))
        return on_images(engine, batch)

    def take_batch_slowly(*arguments):
        clock[0] += 100
        return take_batch(*arguments)

    monkeypatch.setattr(type(model.engine), "run_batch", run_timed)
    monkeypatch.setattr(type(model), "batch_size", 4)
    monkeypatch.setattr("darknet_py.inference.batches.take_batch", take_batch_slowly)
    monkeypatch.setattr("darknet_py.inference.batches.time", SimpleNamespace(perf_counter=lambda: clock[0]))
    results = run_detection(["in/a.jpg"] * 10, "out")
    assert batch_sizes == [4, 4, 2] and [result.seconds for result in results] == [2] * 8 + [4] * 2


def test_many_threads_keep_the_order_and_the_list_of_results(model, run_detection, demo_image, monkeypatch):
    monkeypatch.setattr(model.backend, "decode_thread_count", 6)
    os.mkdir("many")
    for index in range(20):
        cv2.imwrite(f"many/{index}.png", cv2.imread(str(demo_image))[:96, : 80 + index])
    for _ in range(2):
        results = run_detection("many", "out", labels=True)
        assert [result.found.size[0] for result in results] == list(range(80, 100))
    assert all(map(manifest.OutputManifest("out").is_unchanged_output, list_files("out")[1:]))
