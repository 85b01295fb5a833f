"""Reading and writing n-gram models in ARPA format."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sonant.errors import SonantError
from sonant.lm.ngrams import LOG_ZERO, MAX_LOG_WEIGHT, RESERVED_WORDS, NGramModel
from sonant.lm.trie import build_trie, find_ngram_nodes, get_levels, get_parents, iter_node_batches, pack_keys
from sonant.utils.console import create_progress_bar
from sonant.utils.text_files import NotTextError, read_line_blocks

MIN_UNK_LOG_PROB = np.log(0.01)
"""Floor for `<unk>`. Many files omit it or give it about zero probability, which excludes all OOV words."""


_LINE_BATCH_SIZE = 500_000

_COUNT_PATTERN = re.compile(r"ngram\s+\d+\s*=\s*(\d+)")

_LN_10 = np.log(10)

_COUNTS_HINT = "Check the n-gram counts in its header."


class _LineReader:
    """Reads the non-blank lines of a file as Arrow arrays."""

    def __init__(self, path: Path) -> None:
        self._blocks = read_line_blocks(path, strict=True)
        self._pending = pa.array([], pa.string())

    def read_lines(self, count: int) -> pa.Array:
        """Return `count` lines, or fewer at the end of the file."""
        parts, available = [self._pending], len(self._pending)
        while available < count and (block := next(self._blocks, None)):
            lines = pc.ascii_trim(pc.split_pattern(pa.array([block[1]]), "\n").flatten(), " \t")
            parts.append(lines.filter(pc.not_equal(lines, "")))
            available += len(parts[-1])
        lines = pa.concat_arrays(parts)
        self._pending = lines[count:]
        return lines[:count]

    def read_line(self) -> str:
        return "".join(self.read_lines(1).to_pylist())


def write_arpa(model: NGramModel, path: Path) -> None:
    trie, parents, words = model.trie, get_parents(model.trie), pa.array(model.words)
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.write("\\data\\\n" + "".join(f"ngram {n}={count}\n" for n, count in enumerate(model.counts, 1)))
        for order, level in enumerate(get_levels(trie), 1):
            file.write(f"\n\\{order}-grams:\n")
            for nodes in iter_node_batches(level):
                ancestors = [nodes]
                while len(ancestors) < order:
                    ancestors.insert(0, parents[ancestors[0]])
                text = pc.binary_join_element_wise(*(words.take(trie["label"][a]) for a in ancestors), " ")
                fields = [_format_log10(trie["weight"][nodes]), text]
                fields += [] if level.stop == len(parents) else [_format_log10(trie["backoff"][nodes])]
                lines = pa.ListArray.from_arrays([0, len(nodes)], pc.binary_join_element_wise(*fields, "\t"))
                print(pc.binary_join(lines, "\n")[0].as_py(), file=file)
        file.write("\n\\end\\\n")


def _format_log10(scores: np.ndarray) -> pa.Array:
    return pa.array((scores / _LN_10).round(5)).cast(pa.string())


def read_arpa(path: Path, normalize_word: Callable[[str], str] = str) -> NGramModel:
    """Of n-grams that `normalize_word` makes identical, the most probable is kept."""
    try:
        return _read_model(_LineReader(path), normalize_word)
    except NotTextError as error:
        raise SonantError(
            f"{path} is not a UTF-8 ARPA file. KenLM's binary format is unsupported."
        ) from error
    except ValueError as error:
        raise SonantError(f"{path} is not a valid ARPA file: {error}") from error


def _read_model(reader: _LineReader, normalize_word: Callable[[str], str]) -> NGramModel:
    counts = _read_header(reader)
    word_batches, weights = zip(*_read_section(reader, 1, counts), strict=True)
    unigrams = pa.concat_arrays(word_batches)
    spellings = [
        word.lower() if word.lower() in RESERVED_WORDS else normalize_word(word) or word
        for word in unigrams.to_pylist()
    ]
    words = RESERVED_WORDS + sorted(set(spellings) - set(RESERVED_WORDS))
    word_ids = pc.index_in(pa.array(spellings), pa.array(words)).to_numpy()
    # Default entries for the reserved words. The file's entries replace them if more probable.
    defaults = [[LOG_ZERO, 0], [LOG_ZERO if "</s>" in spellings else 0, 0], [MIN_UNK_LOG_PROB, 0]]
    keys, unigram_weights = _sort_level([word_ids, np.arange(3)], [*weights, np.array(defaults, np.float32)])

    all_weights = [unigram_weights]
    for order in range(2, len(counts) + 1):
        key_batches, weight_batches = [keys[:0]], [unigram_weights[:0]]
        for fields, batch_weights in _read_section(reader, order, counts):
            key_batches.append(_encode_ngrams(fields, order, unigrams, word_ids, keys))
            weight_batches.append(batch_weights)
        level_keys, level_weights = _sort_level(key_batches, weight_batches)
        keys = np.append(keys, level_keys)
        all_weights.append(level_weights)
        del level_keys
    trie = build_trie(keys)
    for level, level_weights in zip(get_levels(trie), all_weights, strict=False):
        trie["weight"][level], trie["backoff"][level] = level_weights.T
    return NGramModel(words, trie)


def _read_header(reader: _LineReader) -> list[int]:
    """Read up to the first unigram, and return the n-gram count of each order."""
    if not any(reader.read_line() == "\\data\\" for _ in range(1000)):
        raise ValueError("it has no \\data\\ line")
    counts = []
    while match := _COUNT_PATTERN.fullmatch(line := reader.read_line()):
        counts.append(int(match[1]))
    if not counts or not counts[0]:
        raise ValueError("it has no unigrams")
    _check_marker(line, "\\1-grams:")
    return counts


def _check_marker(line: str, expected: str) -> None:
    if line != expected:
        raise ValueError(f"expected {expected}, not {line[:60]!r}. {_COUNTS_HINT}")


def _read_section(
    reader: _LineReader, order: int, counts: list[int]
) -> Iterator[tuple[pa.Array, np.ndarray]]:
    """Yield `_parse_lines` of each batch of n-grams, then read the marker that follows them."""
    count = counts[order - 1]
    with create_progress_bar() as bar:
        task = bar.add_task(f"Reading {order}-grams", total=count)
        for start in range(0, count, _LINE_BATCH_SIZE):
            line_count = min(_LINE_BATCH_SIZE, count - start)
            yield _parse_lines(reader.read_lines(line_count), line_count, order)
            bar.advance(task, line_count)
    if order < len(counts):
        _check_marker(reader.read_line(), f"\\{order + 1}-grams:")
    else:
        _check_marker(reader.read_line() or "\\end\\", "\\end\\")


def _parse_lines(lines: pa.Array, count: int, order: int) -> tuple[pa.Array, np.ndarray]:
    """Return the flattened words of `count` n-gram lines, and [count, 2] log probabilities and backoffs."""
    rows = pc.ascii_split_whitespace(lines)
    fields, starts, lengths = rows.flatten(), rows.offsets.to_numpy()[:-1], np.diff(rows.offsets)
    if len(malformed := np.flatnonzero((lengths <= order) | (lengths > order + 2))):
        raise ValueError(f"{lines[malformed[0]].as_py()[:60]!r} is not a {order}-gram. {_COUNTS_HINT}")
    if len(lines) < count:
        raise ValueError(f"the {order}-gram section is truncated")
    backoffs, has_backoff = np.zeros(count, np.float32), lengths > order + 1
    backoffs[has_backoff] = _parse_log10(fields.take(starts[has_backoff] + order + 1))
    words = fields.take((starts[:, None] + np.arange(order) + 1).ravel())
    return words, np.column_stack([_parse_log10(fields.take(starts)), backoffs])


def _parse_log10(fields: pa.Array) -> np.ndarray:
    scores = fields.cast(pa.float64()).to_numpy() * _LN_10
    if not (scores < MAX_LOG_WEIGHT).all():
        raise ValueError(f"{fields.filter(~(scores < MAX_LOG_WEIGHT))[0]} is not a valid log10 weight")
    return scores.clip(LOG_ZERO).astype(np.float32)


def _encode_ngrams(
    fields: pa.Array, order: int, unigrams: pa.Array, word_ids: np.ndarray, keys: np.ndarray
) -> np.ndarray:
    """Return the trie key of each `order` words of `fields`. `keys` are those of the lower orders."""
    indices = pc.index_in(fields, unigrams)
    if indices.null_count:
        raise ValueError(f"{fields.filter(indices.is_null())[0]} is in a {order}-gram, but not a 1-gram")
    ngrams = word_ids[indices.to_numpy()].reshape(-1, order)
    parents = find_ngram_nodes(keys, ngrams[:, :-1])
    if not parents.all():
        orphan = " ".join(fields.slice(parents.argmin() * order, order).to_pylist())
        raise ValueError(f"a prefix of the n-gram {orphan!r} is missing")
    return pack_keys(parents, ngrams[:, -1])


def _sort_level(
    key_batches: list[np.ndarray], weight_batches: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Sort by key, and keep the most probable of equal keys. Empties both lists, to free their memory."""
    keys, weights = np.concatenate(key_batches), np.concatenate(weight_batches)
    del key_batches[:], weight_batches[:]
    weights = weights[np.argsort(keys, kind="stable")]
    keys.sort()
    if not len(repeats := np.flatnonzero(keys[1:] == keys[:-1]) + 1):
        return keys, weights
    tied = np.union1d(repeats - 1, repeats)
    weights[tied] = weights[tied[np.lexsort((-weights[tied, 0], keys[tied]))]]
    return np.delete(keys, repeats), np.delete(weights, repeats, axis=0)
