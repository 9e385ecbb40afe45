"""Use the ONNX libraries with their telemetry and log output disabled."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from darknet_py.backends.llvm.openmp import get_thread_count
from darknet_py.types import PathLike
from darknet_py.utils.extras import require_package


def import_runtime() -> ModuleType:
    """Import `onnxruntime` with telemetry disabled."""
    require_package("onnxruntime")  # the `onnx` extra would add torch to a light installation
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read as the library loads
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # for Windows, and for a program that had loaded it already
    return onnxruntime


def create_session(model: PathLike | bytes, providers: tuple[Any, ...] = ("CPUExecutionProvider",)) -> Any:
    """Create an ONNX Runtime session for a path or a serialized model."""
    runtime = import_runtime()
    options = runtime.SessionOptions()
    options.log_severity_level = 3  # errors only
    options.intra_op_num_threads = get_thread_count()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # we decode images meanwhile
    return runtime.InferenceSession(model, options, providers=list(providers))


@contextmanager
def suppress_library_warnings() -> Iterator[None]:
    """Suppress the exporter's and the quantizer's internal warnings, which users cannot act on."""
    root, sink, level = logging.root, logging.NullHandler(), logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    root.addHandler(sink)  # without a handler, the quantiser's first warning would configure logging for good
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
        root.removeHandler(sink)
