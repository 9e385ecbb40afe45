"""Export models to ONNX, and compare other runtimes' detections on an image with darknet_py's.

python benchmarks/exports.py IMAGE CFG...    (each cfg has its .weights beside it)

If OPENCV4 names a directory that contains OpenCV 4, that is compared too.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import darknet_py as dn
from darknet_py.export.runtime import create_session
from darknet_py.inference.decode import compute_probabilities, decode_heads
from darknet_py.inference.preprocess import ImageBatch, plan_resize
from darknet_py.ops.image_io import read_image
from darknet_py.utils.tables import format_table

sys.modules["openvino_telemetry"] = None  # OpenVINO then falls back on a stub that sends nothing
import openvino  # noqa: E402

OPENCV_SCRIPT = """
import sys, cv2, numpy as np
net = cv2.dnn.readNetFromONNX("plain.onnx")
net.setInput(np.load("batch.npy"))
np.savez("opencv.npz", *net.forward(sys.argv[1:]))
"""


def run_opencv(directory, names, path):
    environment = os.environ | {"PYTHONPATH": path}
    if subprocess.run([sys.executable, "-c", OPENCV_SCRIPT, *names], cwd=directory, env=environment).returncode:
        return None
    return list(np.load(directory / "opencv.npz").values())


def run_openvino(path, array):
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return list(compiled(array).values())


def format_difference(actual, expected):
    if actual is None or any(a.shape != b.shape for a, b in zip(actual, expected)):
        return "differs"
    return f"{max(np.abs(a - b).max(initial=0) for a, b in zip(actual, expected)):.0e}"


def build_table_row(cfg, image, directory):
    model = dn.load(cfg, cfg.with_suffix(".weights"), device="cpu")
    graph, start = model.graph, time.perf_counter()
    dn.export_onnx(model, directory / "plain.onnx")
    cells = [cfg.stem, f"{time.perf_counter() - start:.1f} s"]
    planned_images = [
        plan_resize(variant, graph.input, model.fitting) for variant in (image, image[:, ::-1], image[::-1])
    ]
    batch = ImageBatch(planned_images).to_tensor("cpu").contiguous()
    np.save(directory / "batch.npy", batch.numpy())
    if graph.detectors:
        boxes, _, scores = decode_heads(graph, model.predict(batch), planned_images[0].plan.target_size)
        expected = {"boxes": boxes.numpy(), "scores": scores.numpy()}
    else:
        expected = {"probabilities": compute_probabilities(graph, model.predict(batch)).numpy()}
    results = [create_session(directory / "plain.onnx").run(None, {"images": batch.numpy()})]
    results += [run_openvino(directory / "plain.onnx", batch.numpy()), run_opencv(directory, expected, "")]
    cells += [format_difference(outputs, expected.values()) for outputs in results]
    opencv4_path = os.environ.get("OPENCV4")
    cells.append(
        format_difference(run_opencv(directory, expected, opencv4_path), expected.values()) if opencv4_path else ""
    )
    if graph.detectors:
        dn.export_onnx(model, directory / "whole.onnx", nms=0.45, preprocess=True)
        detections = model.detect(image)
        results = (
            create_session(directory / "whole.onnx").run(None, {"bgr": image}),
            run_openvino(directory / "whole.onnx", image),
        )
        cells += [
            format_difference(outputs, (detections.xyxy, detections.confidence, detections.class_id))
            for outputs in results
        ]
    return cells + [""] * (8 - len(cells))


def main():
    image, *cfgs = map(Path, sys.argv[1:])
    print("The largest difference: of boxes and scores, and with --nms --preprocess of objects, in pixels")
    table = [("", "export", "ONNX Runtime", "OpenVINO", "OpenCV", "OpenCV 4", "objects: ONNX Runtime", "OpenVINO")]
    for cfg in cfgs:
        with tempfile.TemporaryDirectory() as directory:
            table.append(build_table_row(cfg, read_image(image), Path(directory)))
    print(format_table(table))


if __name__ == "__main__":
    main()
