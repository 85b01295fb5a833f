"""Encoder configuration, with the field names and defaults of Hugging Face's `config.json`."""

import math
from typing import Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from sonant.audio.constants import HOP_LENGTH
from sonant.models.checkpoints.files import CheckpointConfig


class Wav2Vec2EncoderConfig(CheckpointConfig):
    model_type: Literal["wav2vec2", "hubert", "wavlm", "data2vec-audio"]
    sampling_rate: Literal[16000] = 16000
    do_normalize: bool = True

    conv_dim: tuple[PositiveInt, ...] = (512,) * 7
    conv_kernel: tuple[PositiveInt, ...] = (10, 3, 3, 3, 3, 2, 2)
    conv_stride: tuple[PositiveInt, ...] = (5, 2, 2, 2, 2, 2, 2)
    conv_bias: bool = False
    feat_extract_norm: Literal["group", "layer"] = "group"
    feat_extract_activation: Literal["gelu"] = "gelu"
    feat_proj_layer_norm: bool = True

    num_conv_pos_embeddings: PositiveInt = 128
    """Kernel size of the positional convolution; for data2vec, the number of such convolutions."""
    num_conv_pos_embedding_groups: PositiveInt = 16
    conv_pos_kernel_size: PositiveInt = 19
    conv_pos_batch_norm: Literal[False] = False
    num_buckets: PositiveInt = 320
    max_bucket_distance: PositiveInt = 800

    num_hidden_layers: PositiveInt = 12
    hidden_size: PositiveInt = 768
    num_attention_heads: PositiveInt = 12
    intermediate_size: PositiveInt = 3072
    hidden_act: Literal["gelu"] = "gelu"
    do_stable_layer_norm: bool = False
    layer_norm_eps: PositiveFloat = 1e-5
    dropout: float = 0.0
    add_adapter: Literal[False] = False
    adapter_attn_dim: PositiveInt | None = None
    """The bottleneck width of MMS's per-language adapter in each layer."""
    language: str | None = None
    """The language of the loaded MMS adapter."""

    @model_validator(mode="after")
    def _check_frame_shift(self) -> Self:
        if self.hop_samples % HOP_LENGTH:
            raise ValueError(f"the frame shift of {self.hop_samples} samples is not a multiple of 10 ms")
        return self

    @property
    def is_data2vec(self) -> bool:
        return self.model_type == "data2vec-audio"

    @property
    def has_group_norm(self) -> bool:
        return self.feat_extract_norm == "group" and not self.is_data2vec

    @property
    def norm_first(self) -> bool:
        return self.do_stable_layer_norm and not self.is_data2vec

    @property
    def hop_samples(self) -> int:
        return math.prod(self.conv_stride)

    @property
    def receptive_field_samples(self) -> int:
        return 1 + sum((k - 1) * math.prod(self.conv_stride[:i]) for i, k in enumerate(self.conv_kernel))
