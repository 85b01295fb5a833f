"""Whisper as an encoder-decoder, and the names of its weights in transformers."""

import re

import torch
from torch import Tensor

from sonant.models.asr_model import AsrModel, AsrNetwork
from sonant.models.encoder import FeatureTransform
from sonant.models.settings import HeadSettings
from sonant.models.whisper.decoder import DecoderCache, WhisperDecoder
from sonant.models.whisper.encoder import WhisperEncoder, compute_pooling_bias
from sonant.models.whisper.tokenizer import WhisperTokenizer


class WhisperNetwork(AsrNetwork):
    """The decoder is built on the meta device."""

    encoder: WhisperEncoder
    decoder: WhisperDecoder
    settings, token_head, phone_head = HeadSettings(), None, None

    def __init__(self, encoder: WhisperEncoder) -> None:
        super().__init__()
        self.encoder, self.config = encoder, encoder.config
        with torch.device("meta"):
            self.decoder = WhisperDecoder(self.config)

    def encode(self, features: Tensor, lengths: Tensor, mask: FeatureTransform | None = None) -> DecoderCache:
        """Return the decoder's cache before the first token."""
        x, valid = self.encoder.pre_encode(features, lengths, mask)
        return self.decoder.create_cache(self.encoder.blocks(x, valid)[0], compute_pooling_bias(valid))


WhisperModel = AsrModel[WhisperNetwork, WhisperTokenizer]


def from_transformers_name(name: str) -> str:
    return re.sub(r"^encoder\.(?=layer)", "encoder.blocks.", name.removeprefix("model."))


def to_transformers_name(name: str) -> str:
    return "model." + name.replace("encoder.blocks.", "encoder.")
