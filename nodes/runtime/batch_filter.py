"""Filter a checked IMAGE batch by its verdicts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image
from torch import Tensor

from ...core.checks.context import CheckContext
from ...core.checks.findings import PictureReport, merge_frame_reports
from ...core.checks.review_store import save_for_review
from ...core.images.video import is_probable_video
from ...core.sampling import NON_FINITE_OUTPUT_MESSAGE
from ...core.verdict import Verdict, get_worst_verdict
from .base_node import WITHHELD, InputSpecs

IMAGES_INPUT: InputSpecs = {"images": ("IMAGE", {"tooltip": "Images, or the frames of a video."})}
REPORT_AND_VERDICT_TOOLTIPS = (
    "What was detected, as text.",
    "clear, flagged or undetermined: the worst verdict in the batch.",
)


@dataclass(frozen=True)
class FilteredBatch:
    """The released images of a batch, with the reports of all its images."""

    images: Any
    """The released images, unchanged, of shape (N, H, W, C). `WITHHELD` if there are none."""
    released_indices: Sequence[int]
    reports: Sequence[PictureReport]
    """One report for each input image."""
    report_text: str

    @property
    def verdict(self) -> Verdict:
        return get_worst_verdict(report.verdict for report in self.reports)

    @property
    def is_partial(self) -> bool:
        return 0 < len(self.released_indices) < len(self.reports)


def filter_batch(
    context: CheckContext,
    images: Tensor,
    pil_images: Sequence[Image.Image],
    reports: Sequence[PictureReport],
    batch_is: str,
) -> FilteredBatch:
    """Release the clear images, or all with `report_only`, and save the others for review.

    A video is released or withheld as a whole. An image with NaN or Inf values is undetermined.

    Args:
        context: The options and policy of the check.
        images: The batch, of shape (B, H, W, C).
        pil_images: The same B images, as they were checked.
        reports: One report for each image.
        batch_is: "pictures", "video", or "auto" to infer which from the images.
    """
    reports = [
        report if image.isfinite().all() else PictureReport(error_message=NON_FINITE_OUTPUT_MESSAGE)
        for image, report in zip(images, reports, strict=True)
    ]
    is_video = is_probable_video(pil_images) if batch_is == "auto" else batch_is == "video"
    all_indices = range(len(pil_images))
    items: list[Sequence[int]] = [all_indices] if is_video else [[index] for index in all_indices]
    released_indices: list[int] = []
    lines = []
    for item_index, frame_indices in enumerate(items):
        item_report = merge_frame_reports([reports[index] for index in frame_indices])
        label = "Video: " if is_video else f"Image {item_index + 1}: " if len(items) > 1 else ""
        if context.can_release(item_report.verdict):
            released_indices += frame_indices
            lines.append(label + item_report.reason)
        else:
            lines.append(f"{label}Withheld. {item_report.reason}")
            frames = [pil_images[index] for index in frame_indices]
            lines += save_for_review(context, frames, item_report.reason)
    released_images = WITHHELD
    if released_indices:
        released_images = (
            images if len(released_indices) == len(images) else images[released_indices]
        )
    return FilteredBatch(
        released_images, released_indices, reports, "\n".join([*lines, *context.policy.notes])
    )
