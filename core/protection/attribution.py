"""Selects the metadata that a protected image keeps: authorship and license terms.

Only allowlisted fields are kept. Others can hold a thumbnail of the unprotected image, a GPS
location, or a generation workflow. Attribution is always kept. Descriptive fields are kept only if
nothing indicates a generator, because a bare prompt is indistinguishable from a description.
"""

import contextlib
import re
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree

from PIL import ExifTags, Image, IptcImagePlugin, PngImagePlugin

from ..errors import ImageError
from ..images.exif import read_exif
from .generator_metadata import contains_generation_settings, indicates_generator

_TAG = ExifTags.Base
_EXIF_ATTRIBUTION = (_TAG.Artist, _TAG.Copyright, _TAG.DateTime, _TAG.XPAuthor)
_EXIF_DESCRIPTIVE = (
    _TAG.ImageDescription,
    _TAG.XPTitle,
    _TAG.XPSubject,
    _TAG.XPKeywords,
    _TAG.XPComment,
)
# A TIFF's tags for XMP, IPTC, Photoshop's resources and layers, and the ICC profile.
_EXIF_CONTAINERS = (700, 33723, 34377, 37724, 34675)
_IPTC_TO_EXIF = {(2, 80): _TAG.Artist, (2, 116): _TAG.Copyright, (2, 120): _TAG.ImageDescription}
_PNG_ATTRIBUTION = (
    "author",
    "artist",
    "copyright",
    "creation time",
    "disclaimer",
    "license",
    "licence",
)
_PNG_DESCRIPTIVE = ("title", "description", "source")
_PNG_TO_EXIF = {
    "author": _TAG.Artist,
    "artist": _TAG.Artist,
    "copyright": _TAG.Copyright,
    "description": _TAG.ImageDescription,
}
_RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
_NAMESPACES = {
    "dc": "http://purl.org/dc/elements/1.1/",
    "xmpRights": "http://ns.adobe.com/xap/1.0/rights/",
    "plus": "http://ns.useplus.org/ldf/xmp/1.0/",
    "cc": "http://creativecommons.org/ns#",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "Iptc4xmpExt": "http://iptc.org/std/Iptc4xmpExt/2008-02-29/",
}


def _expand_names(names: str) -> tuple[str, ...]:
    """Convert `prefix:name` to ElementTree's form. `prefix:` matches the whole namespace."""
    pairs = (name.split(":") for name in names.split())
    return tuple(f"{{{_NAMESPACES[prefix]}}}{name}" for prefix, name in pairs)


_XMP_ATTRIBUTION = _expand_names(
    "dc:creator dc:contributor dc:publisher dc:rights dc:date xmpRights: plus: cc: "
    "photoshop:Credit photoshop:Source photoshop:AuthorsPosition Iptc4xmpCore:CreatorContactInfo"
)
_XMP_SOURCE_TYPE = _expand_names("Iptc4xmpExt:DigitalSourceType")
_XMP_DESCRIPTIVE = _expand_names("dc: photoshop:Headline")
_MAX_JPEG_SEGMENT_BYTES = 65_500
_PNG_XMP_KEYWORD = "XML:com.adobe.xmp"
_PNG_HEX_XMP_KEYWORD = "Raw profile type xmp"  # as GIMP and ImageMagick store it in a PNG
_XMP_KEYWORDS = (_PNG_XMP_KEYWORD.lower(), _PNG_HEX_XMP_KEYWORD.lower())
_ATTRIBUTE_VALUE = "attribute value"  # not a valid XML name, so no parsed element has it
_JPEG_XMP_HEADER = b"http://ns.adobe.com/xap/1.0/\0"


@dataclass(frozen=True)
class AttributionMetadata:
    """The metadata to write to a protected image. It is false if there is none."""

    exif: bytes = b""
    xmp: bytes = b""
    text_chunks: tuple[tuple[str, str], ...] = ()
    is_generated: bool = field(default=False, compare=False)
    """The source had a generator's data, so its descriptive fields were dropped."""

    def __bool__(self) -> bool:
        return bool(self.exif or self.xmp or self.text_chunks)

    def get_png_save_options(self) -> dict[str, Any]:
        """Return the keyword arguments of `Image.save` that write this metadata to a PNG."""
        chunks = PngImagePlugin.PngInfo()
        for name, text in self.text_chunks:
            chunks.add_text(name, text)
        if self.xmp:
            chunks.add_itxt(_PNG_XMP_KEYWORD, self.xmp.decode())
        return {"exif": self.exif, "pnginfo": chunks}

    def get_jpeg_save_options(self) -> dict[str, Any]:
        """Return the keyword arguments of `Image.save` that write this metadata to a JPEG.

        Raises:
            ImageError: The EXIF or XMP data does not fit in one JPEG segment.
        """
        if (byte_count := max(len(self.exif), len(self.xmp))) > _MAX_JPEG_SEGMENT_BYTES:
            raise ImageError(
                f"The image's attribution metadata is too long for JPEG ({byte_count:,} bytes, "
                f"over the limit of {_MAX_JPEG_SEGMENT_BYTES:,}). Save it as PNG."
            )
        # Pillow 10 has no `xmp` argument.
        segment = _JPEG_XMP_HEADER + self.xmp
        extra = b"\xff\xe1" + (len(segment) + 2).to_bytes(2, "big") + segment if self.xmp else b""
        return {"exif": self.exif, "extra": extra, "comment": b""}


def read_attribution(file: Any, is_generated: bool = False) -> AttributionMetadata:
    """Return the metadata to keep.

    The main PNG and IPTC fields are also copied to EXIF, which every output format supports.

    Args:
        file: An open image file.
        is_generated: Whether its pixels already showed that a generator wrote it.
    """
    tags, iptc = read_exif(file), _read_iptc(file)
    texts = {name: str(text) for name, text in getattr(file, "text", {}).items()}
    packet = _read_xmp_packet(file, tags, texts)
    properties = _parse_xmp(packet)
    other_fields = [
        *(
            (key, value)
            for key, value in texts.items()
            if key.lower() not in (*_PNG_ATTRIBUTION, *_XMP_KEYWORDS)
        ),
        *(
            ("", value)
            for key, value in tags.items()
            if key not in (*_EXIF_ATTRIBUTION, *_EXIF_CONTAINERS)
        ),
        *(
            ("", value)
            for key, value in iptc.items()
            if _IPTC_TO_EXIF.get(key) not in _EXIF_ATTRIBUTION
        ),
        *(
            (element.tag, _join_xml_text(element))
            for element in properties
            if not element.tag.startswith(_XMP_ATTRIBUTION)
        ),
        *(("", data) for marker, data in getattr(file, "applist", ()) if marker == "COM"),
        ("", file.info.get("comment")),
        ("", b"" if properties else packet),
    ]
    is_generated = is_generated or any(
        indicates_generator(name, _decode_for_search(value)) for name, value in other_fields
    )
    keywords = _PNG_ATTRIBUTION + (() if is_generated else _PNG_DESCRIPTIVE)
    exif_tags = _EXIF_ATTRIBUTION + (() if is_generated else _EXIF_DESCRIPTIVE)
    xmp_names = _XMP_ATTRIBUTION + _XMP_SOURCE_TYPE + (() if is_generated else _XMP_DESCRIPTIVE)

    texts = {
        key: value
        for key, value in texts.items()
        if key.lower() in keywords and not contains_generation_settings(value)
    }
    # Later entries take precedence. Values are bytes: Pillow reads Latin-1 but writes ASCII.
    fields = [
        *((_PNG_TO_EXIF.get(name.lower()), text.encode()) for name, text in texts.items()),
        *((_IPTC_TO_EXIF.get(key), _encode_value(value)) for key, value in iptc.items()),
        *((tag, _encode_value(tags.get(tag))) for tag in exif_tags),
    ]
    exif = Image.Exif()
    for tag, value in fields:
        text = _decode_for_search(value)
        if tag and tag in exif_tags and text.strip() and not contains_generation_settings(text):
            exif[tag] = value
    properties = [
        element
        for element in properties
        if element.tag.startswith(xmp_names)
        and not contains_generation_settings(_join_xml_text(element))
    ]
    return AttributionMetadata(
        exif.tobytes() if exif else b"", _build_xmp(properties), tuple(texts.items()), is_generated
    )


def _encode_value(value: object) -> bytes:
    if isinstance(value, list):
        return b"; ".join(map(_encode_value, value))
    if isinstance(value, str):
        return value.encode("latin-1", "replace")
    return value if isinstance(value, bytes) else b""


def _decode_for_search(value: object) -> str:
    """Return `value` as text for pattern matching.

    Dropping NUL bytes exposes the ASCII in UTF-16, which UserComment and the XP tags use.
    """
    text = value if isinstance(value, str) else _encode_value(value).decode(errors="replace")
    return re.sub("^(UNICODE|ASCII)", "", text.replace("\0", ""))


def _read_iptc(file: Any) -> dict[tuple[int, int], Any]:
    with contextlib.suppress(Exception):  # Pillow raises many types for a corrupt block
        return dict(IptcImagePlugin.getiptcinfo(file) or {})
    return {}


def _read_xmp_packet(file: Any, tags: dict[int, Any], texts: dict[str, str]) -> bytes:
    for _, segment in getattr(file, "applist", ()):
        if segment.startswith(_JPEG_XMP_HEADER):
            return bytes(segment.removeprefix(_JPEG_XMP_HEADER))
    with contextlib.suppress(ValueError):  # absent, or not hexadecimal
        _, _, _, hex_packet = texts.get(_PNG_HEX_XMP_KEYWORD, "").split("\n", 3)
        return bytes.fromhex(hex_packet)
    packet = (
        texts.get(_PNG_XMP_KEYWORD, "").encode() or file.info.get("xmp") or tags.get(_TAG.XMLPacket)
    )
    return _encode_value(packet)


def _parse_xmp(packet: bytes) -> list[ElementTree.Element]:
    """Return the top-level properties. An attribute becomes an element with `_ATTRIBUTE_VALUE`."""
    try:
        root = ElementTree.fromstring(packet.strip(b"\0 \r\n"))
    except (ElementTree.ParseError, ValueError, LookupError):  # absent or malformed
        return []
    properties = []
    for rdf in root.iter(f"{{{_RDF}}}RDF"):
        for description in rdf.iterfind(f"{{{_RDF}}}Description"):
            properties += list(description)
            properties += [
                ElementTree.Element(name, {_ATTRIBUTE_VALUE: value})
                for name, value in description.items()
            ]
    return properties


def _join_xml_text(element: ElementTree.Element) -> str:
    attributes = (value for child in element.iter() for value in child.attrib.values())
    return "\n".join([*element.itertext(), *attributes])


def _build_xmp(properties: list[ElementTree.Element]) -> bytes:
    if not properties:
        return b""
    description = ElementTree.Element("rdf:Description", {"rdf:about": ""})
    for element in properties:
        element.tail = None
        if _ATTRIBUTE_VALUE in element.attrib:
            description.set(element.tag, element.attrib[_ATTRIBUTE_VALUE])
        else:
            description.append(element)
    root = ElementTree.Element("x:xmpmeta")
    ElementTree.SubElement(root, f"{{{_RDF}}}RDF").append(description)
    _apply_namespace_prefixes(root)
    root.set("xmlns:x", "adobe:ns:meta/")
    return bytes(ElementTree.tostring(root, "utf-8"))


def _apply_namespace_prefixes(root: ElementTree.Element) -> None:
    """Rename nodes to their conventional `prefix:name` in place, and declare the prefixes.

    `ElementTree.register_namespace` would change the prefixes for the whole process.
    """
    prefixes = {namespace: prefix for prefix, namespace in _NAMESPACES.items()} | {_RDF: "rdf"}
    declarations = {}

    def apply_prefix(name: str) -> str:
        namespace, _, local_name = name.removeprefix("{").rpartition("}")
        if namespace not in prefixes:
            return name
        declarations[f"xmlns:{prefixes[namespace]}"] = namespace
        return f"{prefixes[namespace]}:{local_name}"

    for element in root.iter():
        element.tag = apply_prefix(element.tag)
        element.attrib = {apply_prefix(name): value for name, value in element.items()}
    root.attrib.update(sorted(declarations.items()))
