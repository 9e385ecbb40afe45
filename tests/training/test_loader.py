"""Batches from this process and from workers, and what happens when workers fail."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
from contextlib import closing

import cv2
import numpy as np
import pytest
import torch

from darknet_py.data.datafile import read_data_file
from darknet_py.training.data import image_store, loader
from darknet_py.training.data.image_store import get_cached_size
from darknet_py.training.data.loader import load_batches
from darknet_py.training.data.split import load_split


def load_test_batches(graph, data, worker_count=0, transform=None, sample_indices=range(11), iterations=range(8, 14)):
    store = load_split(graph, read_data_file(data), transform=transform)
    return load_batches(graph, store, iterations, sample_indices, 5, worker_count)


def assert_batches_equal(actual, expected):
    for actual_batch, expected_batch in zip(actual, expected, strict=True):
        assert torch.equal(actual_batch.images, expected_batch.images) and torch.equal(
            actual_batch.targets, expected_batch.targets
        )


def test_workers_and_a_cache_of_any_size_give_the_same_batches(make_tiny_graph, detector_data, monkeypatch, caplog):
    graph = make_tiny_graph({3: "random=1"}, mosaic=1, hue=0.1, max_batches=200)
    expected = list(load_test_batches(graph, detector_data))
    assert len({batch.images.shape for batch in expected}) == 2
    assert_batches_equal(load_test_batches(graph, detector_data, worker_count=2), expected)
    monkeypatch.setattr(loader, "_MIN_CACHE_BYTES", 30_000)  # three of the twelve images
    assert_batches_equal(load_test_batches(graph, detector_data), expected)
    assert not caplog.text and not multiprocessing.active_children()


def test_sample_indices_select_rows_of_the_full_batch(make_tiny_graph, detector_data):
    full_batch, partial_batch = (
        next(load_test_batches(make_tiny_graph(), detector_data, sample_indices=sample_indices))
        for sample_indices in (range(8), [2, 3, 6, 7])
    )
    assert torch.equal(partial_batch.images, full_batch.images[[2, 3, 6, 7]])


def test_each_image_is_decoded_once(make_tiny_graph, detector_data, monkeypatch):
    read, paths = image_store.read_image, []
    monkeypatch.setattr(image_store, "read_image", lambda path: paths.append(path) or read(path))
    list(load_test_batches(make_tiny_graph(), detector_data))
    assert len(paths) == len(set(paths)) == 12


def test_large_images_are_cached_downscaled_with_unchanged_boxes(make_tiny_graph, detector_data, tmp_path):
    assert get_cached_size((4000, 3000), 416) == (1000, 750) and get_cached_size((1280, 720), 416) == (1280, 720)
    large_directory = shutil.copytree(detector_data.parent, tmp_path / "large")
    for path in large_directory.glob("images/*.jpg"):
        cv2.imwrite(str(path), cv2.resize(cv2.imread(str(path)), (640, 480)))
    for expected, actual in zip(
        load_test_batches(make_tiny_graph(), detector_data),
        load_test_batches(make_tiny_graph(), large_directory / detector_data.name),
    ):
        np.testing.assert_allclose(actual.targets, expected.targets, atol=1e-6)
        assert (actual.images.float() - expected.images).abs().mean() < 4  # of 255: resized twice, and JPEG


def test_killed_worker_warns_once_and_loses_no_batch(make_tiny_graph, detector_data, caplog):
    with closing(load_test_batches(make_tiny_graph(), detector_data, worker_count=1)) as stream:
        first = next(stream)
        multiprocessing.active_children()[0].kill()
        assert_batches_equal([first, *stream], load_test_batches(make_tiny_graph(), detector_data))
    assert caplog.text.count("the workers have failed (one has died)") == 1


@pytest.mark.parametrize("cause", ["daemon", "pickle", "error"])
def test_worker_failure_falls_back_to_in_process_loading(make_tiny_graph, detector_data, caplog, monkeypatch, cause):
    parent_pid, lock = os.getpid(), threading.Lock() if cause == "pickle" else None
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", cause == "daemon")

    def transform(**inputs):
        assert os.getpid() == parent_pid, lock
        return inputs

    assert_batches_equal(
        load_test_batches(make_tiny_graph(), detector_data, 1, transform),
        load_test_batches(make_tiny_graph(), detector_data, 0, transform),
    )
    reason = {"daemon": "daemonic processes", "pickle": "cannot pickle", "error": "AssertionError"}[cause]
    assert caplog.text.count(f"the workers have failed ({reason}") == 1


def test_workers_do_not_import_torch():
    script = "import sys, darknet_py.training.data.loader; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
