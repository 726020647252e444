"""Special cases for Forge Neo and its built-in scripts: PiD, ImageStitch and the X/Y/Z plot.

Each function is safe to call on the other hosts. This module does not import the host.
"""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..generation_options import VERDICT_KEY
from ..messages import ReleaseDecision


def create_temp_directory(host_options: Any) -> None:
    """Create `temp_dir`. Forge Neo serves unsaved images from it, but never creates it."""
    if temp_directory := getattr(host_options, "temp_dir", ""):
        Path(temp_directory).mkdir(parents=True, exist_ok=True)


def initialize_pid_extras(p: Any) -> None:
    """Create `p.pid_extras`, which PiD creates only in the first batch's `post_sample`."""
    vars(p).setdefault("pid_extras", [])


def update_pid_infotext(image_args: Any, decision: ReleaseDecision) -> None:
    """Add the verdict to PiD's infotext, which replaces the host's. Remove it if withheld."""
    if infotext := getattr(image_args, "infotext", None):
        image_args.infotext = (
            f"{infotext}, {VERDICT_KEY}: {decision.verdict}" if decision.is_released else None
        )


def merge_pid_images(processed: Any, retry_processed: Any) -> None:
    """Copy a retry's extra images that have an infotext: PiD's, but not ControlNet's maps."""
    infotexts, start_index = (
        retry_processed.infotexts[len(retry_processed.images) :],
        len(processed.images),
    )
    if extra_images := getattr(retry_processed, "extra_images", [])[: len(infotexts)]:
        processed.extra_images[:0] = extra_images
        processed.infotexts[start_index:start_index] = infotexts[: len(extra_images)]


def clear_image_stitch_cache(p: Any) -> None:
    """Make ImageStitch encode its references again, because a model reload drops them."""
    for script in p.scripts.alwayson_scripts:
        if getattr(script, "cached_parameters", None):
            type(script).cached_parameters = None


def is_wrapped_plot(image: Image.Image, grid: Image.Image) -> bool:
    """Return whether `image` is `grid` wrapped into rows on white, as Forge Neo's X/Y/Z plot is."""
    row_count, remainder = divmod(image.height, grid.height)
    if row_count < 2 or remainder:
        return False
    unwrapped = np.hstack(np.vsplit(np.asarray(image.convert("RGB")), row_count))
    expected = np.asarray(grid.convert("RGB"))[:, : unwrapped.shape[1]]
    content, padding = np.hsplit(unwrapped, [expected.shape[1]])
    return np.array_equal(content, expected) and bool((padding == 255).all())
