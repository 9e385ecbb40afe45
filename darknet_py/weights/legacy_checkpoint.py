"""Read checkpoints from before torch 1.6, which `torch.load(weights_only=True)` refuses.

The file holds five pickles: a magic number, a version, system information, the content, and the keys of the
storages. Each storage follows, as an 8-byte element count and its little-endian elements.
"""

import os
import pickle
from collections import OrderedDict
from typing import Any, BinaryIO

import torch

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.BoolStorage": torch.bool,
    "torch.ByteStorage": torch.uint8,
    "torch.IntStorage": torch.int32,
    "torch.LongStorage": torch.int64,
}
# The ports store scores and schedules beside the weights. Those values are not needed, so they are not built.
_IGNORED_GLOBALS = ("numpy.", "_codecs.encode", "collections.Counter", "__builtin__.set", "torch.Size")


class _RestrictedUnpickler(pickle.Unpickler):
    """Imports nothing. Each callable is created for this file, so a pickle cannot modify a shared object."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, torch.Tensor] = {}
        self._remaining_bytes = os.fstat(file.fileno()).st_size

    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module}.{name}"
        if qualified_name in _STORAGE_DTYPES:
            return qualified_name
        if qualified_name == "collections.OrderedDict":
            return lambda *items: OrderedDict(*items)
        if qualified_name == "torch._utils._rebuild_tensor_v2":
            return lambda storage, offset, shape, strides, *_: torch.as_strided(storage, shape, strides, offset)
        if qualified_name == "torch._utils._rebuild_parameter":
            return lambda tensor, *_: tensor
        if qualified_name.startswith(_IGNORED_GLOBALS):
            return type("Ignored", (), dict.fromkeys(("__init__", "__setstate__"), lambda *_: None))
        raise pickle.UnpicklingError(f"GLOBAL {qualified_name} is not allowed")

    def persistent_load(self, identifier: Any) -> torch.Tensor:
        _, storage_type, key, _, element_count, view = identifier
        if key not in self.storages:
            dtype = _STORAGE_DTYPES[storage_type]
            self._remaining_bytes -= element_count * dtype.itemsize
            if self._remaining_bytes < 0 or view is not None:
                raise pickle.UnpicklingError(f"storage {key} is a view, or is larger than the file")
            self.storages[key] = torch.zeros(element_count, dtype=dtype, device="cpu")
        return self.storages[key]


def load_legacy_checkpoint(file: BinaryIO) -> Any:
    """Return the checkpoint's tensors and plain data, without running any code from it."""
    magic_number, _, _ = (_RestrictedUnpickler(file).load() for _ in range(3))
    if magic_number != _MAGIC_NUMBER:
        raise pickle.UnpicklingError("the magic number is not torch's")
    unpickler = _RestrictedUnpickler(file)
    content, keys = unpickler.load(), _RestrictedUnpickler(file).load()
    if sorted(keys) != sorted(unpickler.storages):
        raise pickle.UnpicklingError("the listed storages are not those of the tensors")
    for key in keys:
        storage = unpickler.storages[key]
        element_count, data = int.from_bytes(file.read(8), "little"), file.read(storage.nbytes)
        if (element_count, len(data)) != (len(storage), storage.nbytes):
            raise pickle.UnpicklingError(f"storage {key} does not hold {len(storage)} elements")
        storage.view(torch.uint8).numpy()[:] = memoryview(data)
    return content
