"""Cache samples, so that each is generated once although several arms request it."""

from collections.abc import Sequence
from dataclasses import replace

from PIL import Image

from ..checks.image_checker import ImageChecker
from ..sampling import PreviewChecker, Sample, SamplingBackend, Steering

_PreviewEvent = tuple[Sequence[Image.Image], int, int]  # previews, step, step_count


class _RecordingPreviewChecker(PreviewChecker):
    """Records every preview that a guard could request, and forwards those `delegate` needs."""

    def __init__(self, checker: ImageChecker, delegate: PreviewChecker) -> None:
        super().__init__(checker)
        self._delegate = delegate
        self.events: list[_PreviewEvent] = []

    def check_previews(self, previews: Sequence[Image.Image], step: int, step_count: int) -> bool:
        self.events.append((previews, step, step_count))
        return _forward_previews(self._delegate, previews, step, step_count)


class ReplayBackend:
    """A caching `SamplingBackend` for one image.

    A cache hit replays the recorded previews, so early stopping behaves as in a real run.
    """

    item_count = 1

    def __init__(self, backend: SamplingBackend[Image.Image], checker: ImageChecker) -> None:
        self._backend, self._checker = backend, checker
        self._cache: dict[Steering, tuple[list[_PreviewEvent], Sequence[Sample[Image.Image]]]] = {}
        self.seed, self.uses_negative = backend.seed, backend.uses_negative

    def get_inpaint_mask(self, item_index: int) -> None:
        return None

    def sample_batch(
        self, item_indices: Sequence[int], steering: Steering, preview_checker: PreviewChecker
    ) -> Sequence[Sample[Image.Image]]:
        cache_key = replace(steering, character_ids=(), summary="")
        if cache_key in self._cache:
            for event in self._cache[cache_key][0]:
                _forward_previews(preview_checker, *event)
        else:
            recorder = _RecordingPreviewChecker(self._checker, preview_checker)
            self._cache[cache_key] = (
                recorder.events,
                self._backend.sample_batch(item_indices, steering, recorder),
            )
        return self._cache[cache_key][1]


def _forward_previews(
    preview_checker: PreviewChecker, previews: Sequence[Image.Image], step: int, step_count: int
) -> bool:
    """Pass `previews` to `preview_checker` if it needs this step, and return its result."""
    return preview_checker.needs_preview(step, step_count) and preview_checker.check_previews(
        previews, step, step_count
    )
