"""The public Python API. Each function has the behavior of the corresponding command."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from .core.checks.context import CheckContext
from .core.checks.copy_scorer import CopyScorer, Scores
from .core.checks.findings import PictureReport
from .core.checks.image_checker import ImageChecker
from .core.checks.prompt_checker import PromptReport, check_prompts
from .core.errors import CopywardError as CopywardError
from .core.errors import ImageError, summarize_error
from .core.errors import ModelError as ModelError
from .core.images.color import convert_to_srgb
from .core.images.loading import (
    DEFAULT_IMAGE_LIMITS,
    count_frames,
    flatten_alpha,
    normalize_frame,
    read_frames,
)
from .core.options import CheckOptions, ProtectOptions, SamplingOptions, ScoreOptions
from .core.protection.batch import BatchProtector
from .core.protection.batch import ProtectedFile as ProtectedFile
from .core.protection.protector import Protected, Protector
from .core.sampling.generation import Generated, generate_image
from .core.verdict import Verdict as Verdict

AnyPath = str | os.PathLike[str]
# Photoshop image resource ids.
_PSD_CHANNEL_IDS, _PSD_VERSION_INFO = 1053, 1057


def check_prompt(prompt: str, checks: CheckOptions | None = None) -> PromptReport:
    """Check whether `prompt` names or describes a guarded character.

    Returns:
        A report, whose verdict is `undetermined` if the check could not run.

    Raises:
        CopywardError: `checks` or a file in the settings directory is invalid.
    """
    return check_prompts(_create_check_context(checks), [prompt])[0]


def check_picture(
    picture: Image.Image | AnyPath, checks: CheckOptions | None = None
) -> PictureReport:
    """Check whether an image shows a guarded character, or copies one of `checks.references`.

    Returns:
        A report, whose verdict is `undetermined` if the check could not run, for example on an
            unreadable file.

    Raises:
        CopywardError: `checks` or a file in the settings directory is invalid.
    """
    checker = ImageChecker(_create_check_context(checks))
    if not isinstance(picture, Image.Image):
        return next(checker.check_files([Path(picture)]))
    try:
        return checker.check_images(list(_iterate_frames(picture)))[0]
    except ImageError as error:
        return PictureReport(error_message=str(error))


def score_picture(
    picture: Image.Image | AnyPath,
    references: AnyPath = "",
    checks: CheckOptions | None = None,
    scoring: ScoreOptions | None = None,
) -> Scores:
    """Find the reference images closest to `picture`, and check whether it copies one.

    Args:
        references: A directory or a library name. Default: the policy's libraries.

    Returns:
        The matches and a report, whose verdict is `undetermined` if `picture` is unreadable.

    Raises:
        CopywardError: The references cannot be read.
    """
    checks = checks or CheckOptions()
    context = _create_check_context(
        replace(checks, references=os.fspath(references) or checks.references)
    )
    return CopyScorer(context, scoring or ScoreOptions()).score_frames(_iterate_frames(picture))


def protect_picture(
    picture: Image.Image,
    options: ProtectOptions | None = None,
    leave_alone: Image.Image | None = None,
) -> Protected:
    """Return a copy of `picture` that image classifiers misclassify.

    The copy has only sRGB pixels. `protect_files` also keeps attribution and color profiles.

    Args:
        leave_alone: A mask. Pixels are unchanged where it is white.

    Raises:
        CopywardError: An image cannot be read, or a model cannot be loaded or run.
    """
    mask = _decode_single_frame(leave_alone).convert("L") if leave_alone else None
    return Protector(options).protect_image(_decode_single_frame(picture), mask)


def protect_files(
    source: AnyPath,
    out: AnyPath,
    options: ProtectOptions | None = None,
    leave_alone: AnyPath | None = None,
) -> list[ProtectedFile]:
    """Save protected copies of an image file, or a directory of them, in the directory `out`.

    Args:
        leave_alone: A mask file, or a directory of masks named like their images.

    Returns:
        One result per file. Its `output` is None if the file could not be protected.

    Raises:
        CopywardError: A model cannot be loaded or run, or `out` cannot be written.
    """
    mask_path = Path(leave_alone) if leave_alone else None
    batch_protector = BatchProtector(Path(out), Protector(options), mask_path)
    return [
        batch_protector.protect_file(source_path, relative_output_path)
        for source_path, relative_output_path in batch_protector.plan_outputs([Path(source)])
    ]


def generate(
    prompt: str,
    model: AnyPath | Any,
    *,
    seed: int = 0,
    negative: str = "",
    steps: int | None = None,
    cfg: float | None = None,
    width: int | None = None,
    height: int | None = None,
    checks: CheckOptions | None = None,
    sampling: SamplingOptions | None = None,
) -> Generated:
    """Generate one image, steered away from guarded characters, and release it only if clear.

    `steps`, `cfg`, `width` and `height` default to the model's own values.

    Args:
        model: A diffusers text-to-image pipeline. A hub id, a diffusers directory or a .safetensors
            checkpoint is also accepted, and is loaded on every call.

    Raises:
        ModelError: The model cannot be loaded or run, or images cannot be checked.
    """
    context = _create_check_context(checks)
    if isinstance(model, str | os.PathLike):
        [prompt_report] = check_prompts(context, [prompt])
        if prompt_report.prompt is None:  # refuse before the slow model load
            return Generated.from_refusal(prompt_report)
        from .core.models.pipelines import load_pipeline

        model = load_pipeline(os.fspath(model))
    from .core.sampling.diffusers_backend import GenerationRequest

    request = GenerationRequest(prompt, seed, negative, steps, cfg, width, height)
    return generate_image(context, model, request, sampling)


def _create_check_context(checks: CheckOptions | None) -> CheckContext:
    """Create the context, and emit its policy's notes as warnings at the API caller's line."""
    context = CheckContext(checks)
    for note in context.policy.notes:
        warnings.warn(note, stacklevel=3)
    return context


def _iterate_frames(image_or_path: Image.Image | AnyPath) -> Iterator[Image.Image]:
    if isinstance(image_or_path, Image.Image):
        yield flatten_alpha(_decode_single_frame(image_or_path))
    else:
        yield from read_frames(Path(image_or_path))


def _select_psd_composite(image: Image.Image) -> Image.Image:
    """Return the composite of a PSD, or raise `ImageError` if it has none.

    Pillow decodes a placeholder as the composite, and a saved selection as transparency.
    """
    resources = {resource_id: data for resource_id, _, data in getattr(image, "resources", ())}
    if resources.get(_PSD_VERSION_INFO, b"")[4:5] == b"\0":  # the hasRealMergedData flag
        raise ImageError("This PSD has no composite. Give the path of its file.")
    has_selection = image.mode == "RGBA" and any(resources.get(_PSD_CHANNEL_IDS, b"")[:4])
    return image.convert("RGB") if has_selection else image


def _decode_single_frame(image: Image.Image) -> Image.Image:
    """Decode a lazily loaded single-frame image to sRGB, or raise `ImageError`."""
    try:
        if count_frames(image) > 1:
            raise ImageError("The image has several frames. Give the path of its file.")
        DEFAULT_IMAGE_LIMITS.validate_size("The image", image.size)
        if image.format == "PSD":
            image = _select_psd_composite(image)
        return convert_to_srgb(normalize_frame(image), image.info.get("icc_profile"))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise ImageError(f"The image cannot be read ({summarize_error(error)}).") from error
