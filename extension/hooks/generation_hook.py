"""Runs the host's generation loop, selectable scripts and img2img batches in a `GenerationJob`."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from ...core.errors import CopywardError
from ..client import WorkerClient
from ..generation_options import GenerationOptions
from ..interlock import raise_host_error, wrap_permanently
from .generation_job import GenerationJob
from .retries import HostLoop

SCRIPT_TITLE = "Copyward"
_UNPROCESSABLE_ENTITY = 422


class GenerationHook:
    """Implements `GenerationGuard`. It holds one job, as the host runs one generation at a time."""

    def __init__(self, worker: WorkerClient) -> None:
        self._worker = worker
        self._job: GenerationJob | None = None

    def install_hooks(self) -> None:
        """Wrap the host permanently. The wrappers pass through if the script is absent or off."""
        wrap_permanently("img2img.process_batch", self._run_img2img_batch)
        wrap_permanently("scripts.ScriptRunner.run", self._run_selected_script)

    def handle_denoiser_step(self, params: Any) -> None:
        """Forward the host's `CFGDenoiserParams` to the active `SamplerRun`, if `p` matches."""
        current_pass = self._job and self._job.current_pass
        if current_pass and current_pass.sampler_run and params.denoiser.p is current_pass.p:
            current_pass.sampler_run.handle_denoiser_step(params)

    def run_loop(self, host_loop: Callable[..., Any], p: Any, *args: Any, **kwargs: Any) -> Any:
        loop = HostLoop(host_loop, args, kwargs)
        return self._run_in_job(p, lambda job: job.generate_images(loop, p), partial(loop, p))

    def is_bypassed(self, p: Any) -> bool:
        return not self._job and hasattr(p, "script_args") and _read_options(p) is not None

    def _run_selected_script(
        self, original: Any, runner: Any, p: Any, *args: Any, **kwargs: Any
    ) -> Any:
        run_unguarded = partial(original, runner, p, *args, **kwargs)
        is_selected = not args or args[0]  # args[0] is the 1-based script index, or 0 for none
        if not is_selected:
            return run_unguarded()
        return self._run_in_job(p, lambda job: job.run_script(run_unguarded), run_unguarded)

    def _run_img2img_batch(self, original: Any, p: Any, *args: Any, **kwargs: Any) -> Any:
        run_unguarded = partial(original, p, *args, **kwargs)
        return self._run_in_job(p, lambda job: job.run_script(run_unguarded), run_unguarded)

    def _run_in_job(
        self, p: Any, run_guarded: Callable[[GenerationJob], Any], run_unguarded: Callable[[], Any]
    ) -> Any:
        """Call `run_guarded` in the current or a new job, or `run_unguarded` if disabled."""
        if self._job:
            return run_guarded(self._job)
        if not (options := _read_options(p)):
            return run_unguarded()
        self._job = job = GenerationJob(self._worker, options)
        try:
            with job.patch_host_outputs():
                processed = run_guarded(job)
        finally:
            self._job = None
        if (
            processed
            and p.is_api
            and not _is_controlnet_batch()
            and (refusal_reason := job.get_refusal_reason(processed))
        ):
            # An API client could mistake a placeholder for a generated image.
            raise_host_error(refusal_reason, _UNPROCESSABLE_ENTITY, is_api=True)
        return processed


def _is_controlnet_batch() -> bool:
    """Return whether a ControlNet batch is running, in which case more images follow."""
    batch_hijack = sys.modules.get("scripts.batch_hijack")
    return bool(batch_hijack and batch_hijack.instance.is_batch)


def _read_options(p: Any) -> GenerationOptions | None:
    """Return None if the script is absent or off. An invalid argument aborts the generation."""
    for script in p.scripts.alwayson_scripts if p.scripts else ():
        if script.title() == SCRIPT_TITLE:
            try:
                return GenerationOptions.from_arguments(
                    p.script_args[script.args_from : script.args_to]
                )
            except CopywardError as error:
                raise_host_error(f"Copyward: {error}", _UNPROCESSABLE_ENTITY, p.is_api)
    return None
