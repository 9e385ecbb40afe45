"""Measure what surrounds the forward pass: start-up, memory, and the time outside the network.

Example:
  python benchmarks/resources.py startup memory --frames 1000
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import darknet_py as dn
from darknet_py.benchmark import create_benchmark_model, profile_model
from darknet_py.inference.preprocess import ImageBatch, plan_resize
from darknet_py.ops.image_io import read_image

ROOT = Path(__file__).resolve().parent.parent
YOLOV3, PHOTO = ROOT / "cfg/yolov3.cfg", ROOT / "weights/demo.jpg"


def time_process(*arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def measure_startup(weights, args):
    """Print the minimum of three runs of each command, from process start to exit. See also startup.py."""
    commands = {
        "--help": ("-m", "darknet_py", "--help"),
        "info": ("-m", "darknet_py", "info", YOLOV3),
        "import torch": ("-c", "import torch"),
    }
    times = [[time_process(*arguments) for arguments in commands.values()] for _ in range(3)]
    for name, samples in zip(commands, zip(*times)):
        print(f"{name:32}{min(samples):6.2f} s")


def format_memory_usage():
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return "{:5.0f} MB now, {:5.0f} at the peak".format(
        *(int(status[key].split()[0]) * 1.024e-3 for key in ("VmRSS", "VmHWM"))
    )


def measure_memory(weights, args):
    model, image = (
        dn.load(YOLOV3, weights, size=416, device="cpu", precision=args.precision),
        read_image(PHOTO),
    )
    for frame in range(1, args.frames + 1):
        model.detect(image)
        if frame in (1, 10, 100, args.frames):
            print(f"yolov3 at 416, frame {frame:<11}{format_memory_usage()}")
    import torch

    for count, size in enumerate([*range(320, 609, 32)] * 2, 1):
        model.predict(torch.rand(1, 3, size, size - 32 * (count > 10)))
        if count % 5 == 0:
            print(f"after {count:2} other sizes            {format_memory_usage()}")
    model.engine.compile((608, 608))
    model.predict(torch.rand(1, 3, 608, 608))
    print(f"compiled for 608                {format_memory_usage()}")


def measure_outside(weights, args):
    """Print the time outside the network. NMS time depends on the weights, so use trained ones if given."""
    cfg = ROOT / "cfg/yolov3-tiny.cfg"
    model = dn.load(cfg, args.tiny) if args.tiny else create_benchmark_model(dn.read_cfg(cfg))
    stages = profile_model(model, args.image, 200).stages
    print("yolov3-tiny:", ", ".join(f"{name} {1e3 * seconds:.2f} ms" for name, seconds in stages.items()))
    total, overhead = sum(stages.values()), stages["resize"] + stages["boxes"]
    print(f"outside the network: {overhead / (overhead + stages['network']):.0%} from an array, ", end="")
    print(f"{1 - stages['network'] / total:.0%} from the file")
    batch = ImageBatch([plan_resize(read_image(args.image), model.graph.input, model.fitting)])
    head_outputs, start = model.predict(batch.to_tensor(model.device)), time.perf_counter()
    detections = [model.postprocess(head_outputs, 0.001)[0] for _ in range(50)]
    seconds = (time.perf_counter() - start) / len(detections)
    print(f"boxes at thresh=0.001: {1e3 * seconds:.2f} ms for {len(detections[0])}")


def main():
    checks = {
        check.__name__.removeprefix("measure_"): check for check in (measure_startup, measure_memory, measure_outside)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checks", nargs="+", choices=checks)
    parser.add_argument("--frames", type=int, default=1000)
    parser.add_argument("--precision", default="fp32", help="for `memory`")
    parser.add_argument("--tiny", metavar="WEIGHTS", help="yolov3-tiny's, for `outside`")
    parser.add_argument("--image", default=PHOTO, help="for `outside`")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        weights = Path(directory, "yolov3.weights")
        if "memory" in args.checks:  # in a subprocess, to exclude it from this process's peak memory
            make = f"create_benchmark_model(dn.read_cfg({str(YOLOV3)!r})).save_weights({str(weights)!r})"
            time_process(
                "-c", f"import darknet_py as dn; from darknet_py.benchmark import create_benchmark_model; {make}"
            )
        for name in args.checks:
            checks[name](weights, args)


if __name__ == "__main__":
    main()
