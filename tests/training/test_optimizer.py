"""Tests of the optimizer step, loss scaling and the isolation of accelerate's global state."""

import math
from types import SimpleNamespace

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState, PartialState

from copyward.core.errors import CopywardError
from copyward.core.options import TrainOptions
from copyward.training.distributed import open_accelerator
from copyward.training.modeling.optimizer import LoRAOptimizer

FP16, FP32 = TrainOptions(precision="fp16"), TrainOptions(precision="fp32")


def create_optimizer(accelerator):
    weight = torch.zeros(1, device=accelerator.device, requires_grad=True)
    return weight, LoRAOptimizer(SimpleNamespace(parameters=[weight]), 0.1, accelerator)


def run_step(weight, optimizer, *gradients):
    for gradient in gradients:
        optimizer.accumulate_gradients(gradient * weight.sum())
    optimizer.step()


def copy_global_state():
    return [dict(cls._shared_state) for cls in (PartialState, AcceleratorState, GradientState)]


@pytest.mark.parametrize("options", [FP16, FP32], ids=["fp16", "fp32"])
@pytest.mark.parametrize(("gradients", "expected"), [((), 0), ((0.1, 0.2), 0.3), ((3, 4), 1)])
def test_step_sums_and_clips_gradients(monkeypatch, options, gradients, expected):
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")  # must be ignored
    with open_accelerator(options) as accelerator:
        weight, optimizer = create_optimizer(accelerator)
        run_step(weight, optimizer, *gradients)
        assert optimizer.get_state()[0]["0.exp_avg"].item() == pytest.approx(expected / 2)
        assert weight.item() == pytest.approx(-0.1 if gradients else 0)


def test_fp16_overflow_skips_steps_until_scale_is_one():
    with open_accelerator(FP16) as accelerator:
        weight, optimizer = create_optimizer(accelerator)
        for _ in range(12):
            run_step(weight, optimizer, math.inf)
        assert (weight.item(), optimizer.get_state()[1]["scale"]) == (0, 1)
        with pytest.raises(CopywardError, match="NaN or Inf"):
            run_step(weight, optimizer, math.inf)


@pytest.mark.parametrize(("scaler_state", "expected"), [({"scale": 8.0}, 8), ({}, 4096)])
def test_fp16_loss_scale_resumes(scaler_state, expected):
    with open_accelerator(FP16) as accelerator:
        _, optimizer = create_optimizer(accelerator)
        optimizer.load_state({}, scaler_state and optimizer.get_state()[1] | scaler_state)
        assert optimizer.get_state()[1]["scale"] == expected


def test_failed_run_restores_global_state():
    expected = copy_global_state()
    with pytest.raises(ZeroDivisionError), open_accelerator(FP16):
        raise ZeroDivisionError
    assert copy_global_state() == expected


def test_nested_run_keeps_outer_state():
    with open_accelerator(FP16) as outer:
        expected = copy_global_state()
        with open_accelerator(FP32) as inner:
            assert (inner.scaler, inner.mixed_precision) == (None, "no")
        assert copy_global_state() == expected
        assert outer.num_processes == 1
