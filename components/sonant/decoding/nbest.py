"""N-best lists, and consensus decoding that minimises expected word errors by voting."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from sonant.decoding.results import Transcript


class NBestList(NamedTuple):
    """Distinct hypotheses for one utterance, in descending order of probability."""

    words: list[tuple[str, ...]]
    paths: np.ndarray
    """[hypotheses, frames] CTC alignments."""
    weights: np.ndarray
    """Unnormalised probabilities."""

    def rerank(self, scores: np.ndarray) -> "NBestList":
        """Add `scores` to the log weights of the top `len(scores)` hypotheses, and drop the rest."""
        weights = self.weights[: len(scores)] * np.exp(scores - scores.max())
        order = np.argsort(-weights, kind="stable")
        return NBestList([self.words[index] for index in order], self.paths[order], weights[order])


def decode_consensus(best: Transcript, nbest: NBestList) -> Transcript:
    """Keep, substitute or delete each word of `best`. A word's confidence is its fraction of the votes."""
    words = [word.word for word in best.words]
    word_votes = [defaultdict(float, {word: 1.0}) for word in words]
    posteriors = (nbest.weights / nbest.weights.sum()).tolist()
    for hypothesis, posterior in zip(nbest.words, posteriors, strict=True):
        for edit in Levenshtein.editops(words, hypothesis):
            if edit.tag != "insert":
                votes = word_votes[edit.src_pos]
                votes[words[edit.src_pos]] -= posterior
                votes[hypothesis[edit.dest_pos] if edit.tag == "replace" else ""] += posterior
    for votes in word_votes:  # deletion needs a majority, since a rare word has many spellings
        if votes.get("", 0) <= 0.5:
            votes.pop("", None)
    winners = [max(votes, key=votes.__getitem__) for votes in word_votes]
    return Transcript.from_words(
        replace(word, word=winner, confidence=round(votes[winner], 3))
        for word, winner, votes in zip(best.words, winners, word_votes, strict=True)
        if winner
    )
