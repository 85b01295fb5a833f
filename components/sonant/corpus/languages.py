"""Resolves the text language of a manifest entry and, for a translation, the spoken language."""

import re

from sonant.corpus.manifest import ManifestEntry
from sonant.corpus.settings import Source
from sonant.text.languages import get_base_language, is_translation

_HAN = re.compile("[\u4e00-\u9fff]")
_LATIN_WORD_OR_KANA = re.compile("[A-Za-z]+|[\u3040-\u30ff]")
_STRESSED_VOWEL = re.compile("(?<![A-Za-z])[AEIOU][AEHORWY][012]")


def get_text_lang(entry: ManifestEntry, source: Source) -> str:
    """The entry's base language code (`zh` for `zh-CN`), else the source's; under `en`, detects Chinese."""
    if origin_lang := get_origin_lang(entry):
        return origin_lang
    if code := _get_base_code(entry.lang):
        return code
    if source.lang != "en":
        return source.lang
    if _is_chinese(entry.text or ""):
        return "zh"
    # An entry with one text and one language is a transcript, whichever column has the language.
    return (
        None if source.source_lang or _has_two_texts(entry) else _get_base_code(entry.source_lang)
    ) or "en"


def get_origin_lang(entry: ManifestEntry) -> str | None:
    """The full tag, such as `pt-BR`, of a selected clip's recording, unless the entry overrides it."""
    return entry.lang if entry.origin and entry.lang == entry.origin.lang else None


def get_source_lang(entry: ManifestEntry, source: Source) -> str | None:
    return _get_base_code(entry.source_lang) or source.source_lang


def get_source_text(entry: ManifestEntry) -> str | None:
    """Returns None for ARPAbet, which fairseq's joint speech-text recipes store as the source text."""
    text = entry.source_text or ""
    is_phonemes = len(_STRESSED_VOWEL.findall(text)) > len(text.split()) / 8 and text.isupper()
    return None if is_phonemes else entry.source_text


def get_translation_lang(entry: ManifestEntry, source: Source) -> str | None:
    """The target language of a translation, or None for a transcript."""
    spoken_lang = get_source_lang(entry, source)
    return lang if spoken_lang and is_translation(spoken_lang, lang := get_text_lang(entry, source)) else None


def is_possible_translation(entry: ManifestEntry, source: Source) -> bool:
    """Whether the entry is treated as a transcript only because the spoken language is unspecified."""
    return _has_two_texts(entry) and not get_source_lang(entry, source)


def _has_two_texts(entry: ManifestEntry) -> bool:
    return get_source_text(entry) not in (None, entry.text)


def _get_base_code(lang: str | None) -> str | None:
    return get_base_language(lang) if lang else None


def _is_chinese(text: str) -> bool:
    return not text.isascii() and len(_HAN.findall(text)) > len(_LATIN_WORD_OR_KANA.findall(text))
