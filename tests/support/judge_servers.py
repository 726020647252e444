"""OpenAI-compatible servers on loopback: a mock, and `transformers serve`.

Example:
    with MockJudgeServer(build_characters_response("Batman")) as server:
        write_endpoint_profile("test", url=server.url, model="any")
"""

import base64
import contextlib
import io
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from copyward.core.judges import vision_probe
from copyward.core.storage.files import get_config_directory


def write_endpoint_profile(
    name: str, *, copyward_home: Path | None = None, **settings: Any
) -> Path:
    """Add or replace one profile in `endpoints.toml`, and return the file's path."""
    path = (copyward_home or get_config_directory()) / "endpoints.toml"
    profiles = msgspec.toml.decode(path.read_bytes())["endpoint"] if path.exists() else {}
    path.write_bytes(msgspec.toml.encode({"version": 1, "endpoint": {**profiles, name: settings}}))
    return path


@dataclass
class RecordedRequest:
    """A chat completion request that `MockJudgeServer` received."""

    path: str
    headers: dict[str, str]
    """The HTTP headers, by lowercase name."""
    body: dict[str, Any]

    @property
    def text(self) -> str:
        content = self.body["messages"][0]["content"]
        return content if isinstance(content, str) else content[1]["text"]

    @property
    def image_bytes(self) -> bytes:
        url = self.body["messages"][0]["content"][0]["image_url"]["url"]
        return base64.b64decode(url.partition(",")[2])

    @property
    def image(self) -> Image.Image:
        return Image.open(io.BytesIO(self.image_bytes))

    @property
    def is_probe(self) -> bool:
        return self.text == vision_probe.PROBE_PROMPT


@dataclass
class MockResponse:
    """An HTTP response for `MockJudgeServer` to send."""

    body: bytes = b""
    status_code: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    reason: str | None = None
    is_endless: bool = False
    """Whether to send a space every 20 ms until the client disconnects."""


def build_completion_response(
    content: Any, finish_reason: str = "stop", **fields: Any
) -> MockResponse:
    """Return a chat completion whose message has `content` and the additional `fields`."""
    message = {"role": "assistant", "content": content, **fields}
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    return MockResponse(json.dumps({"choices": [choice]}).encode())


def build_characters_response(*names: str) -> MockResponse:
    """Return a chat completion whose content is the JSON list of character `names`."""
    return build_completion_response(json.dumps({"characters": names}))


def build_error_response(status_code: int, message: str = "failed") -> MockResponse:
    """Return an OpenAI-style error response that asks for a retry delay of 1 ms."""
    body = json.dumps({"error": {"message": message}}).encode()
    return MockResponse(body, status_code, {"retry-after-ms": "1"})


ENDLESS_RESPONSE = MockResponse(is_endless=True)


def read_probe_number(image: Image.Image) -> str:
    """Return the number in a vision probe image, by template matching each digit."""
    pixels = np.asarray(image.convert("RGB"), dtype=int)

    def compute_pixel_difference(number: str) -> int:
        return np.abs(np.asarray(vision_probe.draw_number(number)) - pixels).sum()

    number = ""
    for _ in range(vision_probe.DIGIT_COUNT):
        number = min((f"{number}{digit}" for digit in range(10)), key=compute_pixel_difference)
    return number


class MockJudgeServer:
    """A context manager that serves chat completions and records the requests.

    Args:
        responder: A response, or a function from request to response. Tests may reassign it.
        passes_vision_probe: Whether to answer vision probes correctly instead of passing them to
            `responder`.
    """

    def __init__(
        self,
        responder: MockResponse | Callable[[RecordedRequest], MockResponse],
        *,
        passes_vision_probe: bool = True,
    ) -> None:
        self.responder = responder
        self.passes_vision_probe = passes_vision_probe
        self.requests: list[RecordedRequest] = []
        self.disconnect_semaphore = threading.Semaphore(0)
        """Released each time a client disconnects from an endless response."""
        self._closed_event = threading.Event()
        handle_request = self._handle_request

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                handle_request(self)

            def log_message(self, *arguments: Any) -> None:
                pass

        self._http_server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._http_server.server_port}/v1"

    @property
    def judge_requests(self) -> list[RecordedRequest]:
        """The recorded requests other than vision probes."""
        return [request for request in self.requests if not request.is_probe]

    def __enter__(self) -> "MockJudgeServer":
        threading.Thread(target=self._http_server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed_event.set()
        self._http_server.shutdown()
        self._http_server.server_close()

    def _handle_request(self, handler: BaseHTTPRequestHandler) -> None:
        body = json.loads(handler.rfile.read(int(handler.headers["content-length"])))
        headers = {name.lower(): value for name, value in handler.headers.items()}
        request = RecordedRequest(handler.path, headers, body)
        self.requests.append(request)
        if request.is_probe and self.passes_vision_probe:
            response = build_completion_response(read_probe_number(request.image))
        else:
            response = self.responder(request) if callable(self.responder) else self.responder
        try:
            handler.send_response(response.status_code, response.reason)
            for name, value in {"content-type": "application/json", **response.headers}.items():
                handler.send_header(name, value)
            handler.end_headers()
            handler.wfile.write(response.body)
            while response.is_endless and not self._closed_event.wait(0.02):
                handler.wfile.write(b" ")
        except OSError:
            self.disconnect_semaphore.release()


@contextlib.contextmanager
def run_transformers_server(model_directory: Path, log_path: Path) -> Iterator[str]:
    """Run `transformers serve` for `model_directory`, and yield its base URL."""
    with socket.create_server(("127.0.0.1", 0)) as reserved_socket:
        port = reserved_socket.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(model_directory)]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with (
        log_path.open("wb") as log_file,
        subprocess.Popen(command, stdout=log_file, stderr=log_file, env=environment) as process,
    ):
        try:
            deadline = time.monotonic() + 300
            while not _is_listening(port):
                assert process.poll() is None, log_path.read_text(errors="replace")
                assert time.monotonic() < deadline, log_path.read_text(errors="replace")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def _is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
