"""As much of the Hugging Face hub as huggingface_hub's own client needs, on the loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import close_session, constants

HUB_ID, COMMIT = "owner/name", "0a1b" * 10


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        pattern, statuses = hub.busy
        if hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}":
            self._send(b"", 401)
        elif statuses and re.search(pattern, path):
            self._send(b"", statuses.pop(0))
        elif asked := re.fullmatch(rf"/api/models/{HUB_ID}(?:/revision/(.*))?", path):
            hub.revisions.append(asked[1])
            siblings = [{"rfilename": name} for name in hub.files]
            self._send(json.dumps({"id": HUB_ID, "sha": COMMIT, "siblings": siblings}).encode())
        elif path == f"/api/models/{HUB_ID}/tree/{COMMIT}":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
                for name, data in hub.files.items()
            ]
            self._send(json.dumps(tree).encode())
        elif (name := path.removeprefix(f"/{HUB_ID}/resolve/{COMMIT}/")) in hub.files:
            self._send_file(name, hub.files[name])
        else:
            self._send(b"", 404)

    do_HEAD = do_GET

    def _send_file(self, name, data):
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            self._send(data[int(wanted[1]) : int(wanted[2]) + 1], 206)
            return
        if self.command == "GET":
            self.server.downloads.append(name)
        self._send(data)

    def _send(self, body, status=200):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{_digest(body)}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _digest(data):
    return hashlib.sha1(data).hexdigest()


class _Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.downloads, self.revisions = {}, [], []
        self.token = None  # which every request must then carry
        self.busy = "", []  # a pattern of paths, and the statuses with which they fail at first

    def publish(self, folder):
        paths = (path for path in folder.rglob("*") if path.is_file())
        self.files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}

    def downloaded_weights(self):
        return sorted(name for name in self.downloads if name.lower().endswith(".safetensors"))


@contextlib.contextmanager
def serving(monkeypatch, cache):
    with _Hub() as hub:
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        close_session()  # a client reads the proxy settings when it is made
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
            close_session()
