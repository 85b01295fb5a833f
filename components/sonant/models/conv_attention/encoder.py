"""The encoder: a front end followed by convolution and attention layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from sonant.features.settings import FeatureSpec
from sonant.features.store import FeatureStore
from sonant.models.conv_attention.blocks import ConvAttentionStack
from sonant.models.conv_attention.front_end import SUBSAMPLING_FACTOR, FrontEnd
from sonant.models.encoder import Encoder, FeatureTransform
from sonant.models.settings import EncoderSettings, Initializer
from sonant.utils.padding import make_non_pad_mask

_INITIALIZERS: dict[Initializer, Callable[[Tensor], Tensor]] = {
    "xavier_uniform": nn.init.xavier_uniform_,
    "xavier_normal": nn.init.xavier_normal_,
    "kaiming_uniform": partial(nn.init.kaiming_uniform_, nonlinearity="relu"),
    "kaiming_normal": partial(nn.init.kaiming_normal_, nonlinearity="relu"),
    "chainer": partial(nn.init.kaiming_normal_, nonlinearity="linear"),  # std = 1 / sqrt(fan_in)
}


def initialize_weights(network: nn.Module, name: Initializer) -> None:
    """Reinitialise every linear and convolution layer with the initializer `name`, and zero its bias."""
    for module in network.modules():
        if name in _INITIALIZERS and isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d):
            _INITIALIZERS[name](module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)


class ConvAttentionEncoder(Encoder):
    stride = SUBSAMPLING_FACTOR

    def __init__(self, settings: EncoderSettings, spec: FeatureSpec) -> None:
        super().__init__()
        self.settings, self.spec, self.width = settings, spec, settings.width
        self.front_end = FrontEnd(settings, spec)
        self.blocks = ConvAttentionStack(settings)
        initialize_weights(self, settings.initializer)

    def get_config(self) -> dict[str, Any]:
        return {
            "encoder": self.settings.model_dump(exclude={"start", "head", "ctc_head", "language", "size"})
        }

    def compute_cmvn_statistics(self, store: FeatureStore) -> None:
        self.front_end.compute_cmvn_statistics(store)

    def pre_encode(
        self, features: Tensor, lengths: Tensor, mask: FeatureTransform | None = None
    ) -> tuple[Tensor, Tensor]:
        x = self.front_end(features, lengths, mask)
        return x, make_non_pad_mask(self.get_output_lengths(lengths), x.shape[1])
