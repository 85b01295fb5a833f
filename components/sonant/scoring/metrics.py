"""Metrics of an evaluation set, from a table with one row per utterance.

The table has `COUNT_COLUMNS`, `reference` and `hypothesis`. Other text columns are null where they do not
apply.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any

import pandas as pd

from sonant.g2p.phoneme_labels import BOUNDARY, PUNCTUATION, SILENCE
from sonant.scoring.error_rates import (
    build_error_table,
    compute_error_counts,
    compute_pooled_rates,
    compute_wer_change,
    split_scored_words,
    to_percent,
)

_NON_PHONEMES = {BOUNDARY, SILENCE, *PUNCTUATION}


def iter_evaluation_sets(table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """`dev` and `test`, then `test_NAME` for each source if test has several."""
    test = table[table["split"] == "test"]
    yield from {"dev": table[table["split"] == "dev"], "test": test}.items()
    used_names = set()
    for source, rows in test.groupby("source", sort=False) if test["source"].nunique() > 1 else ():
        name = _make_metric_key("test", source)
        while name in used_names:
            name += "_"
        used_names.add(name)
        yield name, rows


def select_scored_utterances(table: pd.DataFrame) -> pd.DataFrame:
    """Selects the rows for error rates: each transcript once, regardless of its number of translations.

    If no utterance is transcribed, the translations are scored instead.
    """
    transcribed = table[table["transcribed"]]
    if transcribed.empty:
        return table
    is_translation = transcribed["translation"].notna().sort_values(kind="stable")
    is_duplicate = transcribed.loc[is_translation.index].duplicated(["clip", "reference"]) & is_translation
    return transcribed[~is_duplicate.sort_index()]


def compute_set_metrics(table: pd.DataFrame, symbols: Collection[str] = ()) -> dict[str, Any]:
    rows = select_scored_utterances(table)
    metrics = compute_pooled_rates(rows)
    for baseline in "greedy", "start", "labels_only":
        if baseline in rows and len(subset := rows.dropna(subset=baseline)):
            counts = build_error_table(subset["reference"], subset[baseline], symbols)
            rates = compute_pooled_rates(counts)
            metrics |= {f"{baseline}_{name}": rates[name] for name in ("wer", "cer")}
            if baseline != "greedy":
                metrics |= compute_wer_change(subset, counts, "" if baseline == "start" else "audio_")
    if len(subset := rows.dropna(subset="phones")):
        phone_counts = compute_error_counts(subset["phones"], subset["heard_phones"], _split_phonemes)
        metrics["per"] = round(
            to_percent(int(phone_counts["errors"].sum()), int(phone_counts["words"].sum())), 2
        )
    if len(subset := table.dropna(subset="translation")):
        metrics["bleu"] = _compute_bleu(subset, symbols)
        if subset["target_lang"].nunique() > 1:
            metrics |= {
                _make_metric_key("bleu", lang): _compute_bleu(group, symbols)
                for lang, group in subset.groupby("target_lang")
            }
    return metrics


def _make_metric_key(prefix: str, name: object) -> str:
    """Restricted to the characters that MLflow allows."""
    return re.sub(r"[^\w-]", "_", f"{prefix}_{name}")[:100]


def _split_phonemes(label: str) -> list[str]:
    return [phone for phone in label.split() if phone not in _NON_PHONEMES]


def _compute_bleu(table: pd.DataFrame, symbols: Collection[str]) -> float:
    from sacrebleu.metrics import BLEU  # slow to load

    translations, targets = (
        [" ".join(split_scored_words(text, symbols)) for text in table[column]]
        for column in ("translation", "target")
    )
    return round(BLEU(force=True).corpus_score(translations, [targets]).score, 2)
