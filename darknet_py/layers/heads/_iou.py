"""IoU variants of boxes, and the AlexeyAB fork's gradients of them.

Boxes are (..., 4): center x, center y, width and height. Leading dimensions broadcast.
"""

import math

import torch
from torch import Tensor


def compute_box_iou(a: Tensor, b: Tensor, iou_type: str = "iou") -> Tensor:
    """Compute intersection over union, or C's `giou`, `diou` or `ciou`."""
    (a_low, a_high), (b_low, b_high) = _compute_edges(a), _compute_edges(b)
    overlap_width, overlap_height = (
        (torch.minimum(a_high[..., i], b_high[..., i]) - torch.maximum(a_low[..., i], b_low[..., i])).clamp_(min=0)
        for i in (0, 1)
    )
    intersection = overlap_width * overlap_height
    union = a[..., 2] * a[..., 3] + b[..., 2] * b[..., 3] - intersection
    standard_iou = (intersection / union).nan_to_num_(0)
    if iou_type == "iou":
        return standard_iou
    enclosing_size = torch.maximum(a_high, b_high) - torch.minimum(a_low, b_low)
    if iou_type == "giou":
        return standard_iou - 1 + union / enclosing_size.prod(-1)
    distance = (a - b)[..., :2].square().sum(-1) / enclosing_size.square().sum(-1)
    if iou_type == "diou":
        return standard_iou - distance**0.6
    _, aspect_loss, alpha = _compute_aspect_terms(a, b, standard_iou)
    return standard_iou - distance - alpha * aspect_loss


def make_centered_boxes(sizes: Tensor) -> Tensor:
    """Build boxes of (..., 2) widths and heights at the origin, to compare only their shapes."""
    return torch.nn.functional.pad(sizes, (2, 0))


def compute_shape_iou(a: Tensor, b: Tensor) -> Tensor:
    """Compute the IoU of (..., 2) widths and heights that share a center."""
    intersection = torch.minimum(a, b).prod(-1)
    return intersection / (a.prod(-1) + b.prod(-1) - intersection)


def compute_iou_gradient(box: Tensor, target: Tensor, iou_type: str) -> Tensor:
    """Compute the (..., 4) gradient of C's dx_box_iou.

    It is not the true derivative, so autograd cannot replace it: the size terms are doubled, and their
    enclosing-box term has the wrong sign. Stock normalizers were tuned against it.
    """
    (low, high), (target_low, target_high) = _compute_edges(box), _compute_edges(target)
    intersection_size = torch.minimum(high, target_high) - torch.maximum(low, target_low)  # C does not clamp it
    enclosing_size = torch.maximum(high, target_high) - torch.minimum(low, target_low)
    intersection, enclosing_area = intersection_size.prod(-1, keepdim=True), enclosing_size.prod(-1, keepdim=True)
    union = (high - low).prod(-1, keepdim=True) + (target_high - target_low).prod(-1, keepdim=True) - intersection
    overlapping = (intersection_size > 0).all(-1, keepdim=True)

    # For moving the low (0) and the high (1) edge of each axis outwards.
    inside = torch.stack((low > target_low, high < target_high))
    outside = torch.stack((low < target_low, high > target_high)).to(box.dtype)
    d_intersection = torch.where(inside, intersection_size.flip(-1), 0)
    d_union = (high - low).flip(-1) - d_intersection
    defined = union > 0 if iou_type == "iou" else (union > 0) & overlapping
    d_edges = torch.where(defined, (union * d_intersection - intersection * d_union) / union**2, 0)
    if iou_type == "giou":
        d_edges = d_edges + (enclosing_area * d_union - union * outside * enclosing_size.flip(-1)) / enclosing_area**2
    d_center, d_size = d_edges[1] - d_edges[0], d_edges[1] + d_edges[0]

    if iou_type in ("diou", "ciou"):
        offset = (target - box)[..., :2]
        diagonal = enclosing_size.square().sum(-1, keepdim=True)
        distance_gradient = enclosing_size * offset.square().sum(-1, keepdim=True) / diagonal**2
        d_center = d_center + 2 * offset / diagonal - 2 * distance_gradient * (outside[1] - outside[0])
        d_size = d_size + distance_gradient * (outside[1] + outside[0])
    if iou_type == "ciou":
        angle, _, alpha = _compute_aspect_terms(box, target, (intersection / union)[..., 0])
        aspect_gradient = torch.stack((box[..., 3], -box[..., 2]), -1)
        d_size = d_size + (8 / math.pi**2 * alpha * angle)[..., None] * aspect_gradient
    return torch.cat((d_center, d_size), -1)


def _compute_edges(box: Tensor) -> tuple[Tensor, Tensor]:
    center, sizes = box[..., :2], box[..., 2:4]
    return center.sub(sizes, alpha=0.5), center.add(sizes, alpha=0.5)


def _compute_aspect_terms(box: Tensor, target: Tensor, iou_value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    angle = (target[..., 2] / target[..., 3]).atan() - (box[..., 2] / box[..., 3]).atan()
    loss = 4 / math.pi**2 * angle**2
    return angle, loss, loss / (1 - iou_value + loss + 1e-6)
