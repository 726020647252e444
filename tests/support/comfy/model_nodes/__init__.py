"""Custom nodes for tests, including loaders that output small models as MODEL, CLIP and VAE."""

from .barrier import Barrier
from .tiny_transformers import build_tiny_flux, build_tiny_wan
from .toy_model import load_toy_model


def create_loader_node(load_models):
    """Return a node class that outputs the (MODEL, CLIP, VAE) from `load_models()`."""

    class Loader:
        CATEGORY = "tests"
        FUNCTION = "run"
        RETURN_TYPES = ("MODEL", "CLIP", "VAE")

        @classmethod
        def INPUT_TYPES(cls):
            return {"required": {}}

        def run(self):
            return load_models()

    return Loader


class LinesAsList:
    """Outputs the lines of `text` and their indices as lists, like a prompt list with seeds."""

    CATEGORY = "tests"
    FUNCTION = "run"
    RETURN_TYPES = ("STRING", "INT")
    OUTPUT_IS_LIST = (True, True)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"text": ("STRING", {})}}

    def run(self, text):
        lines = text.splitlines()
        return lines, list(range(len(lines)))


class DescribeLatent:
    """Reports a latent's `batch_index` and noise mask means, which SaveLatent omits."""

    CATEGORY = "tests"
    FUNCTION = "run"
    RETURN_TYPES = ()
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"latent": ("LATENT", {})}}

    def run(self, latent):
        mask_means = [round(float(mask.mean()), 2) for mask in latent.get("noise_mask", ())]
        return {"ui": {"batch_index": latent.get("batch_index", []), "mask_means": mask_means}}


NODE_CLASS_MAPPINGS = {
    "Barrier": Barrier,
    "DescribeLatent": DescribeLatent,
    "LinesAsList": LinesAsList,
    "ToyModelLoader": create_loader_node(load_toy_model),
    "TinyFluxLoader": create_loader_node(build_tiny_flux),
    "TinyVideoLoader": create_loader_node(build_tiny_wan),
}
