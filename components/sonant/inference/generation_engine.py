"""Transcription by text generation, for recordings of any length. Does not import torch."""

import copy
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, zip_longest
from typing import NamedTuple, Self

import numpy as np

from sonant.audio.constants import FRAMES_PER_S
from sonant.decoding.generation import Generation, GenerationRequest
from sonant.decoding.results import Transcript, Word
from sonant.decoding.settings import DEFAULT_WHISPER_SETTINGS, DecodingSettings
from sonant.decoding.word_timing import UNSPACED_LETTER, group_words
from sonant.errors import SonantError
from sonant.features.settings import FeatureSettings
from sonant.inference.backend import BatchExecutor
from sonant.inference.batching import map_chunks
from sonant.inference.chunk_merging import merge_overlapping_words
from sonant.inference.chunking import OVERLAP_FRAMES, Chunk, split_recordings
from sonant.inference.engine import FeatureStreams, TranscriptionEngine
from sonant.inference.speech_detection import SPEECH_THRESHOLD, SpeechActivity
from sonant.inference.vad import find_vad_boundary
from sonant.models.whisper.config import WINDOW_FRAMES
from sonant.models.whisper.tokenizer import TAG_BY_LANGUAGE, WhisperTokenizer

BEAM_SIZE = 5

# Below this VAD probability, the model must also be confident that it transcribed speech.
CERTAIN_SPEECH_PROBABILITY = 0.95

MAX_NO_SPEECH_PROBABILITY, MIN_MEAN_LOG_PROBABILITY = 0.3, -0.7

# Generation resumes after a word if this much speech follows it that the next word cannot account for.
MIN_OMISSION_S = 1.5

MAX_CHARACTER_S, MAX_DIGIT_S = 0.1, 0.5

MIN_PROGRESS_S = 0.2


class GenerationBackend(BatchExecutor, ABC):
    tokens: WhisperTokenizer
    is_multilingual: bool
    max_positions: int
    """The maximum number of tokens, including the prompt."""

    @abstractmethod
    def generate(self, batch: Sequence[np.ndarray], request: GenerationRequest) -> list[Generation]:
        """Each chunk holds at most `WINDOW_FRAMES` waveform frames."""


class _ChunkResult(NamedTuple):
    words: list[Word]
    """Their times are relative to the chunk, and they keep their leading spaces."""
    language_probabilities: dict[str, float]
    activity: SpeechActivity


class GenerationEngine(TranscriptionEngine):
    spec = FeatureSettings(kind="waveform").spec

    def __init__(
        self,
        backend: GenerationBackend,
        settings: DecodingSettings | None = None,
        *,
        phrases: Iterable[str] = (),
        method: str | None = None,
        language: str | None = None,
    ) -> None:
        """`language` is forced. `settings.language`, the language of fine-tuning, is only preferred."""
        if method not in (None, "greedy", "beam", "attention"):
            raise SonantError(
                f"method={method} requires a CTC head; Whisper has method=greedy and method=beam"
            )
        settings = settings or DEFAULT_WHISPER_SETTINGS
        self.backend, self.settings = (
            backend,
            settings.model_copy(update={"method": method or settings.method}),
        )
        if language and not self._find_tag(language):
            supported = ", ".join(sorted(backend.tokens.language_ids)) if backend.is_multilingual else "en"
            raise SonantError(f"language must be one of {supported}, not {language}")
        self.request = GenerationRequest(
            self._find_tag(language),
            self._find_tag(self.settings.language),
            self._encode_phrases(phrases),
            BEAM_SIZE if self.settings.method == "beam" else 1,
        )

    def with_language(self, language: str) -> Self:
        engine = copy.copy(self)
        engine.request = self.request._replace(language=self._find_tag(language))
        return engine

    def with_phrases(self, phrases: Iterable[str]) -> Self:
        engine = copy.copy(self)
        engine.request = self.request._replace(prompt=self._encode_phrases(phrases))
        return engine

    def list_languages(self) -> list[str]:
        return sorted(filter(self._find_tag, {"en", *self.backend.tokens.language_ids, *TAG_BY_LANGUAGE}))

    def transcribe_streams(self, recordings: FeatureStreams) -> Iterator[Transcript]:
        for _, results in groupby(self._run_chunks(recordings), lambda pair: pair[0].recording_index):
            parts = list(self._join_chunks(results))
            words = tuple(word for part in parts for word in part.words)
            yield replace(parts[-1], text="".join(part.text for part in parts), words=words)

    def transcribe_incrementally(self, blocks: Iterable[np.ndarray]) -> Iterator[Transcript]:
        return self._join_chunks(self._run_chunks([blocks]))

    def _run_chunks(self, recordings: FeatureStreams) -> Iterator[tuple[Chunk, _ChunkResult | None]]:
        find_boundary = partial(find_vad_boundary, spec=self.spec, max_frames=WINDOW_FRAMES)
        chunks = split_recordings(recordings, find_boundary, WINDOW_FRAMES)
        return map_chunks(self.backend, partial(self._run_batch, request=self.request), chunks)

    def _find_tag(self, language: str | None) -> str | None:
        return language and self.backend.tokens.find_language_tag(language, self.backend.is_multilingual)

    def _encode_phrases(self, phrases: Iterable[str]) -> tuple[int, ...]:
        text = ", ".join(dict.fromkeys(" ".join(phrase.split()) for phrase in phrases if phrase.strip()))
        prompt, max_count = (
            self.backend.tokens.encode(text and text + "."),
            self.backend.max_positions // 2 - 1,
        )
        if len(prompt) > max_count:
            raise SonantError(
                f"the phrases have {len(prompt)} tokens, but Whisper's prompt holds {max_count}; remove some"
            )
        return tuple(prompt)

    def _run_batch(self, batch: list[np.ndarray], request: GenerationRequest) -> list[_ChunkResult | None]:
        """A chunk without speech has no result."""
        activities = [SpeechActivity(features) for features in batch]
        rows = [
            row for row, activity in enumerate(activities) if activity.peak_probability > SPEECH_THRESHOLD
        ]
        generations = self.backend.generate([batch[row] for row in rows], request) if rows else []
        results: list[_ChunkResult | None] = [None] * len(batch)
        for row, generation in zip(rows, generations, strict=True):
            if not _is_hallucination(generation, activity := activities[row]):
                words = [
                    Word(word.word, *activity.trim_span(word.start_s, word.end_s), word.confidence)
                    for word in group_words(generation, self.backend.tokens)
                ]
                results[row] = _ChunkResult(words, generation.language_probabilities, activity)
        return results

    def _join_chunks(self, results: Iterable[tuple[Chunk, _ChunkResult | None]]) -> Iterator[Transcript]:
        """After each chunk, yield the words that no later chunk can replace."""
        words: list[Word] = []
        request, previous_end, yielded_count, language = self.request, 0, 0, None
        for chunk, result in results:
            if not result:
                continue
            # Detection on one short chunk is unreliable, so the previous chunk's language is preferred.
            language = request.select_language(result.language_probabilities)
            forced = self.request._replace(language=language)
            if language != self.request.select_language(result.language_probabilities):
                result = self._run_batch([chunk.features], forced)[0] or result
            start_s, end_s = chunk.start / FRAMES_PER_S, previous_end / FRAMES_PER_S
            merge_overlapping_words(words, self._complete_chunk(chunk, result, forced), start_s, end_s)
            request = request._replace(preferred_language=language)
            previous_end = chunk.start + len(chunk.features)
            overlap_start_s = (
                (previous_end - OVERLAP_FRAMES) / FRAMES_PER_S if chunk.overlaps_next else np.inf
            )
            final_count = bisect_right(words, overlap_start_s, yielded_count, key=lambda word: word.end_s)
            yield _make_part(words[yielded_count:final_count], not yielded_count, language)
            yielded_count = final_count
        yield _make_part(words[yielded_count:], not yielded_count, language)

    def _complete_chunk(self, chunk: Chunk, result: _ChunkResult, request: GenerationRequest) -> list[Word]:
        """Return words in recording time. Generation resumes wherever speech was left untranscribed."""
        words: list[Word] = []
        first_frame = 0
        while result.words:
            offset_s, count = (chunk.start + first_frame) / FRAMES_PER_S, _find_omission(result)
            resumed = None
            if count:
                first_frame += round(result.words[count - 1].end_s * FRAMES_PER_S)
                [resumed] = self._run_batch([chunk.features[first_frame:]], request)
            if not (resumed and resumed.words):
                return words + _shift_words(result.words, offset_s)
            words += _shift_words(result.words[:count], offset_s)
            result = resumed
        return words


def _find_omission(result: _ChunkResult) -> int | None:
    """Return the number of words before speech that was skipped, or that follows an early end or a loop."""
    for count, (word, following) in enumerate(zip_longest(result.words, result.words[1:]), 1):
        speech_s = result.activity.get_speech_duration_s(word.end_s, following.end_s if following else np.inf)
        characters = following.word if following else ""
        expected_s = sum(MAX_DIGIT_S if char.isdigit() else MAX_CHARACTER_S for char in characters)
        if word.end_s >= MIN_PROGRESS_S and speech_s - expected_s >= MIN_OMISSION_S:
            return count
    return None


def _make_part(words: list[Word], is_first: bool, language: str | None) -> Transcript:
    text = "".join(word.word for word in words).rstrip()
    stripped = tuple(replace(word, word=word.word.strip()) for word in words)
    return Transcript(text.lstrip() if is_first else text, stripped, language=language)


def _is_hallucination(generation: Generation, activity: SpeechActivity) -> bool:
    if activity.peak_probability >= CERTAIN_SPEECH_PROBABILITY or not generation.tokens:
        return False
    mean_log_probability = np.log(generation.probabilities + 1e-9).mean()
    is_confident = mean_log_probability >= MIN_MEAN_LOG_PROBABILITY
    return generation.no_speech_probability > MAX_NO_SPEECH_PROBABILITY or not is_confident


def _shift_words(words: list[Word], offset_s: float) -> list[Word]:
    """Also separate the first word from the preceding text, in a script that has spaces."""
    shifted = [
        replace(word, start_s=round(word.start_s + offset_s, 2), end_s=round(word.end_s + offset_s, 2))
        for word in words
    ]
    text = shifted[0].word.lstrip()
    shifted[0] = replace(shifted[0], word=text if UNSPACED_LETTER.match(text) else " " + text)
    return shifted
