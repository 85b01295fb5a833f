"""Parses transcript files (`id text` or sclite `.trn`), rejecting those with ambiguous ids."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from sonant.errors import SonantError
from sonant.utils.text_files import read_stripped_lines

MAX_LINE_CHARACTERS = 2_000_000

LINE_FORMAT_HINT = "each line must be an utterance's id, then a space or a tab, then its words"


_ID_COLUMN = re.compile(
    r"(?i)(?=.)(utt(erance)?|file|audio|wav|clip|seg(ment)?|rec(ording)?)?"
    r"[-_ ]?(id|key|(file[-_ ]?)?(name|path))?"
)

_TEXT_COLUMN = re.compile(
    r"(?i)text|txt|words|transcript(ion)?|sentence|label|ref(erence)?|hyp(othesis)?"
    r"|pred(iction)?|(ground_)?truth"
)

_OTHER_COLUMN = re.compile(r"(?i)(speaker|spk)(_?id)?|start|end|duration|lang(uage)?")

_TRN = re.compile(r"(.*)\(([^\s()]+)\)")

_WORD = re.compile(r"[^\W\d_]+(['’][^\W\d_]+)?[,.?!]?")

# Common sentence-initial words that are unlikely utterance ids.
_SENTENCE_INITIAL_WORD = re.compile(
    r"(?i)(the|this|that|there|we|he|she|it|you|they|my|and|but|so|if|what|when|how|please)(['’]\w+)?,?"
)


class Transcripts(dict[str, str]):
    """Maps utterance ids to texts."""

    has_ambiguous_ids = False
    """Every id is a word, with no tab after it, so the file may have no ids at all."""


def read_transcript_pair(reference: Path, hypothesis: Path) -> tuple[Transcripts, Transcripts]:
    refs, hyps = read_transcripts(reference), read_transcripts(hypothesis)
    if refs and hyps and refs.keys().isdisjoint(hyps):
        raise SonantError(
            f"the files have no id in common: {reference} starts with {next(iter(refs))[:80]!r}, and "
            f"{hypothesis} with {next(iter(hyps))[:80]!r}; {LINE_FORMAT_HINT}"
        )
    if refs.has_ambiguous_ids and hyps.has_ambiguous_ids and _are_ids_transcript_words(refs, hyps):
        raise SonantError(
            f"{reference} and {hypothesis} seem to have no ids, as lines start with words such as "
            f"{next(iter(refs))[:80]!r}. `sonant transcribe --ids` writes ids; if these are ids, "
            "put a tab after each"
        )
    return refs, hyps


def _are_ids_transcript_words(refs: Transcripts, hyps: Transcripts) -> bool:
    """True if ids are sentence-initial words, a reference is only an id, or two lines differ only in id."""
    only_id_differs = len(refs) == len(hyps) and any(
        len(id) > 1 and id not in hyps and other not in refs and text.lower() == hyps[other].lower()
        for (id, text), other in zip(refs.items(), hyps, strict=True)
    )
    initial_count = sum(bool(_SENTENCE_INITIAL_WORD.fullmatch(id)) for id in refs)
    return (
        only_id_differs or 4 * initial_count >= len(refs) or any(len(id) > 1 and not refs[id] for id in refs)
    )


def read_transcripts(path: Path) -> Transcripts:
    lines = read_stripped_lines(path, max_characters=MAX_LINE_CHARACTERS)
    if not lines:
        return Transcripts()
    is_trn = path.suffix.lower() == ".trn" or _has_trn_ids([line for _, line in lines])
    texts = Transcripts()
    for number, raw_id, text in (_parse_trn_lines if is_trn else _parse_id_text_lines)(path, lines):
        id = unicodedata.normalize("NFC", "_".join(raw_id.split()))  # matches `sonant transcribe --ids`
        if id in texts:
            raise SonantError(f"{path}:{number} repeats the id {id[:80]!r}; {LINE_FORMAT_HINT}")
        texts[id] = text
    # In CSV the first word would be parsed as part of the id, and in JSON the keys as words.
    for symbol in ",;|{":
        if texts and all(symbol in id for id in texts):
            raise SonantError(
                f"every id in {path} contains {symbol!r}, so it looks like CSV or JSON; {LINE_FORMAT_HINT}"
            )
    has_explicit_ids = is_trn or len(texts) < len(lines) or any("\t" in line for _, line in lines)
    texts.has_ambiguous_ids = not has_explicit_ids and all(map(_WORD.fullmatch, texts))
    return texts


def _has_trn_ids(lines: list[str]) -> bool:
    """Unlike annotations such as `(laughs)`, trailing ids contain digits or are all distinct."""
    if not all(line.endswith(")") and _TRN.fullmatch(line) for line in lines):
        return False
    suffixes = [line.rpartition("(")[2] for line in lines]
    return len(set(suffixes)) == len(suffixes) > 1 or all(re.search(r"\d", suffix) for suffix in suffixes)


def _parse_trn_lines(path: Path, lines: list[tuple[int, str]]) -> Iterator[tuple[int, str, str]]:
    for number, line in lines:
        if not (match := _TRN.fullmatch(line)):
            raise SonantError(f"{path}:{number} does not end with an id in parentheses, as .trn lines do")
        yield number, match[2], match[1]


def _parse_id_text_lines(path: Path, lines: list[tuple[int, str]]) -> Iterator[tuple[int, str, str]]:
    """Yields (line number, id, text)."""
    width, id_index, text_index = (header := _parse_header(path, lines[0][1])) or (2, 0, 1)
    lines = lines[bool(header) :]
    requires_tabs = (
        width > 2 or text_index == 0 or any(re.match(r"[^\t ]+ +[^\t ][^\t]*\t", entry[1]) for entry in lines)
    )
    for number, line in lines:
        fields = re.split(r"\t+" if width == 2 else "\t", line)
        if len(fields) > width:
            raise SonantError(
                f"{path}:{number} has {len(fields)} columns; keep only the id and the words, or name every "
                "column in a first line, with one `id` and one `text`"
            )
        if len(fields) == 1:
            fields = line.split(None, 1)
            if requires_tabs and len(fields) > 1:
                raise SonantError(
                    f"{path}:{number} has no tab and words after its id, as other lines do, so it is unclear "
                    "where the id ends; write `_` for spaces in ids"
                )
        fields += [""] * width
        yield number, fields[id_index], fields[text_index]


def _parse_header(path: Path, line: str) -> tuple[int, int, int] | None:
    """Returns (column count, id index, text index), or None if `line` is not a header."""
    names = [name.strip() for name in line.split("\t" if "\t" in line else None)]
    ids, texts, others = (
        [index for index, name in enumerate(names) if pattern.fullmatch(name)]
        for pattern in (_ID_COLUMN, _TEXT_COLUMN, _OTHER_COLUMN)
    )
    if not (ids and texts and ("\t" in line or len(ids + texts + others) == len(names))):
        return None
    if len(texts) > 1 or (len(names) > 2 and "\t" not in line):
        raise SonantError(f"{path} has the columns {', '.join(names)[:200]}; keep only the id and the words")
    return len(names), ids[0], texts[0]
