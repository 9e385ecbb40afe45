"""Expanding locations into sources."""

import os
from pathlib import Path

import pytest

from darknet_py import DarknetError
from darknet_py.errors import format_error, redact_urls
from darknet_py.pipeline.sources import find_sources, parse_source
from darknet_py.utils.messages import truncate_repr


@pytest.fixture
def create_files(tmp_path, monkeypatch):
    """Return a function that creates empty files in a temporary working directory."""
    monkeypatch.chdir(tmp_path)

    def touch_files(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()

    return touch_files


def get_names(*arguments):
    return [source.name for source in find_sources(arguments)]


def test_a_directory_gives_its_media_in_natural_order(create_files, tmp_path):
    create_files("in/f10.JPG", "in/f2.png", "in/f2.txt", "in/._f2.png", "in/.git/x.png", "in/sub/v.MOV")
    os.symlink(tmp_path / "in", "in/sub/loop")
    sources = find_sources(["in"])
    assert [(source.name, source.source_type) for source in sources] == [
        ("f2", "image"),
        ("f10", "image"),
        ("sub/v", "video"),
    ]


def test_names_never_collide(create_files):
    create_files("a/1.jpg", "b/1.jpg", "a/1.png", "a/1-2.jpg")
    assert get_names("a/1.jpg", "b/1.jpg") == get_names("*/1.jpg") == ["a/1", "b/1"]
    assert len(set(get_names("a", "a/1.jpg", "a/../b"))) == 5
    assert not any(".." in name for name in get_names("a/../b", "a"))


def test_lists_patterns_and_names_with_brackets(create_files, tmp_path):
    create_files("set/a b.jpg", "set/[1].jpg", "set/deep/c.jpg")
    (tmp_path / "set/list.txt").write_bytes(b"\xef\xbb\xbfa b.jpg\r\n\r\ndeep\\c.jpg\r\n")
    assert get_names("set/list.txt") == ["a b", "deep/c"]
    assert get_names("set/[1].jpg") == ["[1]"]
    assert get_names("**/c.*") == ["set/deep/c"]


def test_cameras_and_streams(create_files):
    create_files("7")
    sources = [
        find_sources([source])[0]
        for source in (0, "1", "/dev/video2", "7", "rtsp://me:p@ss/w@127.0.0.1/live?key=secret")
    ]
    assert [str(source) for source in sources] == ["camera 0", "camera 1", "camera 2", "7", "rtsp://127.0.0.1/live"]
    assert "secret" not in repr(sources) + sources[-1].name


def test_a_location_without_inputs_is_an_error(create_files):
    create_files("empty/notes.md")
    for location in ("empty", "*.jpg"):
        with pytest.raises(DarknetError, match="no images"):
            find_sources([location])
    with pytest.raises(FileNotFoundError):
        find_sources(["typo.jpg"])


def test_every_file_in_a_directory_is_an_input_a_sidecar_or_reported(create_files, caplog):
    create_files("in/a.asf", "in/b.264", "in/c.h265", "in/d.DAV", "in/d.txt", "in/e.xyz")
    assert [source.source_type for source in find_sources(["in"])] == ["video"] * 4
    assert "ignored 1 files with no image or video suffix (.xyz)" in caplog.text


def test_a_printf_pattern_is_a_video_unless_a_file_has_that_name(create_files):
    create_files("50%d.jpg")
    assert [source.source_type for source in find_sources(["f%04d.jpg", "50%d.jpg"])] == ["video", "image"]


def test_a_list_may_mix_urls_paths_and_comments(create_files):
    create_files("photos/a.jpg")
    lines = "\ufeffrtsp://127.0.0.1/a", "# rtsp://127.0.0.1/b", "", '"http://127.0.0.1/c.jpg" ', "photos/a.jpg"
    with open("cameras.txt", "w", encoding="utf-8", newline="\r\n") as file:
        file.write("\n".join(lines))
    sources = find_sources(["cameras.txt"])
    assert [(source.location, source.source_type) for source in sources] == [
        ("rtsp://127.0.0.1/a", "stream"),
        ("http://127.0.0.1/c.jpg", "stream"),
        ("photos/a.jpg", "image"),
    ]
    assert sources[-1].name == "a"


def test_urls_that_differ_only_in_redacted_parts_are_numbered():
    sources = find_sources([f"rtsp://admin:SECRET@127.0.0.1/{path}" for path in ("a?channel=5", "b", "a?channel=7")])
    assert list(map(str, sources)) == [f"rtsp://127.0.0.1/{path}" for path in ("a#1", "b", "a#2")]


def test_recordings_that_start_in_the_same_second_have_different_names(monkeypatch):
    monkeypatch.setattr("time.strftime", lambda _: "20260101-120000")
    assert get_names(0) != get_names(0)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://admin:SECRET@camera:554/live", "rtsp://camera:554/live"),
        ("rtsp://admin:SECRET SECRET@camera/live", "rtsp://camera/live"),
        ("rtsp://admin:SECRET@SECRET#SECRET@camera/live", "rtsp://camera/live"),
        ("rtsp://admin:SECRET?SECRET@camera/live", "rtsp://"),
        (f"rtsp://admin:{'SECRET' * 20}@camera/live", "rtsp://camera/live"),
        ("rtsp://camera/h264/user=admin_pass=SECRET_channel=1", "rtsp://camera/h264/"),
        ("http://camera/video.cgi?user=admin&pw=SECRET@SECRET", "http://"),
        ("http://camera/video.cgi&loginpas=SECRET", "http://camera/video.cgi"),
        ("srt://camera:9000?passphrase=SECRET", "srt://camera:9000"),
    ],
)
def test_url_credentials_are_redacted(url, expected):
    assert str(parse_source(url)) == expected
    assert redact_urls(f"got '{url}': invalid") == f"got '{expected}': invalid"
    error = DarknetError(f"cannot read {url}", Path(url), hint=f"check {url}")
    assert "SECRET" not in str(error) + repr(error) + truncate_repr(url) + format_error(
        FileNotFoundError(2, "missing", url)
    )
