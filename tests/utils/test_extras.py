"""The error for a missing optional dependency."""

import sys

import pytest

from darknet_py import DarknetError
from darknet_py.utils.extras import require_extra


def test_the_error_names_the_missing_module_and_the_extra(monkeypatch):
    require_extra("onnx", "json")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(DarknetError, match=r"dependency onnxscript is not installed; .* pip install '\.\[onnx\]'"):
        require_extra("onnx", "json", "onnxscript")
