"""Complete networks: the bundled cfgs and the stock ones."""

import runpy
from dataclasses import replace

import pytest

from darknet_py import DarknetError, read_cfg
from darknet_py.graph import parse_cfg
from darknet_py.layers import LAYER_TYPES

BUNDLED_CFGS = ["yolov3", "yolov3-spp", "yolov3-tiny", "darknet53", "darknet19"]


def test_stock_yolov3_has_its_published_figures(debian):
    graph = read_cfg(debian / "cfg/yolov3.cfg")
    assert [layer.index for layer in graph.layers] == list(range(107))
    assert [head.index for head in graph.heads] == [82, 94, 106]
    assert sum(head.box_count for head in graph.resized(416, 416).detectors) == 10_647
    assert 20 + 4 * graph.parameters == 248_007_048
    assert graph.flops == 140_691_900_416  # `darknet ops`


@pytest.mark.parametrize("name", BUNDLED_CFGS)
def test_bundled_cfgs_equal_stock_except_batch_and_tiny_mask(name, root, debian):
    text = (debian / f"cfg/{name}.cfg").read_text()
    stock = parse_cfg(text.replace("mask = 0,1,2", "mask = 1,2,3") if name == "yolov3-tiny" else text)
    bundled = read_cfg(root / f"cfg/{name}.cfg")
    assert bundled.layers == stock.layers
    assert replace(bundled.net, batch=1, subdivisions=1) == replace(stock.net, batch=1, subdivisions=1)


def test_bundled_cfgs_match_the_generator(root):
    generator = runpy.run_path(root / "cfg/generate.py")
    assert {path.stem: path.read_text() for path in root.glob("cfg/*.cfg")} == {
        name: generator["format_cfg"](name) for name in BUNDLED_CFGS
    }


def test_bundled_coco_names_match_darknet(root, debian):
    assert (root / "cfg/coco.names").read_text() == (debian / "data/coco.names").read_text()


@pytest.mark.parametrize("name", ["yolov3", "yolov3-tiny"])
def test_an_invalid_size_error_suggests_the_nearest_valid_sizes(name, root):
    with pytest.raises(DarknetError, match="width=300 is not a multiple of 32: use 288 or 320"):
        read_cfg(root / f"cfg/{name}.cfg").resized(300, 416)


def test_a_network_with_a_connected_layer_cannot_be_resized(root):
    with pytest.raises(DarknetError, match="has weights for 8×8 inputs only"):
        read_cfg(root / "tests/cases/cost.cfg").resized(16, 16)


def test_heads_must_agree_on_the_classes(root):
    text = (root / "cfg/yolov3-tiny.cfg").read_text().replace("classes=80", "classes=1", 1)
    with pytest.raises(DarknetError, match="has classes=1, but the last head has 80"):
        parse_cfg(text.replace("filters=255", "filters=18", 1))


def test_a_reference_to_the_layer_before_a_dropout_sees_the_dropped_values():
    net = "[net]\nwidth=8\nheight=8\nchannels=3\n"
    assert parse_cfg(net + "[conv]\n[dropout]\n[conv]\n[shortcut]\nfrom=0").layers[3].inputs == (2, 1)


def test_every_section_type_has_a_case(root):
    used = {type(layer) for path in root.glob("tests/cases/*.cfg") for layer in read_cfg(path).layers}
    assert used == set(LAYER_TYPES.values())


def test_every_stock_cfg_is_read_or_refused_for_its_documented_reason(root, shared, debian, monkeypatch):
    monkeypatch.chdir(debian)  # yolo9000.cfg names data/9k.tree
    refused = {}
    for path in [*debian.glob("cfg/*.cfg"), *shared.glob("cfgs/*/*.cfg")]:
        try:
            read_cfg(path)
        except DarknetError as error:
            refused[path.stem] = str(error)
    manual = (root / "docs/support.md").read_text()
    assert refused
    assert not {name: reason for name, reason in refused.items() if f"`{name.split('__')[-1]}`" not in manual}
