"""Error breakdowns, computed from the table of scored utterances."""

from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from sonant.evaluation.metadata_groups import MAX_METADATA_GROUPS, assign_metadata_groups
from sonant.scoring.edit_alignment import AlignedPair, align_words, get_aligned_pairs
from sonant.scoring.error_rates import split_scored_words, tokenize_pairs

_DURATION_EDGES_S = [0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 60, np.inf]
_COUNT_COLUMNS = ["words", "errors", "substitutions", "deletions", "insertions"]
_MAX_CONFUSIONS = 8
# Added to the word count when ranking by WER, so that one-word utterances do not dominate.
_PRIOR_WORDS = 5

Record = dict[Any, Any]


def group_by_speaker(table: pd.DataFrame) -> list[Record]:
    """Sorted by descending WER. Excludes utterances without a speaker."""
    groups = _pool_counts(table.assign(name=table["speaker"]), ["name", "split"])
    return groups.sort_values("wer", ascending=False, kind="stable").to_dict("records")


def group_by_duration(table: pd.DataFrame) -> list[Record]:
    groups = _pool_counts(table.assign(span=pd.cut(table["duration_s"], _DURATION_EDGES_S)), ["span"])
    names = [
        f"{span.left:g} to {span.right:g} s" if span.right < np.inf else f"over {span.left:g} s"
        for span in groups["span"]
    ]
    return groups.assign(name=names).to_dict("records")


def group_by_metadata(table: pd.DataFrame, metadata: pd.DataFrame) -> dict[str, list[Record]]:
    """The groups of each column of the corpus's metadata table, sorted by value."""
    columns = (
        (column, table["id"].map(cells.set_index("id")["value"]))
        for column, cells in metadata.groupby("column", sort=False)
    )
    return {
        column: _pool_counts(table.assign(name=names), ["name", "split"])
        .nlargest(MAX_METADATA_GROUPS, "words")
        .sort_index()
        .to_dict("records")
        for column, names in assign_metadata_groups(columns).items()
    }


def _pool_counts(table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    totals = table.groupby(keys, observed=True)[_COUNT_COLUMNS].sum().query("words > 0").reset_index()
    return totals.assign(wer=100 * totals["errors"] / totals["words"])


def align_utterances(table: pd.DataFrame, symbols: Collection[str]) -> list[list[AlignedPair]]:
    texts = zip(table["reference"], table["hypothesis"], strict=True)
    references, hypotheses = tokenize_pairs(texts, lambda text: split_scored_words(text, symbols))
    return list(map(get_aligned_pairs, align_words(references, hypotheses), references, hypotheses))


def count_confusions(
    table: pd.DataFrame, symbols: Collection[str]
) -> dict[str, list[tuple[AlignedPair, int]]]:
    """The most frequent errors of each edit operation, keyed by S, D and I."""
    counts = Counter(
        pair for pairs in align_utterances(table[table["errors"] > 0], symbols) for pair in pairs
    )
    ranked = counts.most_common()
    return {op: [entry for entry in ranked if entry[0].operation == op][:_MAX_CONFUSIONS] for op in "SDI"}


def select_worst_utterances(table: pd.DataFrame, count: int) -> pd.DataFrame:
    smoothed_wer = table["errors"] / (table["words"] + _PRIOR_WORDS)
    return table.assign(smoothed_wer=smoothed_wer).query("errors > 0").nlargest(count, "smoothed_wer")
