"""Guards Wan video in Forge Neo, where a batch is one clip and `batch_size` its frame count."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from modules import images, shared
from PIL import Image

from ..interlock import refuse_generation
from ..messages import ReleaseDecision
from . import prompts
from .generation_pass import GenerationPass
from .patching import wrap_function

_MIN_FRAME_COUNT = 5  # the host rounds down to 4n + 1 frames, and one frame is a still image


def is_video_generation(p: Any) -> bool:
    """Return whether the host will sample `p` as video. `is_wan` alone also holds for Qwen."""
    dynamic_args = getattr(sys.modules.get("backend.args"), "dynamic_args", None)
    is_wan = getattr(shared.sd_model, "is_wan", False) and getattr(dynamic_args, "wan", False)
    return bool(is_wan and p.batch_size >= _MIN_FRAME_COUNT)


class VideoGenerationPass(GenerationPass):
    """A pass in which each batch is one item, released or withheld as a whole.

    The host collects the frames for its video writer before any per-image hook, so the verdict
    comes earlier than for still images: in `postprocess_batch_list`.
    """

    is_video = True
    _frame_refusal: ReleaseDecision | None = None

    def run_host_loop(self, host_loop: Callable[[Any], Any]) -> Any:
        if not hasattr(images, "save_video"):
            refuse_generation("it has no modules.images.save_video", [self.p])
        with wrap_function(images, "save_video", self._save_video):
            return super().run_host_loop(host_loop)

    def check_inner_pass(self, inner_p: Any) -> None:
        if self._active_items:
            return super().check_inner_pass(inner_p)
        # The clip has a decision, so a refused prompt withholds only the frame being inpainted.
        prompt_results = list(map(self._guard.check_prompt, inner_p.prompts))
        self._frame_refusal = next(
            (result for result in prompt_results if isinstance(result, ReleaseDecision)), None
        )
        if not self._frame_refusal:
            inner_p.prompts[:] = prompt_results
        return None

    def _handle_before_process_batch(self, run_scripts: Callable[[], None]) -> None:
        super()._handle_before_process_batch(run_scripts)
        prompts.repeat_first_row(self.p)

    def _handle_process_batch(self, run_scripts: Callable[[], None]) -> None:
        super()._handle_process_batch(run_scripts)
        prompts.repeat_first_row(self.p)

    def _handle_postprocess_batch_list(self, run_scripts: Callable[[], None], batch: Any) -> None:
        run_scripts()
        [item] = self._batch
        if self._active_items.pop(0, None):
            frames = list(map(_convert_to_image, batch.images))
            self._guard.submit_frames(item, frames)
            if item.is_released:
                for frame in frames:
                    self._output_filter.allow_image(frame)
                self._previews.show_image(frames[0])
                self._report_verdict(item)
                return
        batch.images[:] = [torch.zeros_like(frame) for frame in batch.images[:1]]

    def _finalize_image(self, run_scripts: Callable[[], None], image_args: Any) -> None:
        [item] = self._batch
        if not item.is_released:
            return super()._finalize_image(run_scripts, image_args)
        run_scripts()
        refusal, self._frame_refusal = self._frame_refusal, None
        frame = image_args.image
        image_args.image = (
            self._output_filter.create_placeholder(frame.size, refusal)
            if refusal
            else self._output_filter.filter_image(frame)
        )
        self._output_images.append(image_args.image)
        return None

    def _handle_postprocess_image(self, run_scripts: Callable[[], None], image_args: Any) -> None:
        run_scripts()  # a withheld clip has been replaced by one blank frame already

    def _save_video(
        self, save: Callable[..., str | None], p: Any, frames: list[Any], *args: Any, **kwargs: Any
    ) -> str | None:
        if not all(item.is_released for item in self._batch):
            return None
        if path := save(p, frames, *args, **kwargs):
            self.video_paths |= {item.index: path for item in self._batch}
        return path


def _convert_to_image(frame: torch.Tensor) -> Image.Image:
    """Quantize a (3, H, W) frame in [0, 1] exactly as the host does for its video writer."""
    return Image.fromarray((255.0 * np.moveaxis(frame.cpu().numpy(), 0, 2)).astype(np.uint8))
