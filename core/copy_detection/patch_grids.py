"""Binary patch codes of reference images, and of a query image's crops, rotations and flips."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ..images.boxes import FULL_IMAGE_BOX, Box
from ..models.encoder import PATCH_SIZE, Embeddings, PatchEncoder
from .insets import detect_insets

Transform = NDArray[np.floating]
"""A 3x3 matrix that acts on (x, y, 1), with x and y normalized to the image's width and height."""

_PATCH_COUNT = 256
_FINE_PATCH_COUNT = 1024
_COARSE_PATCH_COUNT = 64
_DETAIL_PATCH_COUNT = 36
_MAX_INSETS = 2
_MIRROR = np.array([[-1.0, 0, 1], [0, 1, 0], [0, 0, 1]])
_COS_45 = 0.5**0.5
_ROTATE_45 = np.array([[_COS_45, -_COS_45, 0.5], [_COS_45, _COS_45, 0.5 - _COS_45], [0, 0, 1]])
_ROTATE_90 = _ROTATE_45 @ _ROTATE_45
_CENTER_BOX = (0.12, 0.12, 0.88, 0.88)


@dataclass(frozen=True)
class PatchGrid:
    """The binarized patch embeddings of one crop."""

    codes: NDArray[np.uint8]
    """Packed sign bits of shape (rows, columns, D / 8): as accurate as float32 at 1/32 the size."""
    crop_to_image: Transform = field(default_factory=lambda: np.eye(3))
    """Maps the crop, which may be rotated or mirrored, to the source image."""

    @cached_property
    def embeddings(self) -> Embeddings:
        """The unpacked, L2-normalized codes, of shape (patches, D)."""
        return unpack_codes(self.codes.reshape(-1, self.codes.shape[-1]))

    @cached_property
    def patch_centers(self) -> NDArray[np.complex128]:
        """The center of each patch as x + iy, in units of patches, of shape (patches,)."""
        y, x = np.indices(self.codes.shape[:2]).reshape(2, -1) + 0.5
        return np.asarray(x + 1j * y)

    @property
    def grid_to_image(self) -> Transform:
        """The transform from coordinates in patches to normalized image coordinates."""
        rows, columns, _ = self.codes.shape
        return np.asarray(self.crop_to_image @ np.diag([1 / columns, 1 / rows, 1]))


@dataclass(frozen=True)
class QueryGrids:
    """The patch grids of an image that is checked for copies."""

    crop_grids: Sequence[PatchGrid]
    """Grids at several scales and rotations, to match a copy that fills one of the crops."""
    fine_grid: PatchGrid
    """A high-resolution grid of the full image, to match a small inset at the reference's scale."""


def unpack_codes(codes: NDArray[np.uint8]) -> Embeddings:
    """Convert packed sign bits of shape (..., D / 8) to unit vectors of shape (..., D)."""
    step = np.float32(2 / np.sqrt(8 * codes.shape[-1]))
    return np.asarray(np.unpackbits(codes, axis=-1) * step - step / 2, np.float32)


def embed_reference_grid(encoder: PatchEncoder, reference_image: Image.Image) -> PatchGrid:
    """Return the patch grid of the full `reference_image`."""
    return _embed_crops(encoder, [_extract_crop(reference_image, FULL_IMAGE_BOX, _PATCH_COUNT)])[0]


def embed_query_grids(
    encoder: PatchEncoder, image: Image.Image, is_thumbnail: bool = False
) -> QueryGrids:
    """Return the patch grids of the crops, rotations and flips of `image`.

    `is_thumbnail` skips the inset, 45-degree and fine grids, which cuts the cost to a third.
    """
    full, coarse, fine = (
        _extract_crop(image, FULL_IMAGE_BOX, patch_count)
        for patch_count in (_PATCH_COUNT, _COARSE_PATCH_COUNT, _FINE_PATCH_COUNT)
    )
    # Codes are nearly invariant to mirroring, so only the most likely crops are also mirrored.
    crops = [
        _mirror_crop(full),
        # This order keeps crops of equal shape adjacent, so that the encoder batches them.
        *(_rotate_crop(full, quarter_turns) for quarter_turns in (0, 2, 1, 3)),
        coarse,
        _mirror_crop(coarse),
        _extract_crop(image, FULL_IMAGE_BOX, _DETAIL_PATCH_COUNT),
    ]
    if is_thumbnail:
        grids = _embed_crops(encoder, crops)
        return QueryGrids(grids, grids[1])
    diagonal = _extract_diagonal_crop(image)
    crops += [
        *(_extract_crop(image, box, _PATCH_COUNT) for box in detect_insets(image, _MAX_INSETS)),
        *(_rotate_crop(diagonal, quarter_turns) for quarter_turns in range(4)),
    ]
    *grids, fine_grid = _embed_crops(encoder, [*crops, fine])
    return QueryGrids(grids, fine_grid)


def compute_grid_shape(aspect_ratio: float, cell_count: float) -> tuple[int, int]:
    """Return (columns, rows) for about `cell_count` square cells, at an aspect ratio up to 8:1."""
    aspect_ratio = min(max(aspect_ratio, 1 / 8), 8)
    return max(round((cell_count * aspect_ratio) ** 0.5), 2), max(
        round((cell_count / aspect_ratio) ** 0.5), 2
    )


def build_box_transform(box: Sequence[float]) -> Transform:
    """Return the transform from coordinates normalized to `box` to those of the full image."""
    left, top, right, bottom = box
    return np.array([[right - left, 0, left], [0, bottom - top, top], [0, 0, 1]])


class _Crop(NamedTuple):
    """An encoder input of shape (H, W, 3), and the transform from it to the source image."""

    pixels: NDArray[np.uint8]
    crop_to_image: Transform


def _extract_crop(image: Image.Image, box: Box, patch_count: int) -> _Crop:
    """Resize `box` to about `patch_count` patches, in autocontrasted gray to resist recoloring."""
    left, top, right, bottom = np.multiply(box, image.size * 2).tolist()
    columns, rows = compute_grid_shape((right - left) / (bottom - top), patch_count)
    size = columns * PATCH_SIZE, rows * PATCH_SIZE
    gray = image.convert("L").resize(size, box=(left, top, right, bottom))
    pixels = np.asarray(ImageOps.autocontrast(gray, 1).convert("RGB"))
    return _Crop(pixels, build_box_transform(box))


def _extract_diagonal_crop(image: Image.Image) -> _Crop:
    """Return the center of `image`, rotated by 45 degrees."""
    square = ImageOps.fit(image, (512, 512))
    pixels, crop_to_rotated = _extract_crop(
        square.rotate(45, Image.Resampling.BICUBIC), _CENTER_BOX, _PATCH_COUNT
    )
    margins = (1 - min(image.size) / np.array(image.size)) / 2
    square_to_image = build_box_transform([*margins, *(1 - margins)])
    return _Crop(pixels, square_to_image @ _ROTATE_45 @ crop_to_rotated)


def _rotate_crop(crop: _Crop, quarter_turns: int) -> _Crop:
    rotation = np.linalg.matrix_power(_ROTATE_90, quarter_turns)
    return _Crop(np.rot90(crop.pixels, quarter_turns), crop.crop_to_image @ rotation)


def _mirror_crop(crop: _Crop) -> _Crop:
    return _Crop(crop.pixels[:, ::-1], crop.crop_to_image @ _MIRROR)


def _embed_crops(encoder: PatchEncoder, crops: Sequence[_Crop]) -> list[PatchGrid]:
    pixels, transforms = zip(*crops, strict=True)
    codes = (np.packbits(features > 0, axis=-1) for features in encoder.embed_patches(pixels))
    return list(map(PatchGrid, codes, transforms))
