"""Selects and runs a decoding method, and loads and saves its files in a model directory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

import numpy as np
from pydantic import ValidationError

from sonant.decoding.context_biasing import normalize_phrases
from sonant.decoding.greedy import decode_greedy, path_to_transcript
from sonant.decoding.nbest import NBestList, decode_consensus
from sonant.decoding.results import Transcript
from sonant.decoding.settings import DecodingMethod, DecodingSettings
from sonant.errors import SonantError
from sonant.lm.language_model import LanguageModel
from sonant.text.languages import get_base_language
from sonant.text.vocabulary import Tokenizer, Vocabulary

if TYPE_CHECKING:
    from sonant.decoding.attention_search import AttentionSearch
    from sonant.decoding.ctc_beam_search import CtcBeamSearch
    from sonant.models.asr_model import AsrModel
    from sonant.models.transformer_decoder import TransformerDecoder


SETTINGS_FILE, LM_DIRECTORY = "decoding.json", "lm"

RESCORE_TOP_N = 32
"""Hypotheses that the attention decoder rescores."""

_FALLBACK_METHODS: dict[DecodingMethod, DecodingMethod] = {"rescore": "beam", "attention": "greedy"}


@dataclass(frozen=True, eq=False)
class DecodingStrategy:
    tokens: Vocabulary
    stride: int
    settings: DecodingSettings = field(default_factory=DecodingSettings)
    lm: LanguageModel | None = None
    decoder: "TransformerDecoder | None" = None
    targets: Vocabulary | None = None
    phrases: tuple[str, ...] = ()
    """The output of `normalize_phrases`."""

    @classmethod
    def from_model(cls, model: "AsrModel", directory: Path | None = None, **options: Any) -> Self:
        """Call `load` with the vocabularies, stride and decoder of a PyTorch model."""
        stride, decoder = model.network.encoder.stride, model.network.decoder
        options["default_language"] = model.network.encoder.language
        return cls.load(directory, model.tokens, stride, decoder=decoder, targets=model.targets, **options)

    @classmethod
    def load(
        cls,
        directory: Path | None,
        tokens: Vocabulary,
        stride: int,
        *,
        decoder: "TransformerDecoder | None" = None,
        targets: Vocabulary | None = None,
        phrases: Iterable[str] = (),
        method: DecodingMethod | None = None,
        language: str | None = None,
        default_language: str | None = None,
    ) -> Self:
        """Load from `directory`. `method` overrides the stored method, and `phrases` imply beam search."""
        stored = read_decoding_settings(directory, tokens) or DecodingSettings(
            method="attention" if targets else "greedy", language=default_language
        )
        default = stored.method if decoder or targets else _FALLBACK_METHODS.get(stored.method, stored.method)
        output_language = _resolve_language(decoder, language, stored.language)
        normalized = normalize_phrases(phrases, tokens, output_language)
        if language and not (normalized or stored.language or (decoder and decoder.languages)):
            raise SonantError(f"cannot set language={language}: this model has no language tags")
        can_switch_to_beam = default == "greedy" or (default == "attention" and not targets)
        selected = method or ("beam" if normalized and can_switch_to_beam else default)
        # An LM that tuning did not select is loaded only if `method` requests it.
        uses_lm = (method or default) in ("beam", "rescore")
        lm = None
        # Priors are saved only with an LM, so priors without an LM directory must fail to load.
        if directory and uses_lm and ((directory / LM_DIRECTORY).exists() or stored.priors):
            lm = LanguageModel.load(directory / LM_DIRECTORY)
        settings = stored.model_copy(update={"method": selected, "language": output_language})
        return cls(tokens, stride, settings, lm, decoder, targets, normalized)

    def __post_init__(self) -> None:
        method = self.settings.method
        if method not in get_args(DecodingMethod):
            raise SonantError(f"method must be one of {', '.join(get_args(DecodingMethod))}, not {method!r}")
        if self.needs_hidden and not self.decoder:
            raise SonantError(f"method={method} requires an attention decoder; this model has none")
        if method == "rescore" and self.targets:
            raise SonantError("method=rescore is unsupported: this model's decoder translates")
        if self.phrases and method not in ("beam", "rescore"):
            raise SonantError(f"phrases require method beam or rescore, not {method}")

    @property
    def needs_hidden(self) -> bool:
        return self.settings.method in ("rescore", "attention")

    @property
    def is_translation(self) -> bool:
        return self.settings.method == "attention" and self.targets is not None

    def with_settings(self, **changes: Any) -> Self:
        """Return a copy with changed settings, such as `beam` or `language`."""
        return replace(self, settings=DecodingSettings(**dict(self.settings) | changes))

    def save(self, directory: Path) -> None:
        settings = self.settings if self.lm else self.with_settings(priors=(), phone_priors=()).settings
        write_decoding_settings(directory, settings)
        if self.lm:
            self.lm.save(directory / LM_DIRECTORY)

    def __call__(
        self, log_probs: np.ndarray, hidden: np.ndarray | None = None, phones: np.ndarray | None = None
    ) -> Transcript:
        """Decode up to about 30 s of token log probs, encoder output and phone log probs."""
        log_probs, method = np.asarray(log_probs), self.settings.method
        if method == "greedy" or self._is_silent(log_probs):
            return decode_greedy(log_probs, self.tokens, self.stride)
        if method == "beam":
            return self._select_consensus(self._beam_search(log_probs, phones, self.settings), log_probs)
        if hidden is None:
            raise ValueError(f"method={method} requires `hidden`, the encoder output")
        if method == "attention":
            return self._attention_search.transcribe(hidden, None if self.is_translation else log_probs)
        return self.rescore(log_probs, hidden, phones, [self.settings.attention_weight])[0]

    def rescore(
        self, log_probs: np.ndarray, hidden: np.ndarray, phones: np.ndarray | None, weights: Sequence[float]
    ) -> list[Transcript]:
        """Return one transcript per attention weight in `weights`."""
        if self._is_silent(log_probs):
            return [Transcript("", ())] * len(weights)
        nbest = self._beam_search(log_probs, phones, self.settings)
        texts = nbest.words[:RESCORE_TOP_N]
        scores = self._attention_search.score_hypotheses(texts, hidden) if len(texts) > 1 else np.zeros(1)
        return [self._select_consensus(nbest.rerank(weight * scores), log_probs) for weight in weights]

    def _is_silent(self, log_probs: np.ndarray) -> bool:
        """Guard against LM or decoder hallucination. A translation model's CTC head may be untrained."""
        if self.is_translation:
            return not len(log_probs)
        return bool((log_probs.argmax(1) == self.tokens.blank_id).all())

    def _select_consensus(self, nbest: NBestList, log_probs: np.ndarray) -> Transcript:
        best = path_to_transcript(nbest.paths[0], log_probs, self.tokens, self.stride)
        return decode_consensus(best, nbest)

    @cached_property
    def _beam_search(self) -> "CtcBeamSearch":
        from sonant.decoding.ctc_beam_search import CtcBeamSearch  # imports Numba

        return CtcBeamSearch(self.tokens, self.lm, self.phrases)

    @cached_property
    def _attention_search(self) -> "AttentionSearch":
        from sonant.decoding.attention_search import AttentionSearch  # imports torch

        assert self.decoder
        language = _resolve_language(self.decoder, self.settings.language, None)
        return AttentionSearch(self.decoder, self.targets or self.tokens, self.stride, language or "")


@dataclass(frozen=True)
class GenerationStrategy:
    """The counterpart of `DecodingStrategy` for a model without a CTC head. Its method is greedy or beam."""

    settings: DecodingSettings
    is_translation = False

    def with_settings(self, **changes: Any) -> Self:
        return replace(self, settings=DecodingSettings(**dict(self.settings) | changes))

    def save(self, directory: Path) -> None:
        write_decoding_settings(directory, self.settings)


Strategy = DecodingStrategy | GenerationStrategy


def write_decoding_settings(directory: Path, settings: DecodingSettings) -> None:
    (directory / SETTINGS_FILE).write_text(settings.model_dump_json(indent=1) + "\n", "utf-8")


def read_decoding_settings(directory: Path | None, tokens: Tokenizer) -> DecodingSettings | None:
    if not directory or not (file := directory / SETTINGS_FILE).exists():
        return None
    try:
        settings = DecodingSettings.model_validate_json(file.read_text("utf-8-sig"))
    except ValidationError as error:
        details = "; ".join(" ".join([*map(str, e["loc"]), e["msg"]]) for e in error.errors()[:3])
        raise SonantError(f"{file} is damaged or from a newer Sonant release: {details}") from error
    except (OSError, ValueError) as error:
        raise SonantError(f"cannot read {file}: {error}") from error
    if len(settings.priors) not in (0, len(tokens)):
        raise SonantError(
            f"{file} has priors for {len(settings.priors)} tokens, but the model has {len(tokens)}"
        )
    return settings


def _resolve_language(
    decoder: "TransformerDecoder | None", requested: str | None, default: str | None
) -> str | None:
    """Return the decoder's tag for the output language."""
    tags = decoder.languages if decoder else ()
    if not tags:
        if requested and default and get_base_language(requested) != get_base_language(default):
            raise SonantError(f"this model has no language tags; its language is {default}, not {requested}")
        return requested or default
    language = requested or default or tags[0]
    matches = [name for name in tags if get_base_language(name) == get_base_language(language)]
    if not matches:
        raise SonantError(f"language must be one of {', '.join(tags)}, not {language}")
    return language if language in tags else matches[0]
