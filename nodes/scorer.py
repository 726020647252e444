"""The CL Scorer node."""

import json
from typing import Any

from torch import Tensor

from ..core.checks.visualization import pixelate_image
from ..core.errors import CopywardError
from ..core.options import CheckOptions, ScoreOptions
from ..core.sampling import NON_FINITE_OUTPUT_MESSAGE
from .runtime.base_node import (
    BATCH_INPUT,
    SETTINGS_INPUT,
    WITHHELD,
    BaseNode,
    build_references_widget,
    build_widgets,
)
from .runtime.batch_filter import IMAGES_INPUT, REPORT_AND_VERDICT_TOOLTIPS, filter_batch
from .runtime.host import images_to_tensor, tensor_to_images
from .runtime.reference_directories import UNSET

_METRIC_NAMES = ("score", "cl", "cl_sem", "cl_perc")


class ScorerNode(BaseNode):
    """Scores an IMAGE batch against reference images and filters out the copies."""

    DESCRIPTION = "Finds the reference image that an image copies, and withholds the copies."
    OUTPUT_NODE = True
    RETURN_TYPES = ("IMAGE", "IMAGE", *["FLOAT"] * len(_METRIC_NAMES), "STRING", "STRING", "STRING")
    RETURN_NAMES = ("images", "comparison", *_METRIC_NAMES, "matches", "report", "verdict")
    OUTPUT_TOOLTIPS = (
        "The images that are not copies, unchanged. With report_only, all images.",
        "Each image beside its closest reference image, with a map of where they agree.",
        "The confidence that the batch contains a copy, from 0 to 1.",
        "The copyright loss of the closest pair. Identical images have alpha + beta.",
        "The semantic term of cl: how similar the subjects are, up to 1.",
        "The perceptual term of cl: how similar the images are at each position, up to 1.",
        "JSON: each image's closest reference images, with score, cl, cl_sem and cl_perc.",
        *REPORT_AND_VERDICT_TOOLTIPS,
    )

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {
                **IMAGES_INPUT,
                **build_references_widget(),
                **build_widgets(ScoreOptions),
                **build_widgets(CheckOptions, "report_only"),
                **BATCH_INPUT,
            },
            "optional": {
                "reference_images": ("IMAGE", {"tooltip": "A batch of images to compare with."}),
                **SETTINGS_INPUT,
            },
        }

    @classmethod
    def VALIDATE_INPUTS(cls, references: str) -> bool:
        """Accept any `references`, so that `run` reports a missing directory with its remedy."""
        return True

    def run(
        self,
        images: Tensor,
        references: str,
        report_only: bool,
        batch_is: str,
        reference_images: Tensor | None = None,
        settings: CheckOptions | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        # Imported lazily, because these modules would slow ComfyUI's startup.
        from ..core.checks.copy_scorer import CopyScorer
        from ..core.copy_detection.visualization import render_comparison

        overrides = {} if references == UNSET else {"references": references}
        context = self.create_check_context(settings, report_only=report_only, **overrides)
        if reference_images is not None and not reference_images.isfinite().all():
            raise CopywardError(f"The reference_images cannot be used. {NON_FINITE_OUTPUT_MESSAGE}")
        pil_references = [] if reference_images is None else tensor_to_images(reference_images)
        if any(image.getcolors(1) for image in pil_references):
            raise CopywardError(
                "One of the reference_images is blank. Load Image drops transparency, so put a "
                "drawing with a transparent background in a directory, and choose that directory "
                "as `references`."
            )
        scorer = CopyScorer(context, ScoreOptions(**options), pil_references)
        pil_images, results = tensor_to_images(images), []
        for index, image in enumerate(pil_images):
            context.progress("Scoring images", index, len(pil_images))
            results.append(scorer.score_frames([image]))
        batch = filter_batch(
            context, images, pil_images, [result.report for result in results], batch_is
        )

        comparisons = [
            render_comparison(
                pixelate_image(image)
                if context.policy.locked and index not in batch.released_indices
                else image,
                result.matches[0].match if result.matches else None,
            )
            for index, (image, result) in enumerate(zip(pil_images, results, strict=True))
        ]
        evidence = [result.evidence for result in results]
        closest_index = evidence.index(max(evidence))
        closest_matches = results[closest_index].matches
        lines = [batch.report_text]
        if closest_matches:
            lines.append(
                f"Closest to image {closest_index + 1}:" if len(results) > 1 else "Closest:"
            )
            lines += [f"  {match}" for match in closest_matches]
        report = "\n".join(lines)
        metrics = closest_matches[0].to_row() if closest_matches else {}
        outputs = (
            batch.images,
            images_to_tensor(comparisons),
            *(WITHHELD if metrics.get(name) is None else metrics[name] for name in _METRIC_NAMES),
            json.dumps([[match.to_row() for match in result.matches] for result in results]),
            report,
            batch.verdict.value,
        )
        return self.build_check_result(outputs, report, batch.verdict, is_partial=batch.is_partial)
