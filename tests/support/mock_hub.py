"""A Hugging Face hub with one model, which can be gated, slow or silent."""

import contextlib
import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "someone/tiny"
COMMIT = "c0ffee" + "0" * 34
WEIGHTS = "model.safetensors"


class MockHub(ThreadingHTTPServer):
    def __init__(self, folder, host="127.0.0.1", token=None):
        super().__init__((host, 0), _Handler)
        self.url = f"http://{host}:{self.server_port}"
        self.files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.token = token
        self.status = None  # to answer everything with
        self.answering = threading.Event()
        self.answering.set()
        self.weights_seconds = 0
        self.weights_size = len(self.files.get(WEIGHTS, b""))  # as claimed
        self.downloads = []  # the address of each host that got the weights

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if not hub.answering.is_set():
            return hub.answering.wait()
        if hub.status:
            return self._send(hub.status)
        if f"/{NAME}/" not in path:
            return self._send(404, {"X-Error-Code": "RepoNotFound"})
        _, kind, revision, *name = path.partition(NAME)[2].split("/")
        if revision not in ("main", "v1", COMMIT):
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        if kind == "revision":
            return self._send(200, body=json.dumps({"id": NAME, "sha": COMMIT}).encode())
        if kind == "tree":
            tree = [{"type": "file", "path": name, "size": self._size(name), "oid": _oid(name)} for name in hub.files]
            return self._send(200, body=json.dumps(tree).encode())
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._send(403, {"X-Error-Code": "GatedRepo"})
        return self._send_file("/".join(name))

    do_HEAD = do_GET

    def _send_file(self, name):
        hub, body = self.server, self.server.files[name]
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{_oid(name)}"', "Content-Length": self._size(name)}
        if name != WEIGHTS or self.command == "HEAD":
            return self._send(200, headers, body)
        hub.downloads.append(self.client_address[0])
        self._send(200, headers)
        with contextlib.suppress(ConnectionError):
            for tenth in range(10):
                time.sleep(hub.weights_seconds / 10)
                self.wfile.write(body[len(body) * tenth // 10 : len(body) * (tenth + 1) // 10])
        return None

    def _size(self, name):
        return self.server.weights_size if name == WEIGHTS else len(self.server.files[name])

    def _send(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _oid(name):
    return hashlib.sha1(name.encode()).hexdigest()
