""".data, .names and list files."""

from pathlib import Path

import pytest

from darknet_py import DarknetError
from darknet_py.data.datafile import read_data_file, read_image_list, read_names


@pytest.fixture
def dataset_directory(tmp_path, monkeypatch):
    """The working directory, with a data set in `my data`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my data/images").mkdir(parents=True)
    (tmp_path / "my data/images/Größe 1.jpg").touch()
    return tmp_path / "my data"


@pytest.mark.parametrize(
    "line",
    [
        "my data/images/Größe 1.jpg",
        "images/Größe 1.jpg",
        "./images/Größe 1.jpg",
        "images\\Größe 1.jpg",
        '"images/Größe 1.jpg"',
        "\ufeffimages/Größe 1.jpg \r\n\r\n",
        "{directory}/images/Größe 1.jpg",
    ],
)
def test_list_paths_work_however_they_are_written(line, dataset_directory):
    (dataset_directory / "train.txt").write_bytes(line.format(directory=dataset_directory).encode())
    (image,) = read_image_list(dataset_directory / "train.txt")
    assert image.samefile(dataset_directory / "images/Größe 1.jpg")


def test_missing_images_are_listed_with_the_candidate_paths(dataset_directory):
    (dataset_directory / "train.txt").write_text("a.jpg\nimages/Größe 1.jpg\nb.jpg\n", "utf-8")
    with pytest.raises(DarknetError) as error:
        read_image_list(dataset_directory / "train.txt")
    for part in "2 problems", "train.txt:1: cannot find a.jpg", "train.txt:3:", str(dataset_directory / "b.jpg"):
        assert part in str(error.value)


def test_a_data_file_from_windows(dataset_directory):
    (dataset_directory / "train list.txt").write_text("images\\Größe 1.jpg\n", "utf-8")
    (dataset_directory / "a.names").write_text("cat\ndog\n")
    text = "classes = 2\r\ntrain = my data\\train list.txt  # mine\r\nnames=a.names\r\nvalid=gone.txt\r\n"
    (dataset_directory / "a.data").write_bytes(text.encode("utf-8-sig"))
    data = read_data_file(dataset_directory / "a.data")
    assert data.read_images("train")[0].samefile(dataset_directory / "images/Größe 1.jpg")
    assert data.read_names(2) == ["cat", "dog"]
    assert data.resolve_directory("backup") == Path("backup")
    with pytest.raises(DarknetError, match=r"a\.data:4: cannot find gone\.txt; tried"):
        data.read_images("valid")


def test_a_missing_entry_names_its_misspelling(dataset_directory):
    (dataset_directory / "a.data").write_text("trian=train.txt\n")
    with pytest.raises(DarknetError, match="has no train entry; is trian misspelt"):
        read_data_file(dataset_directory / "a.data").read_images("train")


@pytest.mark.parametrize("name", ["~nobody-has-this-name", "x" * 300])
def test_an_unusual_backup_directory_is_used_verbatim(name, dataset_directory):
    (dataset_directory / "a.data").write_text(f"backup={name}")
    assert read_data_file(dataset_directory / "a.data").resolve_directory("backup") == Path(name)


def test_a_cfg_given_as_the_data_file_is_named(root):
    with pytest.raises(DarknetError, match="is a cfg, not a"):
        read_data_file(root / "cfg/yolov3.cfg")


@pytest.mark.parametrize("text", ["hot dog\n猫", "\ufeffhot dog\r\n猫\r\n\r\n\r\n", "hot dog \n猫\n"])
def test_names_read_the_same(text, tmp_path):
    (tmp_path / "a.names").write_bytes(text.encode())
    assert read_names(tmp_path / "a.names", 2) == ["hot dog", "猫"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"cat\n\n", "has 1 names, but the network has 2 classes"),
        (b"background\ncat\ndog", "has 3 names, but the network has 2 classes; remove the first"),
        (b"cat\n\ndog\n", "a.names:2: is a blank line"),
        ("cat\nBär\n".encode("cp1252"), "a.names:2: is not UTF-8"),
        ("cat\ndog\n".encode("utf-16"), "UTF-16"),
    ],
)
def test_invalid_names_files_are_explained(content, message, tmp_path):
    (tmp_path / "a.names").write_bytes(content)
    with pytest.raises(DarknetError, match=message):
        read_names(tmp_path / "a.names", 2)


def test_repeated_and_misspelt_keys_are_warnings(dataset_directory, caplog):
    (dataset_directory / "a.data").write_text("valid=a.txt\nvalid=b.txt\nbakup=out\n")
    assert read_data_file(dataset_directory / "a.data").section.get_text("valid") == "a.txt"
    assert "valid is given again on line 2" in caplog.text
    assert "did you mean backup?" in caplog.text


def test_backup_directory_beside_the_data_file_takes_precedence(dataset_directory):
    (dataset_directory / "a.data").write_text("backup=backup")
    for directory in dataset_directory, dataset_directory.parent:
        (directory / "backup").mkdir()
    assert read_data_file(dataset_directory / "a.data").resolve_directory("backup") == dataset_directory / "backup"


def write_dataset(directory, content, missing=""):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "a.data").write_text("train=train.txt\nvalid=valid.txt")
    for name, text in {
        "train.txt": "1.jpg\n2.jpg",
        "valid.txt": "1.jpg",
        "1.jpg": content,
        "2.jpg": "",
    }.items():
        if name != missing:
            (directory / name).write_text(text)
    return directory / "a.data"


def test_another_set_in_the_working_directory_is_never_read(tmp_path, monkeypatch):
    monkeypatch.chdir(write_dataset(tmp_path / "a", "a").parent)
    assert read_data_file(write_dataset(tmp_path / "b", "b")).read_images("train")[0].read_text() == "b"
    for directory, missing, split in ("c", "2.jpg", "train"), ("d", "valid.txt", "valid"):
        with pytest.raises(DarknetError, match=f"cannot find {missing}"):
            read_data_file(write_dataset(tmp_path / directory, directory, missing)).read_images(split)


def test_a_name_that_c_would_find_elsewhere_is_ambiguous(tmp_path, monkeypatch):
    monkeypatch.chdir(write_dataset(tmp_path, "a").parent)
    with pytest.raises(DarknetError, match=r"1\.jpg could mean .* or "):
        read_data_file(write_dataset(tmp_path / "b", "b")).read_images("train")


@pytest.mark.parametrize(
    ("text", "directory"),
    [
        ("Run #2/backup", "Run #2/backup"),
        ("Run #2/backup  # the second", "Run #2/backup"),
        ('"Run #b" ; mine', "Run #b"),
        ("out # for weights", "out"),
        ("my data #mine", "my data"),
        ("C#/out", "C#/out"),
    ],
)
def test_a_hash_in_a_directory_name_is_not_a_comment(dataset_directory, text, directory):
    (dataset_directory / "a.data").write_text(f"backup = {text}")
    assert read_data_file(dataset_directory / "a.data").resolve_directory("backup") == Path(directory)


def test_an_ambiguous_hash_is_resolved_by_the_existing_path(dataset_directory):
    (dataset_directory / "set #b.names").write_text("cat")
    (dataset_directory / "a.data").write_text("names = set #b.names\nbackup = Run #b/backup")
    assert read_data_file(dataset_directory / "a.data").read_names() == ["cat"]
    with pytest.raises(DarknetError, match="double quotes"):
        read_data_file(dataset_directory / "a.data").resolve_directory("backup")


def test_without_a_valid_list_the_train_list_is_scored_as_in_c(dataset_directory, caplog):
    (dataset_directory / "t.txt").write_text("images/Größe 1.jpg", "utf-8")
    (dataset_directory / "a.data").write_text("train=t.txt")
    assert (
        len(read_data_file(dataset_directory / "a.data").read_images("valid")) == 1
        and "of the training images" in caplog.text
    )
    (dataset_directory / "a.data").write_text("train=t.txt\nval=t.txt")
    with pytest.raises(DarknetError, match="is val misspelt"):
        read_data_file(dataset_directory / "a.data").read_images("valid")


def test_imagenet_names_are_truncated_to_1000_classes(debian):
    assert len(read_names(debian / "data/imagenet.shortnames.list", 1000)) == 1000


@pytest.mark.parametrize(
    "spelling", [r"My\ Drive/a\ \(1\)", "'My Drive/a (1)'", '"My Drive"/"a (1)"', "My Drive/a (1)"]
)
@pytest.mark.parametrize("is_created", [False, True])
def test_paths_may_be_quoted_as_for_a_shell(spelling, is_created, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = write_dataset(Path("My Drive/a (1)"), "image").parent
    if is_created:
        (directory / "out").mkdir()
    Path("My/ Drive/a/ /(1/)/out").mkdir(parents=True)  # what reading each backslash as a separator creates
    Path("list.txt").write_text(f"{spelling}/1.jpg")
    entries = f"train={spelling}/train.txt\nvalid=list.txt\nbackup={spelling}/out\nresults={spelling}/out"
    Path("b.data").write_text(entries)
    data = read_data_file("b.data")
    assert data.read_images("train")[0].read_text() == data.read_images("valid")[0].read_text() == "image"
    assert data.resolve_output_directory("backup") == data.resolve_output_directory("results") == directory / "out"


@pytest.mark.parametrize(
    ("text", "expected"),
    [(r"runs\new", "runs/new"), (r"runs\(old)", "runs/(old)"), (r"My\ Runs", "My Runs"), ("Al's, Bo's", "Al's, Bo's")],
)
def test_backslash_is_a_separator_or_an_escape_by_what_exists(text, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    Path("a.data").write_text(f"backup={text}")
    assert read_data_file("a.data").resolve_output_directory("backup") == Path(expected)


@pytest.mark.parametrize("key", ["backup", "results"])
def test_output_directory_on_an_unmounted_drive_is_refused(key, tmp_path):
    (tmp_path / "a.data").write_text(f"{key}={tmp_path}/drive/MyDrive/out")
    with pytest.raises(DarknetError, match=r"a\.data:1: .*MyDrive does not exist; mount the drive"):
        read_data_file(tmp_path / "a.data").resolve_output_directory(key)
