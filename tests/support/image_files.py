"""Encoders for files that Pillow cannot write. They share no code with the product's readers."""

import gzip
import io
import struct

import numpy as np
from PIL import Image, PngImagePlugin

_PSD_COLOR_MODES = {"L": 1, "RGB": 3, "CMYK": 4}


def encode_image(image, image_format, **options):
    """Return `image` encoded by Pillow in `image_format`."""
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def build_png_info(texts, compress=False):
    """Return PNG text chunks for a mapping from keyword to text."""
    info = PngImagePlugin.PngInfo()
    for keyword, text in texts.items():
        info.add_text(keyword, text, zip=compress)
    return info


def encode_heic(*images, **options):
    """Return the bytes of a HEIC file that contains `images`."""
    from pillow_heif import HeifFile

    file, buffer = HeifFile(), io.BytesIO()
    for image in images:
        file.add_from_pillow(image)
    file.save(buffer, quality=95, chroma=444, enc_params={"preset": "ultrafast"}, **options)
    return buffer.getvalue()


def encode_psd(composite, layers=(), *, alpha=None, depth=8, version=1, has_composite=True):
    """Return the bytes of an uncompressed Photoshop file.

    Args:
        composite: The merged image, in mode L, RGB or CMYK.
        layers: RGBA images, from bottom to top.
        alpha: The alpha band of the composite.
        depth: Bits per channel, 8 or 16.
        version: 1 for PSD, 2 for PSB.
        has_composite: False marks the composite as a placeholder.
    """
    length_format = ">I" if version == 1 else ">Q"

    def prefix_length(data, length_format=">I"):
        return struct.pack(length_format, len(data)) + data

    def encode_band(band):
        return np.asarray(band).repeat(depth // 8).tobytes()

    records = channel_data = b""
    for layer in layers:
        records += struct.pack(">4iH", 0, 0, layer.height, layer.width, 4)
        for channel_id, band in zip((0, 1, 2, -1), layer.split(), strict=True):
            data = bytes(2) + encode_band(band)
            records += struct.pack(">h", channel_id) + struct.pack(length_format, len(data))
            channel_data += data
        records += b"8BIMnorm\xff\0\0\0" + prefix_length(bytes(8) + b"\3art")
    layer_info = struct.pack(">h", len(layers)) + records + channel_data
    layer_section = prefix_length(layer_info, length_format) + bytes(4) if layers else b""
    version_info = struct.pack(">I?III", 1, has_composite, 0, 0, 1)
    resources = b"8BIM" + struct.pack(">HH", 1057, 0) + prefix_length(version_info) + b"\0"
    bands = list(composite.split())
    if composite.mode == "CMYK":
        bands = [band.point(lambda value: 255 - value) for band in bands]
    bands += [alpha] if alpha else []
    header = (version, len(bands), *composite.size[::-1], depth, _PSD_COLOR_MODES[composite.mode])
    return b"".join(
        [
            b"8BPS" + struct.pack(">H6xHIIHH", *header) + bytes(4),
            prefix_length(resources) + prefix_length(layer_section, length_format),
            bytes(2) + b"".join(map(encode_band, bands)),
        ]
    )


def embed_stealth_payload(image, text, carrier, compress=False):
    """Return `image` with `text` in the low bits of alpha (`carrier` "png") or RGB ("rgb")."""
    payload = gzip.compress(text.encode(), mtime=0) if compress else text.encode()
    signature = f"stealth_{carrier}{'comp' if compress else 'info'}".encode()
    data = signature + (8 * len(payload)).to_bytes(4, "big") + payload
    bits = np.unpackbits(np.frombuffer(data, np.uint8))
    columns = np.array(image.convert("RGBA" if carrier == "png" else image.mode)).swapaxes(0, 1)
    values = columns[..., 3:] if carrier == "png" else columns[..., :3]
    values.flat[: len(bits)] = values.flat[: len(bits)] & 0xFE | bits
    return Image.fromarray(columns.swapaxes(0, 1))


def read_low_bits(image):
    """Return the low bits of alpha and then of RGB, column by column, as bytes."""
    bits = np.asarray(image.convert("RGBA")).swapaxes(0, 1) & 1
    return np.packbits(bits[..., 3]).tobytes() + np.packbits(bits[..., :3]).tobytes()
