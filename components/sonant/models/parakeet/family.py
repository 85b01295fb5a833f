"""Reads a Parakeet CTC checkpoint."""

from typing import TYPE_CHECKING, Any

from sonant.errors import SonantError
from sonant.features.settings import FeatureSpec
from sonant.models.checkpoints.files import CheckpointFiles
from sonant.models.family import ModelFamily
from sonant.models.parakeet.config import ParakeetConfig
from sonant.models.settings import EncoderSettings
from sonant.text.tokenizers import convert_hub_tokenizer
from sonant.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from sonant.models.asr_model import HeadWeights
    from sonant.models.encoder import Encoder

_KEY_RENAMES = {r"^encoder\.layers": "blocks.layers", r"^encoder\.": "", "relative_k_proj": r"\g<0>.linear"}


class ParakeetFamily(ModelFamily):
    config_key = "parakeet"
    token_kind = "bpe"

    def read_tokenizer(self, files: CheckpointFiles, settings: EncoderSettings) -> Vocabulary | None:
        if not (tokenizer := files.read_json("tokenizer.json")):
            return None
        try:
            return convert_hub_tokenizer(tokenizer, files.read_json("config.json")["pad_token_id"])
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise SonantError(f"cannot use tokenizer.json of {files.source}: {error}") from error

    def load_checkpoint(
        self, files: CheckpointFiles, settings: EncoderSettings
    ) -> "tuple[Encoder, HeadWeights | None]":
        from sonant.models.asr_model import HeadWeights
        from sonant.models.checkpoints import weights
        from sonant.models.parakeet.encoder import ParakeetEncoder

        values = files.read_preprocessor_config() | (
            files.read_json("config.json").get("encoder_config") or {}
        )
        config = files.parse_config(ParakeetConfig, values | {"dropout": settings.dropout})
        # Convolutions of kernel size 1 become linear layers.
        tensors = {
            name: tensor.squeeze(2) if tensor.shape[2:] == (1,) else tensor
            for name, tensor in weights.rename_keys(
                weights.read_checkpoint_tensors(files), _KEY_RENAMES
            ).items()
        }
        with weights.report_weight_mismatch(files):
            weights.assign_weights(encoder := ParakeetEncoder(config), tensors)
            head = {f"token_head.{name}": tensors[f"ctc_head.{name}"].float() for name in ("weight", "bias")}
        tokens = self.read_tokenizer(files, settings)
        if tokens and len(tokens) != (output_count := len(head["token_head.bias"])):
            raise SonantError(
                f"tokenizer.json of {files.source} has {len(tokens)} tokens; its CTC head has {output_count}"
            )
        return encoder, HeadWeights(head, {"tokens": tokens}) if tokens else None

    def build_encoder(self, config: dict[str, Any], spec: FeatureSpec) -> "Encoder":
        from sonant.models.parakeet.encoder import ParakeetEncoder

        return ParakeetEncoder(ParakeetConfig(**config))
