"""Time a whole `detector map` command against its network alone, and `init` and `check` on a large set.

python benchmarks/evaluation.py map DATA CFG WEIGHTS
python benchmarks/evaluation.py sets [--images 20000]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from darknet_py.data.datafile import read_data_file
from darknet_py.utils.paths import get_bundled_directory

MAX_OVERHEAD_FRACTION, MAX_TIME_RATIO = (
    0.25,
    11,
)  # of `map`: time outside the network, and time for ten times the images
# The command with a timer around the engine. That includes resizing, which is the engine's first kernel.
TIMED_SCRIPT = """
import sys, time
from darknet_py.cli import main
from darknet_py.engine import Engine
run, times = Engine.run_batch, []
def clocked(*arguments):
    start = time.perf_counter()
    result = run(*arguments)
    times.append(time.perf_counter() - start)
    return result
Engine.run_batch = clocked
status = main(sys.argv[1:])
print(len(times) * sorted(times)[len(times) // 2], sum(times))
sys.exit(status)
"""


def run_python(*arguments: object, cwd: Path | None = None) -> tuple[float, float, str]:
    """Run a Python process and return its elapsed seconds, peak megabytes and output."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True, cwd=cwd) as child:
        output = child.stdout.read() if child.stdout else ""
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"failed: {output[-2000:]}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024, output


def time_map(directory: Path, data: str, cfg: str, weights: str) -> bool:
    images, seconds = [image.absolute() for image in read_data_file(data).read_images("valid")], []
    (directory / "set.data").write_text(f"valid={directory / 'list.txt'}")
    for repeats in (1, 10):
        (directory / "list.txt").write_text("\n".join(map(str, images * repeats)))
        total_seconds, memory, output = run_python(
            "-c", TIMED_SCRIPT, "detector", "map", directory / "set.data", cfg, weights
        )
        steady, engine = map(float, output.splitlines()[-1].split())
        seconds.append(total_seconds)
        print(
            f"{len(images) * repeats:6,} images: {total_seconds:5.1f} s, {memory:.0f} MB; outside the network "
            f"{1 - engine / total_seconds:.0%} ({1 - steady / total_seconds:.0%} if every pass took the median time)",
            flush=True,
        )
    print(f"ten times the images take {seconds[1] / seconds[0]:.1f} times as long")
    return 1 - engine / total_seconds < MAX_OVERHEAD_FRACTION and seconds[1] <= MAX_TIME_RATIO * seconds[0]


def write_dataset(directory: Path, count: int) -> None:
    """Write distinct 32 × 32 images with three boxes each, labeled in all three formats."""
    import cv2
    import numpy as np

    rng, images, records = np.random.default_rng(0), [], []
    directory.mkdir()
    for n in range(count):
        cv2.imwrite(f"{directory}/{n}.jpg", rng.integers(0, 255, (32, 32, 3), np.uint8))
        boxes = [(k, *rng.integers(3, 16, 4).tolist()) for k in range(3)]
        lines = (f"{k} {(x + w / 2) / 32} {(y + h / 2) / 32} {w / 32} {h / 32}\n" for k, x, y, w, h in boxes)
        (directory / f"{n}.txt").write_text("".join(lines))
        objects = (
            f"<object><name>{k}</name><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
            f"<xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>"
            for k, x, y, w, h in boxes
        )
        (directory / f"{n}.xml").write_text(f"<annotation>{''.join(objects)}</annotation>")
        images.append({"id": n, "file_name": f"{n}.jpg"})
        records += [{"image_id": n, "category_id": k, "bbox": box} for k, *box in boxes]
    categories = [{"id": k, "name": str(k)} for k in range(3)]
    content = {"images": images, "annotations": records, "categories": categories}
    (directory / "all.json").write_text(json.dumps(content))
    (directory / "all.names").write_text("0\n1\n2\n")


def time_dataset_commands(directory: Path, count: int) -> bool:
    write_dataset(directory / "set", count)
    init = ("init", "set", "--from", get_bundled_directory("cfg") / "yolov3-tiny.cfg")
    jobs = {
        f"init, {label_format}": (*init, "--format", label_format, "--out", label_format)
        for label_format in ("darknet", "voc", "coco")
    }
    jobs |= {"check": ("check", "voc/voc.data")}
    jobs |= {"calc_anchors": ("detector", "calc_anchors", "voc/voc.data", "voc/voc.cfg")}
    for name, arguments in jobs.items():
        seconds, memory, _ = run_python("-m", "darknet_py", *arguments, cwd=directory)
        print(f"{name:14}{count:,} images: {seconds:5.1f} s, {memory:.0f} MB", flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    jobs = parser.add_subparsers(dest="job", required=True)
    jobs.add_parser("map").add_argument("files", nargs=3)
    jobs.add_parser("sets").add_argument("--images", type=int, default=20_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        passed = (
            time_map(Path(name), *args.files) if args.job == "map" else time_dataset_commands(Path(name), args.images)
        )
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
