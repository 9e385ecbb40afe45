"""Runs the ```python and ```sh blocks of each page, in order, on the files that conftest.py makes.

A block that follows a line `<!-- not run: reason -->` or `<!-- run by another test -->` is left out.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import darknet_py as dn
from darknet_py.layers import LAYER_TYPES

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "weights/README.md"]
CODE_BLOCK_PATTERN = re.compile(r"^(<!-- (?:not run:|run by) .+ -->\n)?```(python|sh)\n((?s:.*?))^```", re.MULTILINE)
SHORT_RUN_ARGUMENTS = ["--iterations", "1", "--batch", "2", "--size", "64"]  # for an `init` that sets no length


def read_code_blocks(page):
    return [
        (language, code)
        for skipped, language, code in CODE_BLOCK_PATTERN.findall(page.read_text("utf-8"))
        if not skipped
    ]


def run_shell_line(line, cli):
    command, _, output = line.partition(" > ")
    arguments = shlex.split(command, comments=True)
    if arguments[:1] != ["darknet-py"] or re.search(r"[<>|*$&]", command):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        subprocess.run(["bash", "-eo", "pipefail", "-c", line], check=True, env=os.environ | {"PATH": path})
        return
    if arguments[1] == "init" and "--iterations" not in arguments:
        arguments += SHORT_RUN_ARGUMENTS
    result = cli(*arguments[1:])  # in this process, which has torch loaded and downloads nothing
    assert result.status == 0, f"{line}\n{result.out[-2000:]}\n{result.err}"
    if output:
        Path(shlex.split(output)[0]).write_text(result.out, "utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if read_code_blocks(page)], ids=lambda page: page.name)
def test_examples_run(page, cli, create_example_files):
    namespace = {}
    create_example_files("".join(code for _, code in read_code_blocks(page)))
    for language, code in read_code_blocks(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        else:
            for line in filter(None, code.replace("\\\n", " ").splitlines()):
                run_shell_line(line, cli)


def test_the_example_of_a_new_section_type_runs_in_the_engine(tmp_path, monkeypatch):
    ((_, code),), namespace = read_code_blocks(ROOT / "docs/architecture.md"), {"__name__": __name__}
    exec(code, namespace)
    monkeypatch.setitem(LAYER_TYPES, "gain", namespace["Gain"])
    (tmp_path / "a.cfg").write_text("[net]\nwidth=2\nheight=2\nchannels=1\n[gain]")
    model, images = dn.load(tmp_path / "a.cfg", partial=True), torch.rand(1, 1, 2, 2)
    model.network.layers[0].scales.data.fill_(3)
    torch.testing.assert_close(model.predict(images), [3 * images])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme]
