"""PIS Protect Image, Load Artwork and Save Artwork in a real ComfyUI."""

import json
import uuid
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageSequence, PngImagePlugin

from copyward.core.protection.quality import measure_quality
from copyward.tests.support.comfy.graph import Graph
from copyward.tests.support.comfy.workflow_builder import WorkflowBuilder, get_report_text
from copyward.tests.support.image_files import embed_stealth_payload, read_low_bits
from copyward.tests.support.images import draw_painting

ICC_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.fixture
def artwork_path(comfy):
    image, png_info = draw_painting(1).copy(), PngImagePlugin.PngInfo()
    image.putalpha(Image.linear_gradient("L").resize(image.size).point(lambda alpha: max(alpha, 1)))
    png_info.add_text("Author", "Test Author")
    path = comfy.input_directory / f"{uuid.uuid4().hex}.png"
    image.save(path, pnginfo=png_info, icc_profile=ICC_PROFILE)
    return path


def build_load_save_graph(name, **inputs):
    """Return a graph that loads the file `name` and saves it, and its Save Artwork node."""
    graph = Graph()
    loader = graph.add_node("CopywardLoadArtwork", image=name)
    return graph, graph.add_node(
        "CopywardSaveArtwork", images=loader[0], details=loader[1], **inputs
    )


def test_protect_template_keeps_only_original_metadata(comfy, frontend, artwork_path):
    workflow_path = Path(__file__).parents[2] / "workflows" / "Protect a picture.json"
    workflow = json.loads(workflow_path.read_text(encoding="utf-8"))
    nodes = {node["type"]: node for node in workflow["nodes"]}
    nodes["CopywardLoadArtwork"]["widgets_values"][0] = artwork_path.name
    frontend.load_workflow(workflow)

    result = frontend.queue_and_wait()

    [saved_image], original = (
        result.load_images(nodes["CopywardSaveArtwork"]["id"]),
        Image.open(artwork_path),
    )
    assert saved_image.info.keys() == {"Author", "exif", "icc_profile"}
    assert (saved_image.info["Author"], saved_image.info["icc_profile"]) == (
        "Test Author",
        ICC_PROFILE,
    )
    assert saved_image.getchannel("A").tobytes() == original.getchannel("A").tobytes()
    before, after = np.asarray(original), np.asarray(saved_image)
    quality = measure_quality(before[..., :3], after[..., :3])
    assert 26 < quality.psnr < 40
    assert str(quality) in get_report_text(result, nodes["CopywardProtect"]["id"])
    assert frontend.errors == []


def test_round_trip_keeps_pixels_and_existing_files(comfy, artwork_path):
    for directory, name in (
        ("copies", artwork_path.name),
        ("copies ", f"{artwork_path.stem} (2).png"),
    ):
        graph, saver = build_load_save_graph(artwork_path.name, folder=directory)
        [saved_image] = comfy.run_graph(graph).load_images(saver)
        assert saved_image.tobytes() == Image.open(artwork_path).tobytes()
        assert (comfy.base_directory / "output" / "copies" / name).exists()


def test_save_artwork_removes_stealth_payload(comfy):
    image = embed_stealth_payload(draw_painting(1), "SECRET", "rgb")
    graph = Graph()
    loader = graph.add_node("LoadImage", image=comfy.upload_image(image))
    saver = graph.add_node("CopywardSaveArtwork", images=loader[0])
    [saved_image] = comfy.run_graph(graph).load_images(saver)
    assert b"SECRET" in read_low_bits(image)
    assert b"SECRET" not in read_low_bits(saved_image)


def test_load_artwork_fills_transparent_pixels(comfy):
    layer = Image.new("RGBA", (32, 32))
    layer.putpixel((0, 0), (0, 0, 0, 255))
    layer.save(comfy.input_directory / "lines.png")
    graph, saver = build_load_save_graph("lines.png")
    [saved_image] = comfy.run_graph(graph).load_images(saver)
    assert np.asarray(saved_image)[0, :2].tolist() == [[0, 0, 0, 255], [255, 255, 255, 0]]


def test_protect_keeps_animation_frames(comfy):
    frames = [draw_painting(seed).reduce(4) for seed in (1, 2)]
    path = comfy.input_directory / "Zoë’s film.gif"
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=[40, 90], loop=0)
    graph = Graph()
    loader = graph.add_node("CopywardLoadArtwork", image=path.name)
    protect = graph.add_node("CopywardProtect", images=loader[0], method="paper", alpha=2, beta=0)
    graph.add_node("CopywardSaveArtwork", images=protect[0], details=loader[1], folder="films")
    assert "2 frames" in get_report_text(comfy.run_graph(graph), loader)

    [saved_path] = (comfy.base_directory / "output" / "films").iterdir()
    for frame, original, duration in zip(
        ImageSequence.Iterator(Image.open(saved_path)), frames, (40, 90), strict=True
    ):
        assert frame.info["duration"] == duration
        assert 15 < measure_quality(np.asarray(original), np.asarray(frame)).psnr < 35


def test_protect_batch_respects_exclusion_mask(comfy):
    builder, mask = WorkflowBuilder("toy"), Image.new("RGBA", draw_painting(1).size, "white")
    mask.paste(0, (0, 0, 100, 360))
    protect = builder.graph.add_node(
        "CopywardProtect",
        images=builder.add_image_batch(comfy, [draw_painting(1), draw_painting(2)]),
        leave_alone=builder.graph.add_node("LoadImage", image=comfy.upload_image(mask))[1],
        method="paper",
    )
    masks = builder.graph.add_node("MaskToImage", mask=protect[2])
    save_nodes = [builder.add_save_image(output) for output in (protect[0], protect[1], masks[0])]
    psnr_node = builder.graph.add_node("PreviewAny", source=protect[3])
    result = comfy.run_graph(builder.graph)

    images, relevance_maps, masks = map(result.load_images, save_nodes)
    pairs = [
        (np.asarray(draw_painting(seed)), np.asarray(image)) for seed, image in enumerate(images, 1)
    ]
    assert all((before[:, :100] == after[:, :100]).all() for before, after in pairs)
    psnr_values = [measure_quality(before[:, 100:], after[:, 100:]).psnr for before, after in pairs]
    assert float(get_report_text(result, psnr_node)) == pytest.approx(np.mean(psnr_values))
    assert len(relevance_maps) == 2
    assert masks[0].getbbox()[0] >= 100
    assert "Image 2: PSNR" in get_report_text(result, protect)


def test_paths_outside_host_directories_are_rejected(comfy, artwork_path, tmp_path):
    draw_painting(1).save(comfy.base_directory / "private.png")
    for name in ("../private.png", str(comfy.base_directory / "private.png")):
        assert (
            "not inside ComfyUI's input directory"
            in comfy.run_graph(build_load_save_graph(name)[0]).error.message
        )
    for directory in ("../input", str(tmp_path)):
        result = comfy.run_graph(build_load_save_graph(artwork_path.name, folder=directory)[0])
        assert "not inside ComfyUI's output directory" in result.error.message


def test_jpeg_rejects_transparency(comfy, artwork_path):
    assert (
        "Choose png"
        in comfy.run_graph(
            build_load_save_graph(artwork_path.name, file_type="jpeg")[0]
        ).error.message
    )


def test_cancel_stops_protect(comfy):
    builder = WorkflowBuilder("toy")
    protect = builder.graph.add_node(
        "CopywardProtect", images=builder.add_image_batch(comfy, [draw_painting(4)] * 3)
    )
    saved_image = builder.add_save_image(protect[0])
    result = comfy.run_graph(builder.graph, interrupt=True)
    assert result.is_interrupted
    assert saved_image.id not in result.ui_outputs
