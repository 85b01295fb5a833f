"""Settings of the pseudo_label stage."""

from pydantic import Field, NonNegativeFloat

from sonant.utils.settings import Settings, UnitFraction

FINETUNED_TEACHER = "finetuned"


class PseudoLabelSettings(Settings):
    """The stage runs if `selftrain` does."""

    teachers: tuple[str, ...] = Field((FINETUNED_TEACHER,), min_length=1)
    """`finetuned`, Hugging Face names, directories or `models:/` URIs. The best on dev labels the audio."""
    min_confidence: UnitFraction = 0
    """Reject a segment whose calibrated confidence, the expected fraction of correct words, is lower."""
    confidence_quantile: UnitFraction = 0.05
    """Also reject a segment below this quantile of the teacher's confidences on dev; 0 disables it."""
    speaking_rate_margin: float = Field(2, ge=1)
    """Reject a segment whose characters per second are outside dev's range by more than this factor."""
    max_repeated_share: float = Field(0.5, gt=0, le=1)
    """Reject a segment in which a larger fraction of the word trigrams repeat an earlier one."""
    max_disagreement: NonNegativeFloat | None = None
    """If set, reject a segment on which the two best teachers differ in a larger fraction of the words."""
