"""The training loop, with periodic validation, checkpointing and early stopping."""

import contextlib
import logging
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

import msgspec

from ..core.errors import CopywardError
from ..core.storage.files import ensure_writable
from .checkpoint import TrainingHistory, load_checkpoint, save_checkpoint
from .methods.base import BaseTrainer
from .modeling.lora import StateDict, has_nonzero_update
from .tensorboard_logger import TensorBoardLogger
from .validation import ValidationMetrics, ValidationSet, Validator, compute_validation_metrics

logger = logging.getLogger(__name__)

_VALIDATION_INTERVAL = 5
# Early stopping needs these means over the last `_CONVERGENCE_WINDOW` iterations.
_CONVERGENCE_THRESHOLDS = {"far_share": 0.95, "reward": 0.8}
_CONVERGENCE_WINDOW = 3


class TrainingLoop:
    """Runs a trainer, resuming from the checkpoint in `run_directory` if there is one."""

    def __init__(
        self,
        trainer: BaseTrainer,
        validator: Validator,
        baseline: ValidationSet,
        run_directory: Path,
    ) -> None:
        self._trainer = trainer
        self._validator = validator
        self._baseline = baseline
        self._run_directory = run_directory
        self._checkpoint_path = run_directory / "progress.state"
        self._best_weights: StateDict = {}
        self.best_validation_set: ValidationSet | None = None
        """Samples of the best weights. None if those weights were loaded from a checkpoint."""
        self.history = TrainingHistory()
        if self._checkpoint_path.exists():
            ensure_writable(run_directory)
            self.history, state_dicts = load_checkpoint(self._checkpoint_path)
            self._best_weights = state_dicts.get("best", {})
            trainer.adapter.load_weights(state_dicts["lora"])
            trainer.optimizer.load_state(state_dicts.get("adam", {}), self.history.scaler)
            logger.debug(
                "Resuming from %s after iteration %d",
                self._checkpoint_path,
                len(self.history.iterations),
            )

    def run_iterations(
        self, on_iteration_start: Callable[[], None], on_iteration_end: Callable[[], None]
    ) -> None:
        """Train until early stopping or `options.iterations`, then load the best weights.

        The best weights have the lowest `close_share` among the validations with acceptable prompt
        alignment.

        Raises:
            CopywardError: No validation had acceptable prompt alignment, the weights did not
                change, or a value was NaN or Inf.
        """
        history, max_iterations = self.history, self._trainer.options.iterations
        with contextlib.closing(TensorBoardLogger(self._run_directory)) as tensorboard:
            while len(history.iterations) < max_iterations and not self._should_stop_early():
                start_time = time.monotonic()
                on_iteration_start()
                history.iterations.append(self._run_iteration(max_iterations))
                on_iteration_end()
                completed_count, metrics = len(history.iterations), dict(history.iterations[-1])
                if completed_count % _VALIDATION_INTERVAL == 0 or completed_count == max_iterations:
                    validation_metrics = msgspec.structs.asdict(
                        self._validate_weights(completed_count)
                    )
                    metrics |= {
                        f"test/{name}": value
                        for name, value in validation_metrics.items()
                        if name != "iteration"
                    }
                history.seconds += time.monotonic() - start_time
                if self._trainer.accelerator.is_main_process:
                    tensorboard.log_metrics(metrics, completed_count)
                logger.debug("Finished iteration %d: %s", completed_count, metrics)
                self._save_checkpoint()
        if not self._best_weights:
            raise CopywardError(
                "Training made the model stop following its prompts, so no LoRA was written. "
                "Lower `learning_rate`, `distance` or `protected_share`, or raise `kl_weight`."
            )
        self._trainer.adapter.load_weights(self._best_weights)

    def _should_stop_early(self) -> bool:
        """Return whether training has converged, or lost prompt alignment twice in a row."""
        validations, iterations = self.history.checks, self.history.iterations
        if not validations or validations[-1].iteration != len(iterations):
            return False
        latest, previous = validations[-1], validations[-2] if len(validations) > 1 else None
        if not latest.has_acceptable_alignment:
            return bool(previous and not previous.has_acceptable_alignment)
        has_converged = all(
            fmean(metrics[name] for metrics in iterations[-_CONVERGENCE_WINDOW:]) >= threshold
            for name, threshold in _CONVERGENCE_THRESHOLDS.items()
        )
        has_stalled = bool(previous and previous.close_share <= latest.close_share)
        is_clear = not latest.close_share and all(
            metrics["far_share"] == 1 for metrics in iterations[-_CONVERGENCE_WINDOW:]
        )
        return has_converged and (has_stalled or is_clear)

    def _run_iteration(self, max_iterations: int) -> dict[str, float]:
        """Run one iteration, update the curriculum, and return the training metrics."""
        trainer, history, completed_count = (
            self._trainer,
            self.history,
            len(self.history.iterations),
        )
        options, curriculum = trainer.options, history.curriculum
        rng, guidance_scale = (
            random.Random(f"{options.seed} {completed_count}"),
            curriculum.guidance,
        )
        updates = curriculum.sample_updates(
            trainer.config, self._validator.prompts, options.protected_share, rng
        )
        label = "Training"
        if completed_count:
            remaining_seconds = (
                history.seconds / completed_count * (max_iterations - completed_count)
            )
            label += f", at most {format_duration(remaining_seconds)} left"
        check_cancelled = partial(self._validator.progress, label, completed_count, max_iterations)
        metrics, is_far = trainer.run_iteration(updates, check_cancelled)
        curriculum.update_guidance(is_far, options.cfg)
        return metrics | {"guidance": trainer.config.guidance_scale or guidance_scale}

    def _validate_weights(self, iteration: int) -> ValidationMetrics:
        """Validate the current weights, and record them if they are the best so far."""
        weights = self._trainer.adapter.copy_weights()
        if not has_nonzero_update(weights):
            raise CopywardError(
                "The LoRA weights are still zero: no image was rewarded above another. If all "
                "images are far enough already, raise `distance` (now "
                f"{self._trainer.options.distance}); otherwise set `precision` to fp32."
            )
        validation_set = self._validator.run_validation("Generating test images")
        validation_metrics = compute_validation_metrics(
            self._baseline, validation_set, self._trainer.reward_normalizer, iteration
        )
        best_metrics = self.history.best
        self.history.checks.append(validation_metrics)
        if validation_metrics.has_acceptable_alignment and (
            best_metrics is None or validation_metrics.close_share <= best_metrics.close_share
        ):
            self.history.best, self._best_weights, self.best_validation_set = (
                validation_metrics,
                weights,
                validation_set,
            )
        return validation_metrics

    def _save_checkpoint(self) -> None:
        optimizer_state, self.history.scaler = self._trainer.optimizer.get_state()
        state_dicts = {
            "lora": self._trainer.adapter.copy_weights(),
            "adam": optimizer_state,
            "best": self._best_weights,
        }
        if self._trainer.accelerator.is_main_process:
            save_checkpoint(self._checkpoint_path, self.history, state_dicts)


def format_duration(seconds: float) -> str:
    """Return a duration such as "1 h 5 min", rounded to at least one minute."""
    minutes = max(round(seconds / 60), 1)
    return f"{minutes // 60} h {minutes % 60} min" if minutes >= 60 else f"{minutes} min"
