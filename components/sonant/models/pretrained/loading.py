"""Initialisation from a pretrained Hugging Face checkpoint, or a Sonant encoder or model."""

from pathlib import Path

from sonant.errors import SonantError
from sonant.features.settings import FeatureSpec
from sonant.features.store import FeatureStore
from sonant.models.asr_model import AsrModel, HeadWeights
from sonant.models.checkpoints.files import CheckpointFiles
from sonant.models.checkpoints.weights import assign_weights, report_weight_mismatch
from sonant.models.conv_attention.encoder import ConvAttentionEncoder
from sonant.models.encoder import Encoder
from sonant.models.registry import get_family
from sonant.models.serialization import load_encoder, load_heads, load_model
from sonant.models.settings import INFERENCE_SETTINGS, EncoderSettings, HeadSettings
from sonant.text.vocabulary import Tokenizer

# Modules whose weights are indexed by symbol id, and the vocabulary of those ids.
_VOCABULARY_BY_MODULE = {"token_head": "tokens", "phone_head": "phones", "phone_embedding": "phones"}


def load_pretrained(
    start: str | Path, settings: EncoderSettings = INFERENCE_SETTINGS
) -> tuple[Encoder, HeadWeights | None]:
    """`settings.dropout` applies to Hugging Face encoders only; a Sonant encoder keeps its saved value."""
    files = CheckpointFiles(start)
    if files.is_sonant:
        if settings.head == "ctc" and files.read_json("config.json").get("kind") == "encoder_decoder":
            raise SonantError(f"encoder.head: ctc needs a Hugging Face checkpoint; {start} is a Sonant model")
        encoder, heads = load_encoder(files.directory), load_heads(files.directory)
    else:
        encoder, heads = get_family(files, settings.head).load_checkpoint(files, settings)
        encoder.start = files.read_start_record()
    return encoder, heads if settings.head == "pretrained" else None


def initialize_encoder(settings: EncoderSettings, store: FeatureStore) -> tuple[Encoder, HeadWeights | None]:
    """Load the encoder and heads of `settings.start`, or build a new encoder for the features in `store`."""
    if not settings.start:
        untrained = ConvAttentionEncoder(settings, store.spec)
        untrained.compute_cmvn_statistics(store)
        return untrained, None
    encoder, heads = load_pretrained(settings.start, settings)
    return match_feature_spec(encoder, store.spec, settings.start), heads


def match_feature_spec(encoder: Encoder, spec: FeatureSpec, name: str) -> Encoder:
    """Return `encoder`, or for stored waveforms an equivalent one that computes its own filterbanks."""
    if encoder.spec == spec:
        return encoder
    if not isinstance(encoder, ConvAttentionEncoder) or (encoder.spec.kind, spec.kind) != (
        "fbank",
        "waveform",
    ):
        raise SonantError(
            f"{name} expects {encoder.spec.kind} features of {encoder.spec.bins} bins, but the "
            f"corpus has {spec.kind} features of {spec.bins} bins"
        )
    converted = ConvAttentionEncoder(
        encoder.settings.model_copy(update={"mel_bins": encoder.spec.bins}), spec
    )
    converted.load_state_dict(encoder.state_dict())
    converted.start = encoder.start
    return converted


def load_pretrained_model(
    start: str | Path | None, settings: EncoderSettings = INFERENCE_SETTINGS
) -> AsrModel | None:
    """Load `start` as published, whatever `settings.head`. Returns None if it is unset or only an encoder."""
    if not start:
        return None
    files = CheckpointFiles(start)
    if files.is_sonant:
        return (
            None if files.read_json("config.json").get("kind") == "encoder" else load_model(files.directory)
        )
    encoder, heads = load_pretrained(start, settings.model_copy(update={"head": "pretrained"}))
    if not heads:
        return None
    with report_weight_mismatch(files):
        model = get_family(files).assemble_model(encoder, heads.vocabularies, HeadSettings(), ())
        assign_weights(model.network, encoder.state_dict(prefix="encoder.") | heads.weights)
    model.network.eval()
    return model


def load_hub_model(source: str | Path, language: str | None = None) -> AsrModel:
    """Load a Hugging Face model by name or directory. `language` selects the adapter of an MMS model."""
    settings = INFERENCE_SETTINGS.model_copy(update={"language": language})
    if not (model := load_pretrained_model(source, settings)):
        raise SonantError(f"{source} has no CTC head with a vocabulary, so it must be fine-tuned first")
    return model


def transfer_head_weights(model: AsrModel, heads: HeadWeights) -> list[int]:
    """Copy compatible weights from `heads` into `model`. Returns the ids of the transferred tokens."""
    current = {"targets": model.tokens} | model.get_tokenizers()
    pretrained = {"targets": heads.vocabularies["tokens"]} | heads.vocabularies
    same_targets = current["targets"].pieces == pretrained["targets"].pieces
    for name, tensor in model.network.state_dict().items():
        module, weight = name.partition(".")[0], heads.weights.get(name)
        if weight is None:
            continue
        if kind := _VOCABULARY_BY_MODULE.get(module):
            id_map = _map_shared_ids(current[kind], pretrained[kind])
            if module == "token_head" and len(id_map) > len(tensor) / 2:
                tensor[:] = weight.mean(0)  # a new token gets the mean logit, so no prediction changes
            tensor[list(id_map)] = weight[list(id_map.values())]
        elif weight.shape == tensor.shape and (module != "decoder" or same_targets):
            tensor.copy_(weight)
    return list(_map_shared_ids(model.tokens, pretrained["tokens"]))


def _map_shared_ids(current: Tokenizer, pretrained: Tokenizer) -> dict[int, int]:
    """Map ids in `current` to the ids of the same symbols in `pretrained`."""
    ids = {symbol: index for index, symbol in enumerate(pretrained.pieces)}
    return {index: ids[symbol] for index, symbol in enumerate(current.pieces) if symbol in ids}
