"""The `darknet-py` program, which is also `python -m darknet_py`."""

import atexit
import os
import sys

from .cli import main


def run() -> int:
    """Run the command line, and end the process as soon as threads and `atexit` handlers have finished.

    That skips the interpreter's teardown, which spends 0.3 s collecting torch's objects. `gc.freeze` would save
    the time too, but extension modules such as Triton's then report their objects as leaked.
    """
    status: int | None = None

    @atexit.register  # before the command's own handlers, so it runs after them
    def exit_without_teardown() -> None:
        if status is not None:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)

    status = main()
    return status


if __name__ == "__main__":
    raise SystemExit(run())
