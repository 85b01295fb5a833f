"""Word times of generated text, by dynamic time warping (DTW) of cross-attention. Does not import torch."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import regex
from numpy.lib.stride_tricks import sliding_window_view

from sonant.decoding.generation import Generation
from sonant.decoding.results import Word
from sonant.models.whisper.tokenizer import WhisperTokenizer

MEDIAN_FILTER_FRAMES = 7

UNSPACED_LETTER = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]")

# The last character of a token and the first of the next, where a word starts without a space.
_UNSPACED_BOUNDARY = regex.compile(rf"\p{{Han}}\p{{Han}}|[\p{{Po}}\p{{Pe}}]{UNSPACED_LETTER.pattern}")


def align_tokens(attention: np.ndarray) -> np.ndarray:
    """Return the first frame of each token. `attention` is [heads, tokens, frames]."""
    standardized = (attention - attention.mean(1, keepdims=True)) / (attention.std(1, keepdims=True) + 1e-9)
    half_width = MEDIAN_FILTER_FRAMES // 2
    filtered = (
        np.sort(sliding_window_view(np.pad(head, ((0,), (half_width,)), "edge"), MEDIAN_FILTER_FRAMES, 1))
        for head in standardized
    )
    return compute_dtw_starts(-np.sum([windows[..., half_width].copy() for windows in filtered], 0))


def compute_dtw_starts(costs: np.ndarray) -> np.ndarray:
    """Return the first column in each row of the cheapest monotonic path between the corners of `costs`."""
    sums = costs.cumsum(1, dtype=np.float64)
    # A row's path costs `entries[row, start] + sums[row, end]`, including all earlier rows.
    entries, totals = np.full(costs.shape, np.inf), np.empty(costs.shape)
    for row in range(len(costs)):
        if row:
            above = totals[row - 1]
            entries[row] = np.minimum(above, np.append(np.inf, above[:-1])) - (sums[row] - costs[row])
        else:
            entries[row, 0] = 0
        totals[row] = np.minimum.accumulate(entries[row]) + sums[row]
    starts, end = np.zeros(len(costs), int), costs.shape[1] - 1
    for row in range(len(costs) - 1, 0, -1):
        starts[row] = start = int(entries[row, : end + 1].argmin())
        end = start - 1 if start and totals[row - 1, start - 1] <= totals[row - 1, start] else start
    return starts


def group_words(generation: Generation, tokenizer: WhisperTokenizer) -> list[Word]:
    """Each word keeps its leading space, if it has one. Punctuation affects neither time nor confidence."""
    groups: list[list[tuple[str, int, int]]] = []
    for piece in _decode_pieces(generation.tokens, tokenizer):
        previous = groups[-1][-1][0][-1] if groups else ""
        if not groups or piece[0][0].isspace() or _UNSPACED_BOUNDARY.match(previous + piece[0][0]):
            groups.append([])
        groups[-1].append(piece)
    words = []
    for group in groups:
        spoken = [piece for piece in group if any(map(str.isalnum, piece[0]))] or group
        first, end = spoken[0][1], spoken[-1][2]
        if (text := regex.sub(r"\s+", " ", "".join(piece[0] for piece in group))).strip():
            confidence = round(float(generation.probabilities[first:end].min()), 3)
            start_s, end_s = generation.starts_s[[first, end]].tolist()
            words.append(Word(text, start_s, end_s, confidence))
    return words


def _decode_pieces(tokens: list[int], tokenizer: WhisperTokenizer) -> Iterator[tuple[str, int, int]]:
    """Yield the text and token span of each shortest run of tokens that holds whole characters."""
    ends = [0]
    for end in range(1, len(tokens) + 1):
        if end == len(tokens) or not tokenizer.decode_verbatim(tokens[ends[-1] : end]).endswith("\ufffd"):
            ends.append(end)
    for first, end in pairwise(ends):
        if text := tokenizer.decode_verbatim(tokens[first:end]).replace("\ufffd", ""):
            yield text, first, end
