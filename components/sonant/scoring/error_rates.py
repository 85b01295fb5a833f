"""Word and character error counts, pooled rates and bootstrap confidence intervals."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import regex
from rapidfuzz.distance import Levenshtein

from sonant.scoring.edit_alignment import align_words
from sonant.text.characters import UNSPACED_SCRIPTS
from sonant.text.languages import SYMBOL_PATTERN

if TYPE_CHECKING:
    import pandas as pd


COUNT_COLUMNS = [
    *("words", "substitutions", "deletions", "insertions", "errors"),
    *("characters", "character_errors"),
]

BOOTSTRAP_RESAMPLES = 1000

UNKNOWN = "⁇"
"""Replaces `<unk>` in scored words, so that it counts as one character that matches nothing."""


_SYMBOL = re.compile(SYMBOL_PATTERN)

_SCORED_WORD = regex.compile(
    rf"(?:{SYMBOL_PATTERN})(?!\S)|[{UNSPACED_SCRIPTS}][\p{{M}}\u200c\u200d]*|[^\s{UNSPACED_SCRIPTS}]+"
)

_ALIGNMENT_BATCH_SIZE = 2048


def split_scored_words(text: str, symbols: Collection[str] = ()) -> list[str]:
    """Splits normalised text into words, dropping non-linguistic symbols.

    In a script without spaces, each letter with its combining marks is a word, so spacing has no effect.
    """
    if text.isascii():
        words = text.split()
    else:
        words = _SCORED_WORD.findall(" ".join(word for word in text.split() if word not in symbols))
    if symbols or "[" in text or "<" in text:
        words = [UNKNOWN if word == "<unk>" else word for word in words]
        return [word for word in words if word not in symbols and not _SYMBOL.fullmatch(word)]
    return words


def tokenize_pairs(
    texts: Iterable[tuple[str, str]], tokenize: Callable[[str], list[str]]
) -> tuple[list[list[str]], list[list[str]]]:
    """Tokenizes (reference, hypothesis) pairs. Each reference `<unk>` cancels one in the hypothesis."""
    references, hypotheses = [], []
    for reference, hypothesis in texts:
        ref, hyp = tokenize(reference), tokenize(hypothesis)
        while UNKNOWN in ref:
            ref.remove(UNKNOWN)
            if UNKNOWN in hyp:
                hyp.remove(UNKNOWN)
        references.append(ref)
        hypotheses.append(hyp)
    return references, hypotheses


def build_error_table(
    references: Iterable[str], hypotheses: Iterable[str], symbols: Collection[str] = ()
) -> "pd.DataFrame":
    """One row of `COUNT_COLUMNS` per pair of normalised texts. Non-linguistic symbols are not scored."""
    import pandas as pd  # slow to import, and not needed by `sonant score`

    return pd.DataFrame(
        compute_error_counts(references, hypotheses, partial(split_scored_words, symbols=symbols))
    )


def compute_error_counts(
    references: Iterable[str], hypotheses: Iterable[str], tokenize: Callable[[str], list[str]]
) -> dict[str, np.ndarray]:
    """Maps each of `COUNT_COLUMNS` to an array with one count per (reference, hypothesis) pair."""
    texts, batches = zip(references, hypotheses, strict=True), []
    while batch := list(islice(texts, _ALIGNMENT_BATCH_SIZE)):
        ref, hyp = tokenize_pairs(batch, tokenize)
        batches.append(np.array(list(map(_count_edits, align_words(ref, hyp), ref, hyp))))
    counts = np.concatenate([np.empty((0, len(COUNT_COLUMNS)), int), *batches])
    return dict(zip(COUNT_COLUMNS, counts.T, strict=True))


def _count_edits(path: str, ref: list[str], hyp: list[str]) -> tuple[int, ...]:
    errors = len(path) - path.count("C")
    word_counts = len(ref), path.count("S"), path.count("D"), path.count("I"), errors
    # CER excludes spaces, so that it is comparable with languages written without them.
    characters = "".join(ref)
    # `score_hint` only speeds up long lines, by restricting the search to a band around the diagonal.
    distance = errors and Levenshtein.distance(characters, "".join(hyp), score_hint=4 * errors)
    return *word_counts, len(characters), distance


def compute_pooled_rates(counts: "pd.DataFrame | Mapping[str, np.ndarray]") -> dict[str, float]:
    """Corpus-level WER and CER in percent, with a 95% bootstrap interval over utterances for WER."""
    totals = {name: int(counts[name].sum()) for name in COUNT_COLUMNS}
    low, high = bootstrap_wer_interval(np.asarray(counts["errors"]), np.asarray(counts["words"]))
    rates = {
        "wer": to_percent(totals.pop("errors"), totals["words"]),
        "cer": to_percent(totals.pop("character_errors"), totals["characters"]),
        "wer_low": low,
        "wer_high": high,
    }
    rounded = {name: round(float(rate), 2) for name, rate in rates.items()}
    return rounded | totals | {"utterances": len(counts["words"])}


def compute_wer_change(
    counts: "pd.DataFrame", baseline: "pd.DataFrame", prefix: str = ""
) -> dict[str, float]:
    """The WER of `counts` minus that of `baseline`, in points, with a paired 95% bootstrap interval."""
    changes = counts["errors"].to_numpy() - baseline["errors"].to_numpy()
    words = baseline["words"].to_numpy()
    low, high = bootstrap_wer_interval(changes, words)
    values = {
        "wer_change": to_percent(changes.sum(), words.sum()),
        "wer_change_low": low,
        "wer_change_high": high,
    }
    return {prefix + name: round(float(value), 2) for name, value in values.items()}


def bootstrap_wer_interval(errors: np.ndarray, words: np.ndarray) -> tuple[float, float]:
    """The 95% interval of the pooled rate. For a paired interval, pass differences of two systems' errors.

    Utterances with equal counts are exchangeable, so a resample is a multinomial draw over groups.
    """
    if not len(words):
        return 0, 0
    base = words.max() + 1
    groups, sizes = np.unique(errors * base + words, return_counts=True)
    draws = np.random.default_rng(0).multinomial(len(words), sizes / len(words), BOOTSTRAP_RESAMPLES)
    rates = np.sort(100 * (draws @ (groups // base)) / np.maximum(draws @ (groups % base), 1))
    return rates[BOOTSTRAP_RESAMPLES // 40], rates[-1 - BOOTSTRAP_RESAMPLES // 40]


def to_percent(errors: float, total: float) -> float:
    return 100 * errors / max(total, 1)


def format_rates(rates: Mapping[str, Any]) -> str:
    """Omits the interval for a single utterance, where all resamples are identical."""
    interval = " (95% interval {wer_low:.2f} to {wer_high:.2f})" if rates["utterances"] > 1 else ""
    extras = {"per": ", phonemes {per:.2f}%", "bleu": ", BLEU {bleu:.1f}"}
    suffix = "".join(template for name, template in extras.items() if name in rates)
    summary = f"WER {{wer:.2f}}%{interval}, CER {{cer:.2f}}%{suffix}, {{words:,}} words"
    if "wer_change" in rates:
        paired = " (paired 95% interval {wer_change_low:+.2f} to {wer_change_high:+.2f})" if interval else ""
        summary = (
            f"start {{start_wer:.2f}}%, result {{wer:.2f}}%, change {{wer_change:+.2f}}{paired}; {summary}"
        )
    return summary.format(**rates)


def format_audio_effect(rates: Mapping[str, Any]) -> str:
    """One sentence on the change from the labels-only model to the result, on test."""
    before, after, change = rates["labels_only_wer"], rates["wer"], rates["audio_wer_change"]
    if not change:
        return f"The untranscribed audio did not change test WER, which is {after:.1f}%."
    low, high = rates["audio_wer_change_low"], rates["audio_wer_change_high"]
    relative = (
        f", {100 * abs(change) / before:.0f}% {'fewer' if change < 0 else 'more'} errors" if before else ""
    )
    chance = ", which may be chance" if low <= 0 <= high or rates["utterances"] < 2 else ""
    return (
        f"The untranscribed audio {'cut' if change < 0 else 'raised'} test WER from {before:.1f}% to "
        f"{after:.1f}%{relative}{chance} (paired 95% interval {low:+.1f} to {high:+.1f} points)."
    )
