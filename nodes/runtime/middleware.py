"""Middleware for ComfyUI's aiohttp server."""

from pathlib import Path
from typing import Any

from aiohttp import web

_PACKAGE_ROOT = Path(__file__).parents[2]
_FILES_BY_URL_PATH = {
    f"{url_prefix}/{file.name}": file
    for url_prefix, directory in (
        (f"/api/workflow_templates/{_PACKAGE_ROOT.name}", "workflows"),
        (f"/extensions/{_PACKAGE_ROOT.name}", "web"),
        (f"/extensions/{_PACKAGE_ROOT.name}/docs", "web/docs"),
    )
    for file in (_PACKAGE_ROOT / directory).glob("*.*")
}


@web.middleware
async def serve_static_files(request: web.Request, handler: Any) -> Any:
    """Serve templates and web files, which ComfyUI cannot if the directory name has a space."""
    if request.path in _FILES_BY_URL_PATH:
        return web.FileResponse(_FILES_BY_URL_PATH[request.path])
    return await handler(request)


@web.middleware
async def unload_models_on_free(request: web.Request, handler: Any) -> Any:
    """Unload Copyward's models before ComfyUI handles /free, which then collects garbage."""
    if request.method == "POST" and request.path in ("/free", "/api/free"):
        from ...core.checks.unloading import unload_models

        unload_models()
    return await handler(request)
