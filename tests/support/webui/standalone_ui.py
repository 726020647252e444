"""Serves the tab and the API without a WebUI, in an environment with little more than Gradio."""

import contextlib
import json
import os
import threading
from pathlib import Path

import gradio as gr
from fastapi import Depends, HTTPException
from fastapi.security import HTTPBasic

from copyward.extension.api import add_routes
from copyward.extension.client import WorkerClient
from copyward.extension.messages import WorkerConfig
from copyward.extension.ui import build_tab


class StandaloneHost:
    can_stream = True
    output_directory_name = "outputs"
    clip_skip = 1

    def __init__(self, data_directory, checkpoint_path):
        self.lora_directory = str(data_directory / "models" / "Lora")
        self.checkpoint_path, self._queue_lock = checkpoint_path, threading.Lock()

    def get_queue_lock(self):
        return self._queue_lock

    def offload_checkpoint(self):
        return contextlib.nullcontext()

    def bind_send_button(self, tab, button, image_component):
        """Do nothing, since this host has no other tabs."""


def main():
    port, data_directory, checkpoint_path, python, credentials = json.loads(
        os.environ["STANDALONE_UI_CONFIG"]
    )
    host = StandaloneHost(Path(data_directory), checkpoint_path)
    worker = WorkerClient(
        WorkerConfig(
            "cpu", data_directory, str(Path(data_directory, "outputs")), bool(credentials)
        ),
        python_executable=python,
    )
    tab = build_tab(host, worker)
    with gr.Blocks() as page, gr.Tabs(elem_id="tabs"), gr.Tab("Copyward"):
        tab.render()
    app, _, _ = page.queue().launch(server_port=port, prevent_thread_lock=True)

    def check_credentials(basic_credentials=Depends(HTTPBasic())):  # noqa: B008
        if [basic_credentials.username, basic_credentials.password] != credentials:
            raise HTTPException(401)

    dependencies = [Depends(check_credentials)] if credentials else []
    app.add_api_route(
        "/sdapi/v1/txt2img", lambda: None, methods=["POST"], dependencies=dependencies
    )
    add_routes(app, host, worker)
    app.add_api_route("/fake_extension/steps", lambda: 0)
    page.block_thread()
