"""The distributed AdamW step, with loss scaling, gradient clipping and a NaN check."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from ...core.errors import CopywardError
from .lora import LoRAAdapter, StateDict

logger = logging.getLogger(__name__)

NON_FINITE_MESSAGE = (
    "Training produced NaN or Inf, and was stopped. Lower `learning_rate`, or set `precision` to "
    "bf16 or fp32. If the model cannot generate images either, its file is damaged."
)


class LoRAOptimizer:
    """AdamW on the LoRA weights, with loss scaling if `accelerator` has a scaler."""

    def __init__(
        self, adapter: LoRAAdapter, learning_rate: float, accelerator: Accelerator
    ) -> None:
        self._parameters, self._accelerator = adapter.parameters, accelerator
        # Use a low beta1: momentum would keep changing images after the reward has saturated.
        self._optimizer = accelerator.prepare_optimizer(
            torch.optim.AdamW(self._parameters, learning_rate, (0.5, 0.999), weight_decay=0)
        )
        self._scaler = accelerator.scaler
        if self._scaler:
            # Initialize the lazy scaler: this process may get no samples before the first step.
            self._scaler.scale(torch.zeros((), device=accelerator.device))

    def accumulate_gradients(self, loss: Tensor) -> None:
        """Backpropagate the scalar `loss`, adding to the gradients of the next step."""
        self._accelerator.backward(loss)

    def step(self) -> None:
        """Sum the gradients over processes, clip them, update the weights and reset the gradients.

        Raises:
            CopywardError: The gradient is NaN or Inf, and the loss scale cannot be lowered.
        """
        # DistributedDataParallel would hang, because processes run different numbers of backward
        # passes, or none. A missing gradient is zero, so every update takes a step.
        for parameter in self._parameters:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = self._accelerator.reduce(gradient, "sum")
        if self._scaler and not self._accelerator.native_amp:  # else `clip_grad_norm_` unscales
            self._scaler.unscale_(self._optimizer.optimizer)
        if not self._accelerator.clip_grad_norm_(self._parameters, 1.0).isfinite():
            # In fp16 an overflow only skips the step, until the loss scale has dropped to 1.
            if not self._scaler or self._scaler.get_scale() <= 1:
                raise CopywardError(NON_FINITE_MESSAGE)
            logger.debug("Skipping a step: overflow at loss scale %g", self._scaler.get_scale())
        self._optimizer.step()
        self._optimizer.zero_grad()

    def get_state(self) -> tuple[StateDict, dict[str, Any]]:
        """Return AdamW's tensors as `<parameter index>.<name>`, and the scaler's state dict."""
        parameter_states = self._optimizer.state_dict()["state"].items()
        tensors = {
            f"{index}.{name}": tensor.cpu()
            for index, state in parameter_states
            for name, tensor in state.items()
        }
        return tensors, self._scaler.state_dict() if self._scaler else {}

    def load_state(self, tensors: StateDict, scaler_state: Mapping[str, Any]) -> None:
        """Restore the state that `get_state` returned."""
        parameter_states: dict[int, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            index, name = key.split(".")
            parameter_states.setdefault(int(index), {})[name] = tensor
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": parameter_states})
        if self._scaler and scaler_state:
            self._scaler.load_state_dict(dict(scaler_state))
