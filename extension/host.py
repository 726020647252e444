"""Interface to the WebUI, so that the tab and the API routes do not import its modules."""

from contextlib import AbstractContextManager
from typing import Any, Protocol


class Host(Protocol):
    """The WebUI services that the tab and the API routes use."""

    @property
    def can_stream(self) -> bool:
        """Whether a page can be updated while a job runs."""

    @property
    def lora_directory(self) -> str:
        """Absolute path of the directory from which the host loads LoRAs."""

    @property
    def checkpoint_path(self) -> str:
        """Path of the selected checkpoint, or "" if none is selected."""

    @property
    def output_directory_name(self) -> str:
        """Name of the default output directory: `outputs`, or `output` in Forge Neo."""

    @property
    def clip_skip(self) -> int:
        """Which text encoder layer conditions SD 1.5, counted from the last, which is 1."""

    def get_queue_lock(self) -> AbstractContextManager[Any]:
        """Return the lock that serializes the host's GPU jobs."""

    def offload_checkpoint(self) -> AbstractContextManager[Any]:
        """Unload the checkpoint from the GPU. On exit, restore it and refresh the LoRA list."""

    def bind_send_button(self, tab: str, button: Any, image_component: Any) -> None:
        """Make `button` open the host's `tab` with the image in `image_component`."""
