"""The interface of a family of pretrained models. Does not import torch."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from sonant.features.settings import FeatureSpec
from sonant.models.checkpoints.files import CheckpointFiles
from sonant.models.settings import EncoderSettings, HeadSettings
from sonant.text.vocabulary import Tokenizer, load_vocabulary

if TYPE_CHECKING:
    from sonant.models.asr_model import AsrModel, HeadWeights
    from sonant.models.encoder import Encoder


class ModelFamily(ABC):
    """Reads Hugging Face checkpoints of one architecture, and rebuilds the Sonant models made from them.

    Every family takes stored waveforms. Methods import torch and transformers only when they are called.
    """

    config_key: ClassVar[str]
    """The key under which `Encoder.get_config` writes to a Sonant `config.json`."""
    token_kind: ClassVar[Literal["char", "bpe"]] = "char"
    """The default `label.tokens.kind` of a new CTC head. Characters need frames of at most 40 ms."""
    token_count: ClassVar[int | None] = None
    """The default `label.tokens.size` that goes with `token_kind`."""

    @abstractmethod
    def read_tokenizer(self, files: CheckpointFiles, settings: EncoderSettings) -> Tokenizer | None:
        """Return the checkpoint's tokenizer, or None if it has none. Must not import torch."""

    @abstractmethod
    def load_checkpoint(
        self, files: CheckpointFiles, settings: EncoderSettings
    ) -> "tuple[Encoder, HeadWeights | None]":
        """Return the pretrained encoder, and all other weights of the network with their tokenizer."""

    @abstractmethod
    def build_encoder(self, config: dict[str, Any], spec: FeatureSpec) -> "Encoder":
        """Build an encoder from the value of `config_key`. Its weights may be on the meta device."""

    def load_tokenizer(self, directory: Path) -> Tokenizer:
        """Read what the family's `Tokenizer.save` wrote."""
        return load_vocabulary(directory)

    def assemble_model(
        self, encoder: "Encoder", tokenizers: dict[str, Any], heads: HeadSettings, languages: tuple[str, ...]
    ) -> "AsrModel":
        """Add untrained heads to `encoder`. A family with its own `AsrNetwork` class overrides this."""
        from sonant.models.asr_model import assemble_ctc_model

        return assemble_ctc_model(encoder, tokenizers, heads, languages)
