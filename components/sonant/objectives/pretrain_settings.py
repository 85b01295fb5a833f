"""Settings of pretraining."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from sonant.augment.settings import AugmentSettings
from sonant.training.settings import LoopSettings
from sonant.utils.settings import Settings, UnitFraction


class ConvDecoderSettings(Settings):
    layers: PositiveInt = 4
    """Number of convolution layers."""
    width: PositiveInt | None = None
    """Channel count, a multiple of `groups`. Unset: half of the encoder width."""
    kernel_frames: PositiveInt = 7
    """Kernel size."""
    groups: PositiveInt = 16
    """Number of groups in each grouped convolution."""


class ClusterSettings(Settings):
    weight: NonNegativeFloat = 0
    """Weight of the cross-entropy on the k-means targets of masked frames; 0 disables it."""
    classes: int = Field(256, ge=2)
    """Number of k-means clusters."""
    unmasked_weight: NonNegativeFloat = 0
    """Loss weight of unmasked frames, relative to masked frames."""


class PretrainSettings(LoopSettings):
    crop_s: float = Field(10, ge=1)
    """Longer utterances are randomly cropped to this duration."""
    augment: AugmentSettings | None = None
    """As `finetune.augment`. The teacher's input gets only the speed perturbation and time warping."""
    mask: Literal["span", "block", "inverse_block"] = "span"
    """`span` as in data2vec 1, `block` as in 2.0; `inverse_block` samples the unmasked blocks."""
    mask_probability: float = Field(0.65, gt=0, le=1)
    """For blocks, the masked fraction. Spans overlap, so 0.65 masks about half of the frames."""
    mask_frames: PositiveInt = 5
    """Length of a span or block, in encoder frames."""
    masks: PositiveInt = 1
    """Multi-mask training: differently masked student inputs per teacher forward pass."""
    channel_mask_probability: UnitFraction = 0
    """As `mask_probability`, for spans of channels."""
    channel_mask_width: PositiveInt = 16
    """Channels per masked span."""
    skip_masked: bool = False
    """The student encodes only unmasked frames, and a convolutional decoder predicts the masked ones."""
    decoder: ConvDecoderSettings = ConvDecoderSettings()
    teacher: str | None = Field(None, min_length=1)
    """A frozen checkpoint, named as in `encoder.start`, that replaces the EMA teacher."""
    teacher_depth: float = Field(0.75, gt=0, le=1)
    """Fraction of the layers of `teacher` that is run, from the input side."""
    target_layers: PositiveInt = 8
    """Number of top teacher layers averaged into the target, capped at its depth. Unset with `teacher`: 1."""
    teacher_decay: tuple[UnitFraction, UnitFraction] = (0.99, 0.999)
    """EMA decay of the teacher at the first step, and from `teacher_ramp_share` on."""
    teacher_ramp_share: float = Field(0.3, gt=0, le=1)
    """Fraction of the steps over which the EMA decay is annealed."""
    regression_weight: NonNegativeFloat = 1
    """Weight of the regression loss; 0 disables it and the EMA teacher. With `teacher`, 0 means 1."""
    unmasked_weight: NonNegativeFloat = 0
    """Regression loss weight of unmasked frames, relative to masked frames. Unset with `teacher`: 1."""
    smooth_l1_beta: NonNegativeFloat = 0
    """Beta of the smooth L1 regression loss; 0 selects mean squared error."""
    clusters: ClusterSettings = ClusterSettings()
    snapshots: NonNegativeInt = 2
    """Encoder snapshots for the probe stage, besides the initial one. 0 skips that stage."""

    @property
    def active_teacher(self) -> str | None:
        """`teacher`, unless pretraining is skipped."""
        return self.teacher if self.steps else None

    @model_validator(mode="before")
    @classmethod
    def _apply_teacher_defaults(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and values.get("teacher")):
            return values
        # Recipes that use k-means targets alone set this weight to 0, which would ignore the teacher.
        weight = {"regression_weight": 1} if values.get("regression_weight") == 0 else {}
        return {"target_layers": 1, "unmasked_weight": 1} | values | weight

    @model_validator(mode="after")
    def _check_loss_weights(self) -> Self:
        if not (self.regression_weight or self.clusters.weight):
            raise ValueError("regression_weight and clusters.weight are both 0; set one above 0")
        return self
