"""The settings that C Darknet does not have. They are stored in a cfg comment, which every fork ignores.

# darknet_py: recipe=dynamic learning_rate=0.001 tile=640 flip_vertical=1 quarter_turns=1
"""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from darknet_py.errors import DarknetError
from darknet_py.utils import limits
from darknet_py.utils.files import iterate_lines
from darknet_py.utils.messages import suggest_closest_match, truncate_repr

from .sections import Entry, Section, declare_option

RECIPES = ("darknet", "dynamic")
_PREFIX = re.compile(r"#\s*darknet[_-]py\s*:", re.IGNORECASE)


@dataclass(frozen=True)
class Settings:
    """The keys of the `# darknet_py:` comment. With the defaults, a cfg behaves as in C."""

    recipe: str = declare_option("darknet", choices=RECIPES)  # the loss, update rule and schedule of training
    learning_rate: float = declare_option(0.0, 0, 1)  # AdamW's peak rate with recipe=dynamic; 0 for its default
    freeze: int = declare_option(0, 0, limits.MAX_LAYERS)  # training leaves layers 0 to freeze - 1 unchanged
    tile: int = declare_option(0, 0, limits.MAX_INPUT_SIZE)  # the side of a crop in image pixels; 0 for whole images
    flip_vertical: bool = False
    quarter_turns: bool = False


def parse_settings(text: str, path: Path) -> Settings:
    """Read the settings from all `# darknet_py:` lines of the cfg `text`.

    Raises:
        DarknetError: A key is unknown or repeated, or a value is invalid.
    """
    section = Section("darknet_py", path, 1)
    defaults = dataclasses.asdict(Settings())
    for line_number, line in iterate_lines(text):
        if not (prefix := _PREFIX.match(line)):
            continue
        for item in re.sub(r"\s*=\s*", "=", line[prefix.end() :].partition("#")[0]).split():
            key, _, value = item.partition("=")
            if key not in defaults:
                hint = suggest_closest_match(key, defaults) or f"choose from {', '.join(defaults)}"
                raise DarknetError(f"has an unknown darknet_py setting, {truncate_repr(key)}", path, line_number, hint)
            if key in section.entries or not value:
                raise DarknetError(f"must give the darknet_py setting {key} one value", path, line_number)
            section.entries[key] = Entry(value, line_number)
            if isinstance(defaults[key], bool) and value not in ("0", "1"):
                raise section.make_error(f"{key}={truncate_repr(value)} is neither 0 nor 1", key)
            if not isinstance(defaults[key], str) and not re.fullmatch(r"-?[\d.]+([eE][-+]?\d+)?", value):
                raise section.make_error(f"{key}={truncate_repr(value)} is not a number", key)
    settings = section.read_options(Settings)
    if section.training_errors:  # Section defers errors in learning_rate, which is a training-only key in a layer
        raise section.training_errors[0]
    return settings


def edit_settings(text: str, **changes: Any) -> str:
    """Return the cfg `text` with `changes` applied to its settings, which become one comment on the first line.

    Line numbers may shift, so call it after `edit_text`. Settings at their default are omitted.
    """
    settings = dataclasses.replace(parse_settings(text, Path("<cfg>")), **changes)
    text = text.removeprefix("\ufeff")
    lines = [line for line in text.split("\n") if not _PREFIX.match(line.replace("\ufeff", "").strip())]
    if comment := format_settings(settings):
        lines.insert(0, f"# darknet_py: {comment}")
    return "\n".join(lines)


def format_settings(settings: Settings) -> str:
    """Return `key=value` for each setting that differs from its default, separated by spaces."""
    defaults = dataclasses.asdict(Settings())
    return " ".join(
        f"{key}={int(value) if isinstance(value, bool) else value}"
        for key, value in dataclasses.asdict(settings).items()
        if value != defaults[key]
    )
