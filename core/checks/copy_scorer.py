"""The CL Scorer: ranks the closest references, each with its copy score and copyright loss (CL)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..copy_detection.search import ReferenceMatch
from ..errors import CopywardError
from ..images.boxes import crop_and_resize
from ..images.tiling import compute_layout
from ..models import get_loss_model
from ..models.distances import Distances, LossModel
from ..options import ScoreOptions
from .context import CheckContext
from .copy_checker import CopyChecker
from .findings import PictureReport, merge_frame_reports


@dataclass(frozen=True)
class ScoredMatch:
    """A match with its copyright loss and that loss's semantic and perceptual terms."""

    match: ReferenceMatch
    cl: float | None = None
    """None, like `cl_sem` and `cl_perc`, if the loss could not be computed."""
    cl_sem: float | None = None
    cl_perc: float | None = None

    def to_row(self) -> dict[str, Any]:
        """Return the match's fields for JSON output."""
        return {
            "reference": self.match.reference,
            "score": self.match.score,
            "cl": self.cl,
            "cl_sem": self.cl_sem,
            "cl_perc": self.cl_perc,
        }

    def __str__(self) -> str:
        loss = "" if self.cl is None else f", CL {self.cl:.2f}"
        return f"{PurePath(self.match.reference).name}: score {self.match.score:.2f}{loss}"


@dataclass(frozen=True)
class Scores:
    """The copy report and the closest matches for one image or animation."""

    report: PictureReport
    matches: Sequence[ScoredMatch] = ()
    """In descending order of evidence."""
    picture: Image.Image | None = None
    """The image that `matches` refer to. For an animation, the frame with the best match."""

    @property
    def evidence(self) -> float:
        """The best match's evidence, or -1 if there is no match."""
        return self.matches[0].match.evidence if self.matches else -1


class CopyScorer:
    """Scores images against the libraries of `context` and any in-memory `reference_images`.

    Raises:
        CopywardError: If there are no references, or a library or model cannot be loaded.
    """

    def __init__(
        self,
        context: CheckContext,
        options: ScoreOptions,
        reference_images: Sequence[Image.Image] = (),
    ) -> None:
        if not (context.library_directories or reference_images):
            raise CopywardError("There is nothing to compare with. Choose the reference images.")
        self.checker = CopyChecker(context, reference_images)
        self._options = options
        self._loss_model: LossModel = get_loss_model(context.settings, context.device_manager)

    def score_frames(self, frames: Iterable[Image.Image]) -> Scores:
        """Score the frames of an image or animation. Errors are returned in the report."""
        reports: list[PictureReport] = []
        best_matches: list[ReferenceMatch] = []
        best_frame, error_message = None, ""
        try:
            for frame in frames:
                layout = compute_layout(frame)
                report, matches = self.checker.check_image(frame, layout, self._options.matches)
                reports.append(report)
                if not best_matches or matches[0].evidence > best_matches[0].evidence:
                    best_matches, best_frame = matches, frame
        except CopywardError as error:
            error_message = str(error)
        try:
            scored_matches = self._score_matches(best_frame, best_matches) if best_frame else []
        except CopywardError as error:
            scored_matches, error_message = (
                list(map(ScoredMatch, best_matches)),
                error_message or str(error),
            )
        report = merge_frame_reports(reports)
        return Scores(
            replace(report, error_message=f"{error_message} {report.error_message}".strip()),
            scored_matches,
            best_frame,
        )

    def compute_distances(
        self, crops: Sequence[NDArray[np.uint8]], matches: Sequence[ReferenceMatch]
    ) -> Distances:
        """Return distances of shape (len(crops), len(matches)), for crops of shape (H, W, 3).

        References are loaded from their original files, not from their thumbnails.
        """
        reference_crops = [
            crop_and_resize(match.library.load_original_image(match.reference_index))
            for match in matches
        ]
        return self._loss_model.measure_distances(np.stack(crops), np.stack(reference_crops))

    def _score_matches(
        self, image: Image.Image, matches: Sequence[ReferenceMatch]
    ) -> list[ScoredMatch]:
        """Compute each match's copyright loss against the tile in which it was found."""
        crops_by_tile = {match.tile: crop_and_resize(match.crop_image(image)) for match in matches}
        distances = self.compute_distances(list(crops_by_tile.values()), matches)
        pair_indices = (
            [list(crops_by_tile).index(match.tile) for match in matches],
            range(len(matches)),
        )
        losses = (
            distances.compute_cl(self._options.alpha, self._options.beta),
            distances.cl_sem,
            distances.cl_perc,
        )
        return list(map(ScoredMatch, matches, *(loss[pair_indices].tolist() for loss in losses)))
