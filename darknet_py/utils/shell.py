"""Quote text for a shell, and parse text that comes from one."""

import os
import re
import shlex
import sys
from collections.abc import Container, Iterable
from contextlib import suppress


def format_command_line(argv: Iterable[str], windows: bool = os.name == "nt") -> str:
    """Quote `argv` for a POSIX shell, or with `windows` for cmd.exe."""
    return " ".join(map(_quote_for_windows if windows else shlex.quote, argv))


def _quote_for_windows(argument: str) -> str:
    """Quote `argument`. `subprocess.list2cmdline` would leave cmd.exe's operators, such as &, unquoted."""
    if re.fullmatch(r"[\w.:/\\=+-]+", argument):
        return argument
    return '"' + re.sub(r"(\\+)$", r"\1\1", argument) + '"'  # a backslash would escape the closing quote


def decode_path_line(line: bytes) -> str:
    """Decode a line of standard input as a path, without its byte order mark, quotes and surrounding whitespace.

    On Windows, `dir` writes the OEM code page and other programs write the ANSI one ("mbcs"). The first encoding
    that gives an existing path is used. Those two codecs do not exist on other systems.
    """
    candidates = [line.decode(sys.getfilesystemencoding(), "surrogateescape")]
    for encoding in ("oem", "mbcs"):
        with suppress(LookupError, UnicodeDecodeError):
            candidates.append(line.decode(encoding))
    paths = [candidate.replace("\ufeff", "").strip() for candidate in candidates]
    # A terminal quotes a file that is dropped on it.
    unquoted_paths = [path.strip("'\"").replace("\\", "/") for path in paths]
    return next(filter(os.path.exists, paths + unquoted_paths), unquoted_paths[0])


def split_class_list(text: str, known_names: Container[str]) -> list[str]:
    """Split a command-line list such as "car, bus" at its commas, unless the whole text is a known name."""
    return [text] if text in known_names else [item.strip() for item in text.split(",")]
