"""Copy a model's files to C's work directory, because C cannot handle spaces or long paths."""

import re
import shutil
from pathlib import Path

from darknet_py.cfg.edit import Edits, edit_text
from darknet_py.cfg.sections import parse_sections
from darknet_py.graph import Graph
from darknet_py.types import PathLike
from darknet_py.utils import limits
from darknet_py.utils.files import read_text

from .jobs import CFG_FILENAME, WEIGHTS_FILENAME

_FATAL_TO_C = {
    "its byte order mark": rb"\A\xef\xbb\xbf",
    "the comment after a heading": rb"(?m)^ *\[\w+\][ \t]*\S",
}


def stage_cfg(work_directory: Path, graph: Graph, **net_overrides: str) -> None:
    """Write the user's cfg text to `work_directory`, so that C's parser is part of the comparison.

    Values that the graph has changed, such as its size, and `net_overrides` replace those in the text.
    """
    lines = read_text(graph.path, limits.MAX_CFG_BYTES).split("\n")
    edits: Edits = {}
    for index, section in enumerate(graph.sections):
        lines[section.line - 1] = f"[{section.name}]"
        edits[index] = {key: entry.text for key, entry in section.entries.items() if entry.line == section.line}
        for key in ("tree", "map"):
            if key in section.entries and (path := section.get_path(key)):
                edits[index][key] = f"{index}.{key}"
                shutil.copyfile(path, work_directory / f"{index}.{key}")
    edits[0].update(net_overrides)
    text = "\n".join(lines)
    text = edit_text(text, parse_sections(text, graph.path), edits)
    (work_directory / CFG_FILENAME).write_text(text, "utf-8", "surrogateescape", newline="\n")


def get_staging_allowances(graph: Graph) -> list[str]:
    """Return notes on the syntax that `stage_cfg` removes because C would crash on it."""
    content = graph.path.read_bytes()
    unsupported_syntax = [name for name, pattern in _FATAL_TO_C.items() if re.search(pattern, content)]
    return [f"C was given the cfg without {syntax}, which it cannot read." for syntax in unsupported_syntax]


def stage_weights(work_directory: Path, path: PathLike) -> None:
    """Copy the weights file at `path` to `work_directory`."""
    shutil.copyfile(path, work_directory / WEIGHTS_FILENAME)
