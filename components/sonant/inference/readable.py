"""Readable transcripts: case, punctuation and written numbers, with word times."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise

from sonant.decoding.results import Transcript, Word
from sonant.inference.ctc_engine import CtcEngine
from sonant.inference.engine import TranscriptionEngine
from sonant.text.formatting.annotation import is_written_text
from sonant.text.formatting.formatter import FULL_WIDTH_MARKS, Formatter, Span, join_spans
from sonant.text.formatting.tagger import Tagger
from sonant.text.languages import get_base_language

# A streamed sentence is final once this many words follow it, or once this many are held back.
MIN_RIGHT_CONTEXT_WORDS, MAX_PENDING_WORDS = 8, 150


def select_formatter(engine: TranscriptionEngine, tagger: Tagger | None) -> Formatter | None:
    """Without `tagger`, an English CTC model gets the rules alone, and any other model gets None."""
    if tagger or (isinstance(engine, CtcEngine) and _is_english(engine)):
        return Formatter(tagger)
    return None


def _is_english(engine: CtcEngine) -> bool:
    """A Hub checkpoint states no language, so one whose tokens are all ASCII is assumed to be English."""
    if language := engine.settings.language:
        return get_base_language(language) == "en"
    pieces = (engine.strategy.targets or engine.strategy.tokens).pieces
    return all(character.isascii() for character in "".join(pieces) if character.isalpha())


def apply_formatter(formatter: Formatter | None, transcript: Transcript) -> Transcript:
    """Merged words keep their outer times and lowest confidence. Written text is returned unchanged."""
    if not formatter or is_written_text(transcript.text):
        return transcript
    return _merge_words(transcript, _format_words(formatter, transcript.words))


def format_incrementally(formatter: Formatter | None, parts: Iterable[Transcript]) -> Iterator[Transcript]:
    """Format the parts from `transcribe_incrementally`. A sentence is held back until it is complete."""
    pending: tuple[Word, ...] = ()
    separator = ""
    for part in chain(parts, [None]):
        is_written = part is not None and (not formatter or is_written_text(part.text))
        if part and not is_written:
            pending += part.words
        spans = _format_words(formatter, pending) if formatter else []
        if part and not is_written and len(pending) <= MAX_PENDING_WORDS:
            spans = _select_complete_sentences(spans)
        if spans:
            result = _merge_words(Transcript.from_words(pending), spans)
            yield replace(result, text=separator + result.text)
            pending, separator = (
                pending[spans[-1].end :],
                "" if result.text.endswith(FULL_WIDTH_MARKS) else " ",
            )
        if part and is_written:
            yield part
            separator = " "


def _select_complete_sentences(spans: list[Span]) -> list[Span]:
    for count in range(len(spans) - MIN_RIGHT_CONTEXT_WORDS, 0, -1):
        if spans[count - 1].ends_sentence:
            return spans[:count]
    return []


def _format_words(formatter: Formatter, words: Sequence[Word]) -> list[Span]:
    pauses_s = [after.start_s - before.end_s for before, after in pairwise(words)]
    return formatter.format_words([word.word for word in words], pauses_s)


def _merge_words(transcript: Transcript, spans: list[Span]) -> Transcript:
    groups = (transcript.words[span.start : span.end] for span in spans)
    words = (
        Word(span.text, group[0].start_s, group[-1].end_s, min(word.confidence for word in group))
        for span, group in zip(spans, groups, strict=True)
    )
    return replace(transcript, text=join_spans(spans), words=tuple(words))
