"""Releases the models and reference libraries that are cached between runs."""

from ..copy_detection.library import clear_library_cache
from ..judges import local
from ..models import clear_model_cache
from ..protection.interface import get_surrogate_models
from . import context


def unload_models() -> None:
    """Clear every cache. A run in progress keeps its own references."""
    context.clear_cache()
    clear_library_cache()
    clear_model_cache()
    get_surrogate_models.cache_clear()
    local.clear_cache()
