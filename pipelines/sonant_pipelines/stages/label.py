"""Normalises the text, trains the tokenizer on the training text, and writes token and phoneme labels."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from sonant.corpus import tables
from sonant.dataset.labels import VocabularyBuilder, write_labels
from sonant.dataset.plain_text import normalize_plain_text
from sonant.models.checkpoints.files import CheckpointFiles
from sonant.models.pretrained.requirements import resolve_vocabulary
from sonant.models.registry import load_stored_tokenizer
from sonant.text.settings import TokenSettings
from sonant.text.tokenizers import build_vocabulary
from sonant.text.vocabulary import Tokenizer, load_vocabulary
from sonant.utils.console import log_message
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.project.pretrained import resolve_encoder_settings
from sonant_pipelines.project.warm_start_plan import WarmStartPlan

_MAX_LISTED_WORDS = 10
_OOV_WARNING_PERCENT = 25


def run(params: Params) -> None:
    vocabulary_builder, targets_builder = _select_builders(params)
    summary = write_labels(
        layout.CORPUS / tables.TEXT_FILE,
        layout.LABELS,
        params.label,
        vocabulary_builder,
        params.needs_text_phonemes,
        targets_builder,
    )
    name = tables.PLAIN_TEXT_FILE
    if line_count := normalize_plain_text(layout.CORPUS / name, layout.LABELS / name, params.label.text):
        log_message(f"Normalised {line_count:,} lines of plain text for the language model.")
    for message in _format_summary(summary):
        log_message(message)


def _select_builders(params: Params) -> tuple[VocabularyBuilder, VocabularyBuilder]:
    """Return the builders of the transcript and translation vocabularies."""
    if WarmStartPlan.load().version:
        has_targets = (targets := layout.WARM_START_MODEL / "targets").is_dir()
        return _keep_tokenizer, (lambda *_: load_vocabulary(targets)) if has_targets else build_vocabulary
    if (encoder := resolve_encoder_settings(params)).start:
        return partial(resolve_vocabulary, encoder.start, encoder=encoder), build_vocabulary
    return build_vocabulary, build_vocabulary


def _keep_tokenizer(texts: list[str], settings: TokenSettings, symbols: Sequence[str]) -> Tokenizer:
    """Return the warm-start model's tokenizer, extended unless a decoder's weights depend on its size."""
    model = layout.WARM_START_MODEL
    config = CheckpointFiles(model).read_json("config.json")
    if config["heads"]["decoder"]["layers"] or settings.file or settings.kind == "word":
        return load_stored_tokenizer(model, config)
    # An earlier extension may have exceeded `size`.
    return resolve_vocabulary(str(model), texts, settings.model_copy(update={"size": None}), symbols)


def _format_summary(summary: dict[str, Any]) -> Iterator[str]:
    tokens, phones, g2p = summary["tokens"], summary["phones"], summary["g2p"]
    yield f"Labelled {summary['lines']:,} lines; {tokens['size']:,} tokens and {phones['size']:,} phones."
    if targets := summary.get("targets"):
        yield (
            f"{targets['translations']:,} lines are translations, {targets['untranscribed']:,} of them with "
            f"no source text; {targets['size']:,} target tokens."
        )
        if targets["uncovered_characters"]:
            yield "Characters that no target token covers: " + " ".join(targets["uncovered_characters"])
    if g2p["shares"]:
        yield "Pronunciations: " + ", ".join(f"{name} {percent}%" for name, percent in g2p["shares"].items())
    if oov_words := [f"{entry['word']} ({entry['count']})" for entry in g2p["guessed"][:_MAX_LISTED_WORDS]]:
        yield "Most frequent OOV words (add pronunciations to label.g2p.lexicon): " + ", ".join(oov_words)
    if sum(g2p["shares"].get(source, 0) for source in ("guess", "letters")) > _OOV_WARNING_PERCENT:
        yield "The OOV rate is high. Check the lang of each source."
    if g2p["lexicon_only_phones"]:
        yield "Phones that only your lexicon uses: " + " ".join(g2p["lexicon_only_phones"])
    if g2p["unread_signs"]:
        yield "Symbols with no pronunciation, treated as punctuation: " + " ".join(g2p["unread_signs"])
    if lines := summary["lines_without_words"]:
        yield f"Punctuation-only lines, which have empty labels: {lines:,}"
    if lines := summary["lines_with_digits"]:
        yield f"Lines with unexpanded digits (spell numbers out in the source): {lines:,}"
    if languages := g2p["languages_without"]:
        effect = "Characters stand in for phonemes" if "characters" in g2p["shares"] else "No phoneme labels"
        yield f"{effect} for {', '.join(languages)}: espeak-ng is missing, or lacks the language."
    if tokens["uncovered_characters"]:
        yield "Characters that no token covers: " + " ".join(tokens["uncovered_characters"])
    if words := list(tokens["uncovered_words"])[:_MAX_LISTED_WORDS]:
        yield f"{tokens['uncovered_share']}% of words map to the unknown token: " + ", ".join(words)
    if phones["uncovered"]:
        yield "Phones mapped to the unknown token: " + " ".join(phones["uncovered"])
