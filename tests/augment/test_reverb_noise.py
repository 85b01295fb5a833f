"""Waveform augmentation, and reverberation, noise and gain on both waveforms and filterbanks."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tiny
from sonant.augment import rir_noise_files
from sonant.augment.pipeline import perturb_acoustics, perturb_features, perturb_timing
from sonant.augment.recordings import collate_with_recordings, load_recordings
from sonant.augment.settings import AugmentSettings
from sonant.augment.spectrogram import augment_normalized
from sonant.augment.waveform import perturb_speed
from sonant.corpus.source_fingerprint import fingerprint_files
from sonant.dataset.batch import AudioBatch
from sonant.dataset.collation import pad_features
from sonant.errors import SonantError
from sonant.features.extraction import load_features
from sonant.features.log_mel import compute_log_mel
from sonant.features.settings import FeatureSettings, FeatureSpec
from sonant.utils.padding import make_non_pad_mask
from sonant_pipelines.project.scaffold import DEMO_DIRECTORY

WAVEFORM, FBANK = FeatureSettings(kind="waveform").spec, FeatureSpec()
parametrize_spec = pytest.mark.parametrize("spec", [WAVEFORM, FBANK], ids=["waveform", "fbank"])


def make_settings(**settings):
    disabled = {"speed": 0, "time_warp_s": 0, "frequency_warp": 0, "noise_snr_db": None}
    return AugmentSettings(**disabled | settings)


def load_speech(spec=WAVEFORM):
    utterances = [
        load_features(DEMO_DIRECTORY / f"dev/{name}.opus", WAVEFORM) / 8 for name in ("lee-00", "f5-01")
    ]
    audio, lengths = pad_features(utterances, torch.device("cpu"))
    return audio if spec == WAVEFORM else compute_log_mel(audio, lengths, WAVEFORM), lengths


def make_tone(hertz, frames=100):
    phase = 2 * torch.pi * hertz / 16000 * torch.arange(frames * 160.0).double()
    return phase.sin().float().view(1, -1, 160)


def make_white_noise(samples):
    return np.random.default_rng(0).normal(0, 0.1, samples)


def to_decibels(ratio):
    return 10 * torch.log10(ratio)


def load_and_perturb_acoustics(features, lengths, settings, spec):
    recordings = load_recordings(np.arange(len(features)), features.shape[1], settings)
    return perturb_acoustics(features, lengths, settings, spec, recordings)


def load_and_perturb_features(features, lengths, settings, spec):
    recordings = load_recordings(np.arange(len(features)), features.shape[1], settings)
    return perturb_features(AudioBatch(features, lengths, features.shape[1], recordings), settings, spec)


@pytest.fixture(autouse=True)
def write_audio(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)

    def write_audio(name, samples, rate=16_000):
        Path(name).parent.mkdir(exist_ok=True)
        soundfile.write(name, samples, rate, "FLOAT" if name.endswith(".wav") else None)
        return {"path": name, "probability": 1}

    return write_audio


@pytest.fixture
def full_settings(write_audio):
    rir = write_audio(
        "room.wav", np.r_[np.zeros(700), 1, make_white_noise(6000) * np.exp(-np.arange(6000) / 1000)]
    )
    return AugmentSettings(
        rooms=rir, noises=write_audio("noise.flac", make_white_noise(30_000), 44_100), volume_db=6
    )


@pytest.mark.parametrize("speed", [0.5, 0.9, 1.1, 1.5])
def test_speed_perturbation_changes_pitch_and_length(speed):
    audio, lengths = perturb_speed(make_tone(1000), torch.tensor([100]), speed)
    assert lengths == int(100 / speed)
    torch.testing.assert_close(audio[:, 1:60], make_tone(1000 * speed)[:, 1:60], atol=1e-3, rtol=0)


def test_speed_perturbation_does_not_alias():
    assert perturb_speed(make_tone(7500), torch.tensor([100]), 1.15)[0][:, 1:80].abs().max() < 0.01


def test_waveform_time_warp_preserves_pitch_without_clicks():
    audio, _ = perturb_timing(make_tone(230), torch.tensor([100]), make_settings(time_warp_s=0.05), WAVEFORM)
    assert not audio.allclose(make_tone(230), atol=0.1) and audio.flatten().diff().abs().max() < 0.11


@parametrize_spec
def test_disabled_augmentation_is_the_identity(spec):
    features, lengths = load_speech(spec)
    valid = make_non_pad_mask(lengths, features.shape[1])
    assert load_and_perturb_features(features, lengths, make_settings(), spec)[0][valid].equal(
        features[valid]
    )


@pytest.mark.parametrize("noise_s", [0.3, 50])
@pytest.mark.parametrize("snr_db", [10, (10, 10)])
def test_noise_is_added_at_the_snr_excluding_pauses(write_audio, noise_s, snr_db):
    audio = torch.cat([0.1 * make_tone(440), 0 * make_tone(440)], 1)
    noises = write_audio("noise.wav", make_white_noise(int(noise_s * 8000)), 8000) | {"snr_db": snr_db}
    added = (
        load_and_perturb_acoustics(audio, torch.tensor([200]), make_settings(noises=noises), WAVEFORM) - audio
    )
    assert to_decibels(0.005 / added.square().mean()) == pytest.approx(10, abs=0.05)
    assert added[0, -1].any()


def test_long_noise_is_sampled_uniformly_and_read_in_chunks(write_audio):
    path = Path(write_audio("ramp.wav", np.linspace(0, 1, 100 * 16_000))["path"])
    segments = [rir_noise_files.sample_noise(path, draws, 16_000) for draws in torch.rand(200, 3).tolist()]
    assert np.histogram([segment[0] for segment in segments], 10, (0, 1))[0].min() > 5
    assert all((np.diff(segment) > 0).all() for segment in segments)
    assert len(rir_noise_files._load_chunk(path.absolute(), 0)) == rir_noise_files.CHUNK_S * 16_000


@parametrize_spec
def test_rir_with_only_delay_and_attenuation_is_the_identity(write_audio, spec):
    features, lengths = load_speech(spec)
    rooms = write_audio("r.wav", np.r_[np.zeros(900), 0.2, np.zeros(50)])
    augmented = load_and_perturb_acoustics(features, lengths, make_settings(rooms=rooms), spec)
    valid = make_non_pad_mask(lengths, features.shape[1])
    audible = features[valid] > (0 if spec == FBANK else -1)
    torch.testing.assert_close(augmented[valid][audible], features[valid][audible], atol=1e-3, rtol=0)


def test_reverb_convolves_and_preserves_power(write_audio):
    audio = torch.tensor(make_white_noise(16_000)).float().view(1, -1, 160)
    response = np.r_[1, np.zeros(999), 0.4]
    augmented = load_and_perturb_acoustics(
        audio, torch.tensor([100]), make_settings(rooms=write_audio("r.wav", response)), WAVEFORM
    )
    expected = np.convolve(audio.flatten(), response)[:16_000]
    np.testing.assert_allclose(augmented.flatten(), expected * float(audio.std()) / expected.std(), atol=1e-4)


@pytest.mark.parametrize("name", ["rooms", "noises", "volume_db", "noise_snr_db"])
def test_filterbank_augmentation_approximates_waveform_augmentation(full_settings, name):
    settings, augmented = (
        make_settings(**{name: (0, 0) if name == "noise_snr_db" else getattr(full_settings, name)}),
        {},
    )
    for spec in WAVEFORM, FBANK:
        features, lengths = load_speech(spec)
        torch.manual_seed(0)
        output = load_and_perturb_acoustics(features, lengths, settings, spec)
        augmented[spec] = compute_log_mel(output, lengths, spec)[0, : lengths[0] - 3]
    clean = load_speech(FBANK)[0][0, : lengths[0] - 3]
    error = augmented[FBANK] - augmented[WAVEFORM]
    assert error.abs().mean() < 0.7 * (clean - augmented[WAVEFORM]).abs().mean()
    assert error.mean().abs() < 0.6  # 2.6 dB


@pytest.mark.parametrize("name", ["rooms", "noises"])
def test_probability_applies_per_utterance(full_settings, name):
    audio = 0.1 * make_tone(440, 16).expand(200, -1, -1)
    settings = make_settings(**{name: dict(getattr(full_settings, name), probability=0.3)})
    augmented = load_and_perturb_acoustics(audio, torch.full((200,), 16), settings, WAVEFORM)
    assert (augmented != audio).any((1, 2)).float().mean() == pytest.approx(0.3, abs=0.1)


def test_recordings_depend_only_on_the_seed_of_their_utterance(full_settings):
    whole, part = (load_recordings(np.arange(first, 4), 50, full_settings) for first in (0, 2))
    assert whole.noises.samples[2:].equal(part.noises.samples)
    assert not whole.noises.samples[0].equal(whole.noises.samples[1])


@pytest.mark.parametrize("make_trainer", [tiny.make_pretrainer, tiny.make_finetuner])
def test_loader_reads_the_files_and_forward_does_not(prepared, full_settings, make_trainer, monkeypatch):
    trainer = make_trainer(
        prepared, tiny.make_context(), augment=full_settings.model_copy(update={"speed": 0.5})
    )
    steps = list(trainer.loader.iter_steps(0, 6))
    monkeypatch.delattr(rir_noise_files, "_select_file")
    assert all(trainer.train_step(step_data).isfinite().all() for step_data in steps)


def test_volume_perturbation_alone_never_exceeds_full_scale():
    augmented = load_and_perturb_acoustics(
        0.5 * make_tone(400, 16).expand(100, -1, -1),
        torch.full((100,), 16),
        make_settings(volume_db=12),
        WAVEFORM,
    )
    peaks = augmented.amax((1, 2))
    assert 0.125 < peaks.min() < 0.15 and peaks.max() == pytest.approx(1)


@parametrize_spec
def test_silent_and_empty_utterances_stay_finite_and_low_energy(full_settings, write_audio, spec):
    lengths, silence = torch.tensor([32, 0, 1]), torch.zeros(3, 32, 160)
    features = silence if spec == WAVEFORM else compute_log_mel(silence, lengths, WAVEFORM)
    for settings in full_settings, make_settings(noises=write_audio("silence.wav", np.zeros(100))):
        augmented, _ = load_and_perturb_features(features, lengths, settings, spec)
        assert augmented.isfinite().all() and augmented[0].max() < (1e-2 if spec == WAVEFORM else 0)


@parametrize_spec
def test_seeded_output_is_invariant_to_padding_and_autocast(full_settings, spec):
    features, lengths = load_speech(spec)
    noisy = torch.where(make_non_pad_mask(lengths, features.shape[1])[..., None], features, 9)
    results, before = [], noisy.clone()
    for inputs, autocast in (features, False), (noisy, True):
        torch.manual_seed(1)
        with torch.autocast("cpu", enabled=autocast):
            augmented, new_lengths = load_and_perturb_features(inputs, lengths, full_settings, spec)
        results.append(augmented[make_non_pad_mask(new_lengths, augmented.shape[1])])
    assert results[0].equal(results[1]) and noisy.equal(before)


@parametrize_spec
def test_no_operation_mixes_devices(full_settings, spec, monkeypatch):
    """The meta device substitutes for a GPU. It has no values, so scalar reads return a constant."""

    class SingleDeviceMode(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            devices = {leaf.device.type for leaf in tree_leaves(args) if torch.is_tensor(leaf) and leaf.ndim}
            assert len(devices) <= 1, operation
            if operation is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
                return 40
            return operation(*args, **kwargs or {})

    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: contextlib.nullcontext())
    utterances = [np.zeros((length, spec.bins), np.float16) for length in (48, 9)]
    audio = collate_with_recordings(utterances, np.arange(2), full_settings).to(torch.device("meta"))
    with SingleDeviceMode():
        assert augment_normalized(*perturb_features(audio, full_settings, spec), full_settings).is_meta


def test_file_list_is_equivalent_to_its_directory(write_audio):
    for name in "a.wav", "big hall.flac", "c d.ogg":
        write_audio(f"rooms/{name}", make_white_noise(800))
    Path("rooms/README.txt").write_text("notes")
    Path("rooms/rir.scp").write_text("\ufeffone\trooms/a.wav\r\n\r\nbig hall.flac\r\nthree c d.ogg \r\n")
    scanned, listed = (
        make_settings(rooms={"path": path}).list_files() for path in ("rooms", "rooms/rir.scp")
    )
    assert len(scanned) == 3 and [file.resolve() for file in listed] == [file.resolve() for file in scanned]

    before = fingerprint_files(scanned, Path("cache"))
    assert fingerprint_files(listed, Path("cache")) == before
    write_audio("rooms/a.wav", make_white_noise(900))
    assert fingerprint_files(scanned, Path("cache")) != before


def test_id_in_file_list_is_not_parsed_as_part_of_the_path(write_audio):
    for name in "a.wav", "small/a.wav":
        write_audio(name, make_white_noise(800))
    Path("list").write_text("one small/a.wav\n")
    assert make_settings(rooms={"path": "list"}).list_files() == [Path("small/a.wav")]


@pytest.mark.parametrize("suffix", ["mp3", "ogg"])
def test_compressed_noise_is_read_at_an_offset(write_audio, suffix):
    path = Path(
        write_audio(f"noise.{suffix}", np.r_[np.zeros(90_000), make_white_noise(90_000)], 8000)["path"]
    )
    quiet, loud = (rir_noise_files.sample_noise(path, [0, draw, 0.5], 8000).std() for draw in (0, 0.9))
    assert quiet < 1e-3 and loud > 0.05


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing", "no such file or directory: missing"),
        ("empty", "contains no audio"),
        ("list", "list:1 names no file"),
        ("text.wav", "text.wav is corrupt"),
        ("none.wav", "none.wav: the audio has no samples"),
    ],
)
def test_invalid_audio_paths_are_reported_before_training(write_audio, path, message):
    Path("empty").mkdir()
    for name in "list", "text.wav":
        Path(name).write_text("id sox a.wav -t wav - |\n")
    write_audio("none.wav", np.zeros(0))
    with pytest.raises(SonantError, match=message):
        make_settings(noises={"path": path}).list_files()


def test_silent_rir_and_precomputed_features_are_rejected(write_audio):
    settings = make_settings(rooms=write_audio("r.wav", np.zeros(100)))
    with pytest.raises(SonantError, match=r"r\.wav: the room impulse response is silent"):
        load_and_perturb_acoustics(*load_speech(), settings, WAVEFORM)
    with pytest.raises(SonantError, match=r"augment\.rooms needs audio"):
        perturb_acoustics(*load_speech(FBANK), settings, FeatureSpec(kind="external"), None)
