"""Apply a `Steering` to a copy of ComfyUI's guider, as conditioning and NAG hooks."""

import contextlib
import copy
import uuid
from collections.abc import Iterator
from typing import Any

import torch
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from comfy.model_patcher import create_model_options_clone
from comfy.sampler_helpers import convert_cond
from comfy.samplers import calc_cond_batch
from torch import Tensor

from ...core.nag import NAGConfig
from ...core.sampling import Steering, SteeringError

ConditioningEntry = dict[str, Any]
"""One entry of a conditioning, in the guider's form."""

_CHARACTER_COND_KEY = "copyward"  # its key in `guider.conds`, like "positive"
_ERROR_PREFIX = "This model cannot be steered:"


@contextlib.contextmanager
def apply_steering(guider: Any, clip: Any, steering: Steering) -> Iterator[Any]:
    """Yield a copy of `guider` with `steering` applied, or `guider` itself if there is none.

    Raises:
        SteeringError: On entry, if the model takes no text embeddings from `clip`. On exit, if NAG
            had no effect and the negative prompt was not evaluated either.
    """
    if not steering.negative_prompt and steering.prompt is None:
        yield guider
        return
    guider = copy.copy(guider)
    conds = guider.original_conds = dict(guider.original_conds)
    guider.model_options = create_model_options_clone(guider.model_options)
    character = _encode_text(clip, steering.negative_prompt)
    text_embeddings = [entry.get("cross_attn") for entry in conds.get("positive", ())]
    if not text_embeddings or any(
        embedding is None or embedding.shape[2:] != character["cross_attn"].shape[2:]
        for embedding in text_embeddings
    ):
        raise SteeringError(
            f"{_ERROR_PREFIX} it takes no text from the connected `clip`. "
            "Connect the CLIP that encodes the prompt."
        )
    if steering.prompt is not None:
        prompt = _encode_text(clip, steering.prompt)
        conds["positive"] = [_replace_text(entry, prompt) for entry in conds["positive"]]
    if "negative" in conds:
        empty = _encode_text(clip, "")
        conds["negative"] = [
            _append_to_negative(entry, character, empty) for entry in conds["negative"]
        ]
    nag = _install_nag(guider, character, steering.nag_level) if steering.nag_level else None
    yield guider
    # An evaluated negative prompt steers by itself, even if the NAG hooks never ran.
    if nag and not nag.was_applied and not uses_negative_prompt(guider):
        raise SteeringError(
            f"{_ERROR_PREFIX} the model or its guider ignores the steering hooks. "
            "Raise CFG above 1."
        )


def uses_negative_prompt(guider: Any) -> bool:
    """Return whether `guider` evaluates a negative prompt, which requires CFG above 1."""
    return "negative" in guider.original_conds and guider.cfg > 1


def _install_nag(
    guider: Any, character: ConditioningEntry, nag_level: int
) -> "_AttentionNAG | _PredictionNAG":
    """Add NAG hooks to `guider`: on cross-attention for a UNet, otherwise on the prediction."""
    options, positive = guider.model_options, guider.original_conds["positive"]
    network = guider.model_patcher.get_model_object("diffusion_model")
    network = getattr(network, "_orig_mod", network)  # under torch.compile
    if isinstance(network, UNetModel):
        attention_nag = _AttentionNAG(
            network, positive, character, NAGConfig.for_attention(nag_level)
        )
        patches = options.setdefault("transformer_options", {}).setdefault("patches", {})
        patches.setdefault("attn2_patch", []).append(attention_nag.cache_query)
        patches.setdefault("attn2_output_patch", []).append(attention_nag.apply_guidance)
        return attention_nag
    guider.original_conds[_CHARACTER_COND_KEY] = [
        _replace_text(entry, character) for entry in positive
    ]
    prediction_nag = _PredictionNAG(guider, NAGConfig.for_prediction(nag_level))
    options.setdefault("sampler_post_cfg_function", []).insert(0, prediction_nag)
    return prediction_nag


def _encode_text(clip: Any, text: str) -> ConditioningEntry:
    # Keep only the tensors: the CLIP's hooks and schedule would override the target entry's.
    entry = convert_cond(clip.encode_from_tokens_scheduled(clip.tokenize(text)))[0]
    return {key: value for key, value in entry.items() if isinstance(value, Tensor)}


def _replace_text(entry: ConditioningEntry, text: ConditioningEntry) -> ConditioningEntry:
    """Return `entry` with the embeddings of `text`, keeping its area, ControlNet and timesteps."""
    other_fields = {key: value for key, value in entry.items() if key != "attention_mask"}
    return other_fields | text | {"uuid": uuid.uuid4()}


def _append_to_negative(
    entry: ConditioningEntry, character: ConditioningEntry, empty: ConditioningEntry
) -> ConditioningEntry:
    """Return the negative `entry` with the tokens of `character` concatenated to it.

    If `entry` is all zeros or equals `empty`, the encoded empty prompt, its text is replaced
    instead, because its tokens would only dilute the character's.
    """
    negative_embeddings = entry.get("cross_attn")
    if (
        negative_embeddings is None
        or not negative_embeddings.any()
        or torch.equal(negative_embeddings, empty["cross_attn"].to(negative_embeddings))
    ):
        return _replace_text(entry, character)
    joined = dict(entry)
    for key, token_dim in (
        ("cross_attn", 1),
        ("attention_mask", -1),
        ("t5xxl_ids", -1),
        ("t5xxl_weights", -1),
    ):
        if key in entry and key in character:
            character_tokens = character[key].to(entry[key])
            if character_tokens.ndim > 1:
                character_tokens = character_tokens.expand(
                    len(entry[key]), *character_tokens.shape[1:]
                )
            joined[key] = torch.cat([entry[key], character_tokens], token_dim)
    return joined


class _AttentionNAG:
    """Normalized attention guidance (NAG) away from the character, in a UNet's cross-attention."""

    def __init__(
        self,
        network: Any,
        positive: list[ConditioningEntry],
        character: ConditioningEntry,
        config: NAGConfig,
    ) -> None:
        self._network, self._context, self._config = network, character["cross_attn"], config
        self._positive_uuids = {entry["uuid"] for entry in positive}  # row order varies by guider
        self.was_applied = False
        self._queries: dict[torch.device, Tensor] = {}  # the host may run a thread for each GPU

    def cache_query(
        self, query: Tensor, context: Any, value: Any, extra_options: Any
    ) -> tuple[Any, ...]:
        """Store `query` (B, tokens, C) for `apply_guidance`. This is the `attn2_patch` hook."""
        self._queries[query.device] = query
        return query, context, value

    def apply_guidance(self, output: Tensor, extra_options: dict[str, Any]) -> Tensor:
        """Return `output` (B, tokens, C) with its positive rows guided away from the character.

        This is the `attn2_output_patch` hook. B has one equal chunk for each conditioning entry in
        `extra_options["uuids"]`. Attention is recomputed on the character for each positive chunk.
        """
        query = self._queries.pop(output.device)
        block_group, index = extra_options["block"]
        network = self._network
        block = (
            network.middle_block
            if block_group == "middle"
            else getattr(network, f"{block_group}_blocks")[index]
        )
        attention = block[1].transformer_blocks[extra_options["block_index"]].attn2
        entry_uuids = extra_options["uuids"]
        output_chunks = list(output.chunk(len(entry_uuids)))
        for chunk_index, query_chunk in enumerate(query.chunk(len(entry_uuids))):
            if entry_uuids[chunk_index] in self._positive_uuids:
                self.was_applied = True
                context = self._context.to(query_chunk).expand(len(query_chunk), -1, -1)
                output_chunks[chunk_index] = self._config.apply_guidance(
                    output_chunks[chunk_index], attention(query_chunk, context)
                )
        return torch.cat(output_chunks)


class _PredictionNAG:
    """NAG on the denoised prediction, as a post-CFG hook for Flux and other transformers."""

    def __init__(self, guider: Any, config: NAGConfig) -> None:
        self._guider, self._config = guider, config
        self.was_applied = False

    def __call__(self, hook_args: dict[str, Any]) -> Tensor:
        """Return `hook_args["denoised"]` (B, C, ...) shifted away from the character."""

        def predict_denoised(cond_key: str) -> Tensor:
            model_inputs = hook_args["input"], hook_args["sigma"], hook_args["model_options"]
            predictions: list[Tensor] = calc_cond_batch(
                hook_args["model"], [self._guider.conds[cond_key]], *model_inputs
            )
            return predictions[0]

        has_positive_prediction = hook_args["cond"] is self._guider.conds["positive"]
        positive_prediction = (
            hook_args["cond_denoised"] if has_positive_prediction else predict_denoised("positive")
        )
        character_prediction = predict_denoised(_CHARACTER_COND_KEY)
        self.was_applied = self.was_applied or not torch.equal(
            positive_prediction, character_prediction
        )
        guided = self._config.apply_guidance(positive_prediction, character_prediction, dim=1)
        return torch.add(hook_args["denoised"], guided - positive_prediction)
