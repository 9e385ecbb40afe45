"""Work in other threads."""

import subprocess
import sys

from darknet_py.utils.prefetch import PrefetchDepth


def test_only_the_cores_that_the_process_may_use_are_counted():
    script = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from darknet_py.utils.prefetch import PrefetchDepth, count_usable_cores
print(count_usable_cores())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"


def test_prefetch_depth_covers_a_batch_unless_images_are_large():
    depth = PrefetchDepth(threads=14, batch=32)
    for nbytes, expected in (640 * 480 * 3, 32 + 2 * 14), (4000 * 3000 * 3, 14), (300_000_000, 3):
        for _ in range(32):
            depth.record_image_size(nbytes)
        assert depth() == expected
