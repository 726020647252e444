"""Defines each panel's form, and the worker request that it builds from the form's values."""

import contextlib
from collections.abc import Iterator

import gradio as gr

from ...core.errors import CopywardError
from ...core.options import CheckOptions, PaperOptions, ProtectOptions, ScoreOptions, TrainOptions
from ..client import WorkerClient
from ..generation_options import parse_options
from ..host import Host
from ..messages import (
    AddCharacterRequest,
    AllowlistDesignsRequest,
    CheckFilesRequest,
    ListCharactersRequest,
    ProbeEndpointsRequest,
    ProtectFilesRequest,
    ScoreFilesRequest,
    TrainRequest,
)
from . import markup
from .controls import build_controls, get_remaining_option_names
from .panel import FormValues, Panel, read_image_inputs

_RESUME_HINT = "If you cancel, the next run resumes from there."
_CHARACTER_FIELDS = {
    "name": ("Name", "Prompts with this name are refused."),
    "aliases": ("Other names", "Separated by commas."),
    "description": ("Description", "What the character looks like."),
    "keywords": ("Traits", "Visual traits to steer away from, separated by commas."),
    "owner": ("Owner", "Who holds the rights."),
    "franchise": ("Franchise", "The series that it belongs to."),
}


def _build_check_panel(host: Host, worker: WorkerClient) -> None:
    description = "Do your images show a protected character? A screening aid, not legal advice."
    panel = Panel("check", host, worker, description, gallery_columns=4)
    with panel.form_column:
        panel.add_image_inputs()
        panel.inputs |= build_controls(CheckOptions, "characters", controls_per_row=1)
        with gr.Accordion("More options", open=False):
            option_names = "policy", "threshold", "references", "judge", "endpoint"
            panel.inputs |= build_controls(CheckOptions, *option_names, controls_per_row=1)
    panel.add_action_button(
        "Check",
        lambda values: CheckFilesRequest(
            read_image_inputs(values), parse_options(CheckOptions, values), with_previews=True
        ),
    )
    panel.add_cancel_button()


def _build_score_panel(host: Host, worker: WorkerClient) -> None:
    description = (
        "Which of your reference images does an image come closest to, and does it copy one?"
    )
    panel = Panel("score", host, worker, description, gallery_columns=1)
    with panel.form_column:
        panel.add_image_inputs()
        panel.inputs |= build_controls(CheckOptions, "references")
        with gr.Accordion("More options", open=False):
            panel.inputs |= build_controls(CheckOptions, "policy", "threshold", controls_per_row=1)
            panel.inputs |= build_controls(ScoreOptions, controls_per_row=1)
    panel.add_action_button(
        "Score",
        lambda values: ScoreFilesRequest(
            read_image_inputs(values),
            parse_options(CheckOptions, values),
            parse_options(ScoreOptions, values),
            with_previews=True,
        ),
    )
    panel.add_cancel_button()


def _build_protect_panel(host: Host, worker: WorkerClient) -> None:
    description = f"Make copies of your images that image classifiers misread. {_RESUME_HINT}"
    panel = Panel("protect", host, worker, description, gallery_columns=3)
    with panel.form_column:
        panel.add_image_inputs()
        panel.inputs["out"] = gr.Textbox(
            label="Save in",
            placeholder=f"{host.output_directory_name}/copyward/protected",
            max_lines=1,
        )
        panel.inputs |= build_controls(ProtectOptions, "strength")
        with gr.Accordion("More options", open=False):
            panel.inputs["leave_alone"] = gr.Textbox(
                label="Leave alone",
                info="A mask, white where nothing may change. Or a directory of masks, each "
                "named like its image.",
                max_lines=1,
            )
            panel.inputs["png"] = gr.Checkbox(label="Save JPEG images as PNG too")
            panel.inputs |= build_controls(
                ProtectOptions,
                *get_remaining_option_names(ProtectOptions, "strength"),
                controls_per_row=1,
            )
            panel.inputs |= build_controls(PaperOptions, controls_per_row=1)

    def build_request(values: FormValues) -> ProtectFilesRequest:
        options = parse_options(ProtectOptions, values), parse_options(PaperOptions, values)
        return ProtectFilesRequest(
            read_image_inputs(values),
            *options,
            values["out"],
            values["leave_alone"],
            bool(values["png"]),
        )

    panel.add_action_button(
        "Protect", build_request, {"clear": "protected", "undetermined": "not done"}
    )
    panel.add_cancel_button()


def _build_train_panel(host: Host, worker: WorkerClient) -> None:
    description = (
        "Train a LoRA that keeps the selected checkpoint (SD 1.5 or SDXL) away from some works or "
        "a character. "
        f"Generation is paused during training. {_RESUME_HINT}"
    )
    panel = Panel("train", host, worker, description)
    basic_option_names = "character", "name", "subject", "method", "iterations", "distance"
    with panel.form_column:
        panel.inputs["forget_images_path"] = gr.Textbox(
            label="Works",
            info="A directory of images that the model must not reproduce. Captions are optional.",
            max_lines=1,
        )
        panel.inputs["lora_name"] = gr.Textbox(
            "stay-away", label="Save as", info="The LoRA's name.", max_lines=1
        )
        panel.inputs |= build_controls(TrainOptions, *basic_option_names, controls_per_row=1)
        with gr.Accordion("More options", open=False):
            panel.inputs["forget_prompts"] = gr.Textbox(
                label="Prompts",
                info="Additional prompts that reproduce the training images, one per line.",
                lines=2,
            )
            panel.inputs["retain_prompts"] = gr.Textbox(
                label="Other prompts",
                info="Prompts whose images must not change, one per line. Empty: a built-in list.",
                lines=2,
            )
            panel.inputs |= build_controls(
                TrainOptions,
                *get_remaining_option_names(TrainOptions, *basic_option_names),
                controls_per_row=1,
            )

    def build_request(values: FormValues) -> TrainRequest:
        if not (checkpoint_path := host.checkpoint_path):
            raise CopywardError("No checkpoint is selected. Select one at the top of the page.")
        text_fields = {
            key: str(values[key] or "")
            for key in ("lora_name", "forget_images_path", "forget_prompts", "retain_prompts")
        }
        options = parse_options(TrainOptions, values)
        return TrainRequest(
            checkpoint_path,
            host.lora_directory,
            **text_fields,
            options=options,
            clip_skip=host.clip_skip,
        )

    @contextlib.contextmanager
    def acquire_gpu() -> Iterator[None]:
        with host.get_queue_lock(), host.offload_checkpoint():
            yield

    verdict_labels = {"clear": "trained", "flagged": "trained, but still close"}
    panel.add_action_button("Train", build_request, verdict_labels, acquire_gpu)
    panel.add_cancel_button()


def _build_characters_panel(host: Host, worker: WorkerClient) -> None:
    description = (
        "Guard someone new, from a name, a description or 3 to 10 images. "
        "Or mark wrongly flagged images as your own design, so that images like them pass."
    )
    panel = Panel("characters", host, worker, description)
    with panel.form_column:
        panel.add_image_inputs()
        for key, (label, info) in _CHARACTER_FIELDS.items():
            panel.inputs[key] = gr.Textbox(label=label, info=info, max_lines=1)
        panel.inputs["category"] = gr.Radio(
            ["character", "artist", "person"],
            value="character",
            label="Category",
            info="Artists and people are matched by name only.",
        )
    with panel.results_column:
        search_box = gr.Textbox(
            label="Catalog", placeholder="A name, franchise or owner, then Enter", max_lines=1
        )
        catalog_table = gr.HTML(elem_id="copyward_catalog")

    def search_catalog(query: str) -> str:
        try:
            return markup.render_characters(worker.send_request(ListCharactersRequest(query)))
        except CopywardError as error:
            return f"<div class='copyward-status'>{markup.render_error(str(error))}</div>"

    def build_request(values: FormValues) -> AddCharacterRequest:
        details = {key: str(values[key] or "") for key in (*_CHARACTER_FIELDS, "category")}
        return AddCharacterRequest(details, read_image_inputs(values))

    no_lock = contextlib.nullcontext  # these requests do not wait in the host's queue
    add_event = panel.add_action_button("Add character", build_request, {"clear": "added"}, no_lock)
    verdict_labels = {"clear": "marked", "undetermined": "not marked"}
    panel.add_action_button(
        "Mark as my own design",
        lambda values: AllowlistDesignsRequest(read_image_inputs(values)),
        verdict_labels,
        no_lock,
        "secondary",
    )
    for event in (add_event.then, search_box.submit, gr.context.Context.block.select):
        event(search_catalog, search_box, catalog_table, show_progress="hidden")


def _build_endpoints_panel(host: Host, worker: WorkerClient) -> None:
    description = (
        "Test a profile from your endpoints.toml. It is sent only an image of a random number. "
        "Addresses and keys stay in that file, outside the WebUI."
    )
    panel = Panel("endpoints", host, worker, description)
    with panel.form_column:
        panel.inputs["name"] = gr.Textbox(label="Profile", info="Empty: all profiles.", max_lines=1)
    verdict_labels = {"clear": "working", "undetermined": "not working"}
    panel.add_action_button(
        "Test", lambda values: ProbeEndpointsRequest(str(values["name"] or "")), verdict_labels
    )
    panel.add_cancel_button()


PANEL_BUILDERS = {
    "Check": _build_check_panel,
    "Score": _build_score_panel,
    "Protect": _build_protect_panel,
    "Train": _build_train_panel,
    "Characters": _build_characters_panel,
    "Endpoints": _build_endpoints_panel,
}
