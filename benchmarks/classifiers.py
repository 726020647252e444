"""Image classifiers that evaluate protection, pretrained and after fine-tuning."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torchvision import transforms

from ..cli.output import stderr_console
from ..core.errors import ModelError
from ..core.models.hub import resolve_model_directory
from ..core.models.loading import get_default_device, load_model

_VIT_MODEL_NAME = "google/vit-base-patch16-224"
# The PIS paper's six architectures, and ResNet-18.
_MODEL_NAMES = {
    "resnet18": "timm/resnet18.a1_in1k",
    "mobilenet": "timm/mobilenetv2_100.ra_in1k",
    "efficientnet": "timm/efficientnet_b0.ra_in1k",
    "vit": _VIT_MODEL_NAME,
    "deit": "timm/deit_base_patch16_224.fb_in1k",
    "swin": "timm/swin_base_patch4_window7_224.ms_in22k_ft_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
}
_FULLY_FINE_TUNED = ("resnet18", "mobilenet", "efficientnet")
_EPOCH_COUNT = 3
_BATCH_SIZE = 16
_LEARNING_RATE = 1e-3


@dataclass(frozen=True)
class ClassifierOutput:
    """Pooled features (N, D) and predicted ImageNet labels (N,)."""

    features: Tensor
    labels: Tensor


class Classifier:
    """A pretrained ImageNet classifier, split into backbone and head."""

    def __init__(self, name: str, model_name_or_path: str) -> None:
        self.name = name
        self.model_name_or_path = model_name_or_path
        self._device = get_default_device()
        self.is_fully_fine_tuned = name in _FULLY_FINE_TUNED
        self._backbone: Any
        if model_name_or_path == _VIT_MODEL_NAME:
            model: Any = load_model("ViTForImageClassification", model_name_or_path, torch.float32)
            self._backbone, self._head = model.vit, model.classifier
            transform_steps = [transforms.Resize((224, 224)), transforms.ToTensor()]
            self._transform = transforms.Compose([*transform_steps, transforms.Normalize(0.5, 0.5)])
        else:
            config_overlay = {
                "file": str(resolve_model_directory(model_name_or_path) / "model.safetensors")
            }
            architecture = model_name_or_path.removeprefix("timm/")
            self._backbone = timm.create_model(
                architecture, True, pretrained_cfg_overlay=config_overlay
            )
            self._head = self._backbone.get_classifier()
            self._backbone.reset_classifier(0)
            self._transform = timm.data.create_transform(
                **timm.data.resolve_model_data_config(self._backbone)
            )
        self._backbone.eval().to(self._device, memory_format=torch.channels_last)

    @torch.no_grad()
    def classify_images(self, images: Sequence[Image.Image]) -> ClassifierOutput:
        """Return the pretrained model's features and labels for `images`."""
        features = self._extract_features(self._backbone, self._preprocess_images(images))
        return ClassifierOutput(features, self._head(features).argmax(1))

    def fine_tune_and_predict(
        self,
        train_images: Sequence[Image.Image],
        train_output: ClassifierOutput,
        classes: Tensor,
        test_images: Sequence[Image.Image],
        test_output: ClassifierOutput,
    ) -> Tensor:
        """Fine-tune with the PIS paper's protocol, and return the predicted test classes (M,).

        Only the small networks are fully fine-tuned. The others train a linear head: they would
        take hours on a CPU, and at this learning rate the paper's ViT learns nothing even from
        clean images.

        Args:
            train_output: `classify_images(train_images)`.
            classes: The class of each training image, (N,).
            test_output: `classify_images(test_images)`.
        """
        torch.manual_seed(0)
        head, backbone = nn.Linear(train_output.features.shape[1], int(classes.max()) + 1), None
        inputs, parameters = train_output.features, [*head.parameters()]
        if self.is_fully_fine_tuned:
            backbone, inputs = (
                copy.deepcopy(self._backbone).train(),
                self._preprocess_images(train_images),
            )
            parameters += backbone.parameters()
        optimizer = torch.optim.Adam(parameters, _LEARNING_RATE)
        for _ in range(_EPOCH_COUNT):
            for indices in torch.randperm(len(classes)).split(_BATCH_SIZE):
                features = (
                    self._extract_features(backbone, inputs[indices])
                    if backbone
                    else inputs[indices]
                )
                optimizer.zero_grad()
                functional.cross_entropy(head(features), classes[indices]).backward()
                optimizer.step()
        with torch.no_grad():
            features = (
                self._extract_features(backbone.eval(), self._preprocess_images(test_images))
                if backbone
                else test_output.features
            )
            return torch.argmax(head(features), 1)

    def _preprocess_images(self, images: Sequence[Image.Image]) -> Tensor:
        """Return the model's input, of shape (N, 3, H, W)."""
        return torch.stack([self._transform(image) for image in images])

    def _extract_features(self, backbone: Any, pixels: Tensor) -> Tensor:
        """Return pooled features of shape (N, D) on the CPU."""
        outputs = (backbone(batch.to(self._device)) for batch in pixels.split(_BATCH_SIZE))
        pooled = [
            output.last_hidden_state[:, 0] if self.model_name_or_path == _VIT_MODEL_NAME else output
            for output in outputs
        ]
        return torch.cat(pooled).cpu()


def load_available_classifiers() -> list[Classifier]:
    """Return the classifiers that load, printing the name of each that does not."""
    classifiers = []
    for name, model_name in _MODEL_NAMES.items():
        try:
            classifiers.append(Classifier(name, model_name))
        except ModelError:
            stderr_console.print(f"Skipped {model_name}, which could not be downloaded.")
    return classifiers


def predict_with_linear_probe(features: Tensor, classes: Tensor, test_features: Tensor) -> Tensor:
    """Fit L2-regularized logistic regression, and return the predicted test classes (M,).

    `features` (N, D) and `test_features` (M, D) are standardized with the former's statistics.
    """
    mean, std = features.mean(0), features.std(0) + 1e-6
    features, test_features = (features - mean) / std, (test_features - mean) / std
    weights = torch.zeros(features.shape[1], int(classes.max()) + 1, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss = functional.cross_entropy(features @ weights, classes, reduction="sum")
        loss = loss + weights.square().sum() / 2
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return (test_features @ weights.detach()).argmax(1)
