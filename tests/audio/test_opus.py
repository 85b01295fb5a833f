import io

import av
import numpy as np
import pytest
import soundfile

from sonant.audio import opus
from sonant.audio.decoding import decode_audio
from sonant.errors import SonantError


def encode_noise(seed=0):
    file = io.BytesIO()
    samples = np.random.default_rng(seed).normal(0, 0.1, 16_000)
    soundfile.write(file, samples, 16_000, format="OGG", subtype="OPUS")
    return file.getvalue()


def decode_samples(payload):
    return np.concatenate(list(decode_audio(payload).blocks))


@pytest.fixture
def disable_libopus(monkeypatch):
    def disable():
        monkeypatch.setattr(av._core, "__file__", "no-such-library")
        opus.load_libopus.cache_clear()
        assert opus.load_libopus() is None

    yield disable
    opus.load_libopus.cache_clear()


def test_libsndfile_fallback_matches_libopus(disable_libopus):
    expected = decode_samples(encode_noise())
    disable_libopus()
    np.testing.assert_allclose(decode_samples(encode_noise()), expected, atol=1e-3)


def test_fallback_fully_decodes_concatenated_files(disable_libopus):
    disable_libopus()
    audio = decode_audio(encode_noise(0) + encode_noise(1))
    assert sum(map(len, audio.blocks)) / audio.sample_rate == pytest.approx(2, abs=0.05)


@pytest.mark.skipif(not opus.load_libopus(), reason="PyAV does not bundle libopus")
@pytest.mark.parametrize(("rate", "channels"), [(44_100, 1), (16_000, 0), (16_000, 3)])
def test_unsupported_rate_or_channel_count_raises(rate, channels):
    with pytest.raises(SonantError, match="header"):
        list(opus.decode_packets([b"\x08abc"], bytes(19), rate, channels, 100, 100))
