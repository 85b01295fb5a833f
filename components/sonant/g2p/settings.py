"""Settings of grapheme-to-phoneme conversion."""

from pathlib import Path
from typing import Literal

from sonant.utils.settings import Settings


class G2PSettings(Settings):
    lexicon: Path | None = None
    """A pronunciation lexicon in CMUdict or Kaldi format. It overrides every other source."""
    heteronyms: Literal["builtin", "contextual", "pos", "off"] = "builtin"
    """The resolver for heteronyms such as "read"; off uses the first dictionary pronunciation."""
    heteronym_model: Path | None = None
    """A model directory from `sonant heteronyms train`, used instead of the bundled model."""
    ambiguous: Literal["resolve", "letters"] = "resolve"
    """For English words with several pronunciations: select one, or fall back to letters."""
    unknown: Literal["guess", "letters"] = "guess"
    """For out-of-vocabulary English words: predict phones with a neural model, or fall back to letters."""
