"""Training on a torch that was built without torch.distributed."""

from pathlib import Path

import pytest
from torch import distributed

import darknet_py as dn
from darknet_py.training.launcher import launch_processes

pytestmark = pytest.mark.usefixtures("no_chart")


@pytest.fixture(autouse=True)
def remove_distributed(monkeypatch):
    monkeypatch.setattr(distributed, "is_available", lambda: False)
    for name in "is_initialized", "init_process_group", "get_rank", "all_reduce", "broadcast", "all_gather_object":
        monkeypatch.delattr(distributed, name)


def test_one_process_trains_and_scores(write_tiny_cfg, detector_data):
    dn.train(detector_data, write_tiny_cfg(), evaluate=True)
    assert Path("backup/tiny_best.weights").exists()


def test_world_size_above_one_is_refused(write_tiny_cfg, detector_data, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(dn.DarknetError, match=r"need torch\.distributed"):
        dn.train(detector_data, write_tiny_cfg())


def test_launcher_is_refused():
    with pytest.raises(dn.DarknetError, match=r"need torch\.distributed"):
        launch_processes(["--version"], 2)
