"""`compare --precision` and `--device` check the path that they name."""

import json
import re

import pytest
import torch

from darknet_py import compare
from darknet_py.backends.base import Backend
from darknet_py.backends.llvm.target import detect_host


def patch_backend(monkeypatch, dtype, description):
    """Replace every device by a CPU backend that computes in `dtype`. Return the list of requested devices."""
    requests = []

    def select(device, precision):
        requests.append((device, precision))
        backend = Backend(name="a stand-in", precision=precision, dtype=dtype)
        backend.describe_eager = lambda: description
        return backend

    monkeypatch.setattr("darknet_py.model.select_backend", select)
    return requests


@pytest.mark.parametrize("reference", [[], ["--darknet", "darknet"]], ids=["library", "program"])
def test_fp16_on_a_device_is_allowed_for(reference, cli, debian, demo_image, monkeypatch):
    requests = patch_backend(monkeypatch, torch.float16, "torch in fp16")
    argv = "compare", "demo", "--image", demo_image, "--device", "cuda:1", "--json", *reference
    status, out, _ = cli(*argv, "--precision", "fp16")
    record = json.loads(out)
    assert (status, requests) == (0, [("cuda:1", "fp16")])
    assert record["ours"] == "torch in fp16 on a stand-in, precision fp16"
    assert "to allow for our --precision fp16" in record["verdict"]


def test_unrequested_reduced_precision_fails(pjreddie, demo_image, monkeypatch):
    patch_backend(monkeypatch, torch.float16, "torch")
    assert compare("demo", image=demo_image, lib=pjreddie).divergence.quantity == "engine"


def test_bf16_has_limits_of_its_own(pjreddie, demo_image, monkeypatch):
    patch_backend(monkeypatch, torch.bfloat16, "torch in bf16")
    report = compare("demo", image=demo_image, lib=pjreddie, precision="fast")
    assert report.ok, str(report)
    assert report.worst("accumulated") < 1e-5 < 1e-3 < report.worst("engine")
    assert "0.1 in score" in report.verdict


@pytest.mark.slow
def test_fast_is_compared_with_c(pjreddie, get_model_files, shared):
    if detect_host() is None:
        pytest.skip("needs a CPU that gets compiled kernels")
    model, image = get_model_files("yolov3-tiny"), shared / "images/dog.png"
    layers = compare(*model, image, lib=pjreddie, size=224, precision="fast")
    objects = compare(*model, image, darknet="darknet", size=224, precision="fast")
    for report in layers, objects:
        assert report.ok, str(report)
        assert "to allow for our --precision fast" in report.verdict
        assert re.search("in (int16|bf16)", report.metadata["ours"])
    assert layers.worst("accumulated") < 1e-5
    assert 1e-4 < layers.worst("compiled") < (5e-3 if "int16" in layers.metadata["ours"] else 2e-2)


def test_a_missing_gpu_is_an_error(cli, debian):
    status, _, err = cli("compare", "demo", "--device", "cuda:99")
    assert (status, "cuda:99" in err) == (2, True)
