"""An edit to `model.network` reaches `predict` and `save_weights`, or is refused."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import darknet_py as dn
from darknet_py.inference import weight_checksum


@pytest.fixture
def model(write_random_model):
    return dn.load(*write_random_model("yolov3"))


@pytest.fixture
def batch(model):
    return torch.rand(1, *model.graph.input, generator=torch.Generator().manual_seed(0))


def assert_predicts_like_network(model, batch):
    with torch.no_grad():
        torch.testing.assert_close(model.predict(batch), model.network(batch), rtol=1e-4, atol=1e-4)


class ScaledConvolution(nn.Module):
    """A wrapper that exposes its base layer's weight, as LoRA wrappers do."""

    def __init__(self, base, scale):
        super().__init__()
        self.base, self.scale = base, scale

    @property
    def weight(self):
        return self.base.weight

    def forward(self, x):
        return self.base(x) * self.scale


EDITS = {
    "bias": lambda layer: setattr(layer.conv, "bias", nn.Parameter(torch.ones(layer.conv.out_channels))),
    "adapter": lambda layer: setattr(layer, "conv", ScaledConvolution(layer.conv, nn.Parameter(torch.tensor(2.0)))),
    "wrapper": lambda layer: setattr(layer, "conv", ScaledConvolution(layer.conv, 2)),
    "parameter": lambda layer: setattr(layer, "gain", nn.Parameter(torch.ones(1))),
    "padding_mode": lambda layer: setattr(layer.conv, "padding_mode", "reflect"),
    "eps": lambda layer: setattr(layer.norm, "eps", 0.1),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_that_the_cfg_cannot_express_is_refused(model, batch, edit, tmp_path):
    layer = model.network.layers[0]
    model.predict(batch)
    EDITS[edit](layer)
    with pytest.raises(dn.DarknetError, match=r"does not describe layers\.0\."):
        model.predict(batch)
    with pytest.raises(dn.DarknetError, match=r"does not describe layers\.0\."):
        model.save_weights(tmp_path / "edited.weights")
    assert not (tmp_path / "edited.weights").exists()


def test_a_parametrization_is_applied(model, batch):
    adapter, original = nn.PReLU(init=0.5), model.get_layer_weights()[0]["weights"]
    parametrize.register_parametrization(model.network.layers[0].conv, "weight", adapter)
    assert_predicts_like_network(model, batch)
    adapter.weight.data.fill_(2)
    assert_predicts_like_network(model, batch)
    np.testing.assert_array_equal(
        model.get_layer_weights()[0]["weights"], np.where(original < 0, 2 * original, original)
    )


@pytest.mark.parametrize("from_dlpack", [np.from_dlpack, torch.from_dlpack], ids=["numpy", "torch"])
@pytest.mark.parametrize("detach", [True, False])
def test_repeated_writes_through_a_dlpack_view_are_detected(model, batch, from_dlpack, detach):
    weights = model.network.layers[0].weights.requires_grad_(False)
    view = from_dlpack(weights.detach() if detach else weights)
    for _ in range(3):
        view *= 0.5
        assert_predicts_like_network(model, batch)


def test_weights_are_read_once_after_an_edit(model, batch, monkeypatch):
    model.network.layers[0].weights.data.mul_(0.5)
    model.predict(batch)
    monkeypatch.setattr(weight_checksum, "_compute_checksum", lambda _: pytest.fail("the weights were read again"))
    model.predict(batch)


def raise_attribute_error(_):
    raise AttributeError


@pytest.mark.parametrize(
    "name",
    ["_C._is_cow_tensor", "_C._storage_Use_Count", "_lazy_clone", "Tensor._version", "Tensor._use_count"],
)
def test_edits_are_detected_without_a_private_torch_call(model, batch, name, monkeypatch):
    if name.startswith("Tensor"):
        monkeypatch.setattr(f"torch.{name}", property(raise_attribute_error))
    else:
        monkeypatch.delattr(f"torch.{name}")
    weights, engine = model.network.layers[0].weights, model.engine
    assert model.engine is engine
    weights.data.mul_(0.5)
    assert_predicts_like_network(model, batch)
