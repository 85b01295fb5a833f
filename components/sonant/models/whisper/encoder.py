"""Whisper's encoder on a 30 s window, with the silence that pads the window pooled into a few frames.

The decoder needs the padding, but neighbouring padding frames are nearly equal. One frame therefore stands
for each group of them, and every attention adds the log of the group size to that frame's logit.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.whisper.modeling_whisper import WhisperEncoderLayer

from sonant.features.settings import FeatureSettings
from sonant.features.slaney_mel import compute_whisper_log_mel
from sonant.models.encoder import Encoder, FeatureTransform, LayerStack
from sonant.models.settings import CtcHeadSettings
from sonant.models.whisper.config import ENCODER_STRIDE, WINDOW_FRAMES, WhisperConfig
from sonant.models.whisper_ctc.config import WhisperCtcConfig
from sonant.models.whisper_ctc.encoder import WhisperCtcEncoder
from sonant.utils.padding import compute_masked_mean, get_padded_length, make_non_pad_mask

# In output frames. The output is the speech, a margin, the pooled padding, and the end of the window.
MARGIN_FRAMES, POOLED_FRAMES, TAIL_FRAMES = 50, 64, 4

WINDOW_POSITIONS = WINDOW_FRAMES // ENCODER_STRIDE

# Input frames of silence, after which the convolutions' output is constant.
_CONVOLUTION_CONTEXT = 12


class EncoderLayer(WhisperEncoderLayer):
    def forward(self, x: Tensor, attention_bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """The second output stands in for the feed-forward output, which only the backbone needs."""
        x = super().forward(x, attention_bias)
        return x, x


class WhisperLayerStack(LayerStack):
    def __init__(self, config: WhisperConfig) -> None:
        super().__init__()
        layer_config = config.to_transformers()
        self.layers = nn.ModuleList(EncoderLayer(layer_config) for _ in range(config.encoder_layers))
        self.layer_norm = nn.LayerNorm(config.d_model)

    def make_context(self, valid: Tensor, positions: Tensor | None) -> Tensor:
        return compute_pooling_bias(valid)

    def apply_final_norm(self, x: Tensor) -> Tensor:
        return self.layer_norm(x)


class WhisperEncoder(Encoder):
    """Built on the meta device. Takes at most `WINDOW_FRAMES` frames per utterance."""

    spec, stride = FeatureSettings(kind="waveform").spec, ENCODER_STRIDE

    def __init__(self, config: WhisperConfig) -> None:
        super().__init__()
        self.config, self.width, self._margin_frames = config, config.d_model, MARGIN_FRAMES
        with torch.device("meta"):
            self.conv1 = nn.Conv1d(config.num_mel_bins, self.width, 3, padding=1)
            self.conv2 = nn.Conv1d(self.width, self.width, 3, self.stride, padding=1)
            self.embed_positions = nn.Embedding(WINDOW_POSITIONS, self.width).requires_grad_(False)
            self.blocks = WhisperLayerStack(config)

    def get_config(self) -> dict[str, Any]:
        return {"whisper": self.config.model_dump()}

    def get_backbone(self) -> Encoder:
        """The same layers on unpadded audio, so that no padding frame is masked or predicted."""
        head = CtcHeadSettings(kept_layers=1)
        config = WhisperCtcConfig(**self.config.model_dump(), head=head, head_dropout=0)
        backbone = WhisperCtcEncoder(config).get_backbone()
        tensors = self.state_dict(keep_vars=True) | {"positions": self.embed_positions.weight.detach()}
        backbone.load_state_dict({name: tensors[name] for name in backbone.state_dict()}, assign=True)
        return backbone

    def disable_pooling(self) -> None:
        """Compute every frame of the window, as transformers does."""
        self._margin_frames = WINDOW_POSITIONS

    def get_output_lengths(self, lengths: Tensor) -> Tensor:
        padding = self._margin_frames + POOLED_FRAMES + TAIL_FRAMES
        return (lengths // self.stride + padding).clamp(max=WINDOW_POSITIONS)

    def pre_encode(
        self, features: Tensor, lengths: Tensor, mask: FeatureTransform | None = None
    ) -> tuple[Tensor, Tensor]:
        max_length = features.shape[1]
        frame_count = min(WINDOW_FRAMES, get_padded_length(max_length + _CONVOLUTION_CONTEXT))
        features = F.pad(features, (0, 0, 0, frame_count - max_length))
        lengths = lengths.clamp(max=WINDOW_FRAMES)
        mel = compute_whisper_log_mel(features, lengths, self.config.num_mel_bins)
        if mask:
            mel = _augment_log_mel(mel, lengths, mask)
        x = F.gelu(self.conv2(F.gelu(self.conv1(mel.transpose(1, 2))))).transpose(1, 2)

        output_count = int(self.get_output_lengths(torch.tensor(max_length)))
        valid = make_non_pad_mask(self.get_output_lengths(lengths), output_count)
        group_sizes = compute_group_sizes(valid)
        positions = (group_sizes.cumsum(1) - group_sizes / 2).long().clamp(max=WINDOW_POSITIONS - 1)
        # The last frame of `x` borders the convolutions' zero padding, as the last of a full window does.
        indices = positions.clamp(max=x.shape[1] - 2) + (positions == WINDOW_POSITIONS - 1)
        return x.take_along_dim(indices[..., None], 1) + self.embed_positions(positions), valid


def _augment_log_mel(mel: Tensor, lengths: Tensor, mask: FeatureTransform) -> Tensor:
    """Half of the rows are padded with zeros instead of silence, as faster-whisper pads an export's input."""
    valid = make_non_pad_mask(lengths, mel.shape[1])
    mean = compute_masked_mean(mel, valid)  # `mask` assumes zero-mean input
    padding = mel * (torch.rand_like(mel[:, :1, :1]) < 0.5)
    return (mask(mel - mean, lengths) + mean).where(valid[..., None], padding)


def compute_group_sizes(valid: Tensor) -> Tensor:
    """Return how many frames of the window each output frame stands for, [batch, frames]."""
    lengths = valid.sum(1, keepdim=True)
    remaining = lengths - torch.arange(valid.shape[1], device=valid.device)
    is_pooled = (remaining > TAIL_FRAMES) & (remaining <= TAIL_FRAMES + POOLED_FRAMES)
    return valid + is_pooled * (WINDOW_POSITIONS - lengths) / POOLED_FRAMES


def compute_pooling_bias(valid: Tensor) -> Tensor:
    """Return the [batch, 1, 1, frames] term of every attention over the encoder's frames."""
    return compute_group_sizes(valid).log()[:, None, None]
