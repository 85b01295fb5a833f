"""Text as arrays of hashed spoken tokens, in which case, punctuation and spelling of numbers are removed."""

import functools
import struct
import unicodedata
from collections.abc import Iterable, Iterator

import numpy as np
import regex

from sonant.text.normalizer import Normalizer
from sonant.text.word_cache import WordCache

LINE_ID = regex.compile(r"\s*(?:[^\s|,]*[\d_][^\s|,]*[\s|,]|[^\s|]+[\t|])")

# Scripts without spaces are matched by character. The values are characters per word.
_UNSPACED_SCRIPTS = {r"\p{Han}\p{Hiragana}\p{Katakana}ー": 1.6, r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}": 3.0}
_UNSPACED = "".join(_UNSPACED_SCRIPTS)
_SCRIPT = regex.compile("|".join(f"([{script}])" for script in _UNSPACED_SCRIPTS))
_TOKENS_PER_WORD = np.array([1, *_UNSPACED_SCRIPTS.values()])
_SUBTOKEN = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|[^{_UNSPACED}]+")
_SENTENCE_BREAK = regex.compile(r"[\p{Sentence_Terminal}\p{Ps}\p{Pe}\p{Quotation_Mark}…:;：；|\t\n]")
_IGNORED_CHARACTERS = regex.compile(r"[\W_\p{Diacritic}]")

# A string's hash is the sum of `code_point * base ** (index + 1)`. The base is odd, so it has an inverse.
_HASH_BASE, _HASH_MODULUS = 0x9E3779B97F4A7C15, 1 << 64
_INVERSE_BASE = pow(_HASH_BASE, -1, _HASH_MODULUS)

_WORD, _NUMBER, _BREAK, _LINE_END = range(4)
# `power` is `base ** length`; `script` indexes `_TOKENS_PER_WORD`.
_RECORD_DTYPE = np.dtype(
    [("hash", "u8"), ("power", "u8"), ("inverse_power", "u8"), ("kind", "u4"), ("script", "u4")]
)
_RECORD = struct.Struct("=QQQII")
_BREAK_RECORD, _LINE_END_RECORD = (_RECORD.pack(0, 0, 0, kind, 0) for kind in (_BREAK, _LINE_END))

_get_normalizer = functools.cache(Normalizer)


class TokenStream:
    """The tokens of consecutive lines."""

    def __init__(self, lines: Iterable[tuple[str, str]]) -> None:
        """`lines` are (text, language)."""
        records = np.frombuffer(b"".join([_encode_line(text, lang) for text, lang in lines]), _RECORD_DTYPE)
        is_token = records["kind"] < _BREAK
        indices = np.flatnonzero(is_token)
        self.hashes, self._scripts = records["hash"][indices], records["script"][indices]
        self.line_starts = np.append(0, is_token.cumsum()[records["kind"] == _LINE_END])
        # Whether a line, a sentence or the text after an utterance id starts at each index.
        self.is_boundary = np.append(np.diff(indices, prepend=-2) > 1, True)
        self._number_counts = np.append(0, (records["kind"][indices] == _NUMBER).cumsum())
        powers, self._inverse_powers = (
            np.append(np.uint64(1), records[name][indices]).cumprod() for name in ("power", "inverse_power")
        )
        self._prefix_hashes = np.append(np.uint64(0), self.hashes * powers[:-1]).cumsum()

    def __len__(self) -> int:
        return len(self.hashes)

    def hash_spans(self, starts: np.ndarray | slice, ends: np.ndarray | slice) -> np.ndarray:
        """Hash the concatenated tokens of each span, so that "well known" equals "wellknown"."""
        return (self._prefix_hashes[ends] - self._prefix_hashes[starts]) * self._inverse_powers[starts]

    def hash_windows(self, length: int) -> np.ndarray:
        """Hash the `length` tokens from each index."""
        return self.hash_spans(slice(max(0, len(self) + 1 - length)), slice(length, None))

    def has_numbers(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Whether each span has a token in digits. Spans are clipped to the stream."""
        return self._number_counts.take(ends, mode="clip") > self._number_counts.take(starts, mode="clip")

    def count_tokens(self, word_count: int, indices: np.ndarray) -> np.ndarray:
        """The number of tokens equivalent to `word_count` words, in the script of each token in `indices`."""
        return np.rint(word_count * _TOKENS_PER_WORD).astype(int)[self._scripts[indices]]


def iter_tokens(text: str, lang: str) -> Iterator[tuple[bytes, int, int]]:
    """Yield each token's record, and its start and end in `text`."""
    for word, start, end, kind in _get_normalizer(lang).tokenize(text):
        if kind == "word" or kind == "letter":
            is_verbatim = end - start == len(word)
            for record, first, last in _split_token(word):
                yield (record, start + first, start + last) if is_verbatim else (record, start, end)


def _encode_line(text: str, lang: str) -> bytes:
    if (line_id := LINE_ID.match(text)) or "\t" in text or "\n" in text:
        return _encode_text(lang, text, line_id.end() if line_id else 0) + _LINE_END_RECORD
    return b"".join(_get_word_cache(lang).convert_line(text)) + _LINE_END_RECORD


@functools.cache
def _get_word_cache(lang: str) -> WordCache[bytes]:
    return WordCache(_get_normalizer(lang), functools.partial(_encode_text, lang))


def _encode_text(lang: str, text: str, id_end: int = 0) -> bytes:
    """Return the records of the tokens and sentence breaks. `id_end` is the end of an utterance id."""
    records, position = [], 0
    for record, start, end in iter_tokens(text, lang):
        if 0 < id_end <= start or _has_sentence_break(text[position:start]):
            records.append(_BREAK_RECORD)
            id_end *= start < id_end
        records.append(record)
        position = end
    return b"".join(records) + _BREAK_RECORD * _has_sentence_break(text[position:])


@functools.lru_cache(maxsize=1 << 10)
def _has_sentence_break(separator: str) -> bool:
    return bool(_SENTENCE_BREAK.search(separator))


@functools.lru_cache(maxsize=1 << 16)
def _split_token(word: str) -> list[tuple[bytes, int, int]]:
    """(record, start, end) for the word, or for each character of an unspaced script."""
    if word.isascii() and word.isalpha():
        return [(_encode_key(word.lower()), 0, len(word))]
    return [
        (_encode_key(key), part.start(), part.end())
        for part in _SUBTOKEN.finditer(word)
        if (key := _IGNORED_CHARACTERS.sub("", unicodedata.normalize("NFKD", part[0].upper())).casefold())
    ]


def _encode_key(key: str) -> bytes:
    key_hash = 0
    for character in reversed(key):
        key_hash = (key_hash + ord(character)) * _HASH_BASE % _HASH_MODULUS
    script = match.lastindex if not key.isascii() and (match := _SCRIPT.match(key)) else 0
    return _RECORD.pack(key_hash, *_compute_powers(len(key)), _NUMBER if key[0].isdigit() else _WORD, script)


@functools.cache
def _compute_powers(length: int) -> tuple[int, int]:
    return pow(_HASH_BASE, length, _HASH_MODULUS), pow(_INVERSE_BASE, length, _HASH_MODULUS)
