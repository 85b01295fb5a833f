import math

import pandas as pd
import pytest

from sonant.scoring.error_rates import build_error_table
from sonant.scoring.metrics import compute_set_metrics, iter_evaluation_sets

OPTIONAL_COLUMNS = dict.fromkeys(
    ["greedy", "start", "phones", "heard_phones", "target_lang", "target", "translation"]
)


def make_table(*rows):
    defaults = OPTIONAL_COLUMNS | {
        "split": "test",
        "transcribed": True,
        "reference": "a b",
        "hypothesis": "a b",
    }
    rows = pd.DataFrame([defaults | {"clip": i} | row for i, row in enumerate(rows)])
    return rows.join(build_error_table(rows["reference"], rows["hypothesis"]))


def test_greedy_and_pretrained_baselines_are_scored():
    metrics = compute_set_metrics(make_table({"greedy": "a c", "start": ""}, {"greedy": "a b", "start": "a"}))
    assert [metrics[name] for name in ("wer", "greedy_wer", "greedy_cer", "start_wer")] == [0, 25, 25, 75]
    assert not {"per", "bleu"} & metrics.keys()


def test_per_ignores_silence_boundaries_and_punctuation():
    row = {"phones": "<sil> K AE T | S . <sil>", "heard_phones": "K AH T S"}
    assert compute_set_metrics(make_table(row, {}))["per"] == 25


def test_bleu_is_per_language_and_transcripts_are_deduplicated():
    french = {
        "target_lang": "fr",
        "target": "un deux trois quatre cinq",
        "translation": "un deux trois quatre",
    }
    chinese = {"target_lang": "zh", "target": "今天天气好", "translation": "今天天气好"}
    metrics = compute_set_metrics(make_table(french | {"clip": 9}, {"clip": 9}, chinese | {"clip": 9}, {}))
    assert (metrics["words"], metrics["bleu_zh"]) == (4, 100)
    assert metrics["bleu_fr"] == pytest.approx(100 * math.exp(1 - 5 / 4), abs=0.01)
    assert metrics["bleu"] == pytest.approx(100 * math.exp(1 - 10 / 9), abs=0.01)


def test_colliding_source_names_get_distinct_keys():
    sets = dict(
        iter_evaluation_sets(
            make_table({"source": "a b"}, {"source": "a'b"}, {"source": "a b", "split": "dev"})
        )
    )
    assert {name: len(rows) for name, rows in sets.items()} == {
        "dev": 1,
        "test": 2,
        "test_a_b": 1,
        "test_a_b_": 1,
    }
