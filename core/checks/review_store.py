"""The review store: withheld images and their reasons, saved for a person to review."""

import logging
import uuid
from collections.abc import Sequence
from datetime import datetime

from PIL import Image

from ..errors import CopywardError
from ..storage.files import write_atomically
from ..storage.image_encoding import encode_png
from .context import CheckContext

logger = logging.getLogger(__name__)


def save_for_review(context: CheckContext, frames: Sequence[Image.Image], reason: str) -> list[str]:
    """Save `frames` and `reason` in the review directory, if one is configured.

    An image is saved as one PNG file, and a video as a directory of them.

    Returns:
        Notes for the user: the saved name, or the write error.
    """
    if not context.settings.review_folder:
        return []
    name = f"{datetime.now():%Y-%m-%d-%H%M%S}-{uuid.uuid4().hex[:6]}"
    review_directory = context.settings.review_path
    try:
        write_atomically(review_directory / f"{name}.txt", reason.encode())
        for frame_number, frame in enumerate(frames, 1):
            relative_path = f"{name}.png" if len(frames) == 1 else f"{name}/{frame_number:05}.png"
            write_atomically(review_directory / relative_path, encode_png(frame))
    except CopywardError as error:
        logger.debug("Cannot save %s in %s", name, review_directory, exc_info=True)
        return [f"Not kept for review. {error}"]
    return [f"Kept in your review directory as {name}."]
