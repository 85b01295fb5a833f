import numpy as np
import pytest
import soundfile

from sonant.audio.channels import iter_mono_blocks, to_mono
from sonant.features.analysis import RecordingAnalyzer
from sonant.features.extraction import load_features
from sonant.features.settings import FeatureSpec

SIGNAL, NOISE = np.random.default_rng(0).normal(0, 0.1, (2, 100_000)).astype(np.float32)


def test_inverted_stereo_gives_the_features_of_mono(tmp_path):
    spec, stereo = FeatureSpec(), np.stack([SIGNAL, -SIGNAL], axis=1)
    soundfile.write(path := tmp_path / "inverted.wav", stereo, 16_000, "FLOAT")
    expected = load_features(SIGNAL, spec)
    for audio in path, stereo, stereo.T:
        np.testing.assert_array_equal(load_features(audio, spec), expected)
    np.testing.assert_array_equal(np.concatenate([*RecordingAnalyzer(path, -1).iter_frames(spec)]), expected)


@pytest.mark.parametrize(
    ("channels", "signs"),
    [
        ([SIGNAL, -0.7 * SIGNAL + 0.3 * NOISE + 0.5], [1, -1]),
        ([5 * NOISE, SIGNAL, 0 * SIGNAL, -SIGNAL], [1, 1, 1, -1]),
        ([SIGNAL, -SIGNAL, -SIGNAL, SIGNAL], [1, -1, -1, 1]),
        ([SIGNAL, NOISE], [1, 1]),
        ([SIGNAL, -0.05 * SIGNAL], [1, 1]),
    ],
)
def test_only_cancelling_channels_are_inverted(channels, signs):
    samples = np.stack(channels, axis=1)
    np.testing.assert_allclose(to_mono(samples), (samples * signs).mean(axis=1), atol=1e-6)


@pytest.mark.parametrize("block_samples", [333, 40_000, 100_000])
def test_polarity_change_is_tracked_at_any_block_size(block_samples):
    samples = np.stack([SIGNAL, np.concatenate([SIGNAL[:60_000], -SIGNAL[60_000:]])], axis=1)
    blocks = np.split(samples, range(block_samples, len(samples), block_samples))
    mono = np.concatenate(list(iter_mono_blocks(blocks)))
    np.testing.assert_array_equal(mono, to_mono(samples))
    np.testing.assert_array_equal(mono[:60_000], SIGNAL[:60_000])
    np.testing.assert_array_equal(mono[70_000:], SIGNAL[70_000:])
