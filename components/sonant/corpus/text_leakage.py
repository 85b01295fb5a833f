"""Removes the spans of plain text that overlap dev or test transcripts.

Both sides are normalised to spoken tokens, and lines are matched as one stream, so that paragraphs, line
wrapping, case, punctuation and digits make no difference.
"""

import bisect
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import regex

from sonant.corpus.languages import get_source_lang, get_text_lang
from sonant.corpus.manifest import ManifestEntry
from sonant.corpus.segments import ValidatedSource
from sonant.corpus.text_overlap import OverlapIndex
from sonant.corpus.token_stream import LINE_ID, TokenStream, iter_tokens

_SPACE_BETWEEN_LETTERS = regex.compile(r"(?<=(?<!\S)\p{Latin}) (?=\p{Latin}(?!\S))")
_WORD_CHARACTER = regex.compile(r"[\p{L}\p{N}]")

_Span = tuple[int, int, str]
"""Character offsets in a line, and the split and id of the held-out utterance."""


class TextLeakRemover:
    def __init__(self, sources: list[ValidatedSource]) -> None:
        """Indexes the dev and test transcripts of `sources`."""
        text_langs = [source.source.lang for source in sources if source.has_plain_text]
        segments = [(source, segment) for source in sources for segment in source.segments]
        lines, self._names = list[tuple[str, str]](), list[str]()
        for split in "test", "dev":
            for source, segment in segments:
                if not (text_langs and segment.split == split and segment.has_text):
                    continue
                # Also in each text source's language, which determines how its digits are read.
                langs = dict.fromkeys([get_text_lang(segment.entry, source.source), *text_langs])
                for text in filter(None, (segment.entry.text, segment.entry.source_text)):
                    spellings = dict.fromkeys(
                        [text, _SPACE_BETWEEN_LETTERS.sub("", text)]
                    )  # "I B M" and "IBM"
                    lines += [(spelling, lang) for spelling in spellings for lang in langs]
                self._names += [f"{split}: {segment.id}"] * (len(lines) - len(self._names))
        self._index = OverlapIndex(TokenStream(lines)) if lines else None

    def remove_leaks(
        self,
        validated: ValidatedSource,
        before: Sequence[ManifestEntry] = (),
        after: Sequence[ManifestEntry] = (),
    ) -> None:
        """Cuts the overlaps out of `validated.text_entries`, and lists each affected line as a reject.

        An overlap may continue in the adjacent entries `before` and `after`, which are not changed.
        """
        entries, source = [*before, *validated.text_entries, *after], validated.source
        leaks = self._find_spans([(entry.text or "", get_text_lang(entry, source)) for entry in entries])
        if any(entry.source_text for entry in entries):
            lines = [(entry.source_text or "", get_source_lang(entry, source) or "en") for entry in entries]
            leaks = self._find_spans(lines) | leaks
        entries, validated.text_entries = validated.text_entries, []
        for line, entry in enumerate(entries, len(before)):
            if not (spans := leaks.get(line)):
                validated.text_entries.append(entry)
                continue
            # A sentence pair cannot be cut, since its two sides are not aligned.
            parts = [] if entry.source_text else list(_cut_spans(entry, spans))
            validated.text_entries += parts
            removed_count = len(entry.text or "") - sum(len(part.text or "") for part in parts)
            validated.leaked_character_count += removed_count
            details = f"; {removed_count:,} characters removed, the rest of the line is kept" if parts else ""
            validated.add_reject(entry, f"same text as in {spans[0][2]}{details}", faulty=False)

    def _find_spans(self, lines: list[tuple[str, str]]) -> dict[int, list[_Span]]:
        """Maps indices of (text, language) `lines` to their leaked spans, which may overlap."""
        if not self._index:
            return {}
        stream, leaks = TokenStream(lines), defaultdict(list)
        offsets = stream.line_starts.tolist()
        get_tokens = functools.cache(lambda line: list(iter_tokens(*lines[line])))
        for start, end, reference in self._index.find_matches(stream):
            first_line, last_line = bisect.bisect(offsets, start) - 1, bisect.bisect_left(offsets, end) - 1
            for line in range(first_line, last_line + 1):
                first = get_tokens(line)[start - offsets[line]][1] if line == first_line else 0
                last = (
                    get_tokens(line)[end - 1 - offsets[line]][2] if line == last_line else len(lines[line][0])
                )
                leaks[line].append((first, last, self._names[reference]))
        return leaks


def _cut_spans(entry: ManifestEntry, spans: list[_Span]) -> Iterator[ManifestEntry]:
    """Yields each remaining part as its own entry, so that no n-gram joins the two sides of a cut."""
    text = entry.text or ""
    boundaries = sorted(span[:2] for span in spans)
    line_id = LINE_ID.match(text)
    position = (
        line_id.end() if line_id and not _WORD_CHARACTER.search(text[line_id.end() : boundaries[0][0]]) else 0
    )
    for start, end in [*boundaries, (len(text), len(text))]:
        if _WORD_CHARACTER.search(part := text[position:start]):
            part = regex.sub(r"^[\s\p{Terminal_Punctuation}\p{Pe}\p{Pf}]+", "", part).rstrip()
            yield replace(entry, id=f"{entry.id}#{position}", text=part)
        position = max(position, end)
