"""Wrap small networks in ComfyUI's own classes, so that the nodes use the real interfaces."""

from functools import partial

import torch
from comfy import model_management, sd, sd1_clip
from comfy.model_patcher import ModelPatcher
from comfy.supported_models_base import ClipTarget

CPU, DEVICE = torch.device("cpu"), model_management.get_torch_device()


def create_model_patcher(module):
    """Return a `ModelPatcher` that loads `module` on ComfyUI's device."""
    return ModelPatcher(module, load_device=DEVICE, offload_device=CPU)


def build_host_clip(config, tokenizer_directory=None):
    """Return a CLIP with uninitialized weights, from a transformers `config` dict."""
    max_length = config["max_position_embeddings"]
    tokenizer = partial(sd1_clip.SDTokenizer, tokenizer_directory, max_length=max_length)
    eos_token_id = config["eos_token_id"]
    encoder = partial(
        sd1_clip.SDClipModel,
        max_length=max_length,
        textmodel_json_config=config,
        special_tokens={"start": config["bos_token_id"], "end": eos_token_id, "pad": eos_token_id},
        return_projected_pooled=False,
    )
    target = ClipTarget(
        partial(sd1_clip.SD1Tokenizer, tokenizer=tokenizer),
        partial(sd1_clip.SD1ClipModel, clip_model=encoder),
    )
    return sd.CLIP(target, model_options={"dtype": torch.float32})


class CustomVAE(sd.VAE):
    """A VAE around any module whose `encode` and `decode` work on images in [-1, 1]."""

    def __init__(self, module):
        super().__init__(sd={})  # sets the defaults, and warns that there are no weights
        self.first_stage_model = module.eval()
        self.patcher = create_model_patcher(module)
        self.device, self.output_device = DEVICE, CPU
        self.vae_dtype = torch.float32
