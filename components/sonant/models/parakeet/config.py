"""Encoder configuration, with the field names and defaults of transformers' `ParakeetEncoderConfig`."""

from typing import Literal

from pydantic import PositiveInt

from sonant.models.checkpoints.files import CheckpointConfig


class ParakeetConfig(CheckpointConfig):
    sampling_rate: Literal[16000] = 16000
    hop_length: Literal[160] = 160
    n_fft: Literal[512] = 512
    win_length: Literal[400] = 400
    preemphasis: Literal[0.97] = 0.97  # type: ignore[valid-type]
    num_mel_bins: PositiveInt = 80

    subsampling_factor: Literal[4, 8] = 8
    subsampling_conv_channels: PositiveInt = 256
    subsampling_conv_kernel_size: Literal[3] = 3
    subsampling_conv_stride: Literal[2] = 2
    scale_input: bool = True

    num_hidden_layers: PositiveInt = 24
    hidden_size: PositiveInt = 1024
    num_attention_heads: PositiveInt = 8
    intermediate_size: PositiveInt = 4096
    conv_kernel_size: PositiveInt = 9
    hidden_act: Literal["silu"] = "silu"
    attention_bias: bool = True
    convolution_bias: bool = True
    dropout: float = 0.0
