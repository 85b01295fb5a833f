"""Conversion between normalised text and token ids, with one interface and file format for all kinds."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal, Protocol

from pydantic import ValidationError
from sentencepiece import SentencePieceProcessor

from sonant.errors import SonantError
from sonant.text.languages import HAN_RANGES, SYMBOL_PATTERN, join_words
from sonant.text.settings import PhoneSettings, VocabularySettings
from sonant.utils.settings import Settings

VocabularyKind = Literal["char", "word", "subword", "sentencepiece", "phone"]

SPECIAL_TOKENS = {"blank": "<blank>", "pad": "<pad>", "unknown": "<unk>"}
WORD_START = "▁"

_SPEC_FILE = "vocabulary.json"
_MODEL_FILE = "sentencepiece.model"
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
_HAN_PAIR = re.compile(f"[{HAN_RANGES}]{{2}}")


class Tokenizer(Protocol):
    """Converts between text and token ids. `Vocabulary` is the tokenizer of every CTC head."""

    pieces: tuple[str, ...]
    """All tokens, in id order."""

    def __len__(self) -> int: ...

    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def save(self, directory: Path | str) -> None: ...


class VocabularySpec(Settings):
    """The contents of `vocabulary.json`."""

    format_version: Literal[1] = 1
    kind: VocabularyKind
    pieces: tuple[str, ...]
    """All tokens, in id order."""
    symbols: tuple[str, ...] = ()
    """Non-linguistic words, which are never split."""
    upper_case: bool = False
    """Whether the pieces are upper case while the encoded and decoded text is lower case."""
    phones: PhoneSettings | None = None
    """The label format of a phoneme vocabulary."""


def add_special_tokens(pieces: Iterable[str], settings: VocabularySettings) -> tuple[str, ...]:
    specials = [SPECIAL_TOKENS[name] for name in settings.specials]
    ordinary = [piece for piece in dict.fromkeys(pieces) if piece not in SPECIAL_TOKENS.values()]
    return tuple(specials + ordinary if settings.specials_at == "first" else ordinary + specials)


class Vocabulary:
    """
    >>> spec = VocabularySpec(kind="char", pieces=("<blank>", "<unk>", "▁", "a", "b"))
    >>> Vocabulary(spec).encode("ab a")
    [3, 4, 2, 3]
    """

    def __init__(self, spec: VocabularySpec, sentencepiece_model: bytes | None = None) -> None:
        self.spec = spec
        self.pieces = spec.pieces
        self.blank_id = self.pieces.index(SPECIAL_TOKENS["blank"])
        self.unknown_id = self.pieces.index(SPECIAL_TOKENS["unknown"])
        pad = SPECIAL_TOKENS["pad"]
        self.pad_id = self.pieces.index(pad) if pad in self.pieces else None
        # Blank and pad are excluded, so that no text encodes to them.
        self._ids = {piece: i for i, piece in enumerate(self.pieces) if i not in (self.blank_id, self.pad_id)}
        self._max_piece_length = max(map(len, self.pieces))
        self.sentencepiece_model = sentencepiece_model
        self._processor = (
            SentencePieceProcessor(model_proto=self.sentencepiece_model) if self.sentencepiece_model else None
        )
        self._encode_word_cached = lru_cache(maxsize=1 << 17)(self._encode_word)

    def __len__(self) -> int:
        return len(self.pieces)

    def __reduce__(self) -> tuple[type, tuple[VocabularySpec, bytes | None]]:
        """Exclude the cache from copies and pickles."""
        return Vocabulary, (self.spec, self.sentencepiece_model)

    def encode(self, text: str) -> list[int]:
        """Encode normalised text, or space-separated phones."""
        ids = [i for word in text.split() for i in self._encode_word_cached(word)]
        return ids[1:] if self.spec.kind == "char" else ids

    def decode(self, ids: Sequence[int]) -> str:
        return join_words(word for word, _, _ in self.decode_word_spans(ids))

    def decode_word_spans(self, ids: Sequence[int]) -> list[tuple[str, int, int]]:
        """Return each word with its start and exclusive end in `ids`. Blank and pad are skipped."""
        groups: list[list[tuple[int, str]]] = [[]]
        for position, i in enumerate(map(int, ids)):
            if i in (self.blank_id, self.pad_id):
                continue
            piece = self.pieces[i]
            if groups[-1] and self._is_word_start(piece, previous=groups[-1][-1][1]):
                groups.append([])
            if piece != WORD_START:
                groups[-1].append((position, piece.removeprefix(WORD_START)))
        return [(self._join_pieces(group), group[0][0], group[-1][0] + 1) for group in groups if group]

    def save(self, directory: Path | str) -> None:
        directory = Path(directory)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / _SPEC_FILE).write_text(self.spec.model_dump_json(indent=1) + "\n", encoding="utf-8")
        if self.sentencepiece_model:
            (directory / _MODEL_FILE).write_bytes(self.sentencepiece_model)

    def _encode_word(self, word: str) -> list[int]:
        return [self._ids.get(piece, self.unknown_id) for piece in self._split_word(word)]

    def _split_word(self, word: str) -> list[str]:
        is_symbol = word in self.spec.symbols or re.fullmatch(SYMBOL_PATTERN, word)
        if self.spec.upper_case and not (is_symbol and word in self._ids):
            word = word.upper()
        if self.spec.kind == "word" and not is_symbol and _HAN_PAIR.search(word):
            return self._split_longest_match(word)
        if self.spec.kind in ("word", "phone"):
            return [word]
        if is_symbol:
            return [WORD_START + word] if WORD_START + word in self._ids else [WORD_START, word]
        if self._processor:
            return self._processor.encode(word, out_type=str)
        if self.spec.kind == "char":
            return [WORD_START, *word]
        return self._split_longest_match(WORD_START + word)

    def _split_longest_match(self, rest: str) -> list[str]:
        pieces = []
        while rest:
            prefixes = (rest[:length] for length in range(self._max_piece_length, 1, -1))
            pieces.append(next((prefix for prefix in prefixes if prefix in self._ids), rest[0]))
            rest = rest[len(pieces[-1]) :]
        return pieces

    def _is_word_start(self, piece: str, previous: str) -> bool:
        if self.spec.kind in ("word", "phone") or piece.startswith(WORD_START):
            return True
        return _HAN_PAIR.match(previous[-1] + piece[0]) is not None

    def _join_pieces(self, group: list[tuple[int, str]]) -> str:
        word = b"".join(_piece_to_bytes(piece) for _, piece in group).decode(errors="replace")
        return word.lower() if self.spec.upper_case else word


def _piece_to_bytes(piece: str) -> bytes:
    """SentencePiece models with byte fallback encode rare characters as pieces such as `<0xC3>`."""
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.encode()


def load_vocabulary(directory: Path | str) -> Vocabulary:
    directory = Path(directory)
    try:
        spec = VocabularySpec.model_validate_json((directory / _SPEC_FILE).read_bytes())
        return Vocabulary(
            spec, (directory / _MODEL_FILE).read_bytes() if spec.kind == "sentencepiece" else None
        )
    except OSError as error:
        raise SonantError(f"cannot read the vocabulary file {error.filename}: {error.strerror}") from error
    except (ValidationError, ValueError, RuntimeError) as error:
        raise SonantError(f"the vocabulary in {directory} is corrupt, or from a newer Sonant") from error
