"""Run an engine of peers.py that needs a separate process: C Darknet, or OpenCV 4, which reads .cfg files.

Usage: child.py ENGINE DIRECTORY THREADS [LIBRARY]. It runs once and saves the result in DIRECTORY. Then it
runs again for each line on standard input, and prints the elapsed seconds.
"""

import ctypes
import os
import sys
import time
from pathlib import Path

import numpy as np


def build_darknet_runner(directory, thread_count, library):
    """Return a function that computes the last head's output with C Darknet."""
    c = ctypes.CDLL(library)
    files = [os.fsencode(directory / name) for name in ("model.cfg", "model.weights")]
    is_alexeyab = hasattr(c, "load_network_custom")  # AlexeyAB's, which also folds batch normalisation
    load, predict = (
        (c.load_network_custom, c.network_predict_ptr) if is_alexeyab else (c.load_network, c.network_predict)
    )
    load.restype, predict.restype = ctypes.c_void_p, ctypes.POINTER(ctypes.c_float)
    net, batch = ctypes.c_void_p(load(*files, 0, 1)), np.load(directory / "batch.npy")
    shape = np.load(directory / "last.npy", "r").shape[1:]
    return lambda: [np.ctypeslib.as_array(predict(net, image.ctypes), shape).copy() for image in batch]


def load_opencv_net(directory, thread_count):
    import cv2

    cv2.setNumThreads(thread_count)
    net = cv2.dnn.readNetFromDarknet(str(directory / "model.cfg"), str(directory / "model.weights"))
    return cv2, net, net.getUnconnectedOutLayersNames()


def build_opencv_runner(directory, thread_count):
    """Return a function that computes the last head's objectness with OpenCV."""
    _, net, names = load_opencv_net(directory, thread_count)
    batch = np.load(directory / "batch.npy")

    def run():
        net.setInput(batch)
        return net.forward(names)[-1][..., 4]

    return run


def build_opencv_detector(directory, thread_count):
    """Return OpenCV's tutorial pipeline from a JPEG file to boxes, with its row loop vectorized."""
    cv2, net, names = load_opencv_net(directory, thread_count)
    size = np.load(directory / "batch.npy", "r").shape[:1:-1]

    def run():
        image = cv2.imread(str(directory / "photo.jpg"))
        net.setInput(cv2.dnn.blobFromImage(image, 1 / 255, size, swapRB=True))
        rows = np.vstack(net.forward(names))
        rows = rows[rows[:, 5:].max(1) > 0.25]
        boxes = np.hstack((rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4])) * (image.shape[1::-1] * 2)
        return boxes[np.array(cv2.dnn.NMSBoxes(boxes, rows[:, 5:].max(1), 0.25, 0.45), int)]

    return run


def main(engine_name, directory, thread_count, *rest):
    responses = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # redirect C's progress output to stderr
    run = {"darknet": build_darknet_runner, "forward": build_opencv_runner, "recipe": build_opencv_detector}[
        engine_name
    ](Path(directory), int(thread_count), *rest)
    np.save(Path(directory) / f"{engine_name}.npy", run())
    print("ready", file=responses)
    for _ in sys.stdin:
        start = time.perf_counter()
        run()
        print(time.perf_counter() - start, file=responses)


if __name__ == "__main__":
    main(*sys.argv[1:])
