"""The PIS Protect Image node."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from torch import Tensor

from ..core.errors import CopywardError
from ..core.options import PaperOptions, ProtectOptions
from ..core.sampling import NON_FINITE_OUTPUT_MESSAGE
from .runtime.base_node import BaseNode, build_widgets
from .runtime.host import (
    DEVICE_MANAGER,
    images_to_tensor,
    report_progress,
    tensor_to_images,
    tensor_to_images_with_alpha,
)
from .runtime.reference_directories import (
    UNSET,
    list_reference_choices,
    resolve_reference_directory,
)

_SUBSTITUTES_TOOLTIP = (
    "For method = paper: a directory of your own textures or images, inside ComfyUI's input "
    "directory. With none chosen, built-in textures are used."
)


class ProtectNode(BaseNode):
    """Adds an adversarial perturbation to each image of a batch."""

    DESCRIPTION = "Adds a pattern that makes image classifiers misread your image."
    RETURN_TYPES = ("IMAGE", "IMAGE", "MASK", "FLOAT", "FLOAT", "FLOAT", "STRING")
    RETURN_NAMES = ("images", "relevance", "mask", "psnr", "ssim", "effect", "report")
    OUTPUT_TOOLTIPS = (
        "The protected images, at full size. Save them with Save Artwork.",
        "Each image, with the regions that classifiers rely on highlighted.",
        "How much each region was allowed to change. With method = paper, the replaced regions.",
        "Pixel similarity to the original, in dB. Higher is closer. For a batch, the mean.",
        "Structural similarity to the original, up to 1. For a batch, the mean.",
        "How different the image is to a model that was not used to protect it, from 0 to 1.",
        "The PSNR, SSIM and effect of each image, as text.",
    )

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {
                "images": ("IMAGE", {"tooltip": "Your images, at the size you will publish."}),
                **build_widgets(ProtectOptions),
                **build_widgets(PaperOptions),
                "substitutes": (
                    list_reference_choices(),
                    {"default": UNSET, "tooltip": _SUBSTITUTES_TOOLTIP},
                ),
            },
            "optional": {
                "leave_alone": (
                    "MASK",
                    {"tooltip": "Parts that must not change, such as a signature."},
                )
            },
        }

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> str:
        return super().IS_CHANGED(references=inputs.get("substitutes", ""))

    @classmethod
    def VALIDATE_INPUTS(cls, substitutes: str) -> bool:
        """Accept any `substitutes`, so that `run` reports a missing directory with its remedy."""
        return True

    def run(
        self, images: Tensor, substitutes: str, leave_alone: Tensor | None = None, **options: Any
    ) -> dict[str, Any]:
        # Imported lazily, because scipy would slow ComfyUI's startup.
        from ..core.protection.protector import ProtectionMetrics, Protector

        if not images.isfinite().all():
            raise CopywardError(f"The images cannot be protected. {NON_FINITE_OUTPUT_MESSAGE}")
        paper_options = PaperOptions(
            **{field.name: options.pop(field.name) for field in fields(PaperOptions)}
        )
        substitute_directory = resolve_reference_directory(substitutes)
        protector = Protector(
            ProtectOptions(**options),
            paper_options,
            Path(substitute_directory) if substitute_directory else None,
            report_progress,
            DEVICE_MANAGER,
        )
        masks = _convert_exclusion_masks(leave_alone, len(images))
        results = list(protector.protect_frames(tensor_to_images_with_alpha(images), masks))

        mean_metrics = ProtectionMetrics.compute_mean(result.measures for result in results)
        lines = [str(result.measures or "Nothing to protect.") for result in results]
        if len(lines) > 1:
            lines = [f"Image {index + 1}: {line}" for index, line in enumerate(lines)]
        report = "\n".join(lines)
        outputs = (
            images_to_tensor([result.picture for result in results]),
            images_to_tensor([result.relevance for result in results]),
            images_to_tensor([result.mask for result in results]),
            mean_metrics.quality.psnr,
            mean_metrics.quality.ssim,
            mean_metrics.effect,
            report,
        )
        return self.build_result(outputs, report)


def _convert_exclusion_masks(masks: Tensor | None, image_count: int) -> list[Any]:
    """Return one grayscale image for each input image, or one None each if nothing is masked.

    Args:
        masks: The `leave_alone` MASK of shape (..., H, W), holding 1 or `image_count` masks.
        image_count: The batch size.

    Raises:
        CopywardError: If `masks` holds another number of masks.
    """
    # Load Image outputs a small all-zero mask when none is painted.
    if masks is None or not masks.any():
        return [None] * image_count
    mask_images = [
        mask.convert("L") for mask in tensor_to_images(masks.reshape(-1, *masks.shape[-2:], 1))
    ]
    if len(mask_images) not in (1, image_count):
        raise CopywardError(
            f"`leave_alone` has {len(mask_images)} masks for {image_count} images. "
            "Connect one mask for all images, or one for each."
        )
    return mask_images * (image_count // len(mask_images))
