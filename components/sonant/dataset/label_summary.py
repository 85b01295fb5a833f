"""Label statistics for `summary.json`: pronunciation sources and vocabulary coverage."""

import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sonant.g2p.words import ARPABET, Phones, Source
from sonant.text.languages import split_words
from sonant.text.vocabulary import Tokenizer, Vocabulary

_MAX_LISTED = 50


@dataclass
class PronunciationCounts:
    """Occurrences of each (word, pronunciation, source)."""

    counts: Counter[tuple[str, Phones, Source]] = field(default_factory=Counter)
    unsupported_languages: list[str] = field(default_factory=list)

    def get_summary(self) -> dict[str, Any]:
        sources: Counter[str] = Counter()
        guessed, symbols, lexicon_phones, other_phones = [], [], set[str](), set(ARPABET)
        for (word, phones, source), count in self.counts.most_common():
            if source == "punctuation":
                symbols += [word] if unicodedata.category(word[0]).startswith("S") else []
                continue
            sources[source] += count
            (lexicon_phones if source == "lexicon" else other_phones).update(phones)
            if source in ("guess", "letters"):
                guessed.append({"word": word, "phones": " ".join(phones), "count": count})
        return {
            "shares": {
                name: round(100 * count / sources.total(), 2) for name, count in sources.most_common()
            },
            "guessed": guessed[:_MAX_LISTED],
            "unread_signs": symbols[:_MAX_LISTED],
            "lexicon_only_phones": sorted(lexicon_phones - other_phones),
            "languages_without": self.unsupported_languages,
        }


def compute_phone_coverage(labels: Sequence[str], phones: Vocabulary) -> dict[str, Any]:
    return {"size": len(phones), "uncovered": _find_oov_words(_count_words(labels), phones)}


def compute_token_coverage(texts: Sequence[str], vocabulary: Tokenizer) -> dict[str, Any]:
    """Report the out-of-vocabulary words and characters in `texts`."""
    counts, known = _count_words(texts), set[str]()
    words: Mapping[str, int] = {}
    if isinstance(vocabulary, Vocabulary):  # a byte-level tokenizer covers any text
        words = _find_oov_words(counts, vocabulary)
        known.update(*(vocabulary.decode([i]) for i in range(len(vocabulary)) if i != vocabulary.unknown_id))
    characters = {c for word in words if word != "<unk>" for c in word} - known
    return {
        "size": len(vocabulary),
        "uncovered_characters": sorted(characters),
        "uncovered_words": dict(list(words.items())[:_MAX_LISTED]),
        "uncovered_share": round(100 * sum(words.values()) / max(counts.total(), 1), 2),
    }


def _find_oov_words(counts: Counter[str], vocabulary: Vocabulary) -> Mapping[str, int]:
    return {word: n for word, n in counts.most_common() if vocabulary.unknown_id in vocabulary.encode(word)}


def _count_words(texts: Sequence[str]) -> Counter[str]:
    return Counter(word for text in texts for word in split_words(text))
