"""Time a video from file to result, against `model.detect_batch` on the same frames held in memory.

python benchmarks/video.py CFG WEIGHTS VIDEO
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import darknet_py as dn
from darknet_py.pipeline.sources import parse_source
from darknet_py.pipeline.video import read_video


def measure_seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("cfg", "weights", "video"):
        parser.add_argument(name)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model = dn.load(args.cfg, args.weights)
    with read_video(parse_source(args.video)) as video:
        frames = [frame.image for frame in video.frames]
    with tempfile.TemporaryDirectory() as directory:
        out = Path(directory, "out.mp4")
        command = [sys.executable, "-m", "darknet_py", "detect", args.cfg, args.weights, args.video]
        jobs: dict[str, Callable[[], object]] = {
            "detect_batch, frames in memory": lambda: model.detect_batch(frames),
            "file to boxes": lambda: sum(1 for _ in dn.detect_sources(model, args.video)),
            "file to tracked boxes": lambda: sum(1 for _ in dn.detect_sources(model, args.video, track=True)),
            "file to drawn file": lambda: dn.detect_sources(model, args.video, out),
            "the command, with its start-up": lambda: subprocess.run(
                [*command, "--out", out], check=True, capture_output=True
            ),
        }
        model.detect_batch(frames[:100])  # enough for the engine to compile
        rounds = []
        for _ in range(args.rounds):  # interleaved, so that drift affects all jobs equally
            rounds.append([measure_seconds(job) for job in jobs.values()])
            print("seconds", *(f"{seconds:.2f}" for seconds in rounds[-1]), flush=True)
        with read_video(parse_source(out)) as written:
            print(f"in   {len(frames)} frames at {video.fps:g} a second")
            print(f"out  {sum(1 for _ in written.frames)} frames at {written.fps:g} a second")
    medians = [statistics.median(times) for times in zip(*rounds)]
    for name, median in zip(jobs, medians):
        print(f"{name:32}{len(frames) / median:7.1f} frames a second {medians[0] / median:5.0%}")


if __name__ == "__main__":
    main()
