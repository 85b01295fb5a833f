"""The text of a model comparison, shared by the terminal, the report and the run summary."""

from collections.abc import Iterator
from typing import Any

Comparison = dict[str, Any]
"""The JSON-serialisable result of `evaluation.comparison.compare_models`."""

GROUP_HEADER = ["Words", "WER A", "WER B", "Change"]


def format_comparison_summary(comparison: Comparison) -> list[str]:
    """Omits the interval for a single utterance, where all resamples are identical."""
    change = "B minus A: {wer_change:+.2f} WER points"
    if comparison["utterances"] > 1:
        change += (
            " (paired 95% interval {wer_change_low:+.2f} to {wer_change_high:+.2f}); "
            "B is better in {improvement_probability:.2%} of paired resamples"
        )
    counts = "{utterances:,} utterances, {words:,} words: {fixed_count:,} fixed by B, {broken_count:,} broken"
    return [
        *(
            "{}: {model}, WER {wer:.2f}%, CER {cer:.2f}%".format(key.upper(), **comparison[key])
            for key in "ab"
        ),
        change.format(**comparison),
        counts.format(**comparison),
    ]


def iter_group_tables(comparison: Comparison, max_rows: int) -> Iterator[tuple[str, list[list[str]]]]:
    """Yields each title, and rows of a group name and `GROUP_HEADER`. A long table keeps both extremes."""
    templates = "{name}", "{words:,}", "{wer_a:.1f}%", "{wer_b:.1f}%", "{wer_change:+.1f}"
    for title, groups in [("speaker", comparison["speakers"]), *comparison["metadata"].items()]:
        rows = [[template.format(**group) for template in templates] for group in groups]
        if (omitted_count := len(rows) - max_rows) > 1:
            first = (max_rows + 1) // 2
            rows[first : first + omitted_count] = [[f"({omitted_count:,} more)", *[""] * len(GROUP_HEADER)]]
        if rows:
            yield f"By {title}", rows
