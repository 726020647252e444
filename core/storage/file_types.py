"""File categories by suffix. The content, not the suffix, decides how a file is decoded."""

from pathlib import PurePath


def _parse_suffixes(text: str) -> frozenset[str]:
    return frozenset(f".{suffix}" for suffix in text.split())


READABLE_IMAGE_SUFFIXES = _parse_suffixes(
    "apng avif avifs bmp gif heic heics heif heifs hif icb j2c j2k jfif jp2 jpc jpe jpeg jpf jpg "
    "jpx mpo pbm pfm pgm png pnm ppm psb psd tga tif tiff vda vst webp"
)
_UNSUPPORTED_IMAGE_SUFFIXES = _parse_suffixes(
    "af afdesign afphoto ai ase aseprite cdr clip dds emf eps exr hdr icns ico jxl jxr kra mdp ora "
    "pcx pdn procreate qoi sai sai2 svg svgz wmf xbm xcf xpm arw cr2 cr3 dng nef orf raf rw2"
)
_VIDEO_SUFFIXES = _parse_suffixes("3gp avi flv m2ts m4v mkv mov mp4 mpeg mpg mts ogv swf webm wmv")
_ARCHIVE_SUFFIXES = _parse_suffixes("7z bz2 cb7 cbr cbt cbz gz iso lzh rar tar tgz xz zip zst")
_DOCUMENT_SUFFIXES = _parse_suffixes(
    "afpub azw3 djvu doc docx eml epub indd key mht mhtml mobi odg odp ods odt pages pdf ppt pptx "
    "ps rtf xls xlsx xps"
)
_CLOUD_PLACEHOLDER_SUFFIXES = _parse_suffixes("icloud gdoc gdraw gslides")
IMAGE_SUFFIXES = READABLE_IMAGE_SUFFIXES | _UNSUPPORTED_IMAGE_SUFFIXES
# Captions, settings, checksums, shortcuts, latent caches, weights and tool presets: no artwork.
SIDECAR_SUFFIXES = _parse_suffixes(
    "aae caption csv ini json jsonl log md md5 pp3 sha256 toml tsv txt xml xmp yaml yml "
    "lnk url webloc db sqlite lock pyc ckpt gguf npy npz onnx pkl pt pth safetensors "
    "abr aco acv atn icc icm otf ttc ttf woff woff2"
)

_UNSUPPORTED_REASONS = {
    _UNSUPPORTED_IMAGE_SUFFIXES: "is in a format that Copyward cannot read. Export it as PNG.",
    _VIDEO_SUFFIXES: "is a video, which Copyward cannot read. Export its frames as PNG.",
    _ARCHIVE_SUFFIXES: "is an archive, which Copyward does not open. Extract its images.",
    _DOCUMENT_SUFFIXES: "is a document, which Copyward cannot read. Export its images as PNG.",
    _CLOUD_PLACEHOLDER_SUFFIXES: "is a placeholder for a file in cloud storage. Download it.",
}
MEDIA_SUFFIXES = READABLE_IMAGE_SUFFIXES.union(*_UNSUPPORTED_REASONS)
"""Suffixes of images and of files that may contain images."""


def get_suffix(name: str) -> str:
    """Return the lowercase suffix of `name`, including the dot."""
    return PurePath(name).suffix.lower()


def describe_unsupported_file(name: str) -> str:
    """Return the cause and the remedy for a file that no decoder accepts."""
    for suffixes, reason in _UNSUPPORTED_REASONS.items():
        if get_suffix(name) in suffixes:
            return f"{name} {reason}"
    return f"{name} is empty, or not an image that can be read. Save it as PNG or JPEG."


def append_removal_advice(message: str, path: PurePath) -> str:
    """Append the remedy for an unreadable settings-directory file, which blocks all checks."""
    return f"{message} To continue, move the unreadable file out of {path.parent}."
