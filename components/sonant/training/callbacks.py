"""Hooks of the training loop that do not affect the gradient: validation, checks and snapshots."""

from pathlib import Path

from torch import Tensor

from sonant.models.encoder import Encoder
from sonant.models.serialization import save_encoder


class Callback:
    def state_dict(self) -> dict[str, Tensor]:
        """The tensors to store in checkpoints. Resuming restores them in place."""
        return {}

    def on_train_begin(self, step: int) -> None:
        """Called on every rank. `step` is above 0 if training resumes."""

    def reads_parameters(self, step: int, steps: int) -> bool:
        """Whether `on_step_end` uses the network at `step`. Under FSDP, that gathers all its weights."""
        return True

    def on_step_end(self, step: int, steps: int, metrics: dict[str, float]) -> dict[str, float]:
        """Called on every rank after each step. `metrics` is empty except on logging steps.

        Returns additional metrics to log, or raises `TrainingError` to abort.
        """
        return {}

    def should_checkpoint(self) -> bool:
        """Whether the current parameters are valid to checkpoint. Called on the main process only."""
        return True


class EncoderSnapshotCallback(Callback):
    """Saves the initial encoder, and `count` more at equal intervals, as `directory/step-N`."""

    def __init__(self, encoder: Encoder, directory: Path, count: int) -> None:
        self.encoder, self.directory, self.count = encoder, directory, count

    def on_train_begin(self, step: int) -> None:
        if step == 0:
            save_encoder(self.encoder, self.directory / "step-0")

    def reads_parameters(self, step: int, steps: int) -> bool:
        return is_interval_step(step, steps, self.count)

    def on_step_end(self, step: int, steps: int, metrics: dict[str, float]) -> dict[str, float]:
        if self.reads_parameters(step, steps):
            save_encoder(self.encoder, self.directory / f"step-{step}")
        return {}


def is_interval_step(step: int, steps: int, interval_count: int) -> bool:
    """Whether `step` ends one of `interval_count` equal intervals of `steps`. The last step does."""
    return step * interval_count // steps > (step - 1) * interval_count // steps
