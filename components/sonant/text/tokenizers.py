"""Builds the recogniser's output vocabulary, by training on text or from a custom file."""

import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from sonant.errors import SonantError
from sonant.text.languages import SYMBOL_PATTERN, split_words
from sonant.text.settings import TokenSettings
from sonant.text.vocabulary import (
    SPECIAL_TOKENS,
    WORD_START,
    Vocabulary,
    VocabularyKind,
    VocabularySpec,
    add_special_tokens,
)
from sonant.utils.text_files import read_stripped_lines

_DEFAULT_SUBWORD_COUNT = 500
_MAX_UNKNOWN_FRACTION = 0.5
_SYMBOL = re.compile(SYMBOL_PATTERN)
# Special tokens of other toolkits, which Sonant replaces with its own or drops.
_EXTERNAL_SPECIAL_TOKEN = re.compile(r"(?i)[<\[](blank|blk|pad|unk|oov|eps|/?s|sos/eos|bos|eos)[>\]]|#\d+")
_EXTERNAL_SPACE_TOKENS = ("|", "<space>")
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e-?\d+)?")


def build_vocabulary(
    texts: Iterable[str], settings: TokenSettings, symbols: Sequence[str] = ()
) -> Vocabulary:
    """Build from normalised training `texts`. `symbols` and words like `[noise]` are never split."""
    split = split_words if settings.kind == "word" else str.split
    counts = Counter(word for text in texts for word in split(text))
    configured = {symbol.lower() for symbol in symbols}
    atomic = tuple(sorted(word for word in counts if word.lower() in configured or _SYMBOL.fullmatch(word)))
    for symbol in atomic:
        del counts[symbol]
    if not counts:
        raise SonantError("the training text has no words to build a vocabulary from")
    atomic = tuple(symbol for symbol in atomic if symbol not in SPECIAL_TOKENS.values())
    if settings.file:
        lower_text = all(word == word.lower() for word in counts)
        vocabulary = _load_custom_vocabulary(settings.file, settings, atomic, lower_text)
        _check_coverage(vocabulary, counts, settings.file)
        return vocabulary
    if settings.kind in ("bpe", "unigram"):
        model = _train_sentencepiece(counts, settings, reserved=len(settings.specials) + len(atomic))
        pieces = add_special_tokens([*_get_model_pieces(model), *(WORD_START + s for s in atomic)], settings)
        return Vocabulary(VocabularySpec(kind="sentencepiece", pieces=pieces, symbols=atomic), model)
    if settings.kind == "char":
        pieces = add_special_tokens([WORD_START, *sorted(set("".join(counts))), *atomic], settings)
        return Vocabulary(VocabularySpec(kind="char", pieces=pieces, symbols=atomic))
    max_words = settings.size and max(1, settings.size - len(settings.specials) - len(atomic))
    most_frequent = sorted(counts, key=lambda word: (-counts[word], word))[:max_words]
    pieces = add_special_tokens([*sorted(most_frequent), *atomic], settings)
    return Vocabulary(VocabularySpec(kind="word", pieces=pieces))


def convert_hub_tokenizer(tokenizer: dict[str, Any], blank_id: int) -> Vocabulary:
    """Rebuild the SentencePiece model that a Hugging Face `tokenizer.json` was made from. Ids are kept."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    kind, entries = tokenizer["model"]["type"], tokenizer["model"]["vocab"]
    if kind == "BPE":  # SentencePiece numbers its merged pieces in order of priority
        pieces, scores = (
            {i: piece for piece, i in entries.items()},
            {piece: -i for piece, i in entries.items()},
        )
    elif kind == "Unigram":
        pieces, scores = {i: piece for i, (piece, _) in enumerate(entries)}, dict(entries)
    else:
        raise ValueError(f"its model type is {kind!r}; expected BPE or Unigram")
    pieces |= {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    pieces[blank_id] = SPECIAL_TOKENS["blank"]
    model = ModelProto(trainer_spec={"model_type": kind.upper()})
    model.normalizer_spec.name = "identity"
    model.pieces.add(piece=SPECIAL_TOKENS["unknown"], type=ModelProto.SentencePiece.UNKNOWN)
    for piece in filter(lambda piece: piece not in SPECIAL_TOKENS.values(), scores):
        model.pieces.add(piece=piece, score=scores[piece])
    spec = VocabularySpec(kind="sentencepiece", pieces=tuple(pieces[i] for i in range(len(pieces))))
    return Vocabulary(spec, model.SerializeToString())


def extend_vocabulary(vocabulary: Vocabulary, words: Sequence[str], symbols: Sequence[str]) -> Vocabulary:
    """Append the characters and symbols of `words` that a SentencePiece `vocabulary` lacks. Ids are kept."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    configured = {symbol.lower() for symbol in symbols}
    atomic = {word for word in words if word.lower() in configured or _SYMBOL.fullmatch(word)}
    text = "".join(word for word in words if word not in atomic)
    characters = sorted(set(text.upper() if vocabulary.spec.upper_case else text) - set(vocabulary.pieces))
    model = ModelProto.FromString(vocabulary.sentencepiece_model)
    min_score = min(piece.score for piece in model.pieces)
    for character in characters:
        model.pieces.add(piece=character, score=min_score)
    changes = {
        "pieces": (*vocabulary.pieces, *characters, *(WORD_START + symbol for symbol in sorted(atomic))),
        "symbols": (*vocabulary.spec.symbols, *sorted(atomic)),
    }
    return Vocabulary(vocabulary.spec.model_copy(update=changes), model.SerializeToString())


def _train_sentencepiece(counts: Counter[str], settings: TokenSettings, reserved: int) -> bytes:
    characters = {WORD_START, *"".join(counts)}
    size = max((settings.size or _DEFAULT_SUBWORD_COUNT) - reserved, len(characters))
    model = io.BytesIO()
    # No piece spans a space, so training on word counts is equivalent to sentences, and much faster.
    SentencePieceTrainer.train(
        sentence_iterator=(f"{word}\t{count}" for word, count in sorted(counts.items())),
        input_format="tsv",
        model_writer=model,
        model_type=settings.kind,
        vocab_size=size + 1,  # SentencePiece counts its own <unk>.
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        split_by_unicode_script=False,
        max_sentence_length=1 << 16,
        bos_id=-1,
        eos_id=-1,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def _get_model_pieces(model: bytes) -> list[str]:
    processor = SentencePieceProcessor(model_proto=model)
    ids = [i for i in range(len(processor)) if not (processor.is_control(i) or processor.is_unknown(i))]
    return [piece for piece in processor.id_to_piece(ids) if not _EXTERNAL_SPECIAL_TOKEN.fullmatch(piece)]


def _load_custom_vocabulary(
    path: Path, settings: TokenSettings, symbols: tuple[str, ...], lower_text: bool
) -> Vocabulary:
    try:
        model = path.read_bytes() if path.suffix.lower() in (".model", ".spm") else None
        pieces = [*map(_normalize_nfc, read_token_list(path))] if model is None else _get_model_pieces(model)
    except OSError as error:
        raise SonantError(f"cannot read {path}: {error.strerror}") from error
    except RuntimeError as error:
        raise SonantError(f"{path} is not a SentencePiece model") from error
    text_pieces = [piece for piece in pieces if not re.fullmatch(r"▁?[<\[].+[>\]]", piece)]
    if not text_pieces:
        raise SonantError(f"{path} contains no tokens")
    if any(piece.endswith("@@") or re.match(r"##\w", piece) for piece in text_pieces) and not model:
        raise SonantError(f"{path} marks subwords with @@ or ##; only the word-start marker ▁ is supported")
    kind: VocabularyKind = "sentencepiece" if model else _infer_vocabulary_kind(text_pieces)
    if kind in ("char", "subword"):
        pieces = [*(WORD_START if piece in _EXTERNAL_SPACE_TOKENS else piece for piece in pieces), WORD_START]
    spec = VocabularySpec(
        kind=kind,
        pieces=add_special_tokens(pieces, settings),
        symbols=symbols,
        upper_case=lower_text and "".join(text_pieces).isupper(),
    )
    return Vocabulary(spec, model)


def _check_coverage(vocabulary: Vocabulary, counts: Counter[str], path: Path) -> None:
    """A token list in another format or script would silently turn the labels into unknown tokens."""
    unknown = total = 0
    for word, count in counts.items():
        ids = [i for i in vocabulary.encode(word) if vocabulary.pieces[i] != WORD_START]
        unknown += count * ids.count(vocabulary.unknown_id)
        total += count * len(ids)
    if unknown > _MAX_UNKNOWN_FRACTION * total:
        tokens = [piece for piece in vocabulary.pieces if piece not in SPECIAL_TOKENS.values()]
        raise SonantError(
            f"{path} does not cover the training text: {unknown / total:.0%} of the tokens would be unknown. "
            f"It was parsed as a {vocabulary.spec.kind} vocabulary starting with {' '.join(tokens[:5])}"
        )


def _normalize_nfc(token: str) -> str:
    """Compose accents with their letters, as in normalised text."""
    return unicodedata.normalize("NFC", token)


def _infer_vocabulary_kind(pieces: Sequence[str]) -> VocabularyKind:
    if all(len(piece) == 1 for piece in pieces):
        return "char"
    return "subword" if any(piece.startswith(WORD_START) for piece in pieces) else "word"


def read_token_list(path: Path) -> list[str]:
    """One token per line, with an optional count (fairseq), id (Kaldi) or score (SentencePiece)."""
    tokens = []
    for number, line in read_stripped_lines(path):
        token, *rest = line.removesuffix("#fairseq:overwrite").split()
        if len(rest) > 1 or (rest and not _NUMBER.fullmatch(rest[0])):
            raise SonantError(f"{path}, line {number}: expected a token and at most a number, not {line!r}")
        tokens.append(token)
    return [token for token in tokens if not _EXTERNAL_SPECIAL_TOKEN.fullmatch(token)]
