"""LPIPS on VGG16 as a feature extractor, so that features can be reused across comparisons."""

from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load
from torch import Tensor, nn
from torch.nn import functional

from .hub import resolve_model_directory
from .loading import wrap_model_errors
from .preprocessing import IMAGENET_MEAN_STD, normalize_pixels

# (in_channels, out_channels, conv_count) of each stage.
_VGG16_STAGES = ((3, 64, 2), (64, 128, 2), (128, 256, 3), (256, 512, 3), (512, 512, 3))
# The `lpips` package ships these only in a pickle format that newer torch cannot load safely.
_CHANNEL_WEIGHTS_PATH = Path(__file__).parents[1] / "data" / "lpips.safetensors"


class LPIPS(nn.Module):
    """VGG16 with the published LPIPS channel weights (Zhang et al., 2018)."""

    needs_full_precision = True

    def __init__(self, model_name_or_path: str) -> None:
        super().__init__()
        self.features = nn.Sequential()
        self._stage_ends = []
        for in_channels, out_channels, conv_count in _VGG16_STAGES:
            if self.features:
                self.features.append(nn.MaxPool2d(2))
            for conv_in_channels in (in_channels, *[out_channels] * (conv_count - 1)):
                self.features.extend(
                    nn.Sequential(nn.Conv2d(conv_in_channels, out_channels, 3, 1, 1), nn.ReLU())
                )
            self._stage_ends.append(len(self.features))
        weights_path = resolve_model_directory(model_name_or_path) / "model.safetensors"
        with (
            wrap_model_errors("load", model_name_or_path),
            safe_open(weights_path, "pt") as weights,
        ):
            self.load_state_dict({name: weights.get_tensor(name) for name in self.state_dict()})
        weights_by_stage = load(_CHANNEL_WEIGHTS_PATH.read_bytes())
        self.channel_weights = nn.ParameterList(
            weights_by_stage[stage] for stage in sorted(weights_by_stage)
        )
        self.requires_grad_(False)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Return features of shape (B, C, h, w) per stage, for (B, 3, H, W) `pixels` in [0, 1].

        They are scaled so that their squared L2 distance is that stage's term of equation 3 of
        the RLCP paper.
        """
        hidden_states = normalize_pixels(pixels, IMAGENET_MEAN_STD).contiguous(
            memory_format=torch.channels_last
        )
        stage_features = []
        stage_starts = (0, *self._stage_ends)
        for start, end, weights in zip(
            stage_starts, self._stage_ends, self.channel_weights, strict=False
        ):
            hidden_states = self.features[start:end](hidden_states)
            scale = (weights / hidden_states.shape[2:].numel()).sqrt()
            stage_features.append(functional.normalize(hidden_states, dim=1, eps=1e-10) * scale)
        return stage_features
