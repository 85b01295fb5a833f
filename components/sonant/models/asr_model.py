"""A speech recogniser: an encoder, its optional CTC heads and attention decoder, and their tokenizers."""

from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from sonant.errors import SonantError
from sonant.models.encoder import Encoder, FeatureTransform
from sonant.models.settings import HeadSettings
from sonant.models.transformer_decoder import TransformerDecoder
from sonant.text.vocabulary import Tokenizer, Vocabulary
from sonant.utils.device import cast_to_autocast_dtype

TOKENIZER_NAMES = ("tokens", "phones", "targets")


class Emissions(NamedTuple):
    """Log probabilities [batch, frames, symbols], valid frame counts, and the encoder's hidden states."""

    tokens: Tensor
    phones: Tensor
    """Has no symbols if the network has no phoneme head."""
    lengths: Tensor
    hidden: Tensor


class AsrNetwork(nn.Module):
    """The base of all networks. One without a CTC head transcribes with its `decoder` alone."""

    encoder: Encoder
    settings: HeadSettings
    token_head: nn.Module | None
    phone_head: nn.Module | None
    decoder: nn.Module | None

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


class CtcNetwork(AsrNetwork):
    """With `text_layers`, the phoneme head is below those layers, and phoneme embeddings are their input."""

    token_head: nn.Linear
    phone_head: nn.Linear | None
    decoder: TransformerDecoder | None

    def __init__(
        self,
        encoder: Encoder,
        token_count: int,
        phone_count: int,
        settings: HeadSettings = HeadSettings(),
        decoder: TransformerDecoder | None = None,
    ) -> None:
        super().__init__()
        self.encoder, self.settings = encoder, settings
        self.token_head = nn.Linear(encoder.width, token_count)
        self.phone_head = nn.Linear(encoder.width, phone_count) if phone_count else None
        self.decoder = decoder
        if settings.text_layers and settings.text_layers >= (layers := len(encoder.blocks.layers)):
            raise SonantError(f"heads.text_layers must be less than the encoder's {layers} layers")
        if settings.text_layers:
            if encoder.get_input_width(layers - settings.text_layers) != encoder.width:
                raise SonantError(
                    f"heads.text_layers is {settings.text_layers}, but the encoder's width changes within "
                    "that many top layers"
                )
            self.phone_norm = nn.LayerNorm(encoder.width)
            self.phone_embedding = nn.Embedding(phone_count + 1, encoder.width)  # the last id is the mask

    def forward(self, features: Tensor, lengths: Tensor, mask: FeatureTransform | None = None) -> Emissions:
        return self.forward_from_embeddings(*self.encoder.pre_encode(features, lengths, mask))

    def forward_from_embeddings(self, x: Tensor, valid: Tensor) -> Emissions:
        """Takes the output of `Encoder.pre_encode`."""
        hidden = self.encode_speech(x, valid)
        phones = compute_log_probs(self.phone_head(hidden)) if self.phone_head else hidden[:, :, :0].float()
        if self.settings.text_layers:
            embedded = phones.exp() @ self.phone_embedding.weight[:-1]
            hidden = self.encode_shared(hidden + embedded if self.settings.bypass else embedded, valid)
        return Emissions(self.compute_token_log_probs(hidden), phones, valid.sum(1), hidden)

    def encode_speech(self, x: Tensor, valid: Tensor) -> Tensor:
        """Run the speech-only layers, whose output feeds the phoneme head."""
        blocks = self.encoder.blocks
        if not self.settings.text_layers:
            return blocks(x, valid)[0]
        x, _ = blocks.forward_layers(blocks.add_positions(x, valid), valid, slice(-self.settings.text_layers))
        return self.phone_norm(x)

    def encode_phonemes(self, phones: Tensor, valid: Tensor) -> Tensor:
        """Encode one phoneme id per frame."""
        return self.encode_shared(self.phone_embedding(phones), valid)

    def encode_shared(self, x: Tensor, valid: Tensor) -> Tensor:
        """Run the top `text_layers` layers, shared by speech and text."""
        x = cast_to_autocast_dtype(x)
        x, _ = self.encoder.blocks.forward_layers(x, valid, slice(-self.settings.text_layers, None))
        return self.encoder.blocks.apply_final_norm(x)

    def compute_token_log_probs(self, hidden: Tensor) -> Tensor:
        return compute_log_probs(self.token_head(hidden))


Network = TypeVar("Network", bound=AsrNetwork)
Tokens = TypeVar("Tokens", bound=Tokenizer)


class AsrModel(NamedTuple, Generic[Network, Tokens]):
    """A network and the tokenizers of its heads. Its feature spec is `network.encoder.spec`."""

    network: Network
    tokens: Tokens
    phones: Vocabulary | None = None
    """None if the network has no phoneme head."""
    targets: Vocabulary | None = None
    """The decoder's vocabulary in a translation model. If None, the decoder uses `tokens`."""

    def get_tokenizers(self) -> dict[str, Any]:
        """Return the tokenizers that are present, by subdirectory name."""
        return {name: getattr(self, name) for name in TOKENIZER_NAMES if getattr(self, name)}


class HeadWeights(NamedTuple):
    """Pretrained weights outside the encoder by state dict key, and tokenizers by subdirectory name."""

    weights: dict[str, Tensor]
    vocabularies: dict[str, Any]


def assemble_ctc_model(
    encoder: Encoder, vocabularies: dict[str, Vocabulary], heads: HeadSettings, languages: tuple[str, ...]
) -> AsrModel[CtcNetwork, Vocabulary]:
    """Add an untrained head to `encoder` for each of `vocabularies`."""
    tokens, phones, targets = vocabularies["tokens"], vocabularies.get("phones"), vocabularies.get("targets")
    decoder = None
    if heads.decoder.layers:
        decoder = TransformerDecoder(heads.decoder, encoder.width, len(targets or tokens), languages)
    network = CtcNetwork(encoder, len(tokens), len(phones or ()), heads, decoder)
    return AsrModel(network, tokens, phones, targets)


def compute_log_probs(logits: Tensor) -> Tensor:
    return logits.float().log_softmax(-1)
