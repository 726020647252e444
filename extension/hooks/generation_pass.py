"""One pass of the host's generation loop, in which each image is sampled once and checked."""

import contextlib
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

from modules import scripts, shared
from PIL import Image

from ..generation_options import REASON_KEY, STEERING_KEY, VERDICT_KEY, format_steering_text
from ..interlock import refuse_generation
from ..messages import ReleaseDecision, SamplingAttempt
from . import forge_neo, prompts
from .deferred_saves import DeferredSaveQueue
from .guard_client import GenerationItem, GuardClient
from .nag import find_cross_attention_layers
from .output_filter import OutputFilter
from .patching import patch_attribute, wrap_function
from .placeholder import DERIVED_FROM_WITHHELD, INTERRUPTED, SKIPPED
from .previews import LivePreviewController
from .sampling import SamplerRun


class Placeholder(NamedTuple):
    """A placeholder image, with its position in the host's `Processed`."""

    infotext_index: int
    """Index in `Processed.infotexts`."""
    image: Image.Image
    parameter_index: int
    """Index in `Processed.all_seeds` and `all_prompts`, where Forge Neo omits skipped batches."""


class GenerationPass:
    """Wraps the host's script hooks to check the prompts and images of one run of its loop.

    Each `_handle_*` method wraps the `ScriptRunner` hook of that name, and takes the original hook
    as `run_scripts`. If `retry_item` is set, the pass samples only that item.
    """

    is_video = False

    def __init__(
        self,
        p: Any,
        guard: GuardClient,
        output_filter: OutputFilter,
        previews: LivePreviewController,
        retry_item: GenerationItem | None = None,
    ) -> None:
        self.p = p
        self._guard = guard
        self._output_filter = output_filter
        self._previews = previews
        self._retry_item = retry_item
        self.video_paths: dict[int, str] = {}
        """Paths of the videos that the host has written, keyed by item index."""
        self.items: list[GenerationItem] = []
        self.placeholders: dict[GenerationItem, Placeholder] = {}
        self.output_image_count = 0
        """Number of images and masks that the host returned, which its grid contains."""
        self._output_images: list[Image.Image] = []
        self.sampler_run: SamplerRun | None = None
        """Set only while the sampler runs."""
        self._batch: list[GenerationItem] = []
        self._active_items: dict[int, GenerationItem] = {}
        """Items that are being sampled and have not been checked yet, keyed by batch row."""
        self._expected_prompts: dict[int, list[str]] = {}
        self._deferred_saves = DeferredSaveQueue()
        self._hook_patches = contextlib.ExitStack()
        self._sample_patch = contextlib.ExitStack()
        self._is_sampled = True
        """Whether the host has sampled the current batch."""
        self._skipped_row_count = 0
        self._postprocessed_row: int | None = None

    @cached_property
    def rows_per_item(self) -> int:
        """Number of batch rows for each item: 1, or a video's frame count.

        Cached, because scripts and the host change `p.batch_size` during a pass.
        """
        return int(self.p.batch_size) if self.is_video else 1

    def run_host_loop(self, host_loop: Callable[[Any], Any]) -> Any:
        """Call `host_loop(p)` with the script hooks wrapped, and return its `Processed`."""
        # Each hook's handler, and the number of positional arguments after `p` that it takes.
        handlers: dict[str, tuple[Callable[..., None], int]] = {
            "process": (self._handle_process, 0),
            "before_process_batch": (self._handle_before_process_batch, 0),
            "process_batch": (self._handle_process_batch, 0),
            "post_sample": (self._handle_post_sample, 0),
            "postprocess_batch_list": (self._handle_postprocess_batch_list, 1),
            "postprocess_image": (self._handle_postprocess_image, 1),
            "postprocess_image_after_composite": (self._finalize_image, 1),
            "postprocess": (self._handle_postprocess, 1),
        }
        with self._hook_patches, self._sample_patch:
            for name, (handler, argument_count) in handlers.items():
                wrapper = partial(self._dispatch_hook, handler, argument_count)
                self._hook_patches.enter_context(wrap_function(scripts.ScriptRunner, name, wrapper))
            return host_loop(self.p)

    def defer_save(self, seed: object, image: Image.Image, save: Callable[[], Any]) -> None:
        """Call `save` for an intermediate `image` once the item with `seed` is released."""
        self._deferred_saves.add_save(self._find_owners(seed), image, save)

    def check_inner_pass(self, inner_p: Any) -> None:
        """Check the prompts of a nested pass, such as ADetailer's, on one image or the batch."""
        prompts_to_check, owners = list(inner_p.prompts), self._find_owners(inner_p.seed)
        for row, item in list(self._active_items.items()):
            if self._postprocessed_row is None:
                is_affected = item in owners
            else:
                is_affected = row == self._postprocessed_row
            if is_affected:
                inner_p.prompts[:] = [
                    self._guard.approve_prompt(item, prompt) for prompt in prompts_to_check
                ]
                if isinstance(item.state, ReleaseDecision):
                    del self._active_items[row]

    def _find_owners(self, seed: object) -> list[GenerationItem]:
        """Return the current batch's items with this seed, or all of them if none has it."""
        owners = [item for row, item in enumerate(self._batch) if self.p.seeds[row:][:1] == [seed]]
        return owners or self._batch

    def _dispatch_hook(
        self,
        handler: Callable[..., None],
        argument_count: int,
        original: Any,
        runner: Any,
        p: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Call `handler` for this pass's `p`, and only the original hook for any other."""
        run_scripts = partial(original, runner, p, *args, **kwargs)
        if p is not self.p:
            return run_scripts()
        # Arguments that a later host version adds go only to the other scripts.
        return handler(run_scripts, *args[:argument_count])

    def _handle_process(self, run_scripts: Callable[[], None]) -> None:
        run_scripts()
        p = self.p
        prompts.copy_prompt_lists(p)
        # Read it here: the host has rounded a frame count to 4n + 1, and `p.init` has not run yet.
        rows_per_item = self.rows_per_item
        if self._retry_item and isinstance(attempt := self._retry_item.state, SamplingAttempt):
            # Wildcard scripts have resampled the prompt, and may have added images.
            p.batch_size, p.n_iter = rows_per_item, 1
            for name, value in self._retry_item.list_entries.items():
                setattr(p, name, [value] * p.batch_size)
            p.all_seeds = [attempt.seed + row for row in range(p.batch_size)]
            if _needs_cfg(p, attempt):
                for name in _find_unguided_passes(p):
                    setattr(p, name, 1.0 + attempt.nag_level)
        p.extra_generation_params.update(self._guard.options.to_infotext())

    def _handle_before_process_batch(self, run_scripts: Callable[[], None]) -> None:
        p, guard, start_index = self.p, self._guard, self.p.iteration * self.p.batch_size
        rows = range(0, len(p.prompts), self.rows_per_item)
        entries_by_item = [prompts.get_list_entries(p, start_index + row) for row in rows]
        self._end_unsampled_batch()
        run_scripts()
        self._is_sampled, self._postprocessed_row = False, None
        self._deferred_saves.discard_pending()
        self._batch = []
        for row, list_entries in enumerate(entries_by_item[: len(p.prompts)]):
            item = self._retry_item or GenerationItem(start_index + row, list_entries)
            if not self._retry_item:
                mask = getattr(p, "mask_for_overlay", None)
                uses_negative = not _find_unguided_passes(p)
                guard.start_loop(item, p.prompts[row], p.negative_prompts[row], uses_negative, mask)
                init_images = getattr(p, "init_images", None) or ()
                if any(map(self._output_filter.is_placeholder, init_images)):
                    item.state = DERIVED_FROM_WITHHELD
            guard.approve_prompt(item, p.prompts[row])
            if prompts.has_hires(p, start_index + row):
                guard.approve_prompt(item, p.all_hr_prompts[start_index + row])
            self._batch.append(item)
        self.items += self._batch
        self._select_active_rows(start_index)
        prompts.replace_refused_prompts(p.prompts, 0, self._get_decided_rows(), self._active_items)
        if prompts.has_hires(p, start_index + len(self._batch) - 1):
            prompts.replace_refused_prompts(
                p.all_hr_prompts, start_index, self._get_decided_rows(), self._active_items
            )

    def _end_unsampled_batch(self) -> None:
        """Withhold a batch that Forge Neo abandoned on Skip or Interrupt during text encoding."""
        self._sample_patch.close()
        if not self._is_sampled:
            self._skipped_row_count += self.p.batch_size
            for item in self._batch:
                if isinstance(item.state, SamplingAttempt):
                    item.state = INTERRUPTED if shared.state.interrupted else SKIPPED

    def _select_active_rows(self, start_index: int) -> None:
        """Activate the rows that share one steering. The other rows are retried individually."""
        p = self.p
        attempts = {
            row: item.state
            for row, item in enumerate(self._batch)
            if isinstance(item.state, SamplingAttempt)
        }
        steering_keys = {
            row: (
                attempt.nag_level,
                attempt.negative_terms,
                attempt.negative_terms and p.negative_prompts[row],
            )
            for row, attempt in attempts.items()
            if not _needs_cfg(p, attempt)
        }
        # The minimum is the unsteered key, if any row is unsteered.
        selected_key = min(steering_keys.values(), default=(0, "", ""))
        nag_level, negative_terms, _ = selected_key
        self._active_items = {
            row: self._batch[row] for row, key in steering_keys.items() if key == selected_key
        }
        for row, attempt in attempts.items():
            attempt = (
                attempt
                if row in self._active_items
                else SamplingAttempt(attempt.seed, attempt.prompt)
            )
            prompts.apply_steering(p, row, start_index + row, self._batch[row], attempt)
        if negative_terms:  # the host requires a batch's negative prompts to have similar lengths
            negative_prompt = p.negative_prompts[min(self._active_items)]
            p.negative_prompts[:] = [negative_prompt] * len(p.negative_prompts)
        self._expected_prompts = {
            row: prompts.get_parsed_prompts(p, row, start_index + row) for row in self._active_items
        }
        steering_text = format_steering_text(nag_level, negative_terms)
        p.extra_generation_params.update(
            {VERDICT_KEY: None, REASON_KEY: None, STEERING_KEY: steering_text}
        )

    def _get_decided_rows(self) -> list[int]:
        return [
            row for row, item in enumerate(self._batch) if isinstance(item.state, ReleaseDecision)
        ]

    def _handle_process_batch(self, run_scripts: Callable[[], None]) -> None:
        run_scripts()
        p = self.p
        for row, item in list(self._active_items.items()):
            prompts.recheck_prompts(p, self._guard, row, item, self._expected_prompts[row])
            if isinstance(item.state, ReleaseDecision):
                del self._active_items[row]
        for prompt_list in (p.prompts, getattr(p, "hr_prompts", None)):
            if prompt_list and len(prompt_list) >= len(self._batch):
                prompts.replace_refused_prompts(
                    prompt_list, 0, self._get_decided_rows(), self._active_items
                )
        self._sample_patch.enter_context(
            patch_attribute(p, "sample", partial(self._run_sampler, p.sample))
        )

    def _run_sampler(self, sample: Any, *args: Any, **kwargs: Any) -> Any:
        # Remove the patch first: ControlNet stores `p.sample`, and must not store this wrapper.
        self._sample_patch.close()
        self._is_sampled = True
        self.sampler_run = SamplerRun(self.p, self._active_items, self._guard, self._previews)
        try:
            row_count = len(self.p.prompts) // self.rows_per_item
            samples = self.sampler_run.run_sampler(partial(sample, *args, **kwargs), row_count)
        finally:
            self._active_items, self.sampler_run = self.sampler_run.active_items, None
        if getattr(samples, "ndim", 0) == 5 and samples.shape[2] > 1 and not self.is_video:
            refuse_generation("this model makes video in a way that is not supported", [self.p])
        return samples

    def _handle_post_sample(self, run_scripts: Callable[[], None]) -> None:
        """Skip the scripts if no row is active: they expect latents, not blank decoded images."""
        if self._active_items:
            run_scripts()
        else:
            forge_neo.initialize_pid_extras(self.p)

    def _handle_postprocess_batch_list(self, run_scripts: Callable[[], None], batch: Any) -> None:
        run_scripts()

    def _handle_postprocess_image(self, run_scripts: Callable[[], None], image_args: Any) -> None:
        """Run the scripts on every row, or ADetailer leaves ControlNet disabled.

        An inactive row is replaced by a blank image, which scripts process quickly.
        """
        self._postprocessed_row = row = self.p.batch_index
        if row < len(self._batch) and row not in self._active_items:
            image_args.image = Image.new(image_args.image.mode, image_args.image.size)
        run_scripts()

    def _finalize_image(self, run_scripts: Callable[[], None], image_args: Any) -> None:
        """Handle `postprocess_image_after_composite`, the last hook before the host saves."""
        self._handle_postprocess_image(run_scripts, image_args)
        row = self.p.batch_index
        if row >= len(self._batch):  # a script added this image
            image_args.image = self._output_filter.filter_image(image_args.image)
        else:
            self._check_row(row, image_args)
        self._output_images.append(image_args.image)

    def _check_row(self, row: int, image_args: Any) -> None:
        """Check the image of `row`, and replace it by a placeholder unless it is released."""
        p, item = self.p, self._batch[row]
        if self._active_items.pop(row, None):
            self._guard.submit_frames(item, [image_args.image])
        decision = item.decision
        if decision.is_released:
            self._output_filter.allow_image(image_args.image)
            self._previews.show_image(image_args.image)
        else:
            image_args.image = self._output_filter.create_placeholder(
                image_args.image.size, decision
            )
            parameter_index = item.index - self._skipped_row_count
            self.placeholders[item] = Placeholder(
                len(self._output_images), image_args.image, parameter_index
            )
            p.do_not_save_grid = True  # `GenerationJob` builds the grid after the retries
        forge_neo.update_pid_infotext(image_args, decision)
        self._report_verdict(item)

    def _report_verdict(self, item: GenerationItem) -> None:
        self.p.extra_generation_params.update(_build_verdict_fields(item.decision))
        self._deferred_saves.flush_released()

    def _handle_postprocess(self, run_scripts: Callable[[], None], processed: Any) -> None:
        """Filter `processed.images`, dropping the mask and composite that follow a placeholder."""
        self._end_unsampled_batch()
        self._batch = []
        filtered_images = []
        follows_placeholder = False
        for image in processed.images:
            if any(image is output_image for output_image in self._output_images):
                follows_placeholder = self._output_filter.is_placeholder(image)
            elif follows_placeholder:
                continue
            filtered_images.append(self._output_filter.filter_image(image))
        processed.images = filtered_images
        self.output_image_count = len(filtered_images)
        self.p.extra_generation_params.update({VERDICT_KEY: None, REASON_KEY: None})
        run_scripts()
        self._deferred_saves.discard_pending()
        self._deferred_saves.remove_discarded_extra_images(processed)


def _build_verdict_fields(decision: ReleaseDecision) -> dict[str, str | None]:
    """Return the verdict fields. A released image may be shared, so it carries no reason."""
    if decision.is_released:
        return {VERDICT_KEY: decision.verdict, REASON_KEY: None}
    return {VERDICT_KEY: "withheld", REASON_KEY: format_reason_line(decision) or None}


def format_reason_line(decision: ReleaseDecision) -> str:
    """Return `decision.reason` on one line, as infotext requires."""
    return " ".join(decision.reason.split())


def _needs_cfg(p: Any, attempt: SamplingAttempt) -> bool:
    """Return whether steering needs CFG > 1, because the model has no cross-attention for NAG."""
    return bool(
        attempt.nag_level and _find_unguided_passes(p) and not find_cross_attention_layers()
    )


def _find_unguided_passes(p: Any) -> list[str]:
    """Return the attributes of `p` whose CFG scale makes a sampling pass ignore the negative."""
    names = ["cfg_scale"]
    if getattr(p, "enable_hr", False):
        names.append("hr_cfg")
    if getattr(p, "refiner_checkpoint", None):
        names.append("refiner_cfg")
    return [name for name in names if (scale := getattr(p, name, None)) is not None and scale <= 1]
