"""The fine-tuning task schedule."""

from itertools import accumulate
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from sonant.utils.settings import Settings

DataKind = Literal["paired", "text", "audio"]

TaskName = Literal[
    "speech_to_text",
    "speech_to_phonemes",
    "transcript_from_phonemes",
    "cross_attention",
    "distillation",
    "text_from_phonemes",
    "masked_speech",
    "speech_to_codes",
]

TaskWeights = dict[TaskName, float]


TASK_DATA_KINDS: dict[TaskName, DataKind] = {
    "speech_to_text": "paired",
    "speech_to_phonemes": "paired",
    "transcript_from_phonemes": "paired",
    "cross_attention": "paired",
    "distillation": "paired",
    "text_from_phonemes": "text",
    "masked_speech": "audio",
    "speech_to_codes": "audio",
}

TEXT_LAYER_TASKS = {"transcript_from_phonemes", "cross_attention", "distillation", "text_from_phonemes"}

DECODER_TASKS = {"distillation", "speech_to_codes"}

TEACHER_TASKS: dict[TaskName, set[TaskName]] = {
    "distillation": {"transcript_from_phonemes", "text_from_phonemes"},
    "masked_speech": {"speech_to_phonemes"},
}


class Task(Settings):
    weight: NonNegativeFloat = 1
    """Loss weight; 0 disables the task."""
    share: float = Field(1, ge=0, le=1)
    """Fraction of the phase's steps in which the task is active."""


class Phase(Settings):
    length: PositiveFloat = 1
    """Relative length: the steps are divided among the phases in proportion to it."""
    tasks: dict[TaskName, Task]
    """The tasks by name, as docs/training.md lists them."""

    @model_validator(mode="after")
    def _check_step_coverage(self) -> Self:
        if (total := sum(self._get_step_fractions().values())) < 1 - 1e-9:
            raise ValueError(
                f"the tasks cover only {total:.0%} of the phase's steps. Raise a task's share; tasks on the "
                "same kind of data (paired, text or audio) run in the same steps"
            )
        return self

    @property
    def enabled_tasks(self) -> dict[TaskName, Task]:
        return {name: task for name, task in self.tasks.items() if task.weight and task.share}

    def get_active_tasks(self, step: int) -> TaskWeights:
        """Data kinds occupy consecutive intervals modulo 1, so two kinds with `share` 0.5 alternate."""
        fractions = self._get_step_fractions()
        starts = dict(zip(fractions, accumulate(fractions.values(), initial=0.0), strict=False))
        position = int(f"{step:032b}"[::-1], 2) / 2**32  # van der Corput sequence, uniform in [0, 1)
        return {
            name: task.weight
            for name, task in self.enabled_tasks.items()
            if (position - starts[TASK_DATA_KINDS[name]] + 1e-12) % 1 < task.share
        }

    def _get_step_fractions(self) -> dict[DataKind, float]:
        fractions: dict[DataKind, float] = {}
        for name, task in self.enabled_tasks.items():
            fractions[TASK_DATA_KINDS[name]] = max(task.share, fractions.get(TASK_DATA_KINDS[name], 0))
        return fractions


def get_active_tasks(phases: tuple[Phase, ...], step: int, steps: int) -> TaskWeights:
    """The weights of the tasks that are active at `step`, which is 1-based."""
    ends = list(accumulate(phase.length for phase in phases))
    return phases[sum(end <= (step - 0.5) / steps * ends[-1] for end in ends[:-1])].get_active_tasks(step)
