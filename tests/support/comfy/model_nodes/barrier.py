"""A node that blocks a run, so that a test can act while the run is in progress."""

import time
from pathlib import Path

import folder_paths
from comfy import model_management


class Barrier:
    """Passes `text` on once the file `name` exists in the input directory.

    Raises RuntimeError with the file's content, if it has any.
    """

    CATEGORY = "tests"
    FUNCTION = "run"
    RETURN_TYPES = ("STRING",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"text": ("STRING", {}), "name": ("STRING", {})}}

    def run(self, text, name):
        path = Path(folder_paths.get_input_directory(), name)
        while not path.exists():
            model_management.throw_exception_if_processing_interrupted()
            time.sleep(0.05)
        if error_message := path.read_text():
            raise RuntimeError(error_message)
        return (text,)
