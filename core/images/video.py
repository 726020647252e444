"""Classification of a batch as video frames or separate images, which ComfyUI does not mark."""

from collections.abc import Sequence

import numpy as np
from PIL import Image


def is_probable_video(frames: Sequence[Image.Image]) -> bool:
    """Return whether the median pixel difference between consecutive frames is small."""
    if len(frames) < 2:
        return False
    thumbnails = [np.array(frame.resize((32, 32), reducing_gap=2)).ravel() for frame in frames]
    frame_differences = np.abs(np.diff(np.stack(thumbnails) / 255, axis=0)).mean(axis=1)
    # Videos can have fast motion, and a long batch of unrelated images is rare.
    threshold = 0.08 if len(frames) > 8 else 0.04
    return bool(np.median(frame_differences) < threshold)
