"""Report which models are available locally, and download the missing ones on request."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from huggingface_hub import constants

from ..config.endpoints import list_endpoint_names, read_endpoint_profile
from ..config.settings import Settings, read_settings
from ..errors import CopywardError, ModelError
from ..models.hub import (
    DEFAULT_ALLOW_PATTERNS,
    OPEN_CLIP_FILES,
    TEXT_MODEL_FILES,
    WEIGHT_FILES,
    find_local_model_directory,
    find_missing_files,
    resolve_model_directory,
)
from .diagnostics import Diagnostic, DiagnosticStatus

# A single-file checkpoint has only weights. diffusers gets its configs, a few MB, from the hub.
CHECKPOINT_CONFIG_REPOSITORIES = {
    "SD1.5": "stable-diffusion-v1-5/stable-diffusion-v1-5",
    "SDXL": "stabilityai/stable-diffusion-xl-base-1.0",
}
_CONFIG_FILES = ("model_index.json", "unet/config.json", "vae/config.json", "tokenizer/vocab.json")
_CONFIG_PATTERNS = ("*.json", "*.txt", "*.model")


@dataclass(frozen=True)
class ModelRequirement:
    """A model, the files that it needs to load, and the glob patterns to download."""

    purpose: str
    model_name_or_path: str
    required_files: Sequence[str] = WEIGHT_FILES
    allow_patterns: Sequence[str] = DEFAULT_ALLOW_PATTERNS


def diagnose_models(download: bool) -> Iterator[Diagnostic]:
    """Yield a diagnostic for each required model. With `download`, fetch missing ones first."""
    yield Diagnostic("model folder", DiagnosticStatus.OK, constants.HF_HUB_CACHE)
    try:
        settings = read_settings()
    except CopywardError:  # reported by `diagnose_user_files`
        return
    for model in iterate_required_models(settings):
        try:
            yield _diagnose_model(model, download)
        except ModelError as error:
            yield Diagnostic(f"model for {model.purpose}", DiagnosticStatus.ERROR, str(error))


def iterate_required_models(settings: Settings) -> Iterator[ModelRequirement]:
    """Yield every model that `settings`, checkpoint loading and local endpoints use."""
    yield ModelRequirement("pictures", settings.picture_model, TEXT_MODEL_FILES)
    yield ModelRequirement("prompts", settings.text_model, TEXT_MODEL_FILES)
    yield ModelRequirement("copies", settings.patch_model)
    yield ModelRequirement("LPIPS", settings.perceptual_model)
    yield ModelRequirement("protection", settings.relevance_model)
    yield ModelRequirement("captions", settings.caption_model, TEXT_MODEL_FILES)
    if settings.semantic_model:
        yield ModelRequirement("CL", settings.semantic_model, OPEN_CLIP_FILES, OPEN_CLIP_FILES)
    for family, model_name_or_path in CHECKPOINT_CONFIG_REPOSITORIES.items():
        yield ModelRequirement(
            f"reading {family} checkpoints", model_name_or_path, _CONFIG_FILES, _CONFIG_PATTERNS
        )
    with contextlib.suppress(CopywardError):  # reported by `diagnose_user_files`
        for endpoint_name in list_endpoint_names():
            with contextlib.suppress(CopywardError):
                if model_name_or_path := read_endpoint_profile(endpoint_name).local_model:
                    yield ModelRequirement(
                        f"endpoint {endpoint_name}", model_name_or_path, TEXT_MODEL_FILES
                    )


def _diagnose_model(model: ModelRequirement, download: bool) -> Diagnostic:
    subject = f"model for {model.purpose}"
    get_directory = resolve_model_directory if download else find_local_model_directory
    model_directory = get_directory(
        model.model_name_or_path, model.required_files, model.allow_patterns
    )
    if not model_directory:
        return Diagnostic(
            subject, DiagnosticStatus.PENDING, f"{model.model_name_or_path} is not downloaded yet."
        )
    if missing_files := find_missing_files(model_directory, model.required_files):
        raise ModelError(
            f"{model_directory} has no {missing_files[0]}. Copy the whole model there."
        )
    return Diagnostic(subject, DiagnosticStatus.OK, model.model_name_or_path)
