"""The Save Artwork node, which writes the original's metadata and omits the workflow."""

from pathlib import Path
from typing import Any

import folder_paths
from torch import Tensor

from ..core.errors import CopywardError
from ..core.protection.image_io import ImageFileMetadata, encode_artwork
from ..core.protection.stealth import remove_stealth_payload
from ..core.storage.files import iterate_numbered_paths
from ..core.storage.locks import write_new_file
from .load_artwork import DETAILS_TYPE
from .runtime.base_node import BaseNode
from .runtime.host import tensor_to_images_with_alpha
from .runtime.paths import join_relative_path


class SaveArtworkNode(BaseNode):
    """Saves an IMAGE as one file per image, or as one animation, and never overwrites a file."""

    DESCRIPTION = "Saves images with their color profile and credits, and without the workflow."
    OUTPUT_NODE = True
    RETURN_TYPES = ()

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        directory_config = {
            "default": "protected",
            "tooltip": "A directory inside ComfyUI's output directory.",
        }
        file_type_config = {
            "tooltip": "png keeps every pixel, transparency and animation. jpeg is smaller."
        }
        return {
            "required": {
                "images": ("IMAGE", {"tooltip": "The images to save."}),
                "folder": ("STRING", directory_config),
                "file_type": (["png", "jpeg"], file_type_config),
            },
            "optional": {"details": (DETAILS_TYPE, {"tooltip": "From Load Artwork."})},
        }

    def run(
        self, images: Tensor, folder: str, file_type: str, details: ImageFileMetadata | None = None
    ) -> dict[str, Any]:
        metadata, as_jpeg = details or ImageFileMetadata(), file_type == "jpeg"
        if as_jpeg and (images[..., 3:] < 1).any():
            raise CopywardError(
                "`file_type` is jpeg, which would lose this image's transparency. Choose png."
            )
        output_root = Path(folder_paths.get_output_directory()).resolve()
        output_directory = join_relative_path(output_root, folder.strip(), "output")
        file_name = f"{metadata.name or 'artwork'}.{'jpg' if as_jpeg else 'png'}"

        frames = [remove_stealth_payload(image) for image in tensor_to_images_with_alpha(images)]
        if as_jpeg:
            frames = [frame.convert("RGB") for frame in frames]
        is_animation = metadata.timing and len(metadata.timing.frame_durations_ms) == len(frames)
        frames_per_file = [frames] if is_animation else [[frame] for frame in frames]
        saved_paths = [
            write_new_file(
                output_directory,
                iterate_numbered_paths(output_directory / file_name),
                encode_artwork(file_frames, metadata, as_jpeg),
            )
            for file_frames in frames_per_file
        ]
        subfolder = output_directory.relative_to(output_root).as_posix()
        return {
            "ui": {
                "images": [
                    {"filename": path.name, "subfolder": subfolder, "type": "output"}
                    for path in saved_paths
                ],
                "text": [
                    f"Saved as {path.relative_to(output_root.parent)}" for path in saved_paths
                ],
            }
        }
