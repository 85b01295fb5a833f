import pytest
import torch

import tiny
from sonant.utils.padding import make_non_pad_mask


@pytest.fixture(params=["loudness", "spectrum"])
def encoder(request):
    return tiny.make_encoder(normalize=request.param).eval()


@pytest.mark.parametrize("frames", [4, 37, 98, 99, 100, 101])
def test_output_is_invariant_to_batch_composition_and_padding_values(encoder, frames):
    batch, lengths = 3 * torch.randn(2, 1000, 80) + 10, torch.tensor([frames, 1000])
    valid = make_non_pad_mask(lengths, 1000)[..., None]
    unbatched = encoder(batch[:1, :frames], lengths[:1])[0, : frames // 4]

    for padding in torch.zeros(()), 100 * torch.randn_like(batch):
        batched = encoder(torch.where(valid, batch, padding), lengths)
        torch.testing.assert_close(batched[0, : frames // 4], unbatched, rtol=0, atol=1e-5)


def test_gain_is_always_cancelled_and_frequency_response_only_by_spectrum_cmvn(encoder):
    features, lengths = torch.randn(1, 100, 80), torch.tensor([100])

    def is_invariant_to(offset):
        return torch.allclose(encoder(features + offset, lengths), encoder(features, lengths), atol=1e-4)

    assert is_invariant_to(6)
    assert is_invariant_to(torch.linspace(-1, 1, 80)) == (encoder.settings.normalize == "spectrum")
