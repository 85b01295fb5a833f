import pytest
import torch
import transformers

from sonant.features.slaney_mel import compute_whisper_log_mel


@pytest.mark.parametrize("bins", [80, 128])
def test_whisper_log_mel_matches_transformers_for_any_padding(bins):
    features = 0.1 * torch.randn(2, 3000, 160, generator=torch.Generator().manual_seed(0))
    lengths = torch.tensor([317, 1])
    actual = compute_whisper_log_mel(features, lengths, bins)
    for index, length in enumerate(lengths):
        samples = features[index, :length].flatten().numpy()
        extracted = transformers.WhisperFeatureExtractor(bins)(samples, sampling_rate=16000)
        expected = torch.tensor(extracted.input_features[0]).T
        torch.testing.assert_close(actual[index], expected, atol=1e-3, rtol=0)
        unpadded = compute_whisper_log_mel(features[index : index + 1, :length], length[None], bins)
        torch.testing.assert_close(unpadded[0], expected[:length], atol=1e-3, rtol=0)
