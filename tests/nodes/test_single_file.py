"""Load a single-file checkpoint that is written with ComfyUI's key mappings."""

import os
import subprocess
import sys

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from copyward.core.models.pipelines import load_pipeline, load_pipeline_on_cpu
from copyward.core.options import TrainOptions
from copyward.core.progress import ignore_progress
from copyward.tests.support.toy_model import TOY_MODEL_DIRECTORY
from copyward.training.modeling.diffusion_model import DiffusionModel
from copyward.training.modeling.memory import require_memory

CACHED_REPOSITORY_NAME = "models--stable-diffusion-v1-5--stable-diffusion-v1-5"
WRITE_CHECKPOINT_SCRIPT = """
import sys
from comfy.diffusers_convert import convert_vae_state_dict
from comfy.utils import unet_to_diffusers
from safetensors.torch import load_file, save_file

def load_weights(component, name="diffusion_pytorch_model"):
    return load_file(f"{sys.argv[1]}/{component}/{name}.safetensors")

host_keys = unet_to_diffusers({
    "num_res_blocks": [1, 1], "channel_mult": [1, 2], "transformer_depth": [0, 1],
    "transformer_depth_middle": 1, "transformer_depth_output": [0, 0, 1, 1],
})
components = {
    "model.diffusion_model.": {host_keys[k]: v for k, v in load_weights("unet").items()},
    "first_stage_model.": convert_vae_state_dict(load_weights("vae")),
    "cond_stage_model.transformer.text_model.": {
        k.removeprefix("text_model."): v for k, v in load_weights("text_encoder", "model").items()
    },
}
weights = {
    prefix + key: tensor.contiguous()
    for prefix, state_dict in components.items()
    for key, tensor in state_dict.items()
}
save_file(weights, sys.argv[2])
"""


def test_single_file_matches_diffusers_directory(comfy, tmp_path, monkeypatch):
    from diffusers import AutoencoderKL

    # diffusers reads a checkpoint's config from the hub, so cache a small model as SD 1.5.
    snapshot_directory = tmp_path / CACHED_REPOSITORY_NAME / "snapshots" / ("0" * 40)
    pipeline = load_pipeline(str(TOY_MODEL_DIRECTORY))
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
    }
    pipeline.register_modules(vae=AutoencoderKL(block_out_channels=[32] * 4, **blocks))
    pipeline.save_pretrained(snapshot_directory)
    (tmp_path / CACHED_REPOSITORY_NAME / "refs").mkdir()
    (tmp_path / CACHED_REPOSITORY_NAME / "refs/main").write_text(snapshot_directory.name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    checkpoint_path = tmp_path / "model.safetensors"
    environment = os.environ | {"PYTHONPATH": os.environ["COMFYUI_PATH"]}
    subprocess.run(
        [sys.executable, "-c", WRITE_CHECKPOINT_SCRIPT, snapshot_directory, checkpoint_path],
        env=environment,
        check=True,
        cwd=tmp_path,
    )

    def generate_images(model_path):
        generator = torch.Generator().manual_seed(0)
        options = {"num_inference_steps": 3, "generator": generator, "output_type": "np"}
        return load_pipeline(str(model_path))("a red house", **options).images

    expected = generate_images(snapshot_directory)
    for weights_path in snapshot_directory.glob("*/*.safetensors"):
        weights_path.unlink()
    assert np.allclose(generate_images(checkpoint_path), expected, atol=1e-3)

    save_file(
        load_file(checkpoint_path) | {"v_pred": torch.ones(1), "ztsnr": torch.ones(1)},
        v_prediction_path := tmp_path / "v_prediction.safetensors",
    )
    require_memory(str(v_prediction_path), TrainOptions(), torch.device("cpu"))
    pipeline = load_pipeline_on_cpu(str(v_prediction_path), torch.float32)
    model = DiffusionModel(pipeline, [], str, TrainOptions(), torch.device("cpu"), ignore_progress)
    assert (model.prediction_type, model.alphas_cumprod[-1]) == ("v_prediction", 0)
