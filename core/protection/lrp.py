"""Layer-wise relevance propagation (LRP) for ResNet, by zennit."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional
from zennit.composites import EpsilonPlusFlat
from zennit.torchvision import ResNetCanonizer


class ResNetLRP(nn.Module):
    """Computes pixel relevance for a ResNet whose batch norms are fused into its convolutions.

    Each layer applies equation 1 of the PIS paper: with unit weights and inputs in the first
    convolution, and with the positive weights in the others. Biases absorb no relevance, so the
    map sums to the top logit.
    """

    needs_full_precision = True

    def __init__(self, resnet: nn.Module) -> None:
        super().__init__()
        self.net = copy.deepcopy(resnet)  # zennit modifies the layers while it runs
        for layer in self.net.modules():
            if isinstance(layer, nn.ReLU):
                layer.inplace = False  # the output of a zennit 0.5 hook must not be modified

    def forward(self, pixels: Tensor) -> Tensor:
        """Return relevance of shape (B, H, W) for normalized `pixels` of shape (B, 3, H, W)."""
        pixels = pixels.detach().requires_grad_()
        composite = EpsilonPlusFlat(zero_params="bias", canonizers=[ResNetCanonizer()])
        with torch.enable_grad(), composite.context(self.net) as net:
            logits = net(pixels)
            top_logits = logits.detach() * functional.one_hot(logits.argmax(1), logits.shape[1])
            return torch.autograd.grad(logits, pixels, top_logits)[0].sum(1)
