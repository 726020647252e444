"""Rendering of an image beside its matching reference, with a heatmap of their edge agreement."""

from pathlib import PurePath

import numpy as np
from anyascii import anyascii
from PIL import Image, ImageDraw, ImageFont, ImageOps

from .edge_agreement import warp_perspective
from .search import ReferenceMatch

_PANEL_SIZE = 384
_PADDING = 12
_CAPTION_HEIGHT = 34
_BACKGROUND_COLOR = "#1d1d22"
# The weighted block correlations at which the highlight starts and saturates.
_CHANCE_CORRELATION = 0.12
_STRONG_CORRELATION = 0.45


def render_agreement_map(image: Image.Image, match: ReferenceMatch) -> Image.Image:
    """Return `image` in gray, highlighted in red where its edges match the reference's.

    `image` must be the compared tile, as returned by `match.crop_image`.
    """
    gray = ImageOps.contain(image, (_PANEL_SIZE, _PANEL_SIZE)).convert("L")
    unmarked = ImageOps.colorize(gray, "#303034", "#d8d8dc")
    if not (agreement := match.agreement):
        return unmarked
    correlations = agreement.block_correlations * agreement.block_weights**0.5
    correlation_range = _STRONG_CORRELATION - _CHANCE_CORRELATION
    heatmap = ((correlations - _CHANCE_CORRELATION) / correlation_range).clip(0, 1)
    block_mask = Image.fromarray((heatmap * 255).astype(np.uint8))
    mask = warp_perspective(
        block_mask,
        np.linalg.inv(agreement.reference_to_image @ agreement.overlap_to_reference),
        gray.size,
    )
    return Image.composite(ImageOps.colorize(gray, "#700000", "#ffd0a0", "#f03020"), unmarked, mask)


def render_comparison(image: Image.Image, match: ReferenceMatch | None) -> Image.Image:
    """Return `image`, the reference and the agreement map in a row, at a fixed, batchable size."""
    image = match.crop_image(image) if match else image
    panels = [(image, "This image" if match else "Not checked")]
    if match:
        reference_name = anyascii(PurePath(match.reference).name)[:40]
        panels += [
            (match.indexed_reference.decode_thumbnail(), reference_name),
            (render_agreement_map(image, match), f"Where they agree: score {match.score:.2f}"),
        ]
    canvas = Image.new(
        "RGB",
        (3 * _PANEL_SIZE + 4 * _PADDING, _PANEL_SIZE + _PADDING + _CAPTION_HEIGHT),
        _BACKGROUND_COLOR,
    )
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(18)
    for index, (panel, caption) in enumerate(panels):
        left = _PADDING + index * (_PANEL_SIZE + _PADDING)
        canvas.paste(
            ImageOps.pad(panel, (_PANEL_SIZE, _PANEL_SIZE), color=_BACKGROUND_COLOR),
            (left, _PADDING),
        )
        draw.text(
            (left + _PANEL_SIZE / 2, canvas.height - _CAPTION_HEIGHT / 2),
            caption,
            "white",
            font,
            "mm",
        )
    return canvas
