"""Tests of the ComfyUI harness itself, using only stock nodes."""

import numpy as np
import pytest
import torch
from PIL import Image

from copyward.tests.support.comfy.graph import Graph
from copyward.tests.support.comfy.workflow_builder import MODEL_NODES, WorkflowBuilder
from copyward.tests.support.images import compute_mean_absolute_error


def build_toy_graph(**overrides):
    builder = WorkflowBuilder("toy")
    sampler = builder.add_ksampler(
        builder.add_text_encode("a tree at night"), builder.add_text_encode("snow"), **overrides
    )
    return builder.graph, sampler, builder.add_decode_and_save(sampler)


@pytest.mark.parametrize("model", MODEL_NODES)
def test_model_output_depends_on_both_prompts(comfy, model):
    builder = WorkflowBuilder(model)
    tree, snow = (
        builder.add_text_encode("a tree at night"),
        builder.add_text_encode("a house in the snow"),
    )
    prompts = [(tree, tree), (snow, tree), (tree, snow)]
    save_nodes = [builder.add_decode_and_save(builder.add_ksampler(*pair)) for pair in prompts]

    result = comfy.run_graph(builder.graph)

    baseline, other_positive, other_negative = map(result.load_images, save_nodes)
    assert np.shape(baseline) == (5 if model == "video" else 1, 64, 64, 3)
    assert np.std(baseline, axis=(1, 2)).min() > 1
    for other in (other_positive, other_negative):
        assert np.mean(list(map(compute_mean_absolute_error, baseline, other))) > 0.5


def test_controlnet_output_depends_on_hint(comfy):
    builder = WorkflowBuilder("sd15")
    graph, text = builder.graph, builder.add_text_encode("a tree")
    controlnet = graph.add_node("ControlNetLoader", control_net_name="sd15_control.safetensors")
    save_nodes = []
    for color in ("black", "white"):
        hint = graph.add_node(
            "LoadImage", image=comfy.upload_image(Image.new("RGB", (64, 64), color))
        )
        apply_node = graph.add_node(
            "ControlNetApplyAdvanced",
            positive=text,
            negative=text,
            control_net=controlnet[0],
            image=hint[0],
        )
        save_nodes.append(
            builder.add_decode_and_save(builder.add_ksampler(apply_node[0], apply_node[1]))
        )

    result = comfy.run_graph(graph)

    assert compute_mean_absolute_error(*(result.load_images(node)[0] for node in save_nodes)) > 0.5


def test_toy_model_matches_diffusers(comfy):
    from diffusers import StableDiffusionPipeline

    from copyward.tests.support.comfy.server import TOY_MODEL_PATH

    builder = WorkflowBuilder("toy")
    graph, vae = builder.graph, builder.loader[2]
    prompts = builder.add_text_encode("a tree at night"), builder.add_text_encode("snow")
    # The "simple" scheduler takes the steps that diffusers calls "trailing".
    sampler = builder.add_ksampler(*prompts, seed=7, steps=5, scheduler="simple")
    decoder = graph.add_node("VAEDecode", samples=sampler[0], vae=vae)
    encoder = graph.add_node("VAEEncode", pixels=decoder[0], vae=vae)
    sampled_node, encoded_node = (
        graph.add_node("SaveLatent", samples=node[0]) for node in (sampler, encoder)
    )
    save_node = graph.add_node("SaveImage", images=decoder[0])
    result = comfy.run_graph(graph)

    pipeline = StableDiffusionPipeline.from_pretrained(TOY_MODEL_PATH).to(dtype=torch.float32)
    noise = torch.randn(1, 4, 16, 16, generator=torch.Generator().manual_seed(7))
    # ComfyUI starts from a standard deviation of sqrt(1 + sigma^2), and diffusers from sigma.
    noise *= (1 + pipeline.scheduler.sigmas.max() ** -2).sqrt()
    latents = pipeline(
        "a tree at night",
        negative_prompt="snow",
        num_inference_steps=5,
        guidance_scale=3,
        latents=noise,
        output_type="latent",
    ).images
    pixels = pipeline.vae.decoder(latents).clamp(-1, 1).detach()

    torch.testing.assert_close(result.load_latent(sampled_node), latents, atol=1e-3, rtol=0)
    [expected] = pipeline.image_processor.postprocess(pixels)
    assert compute_mean_absolute_error(result.load_images(save_node)[0], expected) < 1
    torch.testing.assert_close(
        result.load_latent(encoded_node), pipeline.vae.encoder(pixels), atol=1e-3, rtol=0
    )


def test_run_reports_progress_previews_and_cache_hits(comfy):
    graph, sampler, save_node = build_toy_graph(seed=11, steps=3)

    first_result, second_result = comfy.run_graph(graph), comfy.run_graph(graph)

    assert first_result.error is None
    assert [(event["node"], event["value"]) for event in first_result.progress_events] == [
        (sampler.id, step) for step in (1, 2, 3)
    ]
    assert len(first_result.previews) == 3
    assert sampler.id in second_result.cached_node_ids - first_result.cached_node_ids
    assert second_result.load_images(save_node) == first_result.load_images(save_node)


def test_interrupt_stops_run(comfy):
    graph, _, save_node = build_toy_graph(steps=1000)

    result = comfy.run_graph(graph, interrupt=True)

    assert result.is_interrupted
    assert save_node.id not in result.ui_outputs


def test_error_identifies_failing_node(comfy):
    (comfy.input_directory / "broken.png").write_text("not an image")
    graph = Graph()
    loader = graph.add_node("LoadImage", image="broken.png")
    graph.add_node("PreviewImage", images=loader[0])

    error = comfy.run_graph(graph).error

    assert (error.node_id, error.node_type) == (loader.id, "LoadImage")
    assert "broken.png" in error.message


def test_invalid_graph_raises(comfy):
    from copyward.tests.support.comfy.client import InvalidGraphError

    with pytest.raises(InvalidGraphError, match="no such sampler"):
        comfy.run_graph(build_toy_graph(sampler_name="no such sampler")[0])


def test_frontend_exports_reloads_and_runs_graph(comfy, frontend, tmp_path):
    graph, sampler, save_node = build_toy_graph(seed=23)
    frontend.load_api_graph(graph)
    workflow = frontend.export_workflow()
    frontend.load_api_graph(build_toy_graph(seed=24)[0])

    frontend.load_workflow(workflow)

    assert (
        frontend.export_api_graph()[sampler.id]["inputs"]
        == comfy.fill_defaults(graph)[sampler.id]["inputs"]
    )
    result = frontend.queue_and_wait()
    assert np.array_equal(
        result.load_images(save_node), comfy.run_graph(graph).load_images(save_node)
    )
    frontend.save_screenshot(tmp_path / "graph.png")
    assert np.asarray(Image.open(tmp_path / "graph.png")).std() > 5
    assert frontend.errors == []


def test_frontend_collects_page_errors(frontend):
    with frontend.page.expect_event("pageerror"):
        frontend.page.evaluate("setTimeout(() => { throw new Error('test error') })")

    assert "test error" in frontend.errors[-1]
