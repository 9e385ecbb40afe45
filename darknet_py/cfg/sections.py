"""Parse Darknet's option syntax into Sections, whose typed getters report the line of an invalid value."""

import dataclasses
import logging
import math
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from darknet_py.errors import DarknetError
from darknet_py.utils.files import iterate_lines
from darknet_py.utils.messages import suggest_closest_match, truncate_repr
from darknet_py.utils.paths import resolve_path

logger = logging.getLogger(__name__)
T = TypeVar("T")
INT_MAX = 2**31 - 1
_WHITESPACE = re.compile(r"[\s\u200b]+")  # C deletes whitespace at any position
_COMMENT = re.compile(r"[#;]|//")
_INTEGER = re.compile(r"[+-]?[0-9]{1,18}(?:\.0*(?![0-9]))?")
_FLOAT = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
# Darknet's names for activations, by the names that other frameworks use.
_ACTIVATION_SYNONYMS = {"silu": "swish", "sigmoid": "logistic", "identity": "linear", "none": "linear"}
_ACTIVATION_SYNONYMS |= dict.fromkeys(("leaky_relu", "leakyrelu", "lrelu"), "leaky")
_C_FALLBACKS = {"activation": "relu", "policy": "constant", "type": "sse", "iou_loss": "iou"}
# An error in a training-only key blocks only training. In [net], every key but these is training-only:
_NET_INFERENCE_KEYS = "width height channels inputs letter_box time_steps"
_LAYER_TRAINING_KEYS = (
    "learning_rate stopbackward clip dont_update burnin_update train_only_bn probability flip shift noloss "
    "jitter random resize max ignore_thresh truth_thresh iou_thresh iou_thresh_kind iou_loss iou_normalizer "
    "obj_normalizer cls_normalizer delta_normalizer uc_normalizer max_delta objectness_smooth focal_loss "
    "label_smooth_eps counters_per_class show_details thresh coord_scale object_scale noobject_scale "
    "class_scale bias_match rescore"
)


class Entry(NamedTuple):
    """The value of one key, with its line number."""

    text: str  # as written, with any comment
    line: int


def declare_option[T](default: T, low: float = -INT_MAX, high: float = INT_MAX, choices: Collection[str] = ()) -> T:
    """Declare a dataclass field that `Section.read_options` validates against a range or `choices`."""
    constraints = {"choices": choices} if choices else {"low": low, "high": high}
    return field(default=default, metadata=constraints)


@dataclass
class Section:
    """One `[name]` block. Getters record the keys that were read, so that unknown keys can be reported."""

    name: str
    path: Path
    line: int
    entries: dict[str, Entry] = field(default_factory=dict)
    known_keys: set[str] = field(default_factory=set)
    duplicate_keys: set[str] = field(default_factory=set)
    warnings: dict[str, None] = field(default_factory=dict)  # an ordered set
    training_errors: list[DarknetError] = field(default_factory=list)  # collected while its layer is parsed
    syntax_errors: list[DarknetError] = field(default_factory=list)  # training-only lines that are not key=value

    def make_error(self, message: str, key: str | None = None, hint: str | None = None) -> DarknetError:
        """Return an error located at the line of `key`, or else of the section's heading."""
        line = self.entries[key].line if key in self.entries else self.line
        return DarknetError(f"[{self.name}] {message}", self.path, line, hint)

    def add_warning(self, message: str, key: str | None = None, hint: str | None = None) -> None:
        self.warnings[str(self.make_error(message, key, hint))] = None

    def get_value(self, key: str) -> str:
        """Return the key's text without whitespace or comment, or "" if the key is absent."""
        self.known_keys.add(key)
        text = self.entries[key].text if key in self.entries else ""
        return _COMMENT.split(_WHITESPACE.sub("", text))[0]

    def get_int(self, key: str, default: int, low: float = -INT_MAX, high: float = INT_MAX) -> int:
        with self._defer_training_errors(key):
            if text := self.get_value(key):
                return int(self._parse_number(key, text, _INTEGER, low, high))
        return default

    def get_float(self, key: str, default: float, low: float = -INT_MAX, high: float = INT_MAX) -> float:
        with self._defer_training_errors(key):
            if text := self.get_value(key):
                return self._parse_number(key, text, _FLOAT, low, high)
        return default

    def get_bool(self, key: str, default: bool = False) -> bool:
        return bool(self.get_int(key, default))

    def get_ints(self, key: str, low: float = -INT_MAX, high: float = INT_MAX) -> tuple[int, ...]:
        return tuple(int(self._parse_number(key, item, _INTEGER, low, high)) for item in self._split_items(key))

    def get_floats(self, key: str, low: float = -INT_MAX, high: float = INT_MAX) -> tuple[float, ...]:
        with self._defer_training_errors(key):
            return tuple(self._parse_number(key, item, _FLOAT, low, high) for item in self._split_items(key))
        return ()

    def get_choice(self, key: str, default: str, choices: Collection[str]) -> str:
        value = self.get_value(key) or default
        if value not in choices:
            message = f"has an unknown {key}, {truncate_repr(value)}"
            darknet_name = _ACTIVATION_SYNONYMS.get(value.lower(), value)
            hint = suggest_closest_match(darknet_name, choices) or f"choose from {', '.join(choices)}"
        elif self.get_comment(key):
            message = (
                f"{key}={value} has a comment that C reads as part of the name: "
                f"it would use its fallback ({_C_FALLBACKS.get(key, 'the default')}), not {value}"
            )
            hint = "move the comment to a line of its own"
        else:
            return value
        if key == "nms_kind":  # no weight depends on it, so C's fallback gives a valid result
            self.add_warning(f"{message}, so standard NMS is used, as in C", key, hint)
            return default
        with self._defer_training_errors(key):
            raise self.make_error(message, key, hint)
        return default

    def get_path(self, key: str) -> Path | None:
        """Return the existing file that the key references, or None if the key is absent."""
        return resolve_path(self.get_text(key), self.path, self.entries[key].line) if self.get_text(key) else None

    def get_text(self, key: str) -> str:
        """Return the key's text with its inner spaces, for paths. A comment must follow whitespace."""
        self.known_keys.add(key)
        return re.split(r"(?:^|\s)[#;]", self.entries[key].text)[0].strip() if key in self.entries else ""

    def get_comment(self, key: str) -> str:
        """Return the text that follows the key's value."""
        return _WHITESPACE.sub("", self.entries[key].text)[len(self.get_value(key)) :] if key in self.entries else ""

    def read_options(self, options_class: type[T], **defaults: Any) -> T:
        """Build a dataclass whose bool, int, float, str and tuple-of-float fields are read from their keys."""
        values = {}
        for option_field in dataclasses.fields(options_class):  # type: ignore[arg-type]
            default = defaults.get(option_field.name, option_field.default)
            getters: Any = {bool: self.get_bool, int: self.get_int, float: self.get_float, str: self.get_choice}
            if isinstance(option_field.default, tuple):
                values[option_field.name] = self.get_floats(option_field.name, **option_field.metadata) or default
            else:
                values[option_field.name] = getters[type(option_field.default)](
                    option_field.name, default, **option_field.metadata
                )
        return options_class(**values)

    def ignore_keys(self, *keys: str) -> None:
        """Accept keys that cannot change a result."""
        self.known_keys.update(keys)

    def reject_keys(self, *keys: str, training: bool = False, neutral: float = 0) -> None:
        """Reject keys that only C implements unless they equal `neutral`; with `training`, reject only training."""
        for key in keys:
            text = self.get_value(key)
            if text and not (_FLOAT.fullmatch(text) and float(text) == neutral):
                message = f"{key}={text} is not supported" + (" in training" if training else "")
                error = self.make_error(message, key, "C Darknet would compute something else with it")
                if not training:
                    raise error
                self.training_errors.append(error)

    def log_warnings(self) -> None:
        """Log the collected warnings and unknown keys. Call it after every supported key has been read."""
        for key in self.entries:
            if key not in self.known_keys:
                self.add_warning(
                    f"ignores the unknown key {truncate_repr(key)}", key, suggest_closest_match(key, self.known_keys)
                )
        for warning in self.warnings:
            logger.warning(warning)

    def is_training_only(self, key: str) -> bool:
        """Return whether inference ignores `key` in this section, so that an invalid value blocks only training."""
        if self.name in ("net", "network"):
            return key not in _NET_INFERENCE_KEYS.split()
        return self.name == "cost" or key in _LAYER_TRAINING_KEYS.split()

    @contextmanager
    def _defer_training_errors(self, key: str) -> Iterator[None]:
        """Record an error in the block instead of raising it, if `key` is training-only."""
        try:
            yield
        except DarknetError as error:
            if not self.is_training_only(key):
                raise
            self.training_errors.append(error)

    def _split_items(self, key: str) -> list[str]:
        text = self.get_value(key).rstrip(",")
        return text.split(",") if text else []

    def _parse_number(self, key: str, text: str, syntax: re.Pattern[str], low: float, high: float) -> float:
        match = syntax.match(text)
        suffix = text[match.end() :] if match else text
        # After a decimal point a comma can only start an alternative value, as in learning_rate=0.001,0.0005.
        if not match or (re.search(r"\d", suffix) and not (syntax is _FLOAT and "." in match[0] and suffix[0] == ",")):
            expected_format = (
                "a whole number in plain digits" if syntax is _INTEGER else "a number with a decimal point"
            )
            message = f"{key}={truncate_repr(text)} would be read by C as {match[0] if match else 0}"
            raise self.make_error(message, key, f"write {expected_format}")
        if suffix:
            self.add_warning(f"reads {key}={truncate_repr(text)} as {match[0]}", key)
        value = float(match[0])
        if not (math.isfinite(value) and low <= value <= high):
            bound = f"at least {low:,}" if value < low else f"at most {high:,}"
            raise self.make_error(f"{key}={match[0][:40]} is out of range", key, f"it must be {bound}")
        return value


def parse_sections(text: str, path: Path, implicit: str | None = None) -> list[Section]:
    """Split a cfg into its sections. A .data file has no headings, and passes a name as `implicit`."""
    sections = [Section(implicit, path, 1)] if implicit else []
    if re.search(r"<(!doctype|html)\b", text[:2000], re.IGNORECASE):
        raise DarknetError("is a web page", path, hint="download the raw file, not the page that shows it")
    for line_number, line in iterate_lines(text):
        content = _COMMENT.split(_WHITESPACE.sub("", line))[0]
        if not content:
            continue
        if not implicit and (content[0] == "[" or (content[-1] == "]" and "=" not in content)):
            if content[0] + content[-1] != "[]":
                raise DarknetError(f"{truncate_repr(line)} is not a heading", path, line_number, "write [name] alone")
            sections.append(Section(content[1:-1], path, line_number))
        elif not sections:
            message = f"{truncate_repr(line)} comes before any section"
            raise DarknetError(message, path, line_number, "a cfg starts with [net]; is this another type of file?")
        elif "=" not in content and (match := re.fullmatch(r"([a-z_]+)\s*[\s:]\s*\S+", line)):
            error = DarknetError(
                f"{truncate_repr(line)} has no =, so C would ignore it", path, line_number, "write key=value"
            )
            if not sections[-1].is_training_only(match[1]):
                raise error
            sections[-1].syntax_errors.append(error)
        else:
            value = line.partition("=")[2] if "=" in content else ""
            _add_entry(sections[-1], content.partition("=")[0], Entry(value, line_number))
    return sections


def _add_entry(section: Section, key: str, entry: Entry) -> None:
    """Add an entry. As in C, the first of two entries for one key takes precedence."""
    if key in section.entries:
        section.duplicate_keys.add(key)
    first_entry = section.entries.setdefault(key, entry)
    if _WHITESPACE.sub("", first_entry.text) != _WHITESPACE.sub("", entry.text):
        message = (
            f"is given again on line {entry.line}; the first value, {truncate_repr(first_entry.text.strip())}, is used"
        )
        section.add_warning(f"{key} {message}", key)
