from typing import get_args

import numpy as np
import pytest
import torch

from sonant.dataset.collation import pad_features
from sonant.errors import SonantError
from sonant.features.extraction import load_features
from sonant.features.featurize import featurize
from sonant.features.log_mel import compute_log_mel
from sonant.features.settings import FeatureSettings, FeatureSpec
from sonant.features.store import FeatureStore
from sonant.models.conv_attention.encoder import ConvAttentionEncoder
from sonant.models.serialization import load_encoder, save_encoder
from sonant.models.settings import EncoderSettings, Normalization
from sonant.utils.padding import make_non_pad_mask
from sonant_pipelines.project import layout

WAVEFORM = FeatureSettings(kind="waveform").spec
CPU = torch.device("cpu")
parametrize_front_end = pytest.mark.parametrize("front_end", ["log_mel", "sinc"])


@pytest.fixture(scope="module")
def store(prepared, tmp_path_factory):
    directory = tmp_path_factory.mktemp("waveforms")
    audio, settings = prepared / layout.CORPUS / "audio.parquet", FeatureSettings(kind="waveform")
    featurize(audio, settings, directory / "store", directory / "cache")
    return FeatureStore(directory / "store")


def build_encoder(store, **settings):
    torch.manual_seed(0)
    config = EncoderSettings(layers=1, width=32, heads=2, front_channels=(4, 8), **settings)
    encoder = ConvAttentionEncoder(config, store.spec)
    encoder.compute_cmvn_statistics(store)
    return encoder.eval()


def make_tone(hertz):
    return torch.sin(2 * torch.pi * hertz * torch.arange(3200) / 16000).view(1, -1, 160), torch.tensor([20])


@pytest.mark.parametrize("bins", [40, 80])
def test_log_mel_matches_stored_filterbanks_under_autocast(store, bins):
    expected = load_features(store[0].astype("f4").ravel(), FeatureSpec(bins=bins))
    with torch.autocast("cpu"):
        actual = compute_log_mel(*pad_features([store[0]], CPU), WAVEFORM, bins)
    np.testing.assert_allclose(actual[0, : len(expected)], expected, atol=0.02)


def test_waveform_cmvn_statistics_match_stored_filterbanks(store, prepared):
    front, stored = build_encoder(store).front_end, FeatureStore(prepared / layout.FEATURES)
    np.testing.assert_allclose(front.mean, stored.mean, atol=0.3)
    np.testing.assert_array_equal(build_encoder(stored).front_end.std, stored.std)


@parametrize_front_end
@pytest.mark.parametrize("normalize", get_args(Normalization))
def test_output_is_invariant_to_padding_and_batch_composition(store, front_end, normalize):
    encoder = build_encoder(store, front_end=front_end, normalize=normalize)
    for frames in 4, 37, 100:
        features = torch.tensor(store[0][20 : 20 + frames]).float()
        batch = torch.randn(2, 208, 160)
        batch[0, :frames] = features
        unbatched = encoder(features[None], torch.tensor([frames]))[0, : frames // 4]
        batched = encoder(batch, torch.tensor([frames, 208]))[0, : frames // 4]
        torch.testing.assert_close(batched, unbatched, rtol=0, atol=1e-5)


@parametrize_front_end
def test_cmvn_modes_give_the_documented_statistics(store, front_end):
    indices = np.flatnonzero(store.index.split == "train")
    features, lengths = pad_features([store[index] for index in indices], CPU)

    def apply_cmvn(name):
        front = build_encoder(store, front_end=front_end, normalize=name).front_end
        bands = front.apply_cmvn(front.compute_filterbank(features, lengths), lengths).detach()
        return bands[make_non_pad_mask(lengths, bands.shape[1])].split(lengths.tolist())

    def is_standardized(frames):
        return frames.mean(0).abs().max() < 1e-3 and (frames.std(0) - 1).abs().max() < 0.02

    assert is_standardized(torch.cat(apply_cmvn("global"))) and not is_standardized(apply_cmvn("global")[0])
    assert all(map(is_standardized, apply_cmvn("utterance_mean_variance")))
    centred = apply_cmvn("utterance_mean")[0]
    assert centred.mean(0).abs().max() < 1e-3 and not is_standardized(centred)
    assert apply_cmvn("none")[0].mean() > 1


def test_masks_fill_with_the_mean_when_cmvn_is_disabled(store):
    front = build_encoder(store, normalize="none").front_end
    front.convolutions.register_forward_pre_hook(lambda _, inputs: captured.append(inputs[0]))
    captured = []
    front(*make_tone(440), lambda x, lengths: 0 * x)
    assert captured[0][0, 0, 3].equal(front.mean)


@pytest.mark.parametrize("scale", ["mel", "bark"])
@pytest.mark.parametrize("hertz", [500, 3000, 7000])
def test_tone_peaks_in_the_sinc_band_of_its_frequency(store, scale, hertz):
    sinc = build_encoder(store, front_end="sinc", sinc={"scale": scale}).front_end.sinc
    centres, widths = sinc.get_passbands()
    peak_bands = sinc.compute_envelopes(*make_tone(hertz))[0, 1:18].argmax(1)
    assert ((centres[peak_bands] - hertz).abs() < widths[peak_bands] / 2).all()


def test_sinc_receptive_field_is_one_window(store):
    front = build_encoder(store, front_end="sinc", normalize="global").front_end
    audio, lengths = torch.randn(1, 20, 160, requires_grad=True), torch.tensor([20])
    front.sinc(front.apply_cmvn(front.compute_filterbank(audio, lengths), lengths), lengths)[
        0, 5
    ].sum().backward()
    indices = audio.grad.flatten().nonzero()
    assert indices.min() == 5 * 160 - 1 and indices.max() < 5 * 160 + 400  # pre-emphasis adds one past sample


def test_sinc_filters_have_finite_gradients_with_silence_and_are_serialized(store, tmp_path):
    encoder = build_encoder(
        store, front_end="sinc", normalize="utterance_mean_variance", sinc={"filters": 16}
    )
    batch = pad_features([store[0], np.zeros((50, 160), "f2")], CPU)
    with torch.autocast("cpu"):
        encoder(*batch)[..., 0].sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in encoder.front_end.sinc.parameters())
    torch.optim.Adam(encoder.parameters(), 0.01).step()
    save_encoder(encoder, tmp_path)
    assert load_encoder(tmp_path).eval()(*batch).equal(encoder(*batch))


@pytest.mark.parametrize(("kind", "remedy"), [("fbank", "featurize.kind"), ("external", "as audio")])
def test_sinc_rejects_non_waveform_features(kind, remedy):
    with pytest.raises(SonantError, match=remedy):
        ConvAttentionEncoder(EncoderSettings(front_end="sinc"), FeatureSpec(kind=kind))
