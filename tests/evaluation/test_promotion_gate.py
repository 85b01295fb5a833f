import numpy as np
import pandas as pd
import pytest

from sonant.evaluation.promotion_gate import ModelMetrics, decide_promotion
from sonant.evaluation.promotion_test_set import is_translation_set
from sonant.evaluation.settings import PromoteSettings
from sonant.scoring.significance import compute_improvement_probability


def make_metrics(errors):
    return ModelMetrics(
        pd.DataFrame({"errors": errors}), wer=sum(errors) / 10, cer=1, real_time_factor=0.1, size_mb=5
    )


def test_bootstrap_matches_explicit_resampling():
    rng = np.random.default_rng(1)
    errors_a, errors_b = rng.poisson([[1.0], [1.15]], (2, 200))
    indices = rng.integers(200, size=(5000, 200))
    assert compute_improvement_probability(errors_a, errors_b) == pytest.approx(
        np.mean(errors_a[indices].sum(1) < errors_b[indices].sum(1)), abs=0.02
    )


@pytest.mark.parametrize(
    ("challenger", "promoted"),
    [
        ([1] * 10 + [2] * 90, True),  # small but consistent improvement
        ([0] * 52 + [4] * 48, False),  # similar improvement, but not significant
        ([2] * 100, False),
        ([3] * 100, False),
    ],
)
def test_challenger_must_be_significantly_better(challenger, promoted):
    assert (
        decide_promotion(make_metrics(challenger), make_metrics([2] * 100), PromoteSettings())[0] is promoted
    )


@pytest.mark.parametrize("limit", ["max_wer", "max_cer", "max_real_time_factor", "max_size_mb"])
@pytest.mark.parametrize("champion", [None, make_metrics([2] * 100)])
def test_exceeded_limit_blocks_better_or_first_model(limit, champion):
    promoted, reason = decide_promotion(make_metrics([1] * 100), champion, PromoteSettings(**{limit: 0.01}))
    assert not promoted
    assert f"promote.{limit}" in reason
    assert decide_promotion(make_metrics([1] * 100), champion, PromoteSettings(**{limit: 10}))[0]


@pytest.mark.parametrize("settings", [PromoteSettings(), PromoteSettings(max_wer=None)])
@pytest.mark.parametrize(
    ("wer", "is_translation", "promoted"),
    [(43, False, True), (60, False, False), (60, True, True), (89, True, False)],
)
def test_default_wer_limit_applies_if_unset_or_null(settings, wer, is_translation, promoted):
    challenger = make_metrics([wer] * 10)
    decision, reason = decide_promotion(challenger, None, settings, is_translation=is_translation)
    assert (decision, "promote.max_wer" in reason) == (promoted, not promoted)
    assert decide_promotion(challenger, None, PromoteSettings(max_wer=90))[0]


@pytest.mark.parametrize("champion", [None, make_metrics([3] * 100)])
def test_model_must_not_be_worse_than_its_start(champion):
    challenger, settings = make_metrics([2] * 100), PromoteSettings()
    promoted, reason = decide_promotion(challenger, champion, settings, start=make_metrics([1] + [2] * 99))
    assert not promoted
    assert "promote.compare_start" in reason
    assert decide_promotion(challenger, champion, settings, start=challenger)[0]


def test_zero_confidence_overrides_the_comparison_with_the_champion():
    challenger, champion = make_metrics([3] * 100), make_metrics([2] * 100)
    assert "promote.confidence" in decide_promotion(challenger, champion, PromoteSettings())[1]
    assert decide_promotion(challenger, champion, PromoteSettings(confidence=0))[0]
    with pytest.raises(ValueError, match=r"must be above 0\.5"):
        PromoteSettings(confidence=0.05)


@pytest.mark.parametrize(
    ("source_langs", "expected"),
    [(["de", "de", None], True), (["de", None, None], False), (["en-GB"] * 3, False), ([None] * 3, False)],
)
def test_translation_set_has_mostly_translations(source_langs, expected):
    assert is_translation_set(pd.DataFrame({"source_lang": source_langs, "lang": "en"})) is expected
