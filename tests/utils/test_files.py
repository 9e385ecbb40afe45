"""Atomic writes and overwrite checks."""

import errno
import os

import pytest

from darknet_py import DarknetError
from darknet_py.utils.files import write_atomically
from darknet_py.utils.overwrite import IMAGE_FILE_TYPE, JSON_ARRAY_FILE_TYPE, check_overwrite


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(failure, tmp_path):
    target = tmp_path / "a.json"
    target.write_text("old")
    with pytest.raises(type(failure)) as error, write_atomically(target) as temporary_path:
        temporary_path.write_text("half")
        raise failure
    assert getattr(error.value, "filename", str(target)) == str(target)
    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [(target, "old")]


def test_replacing_keeps_links_and_private_files_private(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    with write_atomically(tmp_path / "link") as temporary_path:
        temporary_path.write_text("new")
    assert (tmp_path / "real").read_text() == "new"
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600


def test_an_input_is_recognised_under_another_name(tmp_path):
    (tmp_path / "a").touch()
    os.link(tmp_path / "a", tmp_path / "b")
    check_overwrite(tmp_path / "c", [tmp_path / "a"])
    with pytest.raises(DarknetError, match="is an input"):
        check_overwrite(tmp_path / "b", [None, tmp_path / "a"])


@pytest.mark.parametrize(
    ("file_type", "matching_content", "other_content"),
    [
        (IMAGE_FILE_TYPE, b"\xff\xd8\xff\xe0", b"dog\ncat\n"),
        (IMAGE_FILE_TYPE, b'<?xml version="1.0"?>\n<svg>', b'<?xml version="1.0"?>\n<annotation>'),
        (JSON_ARRAY_FILE_TYPE, b'[\n{"frame_id": 1}]', b'{"annotations": []}'),
        (JSON_ARRAY_FILE_TYPE, b"[]", b"[net]\nwidth=416"),
    ],
)
def test_only_same_type_or_empty_files_are_overwritten(file_type, matching_content, other_content, tmp_path):
    for content in matching_content, b"":
        (tmp_path / "out").write_bytes(content)
        check_overwrite(tmp_path / "out", file_type=file_type)
    (tmp_path / "out").write_bytes(other_content)
    with pytest.raises(DarknetError, match=f"is not {file_type.name}"):
        check_overwrite(tmp_path / "out", file_type=file_type)


def test_a_write_protected_file_is_not_replaced(tmp_path):
    (tmp_path / "kept").touch(0o444)
    with pytest.raises(DarknetError, match="write-protected"):
        check_overwrite(tmp_path / "kept")


def test_a_write_removes_only_stale_temporary_files(tmp_path):
    recent, unrelated = ".0123456789ab.part.jpg", ".notes.part"
    stale = ".ba9876543210.part.jpg", ".00000000-7-0123456789ab.part.mp4"
    for name in recent, unrelated, *stale:
        (tmp_path / name).touch()
    for name in unrelated, *stale:
        os.utime(tmp_path / name, (0, 0))
    with write_atomically(tmp_path / "new"):
        pass
    assert set(os.listdir(tmp_path)) == {recent, unrelated, "new"}
