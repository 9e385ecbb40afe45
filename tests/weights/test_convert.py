"""`convert`, against a small model that follows each port's layout and arithmetic."""

import json
import zipfile
from typing import get_args

import numpy as np
import pytest
import torch
from torch import nn

import darknet_py as dn
from darknet_py.inference.decode import decode_heads
from darknet_py.weights.convert import PortName
from darknet_py.weights.legacy_checkpoint import load_legacy_checkpoint
from darknet_py.weights.ports import PORTS

CFG = """[net]
width=16
height=16
channels=3

[convolutional]
batch_normalize=1
filters=4
size=3
stride=2
pad=1
activation={activation}

[convolutional]
batch_normalize=1
filters=4
size=1
stride=1
pad=1
activation=relu

[shortcut]
from=-2
activation=leaky
{shortcut}

{route}
layers=-1

[convolutional]
filters={filters}
size=1
stride=1
pad=1
activation=linear

[yolo]
mask=1
anchors=1,1, 5,7
num=2
classes={classes}
scale_x_y=1.05
"""


@pytest.fixture
def make_checkpoint(tmp_path):
    """Return a factory of a port's checkpoint, its cfg, and a function from images to its boxes and scores."""

    def make_files(port, classes=2):
        torch.manual_seed(0)
        has_new_layout, is_wongkinyiu = port in ("ultralytics", "wongkinyiu"), port == "wongkinyiu"
        convs = {0: nn.Conv2d(3, 4, 3, 2, 1, bias=False), 1: nn.Conv2d(4, 4, 1, bias=False)}
        convs[4] = nn.Conv2d(2 if is_wongkinyiu else 4, 5 + classes, 1)
        norms = {index: nn.BatchNorm2d(4, 1e-4 if has_new_layout else 1e-5).eval() for index in (0, 1)}
        state, shortcut_weights = {}, torch.randn(2)
        for index, conv in convs.items():
            state |= conv.state_dict(prefix=f"module_list.{index}.{'Conv2d' if has_new_layout else f'conv_{index}'}.")
        for index, norm in norms.items():
            for tensor in (norm.weight.data, norm.bias.data, norm.running_mean):
                tensor.uniform_(-0.03, 0.03)
            norm.running_var.uniform_(1e-4, 1e-3)  # where the epsilon matters
            name = "BatchNorm2d" if has_new_layout else f"batch_norm_{index}"
            state |= norm.state_dict(prefix=f"module_list.{index}.{name}.")
        if has_new_layout:
            state |= {"module_list.2.w": shortcut_weights, "total_ops": torch.zeros(1)}
        if port == "eriklindernoren":
            state["module_list.5.yolo_5.anchors"] = torch.tensor([[5.0, 7.0]])
        content = {"model": state, "epoch": 3, "best_fitness": np.array([0.5]), "optimizer": None}
        if is_wongkinyiu:
            content["best_fitness_ap"] = np.float64(0.5)
        torch.save(state if port == "eriklindernoren" else content, tmp_path / "best.pt")
        text = CFG.format(
            activation="silu" if is_wongkinyiu else "leaky",
            shortcut="weights_type=per_channel" if has_new_layout else "",
            route="[route_lhalf]" if is_wongkinyiu else "[route]",
            filters=5 + classes,
            classes=classes,
        )
        (tmp_path / "port.cfg").write_text(text)

        @torch.no_grad()
        def run_port(images):
            first = (nn.SiLU() if is_wongkinyiu else nn.LeakyReLU(0.1))(norms[0](convs[0](images)))
            factors = shortcut_weights.sigmoid() if has_new_layout else (1, 1)
            x = norms[1](convs[1](first)) * factors[0] + first * factors[1]
            raw = convs[4](x[:, :2] if is_wongkinyiu else x).flatten(2).mT
            cells, sigmoid = torch.cartesian_prod(torch.arange(8), torch.arange(8)).flip(1), raw.sigmoid()
            center = (sigmoid[..., :2] * 2 - 0.5 if is_wongkinyiu else sigmoid[..., :2]) + cells
            size_ratio = (2 * sigmoid[..., 2:4]) ** 2 if is_wongkinyiu else raw[..., 2:4].exp()
            scores = sigmoid[..., 4:5] * (1 if port == "ultralytics-2019" and classes == 1 else sigmoid[..., 5:])
            return torch.cat((center / 8, size_ratio * torch.tensor([5, 7]) / 16), 2), scores

        return tmp_path / "best.pt", tmp_path / "port.cfg", run_port

    return make_files


@pytest.mark.parametrize("classes", [1, 2])
@pytest.mark.parametrize("port", ["eriklindernoren", "ultralytics", "ultralytics-2019", "wongkinyiu"])
def test_converted_model_matches_port_outputs(make_checkpoint, tmp_path, port, classes):
    checkpoint, cfg, run_port = make_checkpoint(port, classes)
    conversion = dn.convert(checkpoint, cfg, tmp_path / "new.weights", port=port if port == "ultralytics" else None)
    model, images = dn.load(conversion.cfg, conversion.weights, device="cpu"), torch.rand(2, 3, 16, 16)
    assert (conversion.port, conversion.differences, model.fitting) == (port, [], "letterbox")
    decoded = decode_heads(model.graph, model.predict(images), (16, 16))
    torch.testing.assert_close((decoded.boxes, decoded.scores), run_port(images), rtol=1e-4, atol=1e-5)


def test_command_reports_changes_and_remaining_differences(cli, make_checkpoint, tmp_path):
    checkpoint, cfg, _ = make_checkpoint("wongkinyiu")
    status, out, _ = cli("convert", checkpoint, cfg)
    assert status == 0 and "new_coords=1, scale_x_y=2 in 5" in out and "epsilon of 0.0001" in out
    assert json.loads(cli("convert", checkpoint, cfg, "--json").out)["weights"] == "best-darknet.weights"
    checkpoint, cfg, _ = make_checkpoint("eriklindernoren")
    cfg.write_text(cfg.read_text().replace("[route]\nlayers=-1", "[maxpool]\nsize=2\nstride=1"))
    assert "warning: layer 3 [maxpool]: eriklindernoren pads" in cli("convert", checkpoint, cfg).err


def test_checkpoints_of_old_torch_numpy_and_data_parallel_give_the_same(make_checkpoint, tmp_path):
    checkpoint, cfg, _ = make_checkpoint("wongkinyiu")
    expected = dn.convert(checkpoint, cfg, tmp_path / "a.weights").weights.read_bytes()
    content = torch.load(checkpoint, weights_only=False)
    content["model"] = {f"module.{key}": value.double() for key, value in content["model"].items()}
    torch.save(content, checkpoint, _use_new_zipfile_serialization=False)
    checkpoint.write_bytes(checkpoint.read_bytes().replace(b"numpy._core.", b"numpy.core."))
    assert dn.convert(checkpoint, cfg, tmp_path / "b.weights").weights.read_bytes() == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "filters=4\nsize=3",
            "filters=4\nsize=5",
            r"layer 0 .* shape \(4, 3, 3, 3\), where the cfg has \(4, 3, 5, 5\)",
        ),
        (
            "batch_normalize=1\nfilters=4\nsize=1",
            "filters=4\nsize=1",
            "layer 1 .* scales in the checkpoint only",
        ),
        ("5,7", "5,8", "trained with the anchors 5,7"),
        ("[route]\nlayers=-1", "[reorg]", r"port.cfg:27: \[reorg\] cannot be converted"),
        ("classes=2", "classes=3", r"port.cfg:30: .* filters=7 but"),
    ],
)
def test_a_cfg_that_does_not_fit_is_refused_and_nothing_is_written(make_checkpoint, tmp_path, old, new, message):
    checkpoint, cfg, _ = make_checkpoint("eriklindernoren")
    cfg.write_text(cfg.read_text().replace(old, new))
    with pytest.raises(dn.DarknetError, match=message):
        dn.convert(checkpoint, cfg, tmp_path / "new.weights")
    assert not list(tmp_path.glob("new.*"))


def test_invalid_inputs_and_outputs_get_specific_errors(cli, make_checkpoint, tmp_path):
    checkpoint, cfg, _ = make_checkpoint("ultralytics")
    assert "give --port ultralytics" in cli("convert", checkpoint, cfg).err
    assert "the checkpoint comes first" in cli("convert", cfg, checkpoint).err
    assert "port.cfg: is an input" in cli("convert", checkpoint, cfg, "--out", "port.weights").err
    assert "end it in .weights" in cli("convert", checkpoint, cfg, "--out", "best.pt").err
    (tmp_path / "mine.cfg").write_text("[net]")
    assert "mine.cfg: would be overwritten" in cli("convert", checkpoint, cfg, "--out", "mine.weights").err
    (tmp_path / "cut.pt").write_bytes(checkpoint.read_bytes()[:900])
    zipfile.ZipFile("empty.pt", "w").close()
    for name in ("cut.pt", "empty.pt"):
        assert "cannot be read as a PyTorch checkpoint" in cli("convert", name, cfg).err
    torch.save({"model": nn.Conv2d(1, 1, 1)}, "whole.pt")
    assert "holds Python objects (torch.nn.modules.conv.Conv2d)" in cli("convert", "whole.pt", cfg).err
    torch.save({"model": {"model.0.conv.weight": torch.zeros(1)}}, "yaml.pt")
    assert "not those from a .yaml" in cli("convert", "yaml.pt", cfg).err


@pytest.mark.parametrize("key", ["model", "state_dict", "model_state_dict"])
def test_a_state_dict_that_a_script_wrapped_keeps_its_port(make_checkpoint, tmp_path, key):
    checkpoint, cfg, _ = make_checkpoint("eriklindernoren")
    torch.save({"epoch": 3, key: torch.load(checkpoint)}, checkpoint)
    assert dn.convert(checkpoint, cfg, tmp_path / "new.weights").port == "eriklindernoren"


def test_legacy_checkpoints_keep_dtypes_strides_and_shared_storage(tmp_path):
    base = torch.arange(24.0).view(2, 3, 4)
    tensors = {"base": base, "view": base[1].T, "half": base.half(), "count": torch.tensor(7), "empty": torch.ones(0)}
    tensors["parameter"] = nn.Parameter(base * 2)
    torch.save(tensors | {"score": np.zeros(3)}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    with open(tmp_path / "old.pt", "rb") as file:
        actual = load_legacy_checkpoint(file)
    torch.testing.assert_close({name: actual[name] for name in tensors}, tensors, rtol=0, atol=0)


def test_legacy_checkpoints_with_objects_or_missing_bytes_are_refused(make_checkpoint):
    checkpoint, cfg, _ = make_checkpoint("eriklindernoren")
    torch.save(torch.load(checkpoint), checkpoint, _use_new_zipfile_serialization=False)
    checkpoint.write_bytes(checkpoint.read_bytes()[:-1])
    with pytest.raises(dn.DarknetError, match="cannot be read as a PyTorch checkpoint"):
        dn.convert(checkpoint, cfg, checkpoint.with_name("new.weights"))
    torch.save({"model": nn.Conv2d(1, 1, 1)}, checkpoint, _use_new_zipfile_serialization=False)
    with pytest.raises(dn.DarknetError, match=r"holds Python objects \(torch.nn.modules.conv.Conv2d\)"):
        dn.convert(checkpoint, cfg, checkpoint.with_name("new.weights"))


def test_the_port_type_lists_every_port():
    assert set(get_args(PortName)) == set(PORTS)
