"""Protects files into an output directory. Runs resume, and overwrite only their own outputs."""

import hashlib
import io
import itertools
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from ..errors import CopywardError, ImageError
from ..images.discovery import find_images
from ..images.loading import open_image_file
from ..storage.files import (
    FORMAT_VERSION,
    VersionedStruct,
    compute_content_hash,
    discard_file,
    ensure_writable,
    iterate_numbered_paths,
    write_atomically,
)
from ..storage.listing import compute_stat_signature
from ..storage.locks import lock_file_names
from ..verdict import Verdict
from .image_io import encode_artwork, is_jpeg, read_source_image
from .masks import MaskFile, MaskIndex
from .protector import ProtectionMetrics, Protector
from .quality import measure_quality

_RECORD_DIRECTORY_NAME = ".copyward"
_JPEG_SUFFIXES = (".jpg", ".jpeg")


class _ProtectionRecord(VersionedStruct, frozen=True, kw_only=True):
    """The stored record of one output file.

    It holds hashes instead of paths and settings, because the output directory may be published.
    """

    source: str
    """The hash of the source's real path."""
    job: str
    """The hash of the settings, the source's content and the mask's content."""
    measures: ProtectionMetrics
    note: str
    content_hash: str = ""
    """The hash of the source's content. It is empty in legacy records."""


@dataclass(frozen=True)
class _SourceIdentity:
    """Hashes of a source's path, of its content, and of its content with the settings."""

    source: str
    content_hash: str
    job: str

    def matches_record(self, record: _ProtectionRecord | None) -> bool:
        """Return whether `record` is for this source. Paths are reused, so content must match."""
        return record is not None and (
            record.job == self.job
            or (record.source, record.content_hash) == (self.source, self.content_hash)
        )


@dataclass(frozen=True)
class ProtectedFile:
    """The result of protecting one file. `output` and `measures` are None if it failed."""

    source: Path
    output: Path | None
    measures: ProtectionMetrics | None
    note: str
    """Remarks on the result, or the error message if `output` is None."""
    is_cached: bool = False

    @property
    def verdict(self) -> Verdict:
        return Verdict.CLEAR if self.output else Verdict.UNDETERMINED

    @property
    def reason(self) -> str:
        if not self.measures:
            return self.note
        status = "Already saved" if self.is_cached else "Saved"
        return f"{status} as {self.output}\n{self.summary}"

    @property
    def summary(self) -> str:
        """`reason` without the output path."""
        return f"{self.measures or ''} {self.note}".strip()

    def to_dict(self) -> dict[str, Any]:
        """Return the output path and the metrics as JSON fields, all None if protection failed."""
        metrics: dict[str, Any] = dict.fromkeys(("psnr", "ssim", "effect"))
        if self.measures:
            metrics = asdict(self.measures.quality) | {"effect": self.measures.effect}
        return {"output": self.output and str(self.output), **metrics}


class BatchProtector:
    """Protects files into `output_directory`, and skips those whose output is up to date."""

    def __init__(
        self,
        output_directory: Path,
        protector: Protector,
        mask_path: Path | None = None,
        always_png: bool = False,
    ) -> None:
        self._output_directory = output_directory
        self._protector = protector
        self._always_png = always_png
        self._mask_index = MaskIndex(mask_path) if mask_path else None
        self._claimed_paths: set[str] = set()
        substitutes_signature = compute_stat_signature(*protector.substitute_paths)
        self._settings_key = repr(
            (
                protector.options,
                protector.paper_options,
                protector.surrogate_model_names,
                substitutes_signature,
            )
        )

    def plan_outputs(self, paths: Sequence[Path]) -> list[tuple[Path, Path]]:
        """Return (source path, output path relative to the output directory) for each image.

        Masks and previous outputs inside an input directory are skipped.

        Raises:
            CopywardError: No image remains, an output would be in the same directory as its
                source, no mask matches an image, or the output directory is not writable.
        """
        planned_outputs = []
        mask_paths = set(map(os.path.realpath, self._mask_index.files if self._mask_index else ()))
        for path in paths:
            for source in find_images([path]):
                if source == path:
                    planned_outputs.append((source, Path(source.name)))
                elif os.path.realpath(source) not in mask_paths and not _read_record(source):
                    prefix = path.resolve().name if len(paths) > 1 else ""
                    planned_outputs.append((source, prefix / source.relative_to(path)))
        if not planned_outputs:
            raise CopywardError(
                "Every input image is a mask or is protected already. Give the originals."
            )
        for source, relative_path in planned_outputs:
            destination_directory = self._output_directory / relative_path.parent
            if os.path.realpath(source.parent) == os.path.realpath(destination_directory):
                raise CopywardError(
                    f"{source.name} would lie beside its protected copy, and could be published "
                    "by mistake. Choose another directory for the protected images."
                )
        if self._mask_index:
            self._mask_index.ensure_any_match([source for source, _ in planned_outputs])
        ensure_writable(self._output_directory)
        return planned_outputs

    def protect_file(self, source_path: Path, relative_output_path: Path) -> ProtectedFile:
        """Protect one file. An `ImageError` becomes a result whose `output` is None.

        Raises:
            CopywardError: A model failed, or the output could not be written.
        """
        try:
            return self._protect_to_path(source_path, self._output_directory / relative_output_path)
        except ImageError as error:
            return ProtectedFile(source_path, None, None, str(error))

    def _protect_to_path(self, source: Path, base_path: Path) -> ProtectedFile:
        mask, mask_note = None, ""
        if self._mask_index:
            mask = self._mask_index.find_mask(source)
            mask_note = f"Left alone: {mask.path.name}." if mask else "It has no mask."
        # JPEG compression would alter the masked pixels.
        as_jpeg = is_jpeg(source) and not (self._always_png or mask)
        png_path = base_path.with_suffix(".png")
        has_jpeg_suffix = base_path.suffix.lower() in _JPEG_SUFFIXES
        jpeg_path = base_path if has_jpeg_suffix else base_path.with_suffix(".jpg")
        preferred_path, other_format_path = (
            (jpeg_path, png_path) if as_jpeg else (png_path, jpeg_path)
        )
        content_hash = compute_content_hash(source)
        job_hash = _hash_strings(
            self._settings_key, content_hash, mask.content_hash if mask else ""
        )
        identity = _SourceIdentity(_hash_strings(os.path.realpath(source)), content_hash, job_hash)
        output, record = self._select_output_path(preferred_path, identity)
        is_cached = bool(record and record.job == job_hash)
        if record and is_cached and not record.content_hash:
            is_cached = not _needs_reprotection(source)
            if is_cached:
                record = msgspec.structs.replace(record, content_hash=content_hash)
                _write_record(output, compute_content_hash(output), record)
        if not (record and is_cached):
            content, metrics, note = self._protect_and_encode(source, mask, as_jpeg)
            record = _ProtectionRecord(**asdict(identity), measures=metrics, note=note)
            output_hash = hashlib.sha256(content).hexdigest()
            with lock_file_names(base_path.parent):
                # Another process may have taken the path since it was selected.
                output, _ = self._select_output_path(preferred_path, identity, output_hash)
                _write_record(output, output_hash, record)
                write_atomically(output, content)
        for path in itertools.takewhile(os.path.lexists, iterate_numbered_paths(other_format_path)):
            previous_record = _read_record(path)
            if (
                previous_record
                and previous_record.source == identity.source
                and identity.matches_record(previous_record)
            ):
                discard_file(path)  # if a viewer keeps it open, the next run tries again
        self._claimed_paths.add(str(output).casefold())
        note = f"{record.note} {mask_note}".strip()
        return ProtectedFile(source, output, record.measures, note, is_cached)

    def _protect_and_encode(
        self, source: Path, mask: MaskFile | None, as_jpeg: bool
    ) -> tuple[bytes, ProtectionMetrics, str]:
        """Return the encoded output file, its metrics and its note."""
        frames, metadata = read_source_image(source)
        exclusion_masks = [mask.image if mask else None] * len(frames)
        protected_frames, frame_metrics = [], []
        for result in self._protector.protect_frames(frames, exclusion_masks):
            protected_frames.append(result.picture)
            frame_metrics.append(result.measures)
        content = encode_artwork(protected_frames, metadata, as_jpeg)
        metrics = ProtectionMetrics.compute_mean(frame_metrics)
        if as_jpeg:
            decoded = Image.open(io.BytesIO(content)).convert("RGB")
            quality = measure_quality(np.asarray(frames[0]), np.asarray(decoded))
            metrics = replace(metrics, quality=quality)
        animation_note = f"An animated PNG of {len(frames)} frames." if metadata.timing else ""
        return content, metrics, f"{metadata.note} {animation_note}".strip()

    def _select_output_path(
        self, preferred_path: Path, identity: _SourceIdentity, output_hash: str = ""
    ) -> tuple[Path, _ProtectionRecord | None]:
        """Return the first numbered variant of `preferred_path` that is usable, and its record.

        A path is usable if it is free, or holds an unmodified output for `identity` or one whose
        hash is `output_hash`. Sources that differ only in metadata produce identical outputs.
        """
        for output in iterate_numbered_paths(preferred_path):
            if str(output).casefold() in self._claimed_paths:  # Windows ignores letter case
                continue
            record = _read_record(output)
            is_identical = record and output_hash and compute_content_hash(output) == output_hash
            if identity.matches_record(record) or is_identical or not os.path.lexists(output):
                break
        return output, record


def _needs_reprotection(source: Path) -> bool:
    """Return whether the output of a legacy record may contain a prompt or be a blank PSD."""
    with open_image_file(source) as file:
        if file.format == "PSD":
            return True
    return read_source_image(source)[1].attribution.is_generated


def _write_record(output: Path, output_hash: str, record: _ProtectionRecord) -> None:
    write_atomically(_get_record_path(output, output_hash), msgspec.json.encode(record))


def _read_record(output: Path) -> _ProtectionRecord | None:
    """Return the record of an output file. It is keyed by content, so an edited file has none."""
    if not (output.parent / _RECORD_DIRECTORY_NAME).is_dir():
        return None
    try:
        record_bytes = _get_record_path(output, compute_content_hash(output)).read_bytes()
        record = msgspec.json.decode(record_bytes, type=_ProtectionRecord)
    except (OSError, msgspec.DecodeError):
        return None
    return record if record.version == FORMAT_VERSION else None


def _get_record_path(output: Path, output_hash: str) -> Path:
    return output.parent / _RECORD_DIRECTORY_NAME / f"{output_hash[:32]}.json"


def _hash_strings(*parts: str) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
