"""The exceptions whose messages are shown to the user."""


class CopywardError(Exception):
    """An error whose message gives the cause and the remedy. It is shown without a traceback."""


class ModelError(CopywardError):
    """A model could not be downloaded, loaded or run."""


class ImageError(CopywardError):
    """A file could not be read as an image."""


class RefusedError(CopywardError):
    """The guard refused a prompt or withheld every image."""


def build_version_error(location: object) -> CopywardError:
    """Return the error for a file, or a line of one, with a newer format version than ours."""
    return CopywardError(f"{location} was written by a newer Copyward. Update Copyward.")


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message, or else the type's name, in at most 300 characters."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]
