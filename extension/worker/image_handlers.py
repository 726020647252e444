"""Handlers for Check, Score and Protect. Each yields one `ResultRow` per image."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageOps

from ...core.checks.copy_scorer import CopyScorer
from ...core.checks.image_checker import ImageChecker
from ...core.checks.visualization import annotate_image
from ...core.copy_detection.visualization import render_comparison
from ...core.errors import CopywardError, ImageError
from ...core.images.discovery import find_images
from ...core.images.loading import read_frames, read_image
from ...core.protection.batch import BatchProtector
from ...core.protection.protector import Protector
from ..messages import (
    CheckFilesRequest,
    ImageInputs,
    ProtectFilesRequest,
    ResultRow,
    ScoreFilesRequest,
    SerializedImage,
)
from .context import WorkerContext

_PREVIEW_SIZE = 640


def handle_check(context: WorkerContext, request: CheckFilesRequest) -> Iterator[ResultRow]:
    """Yield each image's verdict, with an annotated preview if requested."""
    image_paths = find_images(_resolve_inputs(context, request.image_inputs))
    checker = ImageChecker(context.create_check_context(request.check_options))
    checker.load_resources()
    reports = checker.check_files(image_paths)
    for index, path in enumerate(image_paths):
        context.progress("Checking images", index, len(image_paths))
        report = next(reports)
        thumbnail = request.with_previews and _load_thumbnail(path)
        preview = (
            SerializedImage.from_image(annotate_image(thumbnail, report)) if thumbnail else None
        )
        yield ResultRow(
            str(path), report.verdict.value, report.reason, report.to_row(), preview, str(path)
        )


def handle_score(context: WorkerContext, request: ScoreFilesRequest) -> Iterator[ResultRow]:
    """Yield each image's closest reference images, with a comparison preview if requested."""
    image_paths = find_images(_resolve_inputs(context, request.image_inputs))
    scorer = CopyScorer(context.create_check_context(request.check_options), request.score_options)
    for index, path in enumerate(image_paths):
        context.progress("Scoring images", index, len(image_paths))
        scores = scorer.score_frames(read_frames(path))
        reason, preview = scores.report.reason, None
        if request.with_previews and scores.picture:
            reason = "\n".join([reason, *map(str, scores.matches)])
            preview = SerializedImage.from_image(
                render_comparison(scores.picture, scores.matches[0].match)
            )
        matches = {"matches": [match.to_row() for match in scores.matches]}
        yield ResultRow(str(path), scores.report.verdict.value, reason, matches, preview, str(path))


def handle_protect(context: WorkerContext, request: ProtectFilesRequest) -> Iterator[ResultRow]:
    """Write a protected copy of each image, and yield its result."""
    sandbox = context.path_sandbox
    input_paths = _resolve_inputs(context, request.image_inputs)
    if request.temporary_directory:
        output_directory = Path(request.temporary_directory)
    else:
        default_directory = str(sandbox.output_directory / "protected")
        output_directory = sandbox.resolve_writable_path(
            request.output_directory.strip() or default_directory
        )
    mask_path = None
    if request.exclusion_mask_path.strip():
        mask_path = sandbox.resolve_readable_path(request.exclusion_mask_path)
    image_index = 0

    def report_progress(task: str, step: int, step_count: int) -> None:
        task = f"Protecting image {image_index + 1} of {len(output_plan)}"
        context.progress(task, image_index * step_count + step, len(output_plan) * step_count)

    protector = Protector(
        request.options, request.paper_options, None, report_progress, context.device_manager
    )
    batch_protector = BatchProtector(output_directory, protector, mask_path, request.force_png)
    output_plan = batch_protector.plan_outputs(input_paths)
    if not request.temporary_directory:
        # A subdirectory could be a symbolic link that leaves the sandbox.
        for subdirectory in {relative_path.parent for _, relative_path in output_plan}:
            sandbox.resolve_writable_path(str(output_directory / subdirectory))
    for image_index, (input_path, relative_path) in enumerate(output_plan):  # noqa: B007
        report_progress("", 0, 2)
        result = batch_protector.protect_file(input_path, relative_path)
        output_path = str(result.output or "")
        reason, fields = result.reason, result.to_dict()
        if request.temporary_directory:  # the caller deletes it, so do not report its paths
            reason, fields = result.summary, fields | {"output": None}
        yield ResultRow(
            str(input_path), result.verdict.value, reason, fields, file_path=output_path
        )


def _resolve_inputs(context: WorkerContext, image_inputs: ImageInputs) -> list[Path]:
    if not (paths := context.path_sandbox.resolve_input_paths(image_inputs)):
        raise CopywardError("There are no images to process. Upload some, or enter a directory.")
    return paths


def _load_thumbnail(path: Path) -> Image.Image | None:
    """Return the image resized for a preview, or None if it is unreadable."""
    with contextlib.suppress(ImageError):  # the result row reports the error
        image = read_image(path)
        # For extreme aspect ratios, keep the shorter edge at least `_PREVIEW_SIZE` / 3.
        max_size = max(_PREVIEW_SIZE, _PREVIEW_SIZE * max(image.size) // (3 * min(image.size)))
        size = min(max_size, max(_PREVIEW_SIZE, *image.size))
        return ImageOps.contain(image, (size, size))
    return None
