"""The Infringement Detector: combines the local detector, the judge and the copy checker."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image
from scipy.special import logit

from ..catalog.character import Character, format_character_names
from ..detection.design_allowlist import DesignAllowlist
from ..detection.detector import Detection, Detector, merge_tile_detections
from ..errors import CopywardError, ImageError
from ..images.boxes import Box, compute_overlap_ratio, merge_overlapping_boxes
from ..images.loading import read_frames
from ..images.tiling import Tile, TileLayout, compute_judge_tiles, compute_layout
from ..models import get_image_encoder
from ..storage.listing import compute_stat_signature
from ..storage.settings_directory import get_allowlist_directory
from .context import CheckContext
from .findings import Finding, PictureReport, merge_frame_reports
from .judge_crops import TiledJudgeResult, judge_images

if TYPE_CHECKING:
    from .copy_checker import CopyChecker

# Log-odds above or below the threshold. At the default threshold this spans 10% to 90%.
_BORDERLINE_LOGIT_MARGIN = 2.2
_MAX_LISTED_NAME_COUNT = 3
_JUDGE_BATCH_PIXELS = 32 * 1024 * 1024


@dataclass(frozen=True)
class _LocalResult:
    """The result for one image before the judge is consulted."""

    report: PictureReport
    layout: TileLayout
    borderline_boxes: tuple[Box, ...] = ()
    """The boxes of the detections that set `report.is_borderline`."""


class ImageChecker:
    """Checks images against the policy of `context`.

    A failed check does not raise. Its report has an `error_message` and is never `clear`.
    """

    def __init__(self, context: CheckContext) -> None:
        self._context = context
        self._thresholds = context.policy.thresholds
        self._resources: tuple[Detector, DesignAllowlist | None] | None = None
        self._copy_checker: CopyChecker | None = None
        self._coverage_note, self._load_error = _describe_coverage(context)

    def load_resources(self) -> str:
        """Load the models and libraries once. Return the error message, or "" on success."""
        if not self._resources and not self._load_error:
            try:
                if self._context.library_directories:
                    from .copy_checker import CopyChecker  # lazy, to shorten host startup

                    self._copy_checker = CopyChecker(self._context)
                self._resources = self._load_detector()
            except CopywardError as error:
                self._load_error = str(error)
        return self._load_error

    def get_blocking_error(self) -> str:
        """Return why no image can be `clear` in this run, or "" if one can."""
        return self.load_resources() or (
            self._copy_checker.describe_read_errors() if self._copy_checker else ""
        )

    def check_images(self, images: Sequence[Image.Image]) -> list[PictureReport]:
        """Return one report for each of `images`, in order."""
        results = []
        for completed_count, image in enumerate(images):
            self._context.progress("Checking images", completed_count, len(images))
            result = self._detect_characters(image, use_zoom_crops=True)
            if self._copy_checker:
                report = self._copy_checker.extend_report(result.report, image, result.layout)
                result = replace(result, report=report)
            results.append(result)
        reports = [result.report for result in results]
        judge, mode = self._context.judge, self._context.options.judge
        judged_indices = [i for i, r in enumerate(reports) if mode == "all" or r.is_borderline]
        candidates = [c for c in self._context.guarded_characters if _can_be_judged(c)]
        if judge and mode != "local" and judged_indices and candidates:
            requests = [(images[i], self._select_judge_tiles(results[i])) for i in judged_indices]
            judge_results = judge_images(judge, requests, candidates, self._context.progress)
            for index, judge_result in zip(judged_indices, judge_results, strict=True):
                reports[index] = self._apply_judge_result(results[index], judge_result)
        return [replace(report, coverage_note=self._coverage_note) for report in reports]

    def check_preview(self, image: Image.Image) -> PictureReport:
        """Check a sampling preview with one local pass per tile. The result is never final."""
        return self._detect_characters(image, use_zoom_crops=False).report

    def is_confident(self, finding: Finding) -> bool:
        """Return whether the confidence of `finding` is above the borderline range."""
        return (
            self._compute_logit_margin(finding.character.id, finding.confidence or 0)
            >= _BORDERLINE_LOGIT_MARGIN
        )

    def check_files(self, paths: Iterable[Path]) -> Iterator[PictureReport]:
        """Yield one report for all frames of each file, in order and in bounded memory."""
        frames = (
            (file_index, frame)
            for file_index, path in enumerate(paths)
            for frame in _read_frames_or_error(path)
        )
        for _, reports in itertools.groupby(self._check_stream(frames), key=lambda pair: pair[0]):
            yield merge_frame_reports([report for _, report in reports])

    def _check_stream(
        self, frames: Iterable[tuple[int, Image.Image | ImageError]]
    ) -> Iterator[tuple[int, PictureReport]]:
        """Yield (file index, report) for each (file index, frame or read error)."""
        # A judge handles several images concurrently. The local detector gains nothing by batching.
        pixel_budget = 0 if self._context.options.judge == "local" else _JUDGE_BATCH_PIXELS
        for batch in _batch_frames(frames, pixel_budget):
            reports = iter(
                self.check_images([f for _, f in batch if not isinstance(f, ImageError)])
            )
            for file_index, frame in batch:
                if isinstance(frame, ImageError):
                    yield file_index, PictureReport(error_message=str(frame))
                else:
                    yield file_index, next(reports)

    def _load_detector(self) -> tuple[Detector, DesignAllowlist | None]:
        """Return the cached detector and allowlist. A locked policy has no allowlist."""
        context = self._context
        encoder = get_image_encoder(context.settings.picture_model, context.device_manager)
        detector = context.get_or_build(
            encoder, lambda: Detector(context.catalog, encoder, context.progress)
        )
        if context.policy.locked:
            return detector, None
        key = (detector, compute_stat_signature(get_allowlist_directory()))
        build_allowlist = partial(DesignAllowlist, detector, encoder, context.progress)
        return detector, context.get_or_build(key, build_allowlist)

    def _detect_characters(self, image: Image.Image, use_zoom_crops: bool) -> _LocalResult:
        layout = compute_layout(image)
        self.load_resources()
        if not self._resources:
            return _LocalResult(PictureReport(error_message=self._load_error), layout)
        detector, allowlist = self._resources
        tile_results = []
        try:
            for tile_result in detector.detect_tiles(
                image, layout, self._thresholds, use_zoom_crops
            ):
                tile_results.append(tile_result)
                if use_zoom_crops and len(tile_results) < len(layout.tiles):
                    self._context.progress("Checking panels", len(tile_results), len(layout.tiles))
            allowed_ids = (
                allowlist.get_allowed_ids(tile_results, self._thresholds)
                if allowlist
                else [set()] * len(tile_results)
            )
        except CopywardError as error:
            return _LocalResult(PictureReport(error_message=str(error)), layout)
        results_with_allowed_ids = list(zip(tile_results, allowed_ids, strict=True))
        detections_by_tile = [
            [d for d in tile_result.detections if d.character_id not in ids]
            for tile_result, ids in results_with_allowed_ids
        ]
        detections = merge_tile_detections(layout.tiles, detections_by_tile, self._thresholds)
        allowed_detections = [
            d
            for tile_result, ids in results_with_allowed_ids
            for d in tile_result.detections
            if d.character_id in ids
        ]
        allowed_characters = [
            finding.character for finding in self._build_findings(allowed_detections, layout)
        ]
        # Reversed, so that each character's most confident detection is the one that remains.
        top_margins = {
            d.character_id: self._compute_logit_margin(d.character_id, d.confidence)
            for d in reversed(detections)
        }
        borderline_boxes = tuple(
            d.box
            for d in detections
            if top_margins[d.character_id] < _BORDERLINE_LOGIT_MARGIN
            and self._compute_logit_margin(d.character_id, d.confidence) > -_BORDERLINE_LOGIT_MARGIN
        )
        note = ""
        if allowed_characters:
            names = format_character_names(allowed_characters)
            note = f"It resembles {names}, but is one of your own designs."
        report = PictureReport(
            self._build_findings(detections, layout),
            is_borderline=bool(borderline_boxes),
            note=note,
        )
        return _LocalResult(report, layout, borderline_boxes)

    def _compute_logit_margin(self, character_id: str, confidence: float) -> float:
        """Return `confidence` minus the character's threshold, in log-odds."""
        return float(logit(confidence) - logit(self._thresholds[character_id]))

    def _build_findings(
        self, detections: Sequence[Detection], layout: TileLayout
    ) -> tuple[Finding, ...]:
        """Return one finding per character, from its `detections` that reach the threshold."""
        findings: dict[str, Finding] = {}
        for detection in detections:
            if detection.confidence < self._thresholds[detection.character_id]:
                continue
            character = self._context.catalog[detection.character_id]
            finding = findings.get(detection.character_id) or Finding(
                character, detection.confidence, ()
            )
            findings[detection.character_id] = replace(
                finding, boxes=merge_overlapping_boxes([*finding.boxes, detection.box])
            )
        return tuple(
            replace(
                finding,
                panels=layout.locate_panels(finding.boxes),
                location=layout.describe_location(finding.boxes),
            )
            for finding in findings.values()
        )

    def _select_judge_tiles(self, result: _LocalResult) -> list[Tile]:
        """Return the tiles to send. In `doubtful` mode, only those with a borderline detection."""
        return [
            tile
            for tile in compute_judge_tiles(result.layout)
            if self._context.options.judge == "all"
            or any(compute_overlap_ratio(tile.box, box) for box in result.borderline_boxes)
        ]

    def _apply_judge_result(
        self, local_result: _LocalResult, judge_result: TiledJudgeResult
    ) -> PictureReport:
        """Add the judge's detections, and drop the borderline findings that it does not confirm."""
        report = local_result.report
        # A workflow selects the judge, so under a locked policy the judge cannot remove findings.
        # Nor can it after an error, since the failed crop may contain the character.
        can_rule_out = not (self._context.policy.locked or judge_result.error_message)
        dropped = [
            f
            for f in report.findings
            if can_rule_out
            and not (
                f.character.own or self.is_confident(f) or f.character.id in judge_result.boxes
            )
        ]
        # A judge's crop spans several panels, so it has a position but no panel index.
        describe_position = local_result.layout.describe_position
        boxes_by_id = {
            character_id: judge_result.locate_character(character_id)
            for character_id in judge_result.boxes
            if character_id not in report.characters
        }
        added = [
            Finding(
                self._context.catalog[character_id],
                None,
                boxes,
                location=describe_position(boxes[0]),
            )
            for character_id, boxes in boxes_by_id.items()
        ]
        dropped_characters = [finding.character for finding in dropped]
        ruled_out_note = (
            f"The vision model ruled out {format_character_names(dropped_characters)}."
            if dropped
            else ""
        )
        return replace(
            report,
            findings=(*(f for f in report.findings if f not in dropped), *added),
            error_message=f"{report.error_message} {judge_result.error_message}".strip(),
            note=f"{ruled_out_note} {report.note}".strip(),
        )


def _describe_coverage(context: CheckContext) -> tuple[str, str]:
    """Return a note on the selected prompt-only characters, and an error if there is no other."""
    characters = [c for c in context.guarded_characters if c.category == "character"]
    prompt_only = [character for character in characters if character.prompt_only]
    if not prompt_only:
        return "", ""
    if len(prompt_only) <= _MAX_LISTED_NAME_COUNT:
        subject = format_character_names(prompt_only)
    else:
        subject = f"{len(prompt_only):,} of the {len(characters):,} selected characters"
    verb = "is" if len(prompt_only) == 1 else "are"
    note = f"{subject} {verb} guarded in prompts only."
    if len(prompt_only) < len(characters) or context.policy.libraries:
        return note, ""
    return "", (
        f"{note} Add a character with 3 to 10 images of it and select that, or select others too."
    )


def _can_be_judged(character: Character) -> bool:
    return character.is_guarded_in_images and (not character.own or bool(character.description))


def _read_frames_or_error(path: Path) -> Iterator[Image.Image | ImageError]:
    try:
        yield from read_frames(path)
    except ImageError as error:
        yield error


def _batch_frames(
    frames: Iterable[tuple[int, Image.Image | ImageError]], pixel_budget: int
) -> Iterator[list[tuple[int, Image.Image | ImageError]]]:
    """Yield batches of about `pixel_budget` pixels. A frame counts as at least one megapixel."""
    batch, pixel_count = [], 0
    for file_index, frame in frames:
        batch.append((file_index, frame))
        pixel_count += (
            0 if isinstance(frame, ImageError) else max(frame.width * frame.height, 10**6)
        )
        if pixel_count >= pixel_budget:
            yield batch
            batch, pixel_count = [], 0
    if batch:
        yield batch
