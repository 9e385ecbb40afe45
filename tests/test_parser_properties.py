"""Given a damaged file, each parser returns a valid result or raises DarknetError, and nothing else."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from darknet_py import DarknetError, read_cfg
from darknet_py.data.datafile import read_data_file, read_image_list
from darknet_py.data.labels import read_labels
from darknet_py.weights.init import generate_random_weights
from darknet_py.weights.io import WeightsHeader, read_weights, write_weights

CASES = Path(__file__).parent / "cases"
CFGS = [path.read_bytes() for path in sorted(CASES.glob("*.cfg"))]
CFG_LINES = st.sampled_from(sorted({line + b"\n" for cfg in CFGS for line in cfg.splitlines()}))
NUMERIC_TOKENS = st.sampled_from(
    [*b"0 1 -1 2 3 -2 7 .5 1e9 1e-40 1e999 nan inf 16384 2147483647 -2147483648 1_0".split(), b"", b"9" * 5000]
)
CHARACTERS = st.sampled_from([*(bytes([code]) for code in b'\0\n\r\t #;,.=[]-\\"~/\xff'), b"\xef\xbb\xbf", b"\xd9\xa3"])
property_settings = settings(max_examples=100, derandomize=True, database=None, deadline=None)


@st.composite
def corrupt_bytes(draw, originals):
    """Draw one of the byte strings `originals`, with up to four edits."""
    data = draw(st.sampled_from(originals))
    for _ in range(draw(st.integers(1, 4))):
        offset = draw(st.integers(0, len(data)))
        line_start = data.rfind(b"\n", 0, offset) + 1
        number_spans = [match.span() for match in re.finditer(rb"-?[0-9.]+", data[:4000])] or [(offset, offset)]
        options = st.tuples(CFG_LINES, NUMERIC_TOKENS).map(lambda pair: pair[0].split(b"=")[0] + b"=" + pair[1] + b"\n")
        (start, end), replacement = draw(
            st.tuples(st.sampled_from(number_spans), NUMERIC_TOKENS)
            | st.tuples(st.just((line_start, line_start)), CFG_LINES | options)
            | st.tuples(st.just((offset, offset)), CHARACTERS)
            | st.tuples(st.sampled_from([(offset, offset + 20), (offset, len(data))]), st.just(b""))
            | st.tuples(st.sampled_from([(offset, offset + 4), (0, 4), (4, 8)]), st.binary(min_size=4, max_size=4))
        )
        data = data[:start] + replacement + data[end:]
    return data


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parsers")
    shutil.copy(CASES / "animals.tree", directory)
    return directory / "sample"


@property_settings
@given(data=corrupt_bytes(CFGS), dialect=st.sampled_from([None, "pjreddie", "alexeyab"]))
def test_a_damaged_cfg_raises_only_darknet_error(path, data, dialect):
    path.write_bytes(data)
    with suppress(DarknetError):
        graph = read_cfg(path, dialect)
        assert str(graph) and all(layer.shape.size > 0 for layer in graph.layers)


@property_settings
@given(
    data=corrupt_bytes([b"classes=2\ntrain=animals.tree\nnames=animals.tree\nbackup=out\n", b"animals.tree\nsample\n"])
)
def test_a_damaged_data_file_or_list_raises_only_darknet_error(path, data):
    path.write_bytes(data)
    with suppress(DarknetError):
        assert all(image_path.is_file() for image_path in read_image_list(path))
    with suppress(DarknetError):
        data_file = read_data_file(path)
        assert data_file.resolve_directory("backup") and data_file.resolve_file("train").is_file()
        assert len(data_file.read_names(2) or "ab") == 2


@property_settings
@given(data=corrupt_bytes([b"0 0.5 0.5 0.25 0.125\n2 0.05 0.95 0.1 0.1\r\n1 0,3 0,3 0,2 0,2\n"]))
def test_a_damaged_label_file_raises_only_darknet_error(path, data):
    path.write_bytes(data)
    with suppress(DarknetError):
        boxes = read_labels(path, 3)
        assert ((boxes >= 0) & (boxes <= [1, 1, 1, 1, 2])).all() and (boxes[:, 2:4] > 0).all()


@pytest.fixture(scope="module")
def graph_and_weights(path):
    graph, contents = read_cfg(CASES / "convolutional.cfg"), []
    for version in (0, 2, 0), (0, 1, 0):
        write_weights(
            weights_path := path.with_suffix(".weights"), graph, generate_random_weights(graph), WeightsHeader(version)
        )
        contents.append(weights_path.read_bytes())
    return graph, contents


@property_settings
@given(data=st.data(), partial=st.booleans(), upto=st.sampled_from([None, 0, 2]))
def test_a_damaged_weights_file_raises_only_darknet_error(path, graph_and_weights, data, partial, upto):
    graph, contents = graph_and_weights
    path.write_bytes(data.draw(corrupt_bytes(contents)))
    with suppress(DarknetError):
        weights = read_weights(path, graph, partial, upto)
        assert all(np.isfinite(array).all() for layer in weights.layer_weights.values() for array in layer.values())
