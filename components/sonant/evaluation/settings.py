"""Settings of the evaluate and tune stages and of the promotion gate."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator

from sonant.corpus.settings import Source
from sonant.decoding.settings import MAX_BEAM_SIZE, DecodingMethod, DecodingSettings, Score, Weight
from sonant.utils.settings import Settings


class EvaluateSettings(Settings):
    check_transcripts_h: float | None = Field(None, ge=0)
    """Hours of training audio to check for label errors. Unset: a budget based on model size and device."""
    general_test: Source | None = None
    """A general-domain corpus, with the keys of `ingest.sources[]`, that shows what adaptation forgot."""
    compare_champion: bool = True
    """Compare with the champion in the report. The promotion gate reuses those hypotheses."""
    audio: bool = True
    """Embed audio in the report. Disable it if MLflow users must not have access to the recordings."""


class PromoteSettings(Settings):
    automatic: bool = True
    """Whether `sonant run` and scheduled runs end with `sonant promote`."""
    test: Source | None = None
    """A corpus to compare the models on, with the keys of `ingest.sources[]`. Unset: the test split."""
    confidence: float = Field(0.95, ge=0, lt=1)
    """Fraction of bootstrap resamples in which the challenger must beat the champion; 0 skips this test."""
    compare_start: bool = True
    """Refuse a model that makes more word errors than its `encoder.start`, if that can transcribe."""
    max_wer: NonNegativeFloat | None = None
    """Maximum WER of a promoted model, in percent. Unset or `null`: 50, or 80 for translations."""
    max_cer: NonNegativeFloat | None = None
    """Maximum CER, in percent."""
    max_real_time_factor: PositiveFloat | None = None
    """Maximum decoding time per second of audio, on one machine."""
    max_size_mb: PositiveFloat | None = None
    """Maximum size of the model directory."""

    @field_validator("confidence")
    @classmethod
    def _validate_confidence(cls, confidence: float) -> float:
        if 0 < confidence <= 0.5:
            raise ValueError("must be above 0.5, or 0 to skip the comparison with the champion")
        return confidence


class TuneSettings(Settings):
    method: Literal["auto", DecodingMethod] = "auto"
    """Decoding method. `auto` is greedy unless another is significantly better on dev; beam for Whisper."""
    margin: NonNegativeFloat = 2
    """Standard errors by which a slower method must improve dev WER for `auto`; at least 2 apply."""
    beam: int = Field(128, ge=1, le=MAX_BEAM_SIZE)
    """Beam size. Decoding time is proportional to it."""
    trials: int = Field(22, ge=2)
    """Maximum number of weight combinations to evaluate for beam search."""
    dev_s: PositiveFloat = 1800
    """Maximum duration of dev audio to tune on; a larger set is subsampled."""
    phrase_bonus: Weight | None = None
    """Bonus per matched phrase character. Unset: from 1.5 down to 0.5, as dev WER rises."""
    lm_weight: Weight | None = None
    """Weight of the language model. Unset, like each key below: tuned on dev."""
    word_bonus: Score | None = None
    """Score added per word."""
    unknown_penalty: Weight | None = None
    """Subtracted from the LM log probability of OOV words."""
    blank_penalty: Score | None = None
    """Score subtracted per blank frame."""
    prior_weight: Weight | None = None
    """Weight of the subtracted token log prior."""
    phone_weight: Weight | None = None
    """Weight of the phoneme head's score."""
    phone_par: Weight | None = None
    """Fraction of the unconstrained phoneme score that is subtracted as a baseline."""
    attention_weight: Weight | None = None
    """Weight of the attention decoder in rescoring."""

    @property
    def fixed_weights(self) -> dict[str, float]:
        """The weights of `decoding.json` that are set here, and so not tuned."""
        names = DecodingSettings.model_fields.keys() - {"method", "beam"}
        return self.model_dump(include=names, exclude_none=True)
