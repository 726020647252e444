"""The host attributes that the guard hooks or calls, checked before the script loads."""

from ..core.errors import CopywardError
from .interlock import HOST_LOOP_PATH, has_host_attribute

_SCRIPT_HOOKS = (
    *("before_process", "process", "before_process_batch", "process_batch", "post_sample"),
    *("postprocess_batch_list", "postprocess_image", "postprocess_image_after_composite"),
    *("postprocess", "run"),
)
# Assigning to a missing attribute succeeds, and would leave an output path of the host open.
_REQUIRED_ATTRIBUTES = (
    HOST_LOOP_PATH,
    *(f"scripts.ScriptRunner.{name}" for name in _SCRIPT_HOOKS),
    "errors.report",
    "extra_networks.parse_prompt",
    "images.FilenameGenerator.replacements",
    "images.draw_grid_annotations",
    "images.image_grid",
    "images.save_image",
    "img2img.process_batch",
    "paths_internal.modules_path",
    "processing.DecodedSamples",
    "processing.StableDiffusionProcessing.sample",
    "processing.StableDiffusionProcessing.setup_conds",
    "processing.create_infotext",
    "prompt_parser.SdConditioning",
    "script_callbacks.before_image_saved_callback",
    "script_callbacks.on_cfg_denoiser",
    "scripts.AlwaysVisible",
    "sd_samplers_common.InterruptedException",
    "sd_samplers_common.approximation_indexes",
    "sd_samplers_common.sample_to_image",
    "shared.opts",
    "shared.sd_model",
    "shared.state.current_image",
    "shared.state.current_latent",
    "shared.state.do_set_current_image",
    "shared.state.id_live_preview",
    "shared.state.interrupted",
    "shared.state.job",
    "shared.state.job_count",
    "shared.state.skipped",
    "shared.state.stopping_generation",
)


def require_host_attributes() -> None:
    """Raise `CopywardError`, with their names, if the host lacks any required attribute."""
    if missing := [path for path in _REQUIRED_ATTRIBUTES if not has_host_attribute(path)]:
        raise CopywardError(f"it has no {', '.join(f'modules.{path}' for path in missing)}")
