"""
Numba kernels of CTC beam search. Numba invalidates its cache per file, so all kernels are in this module.

Hypotheses advance by character, so all tokenizations of a word get the same score. A partial word is scored
with LM look-ahead: the total probability, given the history, of all known and OOV words with that prefix.
This keeps mid-word scores comparable, so a small beam suffices. Hypotheses with equal state are recombined
by adding their probabilities, and the recombinations form a lattice.

Spelling an OOV word costs LM score for each character, and omitting it costs none, so the LM favours
deleting or truncating rare words. A hypothesis therefore counts the confidently predicted characters that its
current word omits, and pays for them as if it had spelled them, except for `FREE_DELETIONS`.

At a word boundary, the CTC forward algorithm scores the word's pronunciation with the phoneme head. The two
heads' alignments differ by a few frames, so a hypothesis keeps that score for each frame in a window around
the boundary, and the next word's forward pass starts from all of them.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from sonant.lm.language_model import MAX_PHONES_PER_WORD, LmTables
from sonant.lm.trie import BOS, EOS, UNK

MAX_ARCS = 4
"""Incoming arcs stored per lattice node."""

BEAM_THRESHOLD = 14.0
"""Hypotheses whose score is this far below the best are pruned, regardless of the beam size."""

BOUNDARY_LEAD, BOUNDARY_FRAMES = 3, 5
"""A word's phones may end in a window that starts `BOUNDARY_LEAD` frames before the next word's token."""

FREE_DELETIONS = 2.0
"""Confident characters that the LM may omit to reach a known word, as spelling corrections do."""

MIN_PHONE_SCORE, OOV_PHONE_SCORE = -25.0, -5.0
"""The floor on a word's phoneme score, and the score of a word without a pronunciation."""


# The current word's start frame, and the log odds of the preceding phones at each boundary window frame.
ONSET_DTYPE = np.dtype([("frame", "i4"), ("log_odds", "f4", BOUNDARY_FRAMES)])

HYPOTHESIS_DTYPE = np.dtype(
    [
        ("score", "f4"),
        ("token", "i4"),  # in the last frame
        ("history", "i4"),  # node in the word LM
        ("prefix", "i4"),  # node in the lexicon, or -1 for an OOV prefix
        ("char_state", "i4"),  # node in the character LM
        ("phrase", "i4"),  # node in the phrase trie
        ("oov_log_prob", "f4"),  # log probability of an OOV word with this prefix
        ("lookahead", "f4"),  # look-ahead log probability that `score` includes for the current word
        ("deletions", "f4"),  # confident characters that the current word omits
        ("onset", ONSET_DTYPE),
    ]
)

LATTICE_NODE_DTYPE = np.dtype([("token", "i4"), ("sources", "i4", MAX_ARCS), ("scores", "f4", MAX_ARCS)])
"""A lattice node: its token, and the source node in the previous frame and score of each incoming arc."""


Record = Any

Index = int | np.int64

_BUCKET_COUNT = 256

_WORD_BOUNDARY = -1
"""Pseudo-token that ends the current word."""


# No kernel allocates, so Numba's reference counting (NRT) is disabled.
_JIT_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

jit_inline = njit(no_cpython_wrapper=True, forceinline=True, **_JIT_OPTIONS)


def jit_cached(function: Any) -> Any:
    try:
        return njit(cache=True, nogil=True, **_JIT_OPTIONS)(function)
    except RuntimeError:  # no writable cache directory
        return njit(nogil=True, **_JIT_OPTIONS)(function)


class Scorer(NamedTuple):
    """The models and weights that score a hypothesis."""

    tables: LmTables
    phrases: np.ndarray
    token_chars: np.ndarray
    """[tokens, max length] code points, with `EOS` for a word boundary, padded with zeros."""
    token_lengths: np.ndarray
    """Characters per token, without word boundaries."""
    deletion_penalty: float
    lm_weight: float
    word_bonus: float
    unknown_penalty: float
    phrase_bonus: float
    phone_weight: float


class FrameScores(NamedTuple):
    """One utterance. `indices`, `tokens` and `scores` cover only the frames that are not skipped."""

    indices: np.ndarray
    tokens: np.ndarray
    """Blank, then the top tokens in descending score order."""
    scores: np.ndarray
    confident_lengths: np.ndarray
    """The length of the token that starts at each frame if the model is confident of it, else 0."""
    phone_odds: np.ndarray
    """[frames, phones] odds of each phone against no phone."""
    baseline: np.ndarray
    """[frames + 1] cumulative sum of the log odds that a typical word reaches."""


class Workspace(NamedTuple):
    beam: np.ndarray
    candidates: np.ndarray
    """The last element is scratch space."""
    nodes: np.ndarray
    slots: np.ndarray
    """Open-addressing hash table of indices into `candidates`."""
    cache: np.ndarray
    """Direct-mapped cache of (hypothesis, successor) pairs; consecutive frames repeat transitions."""
    buckets: np.ndarray
    forward: np.ndarray
    """[phones + 1, 2] CTC forward variables, as odds: inside each phone, and in the blank after it."""

    @classmethod
    def allocate(cls, beam_size: int) -> "Workspace":
        capacity = 1 << (4 * beam_size + 64).bit_length()
        cache = np.zeros((8 * capacity, 2), HYPOTHESIS_DTYPE)
        cache["history"] = -1
        beam, candidates = np.zeros(beam_size, HYPOTHESIS_DTYPE), np.zeros(capacity, HYPOTHESIS_DTYPE)
        slots, buckets = np.zeros(2 * capacity, np.int32), np.zeros(_BUCKET_COUNT + 1, np.int32)
        nodes, forward = np.zeros(capacity, LATTICE_NODE_DTYPE), np.zeros((MAX_PHONES_PER_WORD + 1, 2))
        return cls(beam, candidates, nodes, slots, cache, buckets, forward)


# Trie traversal


@jit_inline
def _find_lower_bound(trie: np.ndarray, low: int, high: int, label: int) -> int:
    """Return the first node in [low, high) whose label is at least `label`."""
    while low < high:
        middle = (low + high) >> 1
        below = trie[np.uint64(middle)].label < label
        low, high = middle + 1 if below else low, high if below else middle
    return low


@jit_inline
def _find_child(trie: np.ndarray, node: int, label: int) -> int:
    stop = trie[node + 1].children
    found = _find_lower_bound(trie, trie[node].children, stop, label)
    return found if found < stop and trie[found].label == label else -1


@jit_inline
def _advance(trie: np.ndarray, start: int, label: int) -> tuple[Index, float]:
    """Return the node after `label` and the transition score, including backoffs."""
    node, score = np.int64(start), 0.0
    while True:
        child = _find_child(trie, node, label)
        if child >= 0 or node == 0:
            break
        node, score = trie[node].suffix, score + trie[node].backoff
    node = np.int64(max(child, 0))
    score += trie[node].weight
    # Backing off from a leaf immediately lets more hypotheses recombine.
    while node and trie[node].children == trie[node + 1].children:
        node, score = trie[node].suffix, score + trie[node].backoff
    return node, score


@jit_inline
def _sum_probs(tables: LmTables, history: int, first: int, stop: int) -> float:
    """Return the total probability, given `history`, of the word ids in [first, stop)."""
    ngrams, cumulative = tables.ngrams, tables.cumulative_probs
    node, total, backoff = np.int64(history), 0.0, 1.0
    while node:
        end = ngrams[node + 1].children
        low = _find_lower_bound(ngrams, ngrams[node].children, end, first)
        total += backoff * (
            cumulative[_find_lower_bound(ngrams, low, min(end, low + stop - first), stop)] - cumulative[low]
        )
        node, backoff = ngrams[node].suffix, backoff * math.exp(ngrams[node].backoff)
    return total + backoff * (cumulative[stop + 1] - cumulative[first + 1])


# Hypothesis scoring


@jit_inline
def _log_add(a: float, b: float) -> float:
    return max(a, b) + math.log(1 + math.exp(-abs(a - b)))


@jit_inline
def _start_word(h: Record, scorer: Scorer, history: int) -> None:
    h.history, h.prefix, h.char_state, h.lookahead = history, 0, BOS + 1, 0
    h.oov_log_prob = _advance(scorer.tables.ngrams, history, np.int32(UNK))[1] - scorer.unknown_penalty


@jit_inline
def _append_char(h: Record, scorer: Scorer, char: int) -> None:
    h.char_state, char_log_prob = _advance(scorer.tables.character_lm, h.char_state, char)
    h.phrase, phrase_score = _advance(scorer.phrases, h.phrase, char)
    h.oov_log_prob += char_log_prob
    h.score += scorer.phrase_bonus * phrase_score


@jit_inline
def _end_word(h: Record, scorer: Scorer) -> None:
    if h.prefix == 0:
        return
    _append_char(h, scorer, np.int32(EOS))
    word_ids = scorer.tables.word_ranges[max(h.prefix, 0)]
    history, word_log_prob = _advance(
        scorer.tables.ngrams, h.history, np.int32(word_ids.first if word_ids.is_word else UNK)
    )
    log_prob = _log_add(word_log_prob, h.oov_log_prob) if word_ids.is_word else h.oov_log_prob
    h.score += scorer.lm_weight * (log_prob - h.lookahead) + scorer.word_bonus
    _start_word(h, scorer, np.int32(history))


@jit_inline
def _append_token(h: Record, scorer: Scorer, token: int) -> None:
    tables = scorer.tables
    for index in range(1 if token == _WORD_BOUNDARY else scorer.token_chars.shape[1]):
        char = np.int32(EOS if token == _WORD_BOUNDARY else scorer.token_chars[token, index])
        if char == EOS:
            _end_word(h, scorer)
        elif char:
            _append_char(h, scorer, char)
            h.prefix = _find_child(tables.lexicon, np.int64(h.prefix), char) if h.prefix >= 0 else -1
        else:
            break
    if h.prefix:
        lookahead = h.oov_log_prob
        if h.prefix > 0:
            word_ids = tables.word_ranges[h.prefix]
            lookahead = math.log(
                _sum_probs(tables, h.history, word_ids.first, word_ids.stop) + math.exp(lookahead) + 1e-300
            )
        h.score += scorer.lm_weight * (lookahead - h.lookahead)
        h.lookahead = lookahead


@jit_inline
def _score_phones(
    h: Record, successor: Record, scorer: Scorer, frames: FrameScores, forward: np.ndarray, frame_index: int
) -> float:
    """Return the phoneme score of the current word if it ends at `frame_index`. Sets `successor.onset`."""
    if h.prefix == 0 or scorer.phone_weight == 0:
        successor.onset = h.onset
        return 0.0
    word_ids, start, log_odds = (
        scorer.tables.word_ranges[max(h.prefix, 0)],
        h.onset.frame,
        successor.onset.log_odds,
    )
    phones, length = scorer.tables.pronunciations[word_ids.first if word_ids.is_word else UNK], 0
    while length < MAX_PHONES_PER_WORD and phones[length] >= 0:
        length += 1
        forward[length, 0] = forward[length, 1] = 0
    successor.onset.frame = frame_index
    for index in range(BOUNDARY_FRAMES):
        log_odds[index] = 2 * MIN_PHONE_SCORE if length else 0
    if length == 0:
        return scorer.phone_weight * OOV_PHONE_SCORE
    for frame in range(start - BOUNDARY_LEAD, frame_index - BOUNDARY_LEAD + BOUNDARY_FRAMES - 1):
        if frame - start + BOUNDARY_LEAD < BOUNDARY_FRAMES:
            forward[0, 1] = math.exp(h.onset.log_odds[frame - start + BOUNDARY_LEAD])
        if 0 <= frame < len(frames.phone_odds):
            for phone in range(length, 0, -1):
                inside, incoming = forward[phone, 0], forward[phone - 1, 0] + forward[phone - 1, 1]
                forward[phone, 0] = min(
                    (inside + incoming) * frames.phone_odds[frame, phones[phone - 1]], 1e200
                )
                forward[phone, 1] += inside
        if frame + 1 >= frame_index - BOUNDARY_LEAD:
            log_odds[frame + 1 - frame_index + BOUNDARY_LEAD] = math.log(
                forward[length, 0] + forward[length, 1] + 1e-22
            )
    # Later frames are penalised, since their phones may belong to the next word.
    best = max(log_odds[BOUNDARY_LEAD - 1], log_odds[BOUNDARY_FRAMES - 1] - 8)
    for index in range(BOUNDARY_FRAMES):
        log_odds[index] -= best
    return scorer.phone_weight * max(
        best - (frames.baseline[frame_index] - frames.baseline[start]), MIN_PHONE_SCORE
    )


# Beam search


@jit_inline
def _get_state(h: Record) -> tuple[int, int, int, int, int]:
    """Return the recombination key: all fields that determine future scores."""
    return h.token, h.history, h.prefix, h.char_state, h.phrase


@jit_inline
def _hash_state(h: Record) -> int:
    mixed = (((h.token * 65599 + h.history) * 65599 + h.prefix) * 65599 + h.char_state) * 65599 + h.phrase
    return mixed * 0x2545F4914F6CDD1D >> 32


@jit_inline
def _get_successor(cache: np.ndarray, scorer: Scorer, h: Record, token: int) -> Record:
    """Return the cached successor of `h` under `token`. Its `score` is the score increment."""
    last_token, h.token = h.token, token
    slot = _hash_state(h) & (len(cache) - 1)
    if _get_state(cache[slot, 0]) != _get_state(h):
        cache[slot, 0] = cache[slot, 1] = h
        cache[slot, 1].score = 0
        _append_token(cache[slot, 1], scorer, token)
    h.token = last_token
    return cache[slot, 1]


@jit_inline
def _add_candidate(workspace: Workspace, count: int, source: int) -> int:
    """Insert `candidates[count]`, or recombine it with one of equal state. Return the new count."""
    new = workspace.candidates[count]
    slot = _hash_state(new)
    while True:
        slot = (slot + 1) & (len(workspace.slots) - 1)
        index = workspace.slots[slot]
        if index < 0:
            index, workspace.slots[slot], count = count, count, count + 1
            for arc in range(MAX_ARCS):
                workspace.nodes[index].scores[arc] = -math.inf
            break
        old = workspace.candidates[index]
        if _get_state(old) == _get_state(new):
            if new.score > old.score:
                old.onset, old.deletions = new.onset, new.deletions
            old.score = _log_add(np.float64(old.score), np.float64(new.score))
            break
    node, worst = workspace.nodes[index], 0
    for arc in range(1, MAX_ARCS):
        worst = arc if node.scores[arc] < node.scores[worst] else worst
    if new.score > node.scores[worst]:
        node.token, node.sources[worst], node.scores[worst] = new.token, source, new.score
    return count


@jit_inline
def _count_charged_deletions(deletions: float, prefix: int) -> float:
    return max(deletions - FREE_DELETIONS * (prefix >= 0), 0)


@jit_inline
def _expand_beam(
    workspace: Workspace, size: int, scorer: Scorer, frames: FrameScores, step: int, threshold: float
) -> tuple[Index, float]:
    """Expand the beam with one frame's tokens. Return the candidate count and the best score."""
    tokens, scores, frame_index = frames.tokens[step], frames.scores[step], frames.indices[step]
    for slot in range(len(workspace.slots)):
        workspace.slots[slot] = -1
    count, best, scratch = np.int64(0), -math.inf, len(workspace.candidates) - 1
    # Heuristic bound on a token's score gain; the LM only lowers scores.
    max_gain = 2 * scorer.phrase_bonus
    for source in range(size):
        h = workspace.beam[source]
        workspace.candidates[scratch] = _get_successor(workspace.cache, scorer, h, np.int32(_WORD_BOUNDARY))
        ended = workspace.candidates[scratch]
        ended.score += _score_phones(h, ended, scorer, frames, workspace.forward, frame_index)
        for rank in range(len(tokens)):
            token, score = tokens[rank], h.score + scores[rank]
            if count == scratch or (rank and score + max(ended.score, 0) + max_gain <= best - threshold):
                break
            predecessor = successor = h
            deletions, emitted_length = h.deletions, np.float32(0)
            if rank and token != h.token:
                if scorer.token_chars[token, 0] == EOS:
                    predecessor, score = ended, score + ended.score
                    deletions = np.float32(0) if h.prefix else deletions
                if score + max_gain <= best - threshold:
                    continue
                successor = _get_successor(workspace.cache, scorer, predecessor, token)
                score, emitted_length = score + successor.score, scorer.token_lengths[token]
            new_deletions = max(deletions + frames.confident_lengths[step] - emitted_length, 0)
            charged = _count_charged_deletions(deletions, predecessor.prefix)
            new_charged = _count_charged_deletions(new_deletions, successor.prefix)
            score -= scorer.deletion_penalty * max(new_charged - charged, 0)
            if score > best - threshold:
                workspace.candidates[count] = successor
                new = workspace.candidates[count]
                new.token, new.score, new.onset = token, score, predecessor.onset
                new.deletions = new_deletions
                if new.prefix == 0 and rank and token != h.token:
                    new.onset.frame = frame_index
                count, best = _add_candidate(workspace, count, source), max(best, score)
    return count, best


@jit_inline
def _get_bucket(score: float, best: float) -> int:
    return int(min(max((best - score) * (_BUCKET_COUNT / BEAM_THRESHOLD), 0), _BUCKET_COUNT - 1))


@jit_inline
def _prune_beam(workspace: Workspace, count: int, best: float, lattice_row: np.ndarray) -> int:
    """Move the best candidates to the beam by counting sort (histogram pruning). Return their count."""
    offsets = workspace.buckets
    for bucket in range(len(offsets)):
        offsets[bucket] = 0
    for candidate in range(count):
        offsets[_get_bucket(workspace.candidates[candidate].score, best) + 1] += 1
    for bucket in range(_BUCKET_COUNT):
        offsets[bucket + 1] += offsets[bucket]
    for candidate in range(count):
        bucket = _get_bucket(workspace.candidates[candidate].score, best)
        index = offsets[bucket]
        if index < len(lattice_row):
            workspace.beam[index], lattice_row[index] = (
                workspace.candidates[candidate],
                workspace.nodes[candidate],
            )
            workspace.beam[index].score -= best
        offsets[bucket] += 1
    return min(count, len(lattice_row))


@jit_cached
def build_lattice(lattice: np.ndarray, workspace: Workspace, scorer: Scorer, frames: FrameScores) -> Index:
    """Fill `lattice`, [searched frames, beam size]. Return the final number of hypotheses."""
    h = workspace.beam[0]
    h.token, h.phrase = frames.tokens[0, 0], _advance(scorer.phrases, h.phrase, np.int32(EOS))[0]
    _start_word(h, scorer, np.int32(BOS + 1))
    size, threshold = np.int64(1), BEAM_THRESHOLD
    for step in range(len(lattice)):
        count, best = _expand_beam(workspace, size, scorer, frames, step, threshold)
        size = _prune_beam(workspace, count, best, lattice[step])
        # Adaptive threshold: if the beam is full, prune the next frame just below its worst score.
        threshold = min(
            BEAM_THRESHOLD,
            0.5 + (-workspace.beam[size - 1].score if size == len(workspace.beam) else threshold),
        )
    for index in range(size):
        h = workspace.beam[index]
        h.score += _score_phones(
            h, workspace.candidates[0], scorer, frames, workspace.forward, len(frames.phone_odds)
        )
        _end_word(h, scorer)
        h.score += scorer.lm_weight * _advance(scorer.tables.ngrams, h.history, np.int32(EOS))[1]
        h.score += scorer.phrase_bonus * _advance(scorer.phrases, h.phrase, np.int32(BOS))[1]
    return size


@jit_inline
def _sample_arc(node: Record, uniform: float) -> int:
    """Sample an arc with `uniform` in [0, 1), or return the best arc if `uniform` is negative."""
    best, total = 0, 0.0
    for arc in range(1, MAX_ARCS):
        best = arc if node.scores[arc] > node.scores[best] else best
    if uniform < 0 or node.scores[1] == -math.inf:
        return best
    for arc in range(MAX_ARCS):
        total += math.exp(node.scores[arc] - node.scores[best])
    for arc in range(MAX_ARCS):
        uniform -= math.exp(node.scores[arc] - node.scores[best]) / total
        if uniform < 0:
            return arc
    return best


@jit_cached
def backtrace_paths(
    lattice: np.ndarray, end_nodes: np.ndarray, uniforms: np.ndarray, paths: np.ndarray
) -> None:
    """Backtrace from `end_nodes`, writing tokens to `paths`. `paths` and `uniforms` are [paths, frames]."""
    for frame in range(len(lattice) - 1, -1, -1):
        for path in range(len(end_nodes)):
            node = lattice[frame, end_nodes[path]]
            paths[path, frame], end_nodes[path] = (
                node.token,
                node.sources[_sample_arc(node, uniforms[path, frame])],
            )
