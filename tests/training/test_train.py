"""End-to-end runs on tiny networks: output files, resuming and input validation."""

import errno
import glob
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import darknet_py as dn
from darknet_py.backends.training import TrainingBackend
from darknet_py.data.datafile import read_data_file
from darknet_py.graph import parse_cfg
from darknet_py.training import checkpoint as checkpoint_module
from darknet_py.training import loop as loop_module
from darknet_py.training.chart import TrainingChart
from darknet_py.training.data.image_store import ImageStore
from darknet_py.training.data.loader import load_batches
from darknet_py.training.trainer import Trainer
from darknet_py.weights.init import generate_random_weights
from darknet_py.weights.io import read_header

LAST_WEIGHTS, FINAL_WEIGHTS = Path("backup/tiny_last.weights"), Path("backup/tiny_final.weights")
ORIGINAL_WRITE_PNG = TrainingChart.write_png
pytestmark = pytest.mark.usefixtures("no_chart")


def test_a_run_writes_weights_a_log_and_a_chart(cli, write_tiny_cfg, detector_data, monkeypatch, read_log_rows):
    monkeypatch.setattr(TrainingChart, "write_png", ORIGINAL_WRITE_PNG)
    monkeypatch.setattr(
        loop_module.TrainingLoop, "_compute_score", lambda self, _: {100: 0.5, 101: 0.25}[self.iteration]
    )
    result = cli("detector", "train", detector_data, write_tiny_cfg(max_batches=101), "-map", "-dont_show")
    assert result.status == 0
    assert " avg loss, 0.001000 rate, " in result.out
    assert " 404 images, 0.000000 hours left" in result.out
    names = "101.state.npz best.weights chart.png final.weights last.weights log.csv"
    assert sorted(glob.glob("*", root_dir="backup")) == [f"tiny_{name}" for name in names.split()]
    rows = read_log_rows()
    scores = {int(row["iteration"]): float(row["mAP@0.5"]) for row in rows if row["mAP@0.5"]}
    assert (len(rows), scores) == (101, {100: 0.5, 101: 0.25})
    assert float(rows[-1]["average_loss"]) < float(rows[0]["loss"])
    assert read_header("backup/tiny_best.weights").seen == 400
    assert read_header(FINAL_WEIGHTS) == ((0, 2, 5), 404)


def test_train_returns_the_final_model_and_leaves_the_callers_state(write_tiny_cfg, detector_data):
    state, handler = torch.get_rng_state(), signal.getsignal(signal.SIGINT)
    with torch.no_grad():
        model = dn.train(detector_data, write_tiny_cfg())
    model.save_weights("again.weights")
    assert Path("again.weights").read_bytes() == FINAL_WEIGHTS.read_bytes()
    assert model.names == ["circle", "square", "triangle", "star"]
    assert torch.equal(state, torch.get_rng_state())
    assert signal.getsignal(signal.SIGINT) == handler


def test_only_the_seed_decides_the_result(write_tiny_cfg, detector_data):
    path, runs = write_tiny_cfg({1: "[dropout]"}, mosaic=1), {"a": {}, "b": {"workers": 2}, "c": {"seed": 1}}
    for name, options in runs.items():
        dn.train(detector_data, path, backup=name, **options)
    a, b, c = (Path(name, FINAL_WEIGHTS.name).read_bytes() for name in runs)
    assert a == b != c


@pytest.mark.parametrize(
    ("net_options", "options"),
    [({"policy": "random"}, []), ({"adam": 1}, []), ({"ema_alpha": 0.5}, []), ({}, ["--precision", "fp16"])],
    ids=["sgd", "adam", "average", "fp16"],
)
def test_resuming_after_sigint_matches_uninterrupted_run(
    cli, write_tiny_cfg, detector_data, monkeypatch, call_before_step, read_log_rows, net_options, options
):
    monkeypatch.setattr("darknet_py.training.optimizer.EMA_LEAD_ITERATIONS", 1)
    command = (
        "detector",
        "train",
        detector_data,
        write_tiny_cfg({1: "[dropout]"}, max_batches=8, subdivisions=2, **net_options),
        *options,
    )
    assert cli(*command, "--seed", 7, "--backup", "unbroken").status == 0
    call_before_step(6, lambda: signal.raise_signal(signal.SIGINT))
    assert cli(*command, "--seed", 7).status == 130
    assert (read_header(LAST_WEIGHTS).seen, FINAL_WEIGHTS.exists()) == (20, False)
    assert "after iteration 5" in cli(*command, LAST_WEIGHTS).err
    assert FINAL_WEIGHTS.read_bytes() == Path("unbroken", FINAL_WEIGHTS.name).read_bytes()
    losses = [[row["average_loss"] for row in read_log_rows(f"{name}/tiny_log.csv")] for name in ("backup", "unbroken")]
    assert losses[0] == losses[1]


def test_full_disk_preserves_last_checkpoint_and_state(
    cli, write_tiny_cfg, detector_data, monkeypatch, call_before_step
):
    command = "detector", "train", detector_data, write_tiny_cfg(max_batches=6)
    assert cli(*command, "--backup", "unbroken").status == 0
    monkeypatch.setattr(loop_module, "SAVE_INTERVAL_ITERATIONS", 2)
    monkeypatch.setattr(loop_module, "MAX_SAVE_FRACTION", 1e9)
    with monkeypatch.context() as patch:

        def raise_disk_full(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        call_before_step(
            4, lambda: patch.setattr(checkpoint_module, "write_weights", raise_disk_full)
        )  # after the state is written
        assert "No space left" in cli(*command).err
    assert "warning" not in cli(*command, LAST_WEIGHTS).err
    assert FINAL_WEIGHTS.read_bytes() == Path("unbroken", FINAL_WEIGHTS.name).read_bytes()


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(cli, write_tiny_cfg, detector_data, monkeypatch):
    monkeypatch.setattr(loop_module, "SAVE_INTERVAL_ITERATIONS", 2)
    result = cli(
        "detector",
        "train",
        detector_data,
        write_tiny_cfg(max_batches=50, policy="steps", steps="3,3,3", scales="1e9,1e9,1e9"),
    )
    assert result.status == 2
    assert "diverged" in result.err
    assert "lower learning_rate" in result.err
    assert not FINAL_WEIGHTS.exists()
    dn.load("tiny.cfg", LAST_WEIGHTS)  # which refuses NaN


def test_finished_weights_start_from_0_and_a_longer_schedule_continues(
    cli, write_tiny_cfg, detector_data, read_log_rows
):
    assert cli("detector", "train", detector_data, write_tiny_cfg()).status == 0
    result = cli("detector", "train", detector_data, "tiny.cfg", FINAL_WEIGHTS, "--backup", "second")
    assert "is past max_batches=3, so training starts from iteration 0" in result.err
    assert len(read_log_rows("second/tiny_log.csv")) == 3
    result = cli("detector", "train", detector_data, write_tiny_cfg(max_batches=5), FINAL_WEIGHTS, "--backup", "third")
    assert "is not a checkpoint" in result.err
    assert "warning" not in cli("detector", "train", detector_data, "tiny.cfg", FINAL_WEIGHTS).err
    assert [row["iteration"] for row in read_log_rows()] == list("12345")


def test_a_checkpoint_from_c_resumes_without_momentum_unless_cleared(cli, write_tiny_cfg, detector_data, read_log_rows):
    dn.train(detector_data, write_tiny_cfg(), backup="c").save_weights("tiny.backup")
    command = "detector", "train", detector_data, write_tiny_cfg(max_batches=5), "tiny.backup"
    assert "momentum starts from 0" in cli(*command).err
    assert [row["iteration"] for row in read_log_rows()] == ["4", "5"]
    assert cli(*command, "-clear", "--overwrite").status == 0
    assert len(read_log_rows()) == 5


def test_second_run_requires_overwrite(cli, write_tiny_cfg, detector_data):
    command = "detector", "train", detector_data, write_tiny_cfg()
    assert cli(*command).status == 0
    before = {path: path.read_bytes() for path in Path("backup").iterdir()}
    assert "to resume that run" in cli(*command, "--seed", 1).err
    assert "would be overwritten" in cli(*command, FINAL_WEIGHTS, "-clear", "--overwrite").err
    assert {path: path.read_bytes() for path in Path("backup").iterdir()} == before
    assert cli(*command, "--seed", 1, "--overwrite").status == 0
    assert FINAL_WEIGHTS.read_bytes() != before[FINAL_WEIGHTS]


def test_concurrent_run_in_an_empty_directory_is_rejected_at_startup(
    cli, write_tiny_cfg, detector_data, call_before_step, read_log_rows
):
    path, second_run_results = write_tiny_cfg(), []
    call_before_step(1, lambda: second_run_results.append(cli("detector", "train", detector_data, path, "--overwrite")))
    dn.train(detector_data, path)
    assert "is in use by another run" in second_run_results[0].err and not second_run_results[0].out
    assert [row["iteration"] for row in read_log_rows()] == list("123")


def test_without_file_locks_the_second_run_to_save_stops(
    cli, write_tiny_cfg, detector_data, monkeypatch, call_before_step
):
    def raise_no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(checkpoint_module.filelock.FileLock, "acquire", raise_no_locks)
    path, first = write_tiny_cfg(), []
    call_before_step(2, lambda: first.append(dn.train(detector_data, path, seed=1)))
    stderr = cli("detector", "train", detector_data, path).err
    assert "cannot be locked" in stderr and "is in use by another run" in stderr
    first[0].save_weights("first.weights")
    assert FINAL_WEIGHTS.read_bytes() == Path("first.weights").read_bytes()


def test_existing_best_weights_are_evaluated_before_replacement(root, write_tiny_cfg, detector_data, monkeypatch):
    text = (root / "weights/demo.cfg").read_text().replace("batch=16", "batch=2")
    Path("tiny.cfg").write_text(re.sub(r"max_batches=\d+", "max_batches=2", text))
    model = dn.load("demo")
    model.header = model.header._replace(seen=2)
    for name in ("best", "last"):
        model.save_weights(f"backup/tiny_{name}.weights")
    compute_score = loop_module.TrainingLoop._compute_score
    monkeypatch.setattr(
        loop_module.TrainingLoop,
        "_compute_score",
        lambda self, layer_weights: 0.01 if self.iteration == 2 else compute_score(self, layer_weights),
    )
    dn.train(detector_data, "tiny.cfg", LAST_WEIGHTS, evaluate=True)
    assert (read_header("backup/tiny_best.weights").seen, read_header(FINAL_WEIGHTS).seen) == (2, 4)


@pytest.mark.parametrize("corruption_type", ["cut", "pickle", "version"])
def test_invalid_state_file_is_rejected(cli, write_tiny_cfg, detector_data, corruption_type):
    dn.train(detector_data, write_tiny_cfg())
    state_path = Path("backup/tiny_3.state.npz")
    if corruption_type == "cut":
        state_path.write_bytes(state_path.read_bytes()[:500])
    else:
        np.savez(state_path, facts=np.array({}, object) if corruption_type == "pickle" else '{"format": 3}')
    result = cli("detector", "train", detector_data, write_tiny_cfg(max_batches=5), LAST_WEIGHTS)
    assert result.status == 2
    assert f"{state_path}: {'has format 3' if corruption_type == 'version' else 'is damaged'}" in result.err


def test_a_backbone_or_a_model_for_other_classes_supplies_its_layers(
    cli, write_tiny_cfg, make_cfg_text, detector_data, write_random_model
):
    Path("other.cfg").write_text(make_cfg_text().replace("filters=18", "filters=12").replace("classes=4", "classes=1"))
    _, full_weights = write_random_model(Path("other.cfg"), seed=5)
    assert cli("partial", "other.cfg", full_weights, "cut", 2).status == 0
    source_weights = dn.load("other.cfg", full_weights).get_layer_weights()
    for weights, upto, loaded_layer_count in ((full_weights, None, 3), ("cut", None, 2), (full_weights, 1, 1)):
        layer_weights = dn.train(
            detector_data, write_tiny_cfg(learning_rate=0), weights, upto=upto, overwrite=True
        ).get_layer_weights()
        layer_matches = [np.array_equal(layer_weights[i]["weights"], source_weights[i]["weights"]) for i in range(3)]
        assert layer_matches == [i < loaded_layer_count for i in range(3)]


def test_batches_without_any_object_train(write_tiny_cfg, detector_data, read_log_rows):
    directory = Path(shutil.copytree(detector_data.parent, "sparse"))
    for labels in sorted(directory.glob("images/*.txt"))[1:]:
        labels.write_text("")
    dn.train(directory / detector_data.name, write_tiny_cfg(batch=2))
    assert all(0 < float(row["loss"]) < 100 for row in read_log_rows())


def test_every_bad_label_is_reported_before_anything_is_written(cli, write_tiny_cfg, detector_data):
    directory = Path(shutil.copytree(detector_data.parent, "faulty"))
    (directory / "images/00001.txt").write_text("7 .5 .5 .2 .2\n")
    (directory / "images/00002.txt").unlink()
    result = cli("detector", "train", directory / detector_data.name, write_tiny_cfg())
    assert "00001.txt:1: class 7 does not exist" in result.err
    assert "00002.jpg: has no label file" in result.err
    assert not Path("backup").exists()


@pytest.mark.parametrize("workers", [0, 1])
def test_truncated_image_is_reported_on_load_and_checkpoint_is_saved(
    cli, write_tiny_cfg, detector_data, read_log_rows, workers
):
    directory = Path(shutil.copytree(detector_data.parent, "fragile"))
    image = directory / "images/00005.jpg"
    image.write_bytes(image.read_bytes()[:700])  # the header is intact
    result = cli(
        "detector",
        "train",
        directory / detector_data.name,
        write_tiny_cfg(max_batches=50, batch=2),
        "--workers",
        workers,
    )
    assert "warning" not in result.err
    assert result.status == 2
    assert "00005.jpg: " in result.err.splitlines()[-1]
    assert read_header(LAST_WEIGHTS).seen == 2 * len(read_log_rows()) >= 2


@pytest.mark.parametrize(
    ("layers", "net", "options", "message"),
    [
        ({}, {"max_batches": 0}, [], "needs max_batches"),
        ({}, {"channels": 4}, [], "images have 1 or 3"),
        ({}, {"adversarial_lr": 1}, [], "adversarial_lr=1 is not supported in training"),
        ({3: "stopbackward=1"}, {}, [], "leaves no layer to train"),
        ({}, {"batch": 1, "width": 8, "height": 8}, [], "one value for each channel"),
        ({}, {}, ["--backup", "tiny.cfg/inside"], "cannot be the backup directory"),
        ({}, {}, ["-gpus", "0,0"], "not a list of different GPUs"),
        ({}, {}, ["-mjpg_port", "80"], "unrecognized arguments: -mjpg_port"),
    ],
)
def test_invalid_configuration_is_rejected_before_the_first_step(
    cli, write_tiny_cfg, detector_data, layers, net, options, message
):
    result = cli("detector", "train", detector_data, write_tiny_cfg(layers, **net), *options)
    assert (result.status, "avg loss" in result.out) == (2, False)
    assert message in result.err


@pytest.mark.parametrize("net_options", [{}, {"mosaic": 1, "cutmix": 1, "label_smooth_eps": 0.1, "channels": 1}])
def test_a_classifier_trains_on_the_same_loop(cli, write_tiny_cfg, classifier_data, read_log_rows, net_options):
    assert (
        cli("classifier", "train", classifier_data, write_tiny_cfg(classifier=True, **net_options), "-topk").status == 0
    )
    assert float(read_log_rows()[-1]["top-1"]) == dn.evaluate(dn.load("tiny.cfg", FINAL_WEIGHTS), classifier_data).value


def test_mixed_precision_stays_near_float32(write_tiny_cfg, detector_data):
    fp32_weights, bf16_weights = (
        dn.train(detector_data, write_tiny_cfg(), backup=precision, precision=precision).get_layer_weights()
        for precision in ("fp32", "bf16")
    )
    assert 0 < np.abs(fp32_weights[0]["weights"] - bf16_weights[0]["weights"]).max() < 0.01  # bfloat16 keeps 8 bits


def test_every_layer_and_head_type_trains_one_step(case, detector_data, classifier_data):
    graph = dn.read_cfg(case)
    graph = graph if graph.heads else parse_cfg(case.read_text() + "\n[avgpool]\n[cost]\n", case)
    images = sorted((detector_data if graph.detectors else classifier_data).parent.glob("images/*.jpg"))
    label = np.float32([[0.5, 0.5, 0.4, 0.4, 0]]) if graph.detectors else np.array([0])
    trainer = Trainer(graph, generate_random_weights(graph), TrainingBackend.from_device("cpu"))
    store, sample_indices = ImageStore(images, [label] * len(images)), range(graph.net.batch)
    assert np.isfinite(trainer.run_step(1, next(load_batches(graph, store, range(1, 2), sample_indices, 0))).loss)
    first_layer_index = min(generate_random_weights(graph))
    assert (
        trainer.network.get_layer_weights()[first_layer_index]["biases"]
        != generate_random_weights(graph)[first_layer_index]["biases"]
    ).any()


def test_invalid_validation_image_still_saves_final_weights(cli, write_tiny_cfg, detector_data):
    directory = Path(shutil.copytree(detector_data.parent, "cut"))
    read_data_file(directory / detector_data.name).read_images("valid")[0].write_bytes(b"")
    result = cli("detector", "train", directory / detector_data.name, write_tiny_cfg(), "-map", "--backup", "backup")
    assert result.status == 2
    assert "is not an image" in result.err
    assert dn.load("tiny.cfg", FINAL_WEIGHTS).header.seen == 12


def test_overwrite_deletes_stale_best_weights(write_tiny_cfg, detector_data):
    dn.train(detector_data, write_tiny_cfg(), evaluate=True)
    assert Path("backup/tiny_best.weights").exists()
    dn.train(detector_data, write_tiny_cfg(), seed=1, overwrite=True)
    assert not Path("backup/tiny_best.weights").exists()
