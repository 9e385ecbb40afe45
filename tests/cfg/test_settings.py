"""The `# darknet_py:` comment of a cfg."""

import pytest

from darknet_py.cfg.edit import edit_text
from darknet_py.cfg.settings import Settings, edit_settings
from darknet_py.errors import DarknetError
from darknet_py.graph import parse_cfg

CFG = "[net]\nwidth=8\nheight=8\nchannels=3\n[avgpool]\n"
COMMENT = "# darknet_py: recipe=dynamic learning_rate=0.002 tile=640 flip_vertical=1 quarter_turns=1\n"
EXPECTED = Settings("dynamic", 0.002, tile=640, flip_vertical=True, quarter_turns=True)


@pytest.mark.parametrize(
    "text",
    [
        COMMENT + CFG,
        CFG + COMMENT,
        "\ufeff" + (COMMENT + CFG).replace("\n", "\r\n"),
        COMMENT.replace("=", " = ").replace("\n", " # a remark\n") + CFG,
        COMMENT.replace(" tile", "\n#darknet_py:tile") + CFG,
    ],
)
def test_settings_are_parsed_and_survive_edits(text):
    graph = parse_cfg(text)
    assert graph.settings == graph.resized(16, 16).settings == EXPECTED
    assert parse_cfg(edit_text(text, graph.sections, {0: {"width": 4, "batch": 2}})).settings == EXPECTED
    assert edit_settings(text).split() == (COMMENT + CFG).split()


def test_edit_changes_only_the_given_keys_and_omits_defaults():
    assert parse_cfg(CFG).settings == Settings("darknet", 0, 0, 0, False, False)
    text = edit_settings(edit_settings(CFG, tile=320), recipe="dynamic", learning_rate=1e-5)
    assert parse_cfg(text).settings == Settings("dynamic", 1e-5, tile=320)
    assert edit_settings(text, recipe="darknet", learning_rate=0, tile=0) == CFG


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ("tiles=640", "unknown darknet_py setting, 'tiles'"),
        ("recipe=fast", "unknown recipe"),
        ("tile", "tile one value"),
        ("tile=1 tile=2", "tile one value"),
        ("tile=-1", "out of range"),
        ("tile=640px", "not a number"),
        ("tile=6.5", "whole number"),
        ("learning_rate=2", "out of range"),
        ("flip_vertical=yes", "neither 0 nor 1"),
    ],
)
def test_invalid_settings_are_reported_with_their_line(items, message):
    with pytest.raises(DarknetError, match=message) as raised:
        parse_cfg(f"{CFG}# darknet_py: {items}\n")
    assert raised.value.line == 6
