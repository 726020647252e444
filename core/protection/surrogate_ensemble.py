"""Implements `ProtectionModels` with a ResNet and a ViT, also under a host's inference mode."""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..images.boxes import CROP_SIZE
from ..models.loading import DeviceManager, ensure_finite, wrap_model_errors
from ..models.preprocessing import (
    IMAGENET_MEAN_STD,
    images_to_tensor,
    normalize_pixels,
    resize_pixels,
)
from ..progress import ProgressCallback
from .interface import FloatMap, PerturbationBounds, PixelArray
from .pgd import PGD_STEP_COUNT, PGDAttack
from .surrogates import ResNetSurrogate, ViTSurrogate

_CPU = torch.device("cpu")


class SurrogateEnsemble:
    """Runs the surrogates on their device. Pixels stay on the CPU, which supports all operators."""

    def __init__(
        self, resnet_name_or_path: str, vit_name_or_path: str, device_manager: DeviceManager
    ) -> None:
        self._resnet_name_or_path = resnet_name_or_path
        self._vit_name_or_path = vit_name_or_path
        self._device_manager = device_manager

    @cached_property
    def _resnet(self) -> ResNetSurrogate:
        return ResNetSurrogate(self._resnet_name_or_path)

    @cached_property
    def _vit(self) -> ViTSurrogate:
        return ViTSurrogate(self._vit_name_or_path)

    @cached_property
    def _lrp(self) -> Any:
        from .lrp import ResNetLRP  # lazy, so that the "gradient" method never imports LRP

        return ResNetLRP(self._resnet.net)

    def compute_relevance(self, pixels: PixelArray, relevance_method: str) -> FloatMap:
        """Return a relevance map of shape (H, W). `relevance_method` is "lrp" or "gradient"."""
        with self._enable_gradients():
            image = resize_pixels(images_to_tensor(pixels[None], _CPU), CROP_SIZE)
            if relevance_method == "lrp":
                relevance = self._lrp(
                    normalize_pixels(image, IMAGENET_MEAN_STD).to(self._prepare_model(self._lrp))
                )
            else:
                relevance = self._vit.compute_relevance(image.to(self._prepare_model(self._vit)))
            relevance = functional.interpolate(
                ensure_finite(relevance)[None].cpu(), pixels.shape[:2], mode="bilinear"
            )
            return relevance[0, 0].numpy()

    def compute_perturbation(
        self, pixels: PixelArray, bounds: PerturbationBounds, seed: int, progress: ProgressCallback
    ) -> FloatMap:
        """Return the PGD perturbation for `pixels`, of shape (H, W, 3), in 8-bit levels."""
        with self._enable_gradients():
            # The ViT gets more steps, because its gradients transfer to more architectures.
            model_schedule = (self._vit, self._vit, self._resnet)
            attack = PGDAttack(
                images_to_tensor(pixels[None], _CPU), bounds, seed, self._extract_features
            )
        for step_index in range(PGD_STEP_COUNT):
            progress("Computing the perturbation", step_index, PGD_STEP_COUNT)
            with self._enable_gradients():
                attack.run_step(model_schedule[step_index % len(model_schedule)], step_index)
        return attack.get_perturbation()

    def _extract_features(self, model: Any, image: Tensor) -> list[Tensor]:
        """Return the feature vectors of `model` for a (1, 3, H, W) `image`, on the CPU."""
        return [
            ensure_finite(features).cpu()
            for features in model(image.to(self._prepare_model(model)))
        ]

    def _prepare_model(self, model: Any) -> torch.device:
        device = self._device_manager.prepare_model(model)
        for parameter in model.parameters():
            if parameter.is_inference():  # the host moved it under `inference_mode`
                parameter.data = parameter.data.clone()
        return device

    @contextlib.contextmanager
    def _enable_gradients(self) -> Iterator[None]:
        """Leave inference mode, enable autograd, and convert errors to `ModelError`.

        Models must also be loaded in this context: inference tensors cannot be used by autograd.
        """
        model_names = f"{self._resnet_name_or_path} and {self._vit_name_or_path}"
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            wrap_model_errors("run", model_names),
        ):
            yield
