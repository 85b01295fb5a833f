"""The supported families of pretrained models. Does not import torch."""

from collections.abc import Container
from pathlib import Path

from sonant.errors import SonantError
from sonant.models.checkpoints.files import CheckpointFiles
from sonant.models.family import ModelFamily
from sonant.models.parakeet.family import ParakeetFamily
from sonant.models.settings import HeadChoice
from sonant.models.w2v_bert.family import W2vBertFamily
from sonant.models.wav2vec2.family import Wav2Vec2Family
from sonant.models.whisper.family import WhisperFamily
from sonant.models.whisper_ctc.family import WhisperCtcFamily
from sonant.text.vocabulary import Tokenizer, load_vocabulary

# By the `model_type` in a Hugging Face `config.json`.
FAMILIES: dict[str, ModelFamily] = {
    **dict.fromkeys(("wav2vec2", "hubert", "wavlm", "data2vec-audio"), Wav2Vec2Family()),
    "wav2vec2-bert": W2vBertFamily(),
    "parakeet_ctc": ParakeetFamily(),
    "whisper": WhisperFamily(),
}

# With `encoder.head: ctc`, these replace the encoder-decoder family of the same `model_type`.
CTC_VARIANTS: dict[str, ModelFamily] = {"whisper": WhisperCtcFamily()}


def get_family(files: CheckpointFiles, head: HeadChoice = "pretrained") -> ModelFamily:
    """Return the family of a Hugging Face checkpoint."""
    model_type = files.read_json("config.json").get("model_type")
    families = FAMILIES | CTC_VARIANTS if head == "ctc" else FAMILIES
    if not isinstance(model_type, str) or model_type not in families:
        raise SonantError(
            f"Sonant cannot run {files.source}: model_type is {model_type!r}; "
            f"expected one of {', '.join(families)}"
        )
    return families[model_type]


def list_families() -> list[ModelFamily]:
    return [*FAMILIES.values(), *CTC_VARIANTS.values()]


def find_stored_family(config: Container[str]) -> ModelFamily | None:
    """Return the family of a Sonant `config.json`, or None for one of Sonant's own encoders."""
    return next((family for family in list_families() if family.config_key in config), None)


def load_stored_tokenizer(directory: Path, config: Container[str]) -> Tokenizer:
    """Load `tokens/` from a model or label directory, for the encoder that `config` describes."""
    family = find_stored_family(config)
    return (family.load_tokenizer if family else load_vocabulary)(directory / "tokens")
