import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

from sonant.models.conv_attention.alibi import AlibiBias
from sonant.models.conv_attention.blocks import ConvAttentionLayer, make_layer_context
from sonant.models.settings import EncoderSettings
from sonant.training.blocks import BlockExecutor
from sonant.utils.padding import make_non_pad_mask


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("has_positions", [False, True])
def test_flex_attention_matches_dense_bias(has_positions):
    torch.manual_seed(0)
    queries, keys, values = torch.randn(3, 2, 4, 90, 16)
    valid = make_non_pad_mask(torch.tensor([90, 70]), 90)
    bias = AlibiBias(valid, 4, torch.randint(1, 4, (2, 90)).cumsum(1) if has_positions else None)
    expected = F.scaled_dot_product_attention(queries, keys, values, bias.to_dense())
    actual = bias.compute_flex_attention(queries, keys, values)
    torch.testing.assert_close(actual.transpose(1, 2)[valid], expected.transpose(1, 2)[valid])


def test_layer_on_cuda_is_one_graph_with_flex_attention():
    """Fake tensors need no GPU, except in the backward pass."""
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return lambda *_: (inputs[0], inputs[0])

    with FakeTensorMode(), torch.device("cuda"):
        layer = ConvAttentionLayer(EncoderSettings(width=64, heads=2), has_attention=True)
        x, context = torch.zeros(3, 20, 64), make_layer_context(torch.ones(3, 20, dtype=torch.bool), 2)
    executor = BlockExecutor(torch.nn.ModuleDict({"layers": torch.nn.ModuleList([layer])}), True, False)
    with torch.no_grad(), executor.override_forward(), torch.compiler.set_stance(force_backend=record_graph):
        layer(x, context)
    assert ["flex_attention" in graph.code for graph in graphs] == [True]
