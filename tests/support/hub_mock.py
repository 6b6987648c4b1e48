"""Hugging Face's Hub on loopback: the part of its API through which models are downloaded."""

import hashlib
import json
import re
from pathlib import Path

from tests.support import loopback
from tests.support.loopback import Reply

TOKEN = "hf_of_someone_with_access"
_ROUTES = {
    "tree": r"/api/models/(?P<name>.+?)/tree/(?P<revision>[^/]+)",
    "info": r"/api/models/(?P<name>.+?)(/revision/(?P<revision>.+))?",
    "file": r"/(?P<name>.+?)/resolve/(?P<revision>[^/]+)/(?P<file>.+)",
}


def direct(monkeypatch, endpoint, home):
    """Points this process and its children at `endpoint`, with a cache in `home` and no token."""
    for name in ["HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE", "HF_HUB_OFFLINE"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.setenv("HF_HOME", str(home))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    # The library reads the environment once, and may have done so for an earlier test.
    from huggingface_hub import constants, hf_api

    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": f"{home}/hub",
        "HF_TOKEN_PATH": f"{home}/token",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)


class Hub(loopback.Server):
    def __init__(self):
        super().__init__()
        # By name, the commit of each branch. By commit, the bytes of each file.
        self.branches = {}
        self.commits = {}
        self.gated = set()
        # The files that were sent whole, and how often a branch was looked up.
        self.downloads = []
        self.lookups = 0

    def publish(self, name, files, branch="main"):
        """Makes a commit of a folder or of `{path: bytes}`, and returns its hash."""
        if isinstance(files, Path):
            found = (file for file in files.rglob("*") if file.is_file())
            files = {str(file.relative_to(files)): file.read_bytes() for file in found}
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = files
        self.branches.setdefault(name, {})[branch] = commit
        return commit

    def answer(self, request):
        matches = ((kind, re.fullmatch(route, request.path)) for kind, route in _ROUTES.items())
        kind, match = next((found for found in matches if found[1]), (None, None))
        if match is None or match["name"] not in self.branches:
            return _refusal(401, "RepoNotFound")
        revision = match["revision"] or "main"
        commit = self.branches[match["name"]].get(revision, revision)
        if commit not in self.commits:
            return _refusal(404, "RevisionNotFound")
        files = self.commits[commit]
        if kind == "info":
            self.lookups += 1
            return _json({"id": match["name"], "sha": commit})
        if kind == "tree":
            return _json([_entry(path, data) for path, data in files.items()])
        if match["name"] in self.gated and TOKEN not in request.headers.get("authorization", ""):
            return _refusal(401, "GatedRepo")
        if match["file"] not in files:
            return _refusal(404, "EntryNotFound")
        data = files[match["file"]]
        headers = {"x-repo-commit": commit, "etag": f'"{hashlib.sha1(data).hexdigest()}"'}
        if wanted := re.fullmatch(r"bytes=0-(\d+)", request.headers.get("range", "")):
            return Reply(206, data[: int(wanted[1]) + 1], headers)
        if request.method == "GET":
            self.downloads.append(match["file"])
        return Reply(200, data, headers)


def _entry(path, data):
    return {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}


def _json(value):
    return Reply(200, json.dumps(value).encode(), {"content-type": "application/json"})


def _refusal(status, code):
    return Reply(status, b"{}", {"x-error-code": code})
