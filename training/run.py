"""Run a training job from its inputs to the exported LoRA and its report."""

import contextlib
import logging
from collections.abc import Callable

import torch
from accelerate import Accelerator
from PIL import Image

from ..core.audit.encoders import DinoImageEncoder
from ..core.config.training_job import TrainingJob, TrainingResult
from ..core.models.pipelines import load_pipeline_on_cpu
from ..core.progress import ProgressCallback, ignore_progress
from ..core.storage.files import ensure_writable, write_atomically
from ..core.storage.locks import lock_path
from .checkpoint import TrainingHistory
from .config import get_training_config
from .data.caption_generation import generate_captions
from .data.inputs import TrainingInputs, load_training_inputs
from .data.prompts import TrainingPrompts
from .distributed import map_and_gather, open_accelerator, run_on_main_process
from .export import Provenance, write_lora
from .loop import TrainingLoop
from .methods.backprop import BackpropTrainer
from .methods.ddpo import DDPOTrainer
from .methods.uce import apply_uce_edit
from .modeling.diffusion_model import DiffusionModel
from .modeling.lora import LoRAAdapter
from .modeling.memory import InsufficientMemoryError, require_memory, resolve_training_dtype
from .modeling.optimizer import LoRAOptimizer
from .modeling.reward import RewardModel
from .report import TrainingReport
from .validation import (
    Validator,
    build_fixed_seed_batch,
    calibrate_reward_normalizer,
    compute_validation_metrics,
    convert_to_images,
    generate_pixels,
)

logger = logging.getLogger(__name__)

_GENERATED_FORGET_IMAGE_COUNT = 12


def train_lora(
    job: TrainingJob,
    progress: ProgressCallback = ignore_progress,
    on_iteration_end: Callable[[LoRAAdapter], None] = lambda _: None,
    on_iteration_start: Callable[[], None] = lambda: None,
) -> TrainingResult:
    """Train and export a LoRA, resuming from the job's checkpoint if there is one.

    Args:
        on_iteration_end: Called with the adapter after each iteration, or once for UCE.
        on_iteration_start: Called before each iteration. UCE has none.

    Returns:
        The verdict, summary and report path. A completed job returns its stored result.

    Raises:
        InsufficientMemoryError: The model does not fit in the device's memory.
        CopywardError: The job is invalid or already running, or training failed.
    """
    with open_accelerator(job.options) as accelerator, contextlib.ExitStack() as locks:
        progress = progress if accelerator.is_main_process else ignore_progress
        inputs = load_training_inputs(job, progress)
        if accelerator.is_main_process:
            for path in (inputs.output_path, inputs.run_directory):
                locks.enter_context(lock_path(path, "Wait for that training to end, or cancel it."))
        if existing_result := inputs.find_existing_result():
            logger.debug("Run %s is already complete", inputs.run_id)
            return existing_result
        use_tiled_decode = require_memory(job.model_name_or_path, job.options, accelerator.device)
        for directory in (inputs.output_path.parent, inputs.records_directory):
            ensure_writable(directory)
        logger.debug(
            "Starting run %s: device=%s, process_count=%d, use_tiled_decode=%s",
            inputs.run_id,
            accelerator.device,
            accelerator.num_processes,
            use_tiled_decode,
        )
        try:
            return _train_and_export(
                inputs,
                accelerator,
                progress,
                on_iteration_start,
                on_iteration_end,
                use_tiled_decode,
            )
        except torch.cuda.OutOfMemoryError as error:
            raise InsufficientMemoryError("The GPU ran out of memory.") from error


def _train_and_export(
    inputs: TrainingInputs,
    accelerator: Accelerator,
    progress: ProgressCallback,
    on_iteration_start: Callable[[], None],
    on_iteration_end: Callable[[LoRAAdapter], None],
    use_tiled_decode: bool,
) -> TrainingResult:
    options, concept = inputs.job.options, inputs.concept
    # Load the report's encoder first, so that a failed download is reported before training.
    fid_encoder = DinoImageEncoder(
        inputs.settings.patch_model, "Check `patch_model` in settings.toml."
    )
    validator, forget_images = prepare_training(inputs, accelerator, progress, use_tiled_decode)
    model, reward_model, prompts = validator.model, validator.reward_model, validator.prompts
    before = validator.run_validation("Generating test images without the LoRA")
    reward_normalizer = calibrate_reward_normalizer(before, options)
    config = get_training_config(options, model.get_prompt_embeds("").shape[-1])
    adapter = LoRAAdapter(
        model.unet, config.target_modules, options.rank, options.lora_alpha, options.seed
    )

    history, after = TrainingHistory(), None
    if options.method == "uce":
        prompt_pairs = [
            (prompt, concept.replace_names(prompt)) for prompt in concept.build_named_prompts()
        ]
        apply_uce_edit(model, adapter, prompt_pairs, prompts.retain_prompts)
        on_iteration_end(adapter)
    else:
        optimizer = LoRAOptimizer(adapter, config.learning_rate, accelerator)
        trainer_class = DDPOTrainer if options.method == "ddpo" else BackpropTrainer
        trainer = trainer_class(
            model,
            adapter,
            optimizer,
            reward_model,
            reward_normalizer,
            config,
            options,
            accelerator,
        )
        loop = TrainingLoop(trainer, validator, before, inputs.run_directory)
        loop.run_iterations(on_iteration_start, lambda: on_iteration_end(adapter))
        history, after = loop.history, loop.best_validation_set

    after = after or validator.run_validation("Generating test images with the LoRA")
    validation_metrics = compute_validation_metrics(
        before, after, reward_normalizer, history.best.iteration if history.best else 0
    )
    report = TrainingReport(
        inputs, forget_images, before, after, validation_metrics, reward_normalizer, history
    )
    if accelerator.is_main_process:
        write_atomically(inputs.report_path, report.render_html(fid_encoder, progress))
        # Write the LoRA last, because its existence marks the job as complete.
        provenance = Provenance(inputs.run_id, options.iterations, report.verdict, report.summary)
        write_lora(inputs.output_path, adapter, model, options.method, provenance)
    skipped_lines = (f"Left out: {error_message}" for error_message in inputs.dataset.read_errors)
    return TrainingResult(
        str(inputs.report_path), report.verdict, "\n".join([report.summary, *skipped_lines])
    )


def prepare_training(
    inputs: TrainingInputs,
    accelerator: Accelerator,
    progress: ProgressCallback,
    use_tiled_decode: bool = False,
) -> tuple[Validator, list[Image.Image]]:
    """Build the prompts and load the diffusion model and the reward model.

    Returns:
        A validator that holds all three, and the forget images. If the job has only a name, the
        base model generates the forget images.
    """
    job, concept, forget_images = inputs.job, inputs.concept, inputs.dataset.images
    options, captions = job.options, inputs.dataset.captions
    if forget_images and not (
        captions or job.forget_prompts or concept.character or options.method == "uce"
    ):
        captions = run_on_main_process(
            accelerator,
            lambda: generate_captions(
                forget_images, inputs.settings.caption_model, inputs.run_directory, progress
            ),
        )
    prompts = TrainingPrompts.from_concept(
        concept, captions, job.forget_prompts, job.retain_prompts
    )

    progress("Loading the model", 0, 2)
    pipeline = load_pipeline_on_cpu(
        job.model_name_or_path, resolve_training_dtype(options, accelerator.device)
    )
    all_prompts = [*prompts.forget_prompts, *prompts.retain_prompts]
    model = DiffusionModel(
        pipeline,
        all_prompts,
        concept.replace_names,
        options,
        accelerator.device,
        progress,
        use_tiled_decode,
        job.clip_skip,
    )
    if not forget_images:
        progress("Generating the images to unlearn", 0, 2)
        requests = build_fixed_seed_batch(
            concept.build_named_prompts(),
            _GENERATED_FORGET_IMAGE_COUNT,
            options.cfg,
            options.test_pictures,
        )
        image_batches = map_and_gather(
            accelerator,
            requests.split_by_size(model.batch_size),
            lambda batch: convert_to_images(generate_pixels(model, batch)),
        )
        forget_images = [image for images in image_batches for image in images]
    reward_model = RewardModel(
        forget_images,
        model.image_size,
        prompts.retain_prompts,
        concept.replace_names,
        options,
        inputs.settings,
        progress,
    )
    return Validator(model, reward_model, prompts, options, accelerator, progress), forget_images
