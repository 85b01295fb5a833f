"""Promotion gate: metric limits, the pretrained baseline, and a paired bootstrap against the champion."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from sonant.evaluation.settings import PromoteSettings
from sonant.scoring.significance import compute_improvement_probability

# In percent. A script without spaces is scored by its segmented units, so the same limit applies to it.
DEFAULT_MAX_WER = 50

# A correct translation can differ from its one reference in most words.
DEFAULT_MAX_TRANSLATION_WER = 80

LIMITED_METRIC_FORMATS = {
    "wer": "WER, {:.2f}%",
    "cer": "CER, {:.2f}%",
    "real_time_factor": "real-time factor, {:.2g}",
    "size_mb": "size, {:.1f} MB",
}


class ModelMetrics(NamedTuple):
    utterances: pd.DataFrame
    """The normalised `reference`, `hypothesis` and `COUNT_COLUMNS` of each utterance."""
    wer: float
    cer: float
    real_time_factor: float
    size_mb: float

    @property
    def errors(self) -> np.ndarray:
        return self.utterances["errors"].to_numpy()


def decide_promotion(
    challenger: ModelMetrics,
    champion: ModelMetrics | None,
    settings: PromoteSettings,
    start: ModelMetrics | None = None,
    is_translation: bool = False,
) -> tuple[bool, str]:
    """Returns (whether to promote the challenger, reason). A refusal names the key that overrides it.

    `start` is the challenger's pretrained model, and `is_translation` selects the default `max_wer`.
    """
    if violation := _find_exceeded_limit(challenger, settings, is_translation):
        return False, violation
    summary = f"its WER is {challenger.wer:.2f}% on {len(challenger.errors):,} utterances"
    if start:
        summary += f", against {start.wer:.2f}% for the pretrained model that it started from"
        if challenger.errors.sum() > start.errors.sum():
            return False, f"{summary}. To accept a worse model, set promote.compare_start to false"
    if not champion:
        return True, f"{summary}, it is within the limits, and there was no champion"
    probability = compute_improvement_probability(challenger.errors, champion.errors)
    summary += (
        f", against the champion's {champion.wer:.2f}%; it is better in {probability:.2%} of "
        f"paired resamples, where {100 * settings.confidence:g}% are needed"
    )
    if probability < settings.confidence:
        return False, f"{summary}. To accept it, lower promote.confidence; 0 skips this test"
    return True, summary


def _find_exceeded_limit(
    metrics: ModelMetrics, settings: PromoteSettings, is_translation: bool
) -> str | None:
    for name, template in LIMITED_METRIC_FORMATS.items():
        value, limit, origin = getattr(metrics, name), getattr(settings, f"max_{name}"), ""
        if name == "wer" and limit is None:
            limit, origin = DEFAULT_MAX_TRANSLATION_WER if is_translation else DEFAULT_MAX_WER, " by default"
        if limit is not None and value > limit:
            return (
                f"its {template.format(value)}, is over promote.max_{name} ({limit:g}{origin}). "
                "To accept it, raise that limit"
            )
    return None
