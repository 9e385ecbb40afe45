"""Check that real models give C's detections on the compiled path, with torch unimportable.

Usage: python check_detections.py MODEL...

Each MODEL is a directory in ../shared/models. This needs only the light installation, so it also runs in an emulator.
"""

import json
import platform
import sys
from pathlib import Path

import numpy as np

SHARED_DIRECTORY = Path(__file__).resolve().parents[3] / "shared"
SCORE_TOLERANCE, PIXEL_TOLERANCE = 1e-3, 0.5


def check_model(name):
    import darknet_py as dn

    cfg = SHARED_DIRECTORY / f"models/{name}/{name}.cfg"
    model, object_count = dn.load(cfg, cfg.with_suffix(".weights"), dialect="alexeyab"), 0
    for frame in json.loads((SHARED_DIRECTORY / f"expected/{name}.json").read_text("utf-8")):
        detections = model.detect(SHARED_DIRECTORY / frame["filename"])
        assert model.engine.describe().startswith("compiled"), model.engine.describe()
        expected = sorted(frame["objects"], key=lambda record: -record["confidence"])
        assert detections.class_id.tolist() == [record["class_id"] for record in expected], detections
        expected_scores = [record["confidence"] for record in expected]
        np.testing.assert_allclose(detections.confidence, expected_scores, rtol=0, atol=SCORE_TOLERANCE)
        expected_boxes = np.reshape([list(record["relative_coordinates"].values()) for record in expected], (-1, 4))
        np.testing.assert_array_less(abs(detections.xywh - expected_boxes) * (detections.size * 2), PIXEL_TOLERANCE)
        object_count += len(expected)
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    print(f"{name}: all {object_count} objects are C's ({system}, {model.engine.describe()})")


if __name__ == "__main__":
    sys.modules["torch"] = None
    for model_name in sys.argv[1:] or sys.exit(__doc__):
        check_model(model_name)
