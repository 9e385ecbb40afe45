"""A project is created atomically, and can be moved together with its data."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import darknet_py as dn
from darknet_py.data.datafile import read_data_file
from darknet_py.data.splits.records import read_history
from darknet_py.project import create


@pytest.fixture
def dataset(write_files):
    return write_files({f"{name}.jpg": None for name in "abc"} | {f"{name}.txt": "0 .5 .5 .2 .2" for name in "abc"})


@pytest.mark.parametrize("exists", [False, True])
def test_the_slower_of_two_runs_leaves_the_other_project_intact(dataset, tmp_path, monkeypatch, exists):
    output_directory = tmp_path / "out/p"
    if exists:
        output_directory.mkdir(parents=True)
    write_dataset = create.write_dataset

    def write_after_other_run(*arguments):
        monkeypatch.setattr(create, "write_dataset", write_dataset)
        dn.init_project(dataset, "demo", output_directory, iterations=7)
        (output_directory / "backup/p_last.weights").touch()
        return write_dataset(*arguments)

    monkeypatch.setattr(create, "write_dataset", write_after_other_run)
    with pytest.raises(dn.DarknetError, match="exists already"):
        dn.init_project(dataset, "demo", output_directory, iterations=9)
    assert dn.read_cfg(output_directory / "p.cfg").net.max_batches == 7
    assert (output_directory / "backup/p_last.weights").exists() and not list(tmp_path.glob("out/**/.*"))


@pytest.mark.slow
def test_a_killed_run_leaves_no_project_and_does_not_block_the_next(dataset, tmp_path):
    script = """if True:
        import os, sys
        from darknet_py.project import create
        create.format_records = lambda records: os.kill(os.getpid(), 9)
        create.init_project(sys.argv[1], "demo", sys.argv[2])"""
    process = subprocess.run([sys.executable, "-c", script, dataset, tmp_path / "out/p"], timeout=60, check=False)
    assert process.returncode == -signal.SIGKILL
    (staging_directory,) = (tmp_path / "out").iterdir()
    assert staging_directory.name.startswith(".")
    os.utime(staging_directory, (0, 0))
    dn.init_project(dataset, "demo", tmp_path / "out/p")
    assert os.listdir(tmp_path / "out") == ["p"]


def test_an_empty_working_directory_is_filled_and_not_replaced(dataset, tmp_path, monkeypatch):
    (tmp_path / "p").mkdir()
    monkeypatch.chdir(tmp_path / "p")
    dn.init_project(dataset, "demo", ".")
    assert len(read_data_file(Path("p.data")).read_images("train")) == 2


def test_projects_move_together_with_their_data(write_files, tmp_path):
    for name in "old", "new":
        files = {f"{index}.jpg": None for index in range(3)} | {f"{index}.txt": "0 .5 .5 .2 .2" for index in range(3)}
        write_files(files, f"work/{name}")
    (tmp_path / "work/runs").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "work/runs")
    first = dn.init_project(tmp_path / "work/old", "demo", tmp_path / "link/first")
    dn.init_project(tmp_path / "work/new", first.cfg, tmp_path / "link/second")
    moved = (tmp_path / "work").rename(tmp_path / "moved")
    assert dn.check_data(moved / "runs/second").problems == []
    history = read_history(read_data_file(moved / "runs/second/second.data"))
    assert {record.image for record in history} == set(moved.glob("???/*.jpg"))
