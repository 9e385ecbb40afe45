"""Downloading one published file from its mirrors, and checking it."""

import hashlib
import logging
import re
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from darknet_py import __version__
from darknet_py.errors import DarknetError

from .published import RemoteFile

logger = logging.getLogger(__name__)
RETRY_DELAYS = (0, 1, 4)  # seconds before each pass over the remaining mirrors
TIMEOUT_SECONDS = 30  # without receiving data
_RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504)


def describe_mismatch(path: Path, file: RemoteFile) -> str | None:
    """Describe how `path` differs from the published `file`, or return None if it matches."""
    if not path.is_file():
        return "it is missing"
    status = path.stat()
    if status.st_size not in file.sizes:
        return f"it has {status.st_size:,} bytes, not {file.sizes[0]:,}"
    if file.sha256 and _compute_sha256(path.resolve(), status.st_ino, status.st_ctime_ns) != file.sha256:
        return "its checksum is wrong"
    return None


def download_file(file: RemoteFile, target: Path) -> None:
    """Save a verified copy as `target`. An interrupted download resumes, also in a later call."""
    from filelock import FileLock

    target.parent.mkdir(parents=True, exist_ok=True)
    # Mirrors' copies may differ where there is no checksum, so each has its own part file.
    urls = [mirror + file.name for mirror in file.mirrors]
    partial_paths = {url: target.with_name(f".{file.name}.{index}.download") for index, url in enumerate(urls)}
    lock = target.with_name(f".{file.name}.lock")
    with FileLock(lock):
        if describe_mismatch(target, file):  # or another process has fetched it meanwhile
            _download_from_mirrors(file, partial_paths, target).replace(target)
        for partial_path in partial_paths.values():
            partial_path.unlink(missing_ok=True)
    with suppress(OSError):  # a waiting process will find the downloaded file
        lock.unlink()


def _download_from_mirrors(file: RemoteFile, partial_paths: dict[str, Path], target: Path) -> Path:
    import requests

    failures, remaining = dict[str, object](), list(partial_paths)
    for delay in RETRY_DELAYS:
        if remaining:
            time.sleep(delay)
        for url in remaining.copy():
            logger.info(f"Downloading {url} to {target.parent}")
            resumed = _get_file_size(partial_paths[url]) > 0
            try:
                _download_with_resume(url, partial_paths[url], file)
            except requests.RequestException as error:  # local disk errors are not caught
                status = None if error.response is None else error.response.status_code
                failures[url] = status or type(error).__name__
                if status and status not in _RETRYABLE_STATUSES:
                    remaining.remove(url)
            else:
                failures[url] = describe_mismatch(partial_paths[url], file)
                if failures[url] is None:
                    return partial_paths[url]
                partial_paths[url].unlink()
                if not resumed:  # otherwise the earlier partial file may have been corrupt
                    remaining.remove(url)
    reasons = "".join(f"\n  {url} ({reason})" for url, reason in failures.items())
    raise DarknetError(f"cannot download {file.name}. Get it from one of these and save it as {target}:{reasons}")


def _download_with_resume(url: str, partial_path: Path, file: RemoteFile) -> None:
    """Repeat the range request for as long as each attempt makes progress."""
    import requests

    while True:
        previous_size = _get_file_size(partial_path)
        try:
            return _download_remainder(url, partial_path, file)
        except requests.RequestException:
            if _get_file_size(partial_path) <= previous_size:
                raise


def _download_remainder(url: str, partial_path: Path, file: RemoteFile) -> None:
    import requests

    from darknet_py.utils.progress import create_progress_bar

    start = _get_file_size(partial_path)
    # One mirror rejects Python's default User-Agent.
    headers = {"User-Agent": f"darknet_py/{__version__}", "Accept-Encoding": "identity"}
    if start:
        headers["Range"] = f"bytes={start}-"
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if start and response.status_code == 416:  # the partial file is already complete
            return
        response.raise_for_status()
        content_range = re.match(r"bytes (\d+)-\d+/(\d*)", response.headers.get("Content-Range", ""))
        if response.status_code != 206:  # the server sends the whole file
            start = 0
        elif not content_range or int(content_range[1]) != start:
            if not start:
                raise requests.exceptions.InvalidHeader("Content-Range does not start at byte 0")
            partial_path.unlink()  # this server cannot resume, so request the whole file
            return _download_remainder(url, partial_path, file)
        with (
            open(partial_path, "ab" if start else "wb") as output,
            create_progress_bar(None, file.name, file.sizes[0], "B", unit_scale=True, initial=start) as bar,
        ):
            for chunk in response.iter_content(1 << 16):
                bar.update(output.write(chunk))
                if output.tell() > max(file.sizes):
                    return
    if content_range and _get_file_size(partial_path) < int(
        content_range[2] or 0
    ):  # a server may cap the length of a range
        raise requests.ConnectionError(
            f"the response ended at byte {_get_file_size(partial_path)} of {content_range[2]}"
        )


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


@lru_cache(16)
def _compute_sha256(path: Path, *version: int) -> str:
    """Hash a file, cached by `version`, so that resolving and then identifying a model reads it once."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
