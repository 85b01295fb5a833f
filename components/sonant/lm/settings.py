"""Settings of the `lm` stage."""

from pathlib import Path

from pydantic import Field

from sonant.utils.settings import Settings


class LanguageModelSettings(Settings):
    order: int = Field(3, ge=1, le=6)
    """The n-gram order."""
    file: Path | None = None
    """An ARPA file, optionally gzipped, to use instead of estimating an LM from the training text."""
    max_ngrams: int | None = Field(None, ge=1000, le=1_000_000_000)
    """Prunes the LM to this many n-grams, of 20 bytes each. Unset: 5,000,000, and no limit for `file`."""
    max_words: int = Field(200_000, ge=1)
    """Vocabulary limit of an estimated LM: the words of the transcripts, then the most frequent others."""
    formatting_epochs: int = Field(4, ge=0, le=100)
    """Epochs of the tagger that learns case and punctuation for readable output. 0 disables it."""
    formatting_encoder: bool = True
    """Fine-tunes a downloaded text encoder (133 MB) in that tagger, given 50,000 punctuated English words."""

    def list_files(self) -> list[Path]:
        return [self.file] if self.file else []
