"""The guard loop's `SamplingBackend` for ComfyUI."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import comfy.sample
import comfy.utils
import latent_preview
import torch
from comfy import model_management
from PIL import Image
from torch import Tensor

from ...core.errors import CopywardError
from ...core.sampling import NON_FINITE_OUTPUT_MESSAGE, PreviewChecker, Sample, Steering
from .host import tensor_to_images
from .latent_previewer import LatentPreviewer
from .steering import apply_steering, uses_negative_prompt

SamplerOutput = tuple[Any, Tensor]
"""An item's latent, and its decoded IMAGE of shape (frames, H, W, C)."""

_MAX_FINAL_SIGMA = 0.05  # the noise left at this sigma cannot hide a character
_DOWNSCALE_RATIO_KEYS = ("downscale_ratio_spacial", "downscale_ratio_temporal")


class ComfySamplingBackend:
    """Samples like SamplerCustomAdvanced, with the same calls when there is no steering.

    The arguments up to `latent` are that node's inputs.

    Args:
        vae: Decodes the latents for checking.
        clip: Encodes the steering prompts.
        batch_is_video: Whether the whole batch is one item, with a frame in each row.
        dtype: The dtype of the output latents, or None to keep the sampler's.

    Raises:
        CopywardError: If `sigmas` ends before the image is denoised.
    """

    def __init__(
        self,
        noise: Any,
        guider: Any,
        sampler: Any,
        sigmas: Tensor,
        latent: dict[str, Any],
        vae: Any,
        clip: Any,
        batch_is_video: bool,
        dtype: torch.dtype | None,
    ) -> None:
        if len(sigmas) and sigmas[-1] > _MAX_FINAL_SIGMA:
            raise CopywardError(
                "These sigmas stop before the image is finished, so it cannot be checked "
                f"(last sigma {float(sigmas[-1]):.3g}, maximum {_MAX_FINAL_SIGMA}). "
                "Use this sampler for the whole schedule, or for its last part."
            )
        self._dtype = dtype
        self._noise, self._guider, self._sampler, self._sigmas = noise, guider, sampler, sigmas
        self._vae, self._clip = vae, clip
        fix_channels = comfy.sample.fix_empty_latent_channels
        ratios = {
            key: latent.get(key)
            for key in _DOWNSCALE_RATIO_KEYS
            if key in inspect.signature(fix_channels).parameters
        }
        self._initial_latents = fix_channels(guider.model_patcher, latent["samples"], **ratios)
        self._latent = {
            key: value for key, value in latent.items() if key not in _DOWNSCALE_RATIO_KEYS
        }
        self._latent["samples"] = self._initial_latents
        # A nested latent is a video with its audio.
        self._is_single_item = batch_is_video or self._initial_latents.is_nested
        self.item_count: int = 1 if self._is_single_item else len(self._initial_latents)
        self.seed: int = noise.seed
        self.uses_negative = uses_negative_prompt(guider)

    def sample_batch(
        self, item_indices: Sequence[int], steering: Steering, preview_checker: PreviewChecker
    ) -> list[Sample[SamplerOutput]]:
        """Sample and decode the items at `item_indices`, and return one `Sample` for each.

        Raises:
            SteeringError: If the model cannot be steered.
            EarlyStop: If `preview_checker` stops the sampling.
        """
        noise_source = copy.copy(self._noise)
        noise_source.seed = steering.seed
        noise, initial_latents = noise_source.generate_noise(self._latent), self._initial_latents
        mask = self._latent.get("noise_mask")
        rows: Any = slice(None) if len(item_indices) == self.item_count else list(item_indices)
        if len(item_indices) < self.item_count and self._has_independent_rows():
            noise, initial_latents = noise[rows], initial_latents[rows]
            mask = None if mask is None else self._noise_mask[rows]
            rows = slice(None)
        with apply_steering(self._guider, self._clip, steering) as guider:
            latents = guider.sample(
                noise,
                initial_latents,
                self._sampler,
                self._sigmas,
                denoise_mask=mask,
                callback=self._create_step_callback(rows, preview_checker),
                disable_pbar=not comfy.utils.PROGRESS_BAR_ENABLED,
                seed=steering.seed,
            )
        latents = latents.to(device=model_management.intermediate_device(), dtype=self._dtype)
        if self._is_single_item:
            return [_build_sample(latents, self._vae.decode(_get_visual_latents(latents)))]
        latents = latents[rows]
        images = self._vae.decode(latents)
        return list(map(_build_sample, latents.split(1), images.chunk(len(item_indices))))

    def get_inpaint_mask(self, item_index: int) -> Image.Image | None:
        """Return a latent-size mask, white where any frame can change. None if not inpainting."""
        if self._latent.get("noise_mask") is None or self._initial_latents.is_nested:
            return None
        mask = self._noise_mask if self._is_single_item else self._noise_mask[item_index]
        union_mask = (mask > 0).reshape(-1, *mask.shape[-2:]).any(dim=0)
        return Image.fromarray(union_mask.cpu().numpy()).convert("L")

    def collate_outputs(
        self, released_samples: Mapping[int, Sample[SamplerOutput]]
    ) -> tuple[dict[str, Any], Tensor]:
        """Return the LATENT and the IMAGE (N, H, W, C) of the samples, given by item index.

        If items were withheld, `batch_index` and `noise_mask` are subset to match, so that
        downstream samplers give each item its original noise and mask.
        """
        latents, images = zip(*(sample.output for sample in released_samples.values()), strict=True)
        latent = self._latent | {
            "samples": latents[0] if self._is_single_item else torch.cat(latents)
        }
        if len(released_samples) < self.item_count:
            batch_indices = latent.get("batch_index", range(self.item_count))
            latent["batch_index"] = [batch_indices[item_index] for item_index in released_samples]
            if (mask := latent.get("noise_mask")) is not None:
                is_video = self._initial_latents.ndim == 5
                masks = self._noise_mask if is_video else mask.reshape(-1, 1, *mask.shape[-2:])
                latent["noise_mask"] = masks[
                    [item_index % len(masks) for item_index in released_samples]
                ]
        return latent, torch.cat(images)

    @cached_property
    def _noise_mask(self) -> Tensor:
        """The noise mask as ComfyUI's sampler resizes it: (B, 1, H, W), or (B, 1, T, H, W)."""
        mask: Tensor = comfy.utils.reshape_mask(
            self._latent["noise_mask"], self._initial_latents.shape
        )
        return mask[:, :1]

    @cached_property
    def _previewer(self) -> LatentPreviewer:
        return LatentPreviewer(self._guider.model_patcher, self._vae)

    def _has_independent_rows(self) -> bool:
        """Return whether an image is sampled identically without the rest of its batch.

        If not, a retry samples the whole batch and keeps only the rows that it needs.
        """
        sampler_function = getattr(self._sampler, "sampler_function", None)
        adds_noise = (
            sampler_function is None
            or "noise_sampler" in inspect.signature(sampler_function).parameters
        )
        transformer_options = self._guider.model_options.get("transformer_options", {})
        is_patched = any(transformer_options.get(key) for key in ("patches", "patches_replace"))
        return not (adds_noise or is_patched or _varies_by_row(self._guider.original_conds))

    def _create_step_callback(self, rows: Any, preview_checker: PreviewChecker) -> Any:
        """Return a sampler callback that reports progress and checks previews of `rows`."""
        progress_bar = comfy.utils.ProgressBar(len(self._sigmas) - 1)

        def on_step_end(step: int, denoised: Any, latent: Any, step_count: int) -> None:
            displayed_preview = None
            if preview_checker.needs_preview(step, step_count):
                denoised = _get_visual_latents(denoised)
                previews = self._previewer.decode_latents(
                    denoised[:1] if self._is_single_item else denoised[rows]
                )
                if (
                    previews
                    and preview_checker.check_previews(previews, step, step_count)
                    and self._previewer.is_display_enabled
                ):
                    displayed_preview = ("JPEG", previews[0], latent_preview.MAX_PREVIEW_RESOLUTION)
            progress_bar.update_absolute(step + 1, step_count, displayed_preview)

        return on_step_end


def _get_visual_latents(latents: Any) -> Any:
    """Return the video tensor of a nested (video, audio) latent, and any other latent as is."""
    return latents.unbind()[0] if latents.is_nested else latents


def _build_sample(latent: Any, images: Tensor) -> Sample[SamplerOutput]:
    """Return the `Sample` for one item, whose decoded `images` have shape (..., H, W, C)."""
    frames = images.reshape(-1, *images.shape[-3:])
    error_message = "" if frames.isfinite().all() else NON_FINITE_OUTPUT_MESSAGE
    return Sample(tensor_to_images(frames), (latent, frames), error_message)


def _varies_by_row(value: Any) -> bool:
    """Return whether conditioning contains a tensor with a batch dimension greater than 1."""
    if isinstance(value, Tensor):
        return value.ndim > 1 and len(value) > 1
    if isinstance(value, dict):
        return any(map(_varies_by_row, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_varies_by_row, value))
    if hasattr(value, "cond_hint_original"):  # a ControlNet
        return _varies_by_row([value.cond_hint_original, value.previous_controlnet])
    return False
