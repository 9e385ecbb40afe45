"""Reading text files, and writing files atomically."""

import os
import re
import secrets
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from darknet_py.errors import DarknetError
from darknet_py.types import PathLike

# Also matches the names of 0.2.0, which start with a host and a process id.
_TEMPORARY_NAME = re.compile(r"\.([0-9a-f]{8}-[0-9]{1,9}-)?[0-9a-f]{12}\.part(\.[^.]*)?")
_STALE_SECONDS = 24 * 3600


def read_text(path: PathLike, limit: int) -> str:
    """Read a UTF-8 file of at most `limit` bytes, with universal newlines and surrogates for invalid bytes."""
    if os.path.getsize(path) > limit:
        raise DarknetError(f"is larger than the limit of {limit >> 20} MB for this file type", path)
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        text = file.read(-1 if os.path.isfile(path) else limit)  # a count is allocated at once
    if "\0" in text:
        hint = "check the order of the files, or save it as UTF-8"
        raise DarknetError("is a binary or UTF-16 file, not plain text", path, hint=hint)
    return text


def iterate_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the 1-based line number and stripped text of each non-blank line."""
    # Joining two files that start with a byte order mark leaves one in the middle.
    for line_number, line in enumerate(text.replace("\ufeff", "").split("\n"), 1):
        if line := line.strip():
            yield line_number, line


@contextmanager
def write_atomically(path: PathLike, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path with the same suffix; it replaces `path` only if the block succeeds.

    `durable` also calls fsync, so that a power failure leaves either the old file or the new one.
    """
    old_mode = os.stat(path).st_mode if os.path.exists(path) else None
    if old_mode and not stat.S_ISREG(old_mode):  # /dev/stdout and pipes must not be replaced
        yield Path(path)
        return
    target = os.path.realpath(path) if os.path.islink(path) else str(Path(path).absolute())
    directory, suffix = os.path.dirname(target), os.path.splitext(target)[1][:16]
    temporary_path = os.path.join(directory, f".{secrets.token_hex(6)}.part{suffix}")
    try:
        if not os.path.isdir(directory):
            os.makedirs(directory, exist_ok=True)
        _remove_stale_files(directory)
        try:
            os.close(os.open(temporary_path, os.O_CREAT | os.O_WRONLY, old_mode & 0o777 | 0o600 if old_mode else 0o666))
            yield Path(temporary_path)
            if durable:
                with open(temporary_path, "rb+") as file:
                    os.fsync(file.fileno())
            os.replace(temporary_path, target)
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary_path)
            raise
    except OSError as error:
        if error.errno and (error.filename is None or Path(str(error.filename)) == Path(temporary_path)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise


@cache
def _remove_stale_files(directory: str) -> None:
    """Remove the temporary files that a killed process left, once they have not changed for a day."""
    with suppress(OSError):
        for name in filter(_TEMPORARY_NAME.fullmatch, os.listdir(directory)):
            with suppress(OSError):
                if time.time() - os.path.getmtime(path := os.path.join(directory, name)) > _STALE_SECONDS:
                    os.unlink(path)
