"""Early stopping: checks previews during sampling, and aborts a batch that is flagged."""

from collections.abc import Sequence

from PIL import Image

from ..checks.findings import PictureReport
from ..checks.image_checker import ImageChecker
from ..verdict import Verdict

# Earlier previews are too blurry to classify, and stopping later saves too few steps.
_PREVIEW_STEP_FRACTIONS = (0.2, 0.35, 0.55)


class EarlyStop(Exception):  # noqa: N818
    """Aborts the host's sampler when every item of the batch has a confident finding.

    Attributes:
        stopped_at: The (completed, total) step counts.
        reports: The confident findings of each item.
    """

    def __init__(self, stopped_at: tuple[int, int], reports: Sequence[PictureReport]) -> None:
        self.stopped_at, self.reports = stopped_at, reports


class PreviewChecker:
    """Checks the previews of one sampler run.

    Args:
        checker: The image checker. With None, no previews are requested.
        can_display: Whether the host may display previews for as long as they are clear.
    """

    def __init__(self, checker: ImageChecker | None = None, can_display: bool = False) -> None:
        self._checker = checker
        self._can_display = can_display

    def needs_preview(self, step: int, step_count: int) -> bool:
        """Return whether to call `check_previews` after the zero-based `step`."""
        preview_steps = {
            max(round(fraction * step_count), 1) for fraction in _PREVIEW_STEP_FRACTIONS
        }
        return self._checker is not None and step + 1 in preview_steps and step + 1 < step_count

    def check_previews(self, previews: Sequence[Image.Image], step: int, step_count: int) -> bool:
        """Check one preview per item, and return whether the host may display these previews.

        The result does not apply to the previews of other steps, which are unchecked.

        Raises:
            EarlyStop: If every preview has a confident finding.
        """
        if not self._checker:
            return False
        reports = []
        for preview in previews:
            report = self._checker.check_preview(preview)
            self._can_display &= report.verdict is Verdict.CLEAR and not report.is_borderline
            confident_findings = tuple(filter(self._checker.is_confident, report.findings))
            reports.append(PictureReport(confident_findings))
        # An item that may still be clear must finish in its original batch to stay bit-identical.
        if all(report.findings for report in reports):
            raise EarlyStop((step + 1, step_count), reports)
        return self._can_display
