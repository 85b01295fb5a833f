import pytest
import torch
from torch import nn

from sonant.training.lora import train_low_rank


@pytest.mark.parametrize("merge_scale", [1, 0.5])
def test_merged_update_is_scaled(merge_scale):
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(4, 3)), torch.randn(2, 4)
    initial = module(x)
    with train_low_rank(module, 2, merge_scale):
        for parameter in module.parameters():
            if parameter.requires_grad:
                nn.init.normal_(parameter)
        update = module(x) - initial

    assert update.abs().min() > 0 and type(module[0]) is nn.Linear
    torch.testing.assert_close(module(x) - initial, merge_scale * update)
