"""The loss of `recipe=dynamic`, against a dense implementation with loops."""

import math

import pytest
import torch

from darknet_py.graph import read_cfg
from darknet_py.layers.heads._iou import compute_box_iou
from darknet_py.training.dynamic_loss import compute_dynamic_loss, compute_giou_loss

CASES = ["yolov3", "yolo-ciou", "yolo-new-coords"]  # several heads, scale_x_y and new_coords
INPUT_SIZE = 48, 32


def make_inputs(root, name):
    """Return the heads, their random inputs on non-square grids, and targets that overlap or lie on a border."""
    heads, generator = read_cfg(root / f"tests/cases/{name}.cfg").heads, torch.Generator().manual_seed(0)
    head_outputs = [
        0.5 * torch.randn(2, head.shape.channels, 4 * (index + 1), 6 * (index + 1), generator=generator)
        for index, head in enumerate(heads)
    ]
    head_outputs = [raw.sigmoid() if head.new_coords else raw for head, raw in zip(heads, head_outputs)]
    targets = torch.zeros(2, 5, 5)  # the second image has no object
    targets[0, :4] = torch.tensor(
        [[0.41, 0.52, 0.4, 0.5, 0], [0.45, 0.55, 0.35, 0.45, 1], [0.02, 0.03, 0.04, 0.06, 1], [0.9, 0.93, 0.2, 0.14, 0]]
    )
    return heads, [raw.requires_grad_() for raw in head_outputs], targets


def compute_reference_loss(heads, head_outputs, targets):
    """Return the box, objectness and class losses of each image, and the first image's positive count."""
    decoded = [head.decode(raw, INPUT_SIZE) for head, raw in zip(heads, head_outputs)]
    boxes, objectness, scores = (torch.cat(tensors, 1) for tensors in zip(*decoded))
    cells = [
        (column, row, raw.shape[3], raw.shape[2])
        for head, raw in zip(heads, head_outputs)
        for row in range(raw.shape[2])
        for column in range(raw.shape[3])
        for _ in head.mask
    ]
    matches = {}
    for target in targets[0, :4]:
        x, y, _, _, class_id = target.tolist()
        ious = compute_box_iou(boxes[0].detach(), target[:4]).tolist()
        candidates = [
            index
            for index, (column, row, width, height) in enumerate(cells)
            if abs(column + 0.5 - x * width) < 1.5 and abs(row + 0.5 - y * height) < 1.5
        ]
        count = max(1, math.floor(sum(sorted(ious[index] for index in candidates)[-10:])))
        candidates.sort(key=lambda index: -(scores[0, index, int(class_id)].item() ** 0.5) * (ious[index] + 1e-4) ** 3)
        for index in candidates[:count]:
            if index not in matches or ious[index] > matches[index][0]:
                matches[index] = ious[index], target
    bce, objectness_targets = torch.nn.BCELoss(reduction="sum"), torch.zeros_like(objectness)
    box_loss = class_loss = 0
    for index, (iou, target) in matches.items():
        objectness_targets[0, index] = iou
        box_loss += 5 * (1 - compute_box_iou(boxes[0, index], target[:4], "giou"))
        class_loss += bce(scores[0, index] / objectness[0, index], (torch.arange(scores.shape[2]) == target[4]).float())
    objectness_losses, zero = [*map(bce, objectness, objectness_targets)], torch.zeros(())
    losses = (box_loss, objectness_losses[0], class_loss), (zero, objectness_losses[1], zero)
    return torch.stack([*map(torch.stack, losses)]), len(matches)


@pytest.mark.parametrize("name", CASES)
def test_loss_and_gradient_match_the_reference(root, name):
    heads, head_outputs, targets = make_inputs(root, name)
    actual = compute_dynamic_loss(heads, head_outputs, targets, INPUT_SIZE)
    expected, positive_count = compute_reference_loss(heads, head_outputs, targets)
    assert positive_count > 4
    torch.testing.assert_close(actual.parts, (expected[0] / positive_count + expected[1]).detach() / 2)
    gradients = (torch.autograd.grad(total, head_outputs) for total in (actual.total, expected.sum() / 2))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_forward_and_backward_never_synchronize(root, name):
    """Meta tensors have no values, so any device synchronization raises."""
    heads, head_outputs, targets = make_inputs(root, name)
    head_outputs = [raw.detach().to("meta").requires_grad_() for raw in head_outputs]
    compute_dynamic_loss(heads, head_outputs, targets.to("meta"), INPUT_SIZE).total.backward()
    assert all(raw.grad.is_meta for raw in head_outputs)


@pytest.mark.parametrize("value", [-200.0, 200.0])
def test_extreme_logits_give_finite_gradients(root, value):
    heads, head_outputs, targets = make_inputs(root, "yolov3")
    head_outputs = [torch.full_like(raw, value, requires_grad=True) for raw in head_outputs]
    loss = compute_dynamic_loss(heads, head_outputs, targets, INPUT_SIZE).total
    assert loss.isfinite() and all(gradient.isfinite().all() for gradient in torch.autograd.grad(loss, head_outputs))


def test_giou_loss_of_disjoint_and_nested_boxes():
    boxes = torch.tensor([[0.5, 0.5, 1, 1], [0.5, 0.5, 1, 1]])
    targets = torch.tensor([[2.5, 0.5, 1, 1], [0.6, 0.5, 0.5, 0.5]])
    torch.testing.assert_close(compute_giou_loss(boxes, targets), torch.tensor([1 + 1 / 3, 0.75]))
