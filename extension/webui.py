"""Implements `Host` and builds the worker's configuration from the WebUI's modules."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modules import call_queue, devices, infotext_utils, paths_internal, sd_models, shared

from .messages import WorkerConfig

_LOW_MEMORY_FLAGS = ("lowvram", "medvram", "medvram_sdxl", "novram")  # no host has all of them


def build_worker_config() -> WorkerConfig:
    """Return the worker's configuration.

    Directories come from the command line, because any user can change those in the Settings tab.
    """
    flags = shared.cmd_opts
    # A password implies access through a proxy, even if the host listens only on localhost.
    has_password = flags.gradio_auth or flags.gradio_auth_path or flags.api_auth
    is_shared = flags.webui_is_non_local or flags.hide_ui_dir_config or has_password
    data_directory = Path(paths_internal.data_path).absolute()
    output_directory = Path(paths_internal.default_output_dir).absolute()
    # With these flags the host offloads its model between steps, so free VRAM is overreported.
    is_low_memory = any(getattr(flags, name, False) for name in _LOW_MEMORY_FLAGS)
    device = "cpu" if is_low_memory else str(devices.device)
    return WorkerConfig(device, str(data_directory), str(output_directory), bool(is_shared))


def build_worker_environment() -> dict[str, str]:
    """Return the environment without the model cache that Forge and Forge Neo set for themselves.

    The worker then finds the models where `doctor --download` and the other hosts keep them.
    """
    host_cache_directory = os.path.join(paths_internal.models_path, "diffusers")  # noqa: PTH118
    return {name: value for name, value in os.environ.items() if value != host_cache_directory}


class WebUI:
    """The `Host` implementation for AUTOMATIC1111, Forge and Forge Neo."""

    @property
    def can_stream(self) -> bool:
        return not shared.cmd_opts.no_gradio_queue

    @property
    def lora_directory(self) -> str:
        default_directory = Path(paths_internal.models_path, "Lora")
        return str(Path(getattr(shared.cmd_opts, "lora_dir", default_directory)).absolute())

    @property
    def checkpoint_path(self) -> str:
        checkpoint_info = sd_models.get_closet_checkpoint_match(
            shared.opts.sd_model_checkpoint or ""
        )
        return str(Path(checkpoint_info.filename).absolute()) if checkpoint_info else ""

    @property
    def output_directory_name(self) -> str:
        return Path(paths_internal.default_output_dir).name

    @property
    def clip_skip(self) -> int:
        return int(getattr(shared.opts, "CLIP_stop_at_last_layers", 1))

    def get_queue_lock(self) -> Any:
        return call_queue.queue_lock

    @contextlib.contextmanager
    def offload_checkpoint(self) -> Iterator[None]:
        # Forge Neo drops the checkpoint and loads it again by itself, so no reference is kept.
        restore_model = getattr(sd_models, "send_model_to_device", None)
        if is_loaded := bool(sd_models.model_data.sd_model):
            sd_models.unload_model_weights()
        try:
            yield
        finally:
            if is_loaded and restore_model:
                restore_model(sd_models.model_data.sd_model)
            if lora_module := sys.modules.get("networks"):  # a built-in extension; may be disabled
                lora_module.list_available_networks()

    def bind_send_button(self, tab: str, button: Any, image_component: Any) -> None:
        binding = infotext_utils.ParamBinding(button, tab, source_image_component=image_component)
        infotext_utils.register_paste_params_button(binding)
