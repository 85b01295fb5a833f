"""Transcription with a CTC head: chunk emissions, merged at overlaps and decoded by a strategy."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Self

import numpy as np

from sonant.audio.constants import FRAMES_PER_S
from sonant.decoding.context_biasing import normalize_phrases
from sonant.decoding.results import Transcript, Word
from sonant.decoding.strategy import DecodingStrategy
from sonant.inference.backend import InferenceBackend, OutputRequest
from sonant.inference.batching import ChunkEmissions, group_by_recording, run_batched_inference
from sonant.inference.chunk_merging import snap_to_word_boundaries, trim_overlaps
from sonant.inference.chunking import find_fixed_boundary, split_recordings
from sonant.inference.engine import FeatureStreams, TranscriptionEngine, preserve_laziness
from sonant.inference.vad import find_vad_boundary
from sonant.text.languages import join_words
from sonant.utils.parallel import count_available_cores


class CtcEngine(TranscriptionEngine):
    def __init__(self, backend: InferenceBackend, strategy: DecodingStrategy) -> None:
        self.backend, self.strategy = backend, strategy
        self.spec, self.settings = backend.spec, strategy.settings
        self.has_word_times = not strategy.is_translation

    def with_language(self, language: str) -> Self:
        if not self.strategy.is_translation:
            return self
        return type(self)(self.backend, self.strategy.with_settings(language=language))

    def with_phrases(self, phrases: Iterable[str]) -> Self:
        strategy = self.strategy
        normalized = normalize_phrases(phrases, strategy.tokens, self.settings.language)
        if normalized and self.settings.method != "rescore" and not strategy.is_translation:
            strategy = strategy.with_settings(method="beam")
        return type(self)(self.backend, replace(strategy, phrases=normalized))

    def list_languages(self) -> list[str]:
        decoder = self.strategy.decoder
        return list((decoder and decoder.languages) or filter(None, [self.settings.language]))

    def transcribe_incrementally(self, blocks: Iterable[np.ndarray]) -> Iterator[Transcript]:
        previous: list[str] = []
        for chunk in chain.from_iterable(self.stream_emissions([blocks], self._get_search_inputs())):
            if (part := self.decode_chunks([chunk])).text:
                yield replace(part, text=join_words([*previous, part.text])[len(previous) :])
                previous = [part.text[-1]]

    def compute_chunk_emissions(self, utterances: Iterable[np.ndarray]) -> Iterator[list[ChunkEmissions]]:
        """Yield each utterance's emissions, in chunks that are split at word boundaries."""
        streams = preserve_laziness(utterances, ([features] for features in utterances))
        return (list(chunks) for chunks in self.stream_emissions(streams))

    def decode_chunks(
        self, chunks: Iterable[ChunkEmissions], strategy: DecodingStrategy | None = None
    ) -> Transcript:
        """Decode the chunks of one recording."""
        return Transcript.from_words(
            word for chunk in chunks for word in self._decode_chunk(chunk, strategy or self.strategy)
        )

    def _decode_chunk(self, chunk: ChunkEmissions, strategy: DecodingStrategy) -> list[Word]:
        offset_s, (tokens, phones, hidden) = chunk.start * self.backend.stride / FRAMES_PER_S, chunk.emissions
        return [
            replace(word, start_s=round(word.start_s + offset_s, 2), end_s=round(word.end_s + offset_s, 2))
            for word in strategy(tokens, hidden, phones).words
        ]

    def transcribe_streams(self, recordings: FeatureStreams) -> Iterator[Transcript]:
        """Transcribe streams of feature blocks, decoding one chunk per core concurrently."""
        words: list[Word] = []
        pending: deque[Future[list[Word]] | None] = deque()  # None marks the end of a recording

        def drain_results(max_pending: int) -> Iterator[Transcript]:
            while len(pending) > max_pending or (pending and not pending[0]):
                if future := pending.popleft():
                    words.extend(future.result())
                else:
                    yield Transcript.from_words(words)
                    words.clear()

        with ThreadPoolExecutor(core_count := count_available_cores()) as pool:
            for chunk in chain.from_iterable(
                chain(chunks, [None])
                for chunks in self.stream_emissions(recordings, self._get_search_inputs())
            ):
                pending.append(pool.submit(self._decode_chunk, chunk, self.strategy) if chunk else None)
                yield from drain_results(2 * core_count)
            yield from drain_results(0)

    def _get_search_inputs(self) -> OutputRequest:
        method, strategy = self.settings.method, self.strategy
        uses_phones = method in ("beam", "rescore") and strategy.lm is not None
        return OutputRequest(method != "greedy", uses_phones, strategy.needs_hidden)

    def stream_emissions(
        self, recordings: FeatureStreams, request: OutputRequest | None = None
    ) -> Iterator[Iterator[ChunkEmissions]]:
        """Yield each recording's chunks lazily, in bounded memory. Long silences have no chunk.

        By default they suit any decoding method, so `hidden` is omitted only without an attention decoder.
        """
        request = request or OutputRequest(hidden=self.strategy.decoder is not None)
        spec = self.backend.spec
        find_boundary = (
            find_fixed_boundary if spec.kind == "external" else partial(find_vad_boundary, spec=spec)
        )
        stream = split_recordings(recordings, find_boundary)
        groups = group_by_recording(trim_overlaps(run_batched_inference(self.backend, stream, request)))
        return (
            snap_to_word_boundaries(chunks, self.strategy.tokens, self.backend.stride) for _, chunks in groups
        )
