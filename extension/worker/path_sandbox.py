"""Restricts the paths that a request may read or write when the WebUI is shared."""

import os
from collections.abc import Sequence
from pathlib import Path

from ...core.config.settings import read_settings
from ...core.errors import CopywardError
from ...core.storage.listing import list_files
from ..messages import ImageInputs, WorkerConfig


class PathSandbox:
    """Resolves user-entered paths, and raises `CopywardError` for those that are not allowed.

    An unshared WebUI allows any path. A shared one reads only its output directory and the
    registered libraries, and writes only to its output directory.
    """

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self.output_directory = Path(config.output_directory, "copyward")

    def resolve_input_paths(self, image_inputs: ImageInputs) -> list[Path]:
        """Return the uploads, followed by the resolved user-entered paths."""
        paths = [self.resolve_readable_path(text) for text in image_inputs.paths if text.strip()]
        return [*map(Path, image_inputs.uploads), *paths]

    def resolve_readable_path(self, path_text: str) -> Path:
        """Resolve a file path, directory path or library name for reading."""
        settings = read_settings()
        library_directories = [settings.get_library_directory(name) for name in settings.libraries]
        path = Path(
            self._config.data_directory, settings.get_library_directory(_strip_quotes(path_text))
        )
        if path not in library_directories:
            self._require_allowed_path(
                path, library_directories, "its output directory and the owner's libraries"
            )
        return path

    def resolve_writable_path(self, path_text: str) -> Path:
        """Resolve a path for writing."""
        path = Path(self._config.data_directory, Path(_strip_quotes(path_text)).expanduser())
        self._require_allowed_path(path, [], "its output directory")
        return path

    def require_unshared_host(self, action: str) -> None:
        """Raise `CopywardError` if the WebUI is shared. `action` completes "it cannot ..."."""
        if self._config.is_shared:
            raise CopywardError(
                f"This WebUI is shared, so it cannot {action}. Its owner can, with the `copyward` "
                "command or in a WebUI that is not shared."
            )

    def _require_allowed_path(
        self, path: Path, extra_roots: Sequence[Path], roots_description: str
    ) -> None:
        if not self._config.is_shared:
            return
        roots = [Path(self._config.output_directory), *extra_roots]
        real_roots = [Path(os.path.realpath(root)) for root in roots]

        def is_inside_roots(candidate: Path) -> bool:
            return any(
                Path(os.path.realpath(candidate)).is_relative_to(root) for root in real_roots
            )

        # Compare lexically first: on Windows, accessing \\server\share sends credentials.
        normalized_path = Path(os.path.normpath(path))
        if not (
            any(
                normalized_path.is_relative_to(os.path.normpath(root))
                for root in (*roots, *real_roots)
            )
            and is_inside_roots(path)
            and all(is_inside_roots(path / name) for name in list_files(path))
        ):
            raise CopywardError(
                f"This WebUI is shared, so Copyward uses only {roots_description}. Choose a "
                "directory there that contains no symbolic link to an outside path."
            )


def _strip_quotes(path_text: str) -> str:
    """Strip whitespace, and the quotes that "Copy as path" adds on Windows."""
    if "\0" in path_text:
        raise CopywardError("The path contains a null character. Type or paste it again.")
    return path_text.strip().strip('"')
