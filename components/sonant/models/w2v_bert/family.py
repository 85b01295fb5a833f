"""Reads a w2v-BERT 2.0 checkpoint."""

from typing import TYPE_CHECKING, Any

from sonant.features.settings import FeatureSpec
from sonant.models.checkpoints.files import CheckpointFiles
from sonant.models.settings import EncoderSettings
from sonant.models.w2v_bert.config import W2vBertConfig
from sonant.models.wav2vec2.family import Wav2Vec2Family

if TYPE_CHECKING:
    from sonant.models.asr_model import HeadWeights
    from sonant.models.encoder import Encoder


class W2vBertFamily(Wav2Vec2Family):
    config_key = "w2v_bert"

    def load_checkpoint(
        self, files: CheckpointFiles, settings: EncoderSettings
    ) -> "tuple[Encoder, HeadWeights | None]":
        from sonant.models.checkpoints import weights
        from sonant.models.w2v_bert.encoder import W2vBertEncoder
        from sonant.models.wav2vec2.checkpoint import read_ctc_head

        values = files.read_preprocessor_config() | files.read_json("config.json")
        config = files.parse_config(W2vBertConfig, values | {"hidden_dropout": settings.dropout})
        renames = {r"^wav2vec2_bert\.": "", r"^encoder\.": "blocks."} | {
            rf"^adapter\.layers\.{index}\.": f"blocks.layers.{config.num_hidden_layers + index}."
            for index in range(config.adapter_layer_count)
        }
        tensors = weights.rename_keys(weights.read_checkpoint_tensors(files), renames)
        with weights.report_weight_mismatch(files):
            weights.assign_weights(encoder := W2vBertEncoder(config), tensors)
        return encoder, read_ctc_head(files, tensors, encoder, settings.language)

    def build_encoder(self, config: dict[str, Any], spec: FeatureSpec) -> "Encoder":
        from sonant.models.w2v_bert.encoder import W2vBertEncoder

        return W2vBertEncoder(W2vBertConfig(**config))
