"""Load and validate the forget images and their captions, before any model is loaded."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from ...core.errors import CopywardError, ImageError
from ...core.images.boxes import CROP_SIZE
from ...core.images.discovery import find_images
from ...core.images.loading import read_image
from ...core.progress import ProgressCallback
from .captions import read_captions

MAX_FORGET_IMAGES = 5_000
_ONETRAINER_LABELS = ("-masklabel", "-condlabel")
_MASK_DIRECTORIES = ("mask", "masks")
_MASK_SUFFIX = re.compile(r"[._-]mask$")
_MIN_BINARY_FRACTION = 0.9


@dataclass(frozen=True)
class ForgetDataset:
    """The images to unlearn, with their captions."""

    images: list[Image.Image]
    """Resized to `CROP_SIZE` × `CROP_SIZE`, the reward model's input size."""
    captions: list[str]
    read_errors: list[str]
    """The error message of each skipped file."""


def load_dataset_directory(dataset_directory: Path, progress: ProgressCallback) -> ForgetDataset:
    """Load a directory's images and captions, without masks and conditioning images.

    Raises:
        CopywardError: The directory is missing, has no usable image or over `MAX_FORGET_IMAGES`, or
            has a malformed caption table.
    """
    if not dataset_directory.is_dir():
        raise CopywardError(
            f"There is no directory at {dataset_directory}. Name the directory of training images."
        )
    image_paths = find_images([dataset_directory])
    stems = {
        path.stem.lower()
        for path in image_paths
        if path.parent.name.lower() not in _MASK_DIRECTORIES
    }
    image_paths = [path for path in image_paths if not _is_annotation(path, stems)]
    if not image_paths:
        raise CopywardError(
            f"{dataset_directory} has only masks. Give the directory of the images."
        )
    if len(image_paths) > MAX_FORGET_IMAGES:
        raise CopywardError(
            f"{dataset_directory} has {len(image_paths):,} images. "
            f"Choose at most {MAX_FORGET_IMAGES:,} typical ones."
        )
    return load_dataset_files(image_paths, read_captions(dataset_directory, image_paths), progress)


def _is_annotation(path: Path, image_stems: Collection[str]) -> bool:
    """Return whether `path` is another image's mask or conditioning image."""
    stem = path.stem.lower()
    if stem.endswith(_ONETRAINER_LABELS):
        return True
    image_stem = _MASK_SUFFIX.sub("", stem)
    has_mask_name = image_stem != stem or path.parent.name.lower() in _MASK_DIRECTORIES
    if not (has_mask_name and image_stem in image_stems):
        return False
    try:  # oni_mask.png beside oni.png may be a painting of a mask
        histogram = read_image(path).convert("L").histogram()
    except ImageError:
        return False
    return histogram[0] + histogram[-1] >= _MIN_BINARY_FRACTION * sum(histogram)


def load_dataset_files(
    image_paths: Sequence[Path], captions: list[str], progress: ProgressCallback
) -> ForgetDataset:
    """Load `image_paths`, skipping unreadable files. Raises `CopywardError` if all are."""
    images, read_errors = [], []
    for index, path in enumerate(image_paths):
        progress("Loading the images", index, len(image_paths))
        try:
            images.append(read_image(path).resize((CROP_SIZE, CROP_SIZE), reducing_gap=3))
        except ImageError as error:
            read_errors.append(str(error))
    if read_errors and not images:
        raise CopywardError(f"None of the training images can be read. {read_errors[0]}")
    return ForgetDataset(images, captions, read_errors)
