"""The part of the Hub's HTTP interface that `huggingface_hub` uses to upload over LFS and to download."""

import base64
import hashlib
import json
import re
import threading
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pytest
from huggingface_hub import constants

from visp_trl.hub import retrying

WRITE_TOKEN, READ_TOKEN = "hf_for_writing", "hf_for_reading"


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    earlier: dict = field(default_factory=dict)
    """The files at each past commit."""

    @property
    def sha(self):
        return hashlib.sha1(repr((id(self), len(self.history))).encode()).hexdigest()

    def at(self, revision):
        """The commit and its files, or None."""
        if revision in ("main", self.sha):
            return self.sha, self.files
        return (revision, self.earlier[revision]) if revision in self.earlier else None


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs = {}, {}
        self.commit_faults = []
        """What the next commits meet: "drop", "late" (its answer is lost), a status, or one with headers."""
        self.accepting = threading.Event()
        """Uploads wait while it is clear."""
        self.accepting.set()


def entry(path, content):
    size = len(content)
    lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": size, "pointerSize": 130}
    listed = {"type": "file", "path": path, "size": size, "oid": hashlib.sha1(content).hexdigest()}
    return listed | ({"lfs": lfs} if path.endswith((".safetensors", ".bin")) else {})


class Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        path, hub = unquote(urlparse(self.path).path), self.server
        if path == "/api/whoami-v2":
            return self.reply({"name": "lab"}, 200 if self.token in (WRITE_TOKEN, READ_TOKEN) else 401)
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        if path.startswith("/blobs/"):
            hub.blobs[hashlib.sha256(self.body).hexdigest()] = self.body
            return self.reply({})
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(/.*)?", path)
        repo = found and hub.repos.get(found[1])
        if not repo or (repo.private and self.token not in (WRITE_TOKEN, READ_TOKEN)):
            return self.reply({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        action = found[2] or "/revision/main"
        if self.command == "POST" or action == "/auth-check/write":
            return self.write(repo, action) if self.token == WRITE_TOKEN else self.reply({"error": "Forbidden"}, 403)
        return self.read(found[1], repo, action)

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def create(self, request):
        name = f"{request['organization'] or 'lab'}/{request['name']}"
        if self.token != WRITE_TOKEN or not name.startswith("lab/"):
            return self.reply({"error": "You have no rights in this namespace"}, 403)
        status = 409 if name in self.server.repos else 200
        self.server.repos.setdefault(name, Repo(request.get("visibility") == "private"))
        return self.reply({"url": f"{self.server.url}/{name}"}, status)

    def write(self, repo, action):
        hub = self.server
        if action.startswith("/preupload"):
            hub.accepting.wait(60)
            paths = [file["path"] for file in json.loads(self.body)["files"]]
            modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
            return self.reply(
                {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}
            )
        if action == "/info/lfs/objects/batch":
            objects = json.loads(self.body)["objects"]
            return self.reply(
                {
                    "objects": [
                        requested | {"actions": {"upload": {"href": f"{hub.url}/blobs/{requested['oid']}"}}}
                        for requested in objects
                    ]
                }
            )
        if not action.startswith("/commit"):
            return self.reply({})
        fault = hub.commit_faults.pop(0) if hub.commit_faults else None
        if fault == "drop":
            return None
        if fault not in (None, "late"):
            return self.reply({"error": "Refused"}, *(fault if isinstance(fault, tuple) else [fault]))
        changed, repo.earlier[repo.sha] = [], dict(repo.files)
        for key, value in (json.loads(line).values() for line in self.body.splitlines()[1:]):
            changed.append(value["path"])
            if key == "deletedFile":
                del repo.files[value["path"]]
            else:
                repo.files[value["path"]] = (
                    hub.blobs[value["oid"]] if key == "lfsFile" else base64.b64decode(value["content"])
                )
        repo.history.append(changed)
        if fault == "late":
            return None
        return self.reply({"commitUrl": f"{hub.url}/lab/repo/commit/{repo.sha}", "commitOid": repo.sha})

    def read(self, name, repo, action):
        _, kind, revision, *rest = action.split("/", 3)
        if not repo.at(revision):
            return self.reply({"error": f"Invalid rev id: {revision}"}, 404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = repo.at(revision)
        if kind == "revision":
            siblings = [{"rfilename": path} for path in files]
            return self.reply({"id": name, "sha": commit, "private": repo.private, "siblings": siblings})
        if kind == "tree":
            return self.reply([entry(path, content) for path, content in files.items()])
        if rest[0] not in files:
            return self.reply(
                {"error": "Entry not found"}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            )
        content = files[rest[0]]
        return self.reply(content, 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'})

    def reply(self, value, status=200, headers=None):
        content = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, text in {"Content-Length": len(content), "X-Request-Id": uuid.uuid4(), **(headers or {})}.items():
            self.send_header(name, str(text))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with FakeHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # it remembers the last server
        monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
        monkeypatch.setattr(retrying, "RETRY_SECONDS", (0, 0))
        yield server
        server.accepting.set()
        server.shutdown()
