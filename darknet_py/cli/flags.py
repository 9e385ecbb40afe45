"""Every flag of the pjreddie, AlexeyAB and hank-ai executables, and their unsupported commands.

C accepts any flag in any command and ignores unused ones. Darknet commands here do the same, with a warning.
"""

import re
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from darknet_py.errors import DarknetError
from darknet_py.utils.messages import suggest_closest_match

from .values import (
    parse_class_ranges,
    parse_fraction,
    parse_gpu_index,
    parse_gpu_indices,
    parse_non_negative_int,
    parse_positive_int,
)


class FlagSpec(NamedTuple):
    """The grammar of one Darknet flag. A command selects it with `CommandParser.add_darknet_flag`."""

    parse_value: Callable[[str], Any] | None = None  # None for a switch, which takes no value
    metavar: str | None = None
    selects_fork: bool = False  # only AlexeyAB and hank-ai have it, so it selects the alexeyab dialect
    ignored_reason: str = "this command does not use it"


_NO_WINDOW_REASON = "no window is opened for it"
_NO_AVERAGING_REASON = "each frame is processed independently"
_CAMERA_REASON = "the camera's default resolution and frame rate are used"
_NO_COLOR_REASON = "the output has no colours"
_INPUT_SIZE_REASON = "the cfg gives the input's size, and --size changes it"
_PRECISION_REASON = "--precision selects the numeric precision"

# -map, -points and similar flags are fork-only too, but select no dialect: they have no native equivalent,
# and an evaluation option must not change the model's outputs.
FLAGS = {
    "-i": FlagSpec(parse_gpu_index, "N"),
    "-gpus": FlagSpec(parse_gpu_indices, "0,1"),
    "-nogpu": FlagSpec(),
    "-thresh": FlagSpec(parse_fraction, "SCORE"),
    "-hier": FlagSpec(parse_fraction, "SCORE"),
    "-nms": FlagSpec(
        parse_fraction, "IOU", ignored_reason="C ignores it in this command too; `map` and `valid` take --nms"
    ),
    "-out": FlagSpec(str, "FILE"),
    "-prefix": FlagSpec(str, "PREFIX"),
    "-c": FlagSpec(int, "N"),
    "-s": FlagSpec(str, ignored_reason="`darknet-py detect --every N` skips frames"),
    "-t": FlagSpec(parse_non_negative_int, "K"),
    "-w": FlagSpec(str, ignored_reason=_CAMERA_REASON),
    "-h": FlagSpec(str, ignored_reason=_CAMERA_REASON),
    "-fps": FlagSpec(str, ignored_reason=_CAMERA_REASON),
    "-avg": FlagSpec(str, ignored_reason=_NO_AVERAGING_REASON),
    "-fullscreen": FlagSpec(ignored_reason="the window has the image's size"),
    "-clear": FlagSpec(),
    "-map": FlagSpec(),
    "-topk": FlagSpec(),
    "-mAP_epochs": FlagSpec(float, "N"),
    "-points": FlagSpec(parse_non_negative_int, "N"),
    "-iou_thresh": FlagSpec(parse_fraction, "IOU"),
    "-num_of_clusters": FlagSpec(parse_positive_int, "N"),
    "-width": FlagSpec(parse_positive_int, "N", ignored_reason=_INPUT_SIZE_REASON),
    "-height": FlagSpec(parse_positive_int, "N", ignored_reason=_INPUT_SIZE_REASON),
    "-show": FlagSpec(ignored_reason=_NO_WINDOW_REASON),
    "-chart": FlagSpec(str),
    "-show_imgs": FlagSpec(ignored_reason="`darknet-py check` shows an augmented batch"),
    "-saveweights": FlagSpec(parse_non_negative_int, "N"),
    "-log": FlagSpec(str, "FILE"),
    "-dont_show": FlagSpec(selects_fork=True),
    "-ext_output": FlagSpec(selects_fork=True),
    "-save_labels": FlagSpec(selects_fork=True),
    "-letter_box": FlagSpec(selects_fork=True, ignored_reason="letter_box=1 in the cfg's [net] asks for a letterbox"),
    "-out_filename": FlagSpec(str, "FILE", selects_fork=True),
    "-json_file_output": FlagSpec(str, "FILE", selects_fork=True),
    "-time_limit_sec": FlagSpec(parse_non_negative_int, "N", selects_fork=True),
    "-dontdraw_bbox": FlagSpec(selects_fork=True),
    "-skipclasses": FlagSpec(parse_class_ranges, "2,5-8", selects_fork=True),
    "-benchmark": FlagSpec(selects_fork=True),
    "-benchmark_layers": FlagSpec(selects_fork=True, ignored_reason="`darknet-py bench` times each layer"),
    "-avgframes": FlagSpec(str, selects_fork=True, ignored_reason=_NO_AVERAGING_REASON),
    "-mjpeg_port": FlagSpec(str, selects_fork=True, ignored_reason="no images are served on that port"),
    "-json_port": FlagSpec(
        str,
        selects_fork=True,
        ignored_reason="nothing is served on that port; -json_file_output saves the same records",
    ),
    "-http_post_host": FlagSpec(str, selects_fork=True),
    "-dontuse_opencv": FlagSpec(selects_fork=True, ignored_reason="images are always read with OpenCV"),
    "-cuda_debug_sync": FlagSpec(ignored_reason="CUDA_LAUNCH_BLOCKING=1 does that for torch"),
    "-verbose": FlagSpec(ignored_reason="`darknet-py info` prints the layers"),
    "-trace": FlagSpec(ignored_reason="there are no trace messages"),
    "-colour": FlagSpec(ignored_reason=_NO_COLOR_REASON),
    "-nocolour": FlagSpec(ignored_reason=_NO_COLOR_REASON),
    "-fuse": FlagSpec(ignored_reason="batch normalisation is always fused for inference"),
    "-dontfuse": FlagSpec(ignored_reason="fusing batch normalisation changes no result"),
    "-heatmaps": FlagSpec(ignored_reason=_NO_WINDOW_REASON),
    "-random": FlagSpec(),
    "-loadthreads": FlagSpec(str, ignored_reason="--workers sets the number of loading processes in training"),
    "-batch": FlagSpec(str, ignored_reason="the cfg's batch applies; `darknet-py init` and `export` take --batch"),
    "-int8": FlagSpec(ignored_reason="`darknet-py export --precision int8` writes an 8-bit model"),
    "-fp16": FlagSpec(ignored_reason=_PRECISION_REASON),
    "-fp32": FlagSpec(ignored_reason=_PRECISION_REASON),
    "-boxes": FlagSpec(ignored_reason="-ext_output prints the boxes"),
    "-noboxes": FlagSpec(ignored_reason="`darknet-py export --raw` writes the heads without them"),
}
_SYNONYMS = {
    "noshow": "-dont_show",
    "threshold": "-thresh",
    "nmsthresh": "-nms",
    "camera": "-c",
    "showdetails": "-verbose",
    "color": "-colour",
    "nocolor": "-nocolour",
    "nofuse": "-dontfuse",
    "heatmap": "-heatmaps",
}

_REFUSED_COMMANDS_BY_REASON = {
    "it is one of C's experiments, apart from detection and classification": (
        "3d, art, captcha, cifar, classifier gun, classifier threat, classifier try, detector draw, dice, "
        "go, isegmenter, lsd, mkimg, nightmare, regressor, rnn, segmenter, super, tag, vid, voxel, writing"
    ),
    "it edits weights; change `model.network` in Python, and call `save_weights`": (
        "average, denormalize, normalize, oneoff, oneoff2, rescale, reset, rgbgr"
    ),
    "`darknet-py info` describes a network, and `model.network` holds its weights": (
        "cfglayers, print, statistics, visualize"
    ),
    "`darknet-py check` shows augmented images": "imtest, test",
    "`detector` runs YOLOv1 too": "coco, yolo",
    "`detector valid` processes each image once, without a horizontal flip": "detector valid2",
    "`classifier valid` scores one crop of each image": (
        "classifier valid10, classifier validcrop, classifier validfull, classifier validmulti"
    ),
    "`darknet-py classify --json` gives the classes of many images": (
        "classifier csv, classifier demo, classifier fout, classifier label, classifier test"
    ),
}
REFUSED_COMMANDS = {name: reason for reason, names in _REFUSED_COMMANDS_BY_REASON.items() for name in names.split(", ")}


def _normalize_spelling(argument: str) -> str:
    return re.sub("[-_]", "", argument).lower()


_FLAG_BY_SPELLING = {_normalize_spelling(name): name for name in FLAGS} | _SYNONYMS


def get_flag_name(argument: str) -> str | None:
    """Return the key in FLAGS for `argument`, or None. hank-ai's fork reads --dont-show and -dontshow alike."""
    return _FLAG_BY_SPELLING.get(_normalize_spelling(argument)) if argument.startswith("-") else None


class NormalizedArgv(NamedTuple):
    """The result of `normalize_darknet_argv`."""

    argv: list[str]  # for argparse: canonical spellings, without the flags that the command does not use
    flags: dict[str, str]  # canonical name -> spelling in the input, for every Darknet flag
    ignored_flags: list[str]  # the canonical names of those removed from `argv`
    switch_values: dict[str, str]  # a number or a boolean that directly follows a switch -> that switch


def normalize_darknet_argv(argv: Sequence[str], option_strings: Collection[str]) -> NormalizedArgv:
    """Rewrite a Darknet command line for a parser that declares `option_strings`.

    Raises:
        DarknetError: A single-dash flag exists in no fork, or a flag lacks its value.
    """
    result = NormalizedArgv([], {}, [], {})
    arguments = [argument.rstrip("\r") for argument in argv if argument != "\r"]  # a script with CRLF line endings
    pairs = pairwise([*arguments, ""])
    for argument, next_argument in pairs:
        if argument == "--":
            result.argv.extend([argument, *(positional for positional, _ in pairs)])
            break
        spelling, equals, value = argument.partition("=")
        name = get_flag_name(spelling)
        is_help = argument == "-h" and not next_argument.isdecimal()  # `-h 720` is pjreddie's camera height
        if name is None and re.fullmatch(r"-[A-Za-z]\S*", argument):  # argparse would read -tresh as `-t resh`
            raise DarknetError(f"unrecognized arguments: {argument}", hint=suggest_closest_match(spelling, FLAGS))
        if name is None or is_help or (spelling != name and spelling in option_strings):  # --out is not -out
            result.argv.append(argument)
            continue
        result.flags[name] = spelling
        takes_value = FLAGS[name].parse_value is not None
        if not takes_value and re.fullmatch(r"(?i)[0-9]+|true|false|yes|no", next_argument):
            result.switch_values[next_argument] = spelling
        if name in option_strings and name != "-h":
            result.argv.append(name + equals + value)
            continue
        result.ignored_flags.append(name)
        if takes_value and not equals and next(pairs, None) is None:
            raise DarknetError(f"argument {spelling}: expected one argument")
    return result
