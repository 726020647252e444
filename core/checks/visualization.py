"""Rendering of findings as an inpainting mask or an annotated preview."""

import numpy as np
from anyascii import anyascii
from PIL import Image, ImageDraw, ImageFont

from ..images.boxes import Box
from ..images.panels import MAX_SCENE_ASPECT
from .findings import PictureReport, format_confidence

_MASK_MARGIN = 0.03  # inpainting must extend beyond the character's outline
_ANNOTATION_COLOR = "#e5322d"


def build_region_mask(report: PictureReport, size: tuple[int, int]) -> Image.Image:
    """Return an "L" mask that is white over each finding, or all white if the check failed."""
    mask = Image.new("L", size, 255 if report.error_message else 0)
    for *_, box in report.regions:
        ImageDraw.Draw(mask).rectangle(_convert_box_to_pixels(box, size, _MASK_MARGIN), fill=255)
    return mask


def pixelate_image(image: Image.Image) -> Image.Image:
    """Return `image` as a mosaic about 12 cells long, which shows its layout but no detail."""
    return image.reduce(max(max(image.size) // 12, 1)).resize(image.size, Image.Resampling.NEAREST)


def annotate_image(image: Image.Image, report: PictureReport) -> Image.Image:
    """Return a copy of `image` with a labeled box around each region of `report`."""
    preview = image.copy()
    draw = ImageDraw.Draw(preview)
    line_width = max(1, min(preview.size) // 160)
    font = ImageFont.load_default(max(10, min(preview.size) // 22))
    labels = []
    for name, confidence, box in report.regions:
        confidence_suffix = "" if confidence is None else f" {format_confidence(confidence)}"
        corners = _convert_box_to_pixels(box, preview.size)
        draw.rectangle(corners, outline=_ANNOTATION_COLOR, width=line_width)
        labels.append((anyascii(name) + confidence_suffix, corners[0], corners[1]))
    if report.error_message:
        labels.append(("Not checked", 0, 0))
    label_positions: list[tuple[float, ...]] = []
    for text, left, top in labels:
        *_, width, height = draw.textbbox((4 * line_width, 3 * line_width), text, font)
        left = max(0, min(left, preview.width - width))
        # Move the label down until it overlaps no earlier label.
        while any(
            abs(top - y) < height and left < right and x < left + width
            for x, y, right in label_positions
        ):
            top += height
        label_positions.append((left, top, left + width))
        draw.rectangle((left, top, left + width, top + height), fill=_ANNOTATION_COLOR)
        draw.text((left + 2 * line_width, top + line_width), text, "white", font)
    return preview


def _convert_box_to_pixels(box: Box, size: tuple[int, int], margin: float = 0) -> list[float]:
    """Return `box`, expanded by the fraction `margin`, in pixels of an image of `size`."""
    # On a strip, an uncapped fraction of the longer dimension would extend into the next panel.
    margins = margin * np.minimum(MAX_SCENE_ASPECT * min(size) / np.array(size), 1)
    expanded_box = np.clip(np.add(box, np.r_[-margins, margins]), 0, 1)
    return [float(edge) for edge in expanded_box * (np.array(size * 2) - 1)]
