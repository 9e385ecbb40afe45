"""`train --teacher`, and its loss against formulas."""

import math
import signal
from pathlib import Path

import pytest
import torch
from torch.nn.functional import kl_div

import darknet_py as dn
from darknet_py.training.distillation import compute_distillation_loss

pytestmark = pytest.mark.usefixtures("no_chart")


def compute_loss(graph, outputs, teacher_outputs):
    return compute_distillation_loss(graph.heads, outputs, graph.heads, teacher_outputs, graph.input_size)


def test_the_loss_is_minimal_at_the_teachers_outputs_for_every_head(case):
    graph, generator = dn.read_cfg(case), torch.Generator().manual_seed(0)
    if not graph.heads:
        return
    shapes = [graph.layers[index].shape for index in graph.outputs]
    teacher_outputs = [torch.empty(2, *shape).uniform_(0.2, 0.9, generator=generator) for shape in shapes]
    assert compute_loss(graph, teacher_outputs, teacher_outputs).abs().max() < 0.01
    outputs = [(0.5 * raw + 0.25).requires_grad_() for raw in teacher_outputs]
    loss = compute_loss(graph, outputs, teacher_outputs).sum()
    loss.backward()
    stepped = [raw if raw.grad is None else raw - 0.01 * raw.grad.sign() for raw in outputs]
    assert 0 < compute_loss(graph, stepped, teacher_outputs).sum() < loss


def test_a_classifiers_loss_is_the_divergence_at_temperature_2(make_tiny_graph):
    student, teacher = torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0))
    expected = 4 * kl_div((student / 2).log_softmax(1), (teacher / 2).softmax(1), reduction="batchmean")
    actual = compute_loss(make_tiny_graph(classifier=True), [student[..., None, None]], [teacher[..., None, None]])
    assert actual.tolist() == pytest.approx([0, 0, float(expected)], rel=1e-4)


def test_a_detectors_gradient_is_the_difference_of_probabilities_even_when_saturated(make_tiny_graph):
    teacher = torch.zeros(1, 18, 4, 4)
    student = teacher.clone()
    student[0, [4, 5, 13], 0, 0] = torch.tensor([1.0, 2.0, -80.0])  # objectness, a class, the next objectness
    student[0, 2, 1, 1] = math.log(2)  # twice the width gives a GIoU of 0.5
    loss = compute_loss(make_tiny_graph(), [student.requires_grad_()], [teacher])
    loss.sum().backward()
    expected = [1 / (1 + math.exp(-1)) - 0.5, 0.5 * (1 / (1 + math.exp(-2)) - 0.5), -0.5]
    assert student.grad[0, [4, 5, 13], 0, 0].tolist() == pytest.approx(expected, abs=1e-4)
    assert loss[0].item() == pytest.approx(5 * 0.5 * 0.5, abs=1e-3)


@pytest.fixture
def create_project(write_tiny_cfg, write_random_model, detector_data):
    def create(name, seed=0, **options):
        cfg, weights = write_random_model(write_tiny_cfg(), seed)
        return dn.init_project(detector_data, cfg, name, weights=weights, iterations=20, batch=4, **options)

    return create


def test_a_teacher_moves_the_student_towards_its_outputs(create_project, cli):
    teacher = dn.load(create_project("teacher", seed=1))
    images, losses = torch.rand(8, 3, 32, 32, generator=torch.Generator().manual_seed(0)), []
    for name, options in ("alone", []), ("taught", ["--teacher", "teacher"]):
        create_project(name)
        assert cli("train", name, "--no-score", "--learning-rate", 0.02, *options).status == 0
        with torch.no_grad():
            losses.append(compute_loss(teacher.graph, dn.load(name).network(images), teacher.network(images)).sum())
    assert losses[1] < 0.7 * losses[0]


def test_a_resumed_run_keeps_its_teacher(create_project, monkeypatch, tmp_path):
    def interrupt_run(entry):
        if entry.iteration == 10:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.chdir(tmp_path)
    for name in "teacher", "unbroken", "resumed":
        create_project(name, seed=int(name == "teacher"))
    dn.train("unbroken", teacher="teacher", evaluate=False)
    with pytest.raises(KeyboardInterrupt):
        dn.train("resumed", teacher="teacher", evaluate=False, callback=interrupt_run)
    dn.train("resumed", evaluate=False)
    expected, actual = (Path(f"{name}/backup/{name}_final.weights").read_bytes() for name in ("unbroken", "resumed"))
    assert actual == expected


@pytest.mark.parametrize(
    ("classes", "message"),
    [(["star", "circle"], "for 2 classes, not"), (["star", "circle", "square", "triangle"], "class 0 is 'star'")],
)
def test_a_teacher_with_other_classes_is_refused(create_project, cli, classes, message):
    create_project("student"), create_project("teacher", classes=classes)
    result = cli("train", "student", "--teacher", "teacher")
    assert result.status == 2
    assert message in result.err
    assert not list(Path("student/backup").iterdir())
