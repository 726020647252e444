"""HTTP routes: POST /copyward/v1/check, /score and /protect."""

import base64
import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fastapi import FastAPI, HTTPException
from pydantic import create_model

from ..core.errors import CopywardError, ModelError
from ..core.options import (
    CheckOptions,
    PaperOptions,
    ProtectOptions,
    ScoreOptions,
    describe_options,
)
from .client import WorkerClient
from .generation_options import parse_options
from .host import Host
from .messages import (
    CheckFilesRequest,
    ImageInputs,
    ProtectFilesRequest,
    ResultRow,
    ScoreFilesRequest,
    WorkerRequest,
)

MAX_IMAGE_COUNT = 1000
MAX_IMAGE_BYTES = 300_000_000
_HOST_API_PATH = "/sdapi/v1/txt2img"
_UNPROCESSABLE_ENTITY = 422
_SERVICE_UNAVAILABLE = 503
JsonObject = dict[str, Any]


def add_routes(app: FastAPI, host: Host, worker: WorkerClient) -> None:
    """Add the routes if the host's API is enabled, with the same authentication dependencies."""
    host_route: Any = next(
        (route for route in app.routes if getattr(route, "path", "") == _HOST_API_PATH), None
    )
    if not host_route:
        return
    shared_names = ("policy", "references", "threshold")
    check_defaults = _get_option_defaults(
        CheckOptions, "characters", *shared_names, "judge", "endpoint"
    )
    score_defaults = _get_option_defaults(CheckOptions, *shared_names) | _get_option_defaults(
        ScoreOptions
    )
    protect_defaults = _get_option_defaults(ProtectOptions) | _get_option_defaults(PaperOptions)
    protect_defaults |= {"out": "", "leave_alone": "", "png": False}
    for name, defaults, build_request in (
        ("check", check_defaults, _build_check_request),
        ("score", score_defaults, _build_score_request),
        ("protect", protect_defaults, _build_protect_request),
    ):
        app.add_api_route(
            f"/copyward/v1/{name}",
            _create_endpoint(f"Copyward{name.title()}", defaults, build_request, host, worker),
            methods=["POST"],
            dependencies=host_route.dependencies,
            name=f"Copyward {name}",
            description=build_request.__doc__,
        )


# The docstrings of the three request builders are the route descriptions on the host's /docs page.
def _build_check_request(
    values: JsonObject, image_inputs: ImageInputs, temporary_directory: Path
) -> CheckFilesRequest:
    """Check whether images show a protected character or copy a reference image."""
    return CheckFilesRequest(image_inputs, parse_options(CheckOptions, values))


def _build_score_request(
    values: JsonObject, image_inputs: ImageInputs, temporary_directory: Path
) -> ScoreFilesRequest:
    """Find the reference images that are most similar to each image."""
    return ScoreFilesRequest(
        image_inputs, parse_options(CheckOptions, values), parse_options(ScoreOptions, values)
    )


def _build_protect_request(
    values: JsonObject, image_inputs: ImageInputs, temporary_directory: Path
) -> ProtectFilesRequest:
    """Create copies of images that image classifiers misclassify."""
    options = parse_options(ProtectOptions, values), parse_options(PaperOptions, values)
    is_persistent = values["out"] or image_inputs.paths
    temporary_output_directory = "" if is_persistent else str(temporary_directory / "protected")
    return ProtectFilesRequest(
        image_inputs,
        *options,
        values["out"],
        values["leave_alone"],
        values["png"],
        temporary_output_directory,
    )


def _get_option_defaults(options_class: type, *names: str) -> JsonObject:
    return {
        name: option.default for name, option in describe_options(options_class, *names).items()
    }


def _create_endpoint(
    model_name: str,
    defaults: JsonObject,
    build_request: Callable[[JsonObject, ImageInputs, Path], WorkerRequest[None]],
    host: Host,
    worker: WorkerClient,
) -> Callable[..., Any]:
    """Return a FastAPI handler whose body model has `images`, `paths` and `defaults`' keys."""
    fields: JsonObject = {name: (type(default), default) for name, default in defaults.items()}
    fields |= {"images": (list[str], []), "paths": (list[str], [])}
    # Reject unknown keys, so that a misspelled option does not silently use its default.
    body_model: Any = create_model(model_name, __cls_kwargs__={"extra": "forbid"}, **fields)

    def handle_request(body: body_model) -> JsonObject:
        values = dict(body)
        rows: list[ResultRow] = []
        with _convert_to_http_errors(), tempfile.TemporaryDirectory() as temporary_directory:
            upload_indices = _write_uploads(values["images"], Path(temporary_directory))
            request = build_request(
                values,
                ImageInputs(list(upload_indices), values["paths"]),
                Path(temporary_directory),
            )
            with host.get_queue_lock(), worker.track_job():
                worker.send_request(request, on_row=rows.append)
            return {"results": [_serialize_row(row, request, upload_indices) for row in rows]}

    return handle_request


def _write_uploads(images: list[str], upload_directory: Path) -> dict[str, int]:
    """Write base64 `images` to files, so that they are read exactly as the CLI reads them.

    Returns:
        The index in `images` of each file, keyed by its path.
    """
    if len(images) > MAX_IMAGE_COUNT or any(len(text) * 3 / 4 > MAX_IMAGE_BYTES for text in images):
        raise CopywardError(
            f"The images list (length {len(images):,}) is too large. "
            f"Send at most {MAX_IMAGE_COUNT:,} images, of up to {MAX_IMAGE_BYTES // 10**6} MB each."
        )
    upload_indices = {}
    for index, text in enumerate(images):
        encoded = "".join(text.rpartition(";base64,")[2].split())
        try:
            content = base64.b64decode(encoded, validate=True)
        except ValueError:
            raise CopywardError(
                f"images[{index}] is not base64. Encode the file as base64."
            ) from None
        (path := upload_directory / f"image-{index}").write_bytes(content)
        upload_indices[str(path)] = index
    return upload_indices


def _serialize_row(
    row: ResultRow, request: WorkerRequest[None], upload_indices: dict[str, int]
) -> JsonObject:
    result = {"input": row.input, "verdict": row.verdict, **row.json_fields, "reason": row.reason}
    if row.input in upload_indices:
        result["input"] = f"images[{upload_indices[row.input]}]"
        if isinstance(request, ProtectFilesRequest):
            result["image"] = (
                row.file_path and base64.b64encode(Path(row.file_path).read_bytes()).decode()
            )
    return result


@contextlib.contextmanager
def _convert_to_http_errors() -> Iterator[None]:
    """Convert `ModelError` to status 503, and any other `CopywardError` to status 422."""
    try:
        yield
    except CopywardError as error:
        status_code = (
            _SERVICE_UNAVAILABLE if isinstance(error, ModelError) else _UNPROCESSABLE_ENTITY
        )
        raise HTTPException(status_code, str(error)) from None
