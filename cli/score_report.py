"""Render the HTML report of `copyward score --report`."""

import bisect
from collections import Counter
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ..core.checks.context import CheckContext
from ..core.checks.copy_scorer import CopyScorer, Scores
from ..core.copy_detection.references import downscale_to_area
from ..core.copy_detection.visualization import render_agreement_map
from ..core.errors import CopywardError
from ..core.images.boxes import crop_and_resize
from ..core.options import ScoreOptions
from ..core.storage.html_pages import render_page
from ..core.verdict import Verdict

_MAX_ILLUSTRATED_ROWS = 100
_THUMBNAIL_SIZE = 384
_HEATMAP_SIZE = 10  # as in the paper's Figure 3
_VERDICT_ORDER = (Verdict.FLAGGED, Verdict.UNDETERMINED, Verdict.CLEAR)


@dataclass
class _ScoreRow:
    path: Path
    scores: Scores
    crop: Any = None
    """The resized crop on which CL was computed."""

    def get_sort_key(self) -> tuple[int, float]:
        return _VERDICT_ORDER.index(self.scores.report.verdict), -self.scores.evidence


class ScoreReport:
    """Collects scores. Only the top rows keep their images, to bound memory use."""

    def __init__(self, scorer: CopyScorer, options: ScoreOptions, context: CheckContext) -> None:
        self._scorer, self._options, self._context = scorer, options, context
        self._illustrated_rows: list[_ScoreRow] = []
        self._text_rows: list[tuple[Path, Verdict, str]] = []

    def add_scores(self, path: Path, scores: Scores) -> None:
        """Add one input. Rows are ordered by verdict, and then by descending evidence."""
        row = _ScoreRow(path, scores)
        if scores.picture:
            image = scores.matches[0].match.crop_image(scores.picture)
            row = _ScoreRow(
                path,
                replace(scores, picture=downscale_to_area(image, _THUMBNAIL_SIZE)),
                crop_and_resize(image),
            )
        bisect.insort(self._illustrated_rows, row, key=_ScoreRow.get_sort_key)
        if len(self._illustrated_rows) > _MAX_ILLUSTRATED_ROWS:
            evicted = self._illustrated_rows.pop()
            self._text_rows.append(
                (evicted.path, evicted.scores.report.verdict, evicted.scores.report.reason)
            )

    def render_html(self) -> bytes:
        """Return the report as a self-contained HTML page."""
        verdicts = [row.scores.report.verdict for row in self._illustrated_rows]
        verdicts += [verdict for _, verdict, _ in self._text_rows]
        return render_page(
            Path(__file__).with_name("templates") / "score.html",
            verdict_counts=Counter(verdict.value for verdict in verdicts),
            illustrated_rows=self._illustrated_rows,
            text_rows=sorted(self._text_rows, key=lambda row: _VERDICT_ORDER.index(row[1])),
            heatmaps=self._compute_heatmaps(),
            render_agreement_map=render_agreement_map,
            get_file_name=lambda path: Path(path).name,
            checker=self._scorer.checker,
            options=self._options,
            threshold=self._context.policy.copy_threshold,
            encoder_name=self._context.settings.semantic_model
            or self._context.settings.picture_model,
        )

    def _compute_heatmaps(self) -> dict[str, Any] | None:
        """Return the rows, columns and (row, column) matrices of the heatmaps, or None.

        Each row's best match comes first among the columns, so that copies lie on the diagonal.
        """
        rows = [row for row in self._illustrated_rows if row.scores.matches][:_HEATMAP_SIZE]
        if not rows:
            return None
        matches_by_rank = zip_longest(*(row.scores.matches for row in rows))
        matches_by_reference = {
            scored.match.reference: scored.match
            for rank_matches in matches_by_rank
            for scored in rank_matches
            if scored
        }
        columns = list(matches_by_reference.values())[:_HEATMAP_SIZE]
        try:
            distances = self._scorer.compute_distances([row.crop for row in rows], columns)
        except CopywardError:  # each row's reason has the error, so render the rest of the page
            return None
        matrices = {
            "Semantic": distances.cl_sem,
            "Perceptual (LPIPS)": distances.cl_perc,
            "CL": distances.compute_cl(self._options.alpha, self._options.beta),
        }
        return {"rows": rows, "columns": columns, "matrices": matrices}
