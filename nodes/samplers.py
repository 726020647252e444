"""The guarded replacements for KSampler and SamplerCustomAdvanced."""

from typing import Any

import comfy.samplers
from comfy import model_management
from comfy_extras.nodes_custom_sampler import Noise_RandomNoise

import nodes as stock_nodes

from ..core.errors import ModelError, RefusedError
from ..core.images.video import is_probable_video
from ..core.options import CheckOptions, SamplingOptions
from ..core.sampling import GuardResult, run_guard_loop
from ..core.sampling.generation_log import record_generation
from ..core.verdict import Verdict, get_worst_verdict
from .runtime.base_node import (
    BATCH_INPUT,
    SETTINGS_INPUT,
    WITHHELD,
    BaseNode,
    InputSpecs,
    ReportOnlyPrompt,
    build_widgets,
)
from .runtime.sampling_backend import ComfySamplingBackend, SamplerOutput

_PROMPT_TOOLTIP = "The positive prompt's text, from Name Guard. Without it, no prompt is checked."


class AdvancedSamplerNode(BaseNode):
    """Runs the guard loop on the inputs of SamplerCustomAdvanced."""

    DESCRIPTION = (
        "SamplerCustomAdvanced with a guard: checks each image, steers away from any protected "
        "character, and releases only what is clear."
    )
    RETURN_TYPES = ("LATENT", "IMAGE", "STRING")
    RETURN_NAMES = ("latent", "images", "report")
    OUTPUT_TOOLTIPS = (
        "The latents of the released images.",
        "The released images, already decoded: exactly what was checked.",
        "What was detected and how each image was steered, as text.",
    )

    @classmethod
    def get_sampling_inputs(cls) -> InputSpecs:
        """Return the inputs that this node shares with the stock sampler."""
        return {
            "noise": ("NOISE", {"tooltip": "The noise to start from."}),
            "guider": ("GUIDER", {"tooltip": "Any guider. BasicGuider is steered too."}),
            "sampler": ("SAMPLER", {"tooltip": "The sampling algorithm."}),
            "sigmas": ("SIGMAS", {"tooltip": "The noise levels."}),
            "latent_image": ("LATENT", {"tooltip": "The latent to denoise."}),
        }

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {
                **cls.get_sampling_inputs(),
                "vae": ("VAE", {"tooltip": "Decodes each image so that it can be checked."}),
                "clip": (
                    "CLIP",
                    {"tooltip": "Encodes the name of a character to steer away from."},
                ),
            },
            "optional": {
                "prompt": ("STRING", {"forceInput": True, "tooltip": _PROMPT_TOOLTIP}),
                **SETTINGS_INPUT,
                **build_widgets(SamplingOptions),
                **build_widgets(CheckOptions, "report_only"),
                **BATCH_INPUT,
            },
        }

    def run(self, **inputs: Any) -> dict[str, Any]:
        return self._sample_with_guard(**inputs)

    def _sample_with_guard(
        self,
        *,
        noise: Any,
        guider: Any,
        sampler: Any,
        sigmas: Any,
        latent_image: dict[str, Any],
        vae: Any,
        clip: Any,
        prompt: str | None = None,
        settings: CheckOptions | None = None,
        report_only: bool = False,
        batch_is: str = "auto",
        dtype: Any = None,
        **options: Any,
    ) -> dict[str, Any]:
        on_name = "report" if isinstance(prompt, ReportOnlyPrompt) else "block"
        context = self.create_check_context(settings, report_only=report_only, on_name=on_name)

        def sample_batch(as_video: bool) -> tuple[ComfySamplingBackend, GuardResult[SamplerOutput]]:
            backend = ComfySamplingBackend(
                noise, guider, sampler, sigmas, latent_image, vae, clip, as_video, dtype
            )
            return backend, run_guard_loop(context, backend, prompt, SamplingOptions(**options))

        try:
            backend, result = sample_batch(as_video=batch_is == "video")
            if batch_is == "auto" and _is_inconsistent_video(result):
                backend, result = sample_batch(as_video=True)
        except (ModelError, RefusedError) as error:  # the prompt or the images cannot be checked
            report = str(error)
            return self.build_check_result(
                (WITHHELD, WITHHELD, report), report, Verdict.UNDETERMINED
            )
        result = record_generation(context, result)
        outputs = (
            backend.collate_outputs(result.released_samples)
            if result.released_samples
            else (WITHHELD, WITHHELD)
        )
        return self.build_check_result(
            (*outputs, result.reason),
            result.reason,
            get_worst_verdict(result.verdicts),
            is_partial=len(result.released_samples) < len(result.outcomes),
        )


class SamplerNode(AdvancedSamplerNode):
    """Converts the inputs of KSampler to noise, a guider, a sampler and sigmas."""

    DESCRIPTION = AdvancedSamplerNode.DESCRIPTION.replace("SamplerCustomAdvanced", "KSampler")

    @classmethod
    def get_sampling_inputs(cls) -> InputSpecs:
        inputs: InputSpecs = stock_nodes.KSampler.INPUT_TYPES()["required"]
        return inputs

    def run(self, **inputs: Any) -> dict[str, Any]:
        model = inputs.pop("model")
        ksampler = comfy.samplers.KSampler(
            model,
            inputs.pop("steps"),
            model.load_device,
            inputs.pop("sampler_name"),
            inputs.pop("scheduler"),
            inputs.pop("denoise"),
            model.model_options,
        )
        guider = comfy.samplers.CFGGuider(model)
        guider.set_conds(inputs.pop("positive"), inputs.pop("negative"))
        guider.set_cfg(inputs.pop("cfg"))
        return self._sample_with_guard(
            noise=Noise_RandomNoise(inputs.pop("seed")),
            guider=guider,
            sampler=comfy.samplers.sampler_object(ksampler.sampler),
            sigmas=ksampler.sigmas,
            dtype=getattr(model_management, "intermediate_dtype", lambda: None)(),
            **inputs,
        )


def _is_inconsistent_video(result: GuardResult[SamplerOutput]) -> bool:
    """Return whether the batch is probably a video whose frames had different outcomes.

    AnimateDiff and SVD sample a video's frames as a batch. All frames must be released from the
    same sampling run, or all withheld.
    """
    distinct_outcomes = {(outcome.is_released, outcome.steering) for outcome in result.outcomes}
    frames_per_item = [outcome.sample.frames for outcome in result.outcomes if outcome.sample]
    return (
        len(distinct_outcomes) > 1
        and all(len(frames) == 1 for frames in frames_per_item)
        and is_probable_video([frames[0] for frames in frames_per_item])
    )
