"""Live transcription with any engine, by re-decoding a sliding window of the audio."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np
import soxr

from sonant.audio.constants import FRAMES_PER_S, SAMPLE_RATE
from sonant.audio.decoding import require_finite, require_sample_rate
from sonant.decoding.results import Transcript, Word
from sonant.errors import SonantError
from sonant.features.extraction import load_features
from sonant.inference.chunk_merging import fold_word
from sonant.inference.engine import TranscriptionEngine
from sonant.inference.vad import STEP_FRAMES, detect_activity, find_runs

# All in seconds.
MIN_STEP_S = 0.5  # of new audio between two decodings

LEFT_CONTEXT_S = 2.5  # stable audio that is decoded again, as context

MIN_RIGHT_CONTEXT_S = 1.5  # after which a word is stable, if two consecutive hypotheses agree on it

MAX_RIGHT_CONTEXT_S = 2.5  # after which a word is stable in any case

MAX_WINDOW_S = 20.0

MAX_REWIND_S = 15.0  # of audio before the window, retained for a second pass over the utterance

MAX_ENDPOINT_PASS_S = 10.0  # of a second pass within the stream, which delays the next partial result

ENDPOINT_SILENCE_S = 0.8

ENDPOINT_NO_WORDS_S = 2.5  # ends an utterance in noise that the VAD takes for speech

MAX_UTTERANCE_S = 30.0

LEADING_SILENCE_S = 1.0  # retained before speech, so that the VAD can estimate the noise floor

MAX_TIMING_JITTER_S = 0.3  # of one word between two hypotheses

_VAD_STEP_S = STEP_FRAMES / FRAMES_PER_S


@dataclass(frozen=True)
class StreamingResult:
    """The current utterance. Its first `stable_word_count` words are unchanged in later partial results."""

    transcript: Transcript
    stable_word_count: int
    is_final: bool
    audio_s: float
    """The position in the stream up to which the audio was processed."""


class StreamingSession:
    """Not thread-safe. Memory and the cost of a step are independent of the duration of the stream."""

    def __init__(self, engine: TranscriptionEngine, sample_rate: int = SAMPLE_RATE) -> None:
        if engine.spec.kind == "external":
            raise SonantError("this model was trained on precomputed features and cannot take live audio")
        self._engine = engine
        self._resampler = soxr.ResampleStream(require_sample_rate(sample_rate), SAMPLE_RATE, 1)
        self._samples = np.empty(0, np.float32)
        self._first_sample = 0  # the stream position of `_samples[0]`
        self._decoded_s = 0.0  # where the last window ended, or the endpoint in it
        self._window_end_s = 0.0
        self._stable_until_s = 0.0
        self._context: list[Word] = []  # the stable words that are still in the window
        self._stable: list[Word] = []
        self._tentative: list[Word] = []
        self._has_partial = False
        # The utterance's audio before the window; None once it is too long for a second pass.
        self._trimmed: np.ndarray | None = self._samples

    def feed(self, samples: np.ndarray, is_last: bool = False) -> list[StreamingResult]:
        """Append mono float samples in [-1, 1]. `is_last` ends the stream and finalises its last utterance.

        A call decodes once, whatever the size of `samples` up to `MAX_WINDOW_S`. A caller that passes all the
        audio that arrived during the previous call therefore keeps up with a slower model, in larger steps.
        """
        if samples.ndim != 1 or samples.dtype.kind != "f":
            raise SonantError(f"samples must be a 1-D float array; got {samples.dtype} {samples.shape}")
        resampled = self._resampler.resample_chunk(require_finite(samples.astype(np.float32)), is_last)
        self._samples = np.concatenate([self._samples, resampled])
        results: list[StreamingResult] = []
        while self._end_s - self._decoded_s >= MIN_STEP_S or (is_last and len(self._samples)):
            results += self._decode_window(is_last)
        return results

    @property
    def _start_s(self) -> float:
        return self._first_sample / SAMPLE_RATE

    @property
    def _end_s(self) -> float:
        return (self._first_sample + len(self._samples)) / SAMPLE_RATE

    def _decode_window(self, is_last: bool) -> Iterator[StreamingResult]:
        end_s = self._window_end_s = min(self._end_s, self._start_s + MAX_WINDOW_S)
        is_last = is_last and end_s == self._end_s
        features = load_features(self._samples[: round(MAX_WINDOW_S * SAMPLE_RATE)], self._engine.spec)
        is_active = detect_activity(features, self._engine.spec)
        if not (is_active.any() or self._has_partial):
            self._decoded_s = end_s
            self._discard_audio(end_s if is_last else end_s - LEADING_SILENCE_S)
            return
        endpoint_s = self._find_endpoint(is_active)
        self._decoded_s = endpoint_s or end_s
        if endpoint_s or is_last:
            self._rewind_utterance(np.inf if is_last else MAX_ENDPOINT_PASS_S)
            audio = self._samples[: round((self._decoded_s - self._start_s) * SAMPLE_RATE)]
            words = self._transcribe(load_features(audio, self._engine.spec))
            yield from self._finalize_utterance(words, self._decoded_s)
            return
        words = self._transcribe(features)
        recent_words = self._context + self._tentative + words
        if not self._engine.has_word_times:
            if end_s < self._start_s + MAX_WINDOW_S:
                yield from self._make_partial(words)
            else:
                yield from self._finalize_utterance(words, end_s)
        elif end_s - max((word.end_s for word in recent_words), default=self._start_s) >= ENDPOINT_NO_WORDS_S:
            yield from self._finalize_utterance(words, end_s - MIN_RIGHT_CONTEXT_S)
        else:
            yield from self._extend_stable_prefix(words)

    def _find_endpoint(self, is_active: np.ndarray) -> float | None:
        """Return the middle of the first `ENDPOINT_SILENCE_S` of silence that follows speech."""
        for start, end in find_runs(~is_active):
            endpoint_s = self._start_s + start * _VAD_STEP_S + ENDPOINT_SILENCE_S / 2
            is_long = (end - start) * _VAD_STEP_S >= ENDPOINT_SILENCE_S
            if start and is_long and endpoint_s > self._stable_until_s:
                return endpoint_s
        return None

    def _rewind_utterance(self, max_duration_s: float) -> None:
        """Extend the window over the whole utterance, since the full context corrects some stable words."""
        window_s = self._decoded_s - self._start_s
        if self._trimmed is not None and len(self._trimmed) / SAMPLE_RATE + window_s <= max_duration_s:
            self._samples = np.concatenate([self._trimmed, self._samples])
            self._first_sample -= len(self._trimmed)
            self._context, self._stable = [], []

    def _transcribe(self, features: np.ndarray) -> list[Word]:
        """Return the words that follow the stable ones, with times from the start of the stream."""
        [transcript] = self._engine.transcribe_streams([[features]])
        offset_s = self._start_s
        words = [
            replace(word, start_s=round(word.start_s + offset_s, 2), end_s=round(word.end_s + offset_s, 2))
            for word in transcript.words
        ]
        if not self._context:
            return words
        last = self._context[-1]
        if matches := [index for index, word in enumerate(words) if _is_same_word(word, last)]:
            words = words[min(matches, key=lambda index: abs(words[index].end_s - last.end_s)) + 1 :]
        else:
            words = [word for word in words if (word.start_s + word.end_s) / 2 > self._stable_until_s]
        return [
            replace(word, start_s=max(word.start_s, last.end_s), end_s=max(word.end_s, last.end_s))
            for word in words
        ]

    def _extend_stable_prefix(self, words: list[Word]) -> Iterator[StreamingResult]:
        def is_stable(word: Word) -> bool:
            is_confirmed = any(_is_same_word(word, previous) for previous in self._tentative)
            right_context_s = MIN_RIGHT_CONTEXT_S if is_confirmed else MAX_RIGHT_CONTEXT_S
            return self._decoded_s - word.end_s >= right_context_s

        stable = list(takewhile(is_stable, words))
        tentative = words[len(stable) :]
        if stable:
            self._stable_until_s = stable[-1].end_s
            self._stable += stable
            self._context += stable
            self._trim_context()
        if self._stable and self._stable[-1].end_s - self._stable[0].start_s >= MAX_UTTERANCE_S:
            yield self._make_final()
        if not stable and self._decoded_s >= self._start_s + MAX_WINDOW_S:  # the window could never advance
            yield from self._finalize_utterance(tentative, self._decoded_s)
        else:
            yield from self._make_partial(tentative)

    def _trim_context(self) -> None:
        """Start the window between two words, at least `LEFT_CONTEXT_S` before the first tentative word."""
        while len(self._context) > 1 and self._stable_until_s - self._context[1].start_s >= LEFT_CONTEXT_S:
            audio = self._discard_audio((self._context.pop(0).end_s + self._context[0].start_s) / 2)
            if self._trimmed is not None:
                fits = len(self._trimmed) + len(audio) <= MAX_REWIND_S * SAMPLE_RATE
                self._trimmed = np.concatenate([self._trimmed, audio]) if fits else None

    def _make_partial(self, tentative: list[Word]) -> Iterator[StreamingResult]:
        self._tentative = tentative
        if self._has_partial or self._stable or tentative:
            self._has_partial = True
            transcript = Transcript.from_words(self._stable + tentative)
            yield StreamingResult(transcript, len(self._stable), False, round(self._window_end_s, 2))

    def _make_final(self) -> StreamingResult:
        words, self._stable, self._has_partial = self._stable, [], False
        return StreamingResult(Transcript.from_words(words), len(words), True, round(self._window_end_s, 2))

    def _finalize_utterance(self, words: list[Word], until_s: float) -> Iterator[StreamingResult]:
        """An empty final result retracts a partial one whose words were all tentative."""
        self._stable += words
        if self._stable or self._has_partial:
            yield self._make_final()
        self._context, self._tentative, self._stable_until_s = [], [], until_s
        self._trimmed = self._discard_audio(until_s)[:0]

    def _discard_audio(self, before_s: float) -> np.ndarray:
        count = max(0, round(before_s * SAMPLE_RATE) - self._first_sample)
        discarded, self._samples = np.split(self._samples, [count])
        self._first_sample += count
        return discarded


def _is_same_word(word: Word, other: Word) -> bool:
    return fold_word(word) == fold_word(other) and abs(word.end_s - other.end_s) <= MAX_TIMING_JITTER_S
