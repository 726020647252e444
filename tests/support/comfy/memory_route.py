"""Test routes that simulate low GPU memory and report ComfyUI's memory usage."""

import gc
from collections import Counter

import psutil
import torch
from aiohttp import web
from comfy import model_management
from server import PromptServer

NODE_CLASS_MAPPINGS = {}  # without it, ComfyUI logs an import failure


@PromptServer.instance.routes.post("/test/memory")
async def configure_memory(request):
    """Apply the JSON body's changes, and respond with the device types of each loaded model.

    `reserved_vram_gb` sets --reserve-vram. `evict_fraction` offloads that fraction of each Copyward
    model.
    """
    changes, devices_by_model = await request.json(), {}
    if "reserved_vram_gb" in changes:
        model_management.EXTRA_RESERVED_VRAM = changes["reserved_vram_gb"] * 2**30
    for loaded_model in filter(lambda entry: entry.model, model_management.current_loaded_models):
        patcher, model = loaded_model.model, loaded_model.model.model
        is_copyward_model = isinstance(model, torch.nn.ModuleList)
        if is_copyward_model and "evict_fraction" in changes:
            with torch.inference_mode():
                size_bytes = changes["evict_fraction"] * patcher.model_size()
                patcher.partially_unload(patcher.offload_device, size_bytes)
        name = type(model[0] if is_copyward_model else model).__name__
        devices_by_model[name] = sorted({weight.device.type for weight in model.parameters()})
    return web.json_response(devices_by_model)


@PromptServer.instance.routes.get("/test/memory_usage")
async def get_memory_usage(request):
    """Respond with the live module classes, object and tensor counts, and resident memory."""
    if "collect_garbage" in request.query:
        gc.collect()
    objects = gc.get_objects()
    type_counts = Counter(map(type, objects))
    return web.json_response(
        {
            "networks": sorted(
                cls.__name__ for cls in type_counts if issubclass(cls, torch.nn.Module)
            ),
            "objects": len(objects),
            "tensors": type_counts[torch.Tensor],
            "resident_mb": psutil.Process().memory_info().rss / 2**20,
        }
    )
