"""One encoder for all four model types, which differ only in normalisation and positional encoding."""

from typing import Any

import torch
from torch import Tensor, nn

from sonant.audio.constants import HOP_LENGTH
from sonant.features.settings import FeatureSettings
from sonant.models.encoder import Encoder, FeatureTransform
from sonant.models.wav2vec2.config import Wav2Vec2EncoderConfig
from sonant.models.wav2vec2.feature_encoder import FeatureEncoder
from sonant.models.wav2vec2.transformer import TransformerStack
from sonant.utils.padding import make_non_pad_mask


class Wav2Vec2Encoder(Encoder):
    """Built on the meta device; load weights with `load_state_dict(..., assign=True)`.

    The feature encoder is always frozen, as in these models' fine-tuning recipes.
    """

    spec = FeatureSettings(kind="waveform").spec

    def __init__(self, config: Wav2Vec2EncoderConfig) -> None:
        super().__init__()
        self.config, self.width, self.stride = config, config.hidden_size, config.hop_samples // HOP_LENGTH
        self.language = config.language
        channels = config.conv_dim[-1]
        with torch.device("meta"):
            self.convolutions = FeatureEncoder(config).requires_grad_(False)
            self.norm = nn.LayerNorm(channels, config.layer_norm_eps) if config.feat_proj_layer_norm else None
            self.projection = nn.Linear(channels, self.width)
            self.blocks = TransformerStack(config)

    def get_config(self) -> dict[str, Any]:
        return {"hub": self.config.model_dump()}

    def pre_encode(
        self, features: Tensor, lengths: Tensor, mask: FeatureTransform | None = None
    ) -> tuple[Tensor, Tensor]:
        """`mask` applies to the feature encoder's output, as in these models' pretraining."""
        x = self.convolutions(features.flatten(1), lengths * HOP_LENGTH)
        x, lengths = self.projection(self.norm(x) if self.norm else x), self.get_output_lengths(lengths)
        return mask_embeddings(x, lengths, self.stride, mask), make_non_pad_mask(lengths, x.shape[1])

    def get_output_lengths(self, lengths: Tensor) -> Tensor:
        overlap = self.config.receptive_field_samples - self.config.hop_samples
        return (lengths * HOP_LENGTH - overlap).clamp(min=0) // self.config.hop_samples


def mask_embeddings(x: Tensor, lengths: Tensor, stride: int, mask: FeatureTransform | None) -> Tensor:
    """Upsample `x` by `stride` while applying `mask`, which expects 10 ms frames."""
    return mask(x.repeat_interleave(stride, 1), lengths * stride)[:, ::stride] if mask else x
