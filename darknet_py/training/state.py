"""Read and write a run's state file, which holds the data for resuming other than the weights."""

import json
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from darknet_py.errors import DarknetError
from darknet_py.utils.files import write_atomically
from darknet_py.weights.io import LayerWeights

STATE_FORMAT_VERSION = 2  # adds the entries `LAYER.NAME.current` of recipe=dynamic, which format 1 lacks


@dataclass(frozen=True)
class Checkpoint:
    """The weights, and all other state that the next iteration depends on."""

    layer_weights: LayerWeights
    iteration: int = 0  # the last completed iteration
    metadata: dict[str, Any] = field(default_factory=dict)  # stored as JSON, in the entry "facts"
    optimizer_state: dict[str, np.ndarray] = field(default_factory=dict)
    has_all_layers: bool = True  # False if any layer was randomly initialized


def write_state(path: Path, checkpoint: Checkpoint) -> None:
    """Write all of `checkpoint` except its weights, which the file identifies by a checksum."""
    metadata = checkpoint.metadata | {
        "format": STATE_FORMAT_VERSION,
        "checksum": _compute_checksum(checkpoint.layer_weights),
    }
    with write_atomically(path, durable=True) as temporary_path:
        np.savez(temporary_path, facts=json.dumps(metadata), **checkpoint.optimizer_state)  # type: ignore[arg-type]


def read_state(path: Path, layer_weights: LayerWeights, iteration: int) -> Checkpoint | None:
    """Return `layer_weights` with their state, or None if `path` is missing or its checksum does not match."""
    if not path.is_file():
        return None
    hint = "delete it to resume without momentum"
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            optimizer_state = dict(archive)
        metadata = json.loads(str(optimizer_state.pop("facts")))
        version, checksum = metadata.pop("format"), metadata.pop("checksum", None)
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise DarknetError("is damaged, or not a state file", path, hint=hint) from None
    if version not in range(1, STATE_FORMAT_VERSION + 1):
        message = f"has format {version}, and this version reads 1 to {STATE_FORMAT_VERSION}"
        raise DarknetError(message, path, hint=hint)
    return (
        Checkpoint(layer_weights, iteration, metadata, optimizer_state)
        if checksum == _compute_checksum(layer_weights)
        else None
    )


def _compute_checksum(layer_weights: LayerWeights) -> int:
    checksum = 0
    for index in sorted(layer_weights):
        for name in sorted(layer_weights[index]):
            checksum = zlib.crc32(np.ascontiguousarray(layer_weights[index][name]).data, checksum)
    return checksum
