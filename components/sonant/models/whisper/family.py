"""The registry entry of Whisper with its own decoder."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from sonant.errors import SonantError
from sonant.features.settings import FeatureSpec
from sonant.models.checkpoints.files import CheckpointFiles
from sonant.models.family import ModelFamily
from sonant.models.settings import EncoderSettings, HeadSettings
from sonant.models.whisper.config import WhisperConfig, read_config
from sonant.models.whisper.tokenizer import WhisperTokenizer

if TYPE_CHECKING:
    from sonant.models.asr_model import AsrModel, HeadWeights
    from sonant.models.encoder import Encoder


class WhisperFamily(ModelFamily):
    config_key = "whisper"

    def read_tokenizer(self, files: CheckpointFiles, settings: EncoderSettings) -> WhisperTokenizer:
        return WhisperTokenizer.from_checkpoint(files)

    def load_tokenizer(self, directory: Path) -> WhisperTokenizer:
        return WhisperTokenizer.load(directory)

    def load_checkpoint(
        self, files: CheckpointFiles, settings: EncoderSettings
    ) -> "tuple[Encoder, HeadWeights]":
        from sonant.models.asr_model import HeadWeights
        from sonant.models.checkpoints import weights
        from sonant.models.whisper.encoder import WhisperEncoder
        from sonant.models.whisper.network import WhisperNetwork, from_transformers_name

        config, tokens = read_config(files), self.read_tokenizer(files, settings)
        tensors = {from_transformers_name(k): x for k, x in weights.read_checkpoint_tensors(files).items()}
        with weights.report_weight_mismatch(files):
            network = WhisperNetwork(WhisperEncoder(config))
            weights.assign_weights(network, tensors)
        embedding = tensors["decoder.embed_tokens.weight"]
        if "proj_out.weight" in tensors and not tensors["proj_out.weight"].equal(embedding):
            raise SonantError(f"{files.source} is unsupported: proj_out is not tied to the token embedding")
        return network.encoder, HeadWeights(network.decoder.state_dict(prefix="decoder."), {"tokens": tokens})

    def build_encoder(self, config: dict[str, Any], spec: FeatureSpec) -> "Encoder":
        from sonant.models.whisper.encoder import WhisperEncoder

        return WhisperEncoder(WhisperConfig(**config))

    def assemble_model(
        self, encoder: Any, tokenizers: dict[str, Any], heads: HeadSettings, languages: tuple[str, ...]
    ) -> "AsrModel":
        from sonant.models.asr_model import AsrModel
        from sonant.models.whisper.network import WhisperNetwork

        tokens = tokenizers["tokens"]
        if tokens.no_timestamps_id >= (size := encoder.config.vocab_size):
            raise SonantError(f"the tokenizer has more tokens than Whisper's vocab_size of {size}")
        return AsrModel(WhisperNetwork(encoder), tokens)
