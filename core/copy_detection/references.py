"""The stored form of a reference image, which lets a search run without decoding its file."""

import io
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image

from ..images.panels import PixelBox, get_size
from ..images.tiling import compute_layout
from ..models.encoder import PatchEncoder
from ..storage.image_encoding import encode_jpeg
from .patch_grids import PatchGrid, embed_reference_grid

_THUMBNAIL_SIZE = 384
_MIN_TILE_SIZE = 96


class ReferenceRegion(NamedTuple):
    """The region of a file that one `IndexedReference` covers: a frame, or a tile of a frame."""

    frame_index: int
    pixel_box: PixelBox


@dataclass(frozen=True)
class IndexedReference:
    """The patch grid and the thumbnail of one region of a reference file."""

    grid: PatchGrid
    thumbnail: bytes
    """The downscaled region, encoded as JPEG."""

    def decode_thumbnail(self) -> Image.Image:
        """Return the thumbnail as an RGB image."""
        return Image.open(io.BytesIO(self.thumbnail)).convert("RGB")


def embed_regions(
    frames: Iterable[Image.Image], encoder: PatchEncoder, cached_grids: Mapping[bytes, PatchGrid]
) -> Iterator[tuple[ReferenceRegion, IndexedReference]]:
    """Yield each distinct frame of a reference, and each panel or window of a composite one.

    `cached_grids` maps a thumbnail to its grid, and saves the encoder pass for that thumbnail.
    """
    unique_thumbnails: set[bytes] = set()
    for frame_index, frame in enumerate(frames):
        full_tile, *tiles = compute_layout(frame, split_large_scenes=False).tiles
        for tile in full_tile, *(t for t in tiles if min(get_size(t.pixel_box)) >= _MIN_TILE_SIZE):
            downscaled = downscale_to_area(tile.crop_image(frame), _THUMBNAIL_SIZE)
            thumbnail = encode_jpeg(downscaled, quality=85)
            if thumbnail not in unique_thumbnails:
                unique_thumbnails.add(thumbnail)
                grid = cached_grids.get(thumbnail) or embed_reference_grid(encoder, downscaled)
                yield (
                    ReferenceRegion(frame_index, tile.pixel_box),
                    IndexedReference(grid, thumbnail),
                )


def downscale_to_area(image: Image.Image, image_size: int) -> Image.Image:
    """Downscale to at most `image_size` ** 2 pixels, and 16 * `image_size` in either dimension.

    Limiting the area, not the longer dimension, preserves the detail of a long strip.
    """
    scale = min(
        image_size / (image.width * image.height) ** 0.5, 16 * image_size / max(image.size), 1
    )
    size = [max(round(length * scale), 1) for length in image.size]
    return image.resize(size, reducing_gap=3)
