"""`info FILE.weights`, without a cfg."""

import json
import struct

import pytest

from darknet_py.graph import read_cfg
from darknet_py.weights.io import get_bytes_per_class
from darknet_py.zoo.match import REMOTE_CFG_SIZES
from darknet_py.zoo.published import MODELS

# Each class adds 3 filters, with a bias each, to the 1 x 1 convolutions on 512 and on 256 channels.
TINY_BYTES_PER_CLASS = 4 * 3 * (513 + 257)


def write_empty_weights(path, byte_count):
    with open(path, "wb") as file:
        file.write(struct.pack("<3iQ", 0, 2, 5, 64_000))
        file.truncate(byte_count)
    return path


@pytest.mark.parametrize(
    ("byte_count", "expected"),
    [
        (35_434_956, "yolov3-tiny (by size)"),
        (35_434_956 - 78 * TINY_BYTES_PER_CLASS, "yolov3-tiny with classes=2 (by size)"),
        (24_251_276 - 77 * TINY_BYTES_PER_CLASS, "yolov4-tiny with classes=3 (by size)"),
        (162_482_580, "yolov3, layers 0 to 73 (by size)"),
        (19_789_716, "yolov4-tiny.conv.29 (by size)"),
        (1000, "no published model"),
    ],
)
def test_the_header_and_the_matching_model_are_printed(cli, byte_count, expected):
    status, out, _ = cli("info", write_empty_weights("unknown.bin", byte_count))
    assert status == 0 and f"fits     {expected}" in out
    assert out.startswith(f"weights  version 0.2.5, 64,000 images seen, {byte_count:,} bytes\n")


def test_a_published_file_is_identified_by_checksum(cli, get_model_files):
    matches = json.loads(cli("info", get_model_files("yolov4-tiny")[1], "--json").out)["matches"]
    assert matches == [{"name": "yolov4-tiny", "evidence": "checksum", "classes": None, "layers": None}]


def test_a_failed_download_and_a_missing_cfg_are_named(cli, tmp_path):
    (tmp_path / "a.weights").write_text("<html>Not found</html>")
    assert "the download failed" in cli("info", "a.weights").err
    assert "need a cfg" in cli("info", write_empty_weights("b.weights", 1000), "--plot", "b.svg").err


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if not isinstance(model.cfg, str)])
def test_the_table_of_remote_cfgs_agrees_with_the_cfgs(shared, name):
    graph = read_cfg(shared / f"cfgs/alexeyab/{name}.cfg")
    assert REMOTE_CFG_SIZES[name] == (graph.parameters, graph.classes, sum(get_bytes_per_class(graph).values()))
