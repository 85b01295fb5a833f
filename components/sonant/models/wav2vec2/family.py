"""The registry entry of wav2vec 2.0, HuBERT, WavLM, data2vec-audio and MMS."""

from typing import TYPE_CHECKING, Any

from sonant.features.settings import FeatureSpec
from sonant.models.checkpoints.files import CheckpointFiles
from sonant.models.family import ModelFamily
from sonant.models.settings import EncoderSettings
from sonant.models.wav2vec2.config import Wav2Vec2EncoderConfig
from sonant.models.wav2vec2.vocabulary import read_vocabulary
from sonant.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from sonant.models.asr_model import HeadWeights
    from sonant.models.encoder import Encoder


class Wav2Vec2Family(ModelFamily):
    config_key = "hub"

    def read_tokenizer(self, files: CheckpointFiles, settings: EncoderSettings) -> Vocabulary | None:
        vocabulary = read_vocabulary(files, settings.language)
        return vocabulary.tokens if vocabulary else None

    def load_checkpoint(
        self, files: CheckpointFiles, settings: EncoderSettings
    ) -> "tuple[Encoder, HeadWeights | None]":
        from sonant.models.wav2vec2.checkpoint import load_checkpoint

        return load_checkpoint(files, settings)

    def build_encoder(self, config: dict[str, Any], spec: FeatureSpec) -> "Encoder":
        from sonant.models.wav2vec2.encoder import Wav2Vec2Encoder

        return Wav2Vec2Encoder(Wav2Vec2EncoderConfig(**config))
