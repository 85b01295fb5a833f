"""Reads the encoder of a Whisper checkpoint, for `encoder.head: ctc`."""

from typing import TYPE_CHECKING, Any

from sonant.features.settings import FeatureSpec
from sonant.models.checkpoints.files import CheckpointFiles
from sonant.models.family import ModelFamily
from sonant.models.settings import EncoderSettings
from sonant.models.whisper_ctc.config import WhisperCtcConfig

if TYPE_CHECKING:
    from sonant.models.encoder import Encoder

_KEY_RENAMES = {
    r"^(model\.)?encoder\.layers": "blocks.layers",
    r"^(model\.)?encoder\.": "",
    r"^embed_positions\.weight": "positions",
}


class WhisperCtcFamily(ModelFamily):
    config_key = "whisper_ctc"
    token_kind = "bpe"
    token_count = 150

    def read_tokenizer(self, files: CheckpointFiles, settings: EncoderSettings) -> None:
        """Whisper's tokenizer is dropped with its decoder."""

    def load_checkpoint(self, files: CheckpointFiles, settings: EncoderSettings) -> "tuple[Encoder, None]":
        from sonant.models.checkpoints import weights
        from sonant.models.whisper_ctc.encoder import WhisperCtcEncoder

        head = {"head": settings.ctc_head, "head_dropout": settings.dropout}
        config = files.parse_config(WhisperCtcConfig, files.read_json("config.json") | head)
        tensors = weights.rename_keys(weights.read_checkpoint_tensors(files), _KEY_RENAMES)
        with weights.report_weight_mismatch(files):
            encoder = WhisperCtcEncoder(config)
            new_tensors = {name: x for name, x in encoder.state_dict().items() if not x.is_meta}
            weights.assign_weights(encoder, tensors | new_tensors)
        return encoder, None

    def build_encoder(self, config: dict[str, Any], spec: FeatureSpec) -> "Encoder":
        from sonant.models.whisper_ctc.encoder import WhisperCtcEncoder

        return WhisperCtcEncoder(WhisperCtcConfig(**config))
