"""Settings of fine-tuning and of self-training."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from sonant.augment.settings import AugmentSettings
from sonant.models.settings import HeadSettings
from sonant.objectives.phases import DECODER_TASKS, TEACHER_TASKS, TEXT_LAYER_TASKS, Phase, Task, TaskName
from sonant.training.settings import LoopSettings
from sonant.utils.settings import Settings, UnitFraction


class TextSettings(Settings):
    batch_s: PositiveFloat | None = None
    """Text per step, in seconds of equivalent speech. Unset: `finetune.batch_s`."""
    masked_share: UnitFraction = 0.1
    """Probability of masking each phoneme."""
    replaced_share: UnitFraction = 0.1
    """Probability of replacing each phoneme with a random one."""
    anchor: Literal["speech", "text"] = "speech"
    """The branch whose hidden states `cross_attention` reconstructs."""


class FinetuneSettings(LoopSettings):
    steps: PositiveInt | Literal["auto"] = "auto"
    """Optimizer steps. `auto` scales with the square root of the hours of transcribed audio."""
    family_defaults: bool = False
    """Unset optimizer, batch, validation and `augment` keys take values that suit `encoder.start`."""
    lora_rank: NonNegativeInt = 0
    """Above 0, the unfrozen pretrained layers train LoRA adapters of this rank. Unset with Whisper: 32."""
    lora_merge_scale: float = Field(1, gt=0, le=1)
    """Multiplier of the adapters when they are merged; lower forgets less. Unset with Whisper: 0.5."""
    heads: HeadSettings = HeadSettings()
    phases: tuple[Phase, ...] = ()
    """The task schedule. Empty: one phase of `speech_to_text` and `speech_to_phonemes`."""
    phone_weight: NonNegativeFloat = 1
    """Loss weight of `speech_to_phonemes` when `phases` is empty."""
    decoder_weight: NonNegativeFloat = 1
    """Weight of the decoder's cross-entropy relative to CTC, in each task that predicts text."""
    consistency_weight: NonNegativeFloat = 0
    """Weight of the CR-CTC consistency loss between two masked views of each utterance; 0 disables it."""
    text: TextSettings = TextSettings()
    validations: PositiveInt = 20
    """Number of evenly spaced evaluations on dev."""
    average_best: PositiveInt = 5
    """Maximum number of best checkpoints to average; the number is selected on dev."""
    augment: AugmentSettings = AugmentSettings()

    @property
    def effective_phases(self) -> tuple[Phase, ...]:
        phone_task = Task(weight=self.phone_weight)
        default = Phase(tasks={"speech_to_text": Task(), "speech_to_phonemes": phone_task})
        return self.phases or (default,)

    @property
    def tasks(self) -> set[TaskName]:
        return {name for phase in self.effective_phases for name in phase.enabled_tasks}

    @model_validator(mode="after")
    def _check_task_requirements(self) -> Self:
        if self.phases and self.phone_weight != 1:
            raise ValueError("set the weight of speech_to_phonemes in phases, not in phone_weight")
        if "speech_to_text" not in self.tasks:
            raise ValueError("no phase has speech_to_text, so the model would not learn to recognise speech")
        if (names := self.tasks & TEXT_LAYER_TASKS) and not self.heads.text_layers:
            raise ValueError(f"{min(names)} needs heads.text_layers above 0")
        if (names := self.tasks & DECODER_TASKS) and not self.heads.decoder.layers:
            raise ValueError(f"{min(names)} needs heads.decoder.layers above 0")
        if not self.heads.bypass and not (self.heads.text_layers and "speech_to_phonemes" in self.tasks):
            raise ValueError("heads.bypass=false needs heads.text_layers and speech_to_phonemes")
        for name, teachers in TEACHER_TASKS.items():
            if name in self.tasks and not self.tasks & teachers:
                raise ValueError(f"{name} needs the teacher task {' or '.join(sorted(teachers))}")
        return self


class SelftrainSettings(Settings):
    """Other settings are inherited from `finetune`, and a continued student's tasks from its last phase."""

    steps: NonNegativeInt | Literal["auto"] = 0
    """Steps per student; 0 skips the stage. `auto`: as in `finetune`, or skipped without suitable audio."""
    rounds: PositiveInt = 1
    """Number of rounds. Each round after the first relabels the audio with the previous student."""
    student: Literal["continued", "fresh"] = "continued"
    """Each round continues from the previous model, or starts from the encoder as `finetune` does."""
    relabel: Literal["all", "halves"] = "all"
    """`halves`: each half of the audio is relabelled by an extra student that trained on the other half."""
    teacher_decay: UnitFraction = 0
    """Above 0, a moving average of the continued students relabels; the weight of its previous value."""
    keep_share: float = Field(0.7, gt=0, le=1)
    """Fraction of pseudo-labelled words to keep, by confidence. The others become CTC wildcards."""
    transcribed_share: float = Field(0.2, gt=0, lt=1)
    """Transcribed audio is oversampled to about this fraction of the training audio."""
    batch_s: PositiveFloat = 40
    """Seconds of audio per step. Unset for a fresh student or with `steps: auto`: that of `finetune`."""
    learning_rate: PositiveFloat = 2e-3
    """Peak learning rate. Unset, for a fresh student or with `family_defaults`: that of `finetune`."""
    consistency_weight: NonNegativeFloat = 0
    """As in `finetune`."""

    @model_validator(mode="after")
    def _check_moving_average(self) -> Self:
        if self.teacher_decay and (self.student, self.relabel) != ("continued", "all"):
            raise ValueError("teacher_decay needs student: continued and relabel: all")
        return self

    def to_finetune_settings(self, finetune: FinetuneSettings, is_fresh: bool) -> FinetuneSettings:
        is_inherited = {
            "steps": False,
            "batch_s": is_fresh or self.steps == "auto",
            "learning_rate": is_fresh or finetune.family_defaults,
            "consistency_weight": is_fresh,
        }
        names = {name for name, flag in is_inherited.items() if not flag or name in self.model_fields_set}
        schedule = {} if is_fresh else {"phases": finetune.phases[-1:], "freeze_steps": 0}
        return finetune.model_copy(update=self.model_dump(include=names) | schedule)
