"""A mock Hugging Face hub on loopback, which serves directories and can truncate a download."""

import contextlib
import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

COMMIT_HASH = "1" * 40
_ROUTE_PATTERN = re.compile(
    r"(?P<api>/api/models)?/(?P<repo_id>[^/]+/[^/]+)(?:/(?P<action>\w+)/[^/]+/?(?P<filename>.*))?"
)


class MockHubServer(ThreadingHTTPServer):
    """Serves `model_directories`, and records the paths requested and the files sent."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _HubRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.model_directories = {}
        """Maps each hub id to the directory that it serves."""
        self.requested_paths, self.sent_filenames = [], []
        self.truncated_filename = ""
        """Only the first half of this file is sent, and a request to resume it gets status 403."""


class _HubRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requested_paths.append(path)
        match = _ROUTE_PATTERN.fullmatch(path)
        model_directory = match and self.server.model_directories.get(match["repo_id"])
        if not model_directory:
            return self.send_content(b"{}", 404, {"X-Error-Code": "RepoNotFound"})
        files = {
            entry.relative_to(model_directory).as_posix(): entry
            for entry in model_directory.rglob("*")
            if entry.is_file()
        }
        if match["action"] == "tree":
            tree = [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": _hash_file(file)}
                for name, file in files.items()
            ]
            return self.send_content(json.dumps(tree).encode())
        if match["api"]:
            siblings = [{"rfilename": name} for name in files]
            info = {"id": match["repo_id"], "sha": COMMIT_HASH, "siblings": siblings}
            return self.send_content(json.dumps(info).encode())
        if not (file := files.get(match["filename"])):
            return self.send_content(b"{}", 404, {"X-Error-Code": "EntryNotFound"})
        return self.send_file(match["filename"], file)

    do_HEAD = do_GET  # noqa: N815

    def send_file(self, name, file):
        start = int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
        content = file.read_bytes()[start:]
        if name == self.server.truncated_filename and start:
            return self.send_content(b"", 403)
        if self.command == "GET":
            self.server.sent_filenames.append(name)
        sent_length = len(content) // 2 if name == self.server.truncated_filename else None
        return self.send_content(
            content, 206 if start else 200, {"ETag": _hash_file(file)}, sent_length
        )

    def send_content(self, content, status=200, headers=None, sent_length=None):
        self.send_response(status)
        default_headers = {"Content-Length": len(content), "X-Repo-Commit": COMMIT_HASH}
        for name, value in (default_headers | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[:sent_length])

    def log_message(self, *arguments):
        pass


def _hash_file(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


def _patch_hub_endpoint(patch, url):
    """Point huggingface_hub at `url`. It reads its environment at import, so patch it too."""
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    patch.setattr("huggingface_hub.constants.ENDPOINT", url)
    patch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    patch.setattr(
        "huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False
    )
    patch.setattr("huggingface_hub.hf_api.api.endpoint", url)
    patch.setenv("HF_ENDPOINT", url)
    patch.setenv("NO_PROXY", "127.0.0.1")


@contextlib.contextmanager
def run_mock_hub(cache_directory):
    """Yield a `MockHubServer` that replaces the real hub, with `cache_directory` as the cache."""
    with MockHubServer() as hub, pytest.MonkeyPatch.context() as patch:
        _patch_hub_endpoint(patch, hub.url)
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache_directory))
        patch.setenv("HF_HUB_CACHE", str(cache_directory))
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


@contextlib.contextmanager
def simulate_offline_hub():
    """Point huggingface_hub at a loopback port that is bound here but refuses connections."""
    with socket.socket() as unlistened_socket, pytest.MonkeyPatch.context() as patch:
        unlistened_socket.bind(("127.0.0.1", 0))
        _patch_hub_endpoint(patch, f"http://127.0.0.1:{unlistened_socket.getsockname()[1]}")
        yield
