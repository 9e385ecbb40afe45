"""Detect changes to a network's weights, without reading tensors that nothing has written to.

Version counters miss edits through `.data`, NumPy or DLPack. So after a tensor is read, its storage is marked
copy-on-write, and torch clears that mark before it grants write access. This uses private torch calls; without
them, every tensor is read on every call.
"""

from contextlib import suppress
from functools import lru_cache
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from darknet_py.network import describe_modules

# For each marked storage, the layout and the checksum of the tensor in it.
_CHECKSUMS: WeakKeyDictionary[torch.UntypedStorage, tuple[object, bytes]] = WeakKeyDictionary()


def compute_weight_checksums(network: nn.Module) -> list[bytes]:
    """Return a value that changes whenever the network's weights or modules do."""
    checksums = [_get_checksum(tensor) for tensor in (*network.parameters(), *network.buffers())]
    return [repr(describe_modules(network)).encode(), *checksums]


def _get_checksum(tensor: Tensor) -> bytes:
    try:
        return _get_cached_checksum(tensor)
    except (AttributeError, TypeError):  # a private call was removed, or its arguments changed
        return _compute_checksum(tensor)


def _get_cached_checksum(tensor: Tensor) -> bytes:
    # The version rises after a write, so it reveals one that was in progress when the mark was set.
    storage, version = tensor.untyped_storage(), 0 if tensor.is_inference() else tensor._version
    layout = tensor.storage_offset(), tensor.shape, tensor.stride(), version
    cached_layout, checksum = _CHECKSUMS.get(storage, (None, b""))
    if cached_layout == layout and torch._C._is_cow_tensor(tensor):
        return checksum
    _CHECKSUMS.pop(storage, None)
    checksum = _compute_checksum(tensor)
    # A NumPy or DLPack view writes without clearing the mark. NumPy's makes the storage non-resizable, and
    # DLPack's holds a reference besides those of `tensor` and `storage`.
    if storage.resizable() and tensor._use_count() == 1 and torch._C._storage_Use_Count(storage._cdata) == 2:
        with suppress(RuntimeError):  # shared memory cannot be marked
            torch._lazy_clone(tensor.detach())
            _CHECKSUMS[storage] = layout, checksum
    return checksum


def _compute_checksum(tensor: Tensor) -> bytes:
    values = tensor.detach().to(torch.float32, copy=tensor.ndim < 2)
    if tensor.ndim > 1:
        rows = values.flatten(1)
        with torch.autocast(rows.device.type, enabled=False):
            values = rows @ _get_checksum_coefficients(rows.shape[1], rows.device)
    return values.cpu().numpy().tobytes()


@lru_cache(maxsize=256)
def _get_checksum_coefficients(length: int, device: torch.device) -> Tensor:
    return torch.linspace(1, 2, length, dtype=torch.float32, device=device)
