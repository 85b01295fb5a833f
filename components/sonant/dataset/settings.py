"""Settings of the label stage."""

from pathlib import Path
from typing import Self

from pydantic import model_validator

from sonant.g2p.settings import G2PSettings
from sonant.text.settings import PhoneSettings, TextSettings, TokenSettings
from sonant.utils.settings import Settings


class LabelSettings(Settings):
    text: TextSettings = TextSettings()
    """Text normalisation."""
    tokens: TokenSettings = TokenSettings()
    """The transcript vocabulary."""
    targets: TokenSettings = TokenSettings()
    """The decoder's vocabulary, if the corpus has translations."""
    g2p: G2PSettings = G2PSettings()
    """Grapheme-to-phoneme conversion."""
    phones: PhoneSettings = PhoneSettings()
    """The phoneme vocabulary."""

    @model_validator(mode="after")
    def _check_letter_tokens(self) -> Self:
        if "letters" in (self.g2p.ambiguous, self.g2p.unknown) and not self.phones.letters:
            raise ValueError("g2p.ambiguous or g2p.unknown is letters: set phones.letters to true")
        return self

    def list_files(self) -> list[Path]:
        """List every file that these settings reference, including those in the heteronym model directory."""
        paths = (self.tokens.file, self.targets.file, self.phones.file, self.g2p.lexicon)
        files = [path for path in paths if path]
        if self.g2p.heteronym_model:
            files += sorted(path for path in self.g2p.heteronym_model.rglob("*") if path.is_file())
        return files
