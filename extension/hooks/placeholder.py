"""Renders the placeholder image that replaces a withheld image."""

import textwrap

from PIL import Image, ImageDraw, ImageFont

from ..messages import ReleaseDecision

INTERRUPTED = ReleaseDecision.withheld_for("It was interrupted before it was checked.")
SKIPPED = ReleaseDecision.withheld_for("It was skipped before it was checked.")
DERIVED_FROM_WITHHELD = ReleaseDecision.withheld_for("It is made from an image that was withheld.")
_MAX_LINE_LENGTH = 24


def render_placeholder_image(
    size: tuple[int, int], decision: ReleaseDecision, font_path: str
) -> Image.Image:
    """Return an RGB image of `size` with the cause. It has no name, which detectors would flag."""
    image = Image.new("RGB", size, "#2b2b33")
    draw, font_size = ImageDraw.Draw(image), max(min(size) // 16, 4)
    draw.rectangle(
        (0, 0, size[0] - 1, size[1] - 1), outline="#55555f", width=max(font_size // 8, 1)
    )
    lines = [("Withheld by Copyward", 1.2, "#ffffff")]
    lines += [
        (line, 1, "#c4c4d0") for line in textwrap.wrap(_describe_cause(decision), _MAX_LINE_LENGTH)
    ]
    for index, (text, scale, color) in enumerate(lines):
        title_spacing = 0.4 if index else 0
        top = size[1] / 2 + (index - len(lines) / 2 + title_spacing) * 1.4 * font_size
        font = ImageFont.truetype(font_path, round(font_size * scale))
        draw.text((size[0] / 2, top), text, color, font, "ma")
    return image


def _describe_cause(decision: ReleaseDecision) -> str:
    if decision in (INTERRUPTED, SKIPPED):
        return "Stopped before it was checked."
    if decision == DERIVED_FROM_WITHHELD:
        return "A part of it was withheld."
    if decision.verdict != "flagged":
        return "It could not be checked."
    if decision.is_refused:
        return "The prompt has a guarded name."
    return "It showed something guarded."
