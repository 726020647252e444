"""The result type of the doctor's checks."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from ..errors import CopywardError


class DiagnosticStatus(str, Enum):
    OK = "ok"
    PENDING = "later"
    """A model that will be downloaded on first use."""
    MISSING = "missing"
    ERROR = "wrong"


@dataclass(frozen=True)
class Diagnostic:
    """The status of one checked `subject`. `reason` gives its details, or the error and remedy."""

    subject: str
    status: DiagnosticStatus
    reason: str

    @classmethod
    def from_check(cls, subject: str, check: Callable[[], str]) -> "Diagnostic":
        """Run `check`, which returns the reason on success and raises `CopywardError` otherwise."""
        try:
            return cls(subject, DiagnosticStatus.OK, check())
        except CopywardError as error:
            return cls(subject, DiagnosticStatus.ERROR, str(error))

    @property
    def is_error(self) -> bool:
        return self.status in (DiagnosticStatus.MISSING, DiagnosticStatus.ERROR)

    def to_row(self) -> dict[str, str]:
        """Return the fields that `doctor --json` prints."""
        return {"input": self.subject, "status": self.status.value, "reason": self.reason}

    def __str__(self) -> str:
        return f"{self.status.value:<9}{self.subject}: {self.reason}"
