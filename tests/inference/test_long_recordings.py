import tracemalloc
from functools import partial

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

import tiny
from sonant import Recognizer
from sonant.audio.decoding import iter_waveform_blocks
from sonant.decoding.strategy import DecodingStrategy
from sonant.features.extraction import load_features
from sonant.features.settings import FeatureSettings, FeatureSpec
from sonant.inference.backend import InferenceBackend, UtteranceEmissions
from sonant.inference.chunking import MAX_CHUNK_FRAMES, split_into_chunks
from sonant.inference.ctc_engine import CtcEngine
from sonant.inference.vad import find_vad_boundary
from sonant.text.vocabulary import Vocabulary, VocabularySpec
from sonant_pipelines.project.scaffold import DEMO_DIRECTORY

VOCABULARY = Vocabulary(VocabularySpec(kind="char", pieces=("<blank>", "<unk>", "▁", *"abc")))
SPEECH = [
    np.concatenate(list(iter_waveform_blocks(path)))
    for path in sorted((DEMO_DIRECTORY / "dev").glob("lee-*"))
]
NOISE = np.random.default_rng(0).normal(size=25 * 16000)
parametrize_feature_spec = pytest.mark.parametrize(
    "spec", [FeatureSpec(), FeatureSettings(kind="waveform").spec], ids=["fbank", "waveform"]
)


class FakeBackend(InferenceBackend):
    """Emits the token ids in its input, with timing jitter and deletions at the chunk edges."""

    spec, stride, max_batch_frames, thread_count = FeatureSpec(kind="external", bins=2), 1, 5000, 2

    def run_batch(self, batch):
        return [self.make_emissions(chunk[:, 0].astype(int), int(chunk[0, 1])) for chunk in batch]

    def make_emissions(self, tokens, delay):
        path = np.roll(tokens, delay)
        path[:20] = path[-20:] = 0
        log_probs = np.log(np.eye(len(VOCABULARY), dtype="f") + 1e-9)[path]
        return UtteranceEmissions(log_probs, log_probs, log_probs)


def get_chunk_spans_s(samples, spec):
    chunks = split_into_chunks(0, [load_features(samples, spec)], partial(find_vad_boundary, spec=spec))
    return [(c.start / 100, (c.start + len(c.features)) / 100) for c in chunks]


@given(st.integers(0, 5 * MAX_CHUNK_FRAMES), st.integers(50, 3 * MAX_CHUNK_FRAMES))
def test_chunks_are_bounded_complete_and_invariant_to_block_size(frame_count, block_size):
    features = np.arange(frame_count)
    chunks = list(split_into_chunks(0, np.split(features, range(block_size, frame_count, block_size))))
    assert (
        [c.start for c in chunks]
        == [c.features[0] for c in chunks]
        == [c.start for c in split_into_chunks(0, [features])]
    )
    assert {frame for c in chunks for frame in c.features} == set(features)
    assert all(len(c.features) <= MAX_CHUNK_FRAMES for c in chunks)


def test_overlap_merging_preserves_all_words_in_30_minutes():
    rng = np.random.default_rng(0)
    text = " ".join("".join(rng.choice(list("abc"), rng.integers(1, 9))) for _ in range(9500))
    token_frames = 50 + np.cumsum(rng.integers(2, 6, len(text)))
    features = np.zeros((token_frames[-1] + 50, 2))
    features[token_frames, 0], features[:, 1] = VOCABULARY.encode(text), rng.integers(-1, 2, len(features))

    transcript = Recognizer(CtcEngine(FakeBackend(), DecodingStrategy(VOCABULARY, 1))).transcribe(features)
    starts = token_frames[[0, *(i + 1 for i, char in enumerate(text) if char == " ")]]
    assert len(features) > 180_000
    assert transcript.text == text
    np.testing.assert_allclose([word.start_s for word in transcript.words], starts / 100, atol=0.011)


def test_peak_memory_is_independent_of_duration(prepared, tmp_path):
    recognizer, peaks = Recognizer(tiny.make_model(prepared)), []
    recognizer.model.network.eval().token_head.bias.data[recognizer.model.tokens.blank_id] = 99
    recognizer.ctc.backend.thread_count, minute = 2, np.resize(np.concatenate(SPEECH), 60 * 16000)
    for minutes in 10, 30:
        with soundfile.SoundFile(tmp_path / "long.wav", "w", 16000, 1) as file:
            for _ in range(minutes):
                file.write(minute)
        tracemalloc.start()
        recognizer.transcribe(tmp_path / "long.wav")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 8e6  # the additional features alone are 17 MB


@parametrize_feature_spec
def test_vad_splits_between_utterances(spec):
    parts = [part for speech in 2 * SPEECH for part in (speech, np.zeros(12000))]
    ends_s = np.cumsum(list(map(len, parts))) / 16000
    spans = get_chunk_spans_s(
        (samples := np.concatenate(parts)) + np.resize(NOISE, len(samples)) * 1e-3, spec
    )
    assert len(spans) > 2
    assert [start for start, _ in spans[1:]] == [end for _, end in spans[:-1]]
    assert all(np.searchsorted(ends_s, end) % 2 for _, end in spans[:-1])


@parametrize_feature_spec
@pytest.mark.parametrize("gain", [1, 0.003])
def test_vad_trims_silence_regardless_of_gain(spec, gain):
    samples = np.concatenate([NOISE * 1e-3, SPEECH[0], NOISE[:80000] * 0]) * gain
    [(start_s, end_s)] = get_chunk_spans_s(samples, spec)
    assert 24 < start_s < 25
    assert 0 < end_s - 25 - len(SPEECH[0]) / 16000 < 1


@pytest.mark.parametrize(
    "samples",
    [
        NOISE * 0,
        np.round(NOISE) / 32768,
        NOISE[:8000] * 1e-3,
        NOISE * 0.01 + 0.1,
        np.convolve(NOISE, np.ones(30)) * 1e-4 + 0.01 * np.sin(np.arange(len(NOISE) + 29) / 50),
        np.concatenate([NOISE * 0, NOISE * 1e-3]),
    ],
    ids=["digital", "dither", "short noise", "DC offset", "rumble and hum", "noise onset"],
)
def test_vad_prevents_hallucination_on_silence(prepared, samples):
    recognizer = Recognizer(tiny.make_model(prepared))
    assert recognizer.transcribe(SPEECH[0]).words
    assert not recognizer.transcribe(samples).words
