"""Neural voice activity detection with Silero VAD, which rejects the loud noise that `vad` passes."""

import functools
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sonant.audio.constants import SAMPLE_RATE
from sonant.inference.onnx_backend import create_session

SPEECH_THRESHOLD = 0.5

_STEP_SAMPLES, _CONTEXT_SAMPLES, _STATE_SHAPE = 512, 64, (1, 1, 128)

_STEP_S = _STEP_SAMPLES / SAMPLE_RATE

_SMOOTHING_STEPS = 3

# The detector misses quiet speech, so this percentile of the magnitudes is scaled to this level.
_LEVEL_PERCENTILE, _LEVEL = 99.9, 0.4


class SpeechActivity:
    def __init__(self, waveform: np.ndarray) -> None:
        """`waveform` holds at least one sample, in any shape."""
        samples = waveform.astype(np.float32).ravel()
        samples -= samples.mean()
        samples *= _LEVEL / max(float(np.percentile(np.abs(samples), _LEVEL_PERCENTILE)), 1e-5)
        padded = np.pad(samples.clip(-1, 1), (_CONTEXT_SAMPLES, _STEP_SAMPLES - 1))
        windows = sliding_window_view(padded, _CONTEXT_SAMPLES + _STEP_SAMPLES)[::_STEP_SAMPLES].copy()
        state = np.zeros(_STATE_SHAPE, np.float32)
        [probabilities] = _load_session().run(["speech_probs"], {"input": windows, "h": state, "c": state})
        self.speech_times_s = np.flatnonzero(probabilities > SPEECH_THRESHOLD) * _STEP_S
        smoothed = np.convolve(probabilities.ravel(), np.ones(_SMOOTHING_STEPS) / _SMOOTHING_STEPS)
        self.peak_probability = float(smoothed.max())

    def get_speech_duration_s(self, start_s: float, end_s: float) -> float:
        first, end = self.speech_times_s.searchsorted([start_s, end_s]).tolist()
        return (end - first) * _STEP_S

    def trim_span(self, start_s: float, end_s: float) -> tuple[float, float]:
        """Remove the non-speech at both ends of a span. A span without speech is unchanged."""
        # Each step is widened by one step, since the detector reacts late to an onset.
        times_s = self.speech_times_s
        inside = times_s[(times_s + _STEP_S > start_s) & (times_s - _STEP_S < end_s)]
        if not len(inside):
            return start_s, end_s
        return max(start_s, float(inside[0]) - _STEP_S), min(end_s, float(inside[-1]) + _STEP_S)


@functools.cache
def _load_session() -> Any:
    # Importing the package would limit torch to one thread.
    package = find_spec("silero_vad")
    assert package and package.origin
    return create_session(Path(package.origin).parent / "data" / "silero_vad_16k_sequence.onnx", 1)
