"""The layout and event handling shared by all panels: form, buttons, progress and results."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any

import gradio as gr
from PIL import Image, ImageOps

from ...core.errors import CopywardError
from ..client import WorkerClient
from ..host import Host
from ..messages import ImageInputs, ResultRow, WorkerRequest
from . import markup
from .background_task import BackgroundTask, ContextManagerFactory

FormValues = dict[str, Any]
_REFRESH_INTERVAL_SECONDS = 0.5
# Resend the results only after the row count grows by this fraction, so total traffic is linear.
_RESEND_GROWTH_FRACTION = 0.2
_SEND_BUTTON_LABELS = {
    "img2img": "Send to img2img",
    "inpaint": "Send to inpaint",
    "extras": "Send to extras",
}


class Panel:
    """One sub-tab. Add controls to `inputs` inside `form_column`, then call `add_action_button`."""

    def __init__(
        self,
        name: str,
        host: Host,
        worker: WorkerClient,
        description: str,
        gallery_columns: int = 0,
    ) -> None:
        self._name, self._host, self._worker = name, host, worker
        self.inputs: FormValues = {}
        self._running_tasks: list[BackgroundTask] = []
        gr.HTML(f"<p>{description}</p>", elem_classes="copyward-about")
        with gr.Row(equal_height=False):
            self.form_column = gr.Column(scale=2, variant="compact")
            self.results_column = gr.Column(scale=3)
        with self.results_column:
            self._button_row = gr.Row()
            status = gr.HTML(elem_id=f"copyward_{name}_status", elem_classes="copyward-status")
            gallery = self._build_gallery(gallery_columns) if gallery_columns else []
            self._outputs = [status, gr.HTML(elem_id=f"copyward_{name}_results"), *gallery]

    def add_image_inputs(self) -> None:
        """Add the upload and directory controls that `read_image_inputs` reads."""
        self.inputs["uploads"] = gr.File(
            label="Images",
            file_count="multiple",
            elem_id=f"copyward_{self._name}_files",
            elem_classes="copyward-files",
        )
        self.inputs["directory"] = gr.Textbox(
            label="Or a directory", info="On the computer that runs the WebUI.", max_lines=1
        )

    def add_action_button(
        self,
        label: str,
        build_request: Callable[[FormValues], WorkerRequest[None]],
        verdict_labels: markup.VerdictLabels | None = None,
        context_factory: ContextManagerFactory | None = None,
        variant: str = "primary",
    ) -> Any:
        """Add a button that runs a worker request, and return its Gradio click event.

        Args:
            label: The button's text.
            build_request: Builds the request from the values of `inputs`. A `CopywardError` is
                shown in the panel.
            verdict_labels: Display labels of the verdicts.
            context_factory: Creates the context in which the request runs. Defaults to the host's
                queue lock.
            variant: The Gradio button variant.
        """

        def stream_updates(*values: Any) -> Iterator[list[Any]]:
            try:
                request = build_request(dict(zip(self.inputs, values, strict=True)))
            except CopywardError as error:
                yield [markup.render_error(str(error)), "", [], [], None][: len(self._outputs)]
            else:
                yield from self._iter_updates(
                    self._get_or_start_task(request, context_factory or self._host.get_queue_lock),
                    verdict_labels or {},
                )

        def get_final_update(*values: Any) -> list[Any]:
            return [*stream_updates(*values)][-1]

        with self._button_row:
            button = gr.Button(label, variant=variant)
        # preprocess=False, because Gradio 3 would copy any file path that a client sends.
        return button.click(
            stream_updates if self._host.can_stream else get_final_update,
            list(self.inputs.values()),
            self._outputs,
            preprocess=False,
            show_progress="hidden",
        )

    def add_cancel_button(self) -> None:
        """Add a button that cancels all running tasks of this panel."""

        def cancel_tasks() -> None:
            for task in self._running_tasks:
                task.request_cancellation()

        with self._button_row:
            gr.Button("Cancel").click(cancel_tasks, queue=False)

    def _get_or_start_task(
        self, request: WorkerRequest[None], context_factory: ContextManagerFactory
    ) -> BackgroundTask:
        """Start a task, or return the running one with an equal request, as after a page reload."""
        self._running_tasks = [
            task for task in self._running_tasks if not task.finished_event.is_set()
        ]
        for task in self._running_tasks:
            if task.request == request and not task.is_cancelled:
                return task
        self._running_tasks.append(
            task := BackgroundTask(request, self._worker, context_factory, len(self._outputs) > 2)
        )
        return task

    def _iter_updates(
        self, task: BackgroundTask, verdict_labels: markup.VerdictLabels
    ) -> Iterator[list[Any]]:
        """Yield values for the output components until `task` finishes."""
        sent_row_count = -1
        while True:
            is_finished = task.finished_event.is_set()
            updates = [
                markup.render_status(task, verdict_labels),
                *[gr.update() for _ in self._outputs[1:]],
            ]
            if is_finished or len(task.rows) > sent_row_count * (1 + _RESEND_GROWTH_FRACTION):
                sent_row_count = len(task.rows)
                entries = sorted(
                    task.gallery_entries, key=lambda entry: markup.get_sort_priority(entry[1])
                )
                gallery = [(path, _format_caption(row, verdict_labels)) for path, row in entries]
                image_paths = [row.file_path for _, row in entries]
                first_image = _load_image(image_paths[0]) if image_paths and is_finished else None
                updates[1:] = (
                    markup.render_results(task.rows, verdict_labels),
                    gallery,
                    image_paths,
                    first_image,
                )
            yield updates[: len(self._outputs)]
            if is_finished:
                return
            task.finished_event.wait(_REFRESH_INTERVAL_SECONDS)

    def _build_gallery(self, column_count: int) -> list[Any]:
        """Build the gallery and its send buttons. Return it with its path and selection states."""
        gallery = gr.Gallery(
            show_label=False,
            columns=column_count,
            height=440,
            object_fit="contain",
            interactive=False,
            elem_id=f"copyward_{self._name}_gallery",
        )
        image_paths, selected_image = gr.State([]), gr.State()

        def select_image(paths: list[str], event: gr.SelectData) -> Image.Image | None:
            return _load_image(paths[event.index]) if 0 <= event.index < len(paths) else None

        gallery.select(select_image, image_paths, selected_image, show_progress="hidden")
        with gr.Row():
            for tab, label in _SEND_BUTTON_LABELS.items():
                self._host.bind_send_button(tab, gr.Button(label, size="sm"), selected_image)
        return [gallery, image_paths, selected_image]


def read_image_inputs(values: FormValues) -> ImageInputs:
    """Return the uploads and the directory from a form's raw values.

    Raises:
        CopywardError: An upload is not a file in Gradio's temporary directory.
    """
    upload_directory = Path(
        os.environ.get("GRADIO_TEMP_DIR") or Path(tempfile.gettempdir(), "gradio")
    )
    uploads = [
        str(file_data.get("path") or file_data.get("name")) for file_data in values["uploads"] or ()
    ]
    for upload in map(Path, uploads):
        if not (
            # Compare lexically first, as `PathSandbox` does. Only Gradio 4 resolves the directory.
            any(map(upload.is_relative_to, (upload_directory, upload_directory.resolve())))
            and upload.resolve().is_relative_to(upload_directory.resolve())
            and upload.is_file()
        ):
            raise CopywardError(f"{upload.name} was not uploaded. Upload it again.")
    return ImageInputs(uploads, [str(values["directory"] or "")])


def _format_caption(row: ResultRow, verdict_labels: markup.VerdictLabels) -> str:
    return f"{markup.get_verdict_label(row, verdict_labels)}: {PurePath(row.input).name}"


def _load_image(path: str) -> Image.Image | None:
    """Load the original image, not its annotated preview. Return None if it is unreadable."""
    with contextlib.suppress(OSError, Image.DecompressionBombError), Image.open(path) as image:
        return ImageOps.exif_transpose(image)
    return None
