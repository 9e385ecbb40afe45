"""Run eight simulated cameras on one model, and compare the total frame rate with that of one video file.

    python benchmarks/live.py CFG WEIGHTS [--seconds 120] [--fps 15]

A child process serves 640 x 360 MJPEG on loopback, with each frame's index encoded in its pixels. One camera
disconnects, one stalls and one sends garbage, each for a tenth of the run. The file has the same JPEGs, and runs
before and after the cameras. Every run tracks and records. Choose a model that cannot keep up with 8 x `fps`.
"""

import argparse
import http.server
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np

import darknet_py as dn
from darknet_py.utils.paths import get_bundled_directory

CAMERA_COUNT, BIT_COUNT, CELL_PIXELS = 8, 16, 16
FAULTS = {5: ("disconnects", 0.2), 6: ("stalls", 0.45), 7: ("sends garbage", 0.7)}  # with the start, as a fraction
FAULT_DURATION = 0.1  # as a fraction of the run


def encode_indexed_frames(frame_count: int) -> list[bytes]:
    """Return JPEGs of a panning image, whose top row of cells is the frame's index in binary."""
    photo, jpegs = cv2.resize(cv2.imread(str(get_bundled_directory("weights") / "demo.jpg")), (640, 360)), []
    for index in range(frame_count):
        image, bits = np.roll(photo, index, 1), index >> np.arange(BIT_COUNT) & 1
        image[:CELL_PIXELS, : BIT_COUNT * CELL_PIXELS] = np.repeat(255 * bits, CELL_PIXELS)[:, None]
        jpegs.append(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes())
    return jpegs


def decode_frame_index(image: np.ndarray) -> int:
    cells = image[CELL_PIXELS // 2, CELL_PIXELS // 2 : BIT_COUNT * CELL_PIXELS : CELL_PIXELS, 0]
    return int((cells > 127) @ (1 << np.arange(BIT_COUNT)))


def create_server(jpegs: list[bytes], args: argparse.Namespace, start_time) -> http.server.HTTPServer:
    """Create the server of `/0` to `/7`. Frame `index` is captured at `start_time.value + index / fps`."""

    class MjpegHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            fault, fault_start = FAULTS.get(int(self.path[1:]), (None, 0))
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=x")
            self.end_headers()
            with suppress(ConnectionError):
                for index in range(int((time.monotonic() - start_time.value) * args.fps) + 1, len(jpegs)):
                    time.sleep(max(0, start_time.value + index / args.fps - time.monotonic()))
                    jpeg = jpegs[index]
                    if not (fault and 0 <= index / args.fps / args.seconds - fault_start < FAULT_DURATION):
                        self.wfile.write(format_part(jpeg))
                    elif fault == "disconnects":
                        return
                    elif fault == "sends garbage":  # alternately in place of the image and of the whole part
                        garbage = np.random.default_rng(index).bytes(len(jpeg))
                        self.wfile.write(garbage if index % 2 else format_part(garbage))

        def log_message(self, *_) -> None:
            pass

    return http.server.ThreadingHTTPServer(("127.0.0.1", 0), MjpegHandler)


def format_part(body: bytes) -> bytes:
    return b"--x\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(body), body)


def read_resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def measure_file(model: dn.Model, path: Path, seconds: float) -> np.ndarray:
    """Return the frame count, the elapsed seconds and the CPU seconds of one run on a file."""
    start_time, start_cpu_time = time.monotonic(), time.process_time()
    results = dn.detect_sources(model, path, path.with_name("out"), track=True, seconds=seconds, stream=True)
    return np.array([sum(1 for _ in results), time.monotonic() - start_time, time.process_time() - start_cpu_time])


def print_camera_table(samples: dict[int, list[tuple[float, float]]]) -> None:
    """Print a row for each camera, from the time and the lag of each of its results."""
    equal_share = sum(map(len, samples.values())) / CAMERA_COUNT
    print("camera            frames  of an equal share  median lag  maximum lag  longest gap")
    for index in range(CAMERA_COUNT):
        times, lags = zip(*samples[index])
        max_gap = max(end - start for start, end in itertools.pairwise(times))
        print(
            f"{index} {FAULTS.get(index, ('',))[0]:14}{len(times):8}{len(times) / equal_share:19.0%}"
            f"{statistics.median(lags):10.2f} s{max(lags):11.2f} s{max_gap:11.2f} s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="+", help="a model's name, or its cfg and weights")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--fps", type=float, default=15, help="of each camera")
    args = parser.parse_args()
    os.environ["no_proxy"] = "127.0.0.1"
    context = multiprocessing.get_context("fork")
    jpegs, start_time = encode_indexed_frames(int((args.seconds + 15) * args.fps)), context.Value("d", lock=False)
    server = create_server(jpegs, args, start_time)
    context.Process(target=server.serve_forever, daemon=True).start()
    urls = [f"http://127.0.0.1:{server.server_port}/{index}" for index in range(CAMERA_COUNT)]
    model = dn.load(*args.model)
    model.engine.compile(batch=model.batch_size)
    samples, megabytes = defaultdict(list), []
    with tempfile.TemporaryDirectory() as directory:
        video_path = Path(directory, "video.mjpeg")
        video_path.write_bytes(b"".join(jpegs))
        measure_file(model, video_path, 1)  # warm-up
        file_totals = measure_file(model, video_path, args.seconds / 12)
        start_time.value, start_cpu_time = time.monotonic(), time.process_time()
        for result in dn.detect_sources(model, urls, Path(directory, "recordings"), track=True, seconds=args.seconds):
            elapsed = time.monotonic() - start_time.value
            lag = elapsed - decode_frame_index(result.pixels) / args.fps
            samples[urls.index(result.source.location)].append((elapsed, lag))
            megabytes.append(read_resident_megabytes())
        camera_totals = len(megabytes), elapsed, time.process_time() - start_cpu_time
        file_totals += measure_file(model, video_path, args.seconds / 12)
    print_camera_table(samples)
    print("peak memory in each sixth:", *(f"{part.max():.0f}" for part in np.array_split(megabytes, 6)), "MB")
    for name, (frame_count, seconds, cpu_seconds) in ("one file", file_totals), ("8 cameras", camera_totals):
        fps, file_fps = frame_count / seconds, file_totals[0] / file_totals[1]
        print(
            f"{name:10}{fps:6.1f} frames/s{fps / file_fps:6.0%}{1000 * cpu_seconds / frame_count:7.1f} ms of CPU each"
        )


if __name__ == "__main__":
    main()
