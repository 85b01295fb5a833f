"""The features and vocabulary that a pretrained checkpoint requires. Does not import torch."""

from collections.abc import Sequence

from sonant.features.settings import FeatureSettings, FeatureSpec
from sonant.models.checkpoints.files import CheckpointFiles
from sonant.models.registry import find_stored_family, get_family, load_stored_tokenizer
from sonant.models.settings import INFERENCE_SETTINGS, EncoderSettings
from sonant.text.settings import TokenSettings
from sonant.text.tokenizers import build_vocabulary, extend_vocabulary
from sonant.text.vocabulary import SPECIAL_TOKENS, Tokenizer, Vocabulary
from sonant.utils.console import log_message


def resolve_feature_settings(
    start: str | None, requested: FeatureSettings, teacher: str | None = None
) -> FeatureSettings:
    """Override `requested` with the feature type that the checkpoint `start` was trained on.

    If the checkpoint `teacher` needs another type, both compute their features from waveforms.
    """
    settings = _apply_feature_type(start, requested)
    is_shared = _apply_feature_type(teacher, settings).spec == settings.spec
    return settings if is_shared else settings.model_copy(update={"kind": "waveform"})


def _apply_feature_type(start: str | None, requested: FeatureSettings) -> FeatureSettings:
    if not start:
        return requested
    files = CheckpointFiles(start)
    if not files.is_sonant:
        return requested.model_copy(update={"kind": "waveform"})
    spec = FeatureSpec(**files.read_json("config.json")["features"])
    if spec.kind == "fbank":
        return requested.model_copy(update={"kind": "fbank", "bins": spec.bins})
    return requested if spec.kind == "external" else requested.model_copy(update={"kind": "waveform"})


# With more uncovered words, the text is in another alphabet, and subwords are trained on it instead.
_MAX_UNCOVERED_FRACTION = 0.25

_VOCABULARY_KINDS = {"char": "char", "word": "word", "bpe": "sentencepiece", "unigram": "sentencepiece"}


def resolve_vocabulary(
    start: str,
    texts: Sequence[str],
    settings: TokenSettings,
    symbols: Sequence[str] = (),
    encoder: EncoderSettings = INFERENCE_SETTINGS,
) -> Tokenizer:
    """Return the vocabulary of `start` if it covers `texts` and matches `settings`; else build a new one."""
    files = CheckpointFiles(start)
    tokenizer = load_pretrained_tokenizer(start, encoder)
    if tokenizer and not isinstance(tokenizer, Vocabulary):
        log_message(f"Keeping the tokens and decoder of {start}; label.tokens does not apply.")
        return tokenizer
    pretrained = tokenizer if isinstance(tokenizer, Vocabulary) else None
    if pretrained and not _is_compatible(settings, pretrained):
        log_message(
            f"label.tokens differs from the vocabulary of {start}. Remove it to keep the whole CTC head."
        )
    elif pretrained:
        words = {word for text in texts for word in text.split()} - {SPECIAL_TOKENS["unknown"]}
        if not (
            missing := sorted(word for word in words if pretrained.unknown_id in pretrained.encode(word))
        ):
            log_message(f"Keeping the tokens and CTC head of {start}.")
            return pretrained
        log_message(
            f"{start} cannot encode {', '.join(missing[:5])}. Extending its CTC head with new tokens."
        )
        if pretrained.spec.kind == "sentencepiece" and len(missing) <= _MAX_UNCOVERED_FRACTION * len(words):
            return extend_vocabulary(pretrained, missing, symbols)
    if "kind" not in settings.model_fields_set:
        config = files.read_json("config.json")
        family = find_stored_family(config) if files.is_sonant else get_family(files, encoder.head)
        if pretrained and files.is_sonant and pretrained.spec.kind in ("char", "word"):
            settings = settings.model_copy(update={"kind": pretrained.spec.kind})
        elif family:
            settings = settings.model_copy(
                update={"kind": family.token_kind, "size": settings.size or family.token_count}
            )
    return build_vocabulary(texts, settings, symbols)


def load_pretrained_tokenizer(start: str, settings: EncoderSettings = INFERENCE_SETTINGS) -> Tokenizer | None:
    """Return the tokenizer of `start`, or None if it has none or `settings.head` drops it."""
    files = CheckpointFiles(start)
    if settings.head == "ctc":
        return None
    if not files.is_sonant:
        return get_family(files).read_tokenizer(files, settings)
    has_tokens = (files.directory / "tokens").is_dir()
    return load_stored_tokenizer(files.directory, files.read_json("config.json")) if has_tokens else None


def _is_compatible(settings: TokenSettings, pretrained: Vocabulary) -> bool:
    kind_differs = (
        "kind" in settings.model_fields_set and _VOCABULARY_KINDS[settings.kind] != pretrained.spec.kind
    )
    exceeds_size = pretrained.spec.kind != "char" and len(pretrained) > (settings.size or len(pretrained))
    return not (settings.file or kind_differs or exceeds_size)
