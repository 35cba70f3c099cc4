"""As much of the Hugging Face hub as a download needs, on loopback."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


def _sha1(data):
    return hashlib.sha1(data).hexdigest()


class MockHub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.cache = cache
        self.repos = {}  # repo id -> file name -> content
        self.gated = set()
        self.forbidden = set()  # File names that are listed, but refused.
        self.status = None  # The answer to everything, if set.
        self.stalls = False  # Files stop halfway.
        self.uses_xet = False  # Files are said to be in Xet storage, which never answers.
        self.without_ranges = set()  # File names that are always sent whole.
        self.offsets = []  # Where each download began.
        self.requests = []
        self.downloads = []
        self.stalled = threading.Event()
        self.hung_up = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.go_down()

    def go_down(self):
        self.shutdown()
        self.server_close()

    def publish(self, repo, folder):
        files = (path for path in folder.rglob("*") if path.is_file())
        self.repos[repo] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}

    def commit(self, repo):
        return _sha1(repr(sorted((name, _sha1(data)) for name, data in self.repos[repo].items())).encode())


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        match unquote(urlsplit(self.path).path).strip("/").split("/"):
            case _ if hub.status:
                self._send(hub.status)
            case ["xet-token"]:
                expiry = str(int(time.time()) + 3600)
                access = {"X-Xet-Access-Token": "test", "X-Xet-Token-Expiration": expiry}
                self._send(200, headers={"X-Xet-Cas-Url": f"{hub.url}/xet", **access})
            case ["xet", *_]:
                self._stall()
            case ["api", "models", owner, name, kind, *_] if f"{owner}/{name}" in hub.repos:
                self._send(200, json.dumps(self._describe(f"{owner}/{name}", kind)).encode())
            case [owner, name, "resolve", _, *file] if f"{owner}/{name}" in hub.repos:
                self._send_file(f"{owner}/{name}", "/".join(file))
            case _:
                self._send(401, headers={"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def _describe(self, repo, kind):
        files = self.server.repos[repo]
        if kind == "tree":
            return [
                {"type": "file", "path": it, "size": len(files[it]), "oid": _sha1(files[it])} for it in files
            ]
        return {"id": repo, "sha": self.server.commit(repo), "siblings": [{"rfilename": it} for it in files]}

    def _send_file(self, repo, name):
        hub = self.server
        if repo in hub.gated:
            self._send(403, headers={"X-Error-Code": "GatedRepo"})
            return
        if name in hub.forbidden:
            self._send(403)
            return
        data = hub.repos[repo][name]
        is_large = name.endswith((".gguf", ".safetensors"))
        etag = hashlib.sha256(data).hexdigest() if is_large else _sha1(data)
        headers = {"X-Repo-Commit": hub.commit(repo), "ETag": f'"{etag}"'}
        if hub.uses_xet:
            headers["X-Xet-Hash"] = hashlib.sha256(data).hexdigest()
            headers["X-Xet-Refresh-Route"] = f"{hub.url}/xet-token"
        asked = None if name in hub.without_ranges else self.headers["Range"]
        if offset := int(asked.removeprefix("bytes=").removesuffix("-")) if asked else 0:
            headers["Content-Range"] = f"bytes {offset}-{len(data) - 1}/{len(data)}"
        if self.command == "GET":
            hub.downloads.append(name)
            hub.offsets.append(offset)
        self._send(206 if offset else 200, data[offset:], headers, stall=hub.stalls)

    def _send(self, status, body=b"", headers=None, stall=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if stall else body)
            if stall:
                self._stall()

    def _stall(self):
        self.server.stalled.set()
        try:
            self.rfile.read()
        finally:
            self.server.hung_up.set()
