"""Decode fast previews of intermediate latents during sampling."""

from typing import Any

import latent_preview
from PIL import Image
from torch import Tensor

from ...core.latents import SMALL_LATENT_SIZE
from .host import has_free_memory, is_model_loaded, tensor_to_images


class LatentPreviewer:
    """Decodes latents with the VAE, TAESD or a linear projection, in that order of preference.

    The VAE is used only for small latents that fit in free memory, so that the diffusion model is
    never evicted.
    """

    def __init__(self, model: Any, vae: Any) -> None:
        self._model, self._vae = model, vae
        # ComfyUI's previewers copy from the GPU asynchronously, which is unsafe for a check.
        latent_format = model.model.latent_format
        host_previewer = latent_preview.get_previewer(model.load_device, latent_format)
        self.is_display_enabled = host_previewer is not None
        self._taesd = (
            host_previewer.taesd
            if type(host_previewer) is latent_preview.TAESDPreviewerImpl
            else None
        )
        self._linear_previewer = None
        if (factors := latent_format.latent_rgb_factors) is not None:
            optional_names = ("latent_rgb_factors_bias", "latent_rgb_factors_reshape")
            optional_arguments = {
                name: getattr(latent_format, name)
                for name in optional_names
                if hasattr(latent_format, name)
            }
            self._linear_previewer = latent_preview.Latent2RGBPreviewer(
                factors, **optional_arguments
            )

    def decode_latents(self, latents: Tensor) -> list[Image.Image]:
        """Return one preview for each latent, or an empty list if the model has no fast decoder.

        Args:
            latents: Shape (B, C, H, W), or (B, C, T, H, W) for videos, whose first frame is used.
        """
        vae = self._vae
        if latents.ndim == 4 and max(latents.shape[2:]) <= SMALL_LATENT_SIZE:
            size_bytes = vae.memory_used_decode(latents.shape, vae.vae_dtype)
            if not is_model_loaded(vae.patcher):
                size_bytes += vae.patcher.model_size()
            if has_free_memory(vae.device, size_bytes):
                return tensor_to_images(vae.decode(self._model.model.process_latent_out(latents)))
        if self._taesd is not None:
            decoded = (
                self._taesd.decode(latent).movedim(1, -1) / 2 + 0.5 for latent in latents.split(1)
            )
            return [tensor_to_images(images)[0] for images in decoded]
        if self._linear_previewer is None:
            return []
        return [
            self._linear_previewer.decode_latent_to_preview(latent)
            for latent in latents.float().cpu().split(1)
        ]
