"""The section types, one per module. Modules in this package are discovered automatically.

Methods that compute import torch, or a private `_name.py` module, lazily, so that reading a cfg stays fast.
"""

import pkgutil
from importlib import import_module

from .base import Layer

LAYER_TYPES: dict[str, type[Layer]] = {
    name: layer_type
    for module in pkgutil.walk_packages(__path__, f"{__name__}.")
    if "._" not in module.name
    for layer_type in vars(import_module(module.name)).values()
    if isinstance(layer_type, type) and issubclass(layer_type, Layer)
    for name in layer_type.sections
}
