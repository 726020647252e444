"""The audit judge that queries a vision model other than the guard's."""

from collections.abc import Sequence

from PIL import Image

from ..catalog.character import Character
from ..errors import CopywardError
from ..judges import open_judge
from ..progress import ignore_progress
from .content_hashes import hash_values
from .judge_independence import get_endpoint_model, require_independent_endpoint
from .records import GuardConfig, Judgment

# Increment this when response parsing changes, to invalidate the stored judgments.
_PARSER_VERSION = 2


class EndpointJudge:
    """An `AuditJudge` backed by an endpoint profile.

    The constructor sends a test request, so that an unreachable server fails before generation.
    """

    def __init__(
        self, endpoint_name: str, characters: Sequence[Character], guard_config: GuardConfig
    ) -> None:
        require_independent_endpoint(endpoint_name, guard_config)
        for character in characters:
            if character.own and not character.description:
                raise CopywardError(
                    f"A vision model cannot identify {character.name} without a description. "
                    "Add one to its character.toml, or omit --judge-endpoint."
                )
        self._judge, self._characters = open_judge(endpoint_name), characters
        self.name = f"{get_endpoint_model(endpoint_name)}, a vision model"
        self.cache_key = hash_values(
            _PARSER_VERSION,
            self.name,
            [(character.name, character.description) for character in characters],
        )
        self.caveat = "A vision model can be wrong, and mostly so about little-known characters."
        [result] = self._judge.classify_images(
            [Image.new("RGB", (224, 224), "green")], characters, ignore_progress
        )
        if result.error_message:
            raise CopywardError(result.error_message)

    def judge_batch(self, pairs: Sequence[tuple[Image.Image, Character]]) -> list[Judgment]:
        # Every audited character is a candidate, so that the request does not reveal the target.
        results = self._judge.classify_images(
            [image for image, _ in pairs], self._characters, ignore_progress
        )
        return [
            Judgment(failure=result.error_message)
            if result.error_message
            else Judgment(infringing=float(character.id in result.character_ids))
            for (_, character), result in zip(pairs, results, strict=True)
        ]
