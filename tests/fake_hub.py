"""A Hub on loopback that serves one folder as one repository, and records what it is asked."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

REPO = "team/model"


class FakeHub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.commit = "a" * 40
        self.requests = []  # Method, last part of the path, and Range header.
        self.send_body = lambda name, body, write: write(body)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def downloads(self):
        return [name for method, name, _ in self.requests if method == "GET" and name in self.files]

    def handle_error(self, *_):
        """Tests kill clients on purpose."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        name = path.rpartition("/")[2]
        hub.requests.append((self.command, name, self.headers["Range"]))
        revision = re.search(r"/(?:revision|resolve)/([^/]+)", path)
        if f"/{REPO}/" not in path + "/":
            self._reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif revision and revision[1] not in ("main", hub.commit):
            self._reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif path.startswith("/api/models/"):
            info = {"id": REPO, "sha": hub.commit, "siblings": [{"rfilename": name} for name in hub.files]}
            self._reply(200, json.dumps(info).encode(), {})
        elif name not in hub.files:
            self._reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        else:
            start = int((self.headers["Range"] or "bytes=0-").removeprefix("bytes=").rstrip("-"))
            headers = {"ETag": f'"{hashlib.sha256(hub.files[name]).hexdigest()}"', "X-Repo-Commit": hub.commit}
            self._reply(206 if start else 200, hub.files[name][start:], headers, name)

    do_HEAD = do_GET

    def _reply(self, status, body, headers, name=""):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.server.send_body(name, body, self.wfile.write)

    def log_message(self, *_):
        pass
