"""The usual OpenCV program for YOLO. Run with OpenCV 4, it records that version's outputs.

Usage: python recipe.py CFG WEIGHTS IMAGE WIDTH HEIGHT OUT.npz

demo.npz is that for weights/demo.cfg, .weights and .jpg at 192 x 160, from OpenCV 4.10.0. Record it
again whenever that model is retrained.
"""

import sys

import cv2
import numpy as np


def run_recipe(dnn, cfg, weights, image, width, height):
    net = dnn.readNetFromDarknet(cfg, weights)
    net.setPreferableBackend(cv2.dnn.DNN_BACKEND_OPENCV)
    net.setPreferableTarget(cv2.dnn.DNN_TARGET_CPU)
    names = net.getLayerNames()
    output_names = [names[i - 1] for i in net.getUnconnectedOutLayers().flatten()]
    frame = cv2.imread(image)
    net.setInput(cv2.dnn.blobFromImage(frame, 1 / 255, (int(width), int(height)), swapRB=True, crop=False))
    rows = np.vstack(net.forward(output_names))
    candidates = rows[rows[:, 5:].max(1) > 0.25]
    boxes = np.hstack((candidates[:, :2] - candidates[:, 2:4] / 2, candidates[:, 2:4])) * (frame.shape[1::-1] * 2)
    keep_indices = cv2.dnn.NMSBoxes(boxes.tolist(), candidates[:, 5:].max(1).tolist(), 0.25, 0.4)
    class_ids = candidates[list(keep_indices), 5:].argmax(1)
    results = {"names": names, "last": net.getUnconnectedOutLayersNames(), "rows": rows, "classes": class_ids}

    model = dnn.DetectionModel(net)  # the shorter recipe
    model.setInputParams(size=(int(width), int(height)), scale=1 / 255, swapRB=True)
    results["detected"] = np.column_stack(model.detect(frame, 0.25, 0.4))
    return results | run_additional_calls(dnn, cfg, weights, frame, (int(width), int(height)))


def run_additional_calls(dnn, cfg, weights, frame, size):
    """Make the calls of OpenCV's sample, and use the rarer options."""
    net = dnn.readNet(weights, cfg, None)
    net.enableWinograd(False)
    names = net.getLayerNames()
    layers = [net.getLayer(net.getLayerId(name)) for name in names]
    results = {
        "types": [layer.type for layer in layers] + list(net.getLayerTypes()),
        "facts": [net.getLayer(0).outputNameToIndex("im_info"), net.getLayersCount("Convolution")],
        "shapes": [dimension for layer in layers for blob in layer.blobs for dimension in blob.shape],
        "blobs": np.hstack([*layers[1].blobs, net.getLayer(names[-1]).blobs[0], net.getParam(1, 0)[0, 0, :1]]),
    }
    net = dnn.readNetFromDarknet(np.fromfile(cfg, np.uint8), np.fromfile(weights, np.uint8))
    net.setInput(cv2.dnn.blobFromImage(frame, size=size, swapRB=True), scalefactor=0.00392, mean=[9, 0, 3])
    results["first"] = net.forward(np.array(net.getUnconnectedOutLayersNames()))[0]
    model = dnn.DetectionModel(weights, cfg)
    model.setInputSize(*size).setInputScale(1 / 255).setInputSwapRB(True)
    results["from_zero"] = np.column_stack(model.detect(frame, confThreshold=0, nmsThreshold=0.4))
    model.setInputMean((20, 10, 0)).setInputScale((0.004, 0.003, 0.005)).setInputCrop(True)
    model.setNmsAcrossClasses(True)
    return results | {"across": np.column_stack(model.detect(frame, 0.2, 0.1))}


if __name__ == "__main__":
    np.savez_compressed(sys.argv[6], **run_recipe(cv2.dnn, *sys.argv[1:6]))
