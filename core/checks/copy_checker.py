"""Checks an image for copies of the references in a run's libraries."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from PIL import Image

from ..copy_detection.library import InMemoryLibrary, ReferenceLibrary, open_library
from ..copy_detection.search import ReferenceMatch, search_tiles
from ..errors import CopywardError
from ..images.tiling import TileLayout
from ..models import get_patch_encoder
from .context import CheckContext
from .findings import COPY_LABEL, CopyFinding, PictureReport

_MAX_LISTED_ERRORS = 5
_MATCHES_PER_TILE = 6


class CopyChecker:
    """Checks images against the libraries of `context` and any in-memory `reference_images`.

    Raises:
        CopywardError: If a library cannot be opened or the patch encoder cannot be loaded.
    """

    def __init__(self, context: CheckContext, reference_images: Sequence[Image.Image] = ()) -> None:
        self._threshold = context.policy.copy_threshold
        self._progress = context.progress
        self._encoder = get_patch_encoder(context.settings.patch_model, context.device_manager)
        self.libraries: list[ReferenceLibrary] = [
            open_library(directory, self._encoder, context.progress)
            for directory in context.library_directories
        ]
        if reference_images:
            self.libraries.append(
                InMemoryLibrary(reference_images, self._encoder, context.progress)
            )
        self.reference_count = sum(len(set(library.names)) for library in self.libraries)
        self.read_errors = {
            path: message
            for library in self.libraries
            for path, message in library.read_errors.items()
        }
        # Fail early: an unchanged library loads no model, so a missing one would raise too late.
        self._encoder.embed_patches([])

    def check_image(
        self, image: Image.Image, layout: TileLayout, match_count: int
    ) -> tuple[PictureReport, list[ReferenceMatch]]:
        """Return the report on all copies in `image`, and the `match_count` closest matches.

        While any reference is unreadable, the verdict is never `clear`.

        Raises:
            CopywardError: If the encoder fails or a library's index cannot be read.
        """
        matches = search_tiles(
            image,
            layout,
            self.libraries,
            self._encoder,
            max(match_count, _MATCHES_PER_TILE),
            lambda index: self._progress("Comparing panels", index, len(layout.tiles)),
        )
        copies = tuple(
            CopyFinding(
                match.reference,
                match.score,
                match.box,
                location=layout.describe_location([match.box]),
            )
            for match in matches
            if match.agreement and match.score >= self._threshold
        )
        report = PictureReport(
            copies=copies, target_label=COPY_LABEL, error_message=self.describe_read_errors()
        )
        return report, matches[:match_count]

    def extend_report(
        self, report: PictureReport, image: Image.Image, layout: TileLayout
    ) -> PictureReport:
        """Return the character `report` with the copy check's findings or error added."""
        try:
            copy_report, _ = self.check_image(image, layout, _MATCHES_PER_TILE)
        except CopywardError as error:
            return replace(report, error_message=report.error_message or str(error))
        return replace(
            report,
            copies=copy_report.copies,
            target_label=f"{report.target_label} or {COPY_LABEL}",
            error_message=f"{report.error_message} {copy_report.error_message}".strip(),
        )

    def describe_read_errors(self) -> str:
        """Return the cause and the remedy, or "" if every reference is indexed."""
        if not self.read_errors:
            return ""
        listed_errors = dict(islice(self.read_errors.items(), _MAX_LISTED_ERRORS))
        directories = " and ".join(dict.fromkeys(str(Path(path).parent) for path in listed_errors))
        unlisted_count = len(self.read_errors) - len(listed_errors)
        sentences = [
            f"A copy could be missed, because not every reference in {directories} could be read.",
            *listed_errors.values(),
            *([f"{unlisted_count:,} more could not be read."] if unlisted_count else []),
            "If you do not need a file as a reference, move it out of the library.",
        ]
        return " ".join(sentences)
