"""Alexey Bochkovskiy's yolov4-tiny as cfg text, for the benchmarks that must run from a bare clone."""

import runpy
from pathlib import Path
from types import SimpleNamespace

cfg = SimpleNamespace(**runpy.run_path(str(Path(__file__).resolve().parent.parent / "cfg/generate.py")))


def yolov4_tiny(classes=80, **net):
    """`net` adds or replaces keys of [net]."""

    def block(filters):
        half = cfg.build_section("route", layers=-1, groups=2, group_id=1) + cfg.build_conv(filters // 2, 3)
        inner = half + cfg.build_conv(filters // 2, 3) + cfg.build_route(-1, -2) + cfg.build_conv(filters, 1)
        return cfg.build_conv(filters, 3) + inner + cfg.build_route(-6, -1) + cfg.build_maxpool()

    def head(mask):
        boxes = {"mask": mask, "anchors": cfg.TINY_ANCHORS, "classes": classes, "num": 6, "scale_x_y": 1.05}
        rule = {"iou_loss": "ciou", "iou_normalizer": 0.07, "ignore_thresh": 0.7, "truth_thresh": 1}
        others = {"jitter": 0.3, "resize": 1.5, "nms_kind": "greedynms"}
        return cfg.build_linear_conv(3 * (classes + 5)) + cfg.build_section("yolo", **boxes, **rule, **others)

    keys = {"batch": 64, "subdivisions": 1, "width": 416, "height": 416, "channels": 3} | net
    sections = cfg.build_section("net", **keys) + cfg.build_conv(32, 3, 2) + cfg.build_conv(64, 3, 2)
    sections += block(64) + block(128) + block(256) + cfg.build_conv(512, 3) + cfg.build_bottleneck(512) + head("3,4,5")
    sections += cfg.build_upsample_block(128, 23) + cfg.build_conv(256, 3) + head("1,2,3")
    return "\n\n".join(sections) + "\n"
