"""Splits blocks of normalised lines into LM words, selects the vocabulary, and encodes lines as word ids."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sonant.lm.ngrams import RESERVED_WORDS
from sonant.lm.trie import BOS, EOS, UNK
from sonant.text.languages import HAN_RANGES
from sonant.utils.parallel import stream_map

_MIN_TRACKED_WORDS = 2_000_000
"""With twice as many distinct words, the rarest are dropped while counting. This bounds the memory."""


def split_lines(lines: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The vectorised `split_lm_words`. Return the words of all lines, and each word's line index."""
    if not pc.all(pc.string_is_ascii(lines), min_count=0).as_py():
        lines = pc.replace_substring_regex(lines, f"[{HAN_RANGES}]", r" \0 ")
    rows = pc.ascii_split_whitespace(lines)
    is_word = pc.not_equal(words := rows.flatten(), "")
    return words.filter(is_word), rows.value_parent_indices().filter(is_word).to_numpy()


def encode_lines(lines: pa.Array, words: pa.Array) -> np.ndarray:
    """Return indices into `words`, with BOS and EOS around each line. Empty lines are skipped."""
    tokens, line_indices = split_lines(lines)
    lengths = np.bincount(line_indices)
    ends = (lengths[lengths > 0] + 2).cumsum()
    corpus = np.full(len(tokens) + 2 * len(ends), UNK, np.int32)
    corpus[np.append(0, ends)[:-1]], corpus[ends - 1] = BOS, EOS
    corpus[corpus == UNK] = pc.index_in(tokens, words).fill_null(UNK).to_numpy().clip(UNK)
    return corpus


def select_words(blocks: Iterable[pa.Array], priority_lines: pa.Array, max_words: int) -> pa.Array:
    """Return the reserved words, then `max_words` words in sorted order.

    The words of `priority_lines` are selected first, then the most frequent ones.
    """
    tracked_count = max(_MIN_TRACKED_WORDS, 2 * max_words)
    tables = [_count_words(priority_lines[:0])]
    for table in stream_map(_count_words, blocks, "Counting words in text blocks"):
        tables.append(table)
        if sum(map(len, tables)) > 2 * tracked_count:
            tables = [_merge_counts(tables, tracked_count)]
    ranked = [_merge_counts(part, max_words)["word"] for part in ([_count_words(priority_lines)], tables)]
    selected = pc.unique(pa.chunked_array([chunk for part in ranked for chunk in part.chunks], pa.string()))
    return pa.concat_arrays([pa.array(RESERVED_WORDS), selected[:max_words].sort()])


def _count_words(lines: pa.Array) -> pa.Table:
    table = pa.table(pc.value_counts(split_lines(lines)[0]).flatten(), ["word", "count"])
    return table.filter(pc.invert(pc.is_in(table["word"], pa.array(RESERVED_WORDS))))


def _merge_counts(tables: list[pa.Table], max_words: int) -> pa.Table:
    """Return the most frequent words, in descending order of their summed counts."""
    merged = pa.concat_tables(tables).group_by("word", use_threads=False).aggregate([("count", "sum")])
    merged = pa.table({"word": merged["word"], "count": merged["count_sum"]})
    return merged.take(pc.sort_indices(merged, [("count", "descending"), ("word", "ascending")])[:max_words])
