"""The table of heteronym pronunciations (`readings.tsv`), with its IPA parsing."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sonant.errors import SonantError
from sonant.g2p.heteronyms.features import TAGS
from sonant.g2p.words import CONSONANTS, STRESSED_VOWELS
from sonant.utils.delimited import read_tsv

_COLUMNS = ("homograph", "wordid", "phones", "tags", "share")
_PHONES = frozenset([*CONSONANTS, *STRESSED_VOWELS])

_IPA_VOWELS = {
    "aɪ": "AY", "aʊ": "AW", "eɪ": "EY", "oʊ": "OW", "ɔɪ": "OY", "ɑ": "AA", "æ": "AE", "ə": "AH", "ʌ": "AH",
    "ɔ": "AO", "ɛ": "EH", "ɚ": "ER", "ɝ": "ER", "ɜ": "ER", "ɪ": "IH", "i": "IY", "ʊ": "UH", "u": "UW",
}  # fmt: skip
_IPA_CONSONANTS = {
    "tʃ": "CH", "ʧ": "CH", "dʒ": "JH", "ʤ": "JH", "ð": "DH", "ɡ": "G", "h": "HH", "j": "Y", "ŋ": "NG",
    "ɹ": "R", "ʃ": "SH", "θ": "TH", "ʒ": "ZH", **{letter: letter.upper() for letter in "bdfgklmnprstvwz"},
}  # fmt: skip
_IPA_STRESS = {"'": "1", "ˈ": "1", "ˌ": "2"}
_IPA_SYMBOL = re.compile(
    "|".join([*sorted(_IPA_VOWELS | _IPA_CONSONANTS, key=len, reverse=True), r"[^ː./\s\d]"])
)


class Pronunciation(NamedTuple):
    word: str
    label: str
    phones: tuple[str, ...]
    tags: tuple[str, ...] = ()  # The Penn Treebank tags of the word with this pronunciation.
    prior_percent: int = 50  # The `share` column; training examples override it.


class PronunciationTable:
    """A pronunciation's id is its row in a head's weights, and is stable when pronunciations are added."""

    def __init__(self, pronunciations: Iterable[Pronunciation] = ()) -> None:
        self.by_label = {pronunciation.label: pronunciation for pronunciation in pronunciations}
        self.all = list(self.by_label.values())
        self.ids = {label: index for index, label in enumerate(self.by_label)}
        self.by_word: dict[str, list[int]] = {}
        for index, pronunciation in enumerate(self.all):
            self.by_word.setdefault(pronunciation.word, []).append(index)

    def __len__(self) -> int:
        return len(self.all)

    def get_candidates(self, words: Sequence[str]) -> np.ndarray:
        """Returns [words, max candidates]: each word's pronunciation ids, padded by repeating the first."""
        return self._candidate_matrix[[self.by_word[word][0] for word in words]]

    @cached_property
    def _candidate_matrix(self) -> np.ndarray:
        max_count = max(map(len, self.by_word.values()))
        word_ids = [self.by_word[pronunciation.word] for pronunciation in self.all]
        return np.array([ids + ids[:1] * (max_count - len(ids)) for ids in word_ids])

    @cached_property
    def tag_matrix(self) -> np.ndarray:
        """[pronunciations, TAGS]: 1 for each allowed tag. A pronunciation without tags allows all."""
        return np.array([[tag in (entry.tags or TAGS) for tag in TAGS] for entry in self.all], np.float32)

    @cached_property
    def priors(self) -> np.ndarray:
        return np.array([pronunciation.prior_percent for pronunciation in self.all], np.float32)

    def merge_file(self, path: Path) -> "PronunciationTable":
        """Returns this table merged with a file in the format of WikipediaHomographData's wordids.tsv."""
        added = []
        for line_number, row in read_tsv(path, required=_COLUMNS[:2]):
            try:
                added.append(self._parse_row({name: cell.strip() for name, cell in row.items()}))
            except ValueError as error:
                raise SonantError(f"{path}:{line_number}: {error}") from error
        return PronunciationTable(self.all + added)

    def _parse_row(self, row: dict[str, str]) -> Pronunciation:
        word, label, prior_percent = row.get("homograph", "").lower(), row.get("wordid", ""), row.get("share")
        if not word or not label:
            raise ValueError("homograph and wordid must not be empty")
        # An existing label keeps its phones, since the conversion from IPA is approximate.
        base = self.by_label.get(label) or Pronunciation(
            word, label, convert_ipa_to_arpabet(row.get("pronunciation", ""))
        )
        if base.word != word:
            raise ValueError(f"{label} is already a label of {base.word!r}")
        phones = tuple(row.get("phones", "").upper().split()) or base.phones
        tags = tuple(row.get("tags", "").upper().split()) or base.tags
        if not phones or not _PHONES.issuperset(phones):
            raise ValueError(
                f"{label} needs phones (ARPAbet with stress) or a pronunciation (IPA), got {phones}"
            )
        if not set(tags) <= set(TAGS):
            raise ValueError(f"the tags of {label} must be among {' '.join(TAGS)}")
        if prior_percent and not (prior_percent.isdecimal() and 1 <= int(prior_percent) <= 100):
            raise ValueError(f"the share of {label} must be an integer from 1 to 100, got {prior_percent!r}")
        return Pronunciation(word, label, phones, tags, int(prior_percent or base.prior_percent))

    def save(self, path: Path) -> None:
        rows = [
            (word, label, " ".join(phones), " ".join(tags), str(prior_percent))
            for word, label, phones, tags, prior_percent in self.all
        ]
        path.write_text("".join("\t".join(row) + "\n" for row in [_COLUMNS, *rows]), encoding="utf-8")


def convert_ipa_to_arpabet(ipa: str) -> tuple[str, ...]:
    """Converts American English IPA. Unknown symbols pass through, for the caller to report."""
    phones, stress = [], "0"
    for symbol in _IPA_SYMBOL.findall(ipa):
        if symbol in _IPA_STRESS:
            stress = _IPA_STRESS[symbol]
        elif symbol in _IPA_VOWELS:
            phones.append(_IPA_VOWELS[symbol] + stress)
            stress = "0"
        else:
            phones.append(_IPA_CONSONANTS.get(symbol, symbol))
    return tuple(phones)
