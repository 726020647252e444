"""Opening PNG files whose metadata Pillow rejects, without raising its process-wide limits."""

import io
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from PIL import Image, PngImagePlugin

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_METADATA_CHUNKS = (b"tEXt", b"zTXt", b"iTXt", b"iCCP", b"eXIf")
_MAX_METADATA_BYTES = 64 * 2**20  # of all chunks, decompressed: Pillow's limit for text
_MAX_KEYWORD_BYTES = 80
_HEADER_BYTES, _CRC_BYTES = 8, 4


def iterate_chunks(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Yield each chunk's type and data length, with `file` positioned at its data."""
    file.seek(len(PNG_SIGNATURE))
    while len(header := file.read(_HEADER_BYTES)) == _HEADER_BYTES:
        length, chunk_type = struct.unpack(">I4s", header)
        if chunk_type == b"IEND" or not chunk_type.isalpha():
            return
        next_offset = file.tell() + length + _CRC_BYTES
        yield chunk_type, length
        file.seek(next_offset)


def encode_chunk(chunk_type: bytes, data: bytes) -> bytes:
    """Return a complete PNG chunk: length, type, data and CRC."""
    buffer = io.BytesIO()
    PngImagePlugin.putchunk(buffer, chunk_type, data)
    return buffer.getvalue()


def open_png(path: Path) -> Image.Image:
    """Open a PNG whose metadata may be large or corrupt. Pixel data is never repaired."""
    reader, content = _MetadataReader(), io.BytesIO()
    with path.open("rb") as file:
        replacements = [
            (file.tell() - _HEADER_BYTES, length, reader.read_replacement(file, chunk_type, length))
            for chunk_type, length in iterate_chunks(file)
            if chunk_type in _METADATA_CHUNKS
        ]
        if all(replacement is None for *_, replacement in replacements):
            return Image.open(path, formats=["PNG"])
        file.seek(0)
        for offset, length, replacement in replacements:
            if replacement is not None:
                content.write(file.read(offset - file.tell()) + replacement)
                file.seek(offset + _HEADER_BYTES + length + _CRC_BYTES)
        content.write(file.read())
    image = Image.open(content, formats=["PNG"])
    if reader.icc_profile:
        image.info["icc_profile"] = reader.icc_profile
    return image


class _MetadataReader:
    """Decompresses the metadata chunks of one file, within `_MAX_METADATA_BYTES` in total."""

    def __init__(self) -> None:
        self.icc_profile = b""
        self._remaining_bytes = _MAX_METADATA_BYTES

    def read_replacement(self, file: BinaryIO, chunk_type: bytes, length: int) -> bytes | None:
        """Return the bytes to substitute for this chunk, or None if Pillow accepts it as it is."""
        is_oversized = length > self._get_chunk_limit()
        data = file.read(min(length, _MAX_KEYWORD_BYTES) if is_oversized else length)
        keyword, _, body = data.partition(b"\0")
        # The keyword alone still shows that a generator wrote the file.
        keyword_only = encode_chunk(b"tEXt", keyword[:_MAX_KEYWORD_BYTES] + b"\0")
        expected_crc = zlib.crc32(chunk_type + data).to_bytes(_CRC_BYTES, "big")
        if is_oversized or file.read(_CRC_BYTES) != expected_crc:
            return keyword_only
        if chunk_type in (b"tEXt", b"eXIf") or (chunk_type == b"iTXt" and body[:1] == b"\0"):
            self._remaining_bytes -= length
            return None
        compressed = body[2:].split(b"\0", 2)[-1] if chunk_type == b"iTXt" else body[1:]
        if not (value := self._decompress_chunk(compressed)):
            return keyword_only
        has_valid_method = chunk_type == b"iTXt" or body[:1] == b"\0"
        if has_valid_method and len(value) < PngImagePlugin.MAX_TEXT_CHUNK:
            return None
        if chunk_type == b"iCCP":
            self.icc_profile = value
            return b""
        if chunk_type == b"iTXt":
            return encode_chunk(b"iTXt", keyword + bytes(5) + value)
        return encode_chunk(b"tEXt", keyword + b"\0" + value)

    def _get_chunk_limit(self) -> int:
        """Return half the remaining budget, so one chunk cannot displace the author or profile."""
        return self._remaining_bytes // 2

    def _decompress_chunk(self, compressed: bytes) -> bytes:
        """Return empty bytes for a corrupt stream, or one that exceeds the chunk limit."""
        decompressor = zlib.decompressobj()
        try:
            value = decompressor.decompress(compressed, self._get_chunk_limit() + 1)
        except zlib.error:
            return b""
        self._remaining_bytes -= len(value)
        return value if decompressor.eof else b""
