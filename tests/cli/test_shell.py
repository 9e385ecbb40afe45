"""Command lines that are printed for a shell, and paths that come from one."""

import codecs
import shutil
import sys
from pathlib import Path

import pytest

from darknet_py.utils.shell import format_command_line


def test_a_command_line_is_quoted_for_each_shell():
    argv = ["darknet-py", "a\\b.cfg", "R&D", "my run\\"]
    assert format_command_line(argv, windows=True) == r"""darknet-py a\b.cfg "R&D" "my run\\" """.strip()
    assert format_command_line(argv, windows=False) == r"darknet-py 'a\b.cfg' 'R&D' 'my run\'"


@pytest.fixture
def windows_code_pages():
    """Register the codecs of a Western European Windows."""
    find_codec = {"oem": codecs.lookup("cp850"), "mbcs": codecs.lookup("cp1252")}.get
    codecs.register(find_codec)
    yield
    codecs.unregister(find_codec)


@pytest.mark.parametrize("encoding", ["utf-8", "cp850", "cp1252"])
def test_a_path_on_standard_input_may_be_in_a_windows_code_page(
    cli, demo_image, monkeypatch, windows_code_pages, encoding
):
    shutil.copy(demo_image, "tür.jpg")
    Path("list.txt").write_bytes("tür.jpg\r\n".encode(encoding))
    with open("list.txt") as file:
        monkeypatch.setattr(sys, "stdin", file)
        status, out, _ = cli("detect", "demo", "--csv", "--no-draw")
    assert status == 0 and '"tür.jpg"' in out
