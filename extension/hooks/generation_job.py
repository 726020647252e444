"""One generation job: filters every output path of the host, and retries flagged images."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from modules import errors, images, paths_internal, script_callbacks, scripts, shared
from modules.infotext_utils import quote
from PIL import Image

from ...core.errors import summarize_error
from ..client import DEFAULT_TASK_LABEL, WorkerClient
from ..generation_options import REASON_KEY, GenerationOptions
from ..messages import ReleaseDecision, SamplingAttempt
from . import forge_neo, results
from .generation_pass import GenerationPass, Placeholder, format_reason_line
from .guard_client import GenerationInterruptedError, GenerationItem, GuardClient
from .output_filter import OutputFilter
from .patching import wrap_function
from .placeholder import DERIVED_FROM_WITHHELD, INTERRUPTED
from .previews import LivePreviewController
from .retries import HostLoop, ProcessingSnapshot, restore_model_state
from .video import VideoGenerationPass, is_video_generation

_FONT_PATH = f"{paths_internal.modules_path}/Roboto-Regular.ttf"
_NOT_SAVED = None, None
_HOOKS_BYPASSED = ReleaseDecision.withheld_for(
    "Another extension took over the generation, so it could not be retried."
)


class GenerationJob:
    """State of one click of Generate or one API call, which may run the host's loop many times."""

    def __init__(self, worker: WorkerClient, options: GenerationOptions) -> None:
        self._worker = worker
        self._guard = GuardClient(worker, options, _report_host_progress)
        self._notes: list[str] = []
        self._output_filter = OutputFilter(self._check_untracked_image, _FONT_PATH)
        self._items: list[GenerationItem] = []
        self._is_tainted = False
        """Whether a script has received a placeholder, which it may composite into its output."""
        self._previews = LivePreviewController()
        self.current_pass: GenerationPass | None = None

    @contextlib.contextmanager
    def patch_host_outputs(self) -> Iterator[None]:
        """Route the host's saves, grids and live previews through the output filter."""
        forge_neo.create_temp_directory(shared.opts)
        with (
            self._worker.track_job(),
            self._previews.patch_host_previews(),
            wrap_function(images, "save_image", self._save_image),
            wrap_function(
                script_callbacks, "before_image_saved_callback", self._handle_before_image_saved
            ),
            wrap_function(images, "image_grid", self._create_grid),
            wrap_function(images, "draw_grid_annotations", self._draw_grid_annotations),
            wrap_function(images, "save_video", self._save_video)
            if hasattr(images, "save_video")
            else contextlib.nullcontext(),
        ):
            yield

    def generate_images(self, host_loop: HostLoop, p: Any) -> Any:
        """Run the host's loop, retry flagged images, and return the host's `Processed`.

        All first attempts run in the host's original batches, so clear images are bit-identical.
        """
        if self.current_pass:
            return self._run_inner_pass(host_loop, p, self.current_pass)
        snapshot = ProcessingSnapshot(p)
        is_grid_requested = not p.do_not_save_grid
        job_label = shared.state.job
        was_tainted, self._is_tainted = self._is_tainted, False
        pass_class = VideoGenerationPass if is_video_generation(p) else GenerationPass
        first_pass = pass_class(p, self._guard, self._output_filter, self._previews)
        processed = self._run_pass(first_pass, host_loop)
        p.do_not_save_grid = not is_grid_requested
        retry_item = partial(self._retry_item, host_loop, first_pass, snapshot)
        infotext_offset = 0
        for item, placeholder in first_pass.placeholders.items():
            if isinstance(item.state, SamplingAttempt):
                shifted_placeholder = placeholder._replace(
                    infotext_index=placeholder.infotext_index + infotext_offset
                )
                self._resolve_placeholder(processed, item, shifted_placeholder, retry_item)
                if item.is_released:  # a video's frames replace a single placeholder
                    infotext_offset += first_pass.rows_per_item - 1
        if first_pass.is_video:  # the page plays only one file, so use the last
            processed.video_path = max(first_pass.video_paths.items(), default=(0, None))[1]
        self._items += first_pass.items
        self._record_reasons(first_pass, job_label)
        if first_pass.placeholders and is_grid_requested and not first_pass.is_video:
            results.add_grid(p, processed, first_pass.output_image_count)
        self.filter_processed(processed)
        self._is_tainted = was_tainted or not all(item.is_released for item in first_pass.items)
        return processed

    def run_script(self, script: Callable[[], Any]) -> Any:
        """Run a script or an img2img batch, which may add images, and filter its `Processed`."""
        try:
            return (processed := script()) and self.filter_processed(processed)
        finally:
            self._is_tainted = False

    def filter_processed(self, processed: Any) -> Any:
        """Filter the images for the gallery or the API, and append the reasons to `comments`."""
        for name in ("images", "extra_images"):
            if output_images := getattr(processed, name, None):
                setattr(processed, name, list(map(self._filter_output, output_images)))
        new_notes = [note for note in dict.fromkeys(self._notes) if note not in processed.comments]
        processed.comments += "".join(f"{note}\n" for note in new_notes)
        return processed

    def get_refusal_reason(self, processed: Any) -> str:
        """Return the reasons if `processed` has no released image, else an empty string."""
        output_images = [image for image in processed.images if isinstance(image, Image.Image)]
        has_only_placeholders = output_images and all(
            map(self._output_filter.is_placeholder, output_images)
        )
        # If no item is released, `processed.images` may still hold ControlNet's detection maps.
        is_empty = has_only_placeholders or not any(item.is_released for item in self._items)
        return "\n".join(dict.fromkeys(self._notes)) if is_empty else ""

    def _run_pass(self, generation_pass: GenerationPass, host_loop: Callable[[Any], Any]) -> Any:
        self.current_pass = generation_pass
        try:
            return generation_pass.run_host_loop(host_loop)
        finally:
            self.current_pass = None

    def _run_inner_pass(self, host_loop: HostLoop, inner_p: Any, outer_pass: GenerationPass) -> Any:
        """Run a nested pass, checking only its prompts. The outer pass checks the final image."""

        def check_and_setup_conds(setup_conds: Callable[[], None]) -> None:
            outer_pass.check_inner_pass(inner_p)
            setup_conds()

        with wrap_function(inner_p, "setup_conds", check_and_setup_conds):
            return host_loop(inner_p)

    def _resolve_placeholder(
        self, processed: Any, item: GenerationItem, placeholder: Placeholder, retry_item: Any
    ) -> None:
        """Retry `item` until it has a decision, then replace its placeholder in `processed`."""
        retry_processed = None
        while isinstance(state := item.state, SamplingAttempt):
            retry_processed = retry_item(item, state)
        if item.is_released and retry_processed and retry_processed.images:
            frame_count = len(retry_processed.all_seeds)  # 1, or a video's frame count
            results.replace_placeholder(
                processed,
                placeholder,
                retry_processed.images[:frame_count],
                retry_processed.infotexts[:frame_count],
            )
            forge_neo.merge_pid_images(processed, retry_processed)
            results.merge_parameters(processed, placeholder.parameter_index, retry_processed)
            return
        # The first pass left the reason out, because a retry was still pending.
        reason_field = f"{REASON_KEY}: {quote(format_reason_line(state))}"
        infotext = f"{processed.infotexts[placeholder.infotext_index]}, {reason_field}"
        image = self._output_filter.create_placeholder(placeholder.image.size, state)
        results.replace_placeholder(processed, placeholder, [image], [infotext])

    def _retry_item(
        self,
        host_loop: HostLoop,
        first_pass: GenerationPass,
        snapshot: ProcessingSnapshot,
        item: GenerationItem,
        attempt: SamplingAttempt,
    ) -> Any:
        """Sample `item` alone with `attempt`. Return its `Processed`, or None on failure."""
        p, state = first_pass.p, shared.state
        if state.interrupted or state.stopping_generation:
            item.state = INTERRUPTED
            return None
        state.job_count += 2 if getattr(p, "enable_hr", False) else 1
        retry_processed = None
        try:
            retry_pass = type(first_pass)(p, self._guard, self._output_filter, self._previews, item)
            with (
                results.patch_filename_numbers(p, item.index),
                snapshot.restore_for_retry(item, attempt, retry_pass.rows_per_item),
            ):
                scripts.ScriptRunner.before_process(p.scripts, p)
                restore_model_state(p)
                retry_processed = self._run_pass(retry_pass, host_loop.run_retry)
            first_pass.video_paths |= retry_pass.video_paths
        except Exception as error:  # a failed retry must not discard the finished images
            errors.report("Copyward could not sample an image again", exc_info=True)
            item.state = ReleaseDecision.withheld_for(
                f"Sampling it again failed ({summarize_error(error)})."
            )
        if item.state is attempt:
            is_stopped = state.interrupted or state.stopping_generation
            item.state = INTERRUPTED if is_stopped else _HOOKS_BYPASSED
        return retry_processed

    def _record_reasons(self, generation_pass: GenerationPass, job_label: str) -> None:
        # In an img2img batch, the host sets `shared.state.job` to "2 out of 3".
        file_label = f", {job_label}" if " out of " in job_label else ""
        noun = "video" if generation_pass.is_video else "image"
        for item in generation_pass.items:
            if isinstance(item.state, ReleaseDecision) and item.state.reason:
                position = item.index // generation_pass.rows_per_item + 1
                item_label = f", {noun} {position}" if len(generation_pass.items) > 1 else ""
                self._add_note(f"Copyward{file_label}{item_label}: {item.state.reason}")

    def _add_note(self, note: str) -> None:
        self._notes.append(note)
        print(note, file=sys.stderr)  # ControlNet's batches drop `processed.comments`

    def _check_untracked_image(self, image: Image.Image) -> ReleaseDecision:
        """Check an image that no guard loop has checked, because a script added or changed it."""
        decision = DERIVED_FROM_WITHHELD if self._is_tainted else self._guard.check_image(image)
        if not decision.is_released:
            reason = decision.cause or decision.reason
            self._add_note(f"Copyward withheld an image that a script added or changed. {reason}")
        return decision

    def _filter_output(self, output: Any) -> Any:
        if isinstance(output, np.ndarray):  # Forge's extra images
            image = Image.fromarray(output.astype(np.uint8))
            filtered_image = self._output_filter.filter_image(image)
            return output if filtered_image is image else filtered_image
        return (
            self._output_filter.filter_image(output) if isinstance(output, Image.Image) else output
        )

    def _save_image(self, save: Any, image: Image.Image, *args: Any, **kwargs: Any) -> Any:
        """Wrap `images.save_image`: save released images, and defer unchecked ones in a pass."""

        def save_if_released(candidate: Image.Image) -> Any:
            is_released = self._output_filter.get_decision(candidate).is_released
            if is_released and not self._output_filter.is_placeholder(candidate):
                return save(candidate, *args, **kwargs)
            return _NOT_SAVED

        if not self.current_pass or self._output_filter.has_decision(image):
            return save_if_released(image)
        seed = args[2] if len(args) > 2 else kwargs.get("seed")
        self.current_pass.defer_save(seed, image, partial(save_if_released, image.copy()))
        return _NOT_SAVED

    def _save_video(self, save: Any, p: Any, frames: Any, *args: Any, **kwargs: Any) -> Any:
        is_released = all(
            self._output_filter.get_decision(Image.fromarray(frame)).is_released for frame in frames
        )
        return save(p, frames, *args, **kwargs) if is_released else None

    def _handle_before_image_saved(self, run_callbacks: Any, params: Any) -> None:
        """Filter the image after the other scripts' `before_image_saved` callbacks have run."""
        run_callbacks(params)
        params.image = self._output_filter.filter_image(params.image)

    def _create_grid(self, image_grid: Any, imgs: Any, *args: Any, **kwargs: Any) -> Any:
        # During sampling, a grid holds live previews: Copyward's or the host's.
        if self.current_pass and self.current_pass.sampler_run:
            return image_grid(imgs, *args, **kwargs)
        return self._output_filter.combine_images(
            imgs, lambda filtered_images: image_grid(filtered_images, *args, **kwargs)
        )

    def _draw_grid_annotations(self, draw: Any, im: Image.Image, *args: Any, **kwargs: Any) -> Any:
        return self._output_filter.combine_images(
            [im], lambda filtered_images: draw(filtered_images[0], *args, **kwargs)
        )


def _report_host_progress(task: str, completed_count: int, total_count: int) -> None:
    if shared.state.interrupted:
        raise GenerationInterruptedError
    # Loading models can take minutes, so show the worker's task in the host's progress bar.
    shared.state.textinfo = None if task == DEFAULT_TASK_LABEL else f"Copyward: {task}"
