"""A route that turns the tests' encoder cache on or off."""

import contextlib
from importlib import import_module

from aiohttp import web
from server import PromptServer

import nodes

NODE_CLASS_MAPPINGS = {}  # without it, ComfyUI logs an import failure
_patches = contextlib.ExitStack()


@PromptServer.instance.routes.post("/test/encoder_cache")
async def set_encoder_cache(request):
    _patches.close()
    if await request.json():
        package = nodes.NODE_CLASS_MAPPINGS["CopywardDetector"].__module__.rsplit(".", 2)[0]
        encoder_class = import_module(f"{package}.core.models.siglip").SiglipEncoder
        cache_module = import_module(f"{package}.tests.support.encoder_cache")
        _patches.enter_context(cache_module.patch_encoder(encoder_class))
    return web.json_response({})
