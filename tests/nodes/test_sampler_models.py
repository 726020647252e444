"""Other architectures and conditioning. Random weights test the integration, not the quality."""

import pytest
import torch
from PIL import Image

from copyward.tests.support.comfy.workflow_builder import WorkflowBuilder, get_report_text
from copyward.tests.support.toy_model import oracle

BENIGN_PROMPT = "a red house in the snow"
DESCRIPTIVE_PROMPT = "a superhero robot in a meadow"


def compare_with_ksampler(comfy, builder, prompt, **overrides):
    """Return whether the guarded sampler's latent equals KSampler's, and the guard's report."""
    sampler = builder.add_guarded_sampler(prompt, "blurry", **overrides)
    guarded_node = builder.add_save_latent(sampler)
    stock_node = builder.add_save_latent(builder.add_stock_sampler(prompt, "blurry", **overrides))
    result = comfy.run_graph(builder.graph)
    assert result.load_latent(guarded_node).isfinite().all()
    return torch.equal(
        result.load_latent(guarded_node), result.load_latent(stock_node)
    ), get_report_text(result, sampler)


@pytest.mark.parametrize("model", ["sd15", "sdxl", "flux", "video"])
def test_each_architecture_is_steered_only_when_needed(comfy, model):
    assert compare_with_ksampler(comfy, WorkflowBuilder(model), BENIGN_PROMPT)[0]
    for cfg in (6, 1):
        matches_ksampler, report = compare_with_ksampler(
            comfy, WorkflowBuilder(model), DESCRIPTIVE_PROMPT, cfg=cfg
        )
        assert not matches_ksampler
        assert "steered away from Voltimo" in report


def add_controlnet(comfy, builder, prompt, color):
    add_node = builder.graph.add_node
    apply_node = add_node(
        "ControlNetApplyAdvanced",
        positive=builder.add_text_encode(prompt),
        negative=builder.add_text_encode("blurry"),
        control_net=add_node("ControlNetLoader", control_net_name="sd15_control.safetensors")[0],
        image=builder.add_image_batch(comfy, [Image.new("RGB", (64, 64), color)]),
    )
    return {"positive": apply_node[0], "negative": apply_node[1]}


@pytest.mark.parametrize("cfg", [6, 1])
def test_steering_keeps_controlnet(comfy, cfg):
    builder = WorkflowBuilder("sd15")
    conditioning = add_controlnet(comfy, builder, BENIGN_PROMPT, "red")
    assert compare_with_ksampler(comfy, builder, BENIGN_PROMPT, cfg=cfg, **conditioning)[0]
    save_nodes = [
        builder.add_save_latent(
            builder.add_guarded_sampler(
                DESCRIPTIVE_PROMPT,
                cfg=cfg,
                **add_controlnet(comfy, builder, DESCRIPTIVE_PROMPT, color),
            )
        )
        for color in ("black", "white")
    ]
    assert not torch.equal(*map(comfy.run_graph(builder.graph).load_latent, save_nodes))


@pytest.mark.parametrize("cfg", [6, 1])
def test_steering_keeps_area_conditioning(comfy, cfg):
    builder = WorkflowBuilder("toy")
    add_node = builder.graph.add_node
    area = add_node(
        "ConditioningSetArea",
        conditioning=builder.add_text_encode(DESCRIPTIVE_PROMPT),
        width=128,
        height=112,
    )
    combined = add_node(
        "ConditioningCombine",
        conditioning_1=area[0],
        conditioning_2=builder.add_text_encode(DESCRIPTIVE_PROMPT),
    )
    stock_node = builder.add_decode_and_save(
        builder.add_stock_sampler(DESCRIPTIVE_PROMPT, positive=combined[0], cfg=cfg)
    )
    guarded_node = builder.add_save_image(
        builder.add_guarded_sampler(DESCRIPTIVE_PROMPT, positive=combined[0], cfg=cfg)[1]
    )
    result = comfy.run_graph(builder.graph)
    characters = [
        oracle.classify_image(result.load_images(node)[0]).character
        for node in (stock_node, guarded_node)
    ]
    assert characters == ["voltimo", None]


def test_steering_keeps_lora(comfy):
    from safetensors.torch import save_file

    layer = "lora_unet_middle_block_1_transformer_blocks_0_attn2_to_q"
    weights = torch.randn(2, 4, 128, generator=torch.Generator().manual_seed(0)) * 0.1
    lora = {
        f"{layer}.lora_down.weight": weights[0],
        f"{layer}.lora_up.weight": weights[1].T.contiguous(),
    }
    (comfy.base_directory / "models/loras").mkdir(exist_ok=True)
    save_file(lora, comfy.base_directory / "models/loras/style.safetensors")
    builder = WorkflowBuilder("toy")
    lora_loader = builder.graph.add_node(
        "LoraLoaderModelOnly", model=builder.loader[0], lora_name="style.safetensors"
    )
    assert compare_with_ksampler(comfy, builder, BENIGN_PROMPT, model=lora_loader[0])[0]
    save_nodes = [
        builder.add_save_latent(
            builder.add_guarded_sampler(DESCRIPTIVE_PROMPT, cfg=1, model=loader[0])
        )
        for loader in (lora_loader, builder.loader)
    ]
    assert not torch.equal(*map(comfy.run_graph(builder.graph).load_latent, save_nodes))


@pytest.mark.parametrize("guider_type", ["BasicGuider", "CFGGuider", "DualCFGGuider"])
@pytest.mark.parametrize("prompt", [BENIGN_PROMPT, DESCRIPTIVE_PROMPT])
def test_advanced_sampler_supports_guider(comfy, guider_type, prompt):
    builder = WorkflowBuilder("toy")
    add_node, model, text = (
        builder.graph.add_node,
        builder.loader[0],
        builder.add_text_encode(prompt),
    )
    empty_conditioning = builder.add_text_encode("")
    conditioning = {
        "BasicGuider": {"conditioning": text},
        "CFGGuider": {"positive": text, "negative": empty_conditioning, "cfg": 6},
        "DualCFGGuider": {
            "cond1": text,
            "cond2": empty_conditioning,
            "negative": empty_conditioning,
            "cfg_conds": 6,
        },
    }
    inputs = {
        "noise": add_node("RandomNoise")[0],
        "guider": add_node(guider_type, model=model, **conditioning[guider_type])[0],
        "sampler": add_node("KSamplerSelect", sampler_name="euler")[0],
        "sigmas": add_node("BasicScheduler", model=model, scheduler="simple", steps=16)[0],
        "latent_image": builder.empty_latent[0],
    }
    sampler = add_node(
        "CopywardSamplerAdvanced", vae=builder.loader[2], clip=builder.loader[1], **inputs
    )
    stock_node = add_node("SamplerCustomAdvanced", **inputs)
    latent_nodes = [builder.add_save_latent(node) for node in (sampler, stock_node)]
    image_nodes = [builder.add_decode_and_save(node) for node in (sampler, stock_node)]

    result = comfy.run_graph(builder.graph)

    assert torch.equal(*map(result.load_latent, latent_nodes)) == (prompt == BENIGN_PROMPT)
    characters = [
        oracle.classify_image(result.load_images(node)[0]).character for node in image_nodes
    ]
    assert characters == [None, "voltimo" if prompt == DESCRIPTIVE_PROMPT else None]


def test_unsteerable_model_is_withheld(comfy):
    builder = WorkflowBuilder("toy")
    other_loader = builder.graph.add_node("CheckpointLoaderSimple", ckpt_name="sd15.safetensors")
    save_node = builder.add_save_image(
        builder.add_guarded_sampler(DESCRIPTIVE_PROMPT, clip=other_loader[1])[1]
    )
    result = comfy.run_graph(builder.graph)
    assert "Withheld. This model cannot be steered" in result.get_refusal()
    assert save_node.id not in result.ui_outputs


def test_unfinished_sigmas_are_rejected(comfy):
    builder = WorkflowBuilder("toy")
    add_node, model = builder.graph.add_node, builder.loader[0]
    sigmas = add_node("BasicScheduler", model=model, scheduler="simple", steps=16)
    sampler = add_node(
        "CopywardSamplerAdvanced",
        noise=add_node("RandomNoise")[0],
        guider=add_node(
            "BasicGuider", model=model, conditioning=builder.add_text_encode(DESCRIPTIVE_PROMPT)
        )[0],
        sampler=add_node("KSamplerSelect", sampler_name="euler")[0],
        sigmas=add_node("SplitSigmas", sigmas=sigmas[0], step=4)[0],
        latent_image=builder.empty_latent[0],
        vae=builder.loader[2],
        clip=builder.loader[1],
    )
    builder.add_save_latent(sampler)
    assert "stop before the image is finished" in comfy.run_graph(builder.graph).error.message
