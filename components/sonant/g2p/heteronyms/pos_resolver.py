"""The `pos` resolver: selects a pronunciation by NLTK's part-of-speech tag, as in g2p_en."""

import re
from collections.abc import Sequence
from functools import cache

import numpy as np
from nltk.tag import PerceptronTagger

from sonant.errors import SonantError
from sonant.g2p.heteronyms.base import Resolver
from sonant.g2p.heteronyms.features import WINDOW, Occurrence, tokenize
from sonant.g2p.heteronyms.pronunciations import Pronunciation, PronunciationTable

RARE_PRIOR_PERCENT = 1  # Tagging errors are more frequent than pronunciations this rare.


@cache
def load_tagger() -> PerceptronTagger:
    try:
        return PerceptronTagger()
    except LookupError as error:
        raise SonantError(
            "NLTK's tagger data is not installed. Install it with "
            "`python -m nltk.downloader averaged_perceptron_tagger_eng`, or set NLTK_DATA to its directory. "
            "The builtin heteronym resolver needs no download."
        ) from error


def tag_tokens(tokens: Sequence[str]) -> list[str]:
    """Returns a Penn Treebank tag for each token."""
    if "".join(tokens).isupper():  # The tagger labels every uppercase word as a proper noun.
        tokens = ["I" if token == "I" else token.lower() for token in tokens]
    # Its vocabulary has "did" and "n't", but not "didn't".
    return [tag for _, tag in load_tagger().tag([re.sub(r"(?<=.)n't$", "", token) for token in tokens])]


class PosResolver(Resolver):
    def __init__(self, pronunciations: PronunciationTable) -> None:
        super().__init__(pronunciations)
        load_tagger()

    def compute_scores(self, candidates: np.ndarray, occurrences: Sequence[Occurrence]) -> np.ndarray:
        pairs = zip(candidates, map(_tag_occurrence, occurrences), strict=True)
        return np.array(
            [[_score_tag_match(self.pronunciations.all[index], tag) for index in ids] for ids, tag in pairs]
        )


def _tag_occurrence(occurrence: Occurrence) -> str:
    # The tagger was trained on Treebank tokens, which split off "n't".
    before = tokenize(re.sub("(?i)(?=n['’]t)", " ", occurrence.before))[-WINDOW:]
    after = tokenize(occurrence.after)[:2]
    return tag_tokens([*before, occurrence.text, *after])[len(before)]


def _score_tag_match(pronunciation: Pronunciation, tag: str) -> int:
    """One point for an exact tag match, and one for agreement on verb versus non-verb."""
    if pronunciation.prior_percent <= RARE_PRIOR_PERCENT:
        return -1
    return (tag in pronunciation.tags) + any(
        allowed.startswith("V") == tag.startswith("V") for allowed in pronunciation.tags
    )
