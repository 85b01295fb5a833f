"""The interface that every speech encoder implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sonant.features.settings import FeatureSpec
from sonant.models.settings import StartRecord


class LayerStack(nn.Module, ABC):
    """Hidden states are [batch, frames, width]; `valid` is the [batch, frames] non-padding mask."""

    layers: nn.ModuleList
    """Each maps `(x, context)` to its output and its feed-forward output before the residual addition."""
    layer_drop = 0.0
    """LayerDrop: the probability of skipping each layer in a training step."""
    layer_drop_generator: torch.Generator | None = None
    """Replaces the global generator where all ranks must skip the same layers."""

    def add_positions(self, x: Tensor, valid: Tensor) -> Tensor:
        """Apply positional encoding before the first layer. Requires the full, contiguous frame sequence."""
        return x

    @abstractmethod
    def make_context(self, valid: Tensor, positions: Tensor | None) -> Any:
        """Build the input common to all layers. `positions` [batch, frames] is set if frames were dropped."""

    def make_sparse_context(self, valid: Tensor, positions: Tensor, frame_count: int) -> Any:
        """For layers that also need `frame_count`, the length before frames were dropped."""
        return self.make_context(valid, positions)

    def apply_final_norm(self, x: Tensor) -> Tensor:
        """Apply any normalisation that follows the last layer."""
        return x

    def forward_layers(
        self,
        x: Tensor,
        valid: Tensor,
        layer_range: slice = slice(None),
        positions: Tensor | None = None,
        frame_count: int | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        """Run the layers in `layer_range`. Returns the output and each layer's feed-forward output.

        `frame_count` is an upper bound on `positions`. Without it, their maximum is read from the device.
        """
        if positions is None:
            context = self.make_context(valid, None)
        else:
            context = self.make_sparse_context(valid, positions, frame_count or int(positions.max()) + 1)
        ffn_outputs = []
        for layer in list(self.layers)[layer_range]:
            may_drop = self.training and self.layer_drop
            if not (may_drop and torch.rand((), generator=self.layer_drop_generator) < self.layer_drop):
                x, ffn_output = layer(x, context)
                ffn_outputs.append(ffn_output)
        return x, ffn_outputs

    def forward(self, x: Tensor, valid: Tensor) -> tuple[Tensor, list[Tensor]]:
        x, ffn_outputs = self.forward_layers(self.add_positions(x, valid), valid)
        return self.apply_final_norm(x), ffn_outputs


class ContiguousLayerStack(LayerStack):
    """For layers that take no `positions`: dropped frames are restored, and masked like padding."""

    def forward_layers(
        self,
        x: Tensor,
        valid: Tensor,
        layer_range: slice = slice(None),
        positions: Tensor | None = None,
        frame_count: int | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        if positions is None:
            return super().forward_layers(x, valid, layer_range)
        index, shape = positions[..., None].expand_as(x), (len(x), frame_count or int(positions.max()) + 1)
        x, ffn_outputs = super().forward_layers(
            x.new_zeros(*shape, x.shape[2]).scatter(1, index, x),
            valid.new_zeros(shape).scatter(1, positions, valid),
            layer_range,
        )
        x = x.take_along_dim(positions[..., None], 1)  # the last layer may change the width
        return x, [output.gather(1, index) for output in ffn_outputs]


FeatureTransform = Callable[[Tensor, Tensor], Tensor]
"""Augments or masks normalised features [batch, frames, channels]; the second argument is their lengths."""


class Encoder(nn.Module, ABC):
    """Takes stored features, [batch, frames, bins] at 10 ms, and their lengths."""

    spec: FeatureSpec
    width: int
    stride: int
    """The subsampling factor: input frames per output frame."""
    blocks: LayerStack
    start: StartRecord | None = None
    """The pretrained checkpoint that the weights derive from. It is saved and loaded with the encoder."""
    language: str | None = None
    """Set if the weights are specific to one language of a multilingual checkpoint."""
    head_layer_count = 0
    """Top layers of `blocks` that are not pretrained, and belong to a new CTC head."""

    @property
    def max_width(self) -> int:
        """The hidden size of the widest layers, which dominate inference time."""
        return self.width

    def get_input_width(self, layer_index: int) -> int:
        """Return the width of the input of `blocks.layers[layer_index]`. The frame rate never changes."""
        return self.width

    @property
    def output_frame_shift(self) -> int:
        """In units of 10 ms."""
        return self.stride

    @abstractmethod
    def get_config(self) -> dict[str, Any]:
        """Return the `config.json` entry, under this encoder's key in `serialization.ENCODERS`."""

    @abstractmethod
    def pre_encode(
        self, features: Tensor, lengths: Tensor, mask: FeatureTransform | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the layer stack's input [batch, frames, width] and its non-padding mask."""

    def get_position_embeddings(self, valid: Tensor) -> Tensor | float:
        """Return the absolute positions that `pre_encode` adds to its output, which masking must preserve."""
        return 0.0

    def get_backbone(self) -> "Encoder":
        """Return the part that masked prediction trains, as an encoder that shares its parameters with this.

        It has no new head or adapter layers, and its layers' inputs and feed-forward outputs have one width.
        """
        return self

    def get_output_lengths(self, lengths: Tensor) -> Tensor:
        # Rounding down excludes frames whose receptive field contains padding.
        return lengths // self.stride

    def forward(self, features: Tensor, lengths: Tensor, mask: FeatureTransform | None = None) -> Tensor:
        hidden, _ = self.blocks(*self.pre_encode(features, lengths, mask))
        return hidden

    def freeze_layers(self, layer_count: int) -> None:
        """Freeze everything except the layers above the first `layer_count`."""
        self.requires_grad_(False)
        self.blocks.layers[layer_count:].requires_grad_(True)
