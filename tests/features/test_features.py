import io

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchaudio.compliance import kaldi

from sonant.errors import SonantError
from sonant.features.extraction import iter_feature_blocks, iter_frame_blocks, load_features
from sonant.features.fbank import iter_fbank_blocks
from sonant.features.settings import FeatureSettings, FeatureSpec

SPEC = FeatureSpec()
WAVEFORM = FeatureSettings(kind="waveform").spec
NOISE = np.random.default_rng(0).normal(0, 0.1, 90_000).astype(np.float32)


def assert_matches_torchaudio(samples, bins=80):
    expected = kaldi.fbank(torch.from_numpy(samples)[None] * 32768, num_mel_bins=bins).numpy()
    # Float16 has a relative precision of 1/2,048.
    np.testing.assert_allclose(load_features(samples, FeatureSpec(bins=bins)), expected, rtol=5e-4, atol=5e-3)


@pytest.mark.parametrize("bins", [8, 40, 80, 126])
@pytest.mark.parametrize("length", [400, 559, 560, 41_200, 41_360, 90_000])
def test_filterbanks_match_torchaudio(bins, length):
    assert_matches_torchaudio(NOISE[:length] + 0.05, bins)


def test_silence_matches_torchaudio():
    assert_matches_torchaudio(np.zeros(1000, np.float32))


def test_speech_matches_torchaudio(shared_data):
    for file in sorted(shared_data.glob("an4/wav/*/*/*.flac"))[::100]:
        assert_matches_torchaudio(soundfile.read(file, dtype="float32")[0])


@given(st.lists(st.integers(0, len(NOISE)), max_size=5))
def test_filterbanks_are_invariant_to_block_boundaries(boundaries):
    frames = np.concatenate(list(iter_fbank_blocks(np.split(NOISE, sorted(boundaries)), SPEC)))
    assert np.array_equal(frames, load_features(NOISE, SPEC))


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
def test_features_are_invariant_to_sample_format(tmp_path, subtype):
    samples = np.round(NOISE * 32768) / 32768
    soundfile.write(file := tmp_path / "a.wav", samples, 16_000, subtype)
    for audio in (file, str(file), file.read_bytes()):
        assert np.array_equal(load_features(audio, SPEC), load_features(samples, SPEC))


@given(st.lists(st.integers(0, 1000), max_size=5))
def test_waveform_features_are_samples_in_complete_frames(boundaries):
    frames = np.concatenate(list(iter_frame_blocks(np.split(NOISE[:1000], sorted(boundaries)), WAVEFORM)))
    assert np.array_equal(frames, NOISE[:960].astype(np.float16).reshape(6, 160))
    assert np.array_equal(frames, load_features(NOISE[:1000], WAVEFORM))


@pytest.mark.parametrize("spec", [SPEC, WAVEFORM])
def test_array_input_matches_file_input(tmp_path, spec):
    stereo = (NOISE.reshape(-1, 2) * 32768).astype(np.int16)
    soundfile.write(file := tmp_path / "a.wav", stereo, 8000)
    for samples in stereo, stereo.T, stereo.astype(np.int32) << 16, stereo / 32768:
        assert np.array_equal(
            np.concatenate(list(iter_feature_blocks(samples, spec, 8000))), load_features(file, spec)
        )
    assert not list(iter_feature_blocks(stereo[:0], spec))
    with pytest.raises(SonantError, match="sample rate of 16 Hz"):
        list(iter_feature_blocks(stereo, spec, 16))


def test_input_shorter_than_window_has_no_frames():
    assert load_features(NOISE[:399], SPEC).shape == (0, 80)


def to_npy_bytes(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("source", "kind", "message"),
    [
        (NOISE, "external", "trained on precomputed features and cannot take audio"),
        (np.ones((9, 40)), "external", "takes 80 values per frame"),
        (to_npy_bytes(np.full((9, 80), np.nan)), "external", "NaN"),
        (to_npy_bytes(np.ones((9, 80))).replace(b"(9", b" 9"), "external", "unreadable"),
        (to_npy_bytes(np.array([{}])), "external", "pickle"),
        (to_npy_bytes(np.ones((9, 80))), "fbank", "takes audio"),
        (NOISE * np.nan, "fbank", "NaN"),
        (np.ones(800, np.int64), "fbank", "must be floats"),
        (np.ones((90, 80)), "fbank", "at most 8 channels"),
        ("missing.wav", "fbank", "no such file: missing.wav"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_input_error_names_the_cause(source, kind, message):
    with pytest.raises(SonantError, match=message):
        load_features(source, FeatureSpec(kind=kind))
