"""Scores a hypothesis file against a reference file."""

import re
import unicodedata
from collections.abc import Callable
from itertools import chain, islice
from pathlib import Path
from typing import Any

from sonant.errors import SonantError
from sonant.scoring.ambiguous_capitals import resolve_capitals
from sonant.scoring.error_rates import compute_error_counts, compute_pooled_rates, split_scored_words
from sonant.scoring.transcript_files import LINE_FORMAT_HINT, read_transcript_pair
from sonant.text.languages import HAN_CHARACTER, HAN_RANGES, parse_language, split_words
from sonant.text.normalizer import NORMALIZER_VERSION, Normalizer, get_normalizer_name
from sonant.text.settings import TextSettings

_SAMPLED_LINES = 200

_KANA = re.compile("[\u3041-\u30ff]")


def score_files(
    reference: Path, hypothesis: Path, lang: str | None = None, verbatim: bool = False
) -> dict[str, Any]:
    """Returns pooled rates and unmatched ids. A reference without a hypothesis counts as deletions."""
    lang = lang if lang is None else parse_language(lang)
    refs, hyps = read_transcript_pair(reference, hypothesis)
    name, tokenize = ("none", split_words) if verbatim else _build_normalizer(lang, refs, hyps)
    references, hypotheses = list(refs.values()), [hyps.get(id, "") for id in refs]
    if not verbatim:
        references, hypotheses = resolve_capitals(references, hypotheses)
    rates = compute_pooled_rates(compute_error_counts(references, hypotheses, tokenize))
    if not rates["words"]:
        raise SonantError(f"{reference} has no words to score; {LINE_FORMAT_HINT}")
    return rates | {
        "normalizer": name,
        "normalizer_version": NORMALIZER_VERSION,
        "missing": [id for id in refs if id not in hyps],
        "extra": [id for id in hyps if id not in refs],
    }


def _build_normalizer(
    lang: str | None, refs: dict[str, str], hyps: dict[str, str]
) -> tuple[str, Callable[[str], list[str]]]:
    settings = TextSettings()
    # If the language is unspecified, keep accents: they may distinguish words.
    if not lang and any(map(_has_other_letters, chain(refs.values(), hyps.values()))):
        settings = TextSettings(cleaners=tuple(name for name in settings.cleaners if name != "accents"))
    lang = lang or _detect_language(refs)
    normalize = Normalizer(lang, settings)
    return get_normalizer_name([lang], settings), lambda text: split_scored_words(normalize(text))


def _has_other_letters(text: str) -> bool:
    """Whether `text` has letters other than ASCII and Han."""
    rest = "" if text.isascii() else re.sub(f"[\0-\x7f{HAN_RANGES}]+", "", text)
    return any(unicodedata.category(character)[0] in "LM" for character in rest)


def _detect_language(texts: dict[str, str]) -> str:
    sample = " ".join(text[:1000] for text in islice(texts.values(), _SAMPLED_LINES))
    han_count, kana_count = len(HAN_CHARACTER.findall(sample)), len(_KANA.findall(sample))
    if han_count + kana_count <= len(split_scored_words(sample)) / 2:
        return "en"
    return "ja" if kana_count > han_count / 10 else "zh"
