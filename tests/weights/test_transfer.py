"""Weights follow an edited cfg."""

import numpy as np
import pytest
import torch

import darknet_py as dn
from darknet_py.cfg.edit import edit_text
from darknet_py.weights.channels import mixes_channels, trace_channels
from darknet_py.weights.cut import make_cut_edits
from darknet_py.weights.transfer import match_layers

NEW_CONVOLUTION = "[convolutional]\nbatch_normalize=1\nfilters={}\nsize=5\npad=1\nactivation=leaky\n"


def write_edited_cfg(cfg, edits, path):
    path.write_text(edit_text(cfg.read_text(), dn.read_cfg(cfg).sections, edits))
    return path


def assert_same_outputs(actual_model, expected_model):
    images = torch.rand(1, *expected_model.graph.input, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        torch.testing.assert_close(actual_model.network(images), expected_model.network(images), rtol=1e-4, atol=1e-4)


def test_an_unchanged_cfg_keeps_every_weight(case, write_random_model):
    cfg, weights = write_random_model(case)
    actual, expected = (dn.load(cfg, weights, weights_cfg=source).network.state_dict() for source in (cfg, None))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_wider_layers_give_the_same_outputs(get_model_files, tmp_path, caplog):
    cfg, weights = get_model_files("yolov4-tiny")
    # Layer 2 is read whole and as a slice, and layers 4 and 5 are concatenated.
    edits = {1: {"filters": 40}, 3: {"filters": 80}, 5: {"filters": 48}, 6: {"filters": 40}}
    wider = dn.load(write_edited_cfg(cfg, edits, tmp_path / "wider.cfg"), weights, weights_cfg=cfg, size=64)
    assert_same_outputs(wider, dn.load(cfg, weights, size=64))
    assert "widened: 0, 2, 4, 5" in caplog.text
    assert wider.network.layers[0].weights[32:].std() > 0.1


@pytest.mark.parametrize("name", ["yolov4-tiny", "yolo-fastest-1.1"])  # routes; shortcuts and depthwise layers
def test_narrower_layers_drop_the_channels_that_no_layer_reads(get_model_files, tmp_path, name):
    cfg, weights = get_model_files(name)
    model, rng = dn.load(cfg, weights, size=64), np.random.default_rng(0)
    ties = trace_channels(model.graph)
    keep_mask = np.ones(ties.id_count, bool)
    for group in ties.groups:
        keep_mask[rng.permuted(group, axis=1)[:, : group.shape[1] // 4]] = False
    for layer in filter(mixes_channels, model.graph.layers):
        model.network.layers[layer.index].weights.data[:, ~keep_mask[ties.ids[layer.inputs[0]]]] = 0
    model.save_weights(tmp_path / "masked.weights")
    narrow_cfg = write_edited_cfg(cfg, make_cut_edits(model.graph, ties, keep_mask), tmp_path / "narrow.cfg")
    narrow = dn.load(narrow_cfg, tmp_path / "masked.weights", weights_cfg=cfg, size=64)
    assert narrow.graph.flops < 0.7 * model.graph.flops
    assert_same_outputs(narrow, model)


def test_the_layers_after_an_inserted_or_deleted_layer_keep_their_weights(write_random_model, tmp_path, caplog):
    cfg, weights = write_random_model("classifier")
    model, longer_cfg = dn.load(cfg, weights), tmp_path / "longer.cfg"
    lines = cfg.read_text().split("\n")
    lines.insert(model.graph.sections[2].line - 1, NEW_CONVOLUTION.format(model.graph.layers[0].filters))
    longer_cfg.write_text("\n".join(lines))
    longer = dn.load(longer_cfg, weights, weights_cfg=cfg)
    assert caplog.text.rstrip().endswith("starting fresh: 1")
    longer.save_weights(tmp_path / "longer.weights")
    restored = dn.load(cfg, tmp_path / "longer.weights", weights_cfg=longer_cfg)
    torch.testing.assert_close(restored.network.state_dict(), model.network.state_dict(), rtol=0, atol=0)


def test_a_variant_matches_the_layers_that_it_shares(shared):
    source, target = (dn.read_cfg(shared / f"cfgs/alexeyab/{name}.cfg") for name in ("yolov3", "yolov3-spp"))
    pairs = {old.index: new.index for old, new in match_layers(source, target) if old.parameter_count}
    assert len(pairs) == 75
    assert all(new == (old if old < 78 else old + 7) for old, new in pairs.items())  # SPP adds layers 78 to 84


def test_a_head_for_other_classes_starts_fresh(get_model_files, tmp_path, caplog):
    cfg, weights = get_model_files("yolov3-tiny")
    edits = {16: {"filters": 18}, 17: {"classes": 1}, 23: {"filters": 18}, 24: {"classes": 1}}
    dn.load(write_edited_cfg(cfg, edits, tmp_path / "one.cfg"), weights, weights_cfg=cfg)
    assert caplog.text.rstrip().endswith("yolov3-tiny.cfg; starting fresh: 15, 22")


def test_init_transfers_the_weights_and_the_known_classes(root, cli, tmp_path):
    cfg, weights = root / "weights/demo.cfg", root / "weights/demo.weights"
    wider_cfg = write_edited_cfg(cfg, {1: {"filters": 40}}, tmp_path / "wider.cfg")
    cli("scenes", "scenes", "--count", 6)
    arguments = "init", "scenes", "--weights", weights, "--classes", "star,circle", "--size", 64
    assert "weights_cfg" in cli(*arguments, "--from", wider_cfg, "--out", "wider").err
    assert cli(*arguments, "--from", cfg, "--out", "plain").status == 0
    assert "knows 2 of the classes" in cli(*arguments, "--from", wider_cfg, "--weights-cfg", cfg, "--out", "wider").out
    assert_same_outputs(*(dn.load(f"{name}/{name}.cfg", f"{name}/{name}-start.weights") for name in ("wider", "plain")))


def test_weights_cfg_needs_weights(root):
    with pytest.raises(dn.DarknetError, match="needs its weights"):
        dn.load(root / "cfg/yolov3.cfg", weights_cfg=root / "cfg/yolov3.cfg", partial=True)
