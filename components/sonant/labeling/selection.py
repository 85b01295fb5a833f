"""Chooses the speech segments most worth transcribing: uncertain, and unlike those already chosen."""

import heapq
from collections import Counter
from itertools import pairwise

import numpy as np
import pandas as pd

# Added to each clip's duration in the ranking: every clip costs a transcriber some fixed time.
CLIP_OVERHEAD_S = 1.0

# A speaker's priority is halved when their clips fill this fraction of the budget.
SPEAKER_HALVING_FRACTION = 0.2


def select_segments(segments: pd.DataFrame, budget_s: float) -> pd.DataFrame:
    """Returns rows of `segments` that last at most `budget_s` in total, the most valuable first.

    `segments` has `duration_s`, `words` as in the pseudo-label table, and `group`: the speaker, or the
    recording if that is unknown. A segment's priority is its expected word errors per second, discounted
    for each bigram and group that is already selected. Priorities only fall, so they are updated lazily.
    """
    durations_s, groups, words = (segments[name].tolist() for name in ("duration_s", "group", "words"))
    costs_s = np.add(durations_s, CLIP_OVERHEAD_S)
    rates = np.array([sum(1 - word["confidence"] for word in line) for line in words]) / costs_s
    # Speech in which the model found no word has no confidence, and counts as typical.
    has_words = np.array([len(line) > 0 for line in words], bool)
    typical_rate = float(np.median(rates[has_words])) if has_words.any() else 1.0
    bigram_counts, group_durations_s = Counter[tuple[str, str]](), dict.fromkeys(groups, 0.0)

    def list_bigrams(index: int) -> list[tuple[str, str]]:
        return list(pairwise(["", *(word["word"] for word in words[index])]))

    def compute_priority(index: int) -> float:
        pairs = zip(words[index], list_bigrams(index), strict=True)
        errors = sum((1 - word["confidence"]) / (1 + bigram_counts[bigram]) for word, bigram in pairs)
        rate = errors / costs_s[index] if has_words[index] else typical_rate
        return rate / (1 + group_durations_s[groups[index]] / (SPEAKER_HALVING_FRACTION * budget_s))

    queue = [(-rate, index) for index, rate in enumerate(np.where(has_words, rates, typical_rate).tolist())]
    heapq.heapify(queue)
    selected, remaining_s = [], budget_s
    while queue:
        _, index = heapq.heappop(queue)
        if durations_s[index] > remaining_s:
            continue
        if queue and (item := (-compute_priority(index), index)) > queue[0]:
            heapq.heappush(queue, item)
            continue
        selected.append(index)
        remaining_s -= durations_s[index]
        group_durations_s[groups[index]] += durations_s[index]
        bigram_counts.update(list_bigrams(index))
    return segments.iloc[selected]
