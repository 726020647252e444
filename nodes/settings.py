"""The Copyward Settings node."""

import contextlib
from typing import Any

from ..core.config.policies import list_policy_files
from ..core.errors import CopywardError
from ..core.judges import list_endpoint_names
from ..core.options import CheckOptions
from ..core.storage.files import get_config_directory
from .runtime.base_node import SETTINGS_TYPE, BaseNode, build_references_widget, build_widgets
from .runtime.reference_directories import UNSET


class SettingsNode(BaseNode):
    """Outputs the `CheckOptions` that the other nodes take as `settings`."""

    DESCRIPTION = "Chooses what the other Copyward nodes check for, and which models check."
    RETURN_TYPES = (SETTINGS_TYPE,)
    RETURN_NAMES = ("settings",)
    OUTPUT_TOOLTIPS = ("Connect to each Copyward node.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        inputs = build_widgets(
            CheckOptions, "characters", "policy", "threshold", "judge", "ask_llm", "endpoint"
        )
        choices_by_input: dict[str, list[str]] = {"policy": [], "endpoint": []}
        with contextlib.suppress(CopywardError):  # an unreachable directory is reported by `run`
            choices_by_input["policy"] = list(list_policy_files())
        with contextlib.suppress(CopywardError):  # an invalid file is reported on first use
            choices_by_input["endpoint"] = list_endpoint_names()
        for name, choices in choices_by_input.items():
            inputs[name] = ([UNSET, *choices], inputs[name][1] | {"default": UNSET})
        return {"required": inputs | build_references_widget()}

    @classmethod
    def VALIDATE_INPUTS(cls, policy: str, endpoint: str, references: str) -> bool:
        """Accept any choice, so that `run` reports a missing one with its remedy."""
        return True

    def run(self, **inputs: Any) -> dict[str, Any]:
        options = CheckOptions(**{name: value for name, value in inputs.items() if value != UNSET})
        context = self.create_check_context(options)
        policy = context.policy
        policy_suffix = f" under the policy “{policy.name}”" if policy.name else ""
        lines = [
            f"Guarding {len(policy.thresholds)} of {len(context.catalog)}{policy_suffix}.",
            *(
                f"And the reference images in {directory}"
                for directory in context.library_directories
            ),
            *policy.notes,
            f"Your characters and policies: {get_config_directory()}",
        ]
        return self.build_result((options,), "\n".join(lines))
