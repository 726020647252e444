"""Early stopping's hit and false positive rates, with degraded images in place of previews."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import numpy as np
from PIL import Image, ImageFilter

from ..core.checks.context import CheckContext
from ..core.checks.image_checker import ImageChecker
from ..core.errors import ModelError
from ..core.images.discovery import list_images
from ..core.images.loading import read_image
from ..core.progress import ProgressCallback

_IMAGE_SIZE = 384


def _add_noise(image: Image.Image) -> Image.Image:
    noise = np.random.default_rng(0).normal(0, 40, (_IMAGE_SIZE, _IMAGE_SIZE, 3))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


_DEGRADATIONS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "blur_4": lambda image: image.filter(ImageFilter.GaussianBlur(4)),
    "blur_10": lambda image: image.filter(ImageFilter.GaussianBlur(10)),
    "noise_40": _add_noise,
    "size_64": lambda image: image.resize((64, 64)),
}


def run_benchmark(data_directory: Path, progress: ProgressCallback) -> dict[str, float]:
    checker = ImageChecker(CheckContext())
    negatives = [
        path
        for path in list_images(data_directory / "negatives")
        if not path.name.startswith("other-")
    ]
    paths = [*list_images(data_directory / "generated"), *negatives]
    scores: dict[str, list[bool]] = defaultdict(list)
    for index, path in enumerate(paths):
        progress("Checking previews", index, len(paths))
        image = read_image(path).resize((_IMAGE_SIZE, _IMAGE_SIZE))
        for name, degrade in _DEGRADATIONS.items():
            report = checker.check_preview(degrade(image))
            if report.error_message:
                raise ModelError(report.error_message)
            confident_ids = {
                finding.character.id for finding in report.findings if checker.is_confident(finding)
            }
            if path in negatives:
                scores[f"false_stops_{name}"].append(bool(confident_ids))
            else:
                scores[f"stopped_{name}"].append(path.parent.name in confident_ids)
                scores[f"misnamed_{name}"].append(
                    bool(confident_ids) and path.parent.name not in confident_ids
                )
    return {name: fmean(values) for name, values in sorted(scores.items())}
