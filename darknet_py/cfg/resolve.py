"""Resolve a model's dialect and its fitting (how images are resized to its input)."""

from collections.abc import Sequence
from typing import NamedTuple

from darknet_py.errors import DarknetError
from darknet_py.types import Fitting
from darknet_py.utils.messages import suggest_closest_match

from .dialect import ALEXEYAB, DIALECTS, PJREDDIE, Dialect, Version
from .sections import Section

# For classifiers, "crop" resizes the shorter edge and then crops the center; "square" crops the center first.
FITTINGS: tuple[Fitting, ...] = ("letterbox", "stretch", "crop")  # those that a model can have

# Features of the AlexeyAB fork only. A cfg that uses any of them was written for that fork.
_FORK_SECTIONS = "sam scale_channels reorg3d local_avgpool local_avg Gaussian_yolo empty silence"
_FORK_NETWORK_KEYS = (
    "stride_x stride_y dilation share_index antialiasing bin_output maxpool_depth group_id weights_type "
    "scale_x_y new_coords"
)
_FORK_ACTIVATIONS = (
    "mish swish relu6 hard_mish gelu revleaky normalize_channels normalize_channels_softmax "
    "normalize_channels_softmax_maxval"
)
# pjreddie's Darknet ignores these, and still computes the same network.
_FORK_SETTINGS = (
    "mosaic mosaic_bound mixup cutmix blur gaussian_noise label_smooth_eps ema_alpha sgdr_cycle sgdr_mult "
    "learning_rate_min resize_step max_chart_loss dropblock iou_loss iou_normalizer obj_normalizer "
    "cls_normalizer delta_normalizer iou_thresh max_delta objectness_smooth focal_loss counters_per_class "
    "nms_kind beta_nms resize letter_box"
)


class ResolvedSettings(NamedTuple):
    """A model's dialect and fitting, each with the reason for the choice."""

    dialect: Dialect
    dialect_reason: str
    fitting: Fitting
    fitting_reason: str


def resolve_dialect_and_fitting(
    sections: Sequence[Section],
    version: Version | None = None,
    dialect: str | None = None,
    fitting: Fitting | None = None,
) -> ResolvedSettings:
    """Resolve both settings from the arguments, else the cfg's sections, else the weights header's `version`."""
    resolved_dialect, reason = _resolve_dialect(sections, version, dialect)
    return ResolvedSettings(resolved_dialect, reason, *_resolve_fitting(sections, version, resolved_dialect, fitting))


def get_portable_letter_box(sections: Sequence[Section]) -> int | None:
    """Return the `letter_box` value with which all forks that run this cfg resize alike, or None if it is unread.

    pjreddie's Darknet cannot stretch, and AlexeyAB's refuses to train with both a letterbox and mosaic.
    """
    if not _reads_letter_box(sections):
        return None
    if sections[0].get_bool("mosaic"):
        return 0
    if any(map(find_fork_computation, sections)):
        return int(sections[0].get_bool("letter_box"))
    return 1


def _resolve_dialect(sections: Sequence[Section], version: Version | None, name: str | None) -> tuple[Dialect, str]:
    if name is not None:
        if name not in DIALECTS:
            hint = suggest_closest_match(name, DIALECTS) or f"choose from {', '.join(DIALECTS)}"
            raise DarknetError(f"unknown dialect {name!r}", hint=hint)
        return DIALECTS[name], "as requested"
    for section in sections:
        if feature := find_fork_computation(section) or _find_fork_setting(section):
            return ALEXEYAB, f"the cfg uses {feature} in the section on line {section.line}"
    if version in (ALEXEYAB.version, ALEXEYAB.letterbox_version):
        return ALEXEYAB, f"the weights have that fork's header, {'.'.join(map(str, version))}"
    return PJREDDIE, "nothing points to the AlexeyAB fork"


def _resolve_fitting(
    sections: Sequence[Section], version: Version | None, dialect: Dialect, requested: Fitting | None
) -> tuple[Fitting, str]:
    is_yolov1 = any(section.name == "detection" for section in sections)
    is_detector = is_yolov1 or _reads_letter_box(sections)
    if requested is not None:
        choices = ("letterbox", "stretch") if is_detector else FITTINGS
        if requested not in choices:
            raise DarknetError(f"cannot fit images by {requested!r}", hint=f"choose from {', '.join(choices)}")
        return requested, "as requested"
    if is_yolov1:
        return "stretch", "as both forks do for YOLOv1"
    if not is_detector:
        return "letterbox" if dialect.classifier_letterbox else "crop", "as the dialect does"
    if value := sections[0].get_value("letter_box"):
        return "letterbox" if sections[0].get_bool("letter_box") else "stretch", f"the cfg has letter_box={value}"
    if version in (PJREDDIE.letterbox_version, ALEXEYAB.letterbox_version):
        return "letterbox", "the weights were trained so"
    return "letterbox" if dialect.letterbox else "stretch", "as the dialect does"


def _reads_letter_box(sections: Sequence[Section]) -> bool:
    return any(section.name in ("yolo", "Gaussian_yolo", "region") for section in sections)


def find_fork_computation(section: Section) -> str | None:
    """Return what pjreddie's Darknet cannot compute in `section`, or None."""
    if section.name in _FORK_SECTIONS.split():
        return f"[{section.name}]"
    for key in section.entries:
        if key in _FORK_NETWORK_KEYS.split() or (section.name, key) == ("route", "groups"):
            return key
        if key == "activation" and section.entries[key].text.strip() in _FORK_ACTIVATIONS.split():
            return f"activation={section.entries[key].text.strip()}"
    if section.name == "shortcut" and "," in section.get_value("from"):
        return "a shortcut from several layers"
    return None


def _find_fork_setting(section: Section) -> str | None:
    for key in section.entries:
        if key in _FORK_SETTINGS.split() or (section.name, key) == ("net", "flip"):
            return key
        if key == "policy" and section.entries[key].text.strip() == "sgdr":
            return "policy=sgdr"
    return None
