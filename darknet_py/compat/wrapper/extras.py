"""The wrappers' functions that run no network: helpers, memory management, logging, and unsupported ones."""

import logging
import random
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from darknet_py import __version__
from darknet_py.errors import DarknetError

logger = logging.getLogger(__name__)


def c_array(ctype: Any, values: Sequence[Any]) -> Any:
    """Return `values` as a ctypes array of `ctype`."""
    return (ctype * len(values))(*values)


def sample(probs: Sequence[float]) -> int:
    """Return a random index, weighted by `probs`."""
    return random.choices(range(len(probs)), probs)[0]


def version_string() -> bytes:
    """Return this package's version as bytes."""
    return __version__.encode()


def show_version_info() -> None:
    """Print this package's version."""
    print(f"darknet_py {__version__}")


def set_verbose(verbose: int) -> None:
    """Warn that verbose output is not supported, if `verbose` is set."""
    if verbose:
        logger.warning("set_verbose is ignored: print(network.graph) shows the layers")


def set_output_stream(path: bytes) -> None:
    """Warn that messages go to Python's logger, and not to `path`."""
    logger.warning("set_output_stream is ignored: messages go to Python's logger darknet_py")


def _do_nothing(*arguments: Any) -> None:
    """Do nothing: Python frees memory, the CPU needs no setup, and no supported network is recurrent."""


def _make_unsupported_function(name: str, hint: str) -> Callable[..., NoReturn]:
    def raise_unsupported(*arguments: Any, **keywords: Any) -> NoReturn:
        raise DarknetError(f"darknet.{name} is not supported", hint=hint)

    return raise_unsupported


version_short = version_string
free_image = free_network_ptr = free_detections = free_batch_detections = free_ptrs = _do_nothing
init_cpu = reset_rnn = _do_nothing
make_network_boxes = _make_unsupported_function(
    "make_network_boxes", "it only allocates memory; call get_network_boxes"
)
performBatchDetect = _make_unsupported_function(
    "performBatchDetect", "it is a demo on fixed files; call network_predict_batch"
)
