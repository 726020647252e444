"""Replaces the host's live previews, which pass through no hook, by checked previews."""

import contextlib
from collections.abc import Iterator, Sequence

from modules import sd_samplers_common, shared
from PIL import Image
from torch import Tensor

from ...core.latents import SMALL_LATENT_SIZE
from .patching import patch_attribute

_FULL_DECODER, _LINEAR_DECODER = 0, 2  # indices, as the linear decoder's name varies by host


class LivePreviewController:
    """Controls the image that the host displays as its live preview."""

    def __init__(self) -> None:
        self._current_image: Image.Image | None = None

    @contextlib.contextmanager
    def patch_host_previews(self) -> Iterator[None]:
        """Make `shared.state.current_image` return only images passed to `show_image`."""
        state = shared.state
        checked_image_property = property(
            lambda state: self._current_image, lambda state, image: None
        )
        with (
            patch_attribute(type(state), "current_image", checked_image_property),
            patch_attribute(state, "do_set_current_image", lambda: None),
        ):
            try:
                yield
            finally:
                state.current_latent = None  # or the next poll would decode it

    def show_image(self, image: Image.Image) -> None:
        """Display a checked image, if live previews are enabled."""
        if shared.opts.live_previews_enable:
            self._current_image = image.convert("RGB")  # a copy, so scripts cannot modify it
            shared.state.id_live_preview += 1


def decode_previews(latents: Tensor, rows: Sequence[int]) -> list[Image.Image]:
    """Decode `rows` of (B, C, H, W) latents, or the first frame of (B, C, T, H, W) latents.

    Uses the user's preview decoder. The full VAE is used only up to `SMALL_LATENT_SIZE`.
    """
    decoder = sd_samplers_common.approximation_indexes.get(shared.opts.show_progress_type)
    if max(latents.shape[-2:]) <= SMALL_LATENT_SIZE:
        decoder = _FULL_DECODER
    elif decoder in (None, _FULL_DECODER) or not shared.opts.live_previews_enable:
        decoder = _LINEAR_DECODER
    latents = latents[:, :, :1] if latents.ndim == 5 else latents
    return [sd_samplers_common.sample_to_image(latents, row, decoder) for row in rows]
