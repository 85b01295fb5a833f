"""Streams the text that has no audio through validation, leak removal and deduplication, on all cores."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from sonant.corpus import tables
from sonant.corpus.manifest import ManifestEntry, Reject
from sonant.corpus.rare_characters import count_rare_characters
from sonant.corpus.readers.plain_text import EntryBatch, read_text_batches
from sonant.corpus.segments import ValidatedSource
from sonant.corpus.settings import IngestSettings
from sonant.corpus.text_leakage import TextLeakRemover
from sonant.corpus.validation import add_text_entries
from sonant.utils.parallel import stream_map

MAX_LISTED_REJECTS = 10_000
"""Per source and kind. Further rejected lines are only counted."""

_BLOCK_CHARACTERS = 1 << 21

_MANIFEST_BATCH_SIZE = 1000

_CONTEXT_LINES = 64  # for an utterance that is wrapped over a block boundary, even at one token per line

_MIN_DUPLICATE_BYTES = 50  # a shorter line may be an ordinary phrase, whose frequency matters


class _Block(NamedTuple):
    source: ValidatedSource  # without entries
    before: list[EntryBatch]
    batches: list[EntryBatch]
    after: list[EntryBatch]


class _BlockResult(NamedTuple):
    source: ValidatedSource  # the block's rejects and counts
    table: pa.Table
    locations: pa.Array
    line_hashes: np.ndarray  # 0 for a line that is exempt from deduplication


def stream_text(sources: list[ValidatedSource], settings: IngestSettings) -> Iterator[pa.Table]:
    """Yields the accepted lines as text tables of one source each.

    Consumes each source's `text_entries`, and updates its rejects and counts.
    """
    by_name, seen_hashes = {source.name: source for source in sources}, _HashSet()
    process_block = partial(_process_block, TextLeakRemover(sources))
    blocks = itertools.chain.from_iterable(
        _read_blocks(source) for source in sources if source.has_plain_text
    )
    results = stream_map(process_block, blocks, "Reading text blocks")
    for name, source_results in itertools.groupby(results, lambda result: result.source.name):
        source, listed_counts = by_name[name], Counter[str]()
        seen_hashes.clear()
        for block, table, locations, line_hashes in source_results:
            if settings.deduplicate_text:
                is_repeat = seen_hashes.add_hashes(line_hashes) & (line_hashes != 0)
                repeats = (column.filter(is_repeat).to_pylist() for column in (table["id"], locations))
                block.rejects += [
                    Reject(id, name, location, "duplicate line", faulty=False)
                    for id, location in zip(*repeats, strict=True)
                ]
                table = table.filter(~is_repeat)
            for reject in block.rejects:
                listed_counts[reject.kind] += 1
                if listed_counts[reject.kind] <= MAX_LISTED_REJECTS:
                    source.rejects.append(reject)
                else:
                    source.unlisted_rejects[reject.kind, reject.faulty] += 1
            source.entry_count += block.entry_count
            source.leaked_character_count += block.leaked_character_count
            source.rare_characters += block.rare_characters
            source.text_line_count += len(table)
            yield table


def _read_blocks(validated: ValidatedSource) -> Iterator[_Block]:
    entries, validated.text_entries = validated.text_entries, []
    if validated.format == "text":
        batches = read_text_batches(validated.source.path)
    else:
        parts = (entries[i : i + _MANIFEST_BATCH_SIZE] for i in range(0, len(entries), _MANIFEST_BATCH_SIZE))
        batches = (EntryBatch(sum(len(entry.text or "") for entry in part), part.copy) for part in parts)
    source = ValidatedSource(validated.name, validated.source, validated.format)
    before, current, size = list[EntryBatch](), list[EntryBatch](), 0
    for batch in batches:
        if size >= _BLOCK_CHARACTERS:
            yield _Block(source, before, current, [batch])
            before, current, size = current[-1:], [], 0
        current.append(batch)
        size += batch.character_count
    yield _Block(source, before, current, [])


def _process_block(leak_remover: TextLeakRemover, block: _Block) -> _BlockResult:
    before, validated, after = (_validate_batches(block.source, batches) for batches in block[1:])
    leak_remover.remove_leaks(
        validated, before.text_entries[-_CONTEXT_LINES:], after.text_entries[:_CONTEXT_LINES]
    )
    entries = validated.text_entries
    validated.rare_characters = count_rare_characters(entry.text or "" for entry in entries)
    return _BlockResult(
        replace(validated, text_entries=[]),
        tables.build_text_table(validated),
        pa.array([entry.location.encode(errors="replace") for entry in entries], pa.string()),
        np.fromiter(map(_hash_line, entries), np.uint64),
    )


def _validate_batches(source: ValidatedSource, batches: Iterable[EntryBatch]) -> ValidatedSource:
    entries = [entry for batch in batches for entry in batch.read_entries()]
    # A manifest's entries are already counted.
    validated = ValidatedSource(
        source.name, source.source, source.format, len(entries) * (source.format == "text")
    )
    add_text_entries(entries, validated)
    return validated


def _hash_line(entry: ManifestEntry) -> int:
    line = f"{entry.text}{entry.source_text or ''}".encode()
    return xxhash.xxh3_64_intdigest(line) if len(line) >= _MIN_DUPLICATE_BYTES else 0


class _HashSet(list[np.ndarray]):
    """Sorted arrays of 64-bit hashes, each more than twice as long as the next."""

    def add_hashes(self, hashes: np.ndarray) -> np.ndarray:
        """Returns whether each hash was already present, or occurs earlier in `hashes`."""
        new_hashes, indices = np.unique(hashes, return_index=True)
        for run in filter(len, self):
            is_new = run.take(np.searchsorted(run, new_hashes), mode="clip") != new_hashes
            new_hashes, indices = new_hashes[is_new], indices[is_new]
        while self and len(self[-1]) <= 2 * len(new_hashes):
            new_hashes = np.sort(np.append(self.pop(), new_hashes))
        self.append(new_hashes)
        return np.bincount(indices, minlength=len(hashes)) == 0
