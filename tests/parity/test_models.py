"""Real and stock models against a live C Darknet."""

import os
import re
from unittest import mock

import pytest
from limits import assert_parity
from narrowing import write_narrow_cfg

from darknet_py import compare
from darknet_py.backends.llvm.target import detect_host
from darknet_py.backends.llvm.training import winograd as minibatch_winograd

PJREDDIE_CFGS = """
alexnet cifar cifar.test darknet darknet19 darknet19_448 darknet53 darknet53_448 darknet9000
densenet201 extraction extraction.conv extraction22k jnet-conv resnet101 resnet152 resnet18 resnet34 resnet50
resnext101-32x4d resnext152-32x4d resnext50 strided t1.test tiny vgg-16 vgg-conv writing yolo9000 yolov1-tiny
yolov1 yolov2-tiny-voc yolov2-tiny yolov2-voc yolov2 yolov3-openimages yolov3-spp yolov3-tiny yolov3-voc
yolov3"""
FAMILIES = "yolov4 yolov4-tiny yolov4-csp yolov7-tiny enet-coco yolov3-tiny-prn Gaussian_yolov3_BDD"


@pytest.mark.parametrize("photo", ["dog", pytest.param("horses", marks=pytest.mark.slow)])
def test_real_yolov3_tiny_finds_what_c_finds(photo, pjreddie, get_model_files, shared):
    report = assert_parity(compare(*get_model_files("yolov3-tiny"), shared / f"images/{photo}.png", lib=pjreddie))
    assert {"dog": "dog", "horses": "horse"}[photo] in [pair.name for pair in report.results if pair.c]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolov4-tiny", "yolo-fastest-1.1", "yolo-s-relu-gray"])
def test_real_model_of_the_fork_runs_and_trains_as_in_c(name, alexeyab, get_model_files, shared):
    report = compare(*get_model_files(name), shared / "images/person.png", lib=alexeyab, train=True)
    assert assert_parity(report, gradients=5e-4, update=5e-4).results  # in trained first layers, sums cancel further


def test_tiny_darknet_gives_the_top_five_of_c(library, get_model_files, shared):
    report = assert_parity(compare(*get_model_files("tiny-darknet-imagenet"), shared / "images/dog.png", lib=library))
    assert len(report.results) == 5  # the union of both top-five lists
    assert sorted(report.results, key=lambda pair: -pair.actual.score) == report.results


@pytest.mark.slow
def test_yolov3_is_as_close_to_c_as_the_readme_says(pjreddie, root):
    """With FULL_WIDTH the layers are compared at the cfg's own 608 x 608, which takes C most of a minute."""
    claims = re.search(r"yolov3 within (\S+e-\d).*gradients within (\S+e-\d)", (root / "README.md").read_text("utf-8"))
    size = None if os.environ.get("FULL_WIDTH") else 96
    report = assert_parity(compare(root / "cfg/yolov3.cfg", lib=pjreddie, size=size, train=True))
    assert len(report.layers) == 108
    assert sum("gradients" in row.errors for row in report.training) == 75
    assert report.worst("accumulated") < float(claims[1])
    assert report.worst("gradients") < float(claims[2])


@pytest.mark.slow
def test_yolov3_tiny_trains_as_in_c(pjreddie, root):
    assert len(assert_parity(compare(root / "cfg/yolov3-tiny.cfg", lib=pjreddie, size=96, train=True)).layers) == 25


@pytest.mark.slow
def test_our_yolov3_spp_agrees_with_c(pjreddie, root, tmp_path):
    """At 416 its pools see the whole 13 x 13 grid, as in use."""
    assert (
        len(
            assert_parity(
                compare(write_narrow_cfg(root / "cfg/yolov3-spp.cfg", tmp_path), lib=pjreddie, size=416)
            ).layers
        )
        == 115
    )


@pytest.mark.slow
@pytest.mark.parametrize("width", [40, 41])  # the kernel pools even sizes only
def test_the_trainers_own_kernels_agree_with_c(width, pjreddie, tmp_path):
    """The layers are just large enough for Winograd, and for the norm that is fused with a pool."""
    convolution = "[convolutional] filters=96 size=3 pad=1 batch_normalize=1 activation=leaky"
    head = "[maxpool] size=2 stride=2 [convolutional] filters=6 activation=linear [yolo] classes=1 anchors=9,9"
    cfg_text = f"[net] width={width} height=32 channels=3 {convolution} {convolution} {head}"
    (tmp_path / "wide.cfg").write_text("\n".join(cfg_text.split()))
    with mock.patch.object(
        minibatch_winograd, "compute_weight_gradient", wraps=minibatch_winograd.compute_weight_gradient
    ) as spy:
        report = assert_parity(compare(tmp_path / "wide.cfg", lib=pjreddie, train=True))
    assert report.training[2].errors["output"] == 0  # C was shown the very values that the kernel pooled
    assert spy.called == (detect_host() is not None)


@pytest.mark.slow
@pytest.mark.parametrize("name", PJREDDIE_CFGS.split())
def test_stock_cfg_agrees_with_c(name, pjreddie, debian, tmp_path):
    cfg = write_narrow_cfg(debian / f"cfg/{name}.cfg", tmp_path)
    assert_parity(compare(cfg, lib=pjreddie, size=None if re.search(r"\[(connected|crop)", cfg.read_text()) else 64))


def test_no_stock_vision_cfg_is_left_out(debian):
    left_out = {cfg.stem for cfg in debian.glob("cfg/*.cfg")} - set(PJREDDIE_CFGS.split())
    assert left_out == {"go", "go.test", "gru", "rnn", "rnn.train"}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES.split())
def test_family_of_the_fork_agrees_with_it(name, alexeyab, shared):
    assert assert_parity(compare(shared / f"cfgs/alexeyab/{name}.cfg", lib=alexeyab, size=64)).results
