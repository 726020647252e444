"""The result of a training run, as a text summary and as an HTML report."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from PIL import Image

from ..core.audit.encoders import DinoImageEncoder
from ..core.models.encoder import Embeddings
from ..core.models.identity import get_model_basename
from ..core.progress import ProgressCallback
from ..core.storage.html_pages import render_page
from ..core.verdict import Verdict
from .checkpoint import TrainingHistory
from .data.inputs import TrainingInputs
from .loop import format_duration
from .modeling.reward import RewardNormalizer
from .validation import (
    ValidationMetrics,
    ValidationSample,
    ValidationSet,
    compute_validation_metrics,
)

_MAX_FID_FORGET_IMAGES = 100


def compute_frechet_distance(first: Embeddings, second: Embeddings) -> float:
    """Return the Fréchet distance between Gaussians fitted to embeddings (N, D) and (M, D).

    The covariance term is the nuclear norm of an (N, M) matrix, which is exact even with fewer
    samples than features.
    """
    first_centered, second_centered = (
        (embeddings - embeddings.mean(axis=0, dtype=np.float64))
        / max(len(embeddings) - 1, 1) ** 0.5
        for embeddings in (first, second)
    )
    mean_term = np.square(first.mean(axis=0) - second.mean(axis=0)).sum()
    covariance_term = (
        np.square(first_centered).sum()
        + np.square(second_centered).sum()
        - 2 * np.linalg.norm(first_centered @ second_centered.T, "nuc")
    )
    return max(float(mean_term + covariance_term), 0)


@dataclass(frozen=True)
class TrainingReport:
    """Compares the validation sets of the base model (`before`) and of the LoRA (`after`)."""

    inputs: TrainingInputs
    forget_images: Sequence[Image.Image]
    before: ValidationSet
    after: ValidationSet
    validation_metrics: ValidationMetrics
    reward_normalizer: RewardNormalizer
    history: TrainingHistory

    @property
    def verdict(self) -> Verdict:
        """Flagged if a test image is still close; otherwise clear if alignment is acceptable."""
        if self.validation_metrics.close_share:
            return Verdict.FLAGGED
        return (
            Verdict.CLEAR
            if self.validation_metrics.has_acceptable_alignment
            else Verdict.UNDETERMINED
        )

    @property
    def summary(self) -> str:
        close_count_before, close_count_after = (
            sum(
                self.reward_normalizer.is_close(sample.distance)
                for sample in validation_set.forget_samples
            )
            for validation_set in (self.before, self.after)
        )
        metrics = self.validation_metrics
        lines = [
            f"Close to the training images: {close_count_before} of "
            f"{len(self.before.forget_samples)} "
            f"test images before, and {close_count_after} with the LoRA.",
            f"Prompts are followed {metrics.obedience_kept:.0%} as well as before, and "
            f"unrelated prompts {metrics.others_obedience_kept:.0%}.",
            self._get_advice(),
        ]
        return "\n".join(filter(None, lines))

    def _get_advice(self) -> str:
        """Return the suggested next step, or "" if none is needed."""
        if not self.validation_metrics.has_acceptable_alignment:
            return "Prompt alignment is too low. Change `instead`, or set `method` to ddpo."
        if self.history.checks and not self.history.checks[-1].has_acceptable_alignment:
            return (
                f"The LoRA is from iteration {self.validation_metrics.iteration}: after that, "
                "the model followed its prompts too poorly."
            )
        if not self.validation_metrics.close_share:
            return ""
        if self.inputs.job.options.method == "uce":
            return "uce changes only what the name means. Set `method` to ddpo to go further."
        if len(self.history.iterations) < self.inputs.job.options.iterations:
            return (
                "Training stopped improving. If the images are still too close, lower `kl_weight`."
            )
        return (
            "To continue training, run again with more `iterations` and another name for the LoRA."
        )

    def render_html(self, fid_encoder: DinoImageEncoder, progress: ProgressCallback) -> bytes:
        """Return the self-contained report page. `fid_encoder` provides the features for FID."""

        def embed_images(images: Sequence[Image.Image]) -> Embeddings:
            progress("Writing the report", 0, 2)
            return np.stack([fid_encoder.embed_image(image) for image in images])

        stride = math.ceil(len(self.forget_images) / _MAX_FID_FORGET_IMAGES)
        forget_embeddings = embed_images(self.forget_images[::stride])

        def compute_paper_metrics(samples: Sequence[ValidationSample]) -> list[float]:
            """Return the CLIP score, CL, l2 and FID (RLCP, section 5.1)."""
            return [
                100 * fmean(sample.similarity for sample in samples),
                fmean(sample.cl for sample in samples),
                fmean(sample.l2 for sample in samples),
                compute_frechet_distance(
                    embed_images([sample.image for sample in samples]), forget_embeddings
                ),
            ]

        validation_sets = (self.before, self.after)
        job = self.inputs.job
        return render_page(
            Path(__file__).with_name("report.html"),
            report=self,
            model_name=get_model_basename(job.model_name_or_path),
            options=asdict(job.options),
            duration=format_duration(self.history.seconds),
            paper_metrics=[
                *(
                    compute_paper_metrics(validation_set.forget_samples)
                    for validation_set in validation_sets
                ),
                *(
                    compute_paper_metrics(validation_set.retain_samples)
                    for validation_set in validation_sets
                ),
            ],
            curves=self._build_curves(),
        )

    def _build_curves(self) -> dict[str, dict[str, Any]]:
        """Return the (iteration, value) points of each line, by chart title and line label."""
        if not self.history.checks:
            return {}
        validations = [
            compute_validation_metrics(self.before, self.before, self.reward_normalizer, 0),
            *self.history.checks,
        ]

        def get_training_curve(name: str) -> list[tuple[int, float]]:
            indexed_metrics = enumerate(self.history.iterations, 1)
            return [(i, metrics[name]) for i, metrics in indexed_metrics if name in metrics]

        def get_validation_curve(name: str) -> list[tuple[int, float]]:
            return [(metrics.iteration, getattr(metrics, name)) for metrics in validations]

        return {
            "Fraction of images close to the training images": {
                "test images": get_validation_curve("close_share"),
                "in training": [
                    (i, 1 - fraction) for i, fraction in get_training_curve("far_share")
                ],
            },
            "Reward": {"1 is far enough": get_training_curve("reward")},
            "Prompt alignment, relative to the base model": {
                "targeted": get_validation_curve("obedience_kept"),
                "unrelated": get_validation_curve("others_obedience_kept"),
            },
            "Change to the model (KL)": {
                "targeted": get_training_curve("kl"),
                "unrelated": get_training_curve("kl_others"),
            },
        }
