"""The Load Artwork node, which keeps the alpha channel and metadata that Load Image drops."""

import uuid
from pathlib import Path
from typing import Any

import folder_paths
from PIL import Image

from ..core.errors import CopywardError
from ..core.images.loading import flatten_alpha
from ..core.protection.image_io import read_source_image
from ..core.storage.file_types import READABLE_IMAGE_SUFFIXES, get_suffix
from ..core.storage.listing import compute_stat_signature, list_entries
from .runtime.base_node import BaseNode
from .runtime.host import images_to_tensor
from .runtime.paths import join_relative_path

DETAILS_TYPE = "COPYWARD_DETAILS"
"""The socket type that carries an `ImageFileMetadata`."""


class LoadArtworkNode(BaseNode):
    """Loads a file from the input directory as an IMAGE and its `ImageFileMetadata`."""

    DESCRIPTION = "Loads an image upright, with its transparency, color profile and credits."
    RETURN_TYPES = ("IMAGE", DETAILS_TYPE)
    RETURN_NAMES = ("image", "details")
    OUTPUT_TOOLTIPS = (
        "The image at full size, with alpha if it has any. An animation gives a batch.",
        "The file's name, color profile, credits and frame timing, for Save Artwork.",
    )

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        paths = list_entries(Path(folder_paths.get_input_directory()))
        names = [path.name for path in paths if get_suffix(path.name) in READABLE_IMAGE_SUFFIXES]
        config = {"image_upload": True, "tooltip": "An image in ComfyUI's input directory."}
        return {"required": {"image": (names, config)}}

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> str:
        """Return a cache key that changes with the file's size or modification time."""
        name = inputs.get("image")  # None for a linked input, which is not evaluated yet
        return compute_stat_signature(_resolve_input_path(name)) if name else uuid.uuid4().hex

    @classmethod
    def VALIDATE_INPUTS(cls, image: str) -> bool:
        """Accept any `image`: a file that was just uploaded is not among the choices yet."""
        return True

    def run(self, image: str) -> dict[str, Any]:
        if "clipspace" in image:
            raise CopywardError(
                f"The mask editor has replaced the image with “{image}”, a copy that has the mask "
                "as transparency and no credits. Choose the original again, and paint the mask in "
                "a Load Image node."
            )
        frames, metadata = read_source_image(_resolve_input_path(image))
        first_frame = frames[0]
        properties = {
            f"{len(frames)} frames": metadata.timing,
            "transparency": first_frame.mode == "RGBA",
            "color profile": metadata.icc_profile or metadata.color_chunks,
            "credits": metadata.attribution,
        }
        labels = [f"{first_frame.width} x {first_frame.height}"]
        labels += [label for label, value in properties.items() if value]
        report = f"{', '.join(labels)}. {metadata.note}"
        images = images_to_tensor([_fill_transparent_pixels(frame) for frame in frames])
        return self.build_result((images, metadata), report.strip())


def _fill_transparent_pixels(frame: Image.Image) -> Image.Image:
    """Return `frame` with the background color in its fully transparent pixels, and the same alpha.

    Most nodes ignore alpha, so black line art on a transparent layer would be all black to them.
    """
    if frame.mode == "RGBA":
        alpha = frame.getchannel("A")
        visible_mask = alpha.point(lambda value: 255 if value > 0 else 0)
        frame = Image.composite(frame.convert("RGB"), flatten_alpha(frame), visible_mask)
        frame.putalpha(alpha)
    return frame


def _resolve_input_path(name: str) -> Path:
    input_directory = Path(folder_paths.get_input_directory()).resolve()
    return join_relative_path(input_directory, name.removesuffix(" [input]"), "input")
