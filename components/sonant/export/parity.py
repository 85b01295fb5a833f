"""Compares an exported graph with PyTorch, at lengths and batch sizes other than the traced ones."""

import numpy as np

from sonant.audio.constants import HOP_LENGTH, SAMPLE_RATE
from sonant.errors import SonantError
from sonant.features.extraction import load_features
from sonant.features.settings import FeatureSpec
from sonant.inference.backend import InferenceBackend, UtteranceEmissions

BATCH_LENGTHS = (37,), (901,), (37, 22, 30), (901, 37, 258)
"""The frame count of each utterance, per batch."""

TOLERANCES = {"float32": 0.002, "int8": 0.4}


class ParityCheck:
    def __init__(self, reference: InferenceBackend) -> None:
        lengths = {frames for batch in BATCH_LENGTHS for frames in batch}
        self.features = {frames: synthesize_features(frames, reference.spec) for frames in lengths}
        self.expected = {
            frames: _concatenate_log_probs(reference.run_batch([features])[0])
            for frames, features in self.features.items()
        }

    def __call__(self, exported: InferenceBackend, precision: str) -> float:
        """Return the log probabilities' RMS error relative to their standard deviation.

        Pooled over all utterances: on a few frames of synthetic audio, int8 can change the predicted token.
        """
        actual, expected = [], []
        for batch in BATCH_LENGTHS:
            outputs = exported.run_batch([self.features[frames] for frames in batch])
            for frames, emissions in zip(batch, outputs, strict=True):
                actual.append(_concatenate_log_probs(emissions))
                expected.append(self.expected[frames])
        error = np.inf
        if [x.shape for x in actual] == [x.shape for x in expected]:
            result, reference = np.concatenate(actual), np.concatenate(expected)
            error = float(np.sqrt(np.mean((result - reference) ** 2) / (reference.var() + 1e-9)))
        if not error <= (tolerance := TOLERANCES[precision]):
            raise SonantError(
                f"the {precision} graph differs from PyTorch by {error:.1%} (tolerance {tolerance:.1%}); "
                "nothing was written"
            )
        return error


def _concatenate_log_probs(emissions: UtteranceEmissions) -> np.ndarray:
    """Concatenate both heads' mean-centred log probabilities."""
    return np.concatenate([x - x.mean() for x in (emissions.tokens, emissions.phones) if x.shape[1]], 1)


def synthesize_features(frames: int, spec: FeatureSpec) -> np.ndarray:
    """Return features of a speech-like harmonic signal with randomly varying pitch, gain and timbre."""
    rng = np.random.default_rng(frames)
    if spec.kind == "external":
        return rng.normal(size=(frames, spec.bins)).astype(np.float16)
    time_s = np.arange((frames + 2) * HOP_LENGTH) / SAMPLE_RATE

    def sample_contour() -> np.ndarray:
        return np.interp(time_s, np.arange(frames) / 8, rng.random(frames))

    phase = 2 * np.pi * np.cumsum(100 + 100 * sample_contour()) / SAMPLE_RATE
    voice = np.sum([sample_contour() ** 4 * np.sin(k * phase) / k for k in range(1, 30)], 0)
    return load_features(0.2 * sample_contour() * voice + 0.003 * rng.normal(size=len(time_s)), spec)[:frames]
