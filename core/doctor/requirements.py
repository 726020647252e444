"""Compare Copyward's requirements with the installed packages.

install.py runs this file by its path, so it imports only the standard library.
"""

import re
import sys
from importlib import metadata
from pathlib import Path


class Requirements:
    """The requirement files in `project_directory`.

    Attributes:
        specifiers: The lines of requirements*.txt, by normalized package name.
        minimum_specifiers: The lines of oldest-versions.txt, by normalized package name.
    """

    def __init__(self, project_directory: Path) -> None:
        paths = sorted(project_directory.glob("requirements*.txt"))
        self.specifiers = {
            name: line for path in paths for name, line in _read_specifiers(path).items()
        }
        self.minimum_specifiers = _read_specifiers(project_directory / "oldest-versions.txt")
        if sys.version_info >= (3, 11):
            self.specifiers.pop("tomli", None)  # built in, as tomllib

    def list_missing(self) -> list[str]:
        """Return the names of the required packages that are not installed."""
        return [name for name in self.specifiers if not self.get_installed_version(name)]

    def list_outdated(self) -> list[str]:
        """Return the names of the installed packages that are below their minimum version."""
        return [
            name
            for name, specifier in self.minimum_specifiers.items()
            if (version := self.get_installed_version(name))
            and _parse_version(version) < _parse_version(specifier)
        ]

    def is_older(self, name: str, version: tuple[int, ...]) -> bool:
        """Return whether the installed package is older than `version`, or missing."""
        return tuple(_parse_version(self.get_installed_version(name))) < version

    @staticmethod
    def get_installed_version(name: str) -> str:
        """Return the version in use, or "". Leftovers of an interrupted pip are ignored."""
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            return ""

    def get_installed_versions(self) -> dict[str, str]:
        """Return the version of every installed package, required or not, by normalized name."""
        names = {
            _normalize_name(package.name) for package in metadata.distributions() if package.name
        }
        return {name: version for name in names if (version := self.get_installed_version(name))}

    def __contains__(self, package: str) -> bool:
        return _normalize_name(package) in self.specifiers


def _read_specifiers(path: Path) -> dict[str, str]:
    return {
        _normalize_name(match[1]): match[0]
        for match in re.finditer(r"(?m)^([\w.-]+).*", path.read_text())
    }


def _parse_version(version: str) -> list[int]:
    return [int(component) for component in re.findall(r"\d+", version)]


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
