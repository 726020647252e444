"""Whole-image encoders for audits, implemented independently of the detector's."""

from collections.abc import Sequence
from typing import Any

from PIL import Image
from torch import Tensor

from ..errors import ModelError, summarize_error
from ..models.encoder import Embeddings
from ..models.hub import (
    TOKENIZER_FILES,
    WEIGHT_FILES,
    find_local_model_directory,
    limit_etag_timeout,
)
from ..models.loading import (
    get_default_device,
    silence_transformers,
    to_normalized_embeddings,
    wrap_model_errors,
)

_REQUIRED_FILES = (*WEIGHT_FILES, "preprocessor_config.json")


class _PretrainedEncoder:
    """A transformers model that stays on the CPU until first use, after the diffusion model ran.

    It runs in float32 with a batch size of 1, so that a resumed audit gets identical metrics.

    Args:
        processor_class_name: The transformers class that preprocesses the inputs.
        remedy: The sentence to append to a loading error.
    """

    def __init__(
        self,
        model_name_or_path: str,
        processor_class_name: str,
        required_files: Sequence[str],
        remedy: str,
    ) -> None:
        self.model_name_or_path = model_name_or_path
        try:
            # Fall back to the hub id: some models' safetensors are not on their main branch.
            directory_or_hub_id = (
                find_local_model_directory(model_name_or_path, required_files, required_files)
                or model_name_or_path
            )
            with silence_transformers() as transformers, limit_etag_timeout():
                model, loading_info = transformers.AutoModel.from_pretrained(
                    directory_or_hub_id,
                    use_safetensors=True,
                    trust_remote_code=False,
                    output_loading_info=True,
                )
                self._processor = getattr(transformers, processor_class_name).from_pretrained(
                    directory_or_hub_id, trust_remote_code=False
                )
        except Exception as error:  # the hub, the file system and transformers share no base class
            raise ModelError(
                f"Could not load {model_name_or_path} ({summarize_error(error)}). Check the name "
                f"and the internet connection. {remedy}"
            ) from error
        if loading_info["missing_keys"]:
            raise ModelError(f"{model_name_or_path} lacks some of its weights. {remedy}")
        self._model: Any = model.float().eval().requires_grad_(False)

    def _move_to_device(self, inputs: Any) -> Any:
        """Move the model and `inputs` to the default device, and return the moved inputs."""
        self._model.to(get_default_device())
        return inputs.to(get_default_device())


class ClipEncoder(_PretrainedEncoder):
    """A CLIP or SigLIP model. The constructor and all methods raise `ModelError` on failure."""

    def __init__(self, model_name_or_path: str, remedy: str) -> None:
        super().__init__(
            model_name_or_path, "AutoProcessor", _REQUIRED_FILES + TOKENIZER_FILES, remedy
        )
        if not hasattr(self._model, "get_text_features"):
            raise ModelError(f"{model_name_or_path} is not a CLIP or SigLIP model. {remedy}")

    def embed_texts(self, texts: Sequence[str]) -> Embeddings:
        """Return L2-normalized embeddings of shape (len(texts), D)."""
        with wrap_model_errors("run", self.model_name_or_path):
            tokens = self._processor.tokenizer(
                [text.lower() for text in texts],
                padding="max_length",  # as in SigLIP's training; it has no effect on CLIP
                truncation=True,
                max_length=self._model.config.text_config.max_position_embeddings,
                return_tensors="pt",
            )
            return _extract_embeddings(
                self._model.get_text_features(self._move_to_device(tokens).input_ids)
            )

    def embed_image(self, image: Image.Image) -> Embeddings:
        """Return an L2-normalized embedding of shape (D,)."""
        with wrap_model_errors("run", self.model_name_or_path):
            inputs = self._processor.image_processor(image, return_tensors="pt")
            return _extract_embeddings(
                self._model.get_image_features(**self._move_to_device(inputs))
            ).ravel()


class DinoImageEncoder(_PretrainedEncoder):
    """DINOv2, an image-only encoder. The constructor and all methods may raise `ModelError`."""

    def __init__(self, model_name_or_path: str, remedy: str) -> None:
        super().__init__(model_name_or_path, "AutoImageProcessor", _REQUIRED_FILES, remedy)

    def embed_image(self, image: Image.Image) -> Embeddings:
        """Return an L2-normalized embedding of shape (D,)."""
        with wrap_model_errors("run", self.model_name_or_path):
            inputs = self._processor(image, return_tensors="pt")
            return _extract_embeddings(self._model(**self._move_to_device(inputs))).ravel()


def _extract_embeddings(output: Any) -> Embeddings:
    """Return the L2-normalized pooled features, of shape (B, D).

    transformers 4 returns them as a tensor, and transformers 5 in an output object.
    """
    return to_normalized_embeddings(output if isinstance(output, Tensor) else output.pooler_output)
