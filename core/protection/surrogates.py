"""The surrogate models that PGD attacks: a ResNet and a vision transformer (ViT).

Each returns a list of feature vectors. Their forward passes are standard. Their backward passes
are smoothed, so that gradients depend less on these particular weights and transfer better.
"""

import time
from itertools import pairwise
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval
from torchvision.models import resnet50

from ..models.hub import resolve_model_directory
from ..models.loading import load_model, log_model_load, wrap_model_errors
from ..models.preprocessing import IMAGENET_MEAN_STD, normalize_pixels

_INTERMEDIATE_LAYER_INDEX = 8
# Wu et al., 2020: gradients along the skip connections transfer better.
_BRANCH_GRADIENT_SCALE = 0.5
_SOFTPLUS_BETA = 4.0
_QUERY_KEY_SUFFIXES = (".query", ".key", ".q_proj", ".k_proj")  # transformers has used both names


def load_resnet(model_name_or_path: str) -> Any:
    """Return torchvision's ResNet-50, whose blocks zennit supports, with timm's weights.

    Raises:
        ModelError: The weights cannot be loaded.
    """
    weights_path = resolve_model_directory(model_name_or_path) / "model.safetensors"
    start_time = time.monotonic()
    with wrap_model_errors("load", model_name_or_path):
        with torch.device("meta"):
            net = resnet50()
        net.load_state_dict(load_file(weights_path), assign=True)
    net.eval().requires_grad_(False)
    # timm's top logit is often negative, which would invert the sign of relevance. Subtracting the
    # mean logit changes no prediction.
    net.fc.weight -= net.fc.weight.mean(0)
    net.fc.bias -= net.fc.bias.mean()
    log_model_load(model_name_or_path, net.fc.weight.dtype, start_time)
    return net


def fuse_batch_norms(net: Any) -> Any:
    """Fuse each batch norm into the preceding convolution, in place, and return `net`."""
    for parent in list(net.modules()):
        for (convolution_name, convolution), (norm_name, batch_norm) in pairwise(
            list(parent.named_children())
        ):
            if isinstance(batch_norm, nn.BatchNorm2d):
                setattr(parent, convolution_name, fuse_conv_bn_eval(convolution, batch_norm))
                setattr(parent, norm_name, nn.Identity())
    return net.requires_grad_(False).to(memory_format=torch.channels_last)


class ResNetSurrogate(nn.Module):
    """ResNet-50, with softplus gradients and attenuated residual branch gradients."""

    needs_full_precision = True
    image_size = 160

    def __init__(self, model_name_or_path: str) -> None:
        super().__init__()
        net = load_resnet(model_name_or_path)
        # This batch norm's running statistics center the intermediate features.
        convolution, batch_norm = net.layer4[0].downsample
        standardization = nn.BatchNorm2d(batch_norm.num_features, affine=False).eval()
        standardization.load_state_dict(batch_norm.state_dict(), strict=False)
        self.centering_projection = fuse_conv_bn_eval(convolution, standardization).requires_grad_(
            False
        )
        self.net = fuse_batch_norms(net)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Return [logits, centered intermediate features] for (B, 3, H, W) `pixels` in [0, 1]."""
        net = self.net
        normalized = normalize_pixels(pixels, IMAGENET_MEAN_STD).contiguous(
            memory_format=torch.channels_last
        )
        intermediate_states = net.maxpool(net.conv1(normalized).relu())
        for block in (*net.layer1, *net.layer2, *net.layer3):
            intermediate_states = _forward_bottleneck(block, intermediate_states)
        last_hidden_state = intermediate_states
        for block in net.layer4:
            last_hidden_state = _forward_bottleneck(block, last_hidden_state)
        return [
            net.fc(last_hidden_state.mean((2, 3))),
            self.centering_projection(intermediate_states.mean((2, 3), True)).flatten(1),
        ]


def _forward_bottleneck(block: Any, inputs: Tensor) -> Tensor:
    """Run a bottleneck block whose batch norms are fused, with the smoothed backward pass."""
    branch_output = block.conv3(
        _SmoothGradientReLU.apply(block.conv2(_SmoothGradientReLU.apply(block.conv1(inputs))))
    )
    shortcut_output = block.downsample(inputs) if block.downsample else inputs
    return torch.relu(
        torch.lerp(branch_output.detach(), branch_output, _BRANCH_GRADIENT_SCALE) + shortcut_output
    )


class _SmoothGradientReLU(torch.autograd.Function):
    """A ReLU with the gradient of a softplus."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor) -> Tensor:
        ctx.save_for_backward(inputs)
        return inputs.relu()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.sigmoid(ctx.saved_tensors[0] * _SOFTPLUS_BETA).mul_(gradient)


class ViTSurrogate(nn.Module):
    """DINOv2, with no gradient through the attention weights."""

    needs_full_precision = True
    image_size = 140

    def __init__(self, model_name_or_path: str) -> None:
        super().__init__()
        self.net: Any = load_model("Dinov2Model", model_name_or_path, torch.float32)
        for name, layer in self.net.named_modules():
            if name.endswith(
                _QUERY_KEY_SUFFIXES
            ):  # Wei et al., 2022: no gradient through attention
                layer.register_forward_pre_hook(lambda _, inputs: inputs[0].detach())

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Return three vectors of shape (B, D) for (B, 3, H, W) `pixels` in [0, 1].

        They are the CLS embedding, and the mean patch token of the last and an intermediate layer.
        """
        last_hidden_state, hidden_states = self._compute_hidden_states(pixels)
        intermediate_states = self.net.layernorm(hidden_states[_INTERMEDIATE_LAYER_INDEX])
        return [
            last_hidden_state[:, 0],
            last_hidden_state[:, 1:].mean(1),
            intermediate_states[:, 1:].mean(1),
        ]

    def compute_relevance(self, pixels: Tensor) -> Tensor:
        """Return gradient-times-activation relevance to the CLS embedding, of shape (B, H, W)."""
        last_hidden_state, hidden_states = self._compute_hidden_states(
            pixels.detach().requires_grad_()
        )
        cls_embedding, tokens = last_hidden_state[:, 0], hidden_states[_INTERMEDIATE_LAYER_INDEX]
        [gradient] = torch.autograd.grad(cls_embedding, tokens, cls_embedding.detach())
        grid_shape = [length // self.net.config.patch_size for length in pixels.shape[2:]]
        patch_relevance = (gradient * tokens.detach())[:, 1:].norm(dim=-1).unflatten(1, grid_shape)
        return functional.interpolate(patch_relevance[:, None], pixels.shape[2:], mode="bilinear")[
            :, 0
        ]

    def _compute_hidden_states(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the last hidden state and all hidden states, each of shape (B, tokens, D)."""
        outputs = self.net(normalize_pixels(pixels, IMAGENET_MEAN_STD), output_hidden_states=True)
        return outputs.last_hidden_state, outputs.hidden_states
