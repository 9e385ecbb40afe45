"""The child process: load C Darknet once, then run each job in a forked process that may crash.

For each line on stdin it runs the job in JOB_FILENAME, writes the result to RESULT_FILENAME and C's output to
LOG_FILENAME, and prints the fork's exit status. All three files are in its working directory.
"""

from __future__ import annotations

import ctypes
import os
import pickle
import sys
import traceback
from pathlib import Path

from .libdarknet import LibDarknet, UnusableLibraryError

JOB_FILENAME, RESULT_FILENAME, LOG_FILENAME = "job.pickle", "result.pickle", "log.txt"


def _run_job(c: LibDarknet) -> None:
    log = os.open(LOG_FILENAME, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # some of C's errors wait for a key
    with open(JOB_FILENAME, "rb") as file:
        job, args, kwargs = pickle.load(file)
    result = job(c, *args, **kwargs)
    ctypes.CDLL(None).fflush(None)
    with open(RESULT_FILENAME + ".part", "wb") as file:
        pickle.dump(result, file, protocol=5)
    Path(RESULT_FILENAME + ".part").rename(
        RESULT_FILENAME
    )  # C exits with status 0 on some errors, so this marks success


def serve_jobs(library: str, header: str, memory_limit_bytes: int) -> None:
    """Load `library` under an address space limit, and run one job for each line on stdin."""
    import resource  # POSIX only, and the parent imports this module everywhere

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    inherited_limits = [limit for limit in resource.getrlimit(resource.RLIMIT_AS) if limit != resource.RLIM_INFINITY]
    resource.setrlimit(resource.RLIMIT_AS, (min([memory_limit_bytes, *inherited_limits]),) * 2)
    try:
        c = LibDarknet(library, header)
    except UnusableLibraryError as error:
        sys.exit(str(error))
    print("ready", flush=True)
    for _ in sys.stdin:
        if os.fork() == 0:
            try:
                _run_job(c)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)


if __name__ == "__main__":
    serve_jobs(sys.argv[1], sys.argv[2], int(sys.argv[3]))
