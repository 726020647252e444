"""Merges retried images and the deferred grid into the host's `Processed`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from modules import images, processing, shared
from PIL import Image

from .generation_pass import Placeholder
from .patching import patch_attribute

_LIST_ATTRIBUTES = ("all_prompts", "all_negative_prompts", "all_seeds")


def patch_filename_numbers(p: Any, index: int) -> AbstractContextManager[None]:
    """Keep the original `[batch_number]` and `[generation_number]` for a retry of `index`."""
    overrides = {}
    if p.batch_size > 1:
        batch_number = index % p.batch_size + 1
        overrides["batch_number"] = lambda _: batch_number
    if p.batch_size * p.n_iter > 1:
        overrides["generation_number"] = lambda _: index + 1
    generator_class = images.FilenameGenerator
    return patch_attribute(
        generator_class, "replacements", generator_class.replacements | overrides
    )


def replace_placeholder(
    processed: Any,
    placeholder: Placeholder,
    frames: Sequence[Image.Image],
    infotexts: Sequence[str],
) -> None:
    """Replace `placeholder` by one image, or by a video's frames, each with its infotext.

    If a script has removed or replaced the placeholder, `frames` are appended.
    """
    indices = (index for index, image in enumerate(processed.images) if image is placeholder.image)
    start_index = next(indices, len(processed.images))
    processed.images[start_index : start_index + 1] = frames
    processed.infotexts[placeholder.infotext_index : placeholder.infotext_index + 1] = infotexts
    if shared.opts.enable_pnginfo:
        for frame, infotext in zip(frames, infotexts, strict=False):
            frame.info["parameters"] = infotext
    if placeholder.infotext_index == 0:
        processed.info = infotexts[0]


def merge_parameters(processed: Any, index: int, retry_processed: Any) -> None:
    """Copy a retry's prompts and seeds into the lists of `processed`, starting at `index`."""
    for name in _LIST_ATTRIBUTES:
        values = getattr(retry_processed, name)
        getattr(processed, name)[index : index + len(values)] = values
    if index == 0:
        processed.seed = retry_processed.seed


def add_grid(p: Any, processed: Any, image_count: int) -> None:
    """Return or save a grid of the first `image_count` images, as the host's settings specify."""
    opts, grid_images = shared.opts, processed.images[:image_count]
    if not (opts.return_grid or opts.grid_save) or (image_count < 2 and opts.grid_only_if_multiple):
        return
    grid = images.image_grid(grid_images, p.batch_size)
    parameter_lists = p.all_prompts, p.all_seeds, p.all_subseeds
    infotext = processing.create_infotext(p, *parameter_lists, use_main_prompt=True)
    if opts.return_grid:
        if opts.enable_pnginfo:
            grid.info["parameters"] = infotext
        processed.images.insert(0, grid)
        processed.infotexts.insert(0, infotext)
        processed.index_of_first_image, processed.info = 1, infotext
    if opts.grid_save:
        images.save_image(
            *(grid, p.outpath_grids, "grid", p.all_seeds[0], p.all_prompts[0], opts.grid_format),
            info=infotext,
            short_filename=not opts.grid_extended_filename,
            p=p,
            grid=True,
        )
