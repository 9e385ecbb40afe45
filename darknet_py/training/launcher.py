"""Start one process for each GPU, through torchrun."""

import os
import signal
from collections.abc import Sequence

from darknet_py.distributed import require_distributed
from darknet_py.utils.signals import STOP_SIGNALS, SignalInterrupt


def get_local_device(gpu_indices: Sequence[int]) -> str | None:
    """Return this process's device among `gpu_indices`, or None if torchrun did not start the process."""
    if "LOCAL_RANK" not in os.environ:
        return None
    return f"cuda:{gpu_indices[int(os.environ['LOCAL_RANK']) % len(gpu_indices)]}"


def launch_processes(argv: Sequence[str], process_count: int) -> int:
    """Run `darknet-py *argv` in `process_count` processes, wait for them, and return the exit status.

    torchrun runs inside this process, and forwards each stop signal to the workers.
    """
    require_distributed()
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # By default torchrun forwards four signals, and the others kill it without stopping its workers.
    os.environ["PET_SIGNALS_TO_HANDLE"] = ",".join(signal.Signals(signal_number).name for signal_number in STOP_SIGNALS)
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={process_count}"]
    try:
        torchrun.main([*options, "-m", "darknet_py", *argv])
    except SignalException as error:
        raise SignalInterrupt(error.sigval) from None
    except ChildFailedError as error:  # the worker has printed its error, and torchrun its exit code
        exit_code: int = error.get_first_failure()[1].exitcode
        return exit_code if exit_code > 0 else 128 - exit_code
    return 0
