"""Text normalisation and tokenizer settings, in the `label` section of the params."""

from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import Field, field_validator

from sonant.utils.settings import Settings

Cleaner = Literal["numbers", "abbreviations", "accents", "case", "punctuation"]

SpecialToken = Literal["blank", "pad", "unknown"]


class TextSettings(Settings):
    cleaners: tuple[Cleaner, ...] = get_args(Cleaner)
    """Normalisation steps: expand numbers and abbreviations, strip accents, lowercase, drop punctuation."""
    symbols: tuple[Annotated[str, Field(pattern=r"^\S+$")], ...] = ()
    """Non-linguistic symbols that are never split, in addition to the forms `[noise]` and `<laugh>`."""


class VocabularySettings(Settings):
    specials: tuple[SpecialToken, ...] = ("blank", "unknown")
    """Special tokens in id order; pad is optional."""
    specials_at: Literal["first", "last"] = "first"
    """Whether the special tokens take the first ids or the last."""

    @field_validator("specials")
    @classmethod
    def _validate_specials(cls, specials: tuple[SpecialToken, ...]) -> tuple[SpecialToken, ...]:
        if sorted(specials) not in (["blank", "unknown"], ["blank", "pad", "unknown"]):
            raise ValueError("must list blank and unknown once each, and pad at most once")
        return specials


class TokenSettings(VocabularySettings):
    kind: Literal["char", "word", "bpe", "unigram"] = "bpe"
    """The recogniser's output units."""
    size: int | None = Field(default=None, ge=1, le=1_000_000)
    """Maximum vocabulary size; every character is kept. Unset: 500 for bpe and unigram, no limit for word."""
    file: Path | None = None
    """A custom SentencePiece model, token list or fairseq dictionary; overrides kind and size."""


class PhoneSettings(VocabularySettings):
    stress: bool = False
    """Keep stress marks, so that AH0 and AH1 are two phones. Mandarin tones are always kept."""
    punctuation: bool = False
    """Keep punctuation marks as tokens."""
    word_boundaries: bool = False
    """Insert `|` between words."""
    pad_with_spaces: bool = False
    """Insert `|` before the first word and after the last."""
    silence: bool = False
    """Start and end each label with `<sil>`."""
    letters: bool = False
    """Add tokens for a to z and the apostrophe, for words that fall back to letters."""
    file: Path | None = None
    """A phone list that replaces the inventory derived from the corpus."""
