"""Builds the Copyward tab under Gradio 3 or 4, without importing the host."""

from pathlib import Path
from typing import Any

import gradio as gr

from ..client import WorkerClient
from ..host import Host
from . import forms

SEND_BUTTONS = {
    "check": ("🔍", "Send the image to Copyward's Check."),
    "score": ("⚖️", "Send the image to Copyward's Score."),
    "protect": ("🛡️", "Send the image to Copyward's Protect."),
}
_ASSET_DIRECTORY = Path(__file__).parent


def build_tab(host: Host, worker: WorkerClient) -> Any:
    """Return the tab as a `gr.Blocks` with one sub-tab for each panel."""
    with gr.Blocks(analytics_enabled=False) as tab:
        gr.HTML(
            f"<style>{(_ASSET_DIRECTORY / 'style.css').read_text()}</style>",
            elem_id="copyward_style",
        )
        with gr.Tabs(elem_id="copyward_panels"):
            for title, build_panel in forms.PANEL_BUILDERS.items():
                with gr.Tab(title, elem_id=f"copyward_{title.lower()}"):
                    build_panel(host, worker)
    for block in tab.blocks.values():  # the host saves values by label, and these labels repeat
        block.do_not_save_to_config = True
    return tab


def build_send_javascript(tab: str, panel_name: str) -> str:
    """Return JavaScript that uploads the selected image of the host's `tab` to a panel."""
    return f"() => {{ ({(_ASSET_DIRECTORY / 'send.js').read_text()})('{tab}', '{panel_name}') }}"
