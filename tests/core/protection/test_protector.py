"""Tests of the quality metrics, the perturbation budget, Algorithm 1 and `Protector`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageOps
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from copyward.core.errors import CopywardError, ImageError
from copyward.core.options import PaperOptions, ProtectOptions
from copyward.core.protection.budget import PerturbationBudget
from copyward.core.protection.paper_method import replace_and_soften, select_relevance_regions
from copyward.core.protection.protector import Protector, compute_working_size
from copyward.core.protection.quality import measure_quality
from copyward.tests.support.images import compress_jpeg, draw_painting

IMAGE = draw_painting(1)
RELEVANCE_RAMP = np.tile(np.arange(100, dtype=np.float32), (75, 1))  # most relevant on the right


def compute_delta(original, distorted):
    return np.asarray(distorted, int) - np.asarray(original, int)


@pytest.mark.parametrize("size", [(32, 32), (480, 360), (5000, 67), (4200, 70), (40, 3300)])
def test_psnr_and_ssim_match_scikit_image(size):
    original = np.asarray(IMAGE.resize(size))
    distorted = (original + np.random.default_rng(0).normal(3, 9, original.shape)).clip(0, 255)
    distorted = distorted.astype(np.uint8)
    actual = measure_quality(original, distorted)
    assert actual.psnr == pytest.approx(peak_signal_noise_ratio(original, distorted), abs=1e-4)
    assert actual.ssim == pytest.approx(
        structural_similarity(original, distorted, channel_axis=2), abs=1e-4
    )


def test_quality_ignores_masked_pixels():
    original, mask = np.asarray(IMAGE), np.zeros((360, 480), np.uint8)
    mask[100:200, 50:250] = 255
    distorted = original.copy()
    distorted[100:200, 50:250] ^= 8
    actual = measure_quality(original, distorted, mask)
    expected = measure_quality(original[100:200, 50:250], distorted[100:200, 50:250])
    assert (actual.psnr, actual.ssim) == pytest.approx((expected.psnr, expected.ssim), abs=0.01)


@pytest.mark.parametrize("strength", [0, 0.5, 1])
@pytest.mark.parametrize(
    "image", [IMAGE, Image.new("RGB", (60, 45), "gray")], ids=["textured", "flat"]
)
def test_perturbation_is_limited_to_budget(image, strength):
    budget, original = PerturbationBudget.from_strength(strength), np.asarray(image)
    perturbation = np.random.default_rng(0).normal(0, 80, (45, 60, 3)).astype(np.float32)
    modified, quality = budget.apply_perturbation(
        original, perturbation, np.full(original.shape[:2], 255, np.uint8)
    )
    assert quality == measure_quality(original, modified)
    assert quality.psnr >= budget.min_quality.psnr
    assert quality.ssim >= budget.min_quality.ssim
    assert 0 < np.abs(compute_delta(original, modified)).max() <= round(budget.max_pixel_delta)


def test_upsampled_perturbation_has_no_seams():
    original = np.full((1500, 2000, 3), 128, np.uint8)
    plane = np.random.default_rng(0).normal(0, 3, (45, 60)).astype(np.float32)
    modified, _ = PerturbationBudget.from_strength(0.5).apply_perturbation(
        original, np.dstack([plane] * 3), np.full((1500, 2000), 255, np.uint8)
    )
    expected = np.asarray(Image.fromarray(plane).resize((2000, 1500), Image.Resampling.LANCZOS))
    assert np.abs(compute_delta(original, modified)[..., 0] - expected).max() < 0.51


def test_bounds_increase_with_saliency_and_texture():
    pixels = np.full((100, 200, 3), 128, np.uint8)
    pixels[50:] = np.random.default_rng(0).integers(60, 200, (50, 200, 3))
    saliency = np.tile(np.float32(np.arange(200) >= 100), (100, 1))
    max_deltas = (
        PerturbationBudget.from_strength(0.5)
        .compute_bounds(pixels, saliency, np.ones_like(saliency))
        .max_deltas
    )
    (flat, flat_salient), (textured, textured_salient) = max_deltas[20::60, 50::100]
    assert flat < flat_salient < textured < textured_salient


@given(
    arrays(np.float32, (10, 20), elements=st.integers(-3, 3)),
    st.integers(0, 100),
    st.integers(0, 100),
)
def test_regions_are_top_alpha_and_bottom_beta(relevance, alpha, beta):
    beta = min(beta, 100 - alpha)
    top, bottom = select_relevance_regions(relevance, alpha, beta)
    sorted_relevance = sorted(relevance.ravel())
    assert sorted(relevance[top]) == sorted_relevance[200 - 2 * alpha :]
    assert sorted(relevance[bottom]) == sorted_relevance[: 2 * beta]
    assert not (top & bottom).any()


@pytest.mark.parametrize(
    ("replace", "soften"), [("noise", "blur"), ("texture", "mosaic"), ("picture", "recolour")]
)
def test_algorithm_1_changes_only_selected_regions(replace, soften):
    options = PaperOptions(alpha=20, replace=replace, beta=30, soften=soften)

    def run_algorithm(seed):
        return replace_and_soften(IMAGE, RELEVANCE_RAMP, options, (), np.random.default_rng(seed))

    modified, mask = run_algorithm(1)
    delta = np.abs(compute_delta(IMAGE, modified))
    assert mask.getbbox() == (384, 0, 480, 360)
    assert delta[:, 384:].mean() > 40
    assert delta[:, 144:384].max() == 0
    assert delta[:, :144].mean() > 3
    assert modified == run_algorithm(1)[0] != run_algorithm(2)[0]


def test_substitutes_come_from_user_directory(tmp_path):
    Image.new("RGB", (50, 90), "magenta").save(tmp_path / "substitute.png")
    result = Protector(ProtectOptions(method="paper"), substitute_path=tmp_path).protect_image(
        IMAGE
    )
    replaced = np.asarray(result.mask) > 0
    assert replaced.mean() == pytest.approx(0.1, abs=0.005)
    assert (np.asarray(result.picture)[replaced] == (255, 0, 255)).all()


def test_unchanged_image_is_rejected():
    with pytest.raises(ImageError, match="change nothing"):
        Protector(ProtectOptions(method="paper"), PaperOptions(alpha=0, beta=0)).protect_image(
            IMAGE
        )


def test_alpha_plus_beta_over_100_is_rejected():
    with pytest.raises(CopywardError, match="Lower beta to 50"):
        PaperOptions(alpha=50)


def test_effect_exceeds_rotated_perturbation_baseline():
    large_image, protector = IMAGE.resize((1440, 1080)), Protector()
    result = protector.protect_image(large_image)
    assert (result.picture.size, result.mask.size) == (large_image.size, large_image.size)
    assert result.measures.quality.psnr >= 26
    assert result.measures.quality.ssim >= 0.7

    # The baseline is the same perturbation, rotated by 180 degrees.
    rotated = np.asarray(large_image) + compute_delta(large_image, result.picture)[::-1, ::-1]
    baseline = Image.fromarray(rotated.clip(0, 255).astype(np.uint8))
    baseline_effect = protector._measure_effect(large_image, baseline)
    assert result.measures.effect > 1.5 * baseline_effect
    compressed = compress_jpeg(result.picture.reduce(2))
    assert protector._measure_effect(large_image, compressed) > 1.5 * baseline_effect


@pytest.mark.usefixtures("short_pgd")
@pytest.mark.parametrize("method", ["disguise", "paper"])
def test_keeps_alpha_and_mask_and_erases_hidden_colors(method):
    image = IMAGE.copy()
    image.putalpha(Image.linear_gradient("L").resize(image.size).point(lambda a: a * (a > 60)))
    mask = Image.new("L", image.size)
    mask.paste(255, (301, 203, 480, 360))
    result = Protector(ProtectOptions(method=method)).protect_image(image, mask)
    delta = np.abs(compute_delta(image, result.picture))
    assert delta[..., 3].max() == delta[203:, 301:].max() == 0
    assert delta[203:, :301].mean() > 1
    assert len(result.picture.crop((0, 0, 480, 80)).getcolors()) == 1
    assert result.mask.crop((301, 203, 480, 360)).getbbox() is None


@pytest.mark.usefixtures("short_pgd")
def test_grayscale_output_follows_seed_and_strength():
    gray_image = ImageOps.grayscale(IMAGE).convert("RGB")

    def protect_and_diff(**options):
        return compute_delta(
            gray_image, Protector(ProtectOptions(**options)).protect_image(gray_image).picture
        )

    default_delta = protect_and_diff(strength=0.5)
    assert np.ptp(default_delta, axis=2).max() == 0
    assert (
        np.abs(default_delta - protect_and_diff(strength=0.5)).mean()
        < 0.1 * np.abs(default_delta - protect_and_diff(strength=0.5, seed=1)).mean()
    )
    assert (
        protect_and_diff(strength=0).std() * 1.5
        < default_delta.std()
        < protect_and_diff(strength=1).std() / 1.5
    )


@pytest.mark.parametrize(
    ("image", "mask", "message"),
    [
        (Image.new("RGB", (400, 8)), None, "under 32 pixels"),
        (Image.new("RGBA", (64, 64)), None, "transparent or masked"),
        (IMAGE, Image.new("L", (48, 36), 255), "transparent or masked"),
        (IMAGE, Image.new("L", (360, 480)), "different aspect ratio"),
    ],
)
def test_unprotectable_image_is_rejected(image, mask, message):
    with pytest.raises(ImageError, match=message):
        Protector().protect_image(image, mask)


@given(st.integers(32, 20_000), st.integers(32, 20_000))
def test_working_size_is_bounded_and_never_upscales(width, height):
    working_width, working_height = compute_working_size((width, height))
    assert 32 <= working_width <= width
    assert 32 <= working_height <= height
    assert working_width * working_height <= 224 * 448
