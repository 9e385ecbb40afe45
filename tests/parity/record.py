"""Record what a build of C Darknet computes for recorded_cases.py and heads.py, for test_recordings.py.

Usage: python tests/parity/record.py PATH/libdarknet.so
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from heads import HEADS, HeadCase, stage_model
from recorded_cases import (
    CASES,
    RESIZES,
    UPDATES,
    StepCase,
    UpdateCase,
    generate_inputs,
    is_case_supported,
    record_resize,
    sample_values,
)

from darknet_py.comparison import jobs
from darknet_py.comparison.library import CLibrary
from darknet_py.graph import read_cfg

RECORDINGS_DIRECTORY = Path(__file__).resolve().parent


def build_recording(library, directory):
    """Return the arrays of `library`'s recording, by name. `directory` takes temporary cfg files."""
    recording = {}

    def add_group(prefix, tensors):
        recording.update({f"{prefix}.{key}": values for key, values in tensors.items()})

    for case in CASES:
        if is_case_supported(library.fork, case):
            graph = read_cfg(case, library.fork)
            tensors, image = generate_inputs(graph)
            stage_model(library, graph, tensors, batch="1")
            options = {"thresh": 1, "nms": 0, "hier": 0.5, "max_count": 1000}
            outputs = library.run(jobs.run_inference, image, image[None], "stretch", **options).outputs
            del outputs[-1]
            recording[f"{case.stem}.layers"] = np.array(list(outputs))
            recording[f"{case.stem}.outputs"] = np.concatenate([sample_values(output) for output in outputs.values()])
            add_group(f"{case.stem}.step", StepCase(library.fork, case, directory).record_reference(library))
    for name in UPDATES[library.fork]:
        add_group(f"update.{name}", UpdateCase(library.fork, name, directory).record_reference(library))
    for fitting, width, height in RESIZES:
        add_group(f"resize.{fitting}.{width}x{height}", record_resize(library, fitting, width, height))
    for name in HEADS[library.fork]:
        delta, cost = HeadCase(library.fork, name, directory).compute_reference(library)
        add_group(name, {"delta": delta, "cost": cost})
    return recording


if __name__ == "__main__":
    with CLibrary(sys.argv[1]) as build, tempfile.TemporaryDirectory() as temporary_directory:
        np.savez_compressed(RECORDINGS_DIRECTORY / f"{build.fork}.npz", **build_recording(build, temporary_directory))
