"""The `SamplingBackend` for diffusers pipelines."""

import contextlib
import functools
import inspect
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from ..errors import ModelError, summarize_error
from ..latents import SMALL_LATENT_SIZE
from ..models.loading import silence_diffusers
from ..nag import NAGConfig, NAGHook, list_cross_attention_layers
from ..progress import ProgressCallback, ignore_progress
from . import NON_FINITE_OUTPUT_MESSAGE, PreviewChecker, Sample, Steering, SteeringError

_SAFETY_CHECKER_MESSAGE = (
    "The model's own safety checker blacked the image out. Try another seed or prompt."
)
# The (weights, bias) of a linear latent-to-RGB projection, by VAE scaling factor: Stable Diffusion
# 1, then SDXL. The coefficients are ComfyUI's, rounded, so that both check the same preview.
_LATENT_TO_RGB = {
    0.18215: (
        [[0.35, 0.33, -0.28, -0.21], [0.23, 0.50, 0.18, -0.26], [0.32, 0.24, 0.27, -0.72]],
        [0.0, 0.0, 0.0],
    ),
    0.13025: (
        [[0.37, -0.25, 0.11, -0.32], [0.42, 0.0, 0.11, -0.25], [0.43, 0.11, -0.04, -0.22]],
        [0.11, -0.02, 0.0],
    ),
}


@dataclass(frozen=True)
class GenerationRequest:
    """The parameters of one generation. A field that is None takes the pipeline's default."""

    prompt: str
    seed: int = 0
    negative_prompt: str = ""
    steps: int | None = None
    cfg: float | None = None
    width: int | None = None
    height: int | None = None


class DiffusersBackend:
    """Samples one image from any pipeline. Only Stable Diffusion pipelines can stop early."""

    item_count = 1

    def __init__(
        self,
        pipeline: Any,
        request: GenerationRequest,
        progress: ProgressCallback = ignore_progress,
    ) -> None:
        self._pipeline, self._request, self._progress = pipeline, request, progress
        self._call_parameters = inspect.signature(pipeline.__call__).parameters
        self._is_stable_diffusion = all(
            hasattr(pipeline, attribute) for attribute in ("unet", "vae", "encode_prompt")
        )
        self._cfg = (
            self._call_parameters["guidance_scale"].default if request.cfg is None else request.cfg
        )
        self.seed = request.seed
        # Flux and LCM embed the guidance scale as a model input and evaluate no negative prompt.
        is_distilled = "true_cfg_scale" in self._call_parameters or (
            self._is_stable_diffusion and pipeline.unet.config.time_cond_proj_dim is not None
        )
        self.uses_negative = (
            not is_distilled and "negative_prompt" in self._call_parameters and (self._cfg or 0) > 1
        )

    def get_inpaint_mask(self, item_index: int) -> None:
        """Return None: this backend does not inpaint."""

    def sample_batch(
        self, item_indices: Sequence[int], steering: Steering, preview_checker: PreviewChecker
    ) -> list[Sample[Image.Image]]:
        """Run the pipeline once, and return its image as the only sample.

        Raises:
            ModelError: If the pipeline fails.
            SteeringError: If steering needs a negative prompt and the pipeline accepts none.
        """
        arguments = self._build_call_arguments(steering)
        try:
            with (
                _suppress_warnings(),
                self._apply_nag(steering),
                self._hook_scheduler_step(preview_checker),
            ):
                output = self._pipeline(**arguments, output_type="np")
        except (RuntimeError, ValueError) as error:
            raise ModelError(
                f"The model could not generate ({summarize_error(error)}). "
                "Check the size, the steps and the free memory."
            ) from error
        pixels = output.images
        error_message = "" if np.isfinite(pixels).all() else NON_FINITE_OUTPUT_MESSAGE
        if any(output.get("nsfw_content_detected") or ()):
            error_message = _SAFETY_CHECKER_MESSAGE
        image = Image.fromarray((np.nan_to_num(pixels[0]) * 255).round().astype(np.uint8))
        return [Sample([image], image, error_message)]

    def _build_call_arguments(self, steering: Steering) -> dict[str, Any]:
        """Return the pipeline's keyword arguments, with `steering` applied to the request."""
        request = self._request
        arguments = {
            "prompt": steering.prompt or request.prompt,
            "generator": torch.Generator().manual_seed(steering.seed),
            "num_inference_steps": request.steps,
            "guidance_scale": self._cfg,
            # Some pipelines ignore width or height unless both are set.
            "width": request.width or request.height,
            "height": request.height or request.width,
        }
        if "negative_prompt" in self._call_parameters:
            # The steering terms go first, because the text encoder truncates long prompts.
            negative_prompt = ", ".join(
                filter(None, (steering.negative_prompt, request.negative_prompt))
            )
            arguments["negative_prompt"] = negative_prompt or None
        if steering.nag_level and not self._is_stable_diffusion:
            if "negative_prompt" not in self._call_parameters:
                raise SteeringError("This model cannot be steered: it takes no negative prompt.")
            extra_scale = NAGConfig.for_prediction(steering.nag_level).scale
            if "true_cfg_scale" in self._call_parameters:
                arguments["true_cfg_scale"] = 1 + extra_scale
            else:
                arguments["guidance_scale"] = max(self._cfg or 0, 1) + extra_scale
        return {name: value for name, value in arguments.items() if value is not None}

    @contextlib.contextmanager
    def _apply_nag(self, steering: Steering) -> Iterator[None]:
        """Apply normalized attention guidance (NAG) to each cross-attention layer of the UNet."""
        if not (steering.nag_level and self._is_stable_diffusion):
            yield
            return
        with torch.no_grad():
            negative_embeddings = self._pipeline.encode_prompt(
                prompt=steering.negative_prompt,
                device=self._pipeline._execution_device,
                num_images_per_prompt=1,
                do_classifier_free_guidance=False,
            )[0]
        # The last batch row is the positive prompt's. With CFG, the negative's precedes it.
        hook = NAGHook(
            negative_embeddings, steering.nag_level, "encoder_hidden_states", rows=slice(-1, None)
        )
        with hook.register_on(list_cross_attention_layers(self._pipeline.unet)):
            yield

    @contextlib.contextmanager
    def _hook_scheduler_step(self, preview_checker: PreviewChecker) -> Iterator[None]:
        """Wrap `scheduler.step` to report progress and check previews.

        The pipeline's step callback cannot do this, because it does not receive the model output.
        """
        scheduler = self._pipeline.scheduler
        original_step, step_index = scheduler.step, 0

        @functools.wraps(original_step)  # pipelines inspect its signature
        def step_with_preview(
            model_output: Tensor, timestep: Tensor, noisy_latents: Tensor, *args: Any, **kwargs: Any
        ) -> Any:
            nonlocal step_index
            step_count = len(scheduler.timesteps)
            self._progress("Sampling", step_index, step_count)
            if self._is_stable_diffusion and preview_checker.needs_preview(step_index, step_count):
                denoised = _predict_denoised_latents(
                    scheduler, model_output, timestep, noisy_latents
                )
                if denoised is not None and (preview := self._decode_preview(denoised)):
                    preview_checker.check_previews([preview], step_index, step_count)
            step_index += 1
            return original_step(model_output, timestep, noisy_latents, *args, **kwargs)

        scheduler.step = step_with_preview
        try:
            yield
        finally:
            del scheduler.step

    def _decode_preview(self, latents: Tensor) -> Image.Image | None:
        """Decode `latents` of shape (1, C, H, W) by the VAE or a linear projection, if possible."""
        vae = self._pipeline.vae
        # Running a CPU-offloaded VAE (it has `_hf_hook`) would evict the UNet from a small GPU.
        if max(latents.shape[-2:]) <= SMALL_LATENT_SIZE and not hasattr(vae, "_hf_hook"):
            pixels = vae.decode(latents.to(vae.dtype) / vae.config.scaling_factor).sample
        elif projection := _LATENT_TO_RGB.get(vae.config.scaling_factor):
            weights, bias = map(latents.new_tensor, projection)
            pixels = functional.conv2d(latents, weights[..., None, None], bias)
        else:
            return None
        preview: Image.Image = self._pipeline.image_processor.postprocess(pixels.nan_to_num())[0]
        return preview


@contextlib.contextmanager
def _suppress_warnings() -> Iterator[None]:
    with silence_diffusers(), warnings.catch_warnings():
        # In half precision, SDXL's pipeline calls a method that it has itself deprecated.
        warnings.simplefilter("ignore", FutureWarning)
        yield


def _predict_denoised_latents(
    scheduler: Any, model_output: Tensor, timestep: Tensor, noisy_latents: Tensor
) -> Tensor | None:
    """Return the predicted x_0, shaped like `noisy_latents`, or None without `alphas_cumprod`."""
    if not hasattr(scheduler, "alphas_cumprod"):
        return None
    alpha_cumprod = float(
        scheduler.alphas_cumprod[min(round(float(timestep)), len(scheduler.alphas_cumprod) - 1)]
    )
    if scheduler.init_noise_sigma > 1:  # sigma-based schedulers, such as Euler, do not scale x_0
        noisy_latents = noisy_latents * math.sqrt(alpha_cumprod)
    return predict_original_sample(
        noisy_latents, model_output, alpha_cumprod, scheduler.config.prediction_type
    )


def predict_original_sample(
    noisy_latents: Tensor, model_output: Tensor, alpha_cumprod: float, prediction_type: str
) -> Tensor:
    """Return the x_0 that `model_output` predicts. All tensors have the same shape.

    Args:
        noisy_latents: x_t = sqrt(alpha_cumprod) * x_0 + sqrt(1 - alpha_cumprod) * noise.
        model_output: The UNet's output for `noisy_latents`.
        alpha_cumprod: The scheduler's `alphas_cumprod` at the timestep.
        prediction_type: "v_prediction". Any other value is treated as "epsilon".
    """
    signal_scale, noise_scale = math.sqrt(alpha_cumprod), math.sqrt(1 - alpha_cumprod)
    if prediction_type == "v_prediction":
        return signal_scale * noisy_latents - noise_scale * model_output
    return (noisy_latents - noise_scale * model_output) / signal_scale
