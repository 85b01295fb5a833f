"""Operations on the trie of a backoff model: scoring, linear interpolation and entropy pruning."""

from collections.abc import Sequence

import numpy as np

from sonant.lm.ngrams import LOG_ZERO, MAX_LOG_WEIGHT
from sonant.lm.trie import (
    BOS,
    EOS,
    build_trie,
    find_nodes,
    get_keys,
    get_levels,
    get_parents,
    iter_node_batches,
    pack_keys,
)

_EM_ITERATIONS = 200

_PRIOR_WORDS = 20
"""Pseudo-counts for the first component, which a small dev set could otherwise give no weight."""

_MIN_BACKOFF_MASS = 1e-7  # the resolution of a sum of float32 probabilities


def score_corpus(trie: np.ndarray, corpus: np.ndarray) -> np.ndarray:
    """Return the log probability of each word id in `corpus` other than BOS."""
    keys, nodes = get_keys(trie), corpus + 1
    log_probs = trie["weight"][nodes].astype(np.float64)
    for _ in get_levels(trie)[1:]:
        contexts = np.roll(nodes, 1)
        nodes = find_nodes(keys, pack_keys(contexts, corpus)) * (contexts > 0)
        log_probs = np.where(nodes, trie["weight"][nodes], log_probs + trie["backoff"][contexts])
    return log_probs[corpus != BOS]


def fit_mixture_weights(log_probs: np.ndarray) -> np.ndarray:
    """Return the weights that maximise the likelihood of [components, words] `log_probs`, by EM."""
    probs, weights = np.exp(log_probs), np.full(len(log_probs), 1 / len(log_probs))
    for _ in range(_EM_ITERATIONS):
        counts = weights * (probs / (weights @ probs)).sum(1)
        counts[0] += _PRIOR_WORDS
        weights = counts / counts.sum()
    return weights


def interpolate_models(trie: np.ndarray, log_probs: Sequence[np.ndarray], weights: np.ndarray) -> None:
    """Set `trie` to a mixture of models. `log_probs` holds each model's log probability of every node."""
    probs = sum(
        weight * np.exp(row, dtype=np.float64) for weight, row in zip(weights, log_probs, strict=True)
    )
    trie["weight"] = np.log(probs).clip(LOG_ZERO)
    _normalize_backoffs(trie)


def prune_model(trie: np.ndarray, max_ngrams: int) -> np.ndarray:
    """Keep all unigrams and, up to `max_ngrams` in total, the n-grams that reduce the entropy most."""
    parents, levels, weights = get_parents(trie), get_levels(trie), trie["weight"]
    if len(parents) - 1 <= max_ngrams:
        return trie
    joint_probs, scores = np.exp(weights[:-1]), np.full(len(parents), np.inf, np.float32)
    joint_probs[BOS + 1] = joint_probs[EOS + 1]
    for nodes in (batch for level in levels[1:] for batch in iter_node_batches(level)):
        joint_probs[nodes] *= joint_probs[parents[nodes]]
        backed_off = trie["backoff"][parents[nodes]] + _get_lower_order_weights(trie, parents, nodes)
        scores[nodes] = joint_probs[nodes] * np.abs(weights[nodes] - backed_off)
    for level in reversed(levels[2:]):  # an n-gram needs its prefix
        np.maximum.at(scores, parents[level], scores[level].copy())
    rank = len(scores) - max_ngrams - 2
    is_kept = np.isinf(scores) | (scores > np.partition(scores, rank)[rank])
    nodes, new_indices = np.flatnonzero(is_kept)[1:], is_kept.cumsum(dtype=np.int32) - 1
    pruned = build_trie(pack_keys(new_indices[parents[nodes]], trie["label"][nodes]))
    pruned["weight"][1:-1] = weights[nodes]
    _normalize_backoffs(pruned)
    return pruned


def _normalize_backoffs(trie: np.ndarray) -> None:
    """Set the backoff weights so that the probabilities of each context sum to 1."""
    parents = get_parents(trie)
    trie["backoff"] = 0
    for level in get_levels(trie)[1:]:
        masses = np.ones((2, level.start))  # what the context and its suffix leave for the other words
        for nodes in iter_node_batches(level):
            lower_order = _get_lower_order_weights(trie, parents, nodes)
            for mass, weights in zip(masses, (trie["weight"][nodes], lower_order), strict=True):
                np.subtract.at(mass, parents[nodes], np.exp(weights, dtype=np.float64))
        backoffs = np.log(np.divide(*masses.clip(_MIN_BACKOFF_MASS)))
        trie["backoff"][: level.start] += backoffs.clip(max=MAX_LOG_WEIGHT - 1)


def _get_lower_order_weights(trie: np.ndarray, parents: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Return the log probability of each node's last word, given its context without the first word."""
    suffixes = trie["suffix"][nodes]
    weights, contexts = trie["weight"][suffixes], trie["suffix"][parents[nodes]]
    # An external model may lack an n-gram's immediate suffix.
    while len(pending := np.flatnonzero(contexts != parents[suffixes])):
        weights[pending] += trie["backoff"][contexts[pending]]
        contexts[pending] = trie["suffix"][contexts[pending]]
    return weights
