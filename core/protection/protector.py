"""Protects an image in memory, with PGD or the PIS paper's method, and measures the result."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageChops, ImageOps, ImageStat

from .. import models
from ..config.settings import read_settings
from ..errors import ImageError
from ..images.boxes import FULL_IMAGE_BOXES, crop_and_resize
from ..images.discovery import find_images, has_readable_format
from ..images.loading import flatten_alpha
from ..options import PaperOptions, ProtectOptions
from ..progress import ProgressCallback, ignore_progress
from .budget import PerturbationBudget, relevance_to_saliency
from .image_io import ensure_protectable
from .interface import FloatMap, get_surrogate_models
from .paper_method import replace_and_soften
from .quality import ImageQuality, measure_quality
from .stealth import remove_stealth_payload

if TYPE_CHECKING:
    from ..models.loading import DeviceManager

# Vision models downscale their input to about this size, which removes any finer perturbation.
_WORKING_MIN_SIZE, _WORKING_MAX_SIZE = 224, 448
_UNRELATED_COSINE_SIMILARITY = 0.5  # typical of SigLIP embeddings of unrelated images
WEAK_EFFECT_THRESHOLD = 0.25


@dataclass(frozen=True)
class ProtectionMetrics:
    """The visual quality and the effect of a protection."""

    quality: ImageQuality
    """Measured over the editable pixels."""
    effect: float
    """The embedding distance from the original in a held-out encoder, scaled so that 0 is
    identical and 1 is as different as an unrelated image."""

    @classmethod
    def compute_mean(
        cls, frame_metrics: Iterable["ProtectionMetrics | None"]
    ) -> "ProtectionMetrics":
        """Return the mean of each metric, skipping None. At least one item must not be None."""
        rows = [
            (metrics.quality.psnr, metrics.quality.ssim, metrics.effect)
            for metrics in frame_metrics
            if metrics
        ]
        psnr, ssim, effect = map(fmean, zip(*rows, strict=True))
        return cls(ImageQuality(psnr, ssim), effect)

    def __str__(self) -> str:
        summary = f"{self.quality}, effect {self.effect:.2f}."
        if self.effect < WEAK_EFFECT_THRESHOLD:
            return f"{summary} The effect is weak. A higher strength may help."
        return summary


@dataclass(frozen=True)
class Protected:
    """The result of protecting one image."""

    picture: Image.Image
    """The protected image, with the size and the alpha channel of the original."""
    relevance: Image.Image
    """A relevance heatmap over a downscaled copy of the original."""
    mask: Image.Image
    """Each pixel's relative bound, in grayscale. With the paper's method, the replaced pixels."""
    measures: ProtectionMetrics


@dataclass(frozen=True)
class BlankFrame:
    """The result for a frame that is entirely transparent or masked."""

    picture: Image.Image
    relevance: Image.Image
    mask: Image.Image
    measures: None = None


class Protector:
    """Protects images in memory.

    Methods raise `ModelError` if a model fails, and `ImageError` if an image cannot be protected.
    """

    def __init__(
        self,
        options: ProtectOptions | None = None,
        paper_options: PaperOptions | None = None,
        substitute_path: Path | None = None,
        progress: ProgressCallback = ignore_progress,
        device_manager: "DeviceManager | None" = None,
    ) -> None:
        self.options = options or ProtectOptions()
        self.paper_options = paper_options or PaperOptions()
        candidate_paths = find_images([substitute_path]) if substitute_path else []
        # If none is readable, keep them all, so that reading one raises the specific error.
        self.substitute_paths = (
            list(filter(has_readable_format, candidate_paths)) or candidate_paths
        )
        self._progress = progress
        settings = read_settings()
        self.surrogate_model_names = settings.relevance_model, settings.patch_model
        self._surrogates = get_surrogate_models(*self.surrogate_model_names, device_manager)
        self._held_out_encoder = models.get_image_encoder(settings.picture_model, device_manager)

    def protect_image(
        self, image: Image.Image, exclusion_mask: Image.Image | None = None
    ) -> Protected:
        """Protect an RGB or RGBA image. White pixels of the "L" `exclusion_mask` do not change."""
        return self._protect_frame(image, exclusion_mask, self._progress)

    def protect_frames(
        self, frames: Sequence[Image.Image], exclusion_masks: Sequence[Image.Image | None]
    ) -> Iterator[Protected | BlankFrame]:
        """Yield the result for each frame of an animation or a batch.

        A frame with no editable pixels yields a `BlankFrame`, unless all frames are blank, which
        raises `ImageError`.
        """

        def report_progress(frame_index: int, task: str, completed_count: int, total: int) -> None:
            self._progress(task, frame_index * total + completed_count, len(frames) * total)

        pairs = list(zip(frames, exclusion_masks, strict=True))
        is_blank = (
            [not _compute_editable_mask(*pair).getbbox() for pair in pairs]
            if len(pairs) > 1
            else [True]
        )
        for frame_index, (frame, mask) in enumerate(pairs):
            self._progress("Protecting", 0, 1)
            if is_blank[frame_index] and not all(is_blank):
                yield _build_blank_frame(frame)
            else:
                yield self._protect_frame(frame, mask, partial(report_progress, frame_index))

    def _protect_frame(
        self, image: Image.Image, exclusion_mask: Image.Image | None, progress: ProgressCallback
    ) -> Protected:
        ensure_protectable(image.size, "The image")
        image = _remove_generation_data(image)
        editable = _compute_editable_mask(image, exclusion_mask)
        if not editable.getbbox():
            raise ImageError(
                "Every part of the image is transparent or masked, so nothing can be protected. "
                "Mask only the parts to leave alone."
            )
        downscaled = _resize_image(flatten_alpha(image), compute_working_size(image.size))
        rgb_image = _erase_transparent_colors(image)
        relevance = self._surrogates.compute_relevance(
            np.asarray(downscaled), self.options.relevance
        )
        # Mix in the content: with one seed, every image would get the same substitute and crops.
        seed = zlib.crc32(downscaled.tobytes()) ^ self.options.seed
        if self.options.method == "paper":
            protected, mask, quality = self._apply_paper_method(
                rgb_image, editable, relevance, seed
            )
        else:
            protected, mask, quality = self._apply_pgd(
                rgb_image, editable, downscaled, relevance, seed, progress
            )
        if protected == rgb_image:
            raise ImageError(
                "These settings change nothing in the image. Raise strength (alpha or beta for "
                "the paper's method), or mask a smaller area."
            )
        if image.mode == "RGBA":
            protected.putalpha(image.getchannel("A"))
        metrics = ProtectionMetrics(quality, self._measure_effect(image, protected))
        heatmap = _render_relevance_heatmap(downscaled, relevance)
        return Protected(protected, heatmap, ImageChops.darker(mask, editable), metrics)

    def _apply_paper_method(
        self, rgb_image: Image.Image, editable: Image.Image, relevance: FloatMap, seed: int
    ) -> tuple[Image.Image, Image.Image, ImageQuality]:
        """Return the protected image, the mask of the replaced pixels, and the quality."""
        rng = np.random.default_rng(seed)
        protected, mask = replace_and_soften(
            rgb_image, relevance, self.paper_options, self.substitute_paths, rng
        )
        protected = Image.composite(protected, rgb_image, editable)
        quality = measure_quality(
            np.asarray(rgb_image), np.asarray(protected), np.asarray(editable)
        )
        return protected, mask, quality

    def _apply_pgd(
        self,
        rgb_image: Image.Image,
        editable: Image.Image,
        downscaled: Image.Image,
        relevance: FloatMap,
        seed: int,
        progress: ProgressCallback,
    ) -> tuple[Image.Image, Image.Image, ImageQuality]:
        """Return the protected image, the map of per-pixel bounds, and the quality."""
        budget = PerturbationBudget.from_strength(self.options.strength)
        pixels = np.asarray(downscaled)
        editable_fraction = (
            np.asarray(_resize_image(editable.convert("F"), downscaled.size)).clip(0) / 255
        )
        bounds = budget.compute_bounds(pixels, relevance_to_saliency(relevance), editable_fraction)
        perturbation = self._surrogates.compute_perturbation(pixels, bounds, seed, progress)
        # Undo the mask's attenuation, which `apply_perturbation` applies again at full size.
        perturbation /= editable_fraction.clip(1e-3)[..., None]
        protected, quality = budget.apply_perturbation(
            np.asarray(rgb_image), perturbation, np.asarray(editable)
        )
        mask = _to_grayscale_image(bounds.max_deltas / budget.max_pixel_delta).resize(
            rgb_image.size
        )
        return Image.fromarray(protected), mask, quality

    def _measure_effect(self, original: Image.Image, protected: Image.Image) -> float:
        crops = np.stack([crop_and_resize(flatten_alpha(image)) for image in (original, protected)])
        original_embedding, protected_embedding = self._held_out_encoder.embed_crops(
            crops, FULL_IMAGE_BOXES
        )[:, 0]
        return float(
            np.clip(
                (1 - original_embedding @ protected_embedding) / (1 - _UNRELATED_COSINE_SIMILARITY),
                0,
                1,
            )
        )


def compute_working_size(size: tuple[int, int]) -> tuple[int, int]:
    """Return the (width, height) at which an image of `size` is processed. It never upscales.

    The longer dimension is capped, so that a panorama's cost is bounded too.
    """
    width, height = (
        min(round(length * _WORKING_MIN_SIZE / min(size)), _WORKING_MAX_SIZE, length)
        for length in size
    )
    return width, height


def _compute_editable_mask(image: Image.Image, exclusion_mask: Image.Image | None) -> Image.Image:
    """Return an "L" mask that is 0 where `image` is excluded or fully transparent."""
    editable = Image.new("L", image.size, 255)
    if exclusion_mask:
        relative_aspect_ratio = (
            exclusion_mask.width * image.height / (exclusion_mask.height * image.width)
        )
        if abs(relative_aspect_ratio - 1) > 0.02:
            raise ImageError(
                f"The mask ({exclusion_mask.width} x {exclusion_mask.height}) has a different "
                f"aspect ratio from the image ({image.width} x {image.height}). "
                "Paint the mask over this image."
            )
        editable = ImageOps.invert(exclusion_mask.resize(image.size, Image.Resampling.BILINEAR))
    if image.mode == "RGBA":
        editable = ImageChops.darker(editable, _compute_visibility_mask(image))
    return editable


def _remove_generation_data(image: Image.Image) -> Image.Image:
    """Return a copy of `image` without a stealth payload or `info`.

    Pillow copies `info`, which may hold a prompt, to derived images and saved files.
    """
    result = remove_stealth_payload(image).copy()
    result.info = {}
    return result


def _build_blank_frame(frame: Image.Image) -> BlankFrame:
    frame = _remove_generation_data(frame)
    image = _erase_transparent_colors(frame)
    if frame.mode == "RGBA":
        image.putalpha(frame.getchannel("A"))
    return BlankFrame(
        image, Image.new("RGB", compute_working_size(frame.size)), Image.new("L", frame.size)
    )


def _compute_visibility_mask(image: Image.Image) -> Image.Image:
    return image.getchannel("A").point(lambda alpha: 255 * (alpha > 0))


def _erase_transparent_colors(image: Image.Image) -> Image.Image:
    """Return `image` as RGB, with its fully transparent pixels replaced by their mean color.

    Erased pixels often keep their colors, which a program that drops alpha would get unprotected.
    """
    rgb_image = image.convert("RGB")
    if (
        image.mode == "RGBA"
        and (transparent_mask := ImageOps.invert(_compute_visibility_mask(image))).getbbox()
    ):
        rgb_image.paste(
            tuple(map(round, ImageStat.Stat(rgb_image, transparent_mask).mean)),
            mask=transparent_mask,
        )
    return rgb_image


def _resize_image(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3)


def _to_grayscale_image(values: FloatMap) -> Image.Image:
    return Image.fromarray((values.clip(0, 1) * 255).round().astype(np.uint8))


def _render_relevance_heatmap(image: Image.Image, relevance: FloatMap) -> Image.Image:
    background = ImageOps.colorize(image.convert("L"), "#18181c", "#787880")
    highlight = ImageOps.colorize(image.convert("L"), "#a02000", "#ffe8a0")
    return Image.composite(
        highlight, background, _to_grayscale_image(relevance_to_saliency(relevance))
    )
