"""The differences between pjreddie's Darknet and the AlexeyAB fork, as data.

A dialect selects defaults and conflicting behavior. Sections and keys of either fork work in both.
"""

from dataclasses import dataclass

Version = tuple[int, int, int]  # of a .weights header


@dataclass(frozen=True)
class Dialect:
    """The defaults and behavior of one C fork."""

    name: str
    version: Version  # written in the .weights header
    letterbox_version: Version  # written after training with a letterbox that the cfg does not specify
    letterbox: bool  # otherwise images are stretched; letter_box in [net] overrides it
    classifier_letterbox: bool  # `classifier predict`; otherwise the centre square is cropped
    dropout_probability: float
    batchnorm_biases: bool  # a lone [batchnorm] stores a bias
    adam_eps: float
    iou_normalizer: float
    yolo_boxes_add: bool  # the deltas of targets that share a prediction are summed; otherwise the last wins
    yolo_ignore_needs_class: bool  # ignore_thresh applies only where a class probability exceeds 0.25
    region_small_box_weight: bool  # box deltas are weighted by 2 - w·h
    region_logistic_classes: bool  # without softmax=1; otherwise the classes stay linear
    region_cost_at_logits: bool  # the printed cost includes the logistic's slope
    region_output_by_cell: bool  # the layer's output is (H, W, anchor, entry), with raw x and y
    test_thresh: float  # the default of `detector test` and `demo`
    out_is_json: bool  # `detector test -out` names a JSON file; otherwise the output image
    prompt_has_own_line: bool  # in `detector test`; otherwise the timing line follows on it
    timing_line: str  # printed for each image
    classifier_times_to_stderr: bool  # where `classifier predict` prints that line
    class_line: str  # printed for each class by `classifier predict`
    wrapper_nms_across_classes: bool  # in darknet.py's `detect`
    valid_thresh: float  # the lowest score that `detector valid` writes
    valid_nms: float
    valid_crops_first: bool  # `classifier valid` resizes the centre square; otherwise it resizes, then crops
    tree_descends: bool  # a word tree is walked down from the root, up to `hier`
    stopbackward_freezes: bool  # 1 also stops decay and statistics before it, and n > 1 ends at iteration n
    jitter_crops: bool  # training moves each edge of an image; otherwise it changes the aspect in a letterbox
    scales_follow_cfg: bool  # random=1 scales the cfg's size; otherwise it samples a size from 320 to 608


PJREDDIE = Dialect(
    name="pjreddie",
    version=(0, 2, 0),
    letterbox_version=(0, 2, 1),
    letterbox=True,
    classifier_letterbox=True,
    dropout_probability=0.5,
    batchnorm_biases=False,
    adam_eps=1e-7,
    iou_normalizer=1.0,
    yolo_boxes_add=False,
    yolo_ignore_needs_class=False,
    region_small_box_weight=True,
    region_logistic_classes=True,
    region_cost_at_logits=False,
    region_output_by_cell=False,
    test_thresh=0.5,
    out_is_json=False,
    prompt_has_own_line=False,
    timing_line="{path}: Predicted in {seconds:f} seconds.",
    classifier_times_to_stderr=True,
    class_line="{probability:6.2%}: {name}",
    wrapper_nms_across_classes=True,
    valid_thresh=0.005,
    valid_nms=0.45,
    valid_crops_first=True,
    tree_descends=True,
    stopbackward_freezes=False,
    jitter_crops=False,
    scales_follow_cfg=False,
)
ALEXEYAB = Dialect(
    name="alexeyab",
    version=(0, 2, 5),
    letterbox_version=(0, 2, 6),
    letterbox=False,
    classifier_letterbox=False,
    dropout_probability=0.2,
    batchnorm_biases=True,
    adam_eps=1e-6,
    iou_normalizer=0.75,
    yolo_boxes_add=True,
    yolo_ignore_needs_class=True,
    region_small_box_weight=False,
    region_logistic_classes=False,
    region_cost_at_logits=True,
    region_output_by_cell=True,
    test_thresh=0.25,
    out_is_json=True,
    prompt_has_own_line=True,
    timing_line="{path}: Predicted in {milliseconds:f} milli-seconds.",
    classifier_times_to_stderr=False,
    class_line="{name}: {probability:f}",
    wrapper_nms_across_classes=False,
    valid_thresh=0.001,
    valid_nms=0.6,
    valid_crops_first=False,
    tree_descends=False,
    stopbackward_freezes=True,
    jitter_crops=True,
    scales_follow_cfg=True,
)
DIALECTS = {dialect.name: dialect for dialect in (PJREDDIE, ALEXEYAB)}
