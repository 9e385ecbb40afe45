"""Models by name. Every download here goes to a server on the loopback address."""

import contextlib
import hashlib
import http.server
import shutil
import threading
from dataclasses import replace

import pytest

import darknet_py as dn
from darknet_py import zoo
from darknet_py.zoo import mirrors
from darknet_py.zoo.published import BACKBONES, MODELS, PublishedModel, RemoteFile


class MirrorHandler(http.server.BaseHTTPRequestHandler):
    """A mock mirror whose behavior is selected by the first component of the request path."""

    def do_GET(self):
        behavior, body = self.path.split("/")[1], self.server.body
        self.server.requests.append((behavior, self.headers["User-Agent"]))
        if behavior == "missing" or (behavior == "busy" and len(self.server.requests) < 3):
            return self.send_error(404 if behavior == "missing" else 503)
        body = {"wrong": body[::-1], "page": b"<html>Sign in</html>", "long": body * 3}.get(behavior, body)
        start = 0 if behavior == "cut" else int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.starts.append(start)
        end = {"cut": 400_000, "flaky": start + 200_000}.get(behavior, self.server.end)
        length, is_partial = len(body), start > 0
        if is_partial and behavior in ("earlier", "later", "unlabeled"):
            start += 4096 if behavior == "later" else -4096
            body = body[: length - 4096] if behavior != "later" else body + bytes(4096)  # so that the size fits
        if is_partial and behavior == "capped":
            body = body[: start + 200_000]
        self.send_response(206 if is_partial else 200)
        if is_partial and behavior != "unlabeled":
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{length}")
        self.send_header("Content-Length", str(len(body) - start))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body[start:end])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(root):
    server = http.server.HTTPServer(("127.0.0.1", 0), MirrorHandler)
    server.body, server.requests = (root / "weights/demo.weights").read_bytes(), []
    server.starts, server.end = [], None
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def publish_model(server, root, tmp_path, monkeypatch):
    """Return a function that registers `shapes` as the only model, on given mirrors, and returns the request log."""
    monkeypatch.setattr(mirrors, "RETRY_DELAYS", (0, 0, 0))
    monkeypatch.setenv("DARKNET_PY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def register_mirrors(*behaviors, checksum=True):
        urls = tuple(f"http://127.0.0.1:{server.server_port}/{mirror_behavior}/" for mirror_behavior in behaviors)
        digest = hashlib.sha256(server.body).hexdigest() if checksum else None
        file = RemoteFile("shapes.weights", urls, (len(server.body),), digest)
        monkeypatch.setattr(zoo, "MODELS", {"shapes": PublishedModel(str(root / "weights/demo.cfg"), file)})
        monkeypatch.setattr(zoo, "BACKBONES", {"shapes.conv.5": replace(file, name="shapes.conv.5")})
        return server.requests

    return register_mirrors


def test_failing_mirrors_are_skipped_and_the_file_is_fetched_once(publish_model, demo_image, tmp_path):
    requests = publish_model("missing", "cut", "wrong", "page", "long", "good", "unused")
    for _ in range(2):
        assert len(dn.load("shapes").detect(demo_image))
    assert " ".join(behavior for behavior, _ in requests) == "missing cut cut wrong page long good"
    assert requests[0][1].startswith("darknet_py/")
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["shapes.weights"]


@pytest.mark.parametrize(("behavior", "checksum"), [("cut", False), ("page", False), ("wrong", True)])
def test_a_failure_leaves_no_model_and_says_where_to_put_the_file(
    publish_model, cli, demo_image, tmp_path, behavior, checksum
):
    publish_model(behavior, checksum=checksum)
    status, _, err = cli("detect", "shapes", demo_image)
    assert status == 2 and not list((tmp_path / "cache").glob("[!.]*"))
    assert f"save it as {tmp_path / 'cache/shapes.weights'}" in err and f"/{behavior}/shapes.weights (" in err


def test_interrupted_download_resumes_at_its_offset(publish_model, server):
    publish_model("flaky")
    assert zoo.find_weights("shapes").read_bytes() == server.body
    assert len(server.starts) >= 5 and server.starts == sorted(set(server.starts))


def test_a_busy_mirror_is_tried_again_and_one_without_the_file_is_not(publish_model, server):
    requests = publish_model("missing", "busy")
    assert zoo.find_weights("shapes").read_bytes() == server.body
    assert [behavior for behavior, _ in requests] == ["missing", "busy", "busy"]


@pytest.mark.parametrize("damaged", [False, True])
def test_a_later_call_resumes_unless_the_part_is_damaged(publish_model, server, tmp_path, damaged):
    publish_model("good")
    server.end = 1 << 19
    with pytest.raises(dn.DarknetError, match="cannot download"):
        zoo.find_weights("shapes")
    (part,) = (tmp_path / "cache").glob("*.download")
    if damaged:
        part.write_bytes(bytes(server.end))
    server.starts, server.end = [], None
    assert zoo.find_weights("shapes").read_bytes() == server.body
    assert server.starts == ([1 << 19, 0] if damaged else [1 << 19])
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["shapes.weights"]


@pytest.mark.parametrize("behavior", ["earlier", "later", "unlabeled", "capped"])
def test_a_response_with_another_range_does_not_corrupt_the_file(publish_model, server, tmp_path, behavior):
    publish_model(behavior, checksum=False)
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/.shapes.weights.0.download").write_bytes(server.body[:100_000])
    assert zoo.find_weights("shapes").read_bytes() == server.body
    assert (0 in server.starts) == (behavior != "capped")


def test_downloads_use_the_same_cache_directory_as_kernels(monkeypatch, tmp_path):
    monkeypatch.delenv("DARKNET_PY_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert zoo.get_model_cache_directory() == tmp_path / "darknet-py/models"


def test_every_detector_has_a_checksum():
    assert all(model.weights.sha256 for name, model in MODELS.items() if name.startswith("yolo"))


def test_a_damaged_file_in_the_cache_is_fetched_again(publish_model):
    requests = publish_model("good")
    path = zoo.find_weights("shapes.conv.5")
    original_bytes = path.read_bytes()
    path.write_bytes(original_bytes[:-4])
    assert zoo.find_weights("shapes.conv.5").read_bytes() == original_bytes and len(requests) == 2


def test_download_to_a_directory_never_overwrites_other_weights(publish_model, cli, tmp_path):
    requests = publish_model("good")
    assert [cli("download", "shapes", "--to", "w").status for _ in range(2)] == [0, 0] and len(requests) == 1
    (tmp_path / "w/shapes.weights").write_bytes(b"my own")
    status, _, err = cli("download", "shapes", "--to", "w")
    assert status == 2 and "is not the published file" in err
    assert (tmp_path / "w/shapes.weights").read_bytes() == b"my own"


def test_only_a_bare_name_downloads_and_a_file_wins(publish_model, cli, root, tmp_path):
    requests = publish_model("good")
    status, _, err = cli("info", "demo", "weights/shapes.weights")
    assert status == 2 and "give just its name: shapes" in err
    assert "did you mean shapes?" in cli("info", "shaps").err
    shutil.copy(root / "weights/demo.weights", tmp_path / "shapes.conv.5")
    assert cli("info", "shapes", "shapes.conv.5").status == 0 and not requests


def test_published_sizes_match_bundled_cfgs(root):
    for model in MODELS.values():
        if isinstance(model.cfg, str):
            assert 20 + 4 * dn.read_cfg(root / "cfg" / model.cfg).parameters in model.weights.sizes
    parameter_count = sum(layer.parameter_count for layer in dn.read_cfg(root / "cfg/darknet53.cfg").layers[:74])
    assert BACKBONES["darknet53.conv.74"].sizes == (20 + 4 * parameter_count,)


def test_checksums_and_sizes_fit_the_stock_cfgs(shared):
    for model in MODELS.values():
        if isinstance(model.cfg, RemoteFile):
            path = shared / "cfgs/alexeyab" / model.cfg.name
            assert hashlib.sha256(path.read_bytes()).hexdigest() == model.cfg.sha256
            assert model.weights.sizes[0] - 4 * dn.read_cfg(path).parameters in (16, 20)


def test_coco_weights_are_known_by_contents_not_by_name(get_model_files, tmp_path, caplog):
    cfg, weights = get_model_files("yolov3-tiny")
    shutil.copyfile(cfg, tmp_path / "a.cfg")
    shutil.copyfile(weights, tmp_path / "a.bin")
    assert dn.load(tmp_path / "a.cfg", tmp_path / "a.bin").names[16] == "dog"
    line = cfg.read_text().split("\n").index("mask = 0,1,2") + 1
    assert f"a.cfg:{line}: " in caplog.text and "set mask=1,2,3" in caplog.text
    caplog.clear()
    assert dn.load("yolov3-tiny", tmp_path / "a.bin").names[16] == "dog"  # our cfg, with the right mask
    (tmp_path / "yolov3-tiny.weights").write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert dn.load(tmp_path / "a.cfg", tmp_path / "yolov3-tiny.weights").names[16] == "16"
    assert not caplog.text
