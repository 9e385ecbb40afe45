"""Time each feature through the command and the Python call, on a small and a large input.

    python benchmarks/features.py [NAME...]

The command's time is the whole process's. The call's leaves out importing torch and loading the model.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SETUP_SCRIPT = """
import cv2, numpy as np, darknet_py as dn
from pathlib import Path
from darknet_py.utils.paths import get_bundled_directory
from darknet_py.comparison.synthetic import generate_synthetic_weights
from darknet_py.data.synthetic import write_scenes

write_scenes("few", 20), write_scenes("many", 2000), write_scenes("large", 40)
for path in Path("large/images").glob("*.jpg"):
    cv2.imwrite(str(path), cv2.resize(cv2.imread(str(path)), (4000, 3000)))
photo = cv2.imread(str(get_bundled_directory("weights") / "demo.jpg"))
cv2.imwrite("photo.jpg", photo), cv2.imwrite("huge.jpg", cv2.resize(photo, (12000, 8400)))
block = "[conv]\\nbatch_normalize=1\\nfilters=8\\nsize=3\\npad=1\\nactivation=leaky\\n[shortcut]\\nfrom=-2\\n"
Path("deep.cfg").write_text("[net]\\nwidth=32\\nheight=32\\nchannels=3\\n[conv]\\nfilters=8\\n" + block * 500)
demo = (get_bundled_directory("weights") / "demo.cfg").read_text()
Path("short.cfg").write_text(demo.replace("[net]", "[net]\\nmax_batches=10\\nbatch=8\\nsubdivisions=1"))
Path("crowd").mkdir(), Path("files").mkdir()
cv2.imwrite("crowd/0.jpg", photo)
boxes = np.random.default_rng(0).uniform(0.1, 0.9, (2000, 2))
Path("crowd/0.txt").write_text("".join(f"0 {x} {y} 0.05 0.05\\n" for x, y in boxes))
Path("crowd.txt").write_text("crowd/0.jpg\\n")
pixel = cv2.imencode(".png", photo[:8, :8])[1].tobytes()
for i in range(100_000):
    Path(f"files/{i}.png").write_bytes(pixel)
    Path(f"files/{i}.txt").write_text("0 0.5 0.5 0.2 0.2\\n" * 3)
Path("files.txt").write_text("".join(f"files/{i}.png\\n" for i in range(100_000)))
for name, size, frames in ("short", (640, 480), 30), ("long", (1920, 1080), 300):
    writer = cv2.VideoWriter(f"{name}.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 30, size)
    for frame in range(frames):
        writer.write(np.roll(cv2.resize(photo, size), 2 * frame, 1))
    writer.release()
dn.export_onnx(dn.load("demo"), "demo.onnx")
Path("demo.cfg").write_text(demo), dn.load("demo").save_weights("demo.weights")
Path("yolov3.cfg").write_text((get_bundled_directory("cfg") / "yolov3.cfg").read_text())
graph = dn.read_cfg("yolov3.cfg")
dn.Model(graph, generate_synthetic_weights(graph)).save_weights("yolov3.weights")
for name in "crowd", "files":
    Path(f"{name}.data").write_text(f"train={name}.txt\\nvalid={name}.txt\\n")
"""
# feature: the command, the call, and what to put in their {} for each input
FEATURES = {
    "info": (
        "info {}",
        "str(dn.read_cfg(zoo.find_cfg('{}')))",
        {"yolov3": "yolov3", "1,001 layers": "deep.cfg"},
    ),
    "detect": (
        "detect demo {} --out drawn",
        "dn.detect_sources(model, '{}', 'drawn')",
        {
            "a photo": "photo.jpg",
            "100 megapixels": "huge.jpg",
            "40 of 12 megapixels": "large",
            "2,000 images": "many",
        },
    ),
    "detect --labels": (
        "detect demo {} --labels --no-draw --out {}-labels",
        "dn.detect_sources(model, '{}', '{}-labels-call', labels=True, draw=False)",
        {"20 images": "few", "2,000 images": "many"},
    ),
    "detect --track": (
        "detect demo {} --track --out tracked.mp4",
        "dn.detect_sources(model, '{}', 'tracked.mp4', track=True)",
        {"30 frames of 640 × 480": "short.mp4", "300 frames of 1080p": "long.mp4"},
    ),
    "detect, an export": (
        "detect demo.onnx {} --out drawn",
        "dn.detect_sources(dn.load('demo.onnx'), '{}', 'drawn')",
        {"a photo": "photo.jpg", "2,000 images": "many"},
    ),
    "init": (
        "init {} --from demo --out {}-command",
        "dn.init_project('{}', 'demo', '{}-call')",
        {"20 images": "few", "40 of 12 megapixels": "large", "2,000 images": "many"},
    ),
    "check": (
        "check {}/scenes.data",
        "dn.check_data('{}/scenes.data')",
        {"20 images": "few", "2,000 images": "many"},
    ),
    "train": (
        "detector train {} short.cfg demo --overwrite",
        "dn.train('{}', 'short.cfg', 'demo', overwrite=True)",
        {
            "20 images": "few/scenes.data",
            "2,000 boxes an image": "crowd.data",
            "100,000 images": "files.data",
        },
    ),
    "map": (
        "detector map {} demo",
        "dn.evaluate(model, '{}')",
        {"2,000 boxes in an image": "crowd.data", "400 images": "many/scenes.data"},
    ),
    "map --report": (
        "detector map {}/scenes.data demo --split train --report report.html",
        "from darknet_py.evaluation.html_report import save_report\n"
        "save_report(dn.evaluate(model, '{}/scenes.data', split='train'), 'report.html')",
        {"16 images": "few", "1,600 images": "many"},
    ),
    "compare --darknet": (
        "compare demo --image {} --darknet darknet",
        "dn.compare('demo', image='{}', darknet='darknet')",
        {"a photo": "photo.jpg", "400 images": "many/scenes.data"},
    ),
    "compare": ("compare {}", "dn.compare('{}')", {"demo": "demo", "1,001 layers": "deep.cfg"}),
    "export": (
        "export {}.cfg {}.weights --out out.onnx",
        "dn.export_onnx(dn.load('{}.cfg', '{}.weights'), 'out.onnx')",
        {"demo": "demo", "yolov3": "yolov3"},
    ),
    "export --nms --preprocess": (
        "export {} --nms --preprocess --out out.onnx",
        "dn.export_onnx(model, 'out.onnx', nms=0.45, preprocess=True)",
        {"demo": "demo"},
    ),
    "export, int8": (
        "export demo --precision int8 --data {}/scenes.data --out out.onnx",
        "import glob\nimages = glob.glob('{}/images/*.jpg')[:64]\n"
        "dn.export_onnx(model, 'out.onnx', precision='int8', calibration=images)",
        {"20 images": "few", "2,000 images": "many"},
    ),
}
CALL_TEMPLATE = """
import time, darknet_py as dn
from darknet_py import zoo
model = dn.load("demo")
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""


def run_python(*arguments):
    """Run a Python process and return its elapsed seconds, peak megabytes and output."""
    start = time.perf_counter()
    with open("errors", "w") as errors:
        child = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, stderr=errors)
    output, (_, status, usage) = child.stdout.read(), os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{arguments} failed:\n{Path('errors').read_text()}")
    return time.perf_counter() - start, usage.ru_maxrss * 1.024e-3, output


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        run_python("-c", SETUP_SCRIPT)
        print("| Feature | Input | Command | Its peak memory | Python call |\n|---|---|--:|--:|--:|")
        for name in sys.argv[1:] or FEATURES:
            command, call, inputs = FEATURES[name]
            for label, argument in inputs.items():
                seconds, megabytes, _ = run_python("-m", "darknet_py", *command.replace("{}", argument).split())
                call_seconds = float(
                    run_python("-c", CALL_TEMPLATE.format(call.replace("{}", argument)))[2].splitlines()[-1]
                )
                print(
                    f"| {name} | {label} | {seconds:.1f} s | {megabytes:,.0f} MB | {call_seconds:.2f} s |",
                    flush=True,
                )
