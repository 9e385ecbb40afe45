"""Reading, writing and validating .weights files."""

import gzip
import io
import struct
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays as st_arrays

from darknet_py import DarknetError, load, read_cfg
from darknet_py.graph import parse_cfg
from darknet_py.weights.init import generate_random_weights, initialize_weights
from darknet_py.weights.io import WeightsHeader, read_weights, write_weights

NET = "[net]\nwidth=4\nheight=4\nchannels=1\n"


@pytest.fixture
def model_files(write_random_model):
    return write_random_model("yolov3")


def test_tensors_are_in_darknets_order(tmp_path):
    graph = parse_cfg(NET + "[conv]\nbatch_normalize=1\nfilters=2\nsize=4\n[conn]\nbatch_normalize=1\noutput=1")
    (tmp_path / "w").write_bytes(struct.pack("<3iQ", 0, 2, 0, 7) + np.arange(46, dtype="<f4").tobytes())
    loaded = read_weights(tmp_path / "w", graph)
    starts = [{name: array.flat[0] for name, array in loaded.layer_weights[index].items()} for index in (0, 1)]
    assert starts[0] == {"biases": 0, "scales": 2, "rolling_mean": 4, "rolling_variance": 6, "weights": 8}
    assert starts[1] == {
        "biases": 40,
        "weights": 41,
        "scales": 43,
        "rolling_mean": 44,
        "rolling_variance": 45,
    }
    assert loaded.header == WeightsHeader((0, 2, 0), 7)


@pytest.mark.parametrize("header", [struct.pack("<4i", 0, 1, 0, 9), struct.pack("<3iQ", 0, 2, 5, 2**40)])
def test_either_header_survives_loading_and_saving(header, model_files, tmp_path):
    cfg, weights = model_files
    weights.write_bytes(header + weights.read_bytes()[20:])
    model = load(cfg, weights)
    np.testing.assert_array_equal(
        model.network.layers[0].biases.detach(), generate_random_weights(model.graph)[0]["biases"]
    )
    model.save_weights(tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == weights.read_bytes()


def test_the_oldest_files_hold_connected_matrices_transposed(tmp_path):
    graph = parse_cfg(NET + "[connected]\noutput=2")
    content = struct.pack("<3fi", 0.001, 0.9, 0.0005, 0) + np.arange(34, dtype="<f4").tobytes()
    (tmp_path / "w").write_bytes(content)
    loaded = read_weights(tmp_path / "w", graph)
    assert loaded.layer_weights[0]["weights"][:, :2].tolist() == [[2, 4], [3, 5]]
    write_weights(tmp_path / "w", graph, loaded.layer_weights, loaded.header)
    assert (tmp_path / "w").read_bytes() == content


def test_the_unversioned_header_of_pytorch_ports_is_read(model_files):
    cfg, weights = model_files
    weights.write_bytes(struct.pack("<5i", 0, 0, 0, 64, 0) + weights.read_bytes()[20:])
    loaded = read_weights(weights, read_cfg(cfg))
    np.testing.assert_array_equal(
        loaded.layer_weights[0]["biases"], generate_random_weights(read_cfg(cfg))[0]["biases"]
    )
    other = parse_cfg(cfg.read_text() + "[convolutional]\nfilters=1")  # so that the size tells nothing
    first = read_weights(weights, other, upto=1).layer_weights[0]
    np.testing.assert_array_equal(first["biases"], loaded.layer_weights[0]["biases"])


def test_real_weights_survive_loading_and_saving(get_model_files, tmp_path):
    cfg, weights = get_model_files("yolov3-tiny")
    load(cfg, weights).save_weights(tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == weights.read_bytes()


@pytest.mark.slow
def test_yolov3_weights_have_the_official_size_and_survive(debian, write_random_model, tmp_path):
    cfg, weights = write_random_model(debian / "cfg/yolov3.cfg")
    assert weights.stat().st_size == 248_007_048
    load(cfg, weights).save_weights(tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == weights.read_bytes()


def test_truncated_file_error_names_the_layer_and_both_sizes(model_files):
    cfg, weights = model_files
    size = weights.stat().st_size
    weights.write_bytes(weights.read_bytes()[:2000])
    with pytest.raises(DarknetError, match=f"ends inside layer 2 .*2,000 bytes, where yolov3.cfg needs {size:,}"):
        load(cfg, weights, partial=True)


def test_surplus_bytes_are_an_error_unless_a_prefix_is_asked_for(model_files):
    cfg, weights = model_files
    weights.write_bytes(weights.read_bytes() + bytes(12))
    with pytest.raises(DarknetError, match="is too long"):
        load(cfg, weights)
    assert read_weights(weights, read_cfg(cfg), upto=4).missing_layers == (4, 6, 8, 11, 14)


def make_zip_bytes():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("data.pkl", "x" * 100)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "file_type"),
    [
        (b"", "empty"),
        (bytes(7), "only 7 bytes"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>quota exceeded</html>", "a web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "a Git LFS pointer"),
        (b"404: Not Found", "text"),
        (make_zip_bytes(), "a zip archive or a PyTorch checkpoint"),
        (gzip.compress(bytes(100)), "a gzip archive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_names_the_actual_file_type(content, file_type, model_files):
    cfg, weights = model_files
    weights.write_bytes(content)
    with pytest.raises(DarknetError, match=f"is {file_type}"):
        load(cfg, weights)


def test_swapped_arguments_are_named(model_files):
    with pytest.raises(DarknetError, match="swapped"):
        load(*reversed(model_files))
    with pytest.raises(DarknetError, match="swapped"):
        read_cfg(model_files[1])


@pytest.mark.parametrize("classes", [1, 80])
def test_class_count_mismatch_is_reported_and_loads_partially(classes, model_files):
    cfg, weights = model_files
    text = cfg.read_text().replace("classes=3", f"classes={classes}")
    graph = parse_cfg(text.replace("filters=24", f"filters={3 * (classes + 5)}"))
    with pytest.raises(DarknetError, match=r"these weights fit classes=3, .*as a backbone"):
        read_weights(weights, graph)
    loaded = read_weights(weights, graph, partial=True)
    assert loaded.missing_layers == (8, 14)
    np.testing.assert_array_equal(
        loaded.layer_weights[11]["weights"], generate_random_weights(read_cfg(cfg))[11]["weights"]
    )


def test_a_backbone_is_known_by_its_size_and_refused_for_inference(get_model_files):
    cfg, weights = get_model_files("yolo-fastest-voc")
    backbone = weights.with_suffix(".conv.109")
    # Layers 107 and 108 have no weights.
    with pytest.raises(DarknetError, match="is a backbone with layers 0 to 106 only"):
        load(cfg, backbone)
    assert min(read_weights(backbone, read_cfg(cfg), partial=True).missing_layers) > 108


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("weights", np.nan, "NaN"),
        ("scales", np.inf, "NaN or infinity"),
        ("rolling_variance", -1, "a negative"),
    ],
)
def test_impossible_values_name_the_first_such_layer(name, value, message, model_files):
    cfg, weights = model_files
    graph = read_cfg(cfg)
    layer_weights = generate_random_weights(graph)
    layer_weights[3][name].flat[-1] = layer_weights[6][name].flat[0] = value
    write_weights(weights, graph, layer_weights, WeightsHeader.from_dialect(graph.dialect))
    with pytest.raises(DarknetError, match=rf"layer 3 \[convolutional\] has {message}"):
        load(cfg, weights)


def test_failed_save_preserves_the_existing_file(model_files):
    cfg, weights = model_files
    before, graph = weights.read_bytes(), read_cfg(cfg)
    with pytest.raises(KeyError):
        write_weights(
            weights, graph, {0: generate_random_weights(graph, 1)[0]}, WeightsHeader.from_dialect(graph.dialect)
        )
    assert weights.read_bytes() == before
    assert list(weights.parent.iterdir()) == [weights]


def test_initial_objectness_is_one_percent(model_files):
    biases = initialize_weights(read_cfg(model_files[0]))[8]["biases"].reshape(3, 8)
    np.testing.assert_allclose(1 / (1 + np.exp(-biases)), [[0.5] * 4 + [0.01] + [0.5] * 3] * 3, rtol=1e-5)


@pytest.mark.parametrize(
    "content", [b"[net]\nwidth=32\nheight=32\n", b"\x08\x09\x12\x07pytorch" + bytes(99), b"\xff\xd8\xff" * 9]
)
def test_weights_do_not_overwrite_other_file_types(model_files, tmp_path, content):
    (tmp_path / "old").write_bytes(content)
    with pytest.raises(DarknetError, match="is not a Darknet weights file"):
        load(*model_files).save_weights(tmp_path / "old")
    assert (tmp_path / "old").read_bytes() == content


def test_backbone_overwrites_only_weights_of_the_same_size(model_files, tmp_path):
    graph, original_bytes = read_cfg(model_files[0]), model_files[1].read_bytes()
    loaded = read_weights(model_files[1], graph)
    with pytest.raises(DarknetError, match="is not a backbone of this size"):
        write_weights(model_files[1], graph, loaded.layer_weights, loaded.header, 2)
    assert model_files[1].read_bytes() == original_bytes
    for upto in (2, 2, None):
        write_weights(tmp_path / "new", graph, loaded.layer_weights, loaded.header, upto)
    assert (tmp_path / "new").read_bytes() == original_bytes


def make_conv_graph(filter_counts):
    return parse_cfg(NET + "".join(f"[conv]\nbatch_normalize=1\nfilters={n}\nsize=3\npad=1\n" for n in filter_counts))


@pytest.mark.parametrize("filter_count", [8, 16, 24, 28, 40, 64])
def test_edited_filters_are_never_misread(filter_count, tmp_path):
    original, edited = make_conv_graph([16, 32, 16, 8]), make_conv_graph([16, filter_count, 16, 8])
    write_weights(
        path := tmp_path / "original.weights",
        original,
        layer_weights := generate_random_weights(original),
        WeightsHeader((0, 2, 0)),
    )
    with pytest.raises(DarknetError, match="set upto to that layer's index"):
        read_weights(path, edited, partial=True)
    for upto in 2, 3:
        with pytest.raises(DarknetError, match=r"more filters in this file|negative rolling_variance|ends inside"):
            read_weights(path, edited, upto=upto)
    np.testing.assert_equal(read_weights(path, edited, upto=1).layer_weights, {0: layer_weights[0]})


def test_real_weights_can_be_cut_after_any_layer(get_model_files, tmp_path):
    cfg, weights = get_model_files("yolo-fastest-voc")
    graph = read_cfg(cfg)
    (tmp_path / "longer.weights").write_bytes(weights.read_bytes() + bytes(4))  # so that the size confirms nothing
    for layer in graph.layers:
        if layer.parameter_count:
            assert (
                max(read_weights(tmp_path / "longer.weights", graph, upto=layer.index + 1).layer_weights) == layer.index
            )


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    layers=st.lists(
        st.tuples(st.sampled_from(["conv", "connected"]), st.integers(1, 5), st.booleans()), min_size=1, max_size=3
    ),
    version=st.sampled_from([(0, 1, 0), (0, 2, 0), (0, 2, 1), (0, 2, 5), (0, 2, 6), (1001, 0, 0)]),
    data=st.data(),
)
def test_any_finite_weights_survive_a_round_trip_bit_for_bit(layers, version, data, tmp_path_factory):
    sections = (
        f"[{name}]\n{'filters' if name == 'conv' else 'output'}={count}\nbatch_normalize={int(normalize)}\n"
        for name, count, normalize in layers
    )
    graph, layer_weights = parse_cfg(NET + "".join(sections)), {}
    for layer in graph.layers:
        for param in layer.params():
            minimum = 0 if param.name == "rolling_variance" else None
            values = st.floats(minimum, width=32, allow_nan=False, allow_infinity=False)
            layer_weights.setdefault(layer.index, {})[param.name] = data.draw(
                st_arrays("f4", param.shape, elements=values)
            )
    seen_bits = 64 if version[1] == 2 else 32
    header = WeightsHeader(version, data.draw(st.integers(0, 2**seen_bits - 1)))
    write_weights(path := tmp_path_factory.mktemp("round_trip") / "a.weights", graph, layer_weights, header)
    loaded = read_weights(path, graph)
    assert path.stat().st_size == 12 + seen_bits // 8 + 4 * graph.parameters
    assert (loaded.header, loaded.missing_layers) == (header, ())
    for index, tensors in layer_weights.items():
        for name, expected in tensors.items():
            np.testing.assert_array_equal(
                loaded.layer_weights[index][name].view("u4"), expected.view("u4"), strict=True
            )
