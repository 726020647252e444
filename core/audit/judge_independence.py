"""Verify that an audit's judge is independent of the guard.

A guard releases only images that it finds clear, so as its own judge it would find no infringement.
"""

from ..catalog.catalog import Catalog
from ..config.endpoints import read_endpoint_profile
from ..config.policies import resolve_policy
from ..errors import CopywardError
from ..models.identity import get_model_name, hash_encoder_weights, normalize_model_name
from ..options import CheckOptions
from .records import GuardConfig

_BIAS_EXPLANATION = "so it would agree with the guard whatever the images show"


def get_endpoint_model(endpoint_name: str) -> str:
    """Return the name of the remote or local model of an endpoint profile."""
    profile = read_endpoint_profile(endpoint_name)
    return profile.model or get_model_name(profile.local_model)


def require_independent_encoder(model_name_or_path: str, guard_config: GuardConfig) -> None:
    """Raise `CopywardError` if the encoder has the same weights as the guard's detector."""
    if hash_encoder_weights(model_name_or_path) == guard_config.detector_weights:
        raise CopywardError(
            f"{model_name_or_path} is the guard's own detector, {_BIAS_EXPLANATION}. "
            "Choose another model with --judge-model, or a vision model with --judge-endpoint."
        )


def require_independent_endpoint(endpoint_name: str, guard_config: GuardConfig) -> None:
    """Raise `CopywardError` if the endpoint is the guard's, or serves the same model."""
    if not guard_config.endpoint_model:
        return
    is_same_model = normalize_model_name(get_endpoint_model(endpoint_name)) == normalize_model_name(
        guard_config.endpoint_model
    )
    if endpoint_name == guard_config.checks.endpoint or is_same_model:
        raise CopywardError(
            f"The endpoint “{endpoint_name}” is the guard's own, or serves the same model, "
            f"{_BIAS_EXPLANATION}. Choose a profile with another model, or omit --judge-endpoint."
        )


def require_permitted_endpoint(endpoint_name: str, policy: str, catalog: Catalog) -> None:
    """Raise `CopywardError` unless `policy` permits the endpoint, as it would for the guard."""
    resolve_policy(CheckOptions(policy=policy, judge="all", endpoint=endpoint_name), catalog)
