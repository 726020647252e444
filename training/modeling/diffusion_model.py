"""A Stable Diffusion or SDXL pipeline, reduced to the operations that training needs."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import diffusers
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...core.errors import ModelError
from ...core.models.loading import silence_diffusers
from ...core.options import TrainOptions
from ...core.progress import ProgressCallback
from ...core.sampling.diffusers_backend import predict_original_sample
from .tiled_decode import decode_in_tiles

_SUPPORTED_PIPELINES = (diffusers.StableDiffusionPipeline, diffusers.StableDiffusionXLPipeline)
# UNet parameter count above which gradient checkpointing is enabled.
_GRADIENT_CHECKPOINTING_THRESHOLD = 10**8


class DiffusionModel:
    """A frozen UNet and VAE with precomputed prompt embeddings.

    The text encoders are removed from `pipeline` before the UNet moves to the GPU. Only `prompts`,
    their anchor prompts (from `replace_names`) and "" can be used afterwards.

    Raises:
        ModelError: `pipeline` is not SD 1.5 or SDXL, or is an inpainting or LCM model.
    """

    def __init__(
        self,
        pipeline: Any,
        prompts: Sequence[str],
        replace_names: Callable[[str], str],
        options: TrainOptions,
        device: torch.device,
        progress: ProgressCallback,
        use_tiled_decode: bool = False,
        clip_skip: int = 1,
    ) -> None:
        _require_trainable(pipeline)
        self.device, self._use_tiled_decode = device, use_tiled_decode
        self.is_xl = isinstance(pipeline, diffusers.StableDiffusionXLPipeline)
        self.tokenizer = pipeline.tokenizer
        self._anchor_prompts = {
            prompt: replace_names(prompt) for prompt in prompts if replace_names(prompt) != prompt
        }
        if not self.is_xl:  # every host uses SDXL's penultimate layer
            _drop_last_layers(pipeline.text_encoder, clip_skip - 1)
        self._prompt_embeds = _encode_prompts(
            pipeline, [*prompts, *self._anchor_prompts.values()], device, progress
        )
        self.unet = pipeline.unet.requires_grad_(False).to(device)
        self._vae = pipeline.vae.requires_grad_(False).to(
            device, select_vae_dtype(self.unet.dtype, device)
        )
        self._use_gradient_checkpointing = (
            self.unet.num_parameters() > _GRADIENT_CHECKPOINTING_THRESHOLD
        )
        if self._use_gradient_checkpointing:
            self.unet.enable_gradient_checkpointing()
            self._vae.enable_gradient_checkpointing()
            self._vae.enable_slicing()

        scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config)
        self.alphas_cumprod: Tensor = scheduler.alphas_cumprod
        is_overridden = options.prediction != "auto"
        self.prediction_type: str = (
            options.prediction if is_overridden else scheduler.config.prediction_type
        )
        latent_size = options.size // pipeline.vae_scale_factor or self.unet.config.sample_size
        self.image_size: int = latent_size * pipeline.vae_scale_factor
        self.latent_shape = (self.unet.config.in_channels, latent_size, latent_size)
        self.batch_size = compute_batch_size(max(latent_size, self.unet.config.sample_size))

    def get_prompt_embeds(self, prompt: str) -> Tensor:
        """Return the precomputed embeddings of `prompt` on the CPU, of shape (tokens, D)."""
        return self._prompt_embeds[prompt][0]

    def predict_original_sample(
        self,
        noisy_latents: Tensor,
        timestep: int,
        prompts: Sequence[str],
        guidance_scales: Sequence[float],
    ) -> Tensor:
        """Return the predicted denoised latents in float32, of shape (B, C, H, W).

        Args:
            noisy_latents: Shape (B, C, H, W).
            guidance_scales: The CFG scale of each sample. Below 1, the prediction is interpolated
                toward the anchor prompt, if there is one, instead of the empty prompt.
        """
        output = self._run_unet(noisy_latents, timestep, prompts)
        if set(guidance_scales) != {1}:
            scales = output.new_tensor(guidance_scales).view(-1, 1, 1, 1)
            pairs = zip(prompts, guidance_scales, strict=True)
            negative_prompts = [
                self._anchor_prompts.get(prompt, "") if scale < 1 else "" for prompt, scale in pairs
            ]
            output = torch.lerp(
                self._run_unet(noisy_latents, timestep, negative_prompts), output, scales
            )
        return predict_original_sample(
            noisy_latents, output, float(self.alphas_cumprod[timestep]), self.prediction_type
        )

    def decode_latents(self, latents: Tensor) -> Tensor:
        """Decode latents (B, C, h, w) to float32 pixels (B, 3, H, W) in [0, 1]."""
        pixels = (
            decode_in_tiles(self._run_vae_decoder, latents)
            if self._use_tiled_decode
            else self._run_vae_decoder(latents)
        )
        return (pixels / 2 + 0.5).clamp(0, 1)

    def _run_vae_decoder(self, latents: Tensor) -> Tensor:
        """Return the VAE's float32 output (B, 3, H, W), nominally in [-1, 1]."""
        unscaled_latents = latents / self._vae.config.scaling_factor
        pixels: Tensor = self._vae.decode(unscaled_latents.to(self._vae.dtype)).sample
        return pixels.float()

    def _run_unet(self, noisy_latents: Tensor, timestep: int, prompts: Sequence[str]) -> Tensor:
        """Return the UNet's float32 output, with the shape of `noisy_latents`."""
        prompt_embeds, *pooled_embeds = (
            torch.stack(embeds).to(self.device)
            for embeds in zip(*(self._prompt_embeds[prompt] for prompt in prompts), strict=True)
        )
        added_cond_kwargs = None
        if self.is_xl:
            time_ids = prompt_embeds.new_tensor(
                [self.image_size, self.image_size, 0, 0, self.image_size, self.image_size]
            )
            added_cond_kwargs = {
                "text_embeds": pooled_embeds[0],
                "time_ids": time_ids.repeat(len(noisy_latents), 1),
            }

        def run_forward(noisy_latents: Tensor) -> Tensor:
            output: Tensor = self.unet(
                noisy_latents.to(prompt_embeds),
                timestep,
                prompt_embeds,
                added_cond_kwargs=added_cond_kwargs,
            )[0]
            return output.float()

        # The latents require a gradient when backpropagating through several steps.
        if self._use_gradient_checkpointing and noisy_latents.requires_grad:
            checkpointed_output: Tensor = checkpoint(
                run_forward, noisy_latents, use_reentrant=False
            )
            return checkpointed_output
        return run_forward(noisy_latents)


def compute_batch_size(latent_size: int) -> int:
    """Return the micro-batch size: 1 for SDXL, 2 for SD 1.5, and at most 8."""
    return min(max(96**2 // latent_size**2, 1), 8)


def _require_trainable(pipeline: Any) -> None:
    if type(pipeline) not in _SUPPORTED_PIPELINES:
        raise ModelError(
            f"This is a {type(pipeline).__name__}. Training needs Stable Diffusion 1.5 or SDXL."
        )
    config = pipeline.unet.config
    if config.in_channels != config.out_channels or config.time_cond_proj_dim:
        raise ModelError(
            "This is an inpainting or LCM model. Train on the model that it was made from; "
            "the LoRA then fits both."
        )


def _drop_last_layers(text_encoder: Any, layer_count: int) -> None:
    """Apply clip skip. diffusers' own argument for it fails under transformers 5."""
    encoder = getattr(text_encoder, "text_model", text_encoder).encoder
    encoder.layers = encoder.layers[: max(len(encoder.layers) - layer_count, 0)]


@torch.no_grad()
def _encode_prompts(
    pipeline: Any, prompts: Sequence[str], device: torch.device, progress: ProgressCallback
) -> dict[str, tuple[Tensor, ...]]:
    """Encode `prompts` and "", then remove the text encoders from `pipeline`.

    Returns:
        For each prompt, its embeddings (tokens, D) on the CPU, and for SDXL its pooled embedding.
    """
    encoder_names = [name for name in pipeline.components if name.startswith("text_encoder")]
    for name in encoder_names:
        getattr(pipeline, name).to(device)
    embeds_by_prompt, unique_prompts = {}, list(dict.fromkeys(["", *prompts]))
    for index, prompt in enumerate(unique_prompts):
        progress("Encoding the prompts", index, len(unique_prompts))
        with silence_diffusers():  # it warns about every truncated prompt
            encoder_outputs = pipeline.encode_prompt(
                prompt, device=device, num_images_per_prompt=1, do_classifier_free_guidance=False
            )
        embeds_by_prompt[prompt] = tuple(
            embeds[0].cpu() for embeds in encoder_outputs if embeds is not None
        )
    pipeline.register_modules(**dict.fromkeys(encoder_names))
    gc.collect()
    return embeds_by_prompt


def select_vae_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return `dtype`, replacing float16, in which SDXL's VAE overflows."""
    if dtype != torch.float16:
        return dtype
    has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return torch.bfloat16 if has_bfloat16 else torch.float32
