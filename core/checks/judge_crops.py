"""Sends images to a judge as crops that fit its input size, and merges the results."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from PIL import Image, ImageOps

from ..catalog.character import Character
from ..images.boxes import FULL_IMAGE_BOX, Box, merge_overlapping_boxes
from ..images.tiling import Tile
from ..judges import Judge
from ..judges.request_builders import MAX_IMAGE_SIZE
from ..progress import ProgressCallback


@dataclass
class TiledJudgeResult:
    """The merged judge results for the crops of one image."""

    boxes: dict[str, list[Box]] = field(default_factory=dict)
    """For each character id that the judge reported, the boxes of the crops that contain it."""
    error_message: str = ""
    """The first error among the crops. Empty if every crop has a valid result."""

    def locate_character(self, character_id: str) -> tuple[Box, ...]:
        """Return the character's merged boxes. The full image is used only if it has no other."""
        boxes = self.boxes[character_id]
        return merge_overlapping_boxes([box for box in boxes if box != FULL_IMAGE_BOX] or boxes)


def judge_images(
    judge: Judge,
    requests: Sequence[tuple[Image.Image, Sequence[Tile]]],
    candidates: Sequence[Character],
    progress: ProgressCallback,
) -> list[TiledJudgeResult]:
    """Return one result for each (image, tiles to send) in `requests`."""
    crops = [_crop_for_judge(image, tile) for image, tiles in requests for tile in tiles]
    crop_results = iter(judge.classify_images(crops, candidates, progress))
    results = []
    for _, tiles in requests:
        result = TiledJudgeResult()
        results.append(result)
        for tile in tiles:
            crop_result = next(crop_results)
            result.error_message = result.error_message or crop_result.error_message
            for character_id in crop_result.character_ids:
                result.boxes.setdefault(character_id, []).append(tile.box)
    return results


def _crop_for_judge(image: Image.Image, tile: Tile) -> Image.Image:
    """Crop and downscale immediately, so that all crops of a large image fit in memory."""
    crop = tile.crop_image(image)
    if crop is image or max(crop.size) <= MAX_IMAGE_SIZE:
        return crop
    return ImageOps.contain(crop, (MAX_IMAGE_SIZE, MAX_IMAGE_SIZE))
