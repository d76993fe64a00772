"""The real Hub client against a local server that is gated, busy or gone."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.data.conftest import CHATML, byte_tokenizer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        kind, name = self.path.split("/")[2], self.path.rpartition("/")[2]
        path, headers = self.server.folder / name, {"X-Repo-Commit": "a" * 40}
        if "/api/" in self.path or not path.is_file():
            status, body, headers["X-Error-Code"] = 404, b"", "EntryNotFound"
        elif kind == "gated":
            status, body, headers["X-Error-Code"] = 403, b"", "GatedRepo"
        elif kind == "busy" and name in ("chat_template.jinja", "model.safetensors"):
            status, body = 429, b""
        else:
            status, body = 200, path.read_bytes()
        self.send_response(status)
        for key, value in {**headers, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *args):
        """Keeps the tests' output quiet."""


# The client reads its address on import.
PROGRAM = """
import logging, socket, sys, time, huggingface_hub
from loratune import InputError
from loratune.config import make_config
from loratune.data import load_tokenizer
from loratune.system import downloads
from loratune.weights.source import fetch_weights, read_model_config

pauses = []
time.sleep = pauses.append

def attempt(action, name):
    try:
        config = make_config({"model": name})
        read_model_config(config)
        print(repr(action(config)))
    except InputError as error:
        print(error)

def unplugged(*arguments, **options):
    raise OSError("Network is unreachable")

for name in ("me/gated", "me/busy", "me/fine", "offline"):
    if name == "offline":
        huggingface_hub.constants.HF_HUB_OFFLINE, name = True, "me/fine"
    attempt(lambda config: load_tokenizer(config).chat_template, name)
    attempt(lambda config: fetch_weights(config)[0].name, name)
attempt(fetch_weights, "me/unseen")

huggingface_hub.constants.HF_HUB_OFFLINE = False
downloads.find_file("me/fine", "LICENSE")
socket.create_connection = unplugged
logging.getLogger("loratune").handlers = [logging.StreamHandler(sys.stdout)]
for filename in ("LICENSE", "never-asked-for"):
    pauses.clear()
    print(downloads.find_file("me/fine", filename), bool(pauses))
"""


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    byte_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / "model.safetensors").write_text("weights")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = folder
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(folder / "home")}
        command = [sys.executable, "-c", PROGRAM]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_a_gated_model_says_how_to_get_in(answers):
    assert all("me/gated is gated" in answer and "HF_TOKEN" in answer for answer in answers[:2])


def test_a_rate_limit_is_not_taken_for_a_missing_template_or_missing_weights(answers):
    assert all("429" in answer for answer in answers[2:4]), answers


def test_what_was_downloaded_works_offline(answers):
    assert answers[4:6] == answers[6:8] == [repr(CHATML), repr("model.safetensors")]
    assert "HF_HUB_OFFLINE" in answers[8]


def test_with_no_network_a_known_absence_is_not_waited_for_and_an_assumed_one_is_said(answers):
    known, warning, assumed = answers[9:]
    assert (known, assumed) == ("None False", "None True")
    assert "cannot be reached" in warning and "HF_HUB_OFFLINE=1" in warning
