"""Scores a CTC model's readable output, where the references are written text."""

from functools import cache

import pandas as pd

from sonant.scoring.formatting import compute_formatting_scores
from sonant.text.formatting.annotation import is_written_text
from sonant.text.formatting.formatter import Formatter
from sonant.text.normalizer import Normalizer


def score_formatting(hypotheses: pd.Series, labels: pd.DataFrame, formatter: Formatter) -> dict[str, float]:
    """`labels` has `written_text` and `lang` at the index of `hypotheses`. Other references are skipped."""
    get_normalizer, rows = cache(Normalizer), labels.loc[hypotheses.index]
    return compute_formatting_scores(
        (reference, text if is_written_text(text) else formatter.format_text(text), get_normalizer(lang))
        for reference, text, lang in zip(rows["written_text"], hypotheses, rows["lang"], strict=True)
        if is_written_text(reference)
    )
