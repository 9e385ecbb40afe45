"""Ultralytics YAML files."""

import pytest

from darknet_py import DarknetError
from darknet_py.data.yaml_file import read_yaml


@pytest.fixture
def parse_yaml(tmp_path):
    def write_and_read(text):
        (tmp_path / "data.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_yaml(tmp_path / "data.yaml")

    return write_and_read


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("names: [person, traffic\n  light, dog]", ["person", "traffic light", "dog"]),
        ("names: [no, on, 1.10, 010, null]", ["no", "on", "1.10", "010", "null"]),
        ("pets: &pets [cat, dog]\nnames: *pets", ["cat", "dog"]),
        ('\ufeff{"names": {"1": "b", "0": "a"}}', ["a", "b"]),
        ("nc: 2", ["0", "1"]),
    ],
)
def test_names_follow_yaml_syntax(parse_yaml, text, names):
    assert parse_yaml(text).names == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nc: 3\nnames: [a b, c]", "nc: 3, but 2 names"),
        ("names:\n\t0: a", r"data\.yaml:2: is not valid YAML.*indent with spaces"),
        ("names: {0: a, 2: b}", "without gaps"),
        ("names: [a, [b]]", "not text"),
        ("names: a, b", "not a list"),
        ("names: [Bär]".encode("cp1252"), "save it as UTF-8"),
        ("names: " + "[" * 600, "nested too deeply"),
    ],
    ids=range(7),
)
def test_invalid_yaml_is_explained(parse_yaml, text, message):
    with pytest.raises(DarknetError, match=message):
        parse_yaml(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"a: &a {'x' * 1000}\nnames: [{'*a, ' * 20_000}]", "limit of 100 aliases"),
        (f"names: [a]\ntrain: {'/a' * 3000}", "limit of 4,096 characters"),
    ],
    ids=["aliases", "path"],
)
def test_oversized_content_is_refused(parse_yaml, text, message):
    with pytest.raises(DarknetError, match=message):
        parse_yaml(text)


def test_a_repeated_directory_is_located_once(parse_yaml, tmp_path):
    assert parse_yaml("names: [a]\ntrain: [., ., ./]").locate_splits() == {"train": [tmp_path]}
