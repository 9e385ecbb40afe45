"""The decode kernel against the reference decoder."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from darknet_py.backends.llvm import target as cpu_target
from darknet_py.errors import DarknetError
from darknet_py.graph import parse_cfg, read_cfg
from darknet_py.inference.decode import decode_candidates

if not cpu_target.detect_host():
    pytest.skip("this CPU gets no compiled kernels", allow_module_level=True)
from darknet_py.backends.llvm.decode import DecodeKernel


def make_yolo_graph(classes):
    head = f"[convolutional]\nfilters={2 * classes + 10}\n[yolo]\nclasses={classes}\nnum=2\nanchors=3,4,6,2\n"
    return parse_cfg(f"[net]\nwidth=7\nheight=5\nchannels=3\n{head}scale_x_y=1.2\n[route]\nlayers=0\n{head}")


def generate_head_outputs(graph):
    generator = torch.Generator().manual_seed(0)
    head_outputs = [torch.randn(3, *graph.layers[index].shape, generator=generator) for index in graph.outputs]
    return [head_output.contiguous(memory_format=torch.channels_last) for head_output in head_outputs]


def assert_matches_reference(graph, lanes=8):
    kernel, size = (
        DecodeKernel(graph, replace(cpu_target.detect_host(), lanes=lanes)),
        (graph.net.width, graph.net.height),
    )
    head_outputs = generate_head_outputs(graph)
    expected = decode_candidates(graph, head_outputs, size, 0.4, 0.5)
    assert len(expected.image_indices)
    for layout in head_outputs, [head_output.contiguous() for head_output in head_outputs]:
        for actual, reference in zip(kernel(graph, [tensor.numpy() for tensor in layout], size, 0.4, 0.5), expected):
            np.testing.assert_allclose(actual, reference, rtol=2e-6, atol=2e-7)  # float32's rounding


@pytest.mark.parametrize("lanes", [8, 16])
@pytest.mark.parametrize("classes", [1, 8, 21, 80])
def test_kernel_matches_reference_for_any_class_count(classes, lanes):
    assert_matches_reference(make_yolo_graph(classes), lanes)


@pytest.mark.parametrize("name", ["yolov3", "yolo-new-coords", "gaussian", "region", "detection"])
def test_kernel_matches_reference_for_each_head_type(name, root):
    assert_matches_reference(read_cfg(root / f"tests/cases/{name}.cfg"))


@pytest.mark.parametrize("position", [(0, 0, 0, 0), (1, 7, 2, 3), (-1, -1, -1, -1)])
def test_one_nan_anywhere_is_an_error(position):
    graph = make_yolo_graph(3)
    head_outputs = generate_head_outputs(graph)
    head_outputs[1][position] = float("nan")
    for decoder in DecodeKernel(graph, cpu_target.detect_host()), decode_candidates:
        with pytest.raises(DarknetError, match="NaN"):
            decoder(graph, head_outputs, (7, 5), 1.0, 0.5)


@pytest.mark.parametrize("hier", [0.2, None])
def test_each_head_decodes_arrays_as_it_does_tensors(case, hier):
    graph = read_cfg(case)
    for head, tensor in zip(graph.heads, generate_head_outputs(graph)):

        def decode(raw, head=head):
            is_detector = head in graph.detectors
            decoded = head.decode(raw, graph.input_size, hier) if is_detector else [head.compute_probabilities(raw)]
            return [*decoded, head.forward(None, raw)]

        actual, expected = decode(tensor.numpy()), [output.numpy() for output in decode(tensor)]
        torch.testing.assert_close(actual, expected, rtol=2e-6, atol=2e-7)  # this also compares the dtypes
