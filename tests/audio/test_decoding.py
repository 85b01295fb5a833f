import io
import struct
import tracemalloc

import av
import numpy as np
import pytest
import soundfile

from sonant.audio.decoding import decode_audio, iter_waveform_blocks
from sonant.errors import SonantError
from sonant.features.cache import FeatureCache
from sonant.features.settings import FeatureSpec


def make_tone(rate, seconds=1.0):
    """Stereo: silence on the left, 440 Hz on the right."""
    right = 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)
    return np.stack([0 * right, right], axis=1).astype(np.float32)


def encode_audio(samples, rate, format, subtype=None):
    file = io.BytesIO()
    if format not in ("ipod", "webm"):
        soundfile.write(file, samples, rate, subtype, format=format)
        return file.getvalue()
    with av.open(file, "w", format) as container:
        stream = container.add_stream(subtype, rate)
        frame = av.AudioFrame.from_ndarray(samples.T.copy(), "fltp", "stereo")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def decode_waveform(payload):
    return np.concatenate(list(iter_waveform_blocks(payload)))


@pytest.mark.parametrize(
    ("rate", "format", "subtype"),
    [
        (8000, "WAV", "PCM_16"),
        (8000, "WAV", "ULAW"),
        (11_025, "WAV", "PCM_U8"),
        (96_000, "WAVEX", "PCM_24"),
        (44_100, "FLAC", None),
        (22_050, "MP3", None),
        (44_100, "OGG", "VORBIS"),
        (8000, "OGG", "OPUS"),
        (48_000, "OGG", "OPUS"),
        (8000, "NIST", "ULAW"),
        (44_100, "ipod", "aac"),
        (48_000, "webm", "libopus"),
    ],
)
def test_every_format_decodes_to_16_khz(rate, format, subtype):
    samples = decode_waveform(encode_audio(make_tone(rate), rate, format, subtype))
    # AAC pads its last frame.
    assert 16_000 <= len(samples) <= 16_000 + 400 * (subtype == "aac")
    assert np.abs(np.fft.rfft(samples[:16_000])).argmax() == 440
    assert samples[2000:14_000].std() == pytest.approx(0.25 / 2**0.5, rel=0.1)


@pytest.mark.parametrize(("rate", "seconds"), [(16_000, 0.05), (16_000, 2.345), (24_000, 1), (48_000, 3)])
def test_opus_matches_libsndfile(monkeypatch, rate, seconds):
    monkeypatch.setattr("sonant.audio.decoding.BLOCK_SAMPLES", 20_000)
    data = encode_audio(make_tone(rate, seconds), rate, "OGG", "OPUS")
    expected, _ = soundfile.read(io.BytesIO(data), dtype="float32")
    np.testing.assert_allclose(np.concatenate(list(decode_audio(data).blocks)), expected, atol=1e-4)


@pytest.mark.parametrize("declared", [0, 4000, 10**6, 2**32 - 1])
def test_wrong_wav_header_length_is_ignored(declared):
    data = bytearray(encode_audio(make_tone(16_000), 16_000, "WAV"))
    struct.pack_into("<I", data, data.index(b"data") + 4, declared)
    assert len(decode_waveform(bytes(data))) == 16_000


def test_trailing_wav_chunk_is_not_decoded():
    data = encode_audio(make_tone(16_000), 16_000, "WAV") + b"LIST" + struct.pack("<I", 5000) + bytes(5000)
    assert len(decode_waveform(data)) == 16_000


@pytest.mark.parametrize(("format", "subtype"), [("MP3", None), ("OGG", "OPUS"), ("OGG", "VORBIS")])
def test_concatenated_files_are_fully_decoded(format, subtype):
    tag = b"ID3\4\0\0\0\0\0\x20" + bytes(32) if format == "MP3" else b""
    data = b"".join(
        tag + encode_audio(make_tone(16_000, seconds), 16_000, format, subtype) for seconds in (2, 3)
    )
    assert len(decode_waveform(data)) / 16_000 == pytest.approx(5, abs=0.3)


def encode_noise(format, subtype=None):
    return encode_audio(np.random.default_rng(0).normal(0, 0.1, 80_000), 16_000, format, subtype)


def corrupt_bytes(data):
    return data[: len(data) // 3] + bytes(2000) + data[len(data) // 3 + 2000 :]


@pytest.mark.parametrize(
    "make_payload",
    [
        lambda: b"",
        lambda: b"just text\n" * 100,
        lambda: b"RIFF" + bytes(100),
        lambda: b"ffconcat version 1.0\nfile other.wav\n",
        lambda: encode_noise("FLAC")[:50_000],
        lambda: corrupt_bytes(encode_noise("FLAC")),
        lambda: corrupt_bytes(encode_noise("OGG", "OPUS")),
        lambda: encode_audio(np.full(800, np.nan), 16_000, "WAV", "FLOAT"),
        lambda: encode_audio(np.zeros(800), 1, "WAV"),
    ],
)
def test_invalid_audio_is_rejected(make_payload):
    with pytest.raises(SonantError):
        decode_waveform(make_payload())


def test_peak_memory_is_independent_of_duration(tmp_path):
    def measure_peak_bytes(minutes):
        with soundfile.SoundFile(path := tmp_path / "long.flac", "w", 16_000, 1) as file:
            for _ in range(minutes):
                file.write(np.zeros(960_000, np.int16))
        tracemalloc.start()
        assert FeatureCache(tmp_path, FeatureSpec()).add("key", path, -1).duration_s == 60 * minutes
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert measure_peak_bytes(30) < 1.2 * measure_peak_bytes(5)
