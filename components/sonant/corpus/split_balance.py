"""Improves an unbalanced first draw of held-out groups, and estimates the precision of their WER."""

import math
from collections import Counter

from sonant.corpus.segments import Segment
from sonant.corpus.settings import Split
from sonant.text.languages import split_words

_MAX_GROUP_FRACTION = 0.5  # of a balanced split's audio
_MAX_SIZE_RATIO = 2.0  # between a balanced split's size and the requested size, either way
_MIN_COST_REDUCTION = 0.05

# Typical values, for an estimate before any model exists.
_ASSUMED_WER = 0.2
_SPEAKER_WER_STD = 0.08
_ERROR_BURST_WORDS = 2
_MAX_SILENT_MARGIN = 0.04


def rebalance_splits(
    splits: dict[str, Split], fractions: dict[str, float], requested: dict[Split, float]
) -> dict[str, Split]:
    """Returns the groups to move. `fractions` has the candidates' shares of the audio, in hash order."""
    balanced = dict(splits)
    for split, target in requested.items():
        current = [name for name in fractions if balanced[name] == split]
        sizes = [fractions[name] for name in current]
        if not current or _is_balanced(sizes, target):
            continue
        available = current + [name for name in fractions if balanced[name] == "train"]
        draws = (
            _draw_groups(available, fractions, target, target / count) for count in (0.5, 1, 1.5, 2, 3, 4)
        )
        costs = {
            tuple(draw): _compute_cost([fractions[name] for name in draw], target)
            for draw in draws
            if 0 < len(draw) < len(available)
        }
        best = min(costs, key=costs.__getitem__, default=None)
        if best and costs[best] < _compute_cost(sizes, target) - _MIN_COST_REDUCTION:
            balanced.update(dict.fromkeys(current, "train"))
            balanced.update(dict.fromkeys(best, split))
    return {name: split for name, split in balanced.items() if split != splits[name]}


def _is_balanced(sizes: list[float], target: float) -> bool:
    ratio = sum(sizes) / target
    return max(sizes) <= _MAX_GROUP_FRACTION * sum(sizes) and max(ratio, 1 / ratio) <= _MAX_SIZE_RATIO


def _draw_groups(names: list[str], fractions: dict[str, float], target: float, max_size: float) -> list[str]:
    """Adds groups of at most `max_size`, in order, whenever that brings the total closer to `target`."""
    drawn, total = [], 0.0
    for name in names:
        if fractions[name] <= max_size and total + fractions[name] / 2 < target:
            drawn.append(name)
            total += fractions[name]
    return drawn


def _compute_concentration(sizes: list[float]) -> float:
    """The reciprocal of the effective number of groups."""
    return sum(size**2 for size in sizes) / sum(sizes) ** 2


def _compute_cost(sizes: list[float], target: float) -> float:
    return _compute_concentration(sizes) + 2 * math.log(sum(sizes) / target) ** 2


def warn_wide_interval(split: str, groups: dict[str, list[Segment]]) -> list[str]:
    """Gives the 95% interval to expect for a drawn split's WER, from its word and group counts."""
    word_counts, utterance_count = Counter[str](), 0
    for name, segments in groups.items():
        for segment in segments:
            if segment.split == split and segment.has_text:
                word_counts[name] += len(split_words(segment.entry.text or ""))
                utterance_count += 1
    if not (word_count := word_counts.total()):
        return []
    variance = _ERROR_BURST_WORDS * _ASSUMED_WER * (1 - _ASSUMED_WER) / word_count
    margin = 1.96 * math.sqrt(
        variance + _SPEAKER_WER_STD**2 * _compute_concentration([*word_counts.values()])
    )
    if margin <= _MAX_SILENT_MARGIN:
        return []
    largest, largest_count = word_counts.most_common(1)[0]
    return [
        f"The drawn {split} set has {utterance_count:,} utterance(s) of {len(word_counts):,} "
        f"{largest.partition(' ')[0]}(s), the largest with {largest_count / word_count:.0%} of the words. At "
        f"{_ASSUMED_WER:.0%} WER, expect a 95% interval of about ±{100 * margin:.0f} points; "
        "more speakers narrow it."
    ]
