"""The application of docs/serving.md, in a real server on this machine."""

import http.client
import json
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import pytest

import darknet_py as dn


@pytest.mark.slow
def test_forked_threaded_workers_return_correct_detections(root, demo_image, tmp_path):
    pytest.importorskip("gunicorn")
    page = (root / "docs/serving.md").read_text("utf-8")
    # The parent also detects, so that its threads have run before it forks.
    warm_up = f"model.detect({str(demo_image)!r})\n"
    (tmp_path / "serve.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1] + warm_up)
    command = re.search(r"^gunicorn .*", page, re.MULTILINE)[0].split()
    encoded_images = [cv2.imencode(".png", cv2.imread(str(demo_image))[:, 20 * n :])[1].tobytes() for n in range(8)]

    def post_image(body):
        connection = http.client.HTTPConnection(*listener.getsockname(), timeout=60)
        connection.request("POST", "/", body)
        response = connection.getresponse()
        reply = response.status, json.load(response)
        connection.close()
        return reply

    with socket.create_server(("127.0.0.1", 0)) as listener:
        argv = [sys.executable, "-m", *command, "--no-control-socket", "--bind", f"fd://{listener.fileno()}"]
        with subprocess.Popen(argv, cwd=tmp_path, pass_fds=[listener.fileno()]) as server:
            try:
                model = dn.load("demo")
                expected = [model.detect(encoded_image).records() for encoded_image in encoded_images]
                with ThreadPoolExecutor(8) as clients:
                    replies = list(clients.map(post_image, encoded_images * 4))
                error_replies = [post_image(body) for body in (b"", b"<html>", encoded_images[0][:-500])]
            finally:
                server.terminate()
    for (status, reply), objects in zip(replies, expected * 4):
        assert status == 200 and objects
        assert reply["objects"] == [pytest.approx(record, abs=0.01) for record in objects]
    assert [status for status, _ in error_replies] == [400] * 3 and "cut short" in error_replies[2][1]["error"]
    assert server.returncode == 0
