"""Greedy CTC decoding: argmax per frame, then merge repeats and remove blanks."""

import numpy as np

from sonant.audio.constants import FRAMES_PER_S
from sonant.decoding.results import Transcript, Word
from sonant.text.vocabulary import Vocabulary


def pack_path(ids: np.ndarray, log_probs: np.ndarray) -> np.ndarray:
    """Return a CTC alignment as a structured array, with each frame's token `id` and its `log_prob`."""
    path = np.empty(ids.shape, [("id", np.int32), ("log_prob", log_probs.dtype)])
    path["id"], path["log_prob"] = ids, log_probs
    return path


def get_best_path(log_probs: np.ndarray) -> np.ndarray:
    """Return the argmax of [frames, tokens] as `pack_path` does. A packed path is returned unchanged."""
    return log_probs if log_probs.dtype.names else pack_path(log_probs.argmax(1), log_probs.max(1))


def decode_greedy(log_probs: np.ndarray, vocabulary: Vocabulary, stride: int) -> Transcript:
    """`log_probs` is [frames, tokens], or its best path. `stride` is the encoder's subsampling factor."""
    path = get_best_path(np.asarray(log_probs))
    return _collapse_path(path["id"], path["log_prob"], vocabulary, stride)


def path_to_transcript(
    path: np.ndarray, log_probs: np.ndarray, vocabulary: Vocabulary, stride: int
) -> Transcript:
    """Collapse the CTC alignment `path`, one token id per frame, to words with timestamps."""
    return _collapse_path(path, log_probs[np.arange(len(path)), path], vocabulary, stride)


def _collapse_path(
    path: np.ndarray, path_log_probs: np.ndarray, vocabulary: Vocabulary, stride: int
) -> Transcript:
    spans = get_token_spans(path, vocabulary.blank_id)
    scores = np.where(path == vocabulary.blank_id, -np.inf, path_log_probs)
    peaks = np.maximum.reduceat(scores, spans[0])
    return tokens_to_transcript(path[spans[0]].tolist(), peaks, spans * stride, vocabulary)


def get_token_spans(path: np.ndarray, blank_id: int) -> np.ndarray:
    """Return [2, tokens]: the start and end frame of each run of a non-blank token."""
    edges = np.flatnonzero(np.diff(path, prepend=-1, append=-1))
    return np.stack([edges[:-1], edges[1:]])[:, path[edges[:-1]] != blank_id]


def tokens_to_transcript(
    ids: list[int], log_probs: np.ndarray, spans: np.ndarray, vocabulary: Vocabulary
) -> Transcript:
    """`log_probs` is [tokens]. `spans` is [2, tokens]: starts and ends in 10 ms frames."""
    confidences, (starts_s, ends_s) = np.exp(log_probs).tolist(), (spans / FRAMES_PER_S).tolist()
    return Transcript.from_words(
        Word(word, starts_s[first], ends_s[end - 1], round(min(confidences[first:end]), 3))
        for word, first, end in vocabulary.decode_word_spans(ids)
    )
