"""`prune`, from a project to a smaller project."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import darknet_py as dn
from darknet_py.backends.training import TrainingBackend
from darknet_py.data.datafile import read_data_file
from darknet_py.data.synthetic import write_scenes
from darknet_py.network import Network
from darknet_py.pruning.trainer import PruningTrainer
from darknet_py.training.trainer import Trainer
from darknet_py.weights.init import generate_random_weights
from darknet_py.weights.io import read_weights

CONVOLUTION = "[convolutional]\nbatch_normalize=1\nfilters={}\nsize=3\nstride={}\npad=1\nactivation=leaky\n"
BACKBONE = (
    "[net]\nwidth=32\nheight=32\nchannels=3\nbatch=4\nsubdivisions=2\nmax_batches=4\n"
    f"{CONVOLUTION.format(16, 2)}{CONVOLUTION.format(32, 2)}stopbackward=1\n"
    f"{CONVOLUTION.format(32, 1)}[shortcut]\nfrom=-2\n{CONVOLUTION.format(48, 2)}"
)
DETECTOR = BACKBONE + "[convolutional]\nfilters=18\nactivation=linear\n[yolo]\nclasses=4\nnum=2\nanchors=6,6,12,12\n"
CLASSIFIER = (
    BACKBONE + "[connected]\noutput=32\nactivation=leaky\n[connected]\noutput=4\nactivation=linear\n[softmax]\n"
)
COMMAND = "prune", "birds", "--flops", "0.5", "--epochs", "4"  # 4 iterations of masking, and 8 after the cut


@pytest.fixture(autouse=True)
def skip_charts_and_timing(monkeypatch, request):
    monkeypatch.setattr("darknet_py.training.chart.TrainingChart.write_png", lambda *_: None)
    if "table" not in request.node.name:  # compiling both networks takes longer than these runs
        monkeypatch.setattr("darknet_py.pruning.run.measure_cpu_seconds", lambda _: [2e-3, 1e-3])


@pytest.fixture
def create_project(write_random_model, tmp_path, monkeypatch):
    """Return a function that trains the project `birds`, of 12 training images, in the working directory."""
    monkeypatch.chdir(tmp_path)

    def create(text=DETECTOR, **options):
        data = write_scenes(tmp_path / "scenes", 15, size=(64, 48), classification=text == CLASSIFIER)
        Path("tiny.cfg").write_text(text)
        cfg, weights = write_random_model(Path("tiny.cfg"))
        project = dn.init_project(data, cfg, "birds", weights=weights, iterations=2, batch=4, **options)
        dn.train(project)
        return project

    return create


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_split(data_path, split):
    """Return the content of each image, with its directory or its labels."""
    images = map(Path, read_data_file(data_path).read_images(split))
    return [
        (image.read_bytes(), labels.read_text() if (labels := image.with_suffix(".txt")).exists() else image.parts[-2])
        for image in images
    ]


@pytest.mark.slow
@pytest.mark.parametrize("text", [DETECTOR, CLASSIFIER], ids=["detector", "classifier"])
def test_writes_an_ordinary_project_with_the_same_split_and_prints_a_table(create_project, cli, text):
    source = create_project(text, classes=["star", "circle", "square", "triangle"])
    source_files = read_files("birds")
    result = cli(*COMMAND, "--out", "small")
    assert result.status == 0, result.err
    assert read_files("birds") == source_files
    before, after = dn.load("birds"), dn.load("small")
    assert 0.3 < after.graph.flops / before.graph.flops <= 0.5
    assert after.names == before.names
    assert all(layer.shape.channels in (4, 8, 16, 18, 24, 32, 48) for layer in after.graph.layers)
    for split in "train", "valid":
        assert sorted(read_split("small/small.data", split)) == sorted(read_split(source.data, split))
    header, _, after_row, _ = (line.split() for line in result.out.splitlines()[-4:])
    assert header[0] == ("top-1" if text == CLASSIFIER else "AP@[.5:.95]")
    score = dn.evaluate(after, "small/small.data", "top" if text == CLASSIFIER else "coco").value
    assert after_row[:3] == ["after", f"{100 * score:.1f}", f"{after.graph.flops / 1e9:.3f}"]
    assert float(after_row[4]) > 0
    assert not Path("small/masking").exists()
    assert cli("train", "small", "--epochs", "3").status == 0


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["dynamic", "darknet"])
def test_resumes_in_either_stage_to_the_same_bytes(create_project, cli, monkeypatch, recipe):
    create_project(recipe=recipe, fitting="letterbox")
    assert cli(*COMMAND, "--out", "whole").status == 0
    run_step, step_count = Trainer.run_step, 0

    def interrupt_every_fourth_step(self, *args):
        nonlocal step_count
        if (step_count := step_count + 1) % 4 == 3:
            signal.raise_signal(signal.SIGINT)
        return run_step(self, *args)

    monkeypatch.setattr(Trainer, "run_step", interrupt_every_fourth_step)
    result = cli(*COMMAND, "--out", "small")
    assert result.status == 130
    assert f"To resume: darknet-py {' '.join(COMMAND)} --out small" in result.err
    assert Path("small/masking/small_last.weights").exists()
    assert [cli(*COMMAND, "--out", "small").status for _ in range(5)][::4] == [130, 0]
    for name in "{0}/{0}.cfg", "{0}/backup/{0}_final.weights":
        assert Path(name.format("small")).read_bytes() == Path(name.format("whole")).read_bytes()
    assert dn.load("small").fitting == "letterbox"


@pytest.mark.slow
def test_two_processes_prune_as_one_does(create_project):
    create_project()
    report = dn.prune("birds", "one", flops=0.5, epochs=1)
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    command = [*torchrun, "--nproc-per-node=2", "-m", "darknet_py", *COMMAND[:-1], "1", "--out", "two"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    assert subprocess.check_output(command, env=environment, text=True).count("BFLOPs") == 1
    assert Path("two/two.cfg").read_text() == Path("one/one.cfg").read_text()
    graph = dn.load(report).graph
    actual, expected = (read_weights(f"{name}/{name}-start.weights", graph).layer_weights for name in ("two", "one"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)  # AdamW's first step is the gradient's sign


@pytest.mark.slow
def test_bad_input_is_refused_before_anything_is_written(create_project, cli):
    create_project()
    for options, message in (
        (["--flops", "25"], "flops=25.0 is not between 0 and 1"),
        (["--flops", "0.01"], "cannot reach flops=0.01"),
        (["--epochs", "0"], "epochs=0.0 is out of range"),
        (["--out", "birds"], "exists already"),
    ):
        result = cli("prune", "birds", *options)
        assert (result.status, message in result.err) == (2, True)
    assert "is not a project" in cli("prune", "scenes").err
    assert not list(Path().glob("*-pruned"))


@pytest.mark.slow
def test_a_directory_resumes_only_its_own_command(create_project, cli):
    create_project()
    dn.prune("birds", flops=0.5, epochs=1)
    assert json.loads(Path("birds-pruned/pruning.json").read_text())["iterations"] == 3
    files = read_files("birds-pruned")
    assert "was pruned with flops=0.5 for 3 iterations" in cli("prune", "birds").err
    dn.train("birds", restart=True, seed=1, evaluate=False)
    assert "was pruned from other weights" in cli("prune", "birds", "--flops", "0.5", "--epochs", "1").err
    assert read_files("birds-pruned") == files


def run_trainer(backend, zeroed_channels=slice(0)):
    graph = dn.graph.parse_cfg(DETECTOR.replace("stopbackward=1", ""))
    layer_weights, generator = generate_random_weights(graph), torch.Generator().manual_seed(0)
    for name in "scales", "biases":
        layer_weights[4][name][zeroed_channels] *= 1e-4
    teacher = Network(graph, layer_weights)
    trainer = PruningTrainer(graph, layer_weights, backend, teacher=teacher, flops_fraction=0.95)
    targets = torch.tensor([[[0.4, 0.5, 0.3, 0.2, 1]]] * 4)
    for iteration in range(1, 5):
        trainer.run_step(iteration, (torch.randint(256, (4, 32, 32, 3), generator=generator).byte(), targets))
    return trainer


def test_the_channels_that_barely_affect_the_loss_are_masked():
    trainer = run_trainer(TrainingBackend(torch.device("cpu")), slice(0, None, 3))
    assert np.array_equal(np.flatnonzero(~trainer.keep_mask), trainer.selector.ties.ids[4][::3])
    is_read = trainer.network.layers[5].weights.abs().sum((0, 2, 3)) > 0
    assert is_read.tolist() == [False, True, True] * 16


def test_a_captured_pass_sees_the_masks():
    captures, backend = [], TrainingBackend(torch.device("cpu"), memory_bytes=1 << 30)
    actual = run_trainer(replace(backend, capture=lambda: lambda run: captures.append(run) or run))
    assert len(captures) == 1
    torch.testing.assert_close(actual.network.state_dict(), run_trainer(backend).network.state_dict())


@pytest.mark.slow
def test_an_epoch_of_a_tiled_project_counts_its_tiles(create_project):
    project = create_project(tile=32)
    labels = [labels for _, labels in read_split(project.data, "train")]
    tile_count = sum(np.clip(len(text.splitlines()), 1, 4) for text in labels)  # 4 tiles cover an image
    assert tile_count > len(labels) + 4
    dn.prune(project, "small", flops=0.5, epochs=1)
    assert json.loads(Path("small/pruning.json").read_text())["iterations"] == np.ceil(tile_count / 4)
