"""A client for ComfyUI's HTTP API and websocket events."""

import io
import json
import uuid
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import requests
import safetensors.torch
import websocket
from PIL import Image

from copyward.tests.support.comfy.graph import Graph

# Long enough for a node that downloads its model on first use.
WEBSOCKET_TIMEOUT_SECONDS = 300
PREVIEW_EVENT = (1).to_bytes(4, "big")
PREVIEW_HEADER_BYTES = 8


class InvalidGraphError(Exception):
    """The server rejected the graph, or some of its output nodes."""


@dataclass(frozen=True)
class NodeError:
    """The fields of an `execution_error` event."""

    node_id: str
    node_type: str
    type: str
    message: str
    traceback: str = field(repr=False)


@dataclass
class ExecutionResult:
    """The history, events and previews of one run. A `node` argument is a `Node` or its id."""

    base_directory: Path
    history: dict = field(repr=False)
    events: list = field(repr=False)
    previews: list = field(default_factory=list, repr=False)

    def get_events(self, event_type):
        """Return the payload of each event of this type, in order."""
        return [data for name, data in self.events if name == event_type]

    @property
    def error(self):
        """The first `NodeError`, or None."""
        for data in self.get_events("execution_error"):
            return NodeError(
                data["node_id"],
                data["node_type"],
                data["exception_type"],
                data["exception_message"].strip(),
                "".join(data["traceback"]),
            )
        return None

    @property
    def is_interrupted(self):
        return bool(self.get_events("execution_interrupted"))

    @property
    def cached_node_ids(self):
        return {node for data in self.get_events("execution_cached") for node in data["nodes"]}

    @property
    def progress_events(self):
        """Dictionaries with `node`, `value` and `max`."""
        return self.get_events("progress")

    @property
    def ui_outputs(self):
        return self.history["outputs"]

    @property
    def refusals(self):
        """The report of each node that released nothing, by node id, as /history has it."""
        return {
            node_id: "\n".join(output["text"])
            for node_id, output in self.ui_outputs.items()
            if set(output.get("copyward_status", ())) == {"refused"}
        }

    def get_refusal(self):
        """Return the report of the only node that refused, in a run that has no error."""
        assert self.error is None, f"{self.error}\n{self.error.traceback}"
        [report] = self.refusals.values()
        return report

    def load_images(self, node):
        """Return the PIL images that `node` saved."""
        return [
            Image.open(io.BytesIO(path.read_bytes()))
            for path in self._get_output_paths(node, "images")
        ]

    def load_latent(self, node):
        """Return the tensor that the SaveLatent `node` saved."""
        [path] = self._get_output_paths(node, "latents")
        return safetensors.torch.load(path.read_bytes())["latent_tensor"]

    def _get_output_paths(self, node, output_key):
        if str(node) not in self.ui_outputs:
            cause = f"{self.error}\n{self.error.traceback}" if self.error else self.refusals
            raise AssertionError(f"Node {node} has no output: {cause}")
        files = self.ui_outputs[str(node)][output_key]
        return [
            self.base_directory / file["type"] / file["subfolder"] / file["filename"]
            for file in files
        ]


class ComfyClient:
    """A client of one test server, with the paths of its directories."""

    def __init__(self, address, base_directory, copyward_home, log_path):
        self.address = address
        self.url = f"http://{address}"
        self.base_directory = base_directory
        self.input_directory = base_directory / "input"
        self.output_directory = base_directory / "output"
        self.copyward_home = copyward_home
        self.log_path = log_path

    def get(self, path):
        response = requests.get(self.url + path, timeout=60)
        response.raise_for_status()
        return response

    def post(self, path, **kwargs):
        response = requests.post(self.url + path, timeout=60, **kwargs)
        response.raise_for_status()
        return response

    def get_object_info(self):
        return self.get("/object_info").json()

    def configure_memory(self, **changes):
        """Apply `changes` (see memory_route.py), and return each loaded model's device types."""
        return self.post("/test/memory", json=changes).json()

    def get_memory_usage(self, collect_garbage=False):
        """Return the server's `networks` (class names), `objects`, `tensors` and `resident_mb`."""
        query = "?collect_garbage" if collect_garbage else ""
        return self.get("/test/memory_usage" + query).json()

    def unload_models(self):
        """Run the Unload Models and Execution Cache command, and wait until it takes effect."""
        self.post("/api/free", json={"unload_models": True, "free_memory": True})
        graph = Graph()
        graph.add_node("PreviewAny", source=graph.add_node("PrimitiveInt", value=0)[0])
        for _ in range(2):  # ComfyUI frees memory between two runs
            self.run_graph(graph)

    def upload_image(self, image):
        """Upload `image` under a unique name, and return that name for LoadImage."""
        buffer = io.BytesIO()
        image.save(buffer, "PNG")
        files = {"image": (f"{uuid.uuid4().hex}.png", buffer.getvalue())}
        return self.post("/upload/image", files=files).json()["name"]

    def fill_defaults(self, graph):
        """Return a `Graph` with its default widget values filled in, or a plain dict unchanged."""
        if not isinstance(graph, Graph):
            return graph
        object_info = {}
        for class_type in {node["class_type"] for node in graph.values()}:
            object_info |= self.get(f"/object_info/{class_type}").json()
        return graph.apply_defaults(object_info)

    def run_graph(self, graph, interrupt=False):
        """Queue `graph` and return its `ExecutionResult`.

        With `interrupt`, cancel the run at its first progress event.
        """
        client_id = uuid.uuid4().hex
        url = f"ws://{self.address}/ws?clientId={client_id}"
        events, previews = [], []
        with closing(websocket.create_connection(url, WEBSOCKET_TIMEOUT_SECONDS)) as socket:
            socket.recv()  # the initial status message, sent once the client is registered
            prompt_id = self._queue_graph(graph, client_id)
            # The only event that is sent after the history has been written.
            final_event = ("executing", {"node": None, "prompt_id": prompt_id})
            while final_event not in events[-1:]:
                message = socket.recv()
                if isinstance(message, bytes):
                    if message.startswith(PREVIEW_EVENT):
                        previews.append(Image.open(io.BytesIO(message[PREVIEW_HEADER_BYTES:])))
                    continue
                event = json.loads(message)
                events.append((event["type"], event["data"]))
                if interrupt and event["type"] == "progress":
                    self.post("/interrupt", json={"prompt_id": prompt_id})
                    interrupt = False
        return ExecutionResult(self.base_directory, self.get_history(prompt_id), events, previews)

    def get_history(self, prompt_id):
        """Return the history entry of `prompt_id`, or None if the run has not ended."""
        return self.get(f"/history/{prompt_id}").json().get(prompt_id)

    def _queue_graph(self, graph, client_id):
        request = {"prompt": self.fill_defaults(graph), "client_id": client_id}
        response = requests.post(f"{self.url}/prompt", json=request, timeout=60)
        if not response.ok or response.json()["node_errors"]:
            raise InvalidGraphError(response.text)
        return response.json()["prompt_id"]
