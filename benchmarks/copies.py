"""Time `init` and `check` on two datasets, and count the injected duplicates that they find.

python benchmarks/copies.py PHOTOS [--images 400 4000]

Each image is a random crop of one of the photos. 5% get a resized and recompressed duplicate.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np


def write_datasets(directory: Path, photos: list[np.ndarray], count: int) -> int:
    """Write datasets `a` and `b`, with duplicates of a/train in a/valid. Return the duplicate count."""
    rng, duplicate_count = np.random.default_rng(0), 0

    def write_sample(name: str, image: np.ndarray, quality: int) -> None:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(f"{directory}/{name}.jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])
        (directory / f"{name}.txt").write_text("0 .3 .3 .2 .2\n1 .6 .6 .3 .3\n")

    for index in range(count):
        photo = photos[index % len(photos)]
        top, left = (rng.uniform(0, 0.4, 2) * photo.shape[:2]).astype(int)
        height, width = (rng.uniform(0.4, 0.6, 2) * photo.shape[:2]).astype(int)
        image = cv2.resize(photo[top : top + height, left : left + width], (640, 480))
        write_sample(f"b/{index}" if index % 2 else f"a/train/{index}", image, 90)
        if index % 20 == 0:
            size = rng.integers(160, 800, 2).tolist()
            write_sample(f"a/valid/{index}", cv2.resize(image, size), int(rng.integers(30, 95)))
            duplicate_count += 1
    (directory / "a/classes.txt").write_text("circle\nbox\n")
    (directory / "b/classes.txt").write_text("star\ncircle\n")
    return duplicate_count


def time_command(directory: Path, command: str) -> tuple[float, dict]:
    start = time.perf_counter()
    argv = [sys.executable, "-m", "darknet_py", *command.split(), "--json"]
    output = subprocess.run(argv, cwd=directory, capture_output=True, text=True).stdout
    return time.perf_counter() - start, json.loads(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path, help="a directory of JPEG files")
    parser.add_argument("--images", type=int, nargs="+", default=[400, 4000])
    args = parser.parse_args()
    photos = [cv2.imread(str(path)) for path in sorted(args.photos.rglob("*.jpg"))[:200]]
    for count in args.images:
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            duplicate_count = write_datasets(directory, photos, count)
            check_seconds, report = time_command(directory, "check a")
            reported_count = len(report["problems"])
            first_seconds, _ = time_command(directory, "init a b --from demo --rename box=square --out first")
            second_seconds, _ = time_command(
                directory, "init a b --from first/first.cfg --classes circle star --out second"
            )
            print(
                f"{count:,} images: init {first_seconds:.1f} s, from that project {second_seconds:.1f} s; "
                f"check of half {check_seconds:.1f} s, which reports {reported_count} of {duplicate_count} copies",
                flush=True,
            )


if __name__ == "__main__":
    main()
