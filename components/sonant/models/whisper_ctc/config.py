"""Encoder configuration. Whisper's fields have the names and defaults of transformers' `WhisperConfig`."""

import math
from typing import Literal

from pydantic import PositiveInt

from sonant.models.checkpoints.files import CheckpointConfig
from sonant.models.settings import CtcHeadSettings


class WhisperCtcConfig(CheckpointConfig):
    num_mel_bins: PositiveInt = 80
    max_source_positions: PositiveInt = 1500
    encoder_layers: PositiveInt = 4
    d_model: PositiveInt = 384
    encoder_attention_heads: PositiveInt = 6
    encoder_ffn_dim: PositiveInt = 1536
    activation_function: Literal["gelu"] = "gelu"

    head: CtcHeadSettings
    head_dropout: float

    @property
    def kept_layer_count(self) -> int:
        return max(1, math.floor(self.encoder_layers * self.head.kept_layers + 0.5))
