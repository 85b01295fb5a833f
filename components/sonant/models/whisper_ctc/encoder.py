"""Whisper's lower encoder layers on unpadded audio, followed by new convolution and attention layers.

The layer stack has one frame every 40 ms throughout. Whisper's layers run at 20 ms, so their input and
output hold two frames side by side; the last of them normalises and averages each pair.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoderLayer

from sonant.features.settings import FeatureSettings
from sonant.features.slaney_mel import compute_whisper_log_mel
from sonant.models.conv_attention.blocks import ConvAttentionLayer, LayerContext, make_layer_context
from sonant.models.encoder import ContiguousLayerStack, Encoder, FeatureTransform
from sonant.models.settings import EncoderSettings
from sonant.models.whisper_ctc.config import WhisperCtcConfig
from sonant.utils.modules import copy_module
from sonant.utils.padding import (
    compute_masked_mean,
    compute_masked_moments,
    make_attention_bias,
    make_non_pad_mask,
    upsample_mask,
    zero_padding_frames,
)

POOLING_FACTOR = 2

HEAD_ATTENTION_HEADS = 4

VARIANCE_OFFSET = 1e-5


class StackContext(NamedTuple):
    valid: Tensor
    """The non-padding mask at 20 ms."""
    attention_bias: Tensor
    head: LayerContext


class WhisperLayer(WhisperEncoderLayer):
    def __init__(self, config: Any, is_last: bool) -> None:
        super().__init__(config)
        self.is_last = is_last

    def forward(self, x: Tensor, context: StackContext) -> tuple[Tensor, Tensor]:
        batch_size, width = x.shape[0], self.embed_dim
        x = x.reshape(batch_size, -1, width)
        x = x + self.self_attn(self.self_attn_layer_norm(x), attention_mask=context.attention_bias)[0]
        ffn_output = self.fc2(self.activation_fn(self.fc1(self.final_layer_norm(x))))
        x = x + ffn_output
        if self.is_last:
            mean, variance = compute_masked_moments(x.float(), context.valid)
            x = (x - mean) * (variance + VARIANCE_OFFSET).rsqrt() * context.valid[..., None]
            x = x.reshape(batch_size, -1, POOLING_FACTOR, width).mean(2)
        else:
            x = x.reshape(batch_size, -1, POOLING_FACTOR * width)
        return x, ffn_output.reshape(batch_size, -1, POOLING_FACTOR * width)


class HeadLayer(nn.Module):
    def __init__(self, settings: EncoderSettings, input_width: int | None) -> None:
        super().__init__()
        self.project = nn.Linear(input_width, settings.width) if input_width else nn.Identity()
        self.layer = ConvAttentionLayer(settings, has_attention=True)

    def forward(self, x: Tensor, context: StackContext) -> tuple[Tensor, Tensor]:
        return self.layer(self.project(x), context.head)


class WhisperCtcStack(ContiguousLayerStack):
    def __init__(self, config: WhisperCtcConfig) -> None:
        super().__init__()
        self.window_frames, kept_count = config.max_source_positions, config.kept_layer_count
        values = config.model_dump(exclude={"head", "head_dropout"})
        whisper = WhisperConfig(**values, attn_implementation="sdpa")
        with torch.device("meta"):
            self.layers = nn.ModuleList(WhisperLayer(whisper, i == kept_count - 1) for i in range(kept_count))
        head = EncoderSettings(
            width=config.head.width, heads=HEAD_ATTENTION_HEADS, dropout=config.head_dropout
        )
        self.layers.extend(HeadLayer(head, None if i else config.d_model) for i in range(config.head.layers))
        self.norm: nn.Module = nn.LayerNorm(head.width)

    def make_context(self, valid: Tensor, positions: Tensor | None) -> StackContext:
        whisper_valid = upsample_mask(valid, POOLING_FACTOR)
        bias, frame_count = make_attention_bias(whisper_valid), whisper_valid.shape[1]
        # Whisper has positions for 30 s, so longer input attends within consecutive windows.
        if torch.jit.is_tracing() or frame_count > self.window_frames:
            windows = torch.arange(frame_count, device=valid.device) // self.window_frames
            bias = bias + make_attention_bias(windows[:, None] == windows).permute(1, 2, 0, 3)
        return StackContext(whisper_valid, bias, make_layer_context(valid, HEAD_ATTENTION_HEADS))

    def apply_final_norm(self, x: Tensor) -> Tensor:
        return self.norm(x)


class WhisperCtcEncoder(Encoder):
    """Whisper's weights are on the meta device; load them with `assign_weights`."""

    spec = FeatureSettings(kind="waveform").spec
    stride = 2 * POOLING_FACTOR
    blocks: WhisperCtcStack

    def __init__(self, config: WhisperCtcConfig) -> None:
        super().__init__()
        self.config, self.width, self.head_layer_count = config, config.head.width, config.head.layers
        with torch.device("meta"):
            self.conv1 = nn.Conv1d(config.num_mel_bins, config.d_model, 3, padding=1)
            self.conv2 = nn.Conv1d(config.d_model, config.d_model, 3, stride=2, padding=1)
            self.register_buffer("positions", torch.empty(config.max_source_positions, config.d_model))
        self.blocks = WhisperCtcStack(config)

    @property
    def max_width(self) -> int:
        return self.config.d_model

    def get_input_width(self, layer_index: int) -> int:
        if layer_index < self.config.kept_layer_count:
            return POOLING_FACTOR * self.config.d_model
        return self.config.d_model if layer_index == self.config.kept_layer_count else self.width

    def get_config(self) -> dict[str, Any]:
        return {"whisper_ctc": self.config.model_dump()}

    def get_backbone(self) -> Encoder:
        backbone = copy_module(self, share_parameters=True)
        del backbone.blocks.layers[self.config.kept_layer_count :]
        backbone.blocks.norm, backbone.width, backbone.head_layer_count = nn.Identity(), self.max_width, 0
        return backbone

    def freeze_layers(self, layer_count: int) -> None:
        super().freeze_layers(layer_count)
        self.blocks.norm.requires_grad_(True)  # belongs to the new head

    def pre_encode(
        self, features: Tensor, lengths: Tensor, mask: FeatureTransform | None = None
    ) -> tuple[Tensor, Tensor]:
        x = compute_whisper_log_mel(features, lengths, self.config.num_mel_bins)
        if mask:  # assumes zero-mean input
            mean = compute_masked_mean(x, make_non_pad_mask(lengths, x.shape[1]))
            x = mask(x - mean, lengths) + mean
        x = F.gelu(self.conv2(F.gelu(self.conv1(zero_padding_frames(x, lengths).transpose(1, 2)))))
        frame_count = features.shape[1] // self.stride
        valid = make_non_pad_mask(self.get_output_lengths(lengths), frame_count)
        x = x.transpose(1, 2)[:, : frame_count * POOLING_FACTOR]
        x = x.reshape(x.shape[0], frame_count, self.get_input_width(0))
        return x + self.get_position_embeddings(valid), valid

    def get_position_embeddings(self, valid: Tensor) -> Tensor:
        indices = torch.arange(valid.shape[1] * POOLING_FACTOR, device=valid.device)
        embeddings = F.embedding(indices % self.config.max_source_positions, self.get_buffer("positions"))
        return embeddings.reshape(valid.shape[1], self.get_input_width(0))
