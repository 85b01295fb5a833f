"""Formats normalised words as written text, such that normalising the result gives the same words."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from sonant.text.formatting.annotation import DEFAULT_MARKS, Punctuation
from sonant.text.formatting.english import TITLES, Rewrite, find_rewrites, requires_capital
from sonant.text.formatting.tagger import Tagger, get_script
from sonant.text.languages import HAN_CHARACTER, split_words
from sonant.text.normalizer import Normalizer

# Probability thresholds. F1 peaks below 0.5, since marks are rare.
SENTENCE_END_THRESHOLD, COMMA_THRESHOLD = 0.35, 0.3
# A pause adds to the logits of all marks, interpolated between these points.
_PAUSES_S, _COMMA_BONUSES, _SENTENCE_END_BONUSES = (0.3, 0.6, 1.5), (0, 1.5, 2), (0, 1.5, 4.5)
# Without a tagger, only a pause of about 1 s ends a sentence.
_PRIOR_LOGITS = (0, -np.inf, -3.5, -np.inf)
# A sentence end with a pause of this length also ends a number or a date.
_MIN_BOUNDARY_PAUSE_S = 0.9
FULL_WIDTH_MARKS = tuple("，、。？")


class Span(NamedTuple):
    """`text` is the written form of the input's `words[start:end]`."""

    start: int
    end: int
    text: str
    ends_sentence: bool = False


class Formatter:
    def __init__(self, tagger: Tagger | None = None) -> None:
        """Without `tagger`, only the English rules and pauses apply."""
        self._tagger = tagger
        # The English rules would misread another language: Polish "ten" is not 10.
        self._lang = tagger.config.languages[0] if tagger else "en"
        self._normalizer = Normalizer(self._lang)

    def format_text(self, text: str) -> str:
        """
        >>> Formatter().format_text("it cost twenty five dollars on may third")
        'It cost $25 on May 3rd.'
        """
        return join_spans(self.format_words(split_words(text)))

    def format_words(self, words: Sequence[str], pauses_s: Sequence[float] | None = None) -> list[Span]:
        """Return spans that partition `words`. `pauses_s[i]` is the pause between words i and i + 1."""
        if not words:
            return []
        words = [self._normalizer.lower(word) for word in words]
        labels, is_capitalized = self._predict_labels(words, pauses_s)
        rewrites: dict[int, Rewrite] = {}
        if self._lang == "en":
            rewrites = _select_rewrites(words, labels, pauses_s or ())
            titles = {start for start, item in rewrites.items() if item.text in TITLES.values()}
            for index, word in enumerate(words):
                is_name = index - 1 in titles and word != "and"
                is_capitalized[index] |= is_name or requires_capital(words, index)
        expected = self._read_spans([Span(index, index + 1, word) for index, word in enumerate(words)])
        unformatted: set[int] = set()
        # Case and marks also change readings: `St` is "street". Each pass reverts the spans that differ.
        while True:
            spans = self._build_spans(words, labels, is_capitalized, rewrites, unformatted)
            mismatches = [
                span
                for span, spoken in zip(spans, self._read_spans(spans), strict=True)
                if spoken != [word for group in expected[span.start : span.end] for word in group]
            ]
            if not mismatches:
                return spans
            starts = [span.start for span in spans]
            reverted_before = len(unformatted) - len(rewrites)
            # A wrong rewrite also changes the reading of its neighbours, which are checked again without it.
            for span in [span for span in mismatches if span.start in rewrites] or mismatches:
                _revert_span(span, starts, rewrites, unformatted)
            if len(unformatted) - len(rewrites) == reverted_before:
                return [Span(index, index + 1, word) for index, word in enumerate(words)]

    def _predict_labels(
        self, words: Sequence[str], pauses_s: Sequence[float] | None
    ) -> tuple[list[int], list[bool]]:
        if self._tagger:
            logits, case_logits = self._tagger.compute_logits(words)
        else:
            logits, case_logits = np.tile(_PRIOR_LOGITS, (len(words), 1)), np.zeros(len(words))
        if pauses_s:
            logits[:-1, Punctuation.COMMA] += np.interp(pauses_s, _PAUSES_S, _COMMA_BONUSES)
            logits[:-1, Punctuation.PERIOD :] += np.interp(pauses_s, _PAUSES_S, _SENTENCE_END_BONUSES)[
                :, None
            ]
        probabilities = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        ends_sentence = probabilities[:, Punctuation.PERIOD :].sum(axis=1) > SENTENCE_END_THRESHOLD
        ends_sentence[-1] = True
        labels = np.where(
            ends_sentence,
            Punctuation.PERIOD + logits[:, Punctuation.PERIOD :].argmax(axis=1),
            Punctuation.COMMA * (probabilities[:, Punctuation.COMMA] > COMMA_THRESHOLD),
        )
        return labels.tolist(), (case_logits > 0).tolist()

    def _build_spans(
        self,
        words: Sequence[str],
        labels: list[int],
        is_capitalized: list[bool],
        rewrites: dict[int, Rewrite],
        unformatted: set[int],
    ) -> list[Span]:
        spans, start, starts_sentence = [], 0, True
        while start < len(words):
            word = words[start]
            _, end, text = rewrites.get(start, (start, start + 1, word))
            label = labels[end - 1]
            if start in rewrites:
                # No predicted mark separates the parts of a date.
                is_month = text.isalpha() and end in rewrites
                label = Punctuation.NONE if is_month or text.endswith(",") else label
            elif word.endswith(("]", ">")) and end < len(words) and starts_sentence:
                spans.append(Span(start, end, word))  # a symbol such as `[noise]`
                start = end
                continue
            elif start not in unformatted:
                text = self._capitalize(word, is_capitalized[start], starts_sentence)
            if start not in unformatted:
                marks = self._tagger.config.marks if self._tagger else {}
                text += marks.get(get_script(words[end - 1]), DEFAULT_MARKS)[label]
            starts_sentence = label >= Punctuation.PERIOD and start not in unformatted
            spans.append(Span(start, end, text, starts_sentence))
            start = end
        return spans

    def _capitalize(self, word: str, is_capitalized: bool, starts_sentence: bool) -> str:
        if not (is_capitalized or starts_sentence):
            return word
        form = self._tagger.config.forms.get(word) if self._tagger else None
        if form and is_capitalized:
            return form
        return ("İ" if word[0] == "i" and self._lang in ("tr", "az") else word[0].title()) + word[1:]

    def _read_spans(self, spans: list[Span]) -> list[list[str]]:
        """Return the normalised words of each span, in the context of the others."""
        offsets = list(accumulate((len(span.text) + 1 for span in spans), initial=0))
        spoken: list[list[str]] = [[] for _ in spans]
        for token, start, _, kind in self._normalizer.tokenize(" ".join(span.text for span in spans)):
            if kind != "mark":
                spoken[bisect_right(offsets, start) - 1].append(self._normalizer.lower(token))
        return spoken


def _select_rewrites(
    words: Sequence[str], labels: list[int], pauses_s: Sequence[float]
) -> dict[int, Rewrite]:
    """Return the English rewrites by their start. A title that a mark follows is a form of address."""
    boundaries = [
        index + 1
        for index, pause_s in enumerate(pauses_s)
        if pause_s >= _MIN_BOUNDARY_PAUSE_S and labels[index] >= Punctuation.PERIOD
    ]
    return {
        offset + start: Rewrite(offset + start, offset + end, text)
        for offset, limit in pairwise([0, *boundaries, len(words)])
        for start, end, text in find_rewrites(words[offset:limit])
        if not (text in TITLES.values() and labels[offset + start])
    }


def _revert_span(span: Span, starts: list[int], rewrites: dict[int, Rewrite], unformatted: set[int]) -> None:
    """Undo the most likely cause of a changed reading: a rewrite, or else case and marks, nearest first."""
    index = bisect_right(starts, span.start) - 1
    nearby = [starts[i] for i in (index, index + 1, index - 1, index + 2, index - 2) if 0 <= i < len(starts)]
    causes = [start for start in nearby[:2] if start in rewrites]
    causes += [start for start in nearby if start not in unformatted]
    if causes and not rewrites.pop(causes[0], None):
        unformatted.add(causes[0])


def join_spans(spans: Sequence[Span]) -> str:
    """Join with spaces, except after a full-width mark and between Chinese characters."""
    parts = []
    for previous, text in pairwise(["", *(span.text for span in spans)]):
        is_han = HAN_CHARACTER.match(previous[-1:]) and HAN_CHARACTER.match(text)
        parts.append(text if not previous or is_han or previous.endswith(FULL_WIDTH_MARKS) else f" {text}")
    return "".join(parts)
