"""Language codes, and word segmentation for Chinese characters."""

import contextlib
import functools
import re
from collections.abc import Iterable

from sonant.errors import SonantError

HAN_RANGES = "\u3007\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
HAN_CHARACTER = re.compile(f"[{HAN_RANGES}]")
# A non-linguistic symbol, such as `[noise]` or `<unk>`.
SYMBOL_PATTERN = r"\[[^\W\d_][\w-]*\]|</?[^\W\d_][\w-]*>"

_LANGUAGE_TAG = re.compile(r"([A-Za-z]{2,3})((?:[-_][A-Za-z0-9]{1,8})*)")
_LANGUAGE_LIST = re.compile(r"[,;/+&|]| (?:and|or) ")
# Valid codes that corpora use for an unknown language, several languages or no speech.
_PLACEHOLDER_CODES = ("und", "unk", "mul", "mix", "zxx")
_CANTONESE_TAGS = ("zh-hk", "zh-yue")
_SPACE_INSIDE_HAN = re.compile(f"(?<=[{HAN_RANGES}]) (?=[{HAN_RANGES}])")
_WORD = re.compile(rf"(?:{SYMBOL_PATTERN})(?!\S)|\S+?(?:(?<=[{HAN_RANGES}])(?=[{HAN_RANGES}])|(?!\S))")


@functools.lru_cache(maxsize=1024)
def parse_language(name: str) -> str:
    """Return the BCP 47 tag for an ISO 639 code, a tag or a name: `tr` for `tur`, `Turkish` or `Türkçe`."""
    tag = _LANGUAGE_TAG.fullmatch(name.strip())
    code, subtags = (tag[1].lower(), tag[2].replace("_", "-")) if tag else ("", "")
    if code in ("en", "zh"):  # the default languages start without importing langcodes
        return code + subtags
    import langcodes

    language = None
    if code and langcodes.tag_is_valid(code):
        language = langcodes.Language.get(code)
    elif len(name.strip()) > 2 and not _LANGUAGE_LIST.search(name):
        for name_language in (None, "en"):  # an English name overrides a name in another language
            with contextlib.suppress(LookupError, UnicodeError):
                language = langcodes.find(name.strip(), name_language)
                subtags = f"-{language.territory}" if language.territory else ""
    if language is None or language.language in (None, *_PLACEHOLDER_CODES):
        raise SonantError(
            f"{name[:80]!r} is not a language code or name such as en, pt-BR, tur or Turkish "
            "(qaa is the code for an unlisted language)"
        )
    is_two_letter = len(str(language.language)) == 2
    return f"{(language if is_two_letter else language.prefer_macrolanguage()).language}{subtags}"


@functools.lru_cache(maxsize=1024)
def find_language(name: str) -> str | None:
    """`parse_language`, with None for an unknown `name`."""
    with contextlib.suppress(SonantError):
        return parse_language(name)
    return None


@functools.lru_cache(maxsize=1024)
def get_base_language(lang: str) -> str:
    """`en` for `en-US` or `English`, `zh` for `zh_CN` or `cmn`. Stored models may have unknown codes."""
    tag = (find_language(lang) or lang).strip().lower().replace("_", "-")
    return "yue" if tag in _CANTONESE_TAGS else tag.partition("-")[0]


def is_translation(source_lang: str | None, lang: str) -> bool:
    """Whether text in `lang` is a translation of the speech. Without `source_lang`, it is a transcript."""
    return source_lang is not None and get_base_language(source_lang or lang) != get_base_language(lang)


def join_words(words: Iterable[str]) -> str:
    """Join with spaces, except between two Chinese characters."""
    text = " ".join(words)
    return text if text.isascii() else _SPACE_INSIDE_HAN.sub("", text)


def split_words(text: str) -> list[str]:
    """The inverse of `join_words`: each Chinese character counts as a word."""
    return text.split() if text.isascii() else _WORD.findall(text)
