"""A type checker catches a user's mistakes in calls to the public API."""

import inspect
import os
import re
import subprocess
import sys

import pytest

import darknet_py as dn

VALID_SCRIPT = """\
from typing import assert_type
import darknet_py as dn
from darknet_py.evaluation.coco import CocoReport
model = dn.load("demo", fitting="letterbox", precision="fast", dialect="alexeyab")
thresholds = {"car": 0.5}
model.detect("a.jpg", thresholds, classes=["car", 1], agnostic=True).xyxy
model.detect_batch(["a.jpg"], {"car": 0.5, None: 0.25}, classes="car", batch=2)
model.network.train()
assert_type(dn.evaluate(model, "a.data", "coco"), CocoReport)
dn.evaluate(model, "a.data", points=11).counts
dn.detect_sources(model, ["a.mp4", 0], thresh=0.5, track=True)
"""
INVALID_LINES = [
    'dn.laod("demo")',
    'dn.load("demo", fitting="leterbox")',
    'dn.load("demo", precision="fp61")',
    'dn.load("demo", dialect="alexey")',
    'model.detcet("a.jpg")',
    'model.detect("a.jpg", conf=0.5)',
    'model.detect("a.jpg", fitting="pad")',
    'model.detect_batch(["a.jpg"], clases=[0])',
    'model.detect_stream(["a.jpg"], batch_size=2)',
    'model.postprocess([], fitting="stretch")',
    'dn.detect_sources(model, "a.jpg", tresh=0.5)',
    'dn.detect_tiled(model, "a.jpg", agnositc=True)',
    'dn.evaluate(model, "a.data", conf=0.3)',
    'dn.evaluate(model, "a.data", "cocoa")',
    'dn.evaluate(model, "a.data", "coco").counts',
]


@pytest.mark.slow
def test_mypy_reports_each_mistake_and_nothing_else(root, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(VALID_SCRIPT + "\n".join(INVALID_LINES) + "\n")
    # Skipping the other libraries makes the run several times shorter.
    config = "[mypy]\nignore_missing_imports = True\nfollow_imports = silent\nno_site_packages = True\n"
    (tmp_path / "mypy.ini").write_text(config)
    environment = os.environ | {"MYPYPATH": str(root)}
    command = [sys.executable, "-m", "mypy", script.name]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    lines = script.read_text().splitlines()
    line_numbers = {
        int(line_number) for line_number in re.findall(r"^script\.py:(\d+): error", result.stdout, re.MULTILINE)
    }
    assert [lines[line_number - 1] for line_number in sorted(line_numbers)] == INVALID_LINES, (
        result.stdout + result.stderr
    )


def test_inference_functions_spell_out_their_keywords():
    functions = [dn.load, dn.detect_sources, dn.detect_tiled, dn.evaluate]
    functions += [member for name, member in inspect.getmembers(dn.Model, inspect.isfunction) if name[0] != "_"]
    for function in functions:
        parameters = inspect.signature(function).parameters.values()
        assert all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters), function
