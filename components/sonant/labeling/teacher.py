"""A recogniser whose transcripts are cached by audio content, so that it labels each span once."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from rapidfuzz.distance import Levenshtein

from sonant.inference.recognizer import Recognizer
from sonant.labeling.clips import ClipReader, Span
from sonant.labeling.confidence import ScoredWords
from sonant.scoring.error_rates import split_scored_words
from sonant.text.normalizer import normalize
from sonant.text.settings import TextSettings
from sonant.utils.array_cache import ArrayCache
from sonant.utils.console import create_progress_bar

RawTranscript = tuple[str, list[tuple[str, float]]]
"""The teacher's text, and each of its words with its confidence."""


@dataclass(frozen=True)
class Teacher:
    name: str
    load_recognizer: Callable[[], Recognizer]
    cache: ArrayCache
    """Its directory identifies the weights, the decoding settings and the language."""
    lang: str
    text: TextSettings

    def fill_cache(self, reader: ClipReader, spans: list[Span], shard: slice) -> None:
        self._load_transcripts(reader, spans[shard])

    def transcribe(self, reader: ClipReader, spans: list[Span]) -> list[ScoredWords]:
        """Return normalised words, with uncalibrated confidences."""
        split_word = cache(self._split_words)
        return list(map(partial(self._normalize, split_word), self._load_transcripts(reader, spans)))

    def _load_transcripts(self, reader: ClipReader, spans: list[Span]) -> Iterable[RawTranscript]:
        keys = list(map(reader.make_key, spans))
        entries = {key: entry for key in keys if (entry := self.cache.load(key)) is not None}
        if missing := {key: span for key, span in zip(keys, spans, strict=True) if key not in entries}:
            engine = self.load_recognizer().engine.with_language(self.lang)
            features = reader.iter_features(list(missing.values()), engine.spec)
            transcripts = zip(missing, engine.transcribe_streams([x] for x in features), strict=True)
            with create_progress_bar() as bar:
                for key, transcript in bar.track(transcripts, len(missing), description="Labelling"):
                    words = [(word.word, word.confidence) for word in transcript.words]
                    entries[key] = np.frombuffer(json.dumps([transcript.text, words]).encode(), np.uint8)
                    self.cache.save(key, entries[key])
        return (json.loads(entries[key].tobytes()) for key in keys)

    def _split_words(self, text: str) -> list[str]:
        return split_scored_words(normalize(text, self.lang, self.text), self.text.symbols)

    def _normalize(self, split_word: Callable[[str], list[str]], transcript: RawTranscript) -> ScoredWords:
        """A word that only its context produces, as in `$5 million`, gets the mean confidence."""
        words = self._split_words(transcript[0])
        parts = [(part, confidence) for word, confidence in transcript[1] for part in split_word(word)]
        known = np.array([confidence for _, confidence in parts])
        confidences = np.full(len(words), known.mean() if parts else 0.0)
        for block in Levenshtein.opcodes(words, [part for part, _ in parts]).as_matching_blocks():
            confidences[block.a : block.a + block.size] = known[block.b : block.b + block.size]
        return ScoredWords(words, confidences)
