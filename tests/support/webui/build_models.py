"""Writes small single-file checkpoints for the hosts, and keeps their diffusers directories.

Usage: python build_models.py TOY_MODEL_DIRECTORY OUTPUT_DIRECTORY
"""

import json
import re
import shutil
import sys
from pathlib import Path

import diffusers
import torch
from safetensors.torch import save_file
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

RESNET_KEY_MAP = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
SCHEDULER_CONFIG = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
CLIP_L_PREFIX = "transformer.text_model."


@torch.no_grad()
def randomize_weights(module):
    """Initialize with variance 1 / fan-in, so that every input affects the output. Return fp16."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in module.named_parameters():
        if weight.ndim > 1:
            weight.copy_(torch.randn(weight.shape, generator=generator) / weight[0].numel() ** 0.5)
        else:
            weight.fill_(0 if name.endswith("bias") else 1)
    return module.half()


def build_random_vae(scale):
    return randomize_weights(
        diffusers.AutoencoderKL(
            block_out_channels=[32] * 4,
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            scaling_factor=scale,
            sample_size=64,
        )
    )


def build_random_unet(has_cross_attention, **settings):
    """Return a random UNet with one level for each bool in `has_cross_attention`.

    Forge requires a width of 320, and A1111's LoRA layer names assume two blocks per level.
    """
    block_prefixes = ["CrossAttn" if is_enabled else "" for is_enabled in has_cross_attention]
    return randomize_weights(
        diffusers.UNet2DConditionModel(
            sample_size=8,
            block_out_channels=[320] * len(block_prefixes),
            down_block_types=[f"{prefix}DownBlock2D" for prefix in block_prefixes],
            up_block_types=[f"{prefix}UpBlock2D" for prefix in reversed(block_prefixes)],
            **settings,
        )
    )


def build_random_text_encoder(model_class, width, vocab_size=763):
    config = CLIPTextConfig(
        hidden_size=width,
        projection_dim=width,
        intermediate_size=width * 4,
        num_attention_heads=width // 64,
        num_hidden_layers=2,
        vocab_size=vocab_size,
        bos_token_id=761,
        eos_token_id=762,
        pad_token_id=762,
    )
    encoder = randomize_weights(model_class(config))
    for name, weight in encoder.named_parameters():
        if name.endswith("final_layer_norm.bias"):  # the host divides by the mean of the output
            weight.data.fill_(0.05)
    return encoder


def rename_keys(weights, *rules):
    for pattern, replacement in rules:
        weights = {re.sub(pattern, replacement, name): weight for name, weight in weights.items()}
    return weights


def add_key_prefix(prefix, weights):
    return rename_keys(weights, ("^", prefix))


def convert_unet_weights(unet):
    """Return the state dict of a UNet or ControlNet with the hosts' (LDM) key names."""
    stride = unet.config.layers_per_block + 1

    def convert_block_key(match):
        direction, level, layer_type, index = match[1], int(match[2]), match[3], int(match[4])
        start, layer_index = level * stride, int(layer_type == "attentions")
        if layer_type == "downsamplers":
            return f"input_blocks.{start + stride}.0.op"
        if layer_type == "upsamplers":
            layer_index = 1 + ("CrossAttn" in unet.config.up_block_types[level])
            return f"output_blocks.{start + stride - 1}.{layer_index}.conv"
        if direction == "down":
            return f"input_blocks.{start + index + 1}.{layer_index}"
        return f"output_blocks.{start + index}.{layer_index}"

    return rename_keys(
        unet.state_dict(),
        (
            rf"(resnets\.\d\.)({'|'.join(RESNET_KEY_MAP)})",
            lambda match: match[1] + RESNET_KEY_MAP[match[2]],
        ),
        (r"^(down|up)_blocks\.(\d)\.(\w+)\.(\d)(?:\.conv(?=\.))?", convert_block_key),
        (r"^mid_block\.resnets\.(\d)", lambda match: f"middle_block.{2 * int(match[1])}"),
        (r"^mid_block\.attentions\.0", "middle_block.1"),
        (r"^time_embedding\.linear_(\d)", lambda match: f"time_embed.{2 * int(match[1]) - 2}"),
        (r"^add_embedding\.linear_(\d)", lambda match: f"label_emb.0.{2 * int(match[1]) - 2}"),
        ("^conv_in", "input_blocks.0.0"),
        ("^conv_norm_out", "out.0"),
        ("^conv_out", "out.2"),
    )


def convert_vae_weights(vae):
    weights = rename_keys(
        vae.state_dict(),
        (r"down_blocks\.(\d)", r"down.\1"),
        (r"up_blocks\.(\d)", lambda match: f"up.{3 - int(match[1])}"),
        (r"mid_block\.resnets\.(\d)", lambda match: f"mid.block_{int(match[1]) + 1}"),
        (r"mid_block\.attentions\.0", "mid.attn_1"),
        (r"samplers\.0", "sample"),
        ("resnets", "block"),
        ("conv_norm_out", "norm_out"),
        ("group_norm", "norm"),
        (r"to_out\.0", "proj_out"),
        (r"to_([qkv])", r"\1"),
    )
    return {
        name: weight[..., None, None] if weight.ndim == 2 else weight
        for name, weight in weights.items()
    }


def convert_clip_weights(encoder):
    return rename_keys(encoder.state_dict(), (r"^text_model\.", ""))


def convert_open_clip_weights(encoder):
    weights = rename_keys(
        convert_clip_weights(encoder),
        (r"^encoder\.layers", "transformer.resblocks"),
        (r"^embeddings\.position_embedding\.weight", "positional_embedding"),
        (r"^embeddings\.", ""),
        ("final_layer_norm", "ln_final"),
        ("layer_norm", "ln_"),
        ("self_attn", "attn"),
        ("fc1", "c_fc"),
        ("fc2", "c_proj"),
    )
    for name in [name for name in weights if "q_proj." in name]:
        parts = [weights.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        weights[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    weights["text_projection"] = weights.pop("text_projection.weight").T
    weights["logit_scale"] = torch.ones(())
    # diffusers detects SDXL by this key, although the two-layer encoder has no such layer.
    weights["transformer.resblocks.9.mlp.c_proj.bias"] = torch.zeros(1280)
    return weights


def build_component_config(target, **params):
    return {"target": target, "params": params}


def build_vae_config(target):
    shape = {"ch": 32, "ch_mult": [1] * 4, "num_res_blocks": 1, "attn_resolutions": []}
    io_config = {"double_z": True, "z_channels": 4, "resolution": 64, "in_channels": 3, "out_ch": 3}
    loss = build_component_config("torch.nn.Identity")
    return build_component_config(target, embed_dim=4, ddconfig=shape | io_config, lossconfig=loss)


def build_unet_config(package, unet, **params):
    config = unet.config
    widths, block_types = config.block_out_channels, config.down_block_types
    return build_component_config(
        f"{package}.modules.diffusionmodules.openaimodel.UNetModel",
        in_channels=4,
        out_channels=4,
        model_channels=widths[0],
        channel_mult=[width // widths[0] for width in widths],
        num_res_blocks=config.layers_per_block,
        attention_resolutions=[
            2**level for level, block_type in enumerate(block_types) if "CrossAttn" in block_type
        ],
        num_heads=config.attention_head_dim,  # diffusers' misnomer for the head count
        context_dim=config.cross_attention_dim,
        use_spatial_transformer=True,
        use_linear_in_transformer=config.use_linear_projection,
        legacy=False,
        **params,
    )


def format_text_encoder_path(name):
    return f"${{oc.env:FAKE_EXTENSION_MODELS}}/diffusers/{name}/text_encoder"


def build_sd15_config(name, pipeline):
    schedule = pipeline.scheduler.config
    return build_component_config(
        "ldm.models.diffusion.ddpm.LatentDiffusion",
        parameterization="v" if schedule.prediction_type == "v_prediction" else "eps",
        linear_start=schedule.beta_start,
        linear_end=schedule.beta_end,
        scale_factor=pipeline.vae.config.scaling_factor,
        cond_stage_key="txt",
        conditioning_key="crossattn",
        channels=4,
        timesteps=schedule.num_train_timesteps,
        unet_config=build_unet_config("ldm", pipeline.unet, image_size=32),
        first_stage_config=build_vae_config("ldm.models.autoencoder.AutoencoderKL"),
        cond_stage_config=build_component_config(
            "ldm.modules.encoders.modules.FrozenCLIPEmbedder",
            version=format_text_encoder_path(name),
        ),
    )


def build_sdxl_config(name, pipeline):
    def build_embedder_config(key, class_name, **params):
        return build_component_config(f"sgm.modules.encoders.modules.{class_name}", **params) | {
            "input_key": key
        }

    diffusion = "sgm.modules.diffusionmodules"
    sizes = ("original_size_as_tuple", "crop_coords_top_left", "target_size_as_tuple")
    pooled = {"layer": "penultimate", "always_return_pooled": True, "legacy": False}
    embedders = [
        build_embedder_config(
            "txt",
            "FrozenCLIPEmbedder",
            version=format_text_encoder_path(name),
            layer="hidden",
            layer_idx=1,
        ),
        build_embedder_config(
            "txt", "FrozenOpenCLIPEmbedder2", arch="fake_extension_clip", version=None, **pooled
        ),
        *(build_embedder_config(size, "ConcatTimestepEmbedderND", outdim=256) for size in sizes),
    ]
    return build_component_config(
        "sgm.models.diffusion.DiffusionEngine",
        scale_factor=pipeline.vae.config.scaling_factor,
        disable_first_stage_autocast=True,
        denoiser_config=build_component_config(
            f"{diffusion}.denoiser.DiscreteDenoiser",
            num_idx=1000,
            weighting_config=build_component_config(f"{diffusion}.denoiser_weighting.EpsWeighting"),
            scaling_config=build_component_config(f"{diffusion}.denoiser_scaling.EpsScaling"),
            discretization_config=build_component_config(
                f"{diffusion}.discretizer.LegacyDDPMDiscretization"
            ),
        ),
        network_config=build_unet_config(
            "sgm",
            pipeline.unet,
            adm_in_channels=2816,
            num_classes="sequential",
            transformer_depth=[1, 1, 2],
        ),
        conditioner_config=build_component_config(
            "sgm.modules.GeneralConditioner", emb_models=embedders
        ),
        first_stage_config=build_vae_config("sgm.models.autoencoder.AutoencoderKLInferenceWrapper"),
    )


def save_weights(weights, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: weight.half().contiguous() for name, weight in weights.items()}, path)


def save_checkpoint(name, pipeline, toy_model_directory, output_directory):
    pipeline_directory = output_directory / "diffusers" / name
    pipeline.save_pretrained(pipeline_directory)
    # The hosts' older libraries need vocab.json and merges.txt, A1111 in text_encoder/ too.
    for tokenizer_directory in (
        *pipeline_directory.glob("tokenizer*"),
        pipeline_directory / "text_encoder",
    ):
        (tokenizer_directory / "tokenizer.json").unlink(missing_ok=True)
        for file in ("vocab.json", "merges.txt"):
            shutil.copy(toy_model_directory / "tokenizer" / file, tokenizer_directory)
        max_length = pipeline.text_encoder.config.max_position_embeddings
        (tokenizer_directory / "tokenizer_config.json").write_text(
            json.dumps({"model_max_length": max_length})
        )

    weights = {
        f"fake_extension.{name}": torch.ones(1),  # identifies the model to the fake extension
        **add_key_prefix("model.diffusion_model.", convert_unet_weights(pipeline.unet)),
        **add_key_prefix("first_stage_model.", convert_vae_weights(pipeline.vae)),
    }
    text_weights = convert_clip_weights(pipeline.text_encoder)
    if isinstance(pipeline, diffusers.StableDiffusionXLPipeline):
        config = build_sdxl_config(name, pipeline)
        weights |= add_key_prefix(f"conditioner.embedders.0.{CLIP_L_PREFIX}", text_weights)
        text_weights_2 = convert_open_clip_weights(pipeline.text_encoder_2)
        weights |= add_key_prefix("conditioner.embedders.1.model.", text_weights_2)
    else:
        config = build_sd15_config(name, pipeline)
        weights |= add_key_prefix(f"cond_stage_model.{CLIP_L_PREFIX}", text_weights)
    file = output_directory / "models" / "Stable-diffusion" / f"{name}.safetensors"
    save_weights(weights, file)
    file.with_suffix(".yaml").write_text(json.dumps({"model": config}, indent=1))


def build_controlnet_weights(unet):
    network = randomize_weights(
        diffusers.ControlNetModel.from_unet(unet, load_weights_from_unet=False)
    )
    # Compensate for the seven activations of the hint encoder, each of which halves the signal.
    network.controlnet_cond_embedding.conv_out.weight.data *= 2**7
    hint_pattern = r"^controlnet_cond_embedding\."
    return rename_keys(
        convert_unet_weights(network),
        (hint_pattern + "conv_in", "input_hint_block.0"),
        (hint_pattern + r"blocks\.(\d)", lambda match: f"input_hint_block.{2 * int(match[1]) + 2}"),
        (hint_pattern + "conv_out", "input_hint_block.14"),
        (r"^controlnet_down_blocks\.(\d+)", r"zero_convs.\1.0"),
        ("^controlnet_mid_block", "middle_block_out.0"),
    )


def build_all_models(toy_model_directory, output_directory):
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(toy_model_directory)
    shutil.copytree(toy_model_directory / "vae", output_directory / "toy_vae")
    # The hosts cannot load AutoencoderTiny. The fake extension replaces this stub VAE with it.
    pipeline.register_modules(vae=build_random_vae(1.0))
    save_checkpoint("toy", pipeline, toy_model_directory, output_directory)

    shared_components = {
        "tokenizer": pipeline.tokenizer,
        "text_encoder": build_random_text_encoder(CLIPTextModel, 768),
        "scheduler": diffusers.EulerDiscreteScheduler(**SCHEDULER_CONFIG, steps_offset=1),
    }
    # Four levels, because sd-webui-controlnet expects 13 residual connections.
    unet = build_random_unet([False, True, False, False], cross_attention_dim=768)
    no_safety_checker = {
        "safety_checker": None,
        "feature_extractor": None,
        "requires_safety_checker": False,
    }
    pipeline = diffusers.StableDiffusionPipeline(
        unet=unet, vae=build_random_vae(0.18215), **shared_components, **no_safety_checker
    )
    save_checkpoint("sd15", pipeline, toy_model_directory, output_directory)
    save_weights(
        build_controlnet_weights(unet),
        output_directory / "models" / "ControlNet" / "sd15_control.safetensors",
    )

    # Forge detects SDXL by its transformer depths. Segmind Vega's are the smallest that it accepts.
    unet = build_random_unet(
        [False, True, True],
        transformer_layers_per_block=[1, 1, 2],
        cross_attention_dim=2048,
        attention_head_dim=5,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    pipeline = diffusers.StableDiffusionXLPipeline(
        unet=unet,
        vae=build_random_vae(0.13025),
        tokenizer_2=shared_components["tokenizer"],
        # A1111 always uses open_clip's own vocabulary here.
        text_encoder_2=build_random_text_encoder(
            CLIPTextModelWithProjection, 1280, vocab_size=49408
        ),
        **shared_components,
    )
    save_checkpoint("sdxl", pipeline, toy_model_directory, output_directory)


if __name__ == "__main__":
    build_all_models(Path(sys.argv[1]), Path(sys.argv[2]))
