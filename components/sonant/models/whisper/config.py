"""The architecture and generation constants of a Whisper checkpoint. Does not import torch."""

from itertools import product
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from sonant.models.checkpoints.files import CheckpointConfig, CheckpointFiles

WINDOW_FRAMES = 3000
"""The input length on which Whisper was trained, in 10 ms frames."""

ENCODER_STRIDE = 2

_MIN_MULTILINGUAL_VOCABULARY = 51865

_GENERATION_KEYS = {"is_multilingual", "suppress_tokens", "alignment_heads"}


class WhisperConfig(CheckpointConfig):
    """The keys have the names that they have in `config.json` and `generation_config.json`."""

    d_model: PositiveInt
    encoder_layers: PositiveInt
    encoder_attention_heads: PositiveInt
    encoder_ffn_dim: PositiveInt
    decoder_layers: PositiveInt
    decoder_attention_heads: PositiveInt
    decoder_ffn_dim: PositiveInt
    vocab_size: PositiveInt
    num_mel_bins: PositiveInt = 80
    max_source_positions: Literal[1500] = 1500
    max_target_positions: PositiveInt = 448
    activation_function: Literal["gelu"] = "gelu"
    is_multilingual: bool = False
    suppress_tokens: tuple[NonNegativeInt, ...] = ()
    """Tokens that are never generated, such as the brackets around a description of a sound."""
    alignment_heads: tuple[tuple[NonNegativeInt, NonNegativeInt], ...] = ()
    """The (layer, head) pairs whose cross-attention follows the speech."""

    def get_alignment_heads(self) -> list[tuple[int, int]]:
        """Default to the decoder's upper half. A distilled checkpoint may list heads that it lacks."""
        heads = set(product(range(self.decoder_layers), range(self.decoder_attention_heads)))
        upper_heads = {head for head in heads if head[0] >= self.decoder_layers // 2}
        return sorted(heads & set(self.alignment_heads) or upper_heads)

    def to_transformers(self) -> Any:
        """Only `generate` in transformers reads the special ids, but they must be in the vocabulary."""
        from transformers import WhisperConfig as TransformersConfig

        values = self.model_dump(exclude=_GENERATION_KEYS) | {
            f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")
        }
        return TransformersConfig(**values, attn_implementation="sdpa")


def read_config(files: CheckpointFiles) -> WhisperConfig:
    values = files.read_json("config.json") | files.read_json("generation_config.json")
    values = {key: value for key, value in values.items() if value is not None}
    config = files.parse_config(WhisperConfig, values)
    is_multilingual = config.vocab_size >= _MIN_MULTILINGUAL_VOCABULARY
    return (
        config
        if "is_multilingual" in values
        else config.model_copy(update={"is_multilingual": is_multilingual})
    )
