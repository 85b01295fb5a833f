"""The decoding method and weights that a model directory stores."""

from typing import Annotated, Literal

from pydantic import Field

from sonant.utils.settings import Settings

DecodingMethod = Literal["greedy", "beam", "rescore", "attention"]

MAX_BEAM_SIZE = 4096

Score = Annotated[float, Field(ge=-100, le=100)]

Weight = Annotated[float, Field(ge=0, le=100)]


class DecodingSettings(Settings):
    """The schema of `decoding.json`. Scores are natural logarithms."""

    format_version: Literal[1] = 1
    method: DecodingMethod = "greedy"
    language: str | None = None
    """The output language of a multilingual attention decoder."""
    beam: int = Field(128, ge=1, le=MAX_BEAM_SIZE)
    lm_weight: Weight = 0.75
    word_bonus: Score = 0.0
    unknown_penalty: Weight = 0.0
    """Subtracted from the LM log probability of OOV words."""
    blank_penalty: Score = 0.0
    prior_weight: Weight = 0.6
    """Weight of the subtracted token log prior (internal LM correction)."""
    phone_weight: Weight = 0.35
    """Weight of the phoneme head's score for each word's pronunciation."""
    phone_par: Weight = 0.7
    """Fraction of the unconstrained phoneme score that is subtracted from each word's as a baseline."""
    attention_weight: Weight = 0.4
    phrase_bonus: Weight = 1.5
    """Bonus per matched phrase character, for at most `MAX_CHARACTERS_PER_TOKEN` characters per token."""
    priors: tuple[Score, ...] = ()
    """The log of each token's mean posterior on dev."""
    phone_priors: tuple[Score, ...] = ()


DEFAULT_WHISPER_SETTINGS = DecodingSettings(method="beam")
