"""Paired comparison of two models on one test set. Each change is model B's value minus model A's."""

from typing import Any

import pandas as pd

from sonant.evaluation.metadata_groups import MAX_METADATA_GROUPS, assign_metadata_groups
from sonant.evaluation.promotion_gate import ModelMetrics
from sonant.scoring.comparison_format import Comparison
from sonant.scoring.error_rates import compute_wer_change
from sonant.scoring.significance import compute_improvement_probability


def compare_models(
    test_set: pd.DataFrame,
    names: tuple[str, str],
    a: ModelMetrics,
    b: ModelMetrics,
    max_utterances: int | None = None,
) -> Comparison:
    """An utterance is fixed if B makes fewer word errors on it, and broken if more.

    `max_utterances` limits each of those two lists, which start with the largest change.
    """
    table = pd.DataFrame(
        {
            "id": test_set["id"].to_numpy(),
            "reference": a.utterances["reference"],
            "hypothesis_a": a.utterances["hypothesis"],
            "hypothesis_b": b.utterances["hypothesis"],
            "words": a.utterances["words"],
            "errors_a": a.errors,
            "errors_b": b.errors,
        }
    )
    changes = table["errors_b"] - table["errors_a"]
    ranked = changes.abs().sort_values(ascending=False, kind="stable").index
    fixed, broken = (table.loc[ranked[sign * changes[ranked] > 0]] for sign in (-1, 1))
    metadata = assign_metadata_groups(pd.DataFrame(test_set["metadata"].tolist()).items())
    return {
        **{
            key: {"model": name, "wer": metrics.wer, "cer": metrics.cer}
            for key, name, metrics in zip("ab", names, (a, b), strict=True)
        },
        "utterances": len(table),
        "words": int(table["words"].sum()),
        **compute_wer_change(b.utterances, a.utterances),
        "improvement_probability": compute_improvement_probability(b.errors, a.errors),
        "fixed_count": len(fixed),
        "broken_count": len(broken),
        "speakers": _compare_groups(table, test_set["speaker"]),
        "metadata": {
            column: _compare_groups(table, groups, MAX_METADATA_GROUPS) for column, groups in metadata.items()
        },
        "fixed": fixed[:max_utterances].to_dict("records"),
        "broken": broken[:max_utterances].to_dict("records"),
    }


def _compare_groups(table: pd.DataFrame, names: pd.Series, max_count: int | None = None) -> list[Any]:
    """The `max_count` largest groups, from the largest regression to the largest improvement."""
    totals = table.assign(name=names.to_numpy()).groupby("name")[["words", "errors_a", "errors_b"]].sum()
    totals = totals.query("words > 0").nlargest(max_count or len(totals), "words")
    errors = {"wer_a": totals["errors_a"], "wer_b": totals["errors_b"]}
    errors["wer_change"] = errors["wer_b"] - errors["wer_a"]
    rates = (100 * pd.DataFrame(errors)).div(totals["words"], axis=0).round(2)
    groups = totals[["words"]].join(rates).sort_values("wer_change", ascending=False, kind="stable")
    return groups.reset_index().to_dict("records")
