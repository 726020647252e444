"""Build graphs that sample the test models with KSampler and with Copyward's sampler."""

from copyward.tests.support.comfy.graph import Graph
from copyward.tests.support.toy_model.scenes import Scene

DEFAULT_SIZE = {"width": 64, "height": 64}
# By model key: the (class type, inputs) of its loader node and of its empty latent node.
MODEL_NODES = {
    "sd15": (
        ("CheckpointLoaderSimple", {"ckpt_name": "sd15.safetensors"}),
        ("EmptyLatentImage", DEFAULT_SIZE),
    ),
    "sdxl": (
        ("CheckpointLoaderSimple", {"ckpt_name": "sdxl.safetensors"}),
        ("EmptyLatentImage", DEFAULT_SIZE),
    ),
    "toy": (("ToyModelLoader", {}), ("EmptyLatentImage", {"width": 128, "height": 128})),
    "flux": (("TinyFluxLoader", {}), ("EmptySD3LatentImage", DEFAULT_SIZE)),
    "video": (("TinyVideoLoader", {}), ("EmptyHunyuanLatentVideo", DEFAULT_SIZE | {"length": 5})),
}


class WorkflowBuilder:
    """Builds a `Graph` around the loader of one model, chosen by its key in `MODEL_NODES`."""

    def __init__(self, model_key):
        self.model_key, self.graph = model_key, Graph()
        self.loader, self.empty_latent = (
            self.graph.add_node(class_type, **inputs)
            for class_type, inputs in MODEL_NODES[model_key]
        )

    def add_text_encode(self, text):
        """Return a link to the conditioning of `text`."""
        return self.graph.add_node("CLIPTextEncode", clip=self.loader[1], text=text)[0]

    def add_ksampler(self, positive, negative, **overrides):
        """Return a two-step KSampler that takes links to its conditioning."""
        inputs = {
            "model": self.loader[0],
            "latent_image": self.empty_latent[0],
            "steps": 2,
            "cfg": 3,
        }
        return self.graph.add_node(
            "KSampler", positive=positive, negative=negative, **inputs | overrides
        )

    def add_decode_and_save(self, sampler):
        """Return a SaveImage node for the decoded first output of `sampler`."""
        decoded = self.graph.add_node("VAEDecode", samples=sampler[0], vae=self.loader[2])
        return self.graph.add_node("SaveImage", images=decoded[0])

    def add_guarded_sampler(self, prompt, negative="", /, **overrides):
        """Return a CopywardSampler with the inputs of `add_stock_sampler`.

        An override of None leaves that input unconnected.
        """
        guard_inputs = {"vae": self.loader[2], "clip": self.loader[1], "prompt": prompt}
        inputs = guard_inputs | self._build_sampler_inputs(prompt, negative) | overrides
        return self.graph.add_node(
            "CopywardSampler",
            **{name: value for name, value in inputs.items() if value is not None},
        )

    def add_stock_sampler(self, prompt, negative="", /, **overrides):
        """Return a KSampler that takes its prompts as text."""
        return self.graph.add_node(
            "KSampler", **self._build_sampler_inputs(prompt, negative) | overrides
        )

    def _build_sampler_inputs(self, prompt, negative):
        return {
            "model": self.loader[0],
            "latent_image": self.empty_latent[0],
            "positive": self.add_text_encode(prompt),
            "negative": self.add_text_encode(negative),
            "steps": 16 if self.model_key == "toy" else 4,
            "cfg": 6,
            "sampler_name": "euler",
            "scheduler": "simple",
        }

    def add_image_batch(self, comfy, images):
        """Upload the PIL `images`, and return a link to their batch."""
        batch, *other_nodes = (
            self.graph.add_node("LoadImage", image=comfy.upload_image(image)) for image in images
        )
        for node in other_nodes:
            batch = self.graph.add_node("ImageBatch", image1=batch[0], image2=node[0])
        return batch[0]

    def add_vae_encode(self, comfy, images):
        """Upload the PIL `images`, and return a link to their latents."""
        return self.graph.add_node(
            "VAEEncode", pixels=self.add_image_batch(comfy, images), vae=self.loader[2]
        )[0]

    def add_save_image(self, images):
        return self.graph.add_node("SaveImage", images=images)

    def add_save_latent(self, sampler):
        return self.graph.add_node("SaveLatent", samples=sampler[0])


def render_design(design, setting="meadow"):
    """Return a toy scene of `design` with the background `setting`."""
    return Scene(design, setting, 54, 0, None).render_image()


def get_report_text(result, node):
    """Return the text that `node` shows in this `ExecutionResult`."""
    assert str(node) in result.ui_outputs, (
        f"{result.error}\n{result.error and result.error.traceback}"
    )
    return "\n".join(result.ui_outputs[str(node)]["text"])
