"""Converters from an argument's text to its value, for argparse's `type`."""

import re
from argparse import ArgumentTypeError
from contextlib import suppress


def parse_size(text: str) -> tuple[int, int]:
    """Parse 608 or 608x352 as (width, height)."""
    if not (match := re.fullmatch(r"([0-9]{1,9})(?:[xX×,]([0-9]{1,9}))?", text)):
        raise ArgumentTypeError(f"{text!r} is not a size such as 608 or 608x352")
    return int(match[1]), int(match[2] or match[1])


def parse_fraction(text: str) -> float:
    """Parse a number from 0 to 1."""
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise ArgumentTypeError(f"{text} is not between 0 and 1")


def parse_positive_int(text: str) -> int:
    """Parse an integer of at least 1."""
    with suppress(ValueError):
        if int(text) >= 1:
            return int(text)
    raise ArgumentTypeError(f"{text} is not an integer, 1 or more")


def parse_non_negative_int(text: str) -> int:
    """Parse an integer of at least 0."""
    if not re.fullmatch(r"[0-9]{1,100}", text):
        raise ArgumentTypeError(f"{text!r} is not an integer, 0 or more")
    return int(text)


def parse_gpu_index(text: str) -> list[int]:
    """Parse the value of -i as a list of one GPU index."""
    if not re.fullmatch(r"-?[0-9]{1,4}", text):
        raise ArgumentTypeError(f"{text!r} is not a GPU index, such as 0")
    return [int(text)]


def parse_gpu_indices(text: str) -> list[int]:
    """Parse the value of -gpus."""
    if not re.fullmatch(r"[0-9]{1,4}(,[0-9]{1,4})*", text) or len(set(text.split(","))) <= text.count(","):
        raise ArgumentTypeError(f"{text!r} is not a list of different GPUs, such as 0,1")
    return [int(index) for index in text.split(",")]


def parse_class_ranges(text: str) -> list[range]:
    """Parse class ids and inclusive ranges, such as 2,5-8."""
    if not re.fullmatch(r"([0-9]{1,9}(-[0-9]{1,9})?(,|$))+", text):
        raise ArgumentTypeError(f"{text!r} is not a list of class ids, such as 2,5-8")
    all_bounds = [part.split("-") for part in text.rstrip(",").split(",")]
    return [range(int(bounds[0]), int(bounds[-1]) + 1) for bounds in all_bounds]


def parse_assignments(text: str) -> list[tuple[str, str]]:
    """Parse A=1,B=2 as pairs. A comma that does not lie between two assignments is part of a name."""
    pairs = [(key.strip(), value.strip()) for key, value in re.findall(r"([^=]+)=([^=]+?)(?:,(?=[^=]+=)|$)", text)]
    if not pairs or len(pairs) != text.count("=") or not all(map(all, pairs)):
        raise ArgumentTypeError(f"{text!r} is not a list such as CLASS=VALUE,CLASS=VALUE")
    return pairs


def parse_class_thresholds(text: str) -> list[tuple[str, float]]:
    """Parse car=0.6,bus=0.5 as pairs."""
    return [(name, parse_fraction(value)) for name, value in parse_assignments(text)]
