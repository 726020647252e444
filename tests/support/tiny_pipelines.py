"""Tiny pipelines with real architectures and random weights, for testing integration only."""

import diffusers
import torch
import transformers
from diffusers.pipelines.kandinsky.text_encoder import MCLIPConfig, MultilingualCLIP
from diffusers.utils import convert_state_dict_to_diffusers
from peft import LoraConfig, get_peft_model_state_dict

from copyward.tests.support.toy_model import TOY_MODEL_DIRECTORY

HIDDEN_SIZE = 32
LAYER_CONFIG = {"intermediate_size": HIDDEN_SIZE, "num_attention_heads": 2, "num_hidden_layers": 2}
VISION_CONFIG = {"hidden_size": HIDDEN_SIZE, "image_size": 28, "patch_size": 14, **LAYER_CONFIG}
BLOCK_CONFIG = {"block_out_channels": (HIDDEN_SIZE, HIDDEN_SIZE), "layers_per_block": 1}
VAE_CONFIG = {
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
    "latent_channels": 4,
    **BLOCK_CONFIG,
}


def load_tokenizer():
    return transformers.CLIPTokenizer.from_pretrained(TOY_MODEL_DIRECTORY / "tokenizer")


def build_text_config():
    sizes = {"hidden_size": HIDDEN_SIZE, "projection_dim": HIDDEN_SIZE, **LAYER_CONFIG}
    return transformers.CLIPTextConfig.from_pretrained(
        TOY_MODEL_DIRECTORY / "text_encoder", **sizes
    )


def build_image_processor():
    return transformers.CLIPImageProcessor(size=28, crop_size=28)


def save_clip(output_directory):
    """Save a tiny CLIP model and its processor, and return `output_directory`."""
    torch.manual_seed(0)
    config = transformers.CLIPConfig(
        text_config=build_text_config().to_dict(), vision_config=VISION_CONFIG
    )
    transformers.CLIPModel(config).save_pretrained(output_directory)
    transformers.CLIPProcessor(build_image_processor(), load_tokenizer()).save_pretrained(
        output_directory
    )
    return output_directory


def build_sdxl_pipeline(scheduler=None):
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=2 * HIDDEN_SIZE,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + HIDDEN_SIZE,
        **BLOCK_CONFIG,
    )
    return diffusers.StableDiffusionXLPipeline(
        vae=diffusers.AutoencoderKL(scaling_factor=0.13025, **VAE_CONFIG),
        text_encoder=transformers.CLIPTextModel(build_text_config()),
        text_encoder_2=transformers.CLIPTextModelWithProjection(build_text_config()),
        tokenizer=load_tokenizer(),
        tokenizer_2=load_tokenizer(),
        unet=unet,
        scheduler=scheduler or diffusers.EulerDiscreteScheduler(timestep_spacing="leading"),
    )


def build_turbo_pipeline():
    return build_sdxl_pipeline(
        diffusers.EulerAncestralDiscreteScheduler(timestep_spacing="trailing")
    )


def build_kandinsky_pipeline():
    text_encoder_config = MCLIPConfig(
        transformerDimSize=HIDDEN_SIZE,
        imageDimSize=HIDDEN_SIZE,
        hidden_size=HIDDEN_SIZE,
        vocab_size=len(load_tokenizer()),
        **LAYER_CONFIG,
    )
    unet = diffusers.UNet2DConditionModel(
        out_channels=8,
        down_block_types=("ResnetDownsampleBlock2D", "SimpleCrossAttnDownBlock2D"),
        up_block_types=("SimpleCrossAttnUpBlock2D", "ResnetUpsampleBlock2D"),
        mid_block_type="UNetMidBlock2DSimpleCrossAttn",
        addition_embed_type="text_image",
        encoder_hid_dim=HIDDEN_SIZE,
        encoder_hid_dim_type="text_image_proj",
        cross_attention_dim=HIDDEN_SIZE,
        **BLOCK_CONFIG,
    )
    prior = diffusers.PriorTransformer(
        num_attention_heads=2,
        attention_head_dim=8,
        num_layers=1,
        embedding_dim=HIDDEN_SIZE,
        num_embeddings=load_tokenizer().model_max_length,
    )
    torch.nn.init.ones_(prior.clip_std)
    vision_config = transformers.CLIPVisionConfig(projection_dim=HIDDEN_SIZE, **VISION_CONFIG)
    return diffusers.KandinskyCombinedPipeline(
        text_encoder=MultilingualCLIP(text_encoder_config),
        tokenizer=load_tokenizer(),
        unet=unet,
        scheduler=diffusers.DDIMScheduler(),
        movq=diffusers.VQModel(norm_type="spatial", vq_embed_dim=4, **VAE_CONFIG),
        prior_prior=prior,
        prior_image_encoder=transformers.CLIPVisionModelWithProjection(vision_config),
        prior_text_encoder=transformers.CLIPTextModelWithProjection(build_text_config()),
        prior_tokenizer=load_tokenizer(),
        prior_scheduler=diffusers.UnCLIPScheduler(prediction_type="sample"),
        prior_image_processor=build_image_processor(),
    )


def build_flux_pipeline():
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=HIDDEN_SIZE,
        pooled_projection_dim=HIDDEN_SIZE,
        guidance_embeds=True,
        axes_dims_rope=(4, 4, 8),
    )
    t5_config = transformers.T5Config(
        vocab_size=len(load_tokenizer()),
        d_model=HIDDEN_SIZE,
        d_kv=4,
        d_ff=HIDDEN_SIZE,
        num_layers=1,
    )
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(shift_factor=0.1, **VAE_CONFIG),
        text_encoder=transformers.CLIPTextModel(build_text_config()),
        tokenizer=load_tokenizer(),
        text_encoder_2=transformers.T5EncoderModel(t5_config),
        tokenizer_2=load_tokenizer(),
        transformer=transformer,
    )


def save_lora(pipeline, path):
    """Add a random LoRA to `pipeline` in place, save the LoRA to `path`, and return `path`."""
    pipeline.unet.add_adapter(LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False))
    lora_state_dict = convert_state_dict_to_diffusers(get_peft_model_state_dict(pipeline.unet))
    pipeline.save_lora_weights(path.parent, unet_lora_layers=lora_state_dict, weight_name=path.name)
    return path
