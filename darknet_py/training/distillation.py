"""Knowledge distillation: train towards a teacher's outputs as well as towards the labels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from darknet_py.errors import DarknetError
from darknet_py.factory import is_export, load
from darknet_py.graph import Graph
from darknet_py.layers.base import Head, LossContext
from darknet_py.layers.heads._loss import NetworkLoss
from darknet_py.layers.heads.detection import DetectionLayer
from darknet_py.layers.heads.detector import DecodedPredictions, Detector
from darknet_py.layers.heads.softmax import Softmax
from darknet_py.network import Network
from darknet_py.types import PathLike, Size

from .dynamic_loss import BOX_LOSS_WEIGHT, compute_giou_loss
from .trainer import Trainer

TEMPERATURE = 2.0  # divides a classifier's logits
_MAX_LOGIT = 12.0  # keeps exp() of a box's size finite, and float32 probabilities away from 0 and 1
_EPS = 5e-6  # the same limit for outputs that are probabilities already


class DistillationTrainer(Trainer):
    """A trainer whose loss includes the distance from the outputs of a frozen `teacher`."""

    def __init__(self, *args: Any, teacher: Network) -> None:
        super().__init__(*args)
        self.teacher = teacher.to(self.backend.device).eval()
        self.teacher.to(memory_format=torch.channels_last)

    def compute_loss(
        self, images: Tensor, head_outputs: Sequence[Tensor], targets: Tensor, loss_context: LossContext
    ) -> NetworkLoss:
        with torch.no_grad(), self.backend.autocast():
            teacher_outputs = self.teacher(images)
        parts = compute_distillation_loss(
            self.graph.heads, head_outputs, self.teacher.graph.heads, teacher_outputs, loss_context.size
        )
        label_loss = super().compute_loss(images, head_outputs, targets, loss_context)
        return NetworkLoss(label_loss.total + parts.sum(), label_loss.parts + parts.detach())


def load_teacher(source: PathLike, graph: Graph, class_names: Sequence[str] | None) -> Network:
    """Load a project or a named model, and raise unless its heads and classes are those of `graph`."""
    if is_export(source):
        raise DarknetError("is an export, which cannot be a teacher", source, hint="give its project")
    model = load(source, size=graph.input_size, device="cpu")
    teacher_heads, student_heads = _describe_heads(model.graph), _describe_heads(graph)
    if teacher_heads != student_heads:
        raise DarknetError(f"cannot teach {graph.path.name}: it has {teacher_heads}, not {student_heads}", source)
    for class_id, (teacher_name, name) in enumerate(zip(model.names, class_names or ())):
        if teacher_name not in (name, str(class_id)):
            message = f"cannot teach {graph.path.name}: its class {class_id} is {teacher_name!r}, not {name!r}"
            raise DarknetError(message, source, hint="make both projects with the same --classes")
    return model.network


def _describe_heads(graph: Graph) -> str:
    heads = graph.detectors or graph.heads[:1]
    descriptions = (f"[{head.sections[0]}] {head.shape} for {head.classes} classes" for head in heads)
    return f"{graph.net.channels} input channels and {', '.join(descriptions) or 'no head'}"


def compute_distillation_loss(
    heads: Sequence[Head],
    head_outputs: Sequence[Tensor],
    teacher_heads: Sequence[Head],
    teacher_outputs: Sequence[Tensor],
    input_size: Size,
) -> Tensor:
    """Return the (3,) mean box, objectness and class loss per image. It is zero where the outputs are equal."""
    head_losses = []
    for head, raw, teacher_head, teacher_raw in zip(heads, head_outputs, teacher_heads, teacher_outputs):
        raw, teacher_raw = raw.float(), teacher_raw.float()
        if isinstance(head, Detector) and isinstance(teacher_head, Detector) and not isinstance(head, DetectionLayer):
            student, teacher = _decode_head(head, raw, input_size), _decode_head(teacher_head, teacher_raw, input_size)
            head_losses.append(_compute_detector_loss(student, teacher))
        elif not head_losses:  # a [cost] after a [softmax] reads the same logits
            head_losses.append(pad(_compute_class_loss(head, raw, teacher_raw)[None], (2, 0)))
    return torch.stack(head_losses).sum(0) / len(head_outputs[0])


def _decode_head(head: Detector, raw: Tensor, input_size: Size) -> DecodedPredictions:
    """Decode every prediction, with `scores` as class probabilities that exclude the objectness."""
    low, high = (_EPS, 1 - _EPS) if getattr(head, "new_coords", False) else (-_MAX_LOGIT, _MAX_LOGIT)
    # The gradient passes through the clamp, so that a saturated output can still move towards the teacher's.
    boxes, objectness, scores = head.decode(raw.detach().clamp(low, high) + (raw - raw.detach()), input_size, None)
    return DecodedPredictions(boxes, objectness, scores / objectness[..., None])


def _compute_detector_loss(student: DecodedPredictions, teacher: DecodedPredictions) -> Tensor:
    """Sum the losses of all predictions. Those of a box and its classes are weighted by the teacher's objectness."""
    return torch.stack(
        (
            BOX_LOSS_WEIGHT * (teacher.objectness * compute_giou_loss(student.boxes, teacher.boxes)).sum(),
            _compute_binary_divergence(student.objectness, teacher.objectness).sum(),
            (teacher.objectness * _compute_binary_divergence(student.scores, teacher.scores).sum(-1)).sum(),
        )
    )


def _compute_class_loss(head: Head, raw: Tensor, teacher_raw: Tensor) -> Tensor:
    """Return the divergence of a [softmax], or the squared error of the linear outputs of [cost] and [detection]."""
    if not isinstance(head, Softmax):
        return (raw - teacher_raw).square().sum() / 2
    student, teacher = (head.compute_conditional_probabilities(logits / TEMPERATURE) for logits in (raw, teacher_raw))
    return TEMPERATURE**2 * _compute_divergence(student, teacher).sum()


def _compute_binary_divergence(student: Tensor, teacher: Tensor) -> Tensor:
    return _compute_divergence(student, teacher) + _compute_divergence(1 - student, 1 - teacher)


def _compute_divergence(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the elementwise terms of KL(teacher || student)."""
    return teacher * (teacher.clamp(min=1e-30).log() - student.clamp(min=1e-30).log())
