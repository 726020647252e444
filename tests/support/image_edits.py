"""Random image edits that simulate how a copy differs from its reference."""

import io
from collections.abc import Callable
from random import Random

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps
from scipy import ndimage

ImageEdit = Callable[[Image.Image, Image.Image, Random], Image.Image]
"""Takes the image to edit, an unrelated image for backgrounds and occlusion, and an RNG."""


def crop_randomly(
    image: Image.Image,
    other_image: Image.Image,
    rng: Random,
    scale_range: tuple[float, float] = (0.4, 0.75),
) -> Image.Image:
    width, height = (round(length * rng.uniform(*scale_range)) for length in image.size)
    left, top = rng.randint(0, image.width - width), rng.randint(0, image.height - height)
    return image.crop((left, top, left + width, top + height))


def crop_detail(image: Image.Image, other_image: Image.Image, rng: Random) -> Image.Image:
    return crop_randomly(image, other_image, rng, scale_range=(0.25, 0.4))


def mirror_image(image: Image.Image, other_image: Image.Image, rng: Random) -> Image.Image:
    return ImageOps.mirror(image)


def rotate_slightly(image: Image.Image, other_image: Image.Image, rng: Random) -> Image.Image:
    angle = rng.uniform(4, 25) * rng.choice((-1, 1))
    return image.rotate(angle, Image.Resampling.BICUBIC, expand=rng.random() < 0.5)


def rotate_randomly(image: Image.Image, other_image: Image.Image, rng: Random) -> Image.Image:
    return image.rotate(rng.uniform(25, 335), Image.Resampling.BICUBIC, True, fillcolor="white")


def shift_hue(image: Image.Image, other_image: Image.Image, rng: Random) -> Image.Image:
    hue, *other_bands = image.convert("HSV").split()
    shift = rng.randint(50, 200)
    return Image.merge("HSV", (hue.point(lambda h: (h + shift) % 256), *other_bands)).convert("RGB")


def add_caption(image: Image.Image, other_image: Image.Image, rng: Random) -> Image.Image:
    edited, font = image.copy(), ImageFont.load_default(image.width // 9)
    draw = ImageDraw.Draw(edited)
    draw.rectangle((0, image.height * 0.82, *image.size), "black")
    for y, text in (0.12, "SUMMER SHOW"), (0.91, "Prints for sale"):
        position = image.width / 2, image.height * y
        draw.text(position, text, "white", font, "mm", stroke_width=2, stroke_fill="black")
    return edited


def compress_jpeg(image: Image.Image, other_image: Image.Image, rng: Random) -> Image.Image:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=rng.randint(4, 12))
    return Image.open(buffer).convert("RGB")


def paste_as_inset(image: Image.Image, other_image: Image.Image, rng: Random) -> Image.Image:
    scene = ImageOps.fit(other_image, (900, 900))
    inset_size = round(900 * rng.uniform(0.25, 0.55))
    resized = ImageOps.contain(image, (inset_size, inset_size))
    scene.paste(
        resized, (rng.randint(0, 900 - resized.width), rng.randint(0, 900 - resized.height))
    )
    return scene


def simulate_repainting(image: Image.Image, other_image: Image.Image, rng: Random) -> Image.Image:
    """Apply a small elastic warp and new texture, as when a model reproduces a memorized image."""
    resized = ImageOps.contain(image, (384, 384)).filter(ImageFilter.MedianFilter(5))
    noise = np.random.default_rng(rng.getrandbits(32))

    def sample_smooth_noise(sigma: float) -> np.ndarray:
        field = ndimage.gaussian_filter(
            noise.normal(size=(2, *resized.size[::-1])), (0, sigma, sigma)
        )
        return np.asarray(field / field.std())

    coordinates = (
        np.indices(resized.size[::-1]) + 3 * sample_smooth_noise(30) + sample_smooth_noise(3)
    )
    bands = [
        ndimage.map_coordinates(band, coordinates, order=1, mode="nearest")
        for band in resized.split()
    ]
    texture = 6 * sample_smooth_noise(1.2)[0, ..., None]
    return Image.fromarray((np.stack(bands, axis=-1) + texture).clip(0, 255).astype(np.uint8))


def add_frame(image: Image.Image, other_image: Image.Image, rng: Random) -> Image.Image:
    for color, fraction in ("#222", 0.01), ("ivory", 0.1), ("#7a5220", 0.05):
        image = ImageOps.expand(image, round(max(image.size) * fraction), color)
    return image


def simulate_photograph(image: Image.Image, other_image: Image.Image, rng: Random) -> Image.Image:
    """Apply a random perspective distortion and reduce the brightness."""
    corners = np.array([(0, 0), (0, 1), (1, 1), (1, 0)], float)
    corners += [[rng.uniform(-0.12, 0.12) for _ in range(2)] for _ in range(4)]
    quad = (corners * image.size).ravel().tolist()
    warped = image.transform(image.size, Image.Transform.QUAD, quad, Image.Resampling.BILINEAR)
    return ImageEnhance.Brightness(warped).enhance(0.6)


def apply_sepia(image: Image.Image, other_image: Image.Image, rng: Random) -> Image.Image:
    return ImageOps.colorize(image.convert("L"), "#2b1700", "#ffeecc")


def invert_colors(image: Image.Image, other_image: Image.Image, rng: Random) -> Image.Image:
    return ImageOps.invert(image)


def posterize_image(image: Image.Image, other_image: Image.Image, rng: Random) -> Image.Image:
    return ImageOps.posterize(image, 2)


def blur_image(image: Image.Image, other_image: Image.Image, rng: Random) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(max(image.size) / 130))


def add_noise(image: Image.Image, other_image: Image.Image, rng: Random) -> Image.Image:
    noise = np.random.default_rng(rng.getrandbits(32)).normal(0, 35, (*image.size[::-1], 3))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


def shrink_to_thumbnail(image: Image.Image, other_image: Image.Image, rng: Random) -> Image.Image:
    return ImageOps.contain(image, (96, 96))


def stretch_width(image: Image.Image, other_image: Image.Image, rng: Random) -> Image.Image:
    return image.resize((round(image.width * rng.choice((0.6, 1.6))), image.height))


def occlude_region(image: Image.Image, other_image: Image.Image, rng: Random) -> Image.Image:
    edited = image.copy()
    size = round(image.width * 0.6), round(image.height * 0.6)
    left, top = (rng.randint(0, round(length * 0.4)) for length in image.size)
    edited.paste(other_image.resize(size), (left, top))
    return edited


def compose_edits(*edits: ImageEdit) -> ImageEdit:
    """Return an edit that applies `edits` in order."""

    def apply_edits(image: Image.Image, other_image: Image.Image, rng: Random) -> Image.Image:
        for edit in edits:
            image = edit(image, other_image, rng)
        return image

    return apply_edits


# The keys name the edits in benchmark results.
TUNING_EDITS: dict[str, ImageEdit] = {
    "crop": crop_randomly,
    "mirror": mirror_image,
    "tilt": rotate_slightly,
    "turn": rotate_randomly,
    "recolour": shift_hue,
    "caption": add_caption,
    "jpeg": compress_jpeg,
    "inset": paste_as_inset,
    "repaint": simulate_repainting,
    "detail": crop_detail,
    "crop_recolour_jpeg": compose_edits(crop_randomly, shift_hue, compress_jpeg),
    "mirror_inset": compose_edits(mirror_image, paste_as_inset),
}
HELD_OUT_EDITS: dict[str, ImageEdit] = {
    "frame": add_frame,
    "photograph": simulate_photograph,
    "sepia": apply_sepia,
    "negative": invert_colors,
    "posterise": posterize_image,
    "blur": blur_image,
    "grain": add_noise,
    "thumbnail": shrink_to_thumbnail,
    "stretch": stretch_width,
    "cover": occlude_region,
    "mirror_crop_caption": compose_edits(mirror_image, crop_randomly, add_caption),
    "frame_inset_tilt": compose_edits(add_frame, paste_as_inset, rotate_slightly),
}
"""Edits whose copies tuned no threshold. Only `frame` was used in tuning, on negative pairs."""
