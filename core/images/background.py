"""Selection of a background color on which all content of a transparent image is visible."""

import math

import numpy as np
from PIL import Image

_WHITE = 255
_CANDIDATE_LEVELS = (_WHITE, 0, 128, 192, 64)  # gray levels, in order of preference
_MIN_CONTRAST = 55  # luma levels
_MIN_ALPHA, _TRANSLUCENT_ALPHA, _OPAQUE_ALPHA = 4, 192, 250
_ANALYSIS_PIXELS = 512 * 512
_MAX_STROKE_WIDTH = 0.02  # relative to the square root of the image's area
# An edge fringe, which lies between transparent and colored pixels, has a ratio of 1.
_MIN_EXPOSURE_RATIO = 2
# A hidden area is negligible if it is under both fractions: of the image, and of its content.
_NEGLIGIBLE_IMAGE_FRACTION, _NEGLIGIBLE_CONTENT_FRACTION = 0.0005, 0.05


def choose_background(image: Image.Image) -> int:
    """Return the gray level for an RGBA image: white, unless content would vanish on it.

    A pixel is low-contrast if its luma is close to the background's. Such a pixel is hidden if it
    is in a thin stroke, or in a low-contrast region that borders mostly on transparency. So white
    inside a dark outline, and the light fringe of a cutout, do not count.
    """
    if not any(image.getchannel("A").histogram()[:_OPAQUE_ALPHA]):
        return _WHITE
    from scipy import ndimage  # slow to import

    factor = math.ceil(math.sqrt(image.width * image.height / _ANALYSIS_PIXELS))
    luma, alpha = np.asarray(image.reduce(factor).convert("LA"), np.int16).transpose(2, 0, 1)
    content_mask = alpha >= _MIN_ALPHA
    stroke_width = max(round(_MAX_STROKE_WIDTH * math.sqrt(alpha.size)), 3)
    stroke_mask = content_mask & ~ndimage.grey_opening(content_mask, stroke_width | 1)
    translucent_mask = ndimage.minimum_filter(content_mask & (alpha < _TRANSLUCENT_ALPHA), 5)
    exposed_mask = ndimage.maximum_filter(~content_mask, 3) | translucent_mask
    negligible_area = min(
        _NEGLIGIBLE_IMAGE_FRACTION * content_mask.size,
        _NEGLIGIBLE_CONTENT_FRACTION * content_mask.sum(),
    )
    hidden_areas = {}
    for level in _CANDIDATE_LEVELS:
        low_contrast_mask = content_mask & (np.abs(luma - level) < _MIN_CONTRAST)
        enclosed_mask = ndimage.maximum_filter(content_mask & ~low_contrast_mask, 3)
        labels, _ = ndimage.label(low_contrast_mask, np.ones((3, 3)))
        exposure, enclosure = (
            np.bincount(labels.ravel(), mask.ravel()) for mask in (exposed_mask, enclosed_mask)
        )
        in_exposed_region = (exposure >= _MIN_EXPOSURE_RATIO * enclosure)[labels]
        hidden_areas[level] = np.count_nonzero(
            low_contrast_mask & (stroke_mask | in_exposed_region)
        )
        if hidden_areas[level] <= negligible_area:
            return level
    return min(hidden_areas, key=hidden_areas.__getitem__)
