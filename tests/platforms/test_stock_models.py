"""Each stock model family detects or classifies without importing torch."""

import os
import subprocess
import sys

import pytest

DEBIAN_CFGS = ["yolov2", "yolov2-tiny", "yolo9000", "yolov3", "yolov3-spp", "yolov3-tiny", "darknet", "darknet19"]
DEBIAN_CFGS += ["darknet53", "darknet9000", "alexnet", "vgg-16", "extraction", "resnet18", "resnet50", "resnext50"]
DEBIAN_CFGS += ["densenet201", "tiny"]
FORK_CFGS = ["yolov4", "yolov4-tiny", "yolov4-csp-swish", "yolov4-p6", "yolov7", "yolov7-tiny", "yolov3-tiny-prn"]
FORK_CFGS += ["Gaussian_yolov3_BDD", "csresnext50-panet-spp", "enet-coco", "efficientnet_b0", "csdarknet53-omega"]
# Compiling every network would take minutes, so this builds each one's steps, and decodes an output of zeros.
PLAN_SCRIPT = """
import sys, numpy as np, darknet_py as dn
from darknet_py.backends.llvm import plan, target
from darknet_py.inference.decode import compute_probabilities, decode_heads
for path in sys.argv[1:]:
    graph = dn.read_cfg(path)
    assert plan.KernelPlan(graph, {}, target.AVX2, 2, "fp32").build_steps(1)
    outputs = [np.zeros((1, *graph.layers[index].shape), np.float32) for index in graph.outputs]
    decode_heads(graph, outputs, graph.input_size) if graph.detectors else compute_probabilities(graph, outputs)
    assert "torch" not in sys.modules, path
"""
RUN_SCRIPT = """
import sys, numpy as np, darknet_py as dn
for precision, path in zip(["fp32", "fast"] * 9, sys.argv[2:]):
    model = dn.load(path, partial=True, precision=precision)
    for images in [sys.argv[1]], [sys.argv[1]] * 3:
        results = model.detect_batch(images) if model.info.is_detector else list(model.classify_stream(images))
        assert len(results) == len(images) and model.engine.describe().startswith("compiled")
    assert "torch" not in sys.modules, path
"""


def run_script(script, root, *arguments):
    environment = os.environ | {"PYTHONPATH": str(root)}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_stock_cfgs_have_no_step_or_head_that_needs_torch(root, debian, shared):
    paths = [debian / f"cfg/{name}.cfg" for name in DEBIAN_CFGS]
    run_script(PLAN_SCRIPT, root, *paths, *(shared / f"cfgs/alexeyab/{name}.cfg" for name in FORK_CFGS))


@pytest.mark.slow
def test_each_head_type_runs_without_importing_torch(root, demo_image):
    names = "region", "yolov3", "region-tree", "yolo-new-coords", "gaussian", "classifier", "softmax-tree"
    run_script(RUN_SCRIPT, root, demo_image, *(root / f"tests/cases/{name}.cfg" for name in names))
