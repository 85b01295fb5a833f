"""A synthetic language whose words are sequences of tones, and an engine that recognises it exactly."""

import io
import threading

import numpy as np
import soundfile

from sonant.decoding.settings import DecodingSettings
from sonant.decoding.strategy import DecodingStrategy
from sonant.features.settings import FeatureSettings
from sonant.inference.backend import InferenceBackend, UtteranceEmissions
from sonant.inference.ctc_engine import CtcEngine
from sonant.text.vocabulary import Vocabulary, VocabularySpec

PIECES = ("<blank>", "<unk>", "▁", *"abcde")
TOKEN_S, HZ_PER_TOKEN = 0.08, 400


def synthesize(text, rate=16000):
    """A period is a pause of 1.5 s."""
    time_s = np.arange(round(TOKEN_S * rate)) / rate
    waveforms = {piece: 0.3 * np.sin(2 * np.pi * HZ_PER_TOKEN * i * time_s) for i, piece in enumerate(PIECES)}
    waveforms |= {" ": waveforms["▁"], ".": np.zeros(int(1.5 * rate))}
    gap = np.zeros(round(0.04 * rate))
    return np.concatenate([part for char in text for part in (waveforms[char], gap)]).astype(np.float32)


def make_text(word_count, seed=0):
    random = np.random.default_rng(seed)
    return " ".join("".join(random.choice([*"abcde"], random.integers(1, 4))) for _ in range(word_count))


def encode_wav(text):
    soundfile.write(file := io.BytesIO(), synthesize(text), 16000, format="WAV")
    return file.getvalue()


class ToneBackend(InferenceBackend):
    """Records the chunk lengths of each batch. While `gate` is clear, chunks over `gated_frames` block."""

    spec, stride, max_batch_frames, thread_count = FeatureSettings(kind="waveform").spec, 1, 3000, 1

    def __init__(self):
        self.batches, self.gate, self.gated_frames = [], threading.Event(), 0
        self.gate.set()

    def run_batch(self, batch):
        self.batches.append([len(chunk) for chunk in batch])
        assert max(map(len, batch)) <= self.gated_frames or self.gate.wait(60)
        return [UtteranceEmissions(*[self.compute_log_probs(chunk)] * 3) for chunk in batch]

    def compute_log_probs(self, frames):
        spectra = np.abs(np.fft.rfft(frames.astype(np.float32)))[:, :: HZ_PER_TOKEN // 100][:, : len(PIECES)]
        tokens = np.where(spectra.max(1) > 15, spectra.argmax(1), 0)
        probabilities = np.eye(len(PIECES), dtype=np.float32)[tokens] + 1e-4
        # The letter e is almost as probable as d, so that a phrase can change the result.
        probabilities[tokens == PIECES.index("d"), -1] = 0.9
        return np.log(probabilities / probabilities.sum(1, keepdims=True))


def make_engine():
    vocabulary = Vocabulary(VocabularySpec(kind="char", pieces=PIECES))
    return CtcEngine(ToneBackend(), DecodingStrategy(vocabulary, 1, DecodingSettings(language="en")))
