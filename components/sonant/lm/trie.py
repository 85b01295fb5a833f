"""An array-backed trie with suffix links, used for n-grams, the lexicon and biasing phrases."""

from collections.abc import Iterator, Sequence

import numpy as np

BOS, EOS, UNK = range(3)
"""Reserved labels. In a character trie, `EOS` is the word boundary."""


NODE_DTYPE = np.dtype(
    [("label", "i4"), ("children", "i4"), ("suffix", "i4"), ("weight", "f4"), ("backoff", "f4")]
)
"""
Node 0 is the root. The rest are sorted by depth, parent and label, so a node's children span from its
`children` to the next node's; a sentinel node ends the array. A transition to a child adds the child's
`weight`. If no child matches, it adds the node's `backoff` and retries from the node's longest `suffix`.
"""

_BATCH_SIZE = 1 << 20


def build_trie(keys: np.ndarray) -> np.ndarray:
    """Build a trie with zero weights from the sorted `pack_keys` of all nodes but the root."""
    trie = np.zeros(len(keys) + 2, NODE_DTYPE)
    trie["label"][1:-1] = keys  # the cast keeps the low 32 bits
    for nodes in iter_node_batches(slice(0, len(trie))):
        trie["children"][nodes] = np.searchsorted(keys, nodes << 32) + 1
    for nodes in (batch for level in get_levels(trie)[1:] for batch in iter_node_batches(level)):
        contexts = keys[nodes - 1] >> 32
        while len(nodes):
            contexts = trie["suffix"][contexts]
            trie["suffix"][nodes] = found = find_nodes(keys, pack_keys(contexts, trie["label"][nodes]))
            missing = (found == 0) & (contexts != 0)
            nodes, contexts = nodes[missing], contexts[missing]
    return trie


def iter_node_batches(nodes: slice) -> Iterator[np.ndarray]:
    """Yield the indices in `nodes` in batches, which bounds the size of temporary arrays."""
    for start in range(nodes.start, nodes.stop, _BATCH_SIZE):
        yield np.arange(start, min(start + _BATCH_SIZE, nodes.stop))


def pack_keys(parents: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return int64 keys that sort in node order."""
    return parents.astype(np.int64) << 32 | labels


def get_keys(trie: np.ndarray) -> np.ndarray:
    """The inverse of `build_trie`."""
    return pack_keys(get_parents(trie)[1:], trie["label"][1:-1])


def find_nodes(keys: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the node of each key in `queries`, or 0 if absent. `keys` covers all nodes but the root."""
    indices = np.searchsorted(keys, queries).clip(max=len(keys) - 1)
    return np.where(keys[indices] == queries, indices + 1, 0)


def find_ngram_nodes(keys: np.ndarray, ngrams: np.ndarray) -> np.ndarray:
    """Return the node of each row of word ids, or 0 if absent. The unigram of word `i` is node `i + 1`."""
    nodes = ngrams[:, 0] + 1
    for words in ngrams.T[1:]:
        nodes = find_nodes(keys, pack_keys(nodes, words)) * (nodes > 0)
    return nodes


def get_levels(trie: np.ndarray) -> list[slice]:
    """Return the range of nodes at each depth below the root."""
    levels, start = [], 1
    while start < len(trie) - 1:
        levels.append(slice(start, int(trie["children"][start])))
        start = levels[-1].stop
    return levels


def get_parents(trie: np.ndarray) -> np.ndarray:
    counts = np.diff(trie["children"])
    counts[0] += 1  # the root is its own parent
    return np.repeat(np.arange(len(counts), dtype=np.int32), counts)


def build_character_trie(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the trie of the texts' code points, and the end node of each text."""
    code_points = np.frombuffer("".join(texts).encode("utf-32-le"), np.int32)
    lengths = np.array([len(text) for text in texts], np.int64)
    starts, nodes = lengths.cumsum() - lengths, np.zeros(len(texts), np.int64)
    keys, node_count = [np.zeros(0, np.int64)], 1
    for depth in range(lengths.max(initial=0)):
        active = np.flatnonzero(lengths > depth)
        level, indices = np.unique(
            pack_keys(nodes[active], code_points[starts[active] + depth]), return_inverse=True
        )
        nodes[active] = node_count + indices
        keys.append(level)
        node_count += len(level)
    return build_trie(np.concatenate(keys)), nodes


def is_valid_trie(trie: np.ndarray) -> bool:
    """Check that every traversal stays in bounds and terminates, which the Numba kernels assume."""
    if trie.dtype != NODE_DTYPE or trie.ndim != 1 or len(trie) < 3:
        return False
    nodes, children, suffixes = np.arange(len(trie) - 1), trie["children"], trie["suffix"][:-1]
    return bool(
        (children[0], children[-1]) == (1, len(nodes))
        and (np.diff(children) >= 0).all()
        and (children[:-1] > nodes).all()
        and ((suffixes >= 0) & (suffixes < nodes.clip(1))).all()
        and np.isfinite(trie["weight"] + trie["backoff"]).all()
    )
