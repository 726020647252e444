"""Format variants of one image, ICC profiles, and the files that operating systems create."""

import itertools
import struct

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from copyward.core.images.color import SRGB
from copyward.tests.support.image_files import build_png_info, encode_psd

SYSTEM_FILES = {
    "Thumbs.db": bytes.fromhex("d0cf11e0a1b11ae1") + bytes(500),
    "desktop.ini": "[.ShellClassInfo]".encode("utf-16"),
    ".DS_Store": b"\0\0\0\1Bud1",
    "._clean.png": b"\0\5\26\7",
    "__MACOSX/._clean.png": b"\0\5\26\7",
    "@eaDir/clean.png/SYNOPHOTO_THUMB_S.jpg": b"",
    "~$tadata.csv": b"\5Owner\0\0",
    "~$aracter.toml": b"\5Owner\0\0",
}


def add_system_files(target_directory):
    """Write `SYSTEM_FILES` into `target_directory`, and return it."""
    for name, content in SYSTEM_FILES.items():
        (target_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (target_directory / name).write_bytes(content)
    return target_directory


def build_swapped_icc_profile():
    """Return sRGB with the red and blue primaries swapped, so ignoring it causes a large error."""
    return (
        SRGB.tobytes().replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    )


def build_cmyk_icc_profile():
    """Return a CMYK profile with the cyan and yellow channels swapped."""
    inks = np.array(list(itertools.product(np.linspace(0, 1, 9), repeat=4)))
    colors = ((1 - inks[:, 2::-1]) * (1 - inks[:, 3:]) * 255).round().astype(np.uint8)
    lab = ImageCms.profileToProfile(
        Image.fromarray(colors[None]), SRGB, ImageCms.createProfile("LAB"), outputMode="LAB"
    )
    grid = np.dstack([np.asarray(band) for band in lab.split()]).tobytes()
    identity_curve, identity = bytes(range(256)), (np.eye(3) * 65536).astype(">i4").tobytes()
    table = (
        b"mft1"
        + bytes((0, 0, 0, 0, 4, 3, 9, 0))
        + identity
        + identity_curve * 4
        + grid
        + identity_curve * 3
    )
    header = struct.pack(">I4xI", 144 + len(table), 0x02100000) + b"prtrCMYKLab " + bytes(12)
    tags = struct.pack(">I4sII", 1, b"A2B0", 144, len(table))
    return (header + b"acsp").ljust(128, b"\0") + tags + table


def save_format_variants(image, output_directory):
    """Save an RGB `image` in many formats, and return the sorted paths. All display the same."""
    output_directory.mkdir(parents=True)
    swapped, exif = Image.merge("RGB", image.split()[::-1]), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.save(output_directory / "clean.png")
    image.save(output_directory / "misnamed é 東京.jpg", "PNG")
    image.save(output_directory / "no suffix", "WEBP", lossless=True)
    image.convert("CMYK").save(output_directory / "cmyk.tif")
    swapped.convert("CMYK").save(
        output_directory / "profiled cmyk.tif", icc_profile=build_cmyk_icc_profile()
    )
    image.transpose(Image.Transpose.ROTATE_90).save(output_directory / "rotated.tif", exif=exif)
    swapped.save(output_directory / "profiled.png", icc_profile=build_swapped_icc_profile())
    image.save(output_directory / "corrupt profile.png", icc_profile=b"junk")
    workflow = build_png_info({"workflow": "x" * 2**21}, compress=True)
    image.save(output_directory / "large text.png", pnginfo=workflow)
    blank_page, layers = Image.new("RGB", image.size, "white"), [image.convert("RGBA")]
    (output_directory / "layers.psd").write_bytes(
        encode_psd(blank_page, layers, depth=16, has_composite=False)
    )

    rgba_pixels = np.asarray(image.convert("RGBA")).copy()
    rgba_pixels[(rgba_pixels[..., :3] == 255).all(2)] = 0
    Image.fromarray(rgba_pixels).save(output_directory / "transparent.png")
    header = f"P6 {image.width} {image.height} 65535 ".encode()
    (output_directory / "16-bit.ppm").write_bytes(header + np.asarray(image).repeat(2).tobytes())
    return sorted(output_directory.iterdir())


def add_white_border(image):
    """Return `image` with a white border, which `save_format_variants` also makes transparent."""
    return ImageOps.expand(image, image.width // 16, "white")
