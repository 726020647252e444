"""Read `settings.toml`, which holds the options that a workflow is not allowed to set."""

from pathlib import Path

import msgspec

from ..storage.files import VersionedStruct, find_toml, get_config_directory, read_toml
from ..storage.settings_directory import require_settings_directory


class Settings(VersionedStruct, frozen=True, kw_only=True):
    """The schema of `settings.toml`. Each model is a hub id or a directory."""

    picture_model: str = "google/siglip-base-patch16-224"
    """The image-text encoder of the character detector."""
    text_model: str = "sentence-transformers/all-MiniLM-L6-v2"
    patch_model: str = "facebook/dinov2-small"
    semantic_model: str = ""
    """The open_clip model of the CL metric. If empty, `picture_model` is used."""
    perceptual_model: str = "timm/vgg16.tv_in1k"
    caption_model: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    """The vision-language model that captions forget images that have no caption."""
    relevance_model: str = "timm/resnet50.a1_in1k"
    """The ResNet-50 that image protection uses together with `patch_model`."""
    review_folder: str = ""
    """The directory in which withheld images are saved. If empty, they are not saved."""
    libraries: dict[str, str] = msgspec.field(default_factory=dict)
    """Directories of reference images, by library name."""

    def __post_init__(self) -> None:
        values = msgspec.structs.asdict(self)
        if misplaced_keys := sorted(self.libraries.keys() & values.keys()):
            raise ValueError(f"`{misplaced_keys[0]}` must come before the line [libraries]")
        for name, value in (values | self.libraries).items():
            # TOML parses the \t of a double-quoted "D:\temp" as a tab.
            if isinstance(value, str) and any(character < " " for character in value):
                raise ValueError(f"`{name}` must be in single quotes, like 'D:\\temp'")
        if empty_libraries := [name for name, directory in self.libraries.items() if not directory]:
            raise ValueError(f"the library `{empty_libraries[0]}` needs a directory path")

    def get_library_directory(self, name_or_path: str) -> Path:
        """Return the directory of a library name in `libraries`, or else the argument as a path."""
        for name, directory in self.libraries.items():
            if name.casefold() == name_or_path.casefold():
                return get_config_directory() / Path(directory).expanduser()
        return Path(name_or_path).expanduser()

    @property
    def review_path(self) -> Path:
        """`review_folder`, resolved against the settings directory, not the working directory."""
        return get_config_directory() / Path(self.review_folder).expanduser()


def get_settings_path() -> Path:
    """Return the path of `settings.toml`, whether or not the file exists."""
    return find_toml(get_config_directory(), "settings") or get_config_directory() / "settings.toml"


def read_settings() -> Settings:
    """Return the user's settings, or the defaults if `settings.toml` does not exist.

    Raises:
        CopywardError: The settings directory is unreachable, or the file is invalid.
    """
    require_settings_directory()
    path = get_settings_path()
    return read_toml(path, Settings) if path.exists() else Settings()
