"""The Infringement Detector node."""

from typing import Any

from torch import Tensor

from ..core.checks.image_checker import ImageChecker
from ..core.checks.visualization import annotate_image, build_region_mask, pixelate_image
from ..core.options import CheckOptions
from .runtime.base_node import BATCH_INPUT, SETTINGS_INPUT, WITHHELD, BaseNode, build_widgets
from .runtime.batch_filter import IMAGES_INPUT, REPORT_AND_VERDICT_TOOLTIPS, filter_batch
from .runtime.host import images_to_tensor, tensor_to_images


class DetectorNode(BaseNode):
    """Checks an IMAGE batch for protected characters and filters it."""

    DESCRIPTION = "Finds protected characters in images, and passes on only the clear ones."
    OUTPUT_NODE = True
    RETURN_TYPES = ("IMAGE", "MASK", "IMAGE", "STRING", "STRING")
    RETURN_NAMES = ("images", "mask", "preview", "report", "verdict")
    OUTPUT_TOOLTIPS = (
        "The clear images, unchanged. With report_only, all images.",
        "A mask of the characters in each output image. Use it with report_only to inpaint.",
        "Every input image, with boxes and names. Withheld images are pixelated.",
        *REPORT_AND_VERDICT_TOOLTIPS,
    )

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {
                **IMAGES_INPUT,
                **build_widgets(CheckOptions, "report_only"),
                **BATCH_INPUT,
            },
            "optional": SETTINGS_INPUT,
        }

    def run(
        self,
        images: Tensor,
        report_only: bool,
        batch_is: str,
        settings: CheckOptions | None = None,
    ) -> dict[str, Any]:
        context = self.create_check_context(settings, report_only=report_only)
        pil_images = tensor_to_images(images)
        reports = ImageChecker(context).check_images(pil_images)
        batch = filter_batch(context, images, pil_images, reports, batch_is)
        masks = [
            build_region_mask(batch.reports[index], pil_images[index].size)
            for index in batch.released_indices
        ]
        previews = [
            image if index in batch.released_indices else pixelate_image(image)
            for index, image in enumerate(pil_images)
        ]
        outputs = (
            batch.images,
            images_to_tensor(masks) if masks else WITHHELD,
            images_to_tensor(list(map(annotate_image, previews, batch.reports))),
            batch.report_text,
            batch.verdict.value,
        )
        return self.build_check_result(
            outputs, batch.report_text, batch.verdict, is_partial=batch.is_partial
        )
