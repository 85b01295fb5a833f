"""Encoder configuration, with the field names and defaults of transformers' `Wav2Vec2BertConfig`."""

from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from sonant.models.checkpoints.files import CheckpointConfig


class W2vBertConfig(CheckpointConfig):
    sampling_rate: Literal[16000] = 16000
    num_mel_bins: Literal[80] = 80
    feature_projection_input_dim: Literal[160] = 160

    num_hidden_layers: PositiveInt = 24
    hidden_size: PositiveInt = 1024
    num_attention_heads: PositiveInt = 16
    intermediate_size: PositiveInt = 4096
    hidden_act: Literal["swish", "silu", "gelu", "relu"] = "swish"
    layer_norm_eps: PositiveFloat = 1e-5
    conv_depthwise_kernel_size: PositiveInt = 31
    position_embeddings_type: Literal["relative_key"] = "relative_key"
    left_max_position_embeddings: NonNegativeInt = 64
    right_max_position_embeddings: NonNegativeInt = 8
    hidden_dropout: float = 0.0

    add_adapter: bool = False
    """Adapter layers follow the Conformer layers, and each halves the frame rate."""
    num_adapter_layers: PositiveInt = 1
    adapter_kernel_size: Literal[3] = 3
    adapter_stride: Literal[2] = 2
    adapter_act: Literal["swish", "silu", "gelu", "relu"] = "relu"
    output_hidden_size: PositiveInt | None = None
    use_intermediate_ffn_before_adapter: Literal[False] = False

    @model_validator(mode="after")
    def _check_adapter_width(self) -> Self:
        if self.add_adapter and self.output_hidden_size not in (None, self.hidden_size):
            raise ValueError(f"output_hidden_size must equal hidden_size ({self.hidden_size})")
        return self

    @property
    def adapter_layer_count(self) -> int:
        return self.num_adapter_layers if self.add_adapter else 0
