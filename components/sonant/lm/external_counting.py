"""Counts and prunes n-grams out of core, on all cores.

The text's windows are written to disk, partitioned by their penultimate word. Each partition is counted in
memory, and only the highest-scoring n-grams so far are kept.
"""

import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sonant.lm.counting import NGramTable, count_ngrams, get_windows
from sonant.lm.word_encoding import encode_lines
from sonant.utils.parallel import stream_map

_PARTITION_WINDOWS = 1 << 20
"""A partition holds about this many windows, plus those of its most frequent word."""


class _WindowFile(NamedTuple):
    path: Path
    component: int
    offsets: np.ndarray
    """The first row of each partition, then the row count."""


def count_top_ngrams(
    blocks: Iterable[tuple[int, pa.Array]],
    words: pa.Array,
    unigram_counts: np.ndarray,
    order: int,
    max_ngrams: int,
    scratch_directory: Path,
) -> list[NGramTable]:
    """Return at most `max_ngrams` n-grams of orders 2 to `order`. `blocks` are (component, lines)."""
    if order == 1:
        return []
    partitions = np.unique(unigram_counts[0].cumsum() // _PARTITION_WINDOWS, return_inverse=True)[1]
    write_windows = partial(_write_windows, words, partitions, order, scratch_directory)
    files = list(stream_map(write_windows, enumerate(blocks), "Partitioning text blocks"))
    selector = _TopNGramSelector(max_ngrams)
    # A job gets the threshold at the time of its submission, which is a lower bound of the final one.
    jobs = ((partition, selector.threshold) for partition in range(partitions[-1] + 1))
    for tables in stream_map(partial(_count_partition, files, unigram_counts), jobs, "Counting partitions"):
        selector.add_tables(tables)
    return selector.merge_tables()


def _write_windows(
    words: pa.Array,
    partitions: np.ndarray,
    order: int,
    directory: Path,
    job: tuple[int, tuple[int, pa.Array]],
) -> _WindowFile:
    index, (component, lines) = job
    windows = get_windows(encode_lines(lines, words), order)
    window_partitions = partitions[windows[:, -2]].astype(np.uint16)  # which NumPy radix-sorts
    np.save(path := directory / f"{index}.npy", windows[np.argsort(window_partitions, kind="stable")])
    sizes = np.bincount(window_partitions, minlength=partitions[-1] + 1)
    return _WindowFile(path, component, np.append(0, sizes.cumsum()))


def _count_partition(
    files: list[_WindowFile], unigram_counts: np.ndarray, job: tuple[int, float]
) -> list[NGramTable]:
    partition, threshold = job
    bounds = np.array([file.offsets[partition : partition + 2] for file in files])
    components = np.repeat(np.array([file.component for file in files], np.int8), np.diff(bounds)[:, 0])
    # Each slice is copied, since a memory map holds a file descriptor.
    windows = np.vstack(
        [
            np.array(np.load(file.path, mmap_mode="r")[slice(*rows)])
            for file, rows in zip(files, bounds, strict=True)
        ]
    )
    return [table.prune(threshold) for table in count_ngrams(windows, components, unigram_counts)]


class _TopNGramSelector:
    """Keeps the n-grams that score above the `max_ngrams + 1`-th highest score."""

    def __init__(self, max_ngrams: int) -> None:
        self.threshold = -np.inf
        self._max_ngrams = max_ngrams
        self._partitions: list[list[NGramTable]] = []

    def add_tables(self, tables: list[NGramTable]) -> None:
        self._partitions.append([table.prune(self.threshold) for table in tables])
        if sum(map(len, self._iter_scores())) > 1.25 * self._max_ngrams:
            self._prune_tables()

    def merge_tables(self) -> list[NGramTable]:
        self._prune_tables()
        return [NGramTable.concatenate(tables) for tables in zip(*self._partitions, strict=True)]

    def _iter_scores(self) -> Iterator[np.ndarray]:
        return (table.scores for table in itertools.chain(*self._partitions))

    def _prune_tables(self) -> None:
        scores = np.concatenate(list(self._iter_scores()))
        if (rank := len(scores) - self._max_ngrams - 1) >= 0:
            self.threshold = np.partition(scores, rank)[rank]
            for tables in self._partitions:
                tables[:] = [table.prune(self.threshold) for table in tables]
