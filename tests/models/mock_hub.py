"""A Hugging Face hub on loopback, with one repository whose commits a test makes."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub.hf_api
import transformers.utils.hub
from huggingface_hub import constants

NAME = "acme/tiny"
ROUTES = {
    "info": rf"/api/models/{NAME}(?:/revision/([^/]+))?()",
    "tree": rf"/api/models/{NAME}/tree/([^/]+)/?(.*)",
    "file": rf"/{NAME}/resolve/([^/]+)/(.+)",
}


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs = {}, {}
        self.requests, self.downloads = [], []  # every path that was asked for, and every file that was sent
        self.is_down = False
        self.before_download = lambda name: None

    def commit(self, folder, ref="main", **more_files):
        """Publishes a folder's files as a new commit of a branch or tag, and returns the commit."""
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = {str(path.relative_to(folder)): path.read_bytes() for path in paths} | more_files
        self.refs[ref] = commit
        return commit

    def go_down(self):
        self.is_down = True
        self.requests.clear()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.is_down:
            return self._send(b"", status=501)  # which the client, unlike a refused connection, does not retry
        route = next((route for route, pattern in ROUTES.items() if re.fullmatch(pattern, path)), None)
        if route is None:
            return self._refuse("RepoNotFound")
        revision, name = re.fullmatch(ROUTES[route], path).groups()
        commit = hub.refs.get(revision or "main", revision)
        if (files := hub.commits.get(commit)) is None:
            return self._refuse("RevisionNotFound")
        if route == "info":
            return self._send(json.dumps({"id": NAME, "sha": commit}).encode())
        if route == "tree":
            listed = [each for each in files if each.startswith(name)]
            entries = [{"type": "file", "path": x, "size": len(files[x]), "oid": _etag(files[x])} for x in listed]
            return self._send(json.dumps(entries).encode())
        if name not in files:
            return self._refuse("EntryNotFound", {"X-Repo-Commit": commit})
        if self.command == "GET":
            hub.before_download(name)
            hub.downloads.append(name)
        return self._send(files[name], {"X-Repo-Commit": commit, "ETag": f'"{_etag(files[name])}"'})

    do_HEAD = do_GET

    def _refuse(self, code, headers=None):
        self._send(b"{}", {"X-Error-Code": code} | (headers or {}), 404)

    def _send(self, body, headers=None, status=200):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _etag(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def serving_hub(cache, monkeypatch):
    """Runs a hub, and points this process and its children at it and at an empty cache."""
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        for client in huggingface_hub.hf_api.api, transformers.utils.hub.hf_api():  # which have read the endpoint
            monkeypatch.setattr(client, "endpoint", hub.url)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(cache))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        settings = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_CACHE": str(cache)}).items():
            monkeypatch.setattr(constants, name, value)
        try:
            yield hub
        finally:
            hub.shutdown()
