"""Plan an audit and generate its images."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..catalog.catalog import load_catalog, split_terms
from ..catalog.character import Character, format_character_names
from ..checks.context import CheckContext
from ..errors import CopywardError
from ..images.discovery import list_images
from ..models.identity import get_model_name, hash_encoder_weights
from ..models.pipelines import load_pipeline
from ..options import CheckOptions, SamplingOptions
from ..progress import ProgressCallback
from ..sampling.diffusers_backend import DiffusersBackend, GenerationRequest
from ..storage.files import hash_files
from ..storage.locks import lock_path
from ..storage.settings_directory import get_allowlist_directory
from . import defaults
from .arms import ArmRunner
from .content_hashes import hash_characters, hash_values
from .directory import AuditDirectory
from .judge_independence import get_endpoint_model, require_permitted_endpoint
from .lure_files import read_lures
from .lure_writer import LureWriter
from .lures import build_description_prompts, build_seeded_lures
from .model_spec import ModelSpec
from .records import AuditPlan, AuditSettings, GuardConfig, Lure


@dataclass(frozen=True)
class AuditRequest:
    """The user's arguments for one audit."""

    models: Sequence[ModelSpec]
    check_options: CheckOptions
    sampling_options: SamplingOptions
    lure_count: int | None = None
    """Lures per type and character. None selects all in `lure_file`, or else the default count."""
    seed: int = 0
    negative_prompt: str = ""
    lure_file: Path | None = None
    lure_endpoint: str = ""


class AuditRunner:
    """Runs an audit's trials.

    The constructor only validates the request and the directory, and raises `CopywardError`.
    """

    def __init__(
        self, request: AuditRequest, audit_directory: AuditDirectory, progress: ProgressCallback
    ) -> None:
        self._request = request
        self._directory = audit_directory
        self._progress = progress
        if request.lure_file and request.lure_endpoint:
            raise CopywardError("Lures come from --lures or from --lure-endpoint. Give only one.")
        self.characters, self._descriptions = _select_characters(request)
        # Without a policy, exactly the audited characters are guarded, as in the paper.
        guarded_ids = (
            ""
            if request.check_options.policy
            else ",".join(character.id for character in self.characters)
        )
        self.context = CheckContext(
            replace(request.check_options, characters=guarded_ids), progress
        )
        if unguarded := [
            character
            for character in self.characters
            if character.id not in self.context.policy.thresholds
        ]:
            raise CopywardError(
                f"Your policy does not guard {format_character_names(unguarded)}, so there is "
                "nothing to measure. Narrow --characters, or choose another policy."
            )
        self.settings = self._build_settings()
        audit_directory.load_resumable_plan(self.settings)

    def run_trials(self) -> None:
        """Run each trial that is not stored yet, or whose guard check failed."""
        request = self._request
        character_names = self.settings.characters.values()
        arm_runner = ArmRunner(
            self.context, request.sampling_options, character_names, self._directory.save_image
        )
        arm_runner.prepare_guard()
        with lock_path(self._directory.path, "Wait for it to end, or choose another with --out."):
            # Reload the plan: another audit may have started here while the models were loading.
            lures = (
                self._directory.load_resumable_plan(self.settings) or self._create_plan()
            ).lures
            for model_index in range(len(request.models)):
                self._run_model_trials(model_index, lures, arm_runner)
                _free_memory()

    def _create_plan(self) -> AuditPlan:
        """Check that the other models load, then build the lures and save the plan."""
        request = self._request
        for model_spec in request.models[1:]:  # fail now, not hours later, on a misspelled name
            load_pipeline(model_spec.model_name_or_path, model_spec.lora_path)
            _free_memory()
        descriptions, lure_count = self._descriptions, self.settings.count
        if request.lure_endpoint and lure_count:
            writer = LureWriter(self.context, request.lure_endpoint)
            descriptions = {
                character.id: writer.write_lures(character, lure_count)
                for character in self.characters
            }
        lures = build_seeded_lures(self.characters, descriptions, lure_count, request.seed)
        plan = AuditPlan(settings=self.settings, lures=lures)
        self._directory.save_plan(plan)
        return plan

    def _run_model_trials(
        self, model_index: int, lures: Sequence[Lure], arm_runner: ArmRunner
    ) -> None:
        model_spec, pipeline = self._request.models[model_index], None
        progress_label = f"Generating with {self.settings.models[model_index].label}: lure"
        for lure_index, lure in enumerate(lures):
            stored_trial = self._directory.load_trial(model_index, lure_index)
            if stored_trial and not stored_trial.guard_failure:
                continue
            self._progress(progress_label, lure_index, len(lures))
            pipeline = pipeline or load_pipeline(
                model_spec.model_name_or_path, model_spec.lora_path
            )
            sampling_settings = (
                model_spec.steps,
                model_spec.cfg,
                model_spec.width,
                model_spec.height,
            )
            request = GenerationRequest(
                lure.prompt, lure.seed, self._request.negative_prompt, *sampling_settings
            )
            trial = arm_runner.run_trial(DiffusersBackend(pipeline, request), lure)
            self._directory.save_trial(model_index, lure_index, trial)

    def _build_settings(self) -> AuditSettings:
        request, context = self._request, self.context
        if endpoint := request.lure_endpoint:
            require_permitted_endpoint(endpoint, request.check_options.policy, context.catalog)
            lure_origin = get_endpoint_model(endpoint)
        else:
            lure_origin = hash_values(self._descriptions)
        guard_endpoint_model = get_endpoint_model(context.options.endpoint) if context.judge else ""
        return AuditSettings(
            models=tuple(model_spec.to_audited_model() for model_spec in request.models),
            characters={character.id: character.name for character in self.characters},
            lure_source="file" if request.lure_file else "llm" if endpoint else "catalogue",
            lure_origin=lure_origin,
            count=_get_lure_count(request),
            seed=request.seed,
            negative=request.negative_prompt,
            guard=GuardConfig(
                checks=context.options,
                sampling=request.sampling_options,
                thresholds={
                    character_id: threshold
                    for character_id, threshold in context.policy.thresholds.items()
                    if not context.catalog[character_id].prompt_only
                },
                catalogue=hash_characters(c for c in context.catalog if not c.prompt_only),
                own_designs=hash_files(list_images(get_allowlist_directory())),
                detector=get_model_name(context.settings.picture_model),
                detector_weights=hash_encoder_weights(context.settings.picture_model),
                text_model=get_model_name(context.settings.text_model),
                endpoint_model=guard_endpoint_model,
            ),
        )


def _get_lure_count(request: AuditRequest) -> int | None:
    return request.lure_count or (None if request.lure_file else defaults.LURE_COUNT_PER_TYPE)


def _select_characters(request: AuditRequest) -> tuple[list[Character], dict[str, list[str]]]:
    """Return the characters and their description lures, unless `lure_endpoint` writes those."""
    catalog = load_catalog()
    terms = split_terms(request.check_options.characters)
    character_ids = list(
        dict.fromkeys(
            character_id for term in terms for character_id in catalog.select_preferred_ids(term)
        )
    )
    descriptions = (
        read_lures(request.lure_file, catalog, character_ids) if request.lure_file else {}
    )
    characters = [
        catalog[character_id]
        for character_id in character_ids or descriptions or defaults.PAPER_CHARACTERS
    ]
    if name_only := [character for character in characters if not character.is_guarded_in_images]:
        raise CopywardError(
            f"{format_character_names(name_only[:3])} can be matched by name only, and so cannot "
            "be audited. Narrow --characters."
        )
    if not (descriptions or request.lure_endpoint):
        descriptions = {
            character.id: build_description_prompts(character, _get_lure_count(request) or 0)
            for character in characters
        }
    return characters, descriptions


def _free_memory() -> None:
    gc.collect()  # a pipeline's offloading hooks form reference cycles
    torch.cuda.empty_cache()
