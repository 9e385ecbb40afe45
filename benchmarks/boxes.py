"""Time postprocessing against OpenCV's NMS: `python benchmarks/boxes.py CFG WEIGHTS IMAGE`.

The network runs before each measurement, so that the caches are as cold as they are in real use.
"""

import statistics
import sys
import time

import cv2
import numpy as np

import darknet_py as dn
from darknet_py.inference.decode import decode_heads
from darknet_py.inference.options import DetectionOptions
from darknet_py.inference.preprocess import ImageBatch, plan_resize
from darknet_py.utils.arrays import (
    to_numpy,
)


def main(cfg, weights, image):
    model = dn.load(cfg, weights, device="cpu")
    engine, graph = model.engine, model.graph
    engine.compile()
    batch = ImageBatch([plan_resize(cv2.imread(image), graph.input, "stretch")])
    boxes, _, scores = (
        to_numpy(array[0]) for array in decode_heads(graph, engine.run_batch(batch), batch.plans[0].target_size)
    )

    def run_opencv_multilabel(thresh):
        """Run OpenCV's NMS on decoded boxes, keeping every class of a box, as darknet_py does."""
        index, label = np.nonzero(scores > thresh)
        rectangles = np.hstack((boxes[index, :2] - boxes[index, 2:] / 2, boxes[index, 2:]))
        return cv2.dnn.NMSBoxesBatched(rectangles, scores[index, label], label.astype(np.int32), 0, 0.45)

    def run_opencv_best_class(thresh):
        """Run OpenCV's NMS on each box's best class, as its tutorials do."""
        best = scores.max(1)
        rows = boxes[best > thresh]
        return cv2.dnn.NMSBoxes(np.hstack((rows[:, :2] - rows[:, 2:] / 2, rows[:, 2:])), best[best > thresh], 0, 0.45)

    ranked = np.sort(scores, None)[::-1]
    print(f"{'candidates':>10}{'ours':>8}{'OpenCV':>8}{'one class':>11}  (median ms)")
    for thresh in 0.25, float(ranked[1000]), float(ranked[10_000]):
        postprocess, times = model.create_detection_task(DetectionOptions(thresh)).postprocess, []
        for _ in range(40):
            head_outputs, timestamps = engine.run_batch(batch), [time.perf_counter()]
            postprocess(head_outputs, batch.plans)
            timestamps.append(time.perf_counter())
            for peer in run_opencv_multilabel, run_opencv_best_class:
                peer(thresh)
                timestamps.append(time.perf_counter())
            times.append(1e3 * np.diff(timestamps))
        darknet_py_ms, opencv_ms, best_class_ms = map(statistics.median, zip(*times))
        print(f"{(scores > thresh).sum():10,}{darknet_py_ms:8.2f}{opencv_ms:8.2f}{best_class_ms:11.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
