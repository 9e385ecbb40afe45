"""Check a GPU against the CPU, and time it beside plain torch: `make gpu-check`.

It needs no installation, download or data set. Without a GPU the same code runs at a tiny size on the CPU.
"""

import argparse
import sys
import time
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import gpu_detection
import gpu_training

from darknet_py.backends import select_backend
from darknet_py.utils.tables import format_table

CHECKS = {check.__name__.removeprefix("check_"): check for check in (*gpu_detection.CHECKS, *gpu_training.CHECKS)}
VERDICTS = {True: "ok", False: "FAILED", None: ""}


def run_check(check, device, tiny):
    """Yield a check's (name, result, passed) rows. `passed` is None for a measurement without a limit."""
    try:
        yield from check(device, tiny)
    except Exception as error:  # one failure must not hide the other results
        traceback.print_exc()
        yield check.__name__.removeprefix("check_"), repr(error)[:100], False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"some of {', '.join(CHECKS)} (default: all)")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    backend, start, table = select_backend(args.device), time.perf_counter(), []
    for name in args.checks or CHECKS:
        table += run_check(CHECKS[name], str(backend.device), str(backend.device) == "cpu")
        print(f"{name} done after {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)
    print(f"On {backend.name}, in {time.perf_counter() - start:.0f} s")
    print(format_table([(name, result, VERDICTS[passed]) for name, result, passed in table], "<"))
    return any(passed is False for _, _, passed in table)


if __name__ == "__main__":
    sys.exit(main())
