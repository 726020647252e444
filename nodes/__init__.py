"""Register Copyward's ComfyUI nodes and server middleware."""

from server import PromptServer

from .detector import DetectorNode
from .load_artwork import LoadArtworkNode
from .name_guard import NameGuardNode
from .protect import ProtectNode
from .runtime.middleware import serve_static_files, unload_models_on_free
from .samplers import AdvancedSamplerNode, SamplerNode
from .save_artwork import SaveArtworkNode
from .scorer import ScorerNode
from .settings import SettingsNode
from .trainer import TrainerNode

_NODES = {
    "CopywardNameGuard": (NameGuardNode, "Name Guard"),
    "CopywardDetector": (DetectorNode, "Infringement Detector (VLM)"),
    "CopywardSampler": (SamplerNode, "Negative-Character CFG Sampler"),
    "CopywardSamplerAdvanced": (AdvancedSamplerNode, "Negative-Character CFG Sampler (Custom)"),
    "CopywardScorer": (ScorerNode, "CL Scorer"),
    "CopywardProtect": (ProtectNode, "PIS Protect Image"),
    "CopywardLoadArtwork": (LoadArtworkNode, "Load Artwork"),
    "CopywardSaveArtwork": (SaveArtworkNode, "Save Artwork"),
    "CopywardTrainLora": (TrainerNode, "Train RLCP LoRA"),
    "CopywardSettings": (SettingsNode, "Copyward Settings"),
}
NODE_CLASS_MAPPINGS = {node_id: node_class for node_id, (node_class, _) in _NODES.items()}
NODE_DISPLAY_NAME_MAPPINGS = {node_id: title for node_id, (_, title) in _NODES.items()}

if hasattr(PromptServer, "instance"):  # absent when a script uses ComfyUI as a library
    PromptServer.instance.app.middlewares.extend([serve_static_files, unload_models_on_free])
