"""Unified Concept Editing (UCE; Gandikota et al., 2024): a closed-form cross-attention edit."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...core.errors import CopywardError
from ..modeling.diffusion_model import DiffusionModel
from ..modeling.lora import LoRAAdapter

_RIDGE_WEIGHT = 0.5
# The name's single edited token must outweigh the thousands of preserved tokens.
_NAME_WEIGHT = 10


def compute_low_rank_edit(
    source_embeds: Tensor, target_embeds: Tensor, retain_gram: Tensor, rank: int
) -> tuple[Tensor, Tensor]:
    """Return `up` (D, R) and `down` (R, D), such that UCE edits any W to W + W @ up @ down.

    This is exact for N <= `rank`. For larger N it is the edit of that rank that best approximates
    the exact edit on `source_embeds`.

    Args:
        source_embeds: The token embeddings to edit, (N, D).
        target_embeds: The embeddings that they should map to, (N, D).
        retain_gram: The Gram matrix of the embeddings to preserve, (D, D).
        rank: The upper limit of R.
    """
    ridge = _RIDGE_WEIGHT * torch.eye(source_embeds.shape[1], dtype=source_embeds.dtype)
    edit = (target_embeds - source_embeds).T @ torch.linalg.solve(
        source_embeds.T @ source_embeds + retain_gram + ridge, source_embeds.T
    ).T
    up = torch.linalg.svd(edit @ source_embeds.T, full_matrices=False).U[:, :rank]
    return up, up.T @ edit


def apply_uce_edit(
    model: DiffusionModel,
    adapter: LoRAAdapter,
    prompt_pairs: Sequence[tuple[str, str]],
    retain_prompts: Sequence[str],
) -> None:
    """Load the UCE edit into `adapter`.

    Args:
        prompt_pairs: Each is a prompt with the name, and the same prompt with the anchor text.

    Raises:
        CopywardError: The prompts of every pair have the same tokens.
    """
    embed_pairs = [
        embed_pair
        for prompt_pair in prompt_pairs
        for embed_pair in _align_token_embeds(model, *prompt_pair)
    ]
    if not embed_pairs:
        raise CopywardError("`instead` has the same tokens as the name. Set it to other words.")
    source_embeds, target_embeds = (
        torch.stack(column).double() for column in zip(*embed_pairs, strict=True)
    )
    retain_gram = torch.zeros(source_embeds.shape[1], source_embeds.shape[1], dtype=torch.float64)
    for prompt in ("", *retain_prompts, *(anchor_prompt for _, anchor_prompt in prompt_pairs)):
        prompt_embeds = model.get_prompt_embeds(prompt).double()
        retain_gram += prompt_embeds.T @ prompt_embeds
    up, down = (
        factor.float()
        for factor in compute_low_rank_edit(source_embeds, target_embeds, retain_gram, adapter.rank)
    )
    weights = dict(adapter.copy_weights())
    for name, layer in adapter.layers.items():
        base_weight = layer.base_layer.weight.detach().cpu().float()
        weights[f"{name}.lora_up.weight"][:, : len(down)] = (
            base_weight @ up * adapter.rank / adapter.alpha
        )
        weights[f"{name}.lora_down.weight"][: len(down)] = down
    adapter.load_weights(weights)


def _tokenize_prompt(model: DiffusionModel, prompt: str) -> list[int]:
    return list(model.tokenizer(prompt, truncation=True).input_ids)


def _align_token_embeds(
    model: DiffusionModel, named_prompt: str, anchor_prompt: str
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield (source, target) embeddings, each (D,), from the name's last token to the padding.

    The text encoder is causal, so the tokens after the name also encode it.
    """
    named_ids, anchor_ids = (
        _tokenize_prompt(model, named_prompt),
        _tokenize_prompt(model, anchor_prompt),
    )
    if named_ids == anchor_ids:
        return
    suffix_length = next(
        n for n in range(len(named_ids)) if named_ids[-1 - n] != anchor_ids[-1 - n]
    )
    source_embeds = model.get_prompt_embeds(named_prompt)[
        len(named_ids) - suffix_length - 1 : len(named_ids) + 1
    ]
    target_embeds = model.get_prompt_embeds(anchor_prompt)[
        len(anchor_ids) - suffix_length - 1 : len(anchor_ids) + 1
    ]
    yield _NAME_WEIGHT * source_embeds[0], _NAME_WEIGHT * target_embeds[0]
    yield from zip(source_embeds[1:], target_embeds[1:], strict=False)
