"""Cached model factories. torch and transformers are imported on first use."""

from functools import lru_cache
from typing import TYPE_CHECKING

from ..config.settings import Settings
from .encoder import PatchEncoder, TextEncoder

if TYPE_CHECKING:
    from .copyright_loss import CopyrightLoss
    from .loading import DeviceManager
    from .siglip import SiglipEncoder


@lru_cache(maxsize=1)
def get_image_encoder(
    model_name_or_path: str, device_manager: "DeviceManager | None"
) -> "SiglipEncoder":
    """Return the cached SigLIP encoder. Its weights load on first use."""
    from .siglip import SiglipEncoder

    return SiglipEncoder(model_name_or_path, resolve_device_manager(device_manager))


@lru_cache(maxsize=1)
def get_text_encoder(
    model_name_or_path: str, device_manager: "DeviceManager | None"
) -> TextEncoder:
    """Return the cached sentence encoder. Its weights load on first use."""
    from .sentence_encoder import SentenceEncoder

    return SentenceEncoder(model_name_or_path, resolve_device_manager(device_manager))


@lru_cache(maxsize=1)
def get_patch_encoder(
    model_name_or_path: str, device_manager: "DeviceManager | None"
) -> PatchEncoder:
    """Return the cached DINOv2 patch encoder. Its weights load on first use."""
    from .dino import DinoPatchEncoder

    return DinoPatchEncoder(model_name_or_path, resolve_device_manager(device_manager))


def get_loss_model(settings: Settings, device_manager: "DeviceManager | None") -> "CopyrightLoss":
    """Return the cached loss model. Without `semantic_model`, it shares the detector's SigLIP."""
    image_encoder = get_image_encoder(settings.picture_model, device_manager)
    return _get_cached_loss_model(
        settings.semantic_model or image_encoder, settings.perceptual_model, device_manager
    )


@lru_cache(maxsize=1)
def _get_cached_loss_model(
    semantic_model: "str | SiglipEncoder",
    vgg_name_or_path: str,
    device_manager: "DeviceManager | None",
) -> "CopyrightLoss":
    from .copyright_loss import CopyrightLoss
    from .open_clip import OpenClipEncoder

    device_manager = resolve_device_manager(device_manager)
    encoder = (
        OpenClipEncoder(semantic_model, device_manager)
        if isinstance(semantic_model, str)
        else semantic_model
    )
    return CopyrightLoss(encoder, vgg_name_or_path, device_manager)


def clear_model_cache() -> None:
    """Drop the cached models, so that their memory can be freed."""
    for cached_factory in (
        get_image_encoder,
        get_text_encoder,
        get_patch_encoder,
        _get_cached_loss_model,
    ):
        cached_factory.cache_clear()


def resolve_device_manager(device_manager: "DeviceManager | None") -> "DeviceManager":
    """Return `device_manager`, or a `DefaultDeviceManager` if it is None."""
    from .loading import DefaultDeviceManager

    return device_manager or DefaultDeviceManager()
