"""Find a build of C Darknet and run jobs against it in a child process."""

from __future__ import annotations

import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Concatenate, ParamSpec, Self, TypeVar

from darknet_py.errors import DarknetError

from . import jobs, worker
from .libdarknet import LibDarknet

P = ParamSpec("P")
T = TypeVar("T")

DEBIAN_LIBRARY_PATH = Path("/usr/lib/darknet/libdarknet.so")
# Relative to the library's directory: a source tree or Debian's package, loose files, `cmake --install`.
_HEADER_PATHS = ("include/darknet.h", "darknet.h", "../include/darknet.h", "../include/darknet/darknet.h")
_LIBRARY_HINT = "name the libdarknet.so of a CPU build (GPU=0) of pjreddie's or AlexeyAB's fork, in its source tree"
_EXECUTABLE_HINT = "or name any fork's `darknet` program with --darknet"


def _find_library_and_header(path: str | os.PathLike[str] | None) -> tuple[Path, Path]:
    """Return the absolute paths of the library and of its darknet.h."""
    if os.name != "posix":
        raise DarknetError("comparing layers with C needs Linux or macOS", hint=f"use WSL, {_EXECUTABLE_HINT}")
    if path is None and not DEBIAN_LIBRARY_PATH.exists():
        raise DarknetError(
            "C Darknet is not installed",
            hint="run `sudo apt install darknet` (Debian, Ubuntu), or name a build with --darknet or --lib",
        )
    library = Path(path or DEBIAN_LIBRARY_PATH).expanduser().absolute()
    if library.is_dir():
        library /= DEBIAN_LIBRARY_PATH.name
    if not library.is_file():
        raise DarknetError("no such file", path=library, hint=f"{_LIBRARY_HINT}, {_EXECUTABLE_HINT}")
    if library.name == "darknet":
        raise DarknetError("is the program, not the library", library, hint="name it with --darknet")
    candidate_paths = [library.resolve().parent / name for name in _HEADER_PATHS]
    for header in candidate_paths:
        if header.is_file():
            return library, header.resolve()
    raise DarknetError(
        "the darknet.h that it was built from is not beside it",
        path=library,
        hint=f"copy it to {candidate_paths[1]}, {_EXECUTABLE_HINT}",
    )


class CLibrary:
    """A build of C Darknet in a child process, which may use half of the machine's memory.

    Use it in a `with` block. Pass it to several comparisons to start it only once.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path, self.header = _find_library_and_header(path)
        self.memory_limit_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        with ExitStack() as stack:
            #: C's working directory. Its tools cannot take spaces or long paths, so files are copied into it.
            self.work_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="darknet-py-")))
            self._child = stack.enter_context(self._start_worker())
            stack.callback(self._stop_worker)
            #: The name of this build's dialect.
            self.fork = self._probe_fork()
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._resources.close()

    def _start_worker(self) -> subprocess.Popen[str]:
        python_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        with (self.work_directory / worker.LOG_FILENAME).open("w") as log:
            return subprocess.Popen(
                [sys.executable, "-m", worker.__name__, self.path, self.header, str(self.memory_limit_bytes)],
                cwd=self.work_directory,
                env=os.environ | {"PYTHONPATH": python_path, "OPENBLAS_NUM_THREADS": "1"},  # forks lose threads
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,  # so that _stop_worker also kills a running job
            )

    def _stop_worker(self) -> None:
        if self._child.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)

    def _receive_response(self) -> str:
        assert self._child.stdout
        response: str = self._child.stdout.readline()
        if not response:
            reason = " ".join(self.read_log().splitlines()[-1:]) or "crashed while loading"
            raise DarknetError(reason, path=self.path, hint=f"{_LIBRARY_HINT}, {_EXECUTABLE_HINT}")
        return response

    def _probe_fork(self) -> str:
        self._receive_response()
        mismatch = DarknetError(
            f"its structs are not those of {self.header}",
            path=self.path,
            hint="rebuild the library, or put the header that it was built from beside it",
        )
        try:
            fork = self.run(jobs.probe_fork)
        except DarknetError as error:
            raise mismatch from error
        if fork is None:
            raise mismatch
        return fork

    def read_log(self) -> str:
        """Return what C printed during the last job."""
        return (self.work_directory / worker.LOG_FILENAME).read_text(errors="replace")

    def run(self, job: Callable[Concatenate[LibDarknet, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Return the result of `job(c, ...)`, a module-level function, in a fresh fork of the child."""
        result_path = self.work_directory / worker.RESULT_FILENAME
        result_path.unlink(missing_ok=True)
        with (self.work_directory / worker.JOB_FILENAME).open("wb") as file:
            pickle.dump((job, args, kwargs), file, protocol=5)
        print(file=self._child.stdin, flush=True)
        status = int(self._receive_response())
        if not result_path.exists():
            hint = f"this build cannot run the model, or needs more than {self.memory_limit_bytes / 1e9:.1f} GB for it"
            raise make_exit_error(self.path, status, self.read_log(), hint)
        with result_path.open("rb") as file:
            value: T = pickle.load(file)  # written by the child process, in a private directory
        return value


def make_exit_error(path: Path, status: int, log: str, hint: str) -> DarknetError:
    """Return the error for a C process that ended early, with the last lines of its `log`."""
    exit_description = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    # The tail of AlexeyAB's errors is a backtrace, with an address on each line. hank-ai's are labelled.
    lines = re.findall(r"Error message: (.*)", log) or [
        line for line in log.splitlines() if line.strip() and "[0x" not in line
    ]
    output_excerpt = f" after printing {' '.join(' / '.join(lines[-2:]).split())!r}" if lines else ""
    return DarknetError(f"C Darknet {exit_description}{output_excerpt}", path, hint=hint)
