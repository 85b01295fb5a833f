import pytest
import torch

from sonant.objectives.masking import apply_channel_mask, sample_time_mask
from sonant.objectives.pretrain_settings import PretrainSettings
from sonant.utils.padding import make_non_pad_mask


def sample_mask(valid, kind, probability=0.65):
    torch.manual_seed(0)
    return sample_time_mask(valid, PretrainSettings(mask=kind, mask_probability=probability, mask_frames=10))


@pytest.mark.parametrize(("kind", "fraction"), [("span", 0.49), ("block", 0.65), ("inverse_block", 0.65)])
def test_masks_exclude_padding_and_ignore_batch_composition(kind, fraction):
    valid = make_non_pad_mask(torch.tensor([200, 10, 3] * 200), 208)
    masked, unpadded = sample_mask(valid, kind), sample_mask(torch.ones(200, 200, dtype=torch.bool), kind)

    assert not masked[~valid].any()
    assert ((masked.sum(1) > 0) & (masked.sum(1) < valid.sum(1))).all()
    assert masked[::3, :200].numpy().mean() == pytest.approx(unpadded.numpy().mean(), abs=0.02)
    assert unpadded.numpy().mean() == pytest.approx(fraction, abs=0.02)


def test_block_mask_count_is_exact_and_inverse_blocks_are_contiguous():
    valid = torch.ones(100, 200, dtype=torch.bool)
    blocks, inverse = sample_mask(valid, "block", 0.8), sample_mask(valid, "inverse_block", 0.8)

    assert blocks.sum(1).unique().tolist() == [160]
    assert (~inverse[:, 1:] & ~inverse[:, :-1]).sum() > 0.7 * (~inverse).sum()


def test_channel_mask_is_constant_over_time():
    torch.manual_seed(0)
    output = apply_channel_mask(torch.ones(200, 5, 128), 0.25, 8)
    assert output.equal(output[:, :1].expand_as(output))
    assert output.mean() == pytest.approx(0.78, abs=0.02)
