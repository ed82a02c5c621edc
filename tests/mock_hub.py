"""A Hugging Face Hub on a local socket, with faults to order."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

REPO = "acme/toy"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_released_cache(cache, commit, files, what="pipeline-"):
    """Fill a cache as the first release's worker did, and return the folder of the commit."""
    folder = cache / REPO.replace("/", "--")
    record = json.dumps({name: len(data) for name, data in files.items()})
    notes = {
        f"{commit}.{quote(what, safe='')}.json": record.encode(),
        "refs/main": commit.encode(),
        "lock": b"",
    }
    for name, data in ({f"{commit}/{name}": data for name, data in files.items()} | notes).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder / commit


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, files, host="127.0.0.1"):
        super().__init__((host, 0), Handler)
        self.url = f"http://{host}:{self.server_port}"
        self.commits, self.main = {}, None
        self.token = None  # If set, files are gated behind it.
        self.status = None  # If set, the answer to everything.
        self.repos = {REPO}  # All have the same commits.
        self.heads = {}  # The main of each repository that has its own.
        self.outage = None  # (status, seconds, "GET resolve"): the answer for so long, from the first match.
        self.outage_end = None
        self.stall = None  # "revision" or "tree": no answer to that until `resume` is set.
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

    def publish_in(self, repo, files):
        """Make or move the main of another repository."""
        main, self.heads[repo] = self.main, self.publish(files)
        self.main, self.repos = main, self.repos | {repo}
        return self.heads[repo]

    def answer_in(self, monkeypatch, folder):
        """Be this process's Hub, with no token."""
        from huggingface_hub import constants

        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", self.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "none"))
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
        if urlsplit(self.path).path.count("/") < 4:  # The library's questions about itself.
            self.reply(404)
            return
        route = "(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)"
        repo, verb, revision, name = re.fullmatch(route, urlsplit(self.path).path).groups()
        commit = hub.heads.get(repo, hub.main) if revision == "main" else revision
        if verb == hub.stall:
            hub.resume.wait(120)
        if status := hub.status or self.outage_status(f"{self.command} {verb}"):
            self.reply(status)
        elif repo not in hub.repos:
            self.reply(404, code="RepoNotFound")
        elif commit not in hub.commits:
            self.reply(404, code="RevisionNotFound")
        elif verb == "revision":
            self.reply(200, {"id": repo, "sha": commit})
        elif verb == "tree":
            self.reply(200, [self.describe(*file) for file in hub.commits[commit].items()])
        elif self.lacks_access():
            self.reply(401, code="GatedRepo")
        else:
            self.send_file(commit, unquote(name), hub.commits[commit][unquote(name)])

    def do_HEAD(self):
        self.do_GET()

    def outage_status(self, request):
        hub = self.server
        if not hub.outage or hub.outage[2] != request:
            return None
        hub.outage_end = hub.outage_end or time.monotonic() + hub.outage[1]
        return hub.outage[0] if time.monotonic() < hub.outage_end else None

    def lacks_access(self):
        return self.server.token and self.headers["Authorization"] != f"Bearer {self.server.token}"

    def describe(self, name, data):
        oid = "*" * 64 if self.lacks_access() else hashlib.sha256(data).hexdigest()
        lfs = {"oid": oid, "size": len(data), "pointerSize": 134}
        entry = {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        return entry | ({"lfs": lfs} if name.endswith((".safetensors", ".bin")) else {})

    def reply(self, status, body=None, code=""):
        data = json.dumps({"error": code} if body is None else body).encode()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def send_file(self, commit, name, data):
        hub, asked = self.server, re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        start, end = (int(asked[1]), int(asked[2] or len(data)) + 1) if asked else (0, None)
        part = (data[:-1] + bytes([data[-1] ^ 1]) if name == hub.damage else data)[start:end]
        entry = self.describe(name, data)
        if self.command == "GET":
            hub.downloads.append((name, start, len(part)))
        self.send_response(206 if asked else 200)
        self.send_header("Content-Length", str(len(part)))
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{entry.get("lfs", entry)["oid"]}"')
        self.end_headers()
        if self.command == "HEAD":
            return
        cut = hub.hold[1] if hub.hold and hub.hold[0] == name else len(part)
        self.wfile.write(part[:cut])
        if cut < len(part):
            hub.held.set()
            hub.resume.wait(120)
            self.wfile.write(part[cut:])
