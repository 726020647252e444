"""Defers saving intermediate images until the images that they belong to are released."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from PIL import Image

from .guard_client import GenerationItem


@dataclass
class _PendingSave:
    owners: list[GenerationItem]
    image: Image.Image
    save: Callable[[], Any]


class DeferredSaveQueue:
    """Pending saves of intermediate images, such as the image before hires fix."""

    def __init__(self) -> None:
        self._pending_saves: list[_PendingSave] = []
        self._discarded_images: list[weakref.ref[Image.Image]] = []

    def add_save(
        self, owners: list[GenerationItem], image: Image.Image, save: Callable[[], Any]
    ) -> None:
        """Call `save` once all `owners` are released, which may be immediately."""
        self._pending_saves.append(_PendingSave(owners, image, save))
        self.flush_released()

    def flush_released(self) -> None:
        """Run the pending saves whose owners are all released."""
        ready_saves = [
            pending
            for pending in self._pending_saves
            if all(item.is_released for item in pending.owners)
        ]
        for pending in ready_saves:
            self._pending_saves.remove(pending)
            pending.save()

    def discard_pending(self) -> None:
        """Drop all pending saves, and record their images for `remove_discarded_extra_images`."""
        self._discarded_images += [weakref.ref(pending.image) for pending in self._pending_saves]
        self._pending_saves.clear()

    def remove_discarded_extra_images(self, processed: Any) -> None:
        """Remove discarded images, with their infotexts, from `processed.extra_images`.

        PiD also returns its upscale of a withheld image, which must not get a separate verdict.
        """
        for index, image in reversed(list(enumerate(getattr(processed, "extra_images", ())))):
            if any(image is reference() for reference in self._discarded_images):
                del processed.extra_images[index]
                infotext_index = len(processed.images) + index
                del processed.infotexts[infotext_index : infotext_index + 1]
