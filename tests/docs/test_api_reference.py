"""Tests that the reference in docs/api.md matches the public docstrings."""

import re
import runpy

import pytest

import darknet_py as dn


@pytest.fixture
def generator(root):
    return runpy.run_path(str(root / "docs/generate_api.py"))


def test_the_reference_is_up_to_date(generator, root):
    assert (root / "docs/api.md").read_text("utf-8") == generator["generate_page"](), "run `make docs`"


def test_the_reference_has_every_public_name(generator):
    headings = re.findall(r"^#+ (\w+)$", generator["generate_page"](), re.MULTILINE)
    assert set(dn.__all__) <= set(headings)


def test_a_wrapped_argument_description_becomes_one_row(generator):
    table = generator["format_paragraph"]("Args:\n    size: Width\n        and: height.\n    **options: Others.")
    assert table.splitlines()[2:] == ["| `size` | Width and: height. |", "| `**options` | Others. |"]
