"""Implements `TextEncoder` with a sentence encoder, such as MiniLM."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import nn

from .encoder import Embeddings
from .loading import (
    DeviceManager,
    load_model,
    load_tokenizer,
    to_normalized_embeddings,
    wrap_model_errors,
)

_MAX_TOKENS = 256


class SentenceEncoder:
    """Embeds texts by mean pooling of token states. Weights load on first use."""

    def __init__(self, model_name_or_path: str, device_manager: DeviceManager) -> None:
        self.model_name_or_path = model_name_or_path
        self._device_manager = device_manager

    @cached_property
    def _tokenizer_and_model(self) -> tuple[Any, nn.Module]:
        model = load_model("AutoModel", self.model_name_or_path, self._device_manager.get_dtype())
        return load_tokenizer(self.model_name_or_path), model

    @torch.no_grad()
    def embed_texts(self, texts: Sequence[str]) -> Embeddings:
        """Return L2-normalized embeddings of shape (len(texts), D)."""
        tokenizer, model = self._tokenizer_and_model
        with wrap_model_errors("run", self.model_name_or_path):
            tokens = tokenizer(
                list(texts),
                padding=True,
                pad_to_multiple_of=8,  # on a CPU, oneDNN caches a kernel for every input shape
                truncation=True,
                max_length=_MAX_TOKENS,
                return_tensors="pt",
            ).to(self._device_manager.prepare_model(model))
            hidden_states = model(**tokens).last_hidden_state.float()
            pooled = (hidden_states * tokens.attention_mask[..., None]).sum(dim=1)
            return to_normalized_embeddings(pooled)
