"""Load and validate a job's inputs, and derive its run id from them."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from ...core.config.settings import Settings, read_settings
from ...core.config.training_job import TrainingJob, TrainingResult
from ...core.errors import CopywardError
from ...core.images.hashing import compute_pixel_hash
from ...core.models.identity import get_model_stat_signatures
from ...core.progress import ProgressCallback
from ..export import read_provenance
from .concept import ForgetConcept
from .dataset import ForgetDataset, load_dataset_directory, load_dataset_files
from .prompts import MAX_PROMPTS


@dataclass(frozen=True)
class TrainingInputs:
    """A validated job with its loaded inputs and output paths."""

    job: TrainingJob
    settings: Settings
    concept: ForgetConcept
    dataset: ForgetDataset
    run_id: str
    """Hash of the inputs that determine the weights, excluding `options.iterations`."""

    @property
    def output_path(self) -> Path:
        return Path(self.job.output_path)

    @property
    def records_directory(self) -> Path:
        return Path(self.job.records_directory or self.output_path.parent, "copyward-training")

    @property
    def run_directory(self) -> Path:
        return self.records_directory / self.run_id

    @property
    def report_path(self) -> Path:
        return self.records_directory / f"{self.output_path.stem}.html"

    def find_existing_result(self) -> TrainingResult | None:
        """Return the stored result if this job's LoRA exists, or None if `output_path` is free.

        Raises:
            CopywardError: Another file is at `output_path`. It is never replaced, because it may be
                the user's only copy, or loaded in a host.
        """
        if not self.output_path.exists():
            return None
        provenance = read_provenance(self.output_path)
        if provenance and (provenance.run, provenance.iterations) == (
            self.run_id,
            self.job.options.iterations,
        ):
            return TrainingResult(str(self.report_path), provenance.verdict, provenance.summary)
        raise CopywardError(
            f"{self.output_path} exists, and was not trained with these settings. Choose another "
            "name for the LoRA. If only `iterations` differs, training resumes from its checkpoint."
        )


def load_training_inputs(job: TrainingJob, progress: ProgressCallback) -> TrainingInputs:
    """Load the settings, concept and dataset. Raises `CopywardError` if the job is invalid."""
    concept, settings = ForgetConcept.from_options(job.options), read_settings()
    _validate_job(job, concept)
    if job.forget_images_directory:
        dataset = load_dataset_directory(Path(job.forget_images_directory), progress)
    else:
        image_paths = concept.character.pictures if concept.character else ()
        dataset = load_dataset_files([Path(path) for path in image_paths], [], progress)
    # Changing this tuple changes every run id, so existing checkpoints would not resume.
    hashed_inputs = (
        get_model_stat_signatures(job.model_name_or_path),
        (settings.picture_model, settings.semantic_model, settings.perceptual_model),
        (concept.names, concept.anchor_text, concept.character and concept.character.description),
        (
            compute_pixel_hash(*dataset.images),
            dataset.captions,
            job.forget_prompts,
            job.retain_prompts,
        ),
        replace(job.options, iterations=1),
        *([job.clip_skip] if job.clip_skip > 1 else []),
    )
    run_id = hashlib.sha256(msgspec.json.encode(hashed_inputs)).hexdigest()[:12]
    return TrainingInputs(job, settings, concept, dataset, run_id)


def _validate_job(job: TrainingJob, concept: ForgetConcept) -> None:
    options = job.options
    if Path(job.output_path).suffix != ".safetensors":
        raise CopywardError(
            f"A LoRA is a .safetensors file. Call it {Path(job.output_path).stem}.safetensors."
        )
    prompt_count = max(len(job.forget_prompts), len(job.retain_prompts))
    if prompt_count > MAX_PROMPTS:
        raise CopywardError(
            f"A prompt list has {prompt_count:,} prompts. "
            f"Choose at most {MAX_PROMPTS:,} typical ones."
        )
    if not (job.forget_images_directory or concept.names):
        raise CopywardError("No concept to unlearn was given. Set `works`, `character` or `name`.")
    if options.method == "uce" and not concept.names:
        raise CopywardError("uce edits a name. Give a `name` or a `character`, or use ddpo.")
    if options.preset == "paper" and options.method != "ddpo":
        raise CopywardError(
            f"`preset` paper needs `method` ddpo, not {options.method}. Set `preset` to default."
        )
    if not (options.semantic_weight or options.perceptual_weight):
        raise CopywardError("`semantic_weight` and `perceptual_weight` are both 0. Raise one.")
    if options.size % 8 or 0 < options.size < 32:
        raise CopywardError(
            f"`size` is {options.size}. Use a multiple of 8 that is at least 32, such as 768."
        )
