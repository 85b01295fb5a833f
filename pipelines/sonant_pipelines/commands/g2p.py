"""`sonant g2p`."""

import json
import sys
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, cast

from typer import Argument, Option

from sonant.errors import SonantError

if TYPE_CHECKING:
    from io import BufferedReader

    from sonant.g2p.words import Word

_BLOCK_BYTES = 1 << 18


def g2p(
    text: Annotated[str | None, Argument(help="The text to convert. Default: the lines of stdin.")] = None,
    lang: Annotated[str, Option(help="en, zh, or a language of espeak-ng.")] = "en",
    heteronyms: Annotated[
        Literal["builtin", "contextual", "pos", "off"],
        Option(help='The resolver for heteronyms such as "read".'),
    ] = "builtin",
    heteronym_model: Annotated[
        Path | None, Option(help="A model directory from `sonant heteronyms train`.")
    ] = None,
    lexicon: Annotated[Path | None, Option(help="A lexicon in CMUdict or Kaldi format.")] = None,
    ambiguous: Annotated[
        Literal["resolve", "letters"], Option(help="Policy for words with several pronunciations.")
    ] = "resolve",
    unknown: Annotated[
        Literal["guess", "letters"], Option(help="Policy for out-of-vocabulary words.")
    ] = "guess",
    punctuation: Annotated[bool, Option("--punctuation", help="Print punctuation marks too.")] = False,
    as_json: Annotated[
        bool, Option("--json", help="Print each word's text, span, phones and source.")
    ] = False,
) -> None:
    """Print the phonemes of each line, with | between words."""
    from sonant.g2p.converter import G2P

    converter = G2P(
        lang,
        punctuation=punctuation,
        lexicon=lexicon,
        heteronyms=heteronyms,
        heteronym_model=heteronym_model,
        ambiguous=ambiguous,
        unknown=unknown,
    )
    format_line = _format_json if as_json else _format_phones
    line_numbers = count(1)
    for block in _read_stdin_blocks() if text is None else [text.encode(errors="surrogateescape") or b"\n"]:
        lines = [_decode_line(line, next(line_numbers)) for line in block.splitlines()]
        sys.stdout.buffer.write(
            "".join(f"{format_line(words)}\n" for words in converter.convert(lines)).encode()
        )
        sys.stdout.buffer.flush()


def _read_stdin_blocks() -> Iterator[bytes]:
    """Yields the complete lines available, so files are batched and interactive input is not delayed."""
    stream = cast("BufferedReader", sys.stdin.buffer)
    while block := stream.read1(_BLOCK_BYTES):
        yield block if block.endswith(b"\n") else block + stream.readline()


def _decode_line(line: bytes, line_number: int) -> str:
    try:
        return line.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise SonantError(f"the input is not UTF-8 text at line {line_number}: {line[:60]!r}") from error


def _format_phones(words: Sequence["Word"]) -> str:
    return " | ".join([" ".join(word.phones) for word in words])


def _format_json(words: Sequence["Word"]) -> str:
    return json.dumps({"words": [word._asdict() for word in words]}, ensure_ascii=False)
