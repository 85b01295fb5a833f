"""The data2vec EMA teacher, and two students that each return an output for every frame."""

import copy
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sonant.errors import SonantError
from sonant.models.conv_attention.blocks import convolve_in_time
from sonant.models.encoder import Encoder, LayerStack
from sonant.objectives.masking import get_max_visible_count
from sonant.objectives.pretrain_settings import PretrainSettings
from sonant.utils.padding import instance_norm


class EmaTeacher(nn.Module):
    def __init__(self, student: LayerStack, settings: PretrainSettings) -> None:
        super().__init__()
        self.settings = settings
        self.blocks = copy.deepcopy(student).requires_grad_(False)

    @torch.no_grad()
    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        """Returns the mean of the instance-normalised FFN outputs of the top `target_layers` layers."""
        _, ffn_outputs = self.blocks.eval()(x, valid)
        top = ffn_outputs[-self.settings.target_layers :]
        return torch.stack([instance_norm(output.float(), valid) for output in top]).mean(0)

    @torch.no_grad()
    def update_ema(self, student: LayerStack, progress: float) -> None:
        decay = np.interp(progress, (0, self.settings.teacher_ramp_share), self.settings.teacher_decay)
        torch._foreach_lerp_(list(self.blocks.parameters()), list(student.parameters()), 1 - float(decay))


MASK_NOISE_STD = 0.01

DROPOUT = 0.1


class MaskTokenStudent(nn.Module):
    """data2vec 1: a learned mask embedding replaces each masked frame."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.width = encoder.width
        self.mark = nn.Parameter(torch.zeros(encoder.get_input_width(0)))

    def forward(self, encoder: Encoder, x: Tensor, valid: Tensor, masked: Tensor) -> Tensor:
        embeddings = (self.mark + encoder.get_position_embeddings(valid)).to(x.dtype)
        hidden, _ = encoder.blocks(torch.where(masked[..., None], embeddings, x), valid)
        return hidden


class VisibleFramesStudent(nn.Module):
    """data2vec 2.0: encodes only the unmasked frames; a convolutional decoder predicts the others."""

    def __init__(self, width: int, pretrain_settings: PretrainSettings) -> None:
        super().__init__()
        self.settings, settings = pretrain_settings, pretrain_settings.decoder
        self.width = settings.width or width // 2
        if width % settings.groups or self.width % settings.groups:
            raise SonantError(
                f"pretrain.decoder.groups ({settings.groups}) must divide the widths of the encoder "
                f"({width}) and of the decoder ({self.width})"
            )
        self.convolutions = nn.ModuleList(
            nn.Conv2d(inputs, self.width, (settings.kernel_frames, 1), padding="same", groups=settings.groups)
            for inputs in [width] + [self.width] * (settings.layers - 1)
        )

    def forward(self, encoder: Encoder, x: Tensor, valid: Tensor, masked: Tensor) -> Tensor:
        blocks, visible = encoder.blocks, valid & ~masked
        x = blocks.add_positions(x * visible[..., None], valid)
        # Round up to limit the number of shapes, since kernels are compiled per shape.
        max_visible = 4 * math.ceil(get_max_visible_count(visible, self.settings) / 4)
        positions = visible.argsort(dim=1, descending=True, stable=True)[:, :max_visible]
        index = positions[..., None].expand(-1, -1, x.shape[2])
        hidden, _ = blocks.forward_layers(
            x.gather(1, index), visible.gather(1, positions), positions=positions, frame_count=x.shape[1]
        )
        hidden = F.dropout(blocks.apply_final_norm(hidden), DROPOUT, self.training)
        scattered = hidden.new_zeros(*valid.shape, hidden.shape[2])
        scattered = scattered.scatter(1, positions[..., None].expand_as(hidden), hidden)
        noise = MASK_NOISE_STD * torch.randn_like(scattered)
        return self._forward_decoder(torch.where(visible[..., None], scattered, noise), valid)

    def _forward_decoder(self, x: Tensor, valid: Tensor) -> Tensor:
        for convolution in self.convolutions:
            y = F.gelu(F.layer_norm(convolve_in_time(convolution, x * valid[..., None]), (self.width,)))
            x = x + y if x.shape == y.shape else y
        return x
