"""Restores host state so that a flagged image is retried alone, as if from pasted infotext."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from modules import sd_models

from ..messages import SamplingAttempt
from . import forge_neo
from .guard_client import GenerationItem

_PER_IMAGE_ATTRIBUTES = ("prompt", "negative_prompt", "hr_prompt", "hr_negative_prompt")
_PER_ROW_ATTRIBUTES = ("init_images", "color_corrections")


@dataclass(frozen=True)
class HostLoop:
    """The host's `process_images_inner`, with the arguments after `p` that it was called with."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, p: Any) -> Any:
        return self.function(p, *self.args, **self.kwargs)

    def run_retry(self, p: Any) -> Any:
        """Run without Forge Neo's `conditioning_group`, which belongs to the first run's jobs."""
        args = [None if _is_conditioning_group(value) else value for value in self.args]
        kwargs = {
            name: value for name, value in self.kwargs.items() if not _is_conditioning_group(value)
        }
        return self.function(p, *args, **kwargs)


def restore_model_state(p: Any) -> None:
    """Reset the model state that a finished run leaves in Forge and Forge Neo, before a retry."""
    if not hasattr(sd_models, "forge_model_reload"):
        return
    # A refiner, hires fix or PiD has left its own checkpoint loaded.
    _, is_reloaded = sd_models.forge_model_reload()
    if is_reloaded:
        forge_neo.clear_image_stitch_cache(p)
    p.clear_prompt_cache()  # an edit model reads its input image while it encodes the prompt


def _is_conditioning_group(value: object) -> bool:
    return type(value).__name__ == "ConditioningBatch"


class ProcessingSnapshot:
    """The attributes of `p` before its run. Scripts reference `p`, so it is restored in place."""

    def __init__(self, p: Any) -> None:
        self._p, self._initial_attributes = p, _copy_attributes(vars(p))

    @contextlib.contextmanager
    def restore_for_retry(
        self, item: GenerationItem, attempt: SamplingAttempt, batch_size: int
    ) -> Iterator[None]:
        """Configure `p` to sample only `item`, and restore its current attributes on exit.

        `batch_size` is 1, or a video's frame count.
        """
        p, final_attributes = self._p, dict(vars(self._p))
        row = item.index % p.batch_size
        self._replace_attributes(_copy_attributes(self._initial_attributes))
        for names, index in ((_PER_IMAGE_ATTRIBUTES, item.index), (_PER_ROW_ATTRIBUTES, row)):
            for name in names:
                if isinstance(values := getattr(p, name, None), list) and values:
                    value = values[index % len(values)]
                    setattr(p, name, [value] if names is _PER_ROW_ATTRIBUTES else value)
        p.seed, p.subseed = attempt.seed, item.list_entries["all_subseeds"]
        p.batch_size, p.n_iter = batch_size, 1
        p.do_not_save_grid = True
        try:
            yield
        finally:
            self._replace_attributes(final_attributes)

    def _replace_attributes(self, attributes: dict[str, Any]) -> None:
        vars(self._p).clear()
        vars(self._p).update(attributes)


def _copy_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Copy the attributes, with shallow copies of lists and dicts. Prompt caches stay shared."""
    return {
        name: copy.copy(value) if type(value) in (list, dict) and "cached" not in name else value
        for name, value in attributes.items()
    }
