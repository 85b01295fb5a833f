"""Estimates a pruned n-gram model from text of any size, as a mixture whose weights are fitted on dev.

Component 0 is estimated from all of the text. The transcripts, and each text source that a larger one could
outweigh, are components too. All components share one vocabulary and one set of n-grams.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sonant.lm.backoff import fit_mixture_weights, interpolate_models, score_corpus
from sonant.lm.counting import build_count_trie
from sonant.lm.external_counting import count_top_ngrams
from sonant.lm.ngrams import NGramModel, apply_kneser_ney
from sonant.lm.settings import LanguageModelSettings
from sonant.lm.word_encoding import encode_lines, select_words
from sonant.utils.parallel import stream_map

DEFAULT_MAX_NGRAMS = 5_000_000

_MAX_SOURCE_COMPONENTS = 6

_BLOCK_LINES = 50_000

TextReader = Callable[[], Iterable[tuple[str, pa.Array]]]
"""Each call yields the same blocks of normalised plain text, as (source name, lines)."""


class EstimationResult(NamedTuple):
    model: NGramModel
    pruned_count: int
    weights: list[tuple[str, float]]
    """The name and mixture weight of each component. Empty if the model is not a mixture."""
    dev_perplexity: float
    unmixed_dev_perplexity: float
    """Of component 0 alone. In both, a word outside the vocabulary counts as `<unk>`."""


def estimate_language_model(
    transcripts: pa.Array,
    read_text: TextReader,
    dev: pa.Array,
    settings: LanguageModelSettings,
    scratch_directory: Path,
) -> EstimationResult:
    """`scratch_directory` temporarily takes `4 * settings.order` bytes per word."""
    max_ngrams, source_sizes = settings.max_ngrams or DEFAULT_MAX_NGRAMS, Counter[str]()

    def read_and_measure_text() -> Iterator[pa.Array]:
        for source, lines in read_text():
            source_sizes[source] += pc.sum(pc.binary_length(lines), min_count=0).as_py()
            yield lines

    max_words = min(settings.max_words, max_ngrams // 2)
    words = select_words(read_and_measure_text(), transcripts, max_words)
    parts: list[str | None] = [None] if len(transcripts) and source_sizes.total() else []  # the transcripts
    parts += [name for name, _ in source_sizes.most_common()[1:]][-_MAX_SOURCE_COMPONENTS:]
    components = {part: index for index, part in enumerate(parts, 1)}
    names = ["all text", *(part or "transcripts" for part in parts)]

    def read_blocks() -> Iterator[tuple[int, pa.Array]]:
        for start in range(0, len(transcripts) or 1, _BLOCK_LINES):
            # Copied, since a slice would be pickled with the whole array.
            yield components.get(None, 0), pa.concat_arrays([transcripts[start : start + _BLOCK_LINES]])
        for source, lines in read_text():
            yield components.get(source, 0), lines

    unigram_counts = np.zeros((len(names), len(words)), np.int64)
    for component, counts in stream_map(partial(_count_unigrams, words), read_blocks(), "Counting unigrams"):
        unigram_counts[list({0, component})] += counts
    with tempfile.TemporaryDirectory(dir=scratch_directory) as directory:
        tables = count_top_ngrams(
            read_blocks(), words, unigram_counts, settings.order, max_ngrams - len(words), Path(directory)
        )
    trie, counts = build_count_trie(unigram_counts, tables)
    histograms = [[table.count_of_counts[index] for table in tables] for index in range(len(names))]
    del tables
    weights, *perplexities = _fit_mixture(trie, counts, histograms, encode_lines(dev, words))
    model = NGramModel(words.to_pylist(), trie)
    pruned_count = int(np.sum(histograms[0])) - sum(model.counts[1:])
    return EstimationResult(model, pruned_count, list(zip(names, weights, strict=False)), *perplexities)


def _count_unigrams(words: pa.Array, block: tuple[int, pa.Array]) -> tuple[int, np.ndarray]:
    return block[0], np.bincount(encode_lines(block[1], words), minlength=len(words))


def _fit_mixture(
    trie: np.ndarray, counts: np.ndarray, histograms: list[list[np.ndarray]], dev: np.ndarray
) -> tuple[list[float], float, float]:
    """Set the weights of `trie`. Return the mixture weights, and the mixed and unmixed dev perplexity."""
    apply_kneser_ney(trie, counts[0], histograms[0])
    dev_log_probs = [score_corpus(trie, dev)]
    unmixed_perplexity = _compute_perplexity(dev_log_probs[0])
    if len(counts) > 1 and len(dev):
        log_probs, backoffs = [trie["weight"].copy()], trie["backoff"].copy()
        base_probs = np.exp(trie["weight"][1 : trie["children"][1]], dtype=np.float64)
        for component_counts, histogram in zip(counts[1:], histograms[1:], strict=True):
            apply_kneser_ney(trie, component_counts, histogram, base_probs)
            log_probs.append(trie["weight"].copy())
            dev_log_probs.append(score_corpus(trie, dev))
        weights = fit_mixture_weights(np.stack(dev_log_probs))
        interpolate_models(trie, log_probs, weights)
        # A single backoff model only approximates the mixture, so the gain is verified.
        if (perplexity := _compute_perplexity(score_corpus(trie, dev))) < unmixed_perplexity:
            return weights.tolist(), perplexity, unmixed_perplexity
        trie["weight"], trie["backoff"] = log_probs[0], backoffs
    return [], unmixed_perplexity, unmixed_perplexity


def _compute_perplexity(log_probs: np.ndarray) -> float:
    return float(np.exp(-log_probs.sum() / max(len(log_probs), 1)))
