"""Finds and reads exclusion masks, which mark the pixels that protection must not change."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path

from PIL import Image, ImageChops

from ..errors import CopywardError, ImageError
from ..images.discovery import has_readable_format, list_images
from ..images.loading import normalize_frame, open_image_file
from ..storage.files import compute_content_hash


@dataclass
class MaskFile:
    """A lazily read mask file. Both properties are cached, and raise `ImageError`."""

    path: Path

    @cached_property
    def content_hash(self) -> str:
        with open_image_file(self.path):
            return compute_content_hash(self.path)

    @cached_property
    def image(self) -> Image.Image:
        """The mask in mode "L", white where the image must not change.

        The file may use any bright color on black, or any color on a transparent background.
        """
        with open_image_file(self.path) as file:
            *color_channels, alpha = normalize_frame(file).convert("RGBA").split()
        mask = alpha if any(alpha.histogram()[:128]) else reduce(ImageChops.lighter, color_channels)
        if not any(mask.histogram()[128:]):
            raise ImageError(
                f"The mask {self.path.name} is empty. Paint white what must not change."
            )
        return mask


class MaskIndex:
    """Maps images to masks. `mask_path` is one mask for all, or a directory matched by name."""

    def __init__(self, mask_path: Path) -> None:
        self._mask_path = mask_path
        self.files = list_images(mask_path) if mask_path.is_dir() else [mask_path]
        # Later entries take precedence, so cat.png is used instead of its source cat.kra.
        self.files.sort(key=has_readable_format)
        self._paths_by_key = {
            _build_match_key(file.relative_to(mask_path)): file
            for file in self.files
            if file != mask_path
        }
        self._shared_mask = None if mask_path.is_dir() else MaskFile(mask_path)
        if self._shared_mask:
            _ = self._shared_mask.image  # raise once here, instead of once per image

    def find_mask(self, image_path: Path) -> MaskFile | None:
        """Return the mask whose relative path is the longest suffix of `image_path`, or None."""
        if self._shared_mask:
            return self._shared_mask
        key = _build_match_key(image_path.absolute())
        key_suffixes = (key[start:] for start in range(len(key)))
        return next(
            (
                MaskFile(self._paths_by_key[suffix])
                for suffix in key_suffixes
                if suffix in self._paths_by_key
            ),
            None,
        )

    def ensure_any_match(self, image_paths: Sequence[Path]) -> None:
        """Raise `CopywardError` if none of `image_paths` has a mask."""
        if not any(map(self.find_mask, image_paths)):
            raise CopywardError(
                f"No mask in {self._mask_path} is named like one of the images. The mask of "
                f"{image_paths[0].name} is {image_paths[0].stem}.png."
            )


def _build_match_key(path: Path) -> tuple[str, ...]:
    """Return the parts of `path`, case-folded, without the extension or a "mask" suffix.

    They are normalized to NFC, because macOS stores accents decomposed and Windows composed.
    """
    *directories, name = (unicodedata.normalize("NFC", part).casefold() for part in path.parts)
    return (*directories, re.sub(r"[ ._-]mask$", "", Path(name).stem))
