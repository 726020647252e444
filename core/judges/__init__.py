"""Classify images and prompts with a user-configured language or vision-language model."""

from typing import TYPE_CHECKING

from ..config.endpoints import (
    compute_endpoints_hash,
    list_endpoint_names,
    read_api_key,
    read_endpoint_profile,
)
from .chat import ChatClient
from .judge import Judge, JudgeResult, get_response_cache

if TYPE_CHECKING:
    from ..models.loading import DeviceManager

__all__ = [
    "Judge",
    "JudgeResult",
    "compute_endpoints_hash",
    "list_endpoint_names",
    "open_chat_client",
    "open_judge",
]


def open_judge(profile_name: str, device_manager: "DeviceManager | None" = None) -> Judge:
    """Return a judge for the profile's current contents in `endpoints.toml`.

    Open one judge per run. Nothing is loaded or sent before its first request, and its model and
    results are cached across runs.

    Raises:
        CopywardError: The profile is missing or invalid, or its API key is unavailable.
    """
    return Judge(
        profile_name,
        open_chat_client(profile_name, device_manager),
        get_response_cache(read_endpoint_profile(profile_name)),
    )


def open_chat_client(
    profile_name: str, device_manager: "DeviceManager | None" = None
) -> ChatClient:
    """Return a client that sends arbitrary chat requests to the profile's model.

    Raises:
        CopywardError: The profile is missing or invalid, or its API key is unavailable.
    """
    profile = read_endpoint_profile(profile_name)
    if profile.local_model:
        from .local import LocalChatClient

        return LocalChatClient(profile, device_manager)
    from .server import ServerChatClient

    return ServerChatClient(profile, read_api_key(profile_name, profile))
