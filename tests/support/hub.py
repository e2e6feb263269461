"""A mock of the Hub's API on loopback, and the way to the real Hub for the tests that use a public model."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

import pytest

from tests.support.folders import contents
from tests.support.web import web_server

TOKEN = "hf_mock"


@dataclass
class Hub:
    url: str = ""
    commits: dict = field(default_factory=dict)
    """For each repository, the files of each commit."""
    revisions: dict = field(default_factory=dict)
    access: dict = field(default_factory=dict)
    """`gated` or `private`, for a repository that needs `TOKEN`."""
    fetched: list = field(default_factory=list)
    status: int | None = None
    """What every request is answered with, during an outage. With 0 the connection is closed."""
    log: list = field(default_factory=list)

    def push(self, repo, folder, revision="main", access=None):
        """Commit a folder's files, and return the commit."""
        files = contents(folder)
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits.setdefault(repo, {})[commit] = files
        self.revisions[repo, revision], self.access[repo] = commit, access
        return commit

    def answer(self, request):
        if self.status is not None:
            return request.reply(self.status) if self.status else request.hang_up()
        route = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)(?:/(.*))?)?"
        repo, verb, revision, path = re.fullmatch(route, urlsplit(request.path).path).groups()
        token = request.headers.get("Authorization")
        if token not in (None, f"Bearer {TOKEN}"):
            return request.reply(401, headers={"X-Error-Message": "Invalid credentials in Authorization header"})
        if repo not in self.commits or (self.access[repo] == "private" and not token):
            return request.reply(404 if token else 401, headers={"X-Error-Code": "RepoNotFound"})
        commit = self.revisions.get((repo, unquote(revision or "main")), revision)
        if (files := self.commits[repo].get(commit)) is None:
            return request.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if verb == "tree":
            return request.reply(200, json.dumps([entry(*file) for file in files.items()]).encode())
        if verb != "resolve":
            return request.reply(200, json.dumps({"id": repo, "sha": commit}).encode())
        if self.access[repo] == "gated" and not token:  # anyone may list a gated repository
            return request.reply(401, headers={"X-Error-Code": "GatedRepo"})
        self.fetched += [unquote(path)] * (request.command == "GET")
        content = files[unquote(path)]
        return request.reply(200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()})


def entry(path, content):
    found = {"type": "file", "path": path, "size": len(content)}
    if path.endswith((".safetensors", ".bin")):
        sha256 = hashlib.sha256(content).hexdigest()
        content = f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha256}\nsize {len(content)}\n".encode()
        found["lfs"] = {"oid": sha256, "size": found["size"], "pointerSize": len(content)}
    return found | {"oid": hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()}


def go_online(monkeypatch, home):
    """Allow requests, with an empty cache and no token. The library reads its environment only once, on import."""
    from huggingface_hub import constants

    for name, value in {"HF_HUB_CACHE": f"{home}/hub", "HF_TOKEN_PATH": f"{home}/token"}.items():
        monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)


def require_public_model(repo, monkeypatch, home):
    """Download a model from the real Hub into a new cache, or skip the test."""
    from huggingface_hub import snapshot_download

    go_online(monkeypatch, home)
    try:
        snapshot_download(repo, allow_patterns=["config.json", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"{repo} cannot be downloaded: {' '.join(str(error).split()):.200}")


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    from huggingface_hub import constants

    go_online(monkeypatch, tmp_path_factory.mktemp("hf"))
    mock = Hub()
    with web_server(mock.answer) as server:
        mock.url, mock.log = server.url, server.log
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        yield mock
