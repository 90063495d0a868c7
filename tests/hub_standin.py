"""A loopback stand-in for the Hugging Face Hub, for the real `huggingface_hub` client to talk to.

The `hub` fixture points this process at the stand-in, and its subprocesses too (load datasets in this one only).
`hub.seed(...)` fills a repository, and `hub.models[name].files` shows what was pushed.
"""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
import yaml

USER, TOKEN, READ_ONLY_TOKEN = "owner", "hf_stand_in_write", "hf_stand_in_read"
_API = re.compile(r"/api/(models|datasets)/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?")
_FILE = re.compile(r"/(?:(datasets)/)?([^/]+/[^/]+)/resolve/[^/]+/(.+)")


def blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


@dataclass
class Repository:
    private: bool = False
    files: dict = field(default_factory=dict)  # path -> bytes
    commits: list = field(default_factory=list)  # (message, the files after it)

    @property
    def sha(self):
        return blob_id(repr([(path, blob_id(content)) for path, content in sorted(self.files.items())]).encode())

    def entries(self):
        folders = {path[: slash.start()] for path in self.files for slash in re.finditer("/", path)}
        return [dict(type="directory", path=path, size=0, oid=blob_id(path.encode())) for path in sorted(folders)] + [
            dict(type="file", path=path, size=len(content), oid=blob_id(content))
            for path, content in self.files.items()
        ]


class Refusal(Exception):
    def __init__(self, status, message, code=None):
        self.reply = status, {"error": message}, {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models, self.datasets = {}, {}
        self.requests = []  # (method, path)
        self.hang_up_on = None  # part of a path: such a request gets no answer

    def seed(self, name, files, kind="models", private=False):
        """Create a repository from {path: text or bytes}. `kind` is "models" or "datasets"."""
        files = {path: data.encode() if isinstance(data, str) else data for path, data in files.items()}
        getattr(self, kind)[name] = Repository(private, files)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def serve(self):
        url = urlsplit(self.path)
        self.query = parse_qs(url.query)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        self.server.requests.append((self.command, url.path))
        if self.server.hang_up_on and self.server.hang_up_on in url.path:
            return
        try:
            status, content, headers = self.route(unquote(url.path))
        except Refusal as refusal:
            status, content, headers = refusal.reply
        if not isinstance(content, bytes):
            content, headers = json.dumps(content).encode(), headers | {"Content-Type": "application/json"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = serve

    def route(self, path):
        if self.token not in ("", TOKEN, READ_ONLY_TOKEN):
            raise Refusal(401, "Invalid credentials in Authorization header")
        if path == "/api/whoami-v2":
            return 200, {"type": "user", "name": USER, "orgs": []}, {}
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        if path == "/api/validate-yaml":
            return self.validate(json.loads(self.body)["content"])
        if match := _FILE.fullmatch(path):
            return self.download(self.find(match[1] or "models", match[2]), match[3])
        if (match := _API.fullmatch(path)) and (action := self.actions.get(match[3] or "revision")):
            return 200, action(self, self.find(match[1], match[2]), match[2], match[5]), {}
        raise Refusal(404, "The stand-in has no such endpoint")

    def find(self, kind, name):
        repo = getattr(self.server, kind).get(name)
        if repo is None or (repo.private and not self.token):
            raise Refusal(404 if self.token else 401, "Repository not found", "RepoNotFound")
        return repo

    def require_write(self, name):
        if not self.token:
            raise Refusal(401, "Invalid username or password.")
        if self.token != TOKEN or not name.startswith(f"{USER}/"):
            raise Refusal(403, f'You lack the rights to write under the namespace "{name.split("/")[0]}"')

    def create(self, request):
        name = f"{request['organization'] or USER}/{request['name']}"
        self.require_write(name)
        repos, url = self.server.models, f"{self.server.url}/{name}"
        if name in repos:
            return 409, {"error": "You already created this model repo", "url": url}, {}
        repos[name] = Repository(private=request.get("visibility") == "private")
        return 200, {"url": url}, {}

    def validate(self, card):
        header = re.match(r"---\r?\n(.*?)\r?\n---", card, re.DOTALL)
        try:
            yaml.safe_load(header[1] if header else "")
        except yaml.YAMLError as error:
            return 400, {"errors": [{"message": str(error)}]}, {}
        return 200, {"errors": [], "warnings": []}, {}

    def download(self, repo, path):
        if path not in repo.files:
            return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": repo.sha}
        content = repo.files[path]
        headers = {"ETag": f'"{blob_id(content)}"', "X-Repo-Commit": repo.sha, "Accept-Ranges": "bytes"}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end = int(span[1]), min(int(span[2] or len(content)), len(content) - 1)
            return 206, content[start : end + 1], headers | {"Content-Range": f"bytes {start}-{end}/{len(content)}"}
        return 200, content, headers

    def info(self, repo, name, _):
        siblings = [{"rfilename": path} for path in repo.files]
        return {"id": name, "sha": repo.sha, "private": repo.private, "siblings": siblings, "tags": []}

    def tree(self, repo, _, folder):
        prefix = f"{folder}/" if folder else ""
        inside = [entry for entry in repo.entries() if entry["path"].startswith(prefix)]
        if folder and not inside:
            raise Refusal(404, "No such folder", "EntryNotFound")
        recursive = self.query.get("recursive", [""])[0].lower() in ("true", "1")
        return [entry for entry in inside if recursive or "/" not in entry["path"].removeprefix(prefix)]

    def paths_info(self, repo, *_):
        as_json = "json" in self.headers.get("Content-Type", "")
        paths = (json.loads(self.body) if as_json else parse_qs(self.body.decode()))["paths"]
        return [entry for entry in repo.entries() if entry["path"] in paths]

    def preupload(self, repo, name, _):
        self.require_write(name)
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        known = {path: {"oid": blob_id(content)} for path, content in repo.files.items()}
        return {"files": [dict(path=p, uploadMode="regular", shouldIgnore=False, **known.get(p, {})) for p in paths]}

    def commit(self, repo, name, _):
        self.require_write(name)
        header, *changes = map(json.loads, self.body.splitlines())
        for change in changes:
            if change["key"] == "deletedFile":
                del repo.files[change["value"]["path"]]
            else:
                repo.files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
        repo.commits.append((header["value"]["summary"], dict(repo.files)))
        return {"commitUrl": f"{self.server.url}/{name}/commit/{repo.sha}", "commitOid": repo.sha}

    actions = {"revision": info, "tree": tree, "paths-info": paths_info, "preupload": preupload, "commit": commit}


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """A running stand-in, an empty cache, and a user who is logged in with a write token."""
    import datasets.config
    import transformers.utils.hub
    from huggingface_hub import HfFileSystem, constants, hf_api

    server, home = Hub(), tmp_path_factory.mktemp("hf-home")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_HUB_DISABLE_XET", "HF_TOKEN_PATH", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    environment = dict(HF_ENDPOINT=server.url, HF_HOME=home, HF_TOKEN=TOKEN, NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")
    for name, value in (environment | dict(HF_HUB_DISABLE_TELEMETRY=1, HF_UPDATE_DOWNLOAD_COUNTS=0)).items():
        monkeypatch.setenv(name, str(value))
    # The libraries read those variables once, on import.
    for module in (constants, datasets.config):
        for name, value in list(vars(module).items()):
            if name.isupper() and isinstance(value, str) and value.startswith(hf_api.api.endpoint):
                monkeypatch.setattr(module, name, server.url + value.removeprefix(hf_api.api.endpoint))
        monkeypatch.setattr(module, "HF_HUB_OFFLINE", False)
    for client in (hf_api.api, transformers.utils.hub.hf_api()):
        monkeypatch.setattr(client, "endpoint", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", home / "datasets")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    for name in ("HF_UPDATE_DOWNLOAD_COUNTS", "USE_PARQUET_EXPORT"):  # each would call a host of its own
        monkeypatch.setattr(datasets.config, name, False)
    HfFileSystem.clear_instance_cache()
    yield server
    HfFileSystem.clear_instance_cache()
    server.shutdown()
    server.server_close()
