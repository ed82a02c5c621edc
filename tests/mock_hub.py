"""A Hugging Face Hub on a local socket, with faults to order."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "acme/toy"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Hub(ThreadingHTTPServer):
    def __init__(self, files, host="127.0.0.1"):
        super().__init__((host, 0), Handler)
        self.url = f"http://{host}:{self.server_port}"
        self.commits, self.main = {}, None
        self.token = None  # If set, files are gated behind it.
        self.status = None  # If set, the answer to everything.
        self.hold = None  # (name, bytes): stop that far into a file until `resume` is set.
        self.damage = None  # The name of a file to serve with a wrong byte.
        self.held, self.resume = threading.Event(), threading.Event()
        self.downloads = []  # (name, first byte, bytes sent)
        self.requests = []
        self.publish(files)

    def publish(self, files):
        self.main = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[self.main] = files
        return self.main

    def answer_in(self, monkeypatch, folder):
        """Be this process's Hub, with no token."""
        from huggingface_hub import constants

        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", self.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(folder / "none"))
        monkeypatch.delenv("HF_TOKEN", raising=False)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.resume.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass  # Tests kill their clients.


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        route = "(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)"
        repo, verb, revision, name = re.fullmatch(route, urlsplit(self.path).path).groups()
        commit = hub.main if revision == "main" else revision
        if hub.status:
            self.reply(hub.status)
        elif repo != REPO:
            self.reply(404, code="RepoNotFound")
        elif commit not in hub.commits:
            self.reply(404, code="RevisionNotFound")
        elif verb == "revision":
            self.reply(200, {"id": repo, "sha": commit})
        elif verb == "tree":
            self.reply(200, [self.describe(*file) for file in hub.commits[commit].items()])
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(401, code="GatedRepo")
        else:
            self.send_file(unquote(name), hub.commits[commit][unquote(name)])

    def describe(self, name, data):
        lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}
        entry = {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        return entry | ({"lfs": lfs} if name.endswith((".safetensors", ".bin")) else {})

    def reply(self, status, body=None, code=""):
        data = json.dumps({"error": code} if body is None else body).encode()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def send_file(self, name, data):
        hub, asked = self.server, re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        start, end = (int(asked[1]), int(asked[2] or len(data)) + 1) if asked else (0, None)
        part = (data[:-1] + bytes([data[-1] ^ 1]) if name == hub.damage else data)[start:end]
        hub.downloads.append((name, start, len(part)))
        self.send_response(206 if asked else 200)
        self.send_header("Content-Length", str(len(part)))
        self.end_headers()
        cut = hub.hold[1] if hub.hold and hub.hold[0] == name else len(part)
        self.wfile.write(part[:cut])
        if cut < len(part):
            hub.held.set()
            hub.resume.wait(120)
            self.wfile.write(part[cut:])
