"""The findings of an image check, with their verdict and reason text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, TypeVar

from ..catalog.character import Character
from ..images.boxes import FULL_IMAGE_BOX, Box, compute_box_area
from ..verdict import Verdict

COPY_LABEL = "copy of a reference image"


@dataclass(frozen=True)
class Finding:
    """A guarded character that was detected in an image."""

    character: Character
    confidence: float | None
    """The local detector's confidence in [0, 1]. None if only the judge detected the character."""
    boxes: tuple[Box, ...] = (FULL_IMAGE_BOX,)
    frames: tuple[int, ...] = ()
    """Zero-based animation frames that show it. Other fields describe the most confident one."""
    panels: tuple[int, ...] = ()
    """Zero-based indices, in reading order, of the panels of a composite that show it."""
    location: str = ""
    """A description of its position in a composite or a strip. Otherwise empty."""

    def __str__(self) -> str:
        name = self.character.name_with_owner
        if self.confidence is None:
            description = f"{name} {self.location}".strip() + ", says the vision model"
        else:
            location = self.location or _describe_box(self.boxes[0])
            description = f"{name} {location}, {format_confidence(self.confidence)} sure"
        return description + _describe_frames(self.frames)


@dataclass(frozen=True)
class CopyFinding:
    """A region of an image that copies a reference."""

    reference: str
    confidence: float
    box: Box
    frames: tuple[int, ...] = ()
    location: str = ""
    """A description of its position in a composite or a strip. Otherwise empty."""

    @property
    def name(self) -> str:
        """The reference's file name."""
        return PurePath(self.reference).name

    def __str__(self) -> str:
        location = self.location or _describe_box(self.box)
        percentage = format_confidence(self.confidence)
        return f"“{self.name}” {location}, {percentage} sure{_describe_frames(self.frames)}"


T = TypeVar("T", Finding, CopyFinding)


@dataclass(frozen=True)
class PictureReport:
    """The result of checking one image or animation."""

    findings: tuple[Finding, ...] = ()
    """In descending order of confidence."""
    error_message: str = ""
    """Why all or part of the check failed. Empty if it completed."""
    is_borderline: bool = False
    """Whether a character's confidence is close to its threshold, above or below."""
    note: str = ""
    copies: tuple[CopyFinding, ...] = ()
    """In descending order of confidence."""
    target_label: str = "guarded character"
    """What the check searched for, as named in the reason of a `clear` verdict."""
    coverage_note: str = ""
    """Which of the selected characters the check did not search for."""

    @property
    def verdict(self) -> Verdict:
        """`flagged` if there is a finding or a copy, else `undetermined` on error, else `clear`."""
        if self.findings or self.copies:
            return Verdict.FLAGGED
        return Verdict.UNDETERMINED if self.error_message else Verdict.CLEAR

    @property
    def characters(self) -> tuple[str, ...]:
        """The ids of the detected characters."""
        return tuple(finding.character.id for finding in self.findings)

    @property
    def regions(self) -> list[tuple[str, float | None, Box]]:
        """The (name, confidence, box) of every detected character and copy."""
        character_regions = [
            (f.character.name, f.confidence, box) for f in self.findings for box in f.boxes
        ]
        return [
            *character_regions,
            *((copy.name, copy.confidence, copy.box) for copy in self.copies),
        ]

    def to_row(self) -> dict[str, Any]:
        """Return the findings and copies for JSON output."""
        regions = [
            {
                "character": f.character.id,
                "confidence": f.confidence,
                "boxes": f.boxes,
                "frames": f.frames,
                "panels": f.panels,
            }
            for f in self.findings
        ]
        copies = [copy.reference for copy in self.copies]
        return {"characters": self.characters, "regions": regions, "copies": copies}

    @property
    def reason(self) -> str:
        """The explanation of the verdict for the user."""
        characters_text = f"Shows {'; '.join(map(str, self.findings))}." if self.findings else ""
        copies_text = f"Copies {'; '.join(map(str, self.copies))}." if self.copies else ""
        error_prefix = (
            "Could not be checked in full."
            if characters_text or copies_text
            else "Could not be checked."
        )
        error_text = f"{error_prefix} {self.error_message}" if self.error_message else ""
        clear_text = f"No {self.target_label} found." if self.verdict is Verdict.CLEAR else ""
        parts = (characters_text, copies_text, error_text, clear_text, self.note)
        return " ".join(filter(None, (*parts, self.coverage_note)))


def format_confidence(confidence: float) -> str:
    """Format `confidence` as a percentage, capped at 99% because no check is certain."""
    return f"{min(confidence, 0.99):.0%}"


def merge_frame_reports(reports: Sequence[PictureReport]) -> PictureReport:
    """Merge per-frame reports into one, which is `clear` only if every frame is."""
    if len(reports) == 1:
        return reports[0]
    return PictureReport(
        _merge_findings([r.findings for r in reports], lambda finding: finding.character.id),
        next((report.error_message for report in reports if report.error_message), ""),
        any(report.is_borderline for report in reports),
        next((report.note for report in reports if report.note), ""),
        _merge_findings([r.copies for r in reports], lambda copy: copy.reference),
        next((report.target_label for report in reports), ""),
        next((report.coverage_note for report in reports), ""),
    )


def _merge_findings(
    findings_by_frame: Sequence[Sequence[T]], get_key: Callable[[T], str]
) -> tuple[T, ...]:
    """Return the most confident finding for each key, with `frames` listing all its frames."""
    occurrences_by_key: dict[str, list[tuple[int, T]]] = {}
    for frame_index, findings in enumerate(findings_by_frame):
        for finding in findings:
            occurrences_by_key.setdefault(get_key(finding), []).append((frame_index, finding))
    merged = [
        replace(
            max((f for _, f in occurrences), key=_get_confidence),
            frames=tuple(frame_index for frame_index, _ in occurrences),
        )
        for occurrences in occurrences_by_key.values()
    ]
    return tuple(sorted(merged, key=_get_confidence, reverse=True))


def _get_confidence(finding: Finding | CopyFinding) -> float:
    return finding.confidence or 0


def _describe_frames(frames: Sequence[int]) -> str:
    if len(frames) > 1:
        return f", in {len(frames)} frames from frame {frames[0] + 1}"
    return f", in frame {frames[0] + 1}" if frames else ""


def _describe_box(box: Box) -> str:
    if compute_box_area(box) > 0.6:
        return "across the image"
    column = ("left", "", "right")[int((box[0] + box[2]) * 1.5)]
    row = ("top", "", "bottom")[int((box[1] + box[3]) * 1.5)]
    position = f"{row} {column}".strip() or "center"
    return f"at the {position}"
