"""Measure what precision="fast" costs in mAP@0.5, on the real COCO models in ../shared.

Example:
  python benchmarks/precision.py yolov4-tiny
"""

import argparse
import tempfile
from pathlib import Path

import darknet_py as dn

SHARED = Path(__file__).resolve().parent.parent.parent / "shared"
MODELS = (
    "yolov3-tiny",
    "yolov4-tiny",
    "yolo-fastest-1.1",
    "yolo-fastest-1.1-xl",
    "mobilenetv2-yolov3-nano-coco",
)


def load_model(name, precision):
    cfg, weights = (SHARED / f"models/{name}/{name}.{suffix}" for suffix in ("cfg", "weights"))
    text = cfg.read_text()
    if name == "yolov3-tiny":  # the mask that its weights were trained with
        text = text.replace("mask = 0,1,2", "mask = 1,2,3")
    with tempfile.TemporaryDirectory() as directory:
        (copy := Path(directory, cfg.name)).write_text(text)
        return dn.load(copy, weights, device="cpu", precision=precision)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    for name in parser.parse_args().models:
        for precision in "fp32", "fast":
            model = load_model(name, precision)
            model.engine.compile()
            score = dn.evaluate(model, SHARED / "coco/coco.data").value
            print(f"{name:30}{100 * score:6.2f}  {model.engine.describe()}", flush=True)


if __name__ == "__main__":
    main()
