"""A Hugging Face Hub on this machine, which the real client talks to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

from diffusion_core import hub


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.heads, self.downloads = {}, {}, []
        self.refusal = None  # A status and an error code, for every request.

    def publish(self, name, folder):
        """Makes the folder's files the repository's newest commit, and returns its hash."""
        files = {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
        self.heads[name] = hashlib.sha1(f"{name} {len(self.commits)}".encode()).hexdigest()
        self.commits[self.heads[name]] = files
        return self.heads[name]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        pattern = r"(/api/models)?/([^/]+/[^/]+)(?:/(revision|resolve|tree)/([^/]+)/?(.*))?"
        api, name, route, revision, file = re.fullmatch(pattern, unquote(urlsplit(self.path).path)).groups()
        if self.server.refusal or name not in self.server.heads:
            status, code = self.server.refusal or (404, "RepoNotFound")
            return self.answer(status, b"", {"X-Error-Code": code, "X-Error-Message": code})
        commit = self.server.heads[name] if revision in (None, "main") else revision
        if (files := self.server.commits.get(commit)) is None:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        tags = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        if route == "tree":
            tree = [{"type": "file", "path": p, "size": len(files[p]), "oid": tags[p]} for p in files]
            return self.answer(200, json.dumps(tree).encode())
        if api:
            info = {"id": name, "sha": commit, "siblings": [{"rfilename": path} for path in files]}
            return self.answer(200, json.dumps(info).encode())
        if self.command == "GET":
            self.server.downloads.append(file)
        return self.answer(200, files[file], {"X-Repo-Commit": commit, "ETag": f'"{tags[file]}"'})

    do_HEAD = do_GET

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for key, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def local_hub(monkeypatch, cache):
    """The client uses this Hub and an empty cache."""
    server = Hub()
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def go_offline(monkeypatch):
    """As a new process with HF_HUB_OFFLINE would be."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub, "_listings", {})
