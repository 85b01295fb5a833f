import numpy as np
import pandas as pd
import pytest

from sonant.report.charts import MAX_POINTS, build_charts
from sonant.report.training_diagnostics import diagnose_training

DECREASING = [8, 4, 2, 1]


def make_history(**columns):
    return pd.DataFrame({"step": [100, 200, 300, 400], "loss": DECREASING} | columns)


@pytest.mark.parametrize(
    ("stage", "columns", "expected"),
    [
        ("pretrain", {"loss": [1, 0.5, 0.7, 0.9], "target_std": 0.9, "prediction_std": 0.4}, "Learning"),
        ("pretrain", {"target_std": [0.9, 0.5, 0.1, 0.02], "prediction_std": 0.4}, "Collapsed"),
        ("pretrain", {"target_std": 0.9, "content_share": [0.8, None, 0.01, None]}, "Collapsed"),
        ("pretrain", {"target_std": 0.9, "probe_per": [70, None, None, 75]}, "No gain"),
        ("finetune", {"dev_cer": [100, 60, 30, 20], "dev_loss": DECREASING}, "Learning"),
        ("finetune", {"dev_cer": [40, 20, 15, 10], "dev_loss": [2, 1, 1.2, 1.5]}, "Learning"),
        ("finetune", {"dev_cer": [40, 0, 0, 0], "dev_loss": [2, 0.01, 0.02, 0.2]}, "Learning"),
        ("finetune", {"dev_cer": [None, None, None, 20]}, "Learning"),
        ("finetune", {"dev_cer": 100, "dev_blank_share": 1.0}, "Blank-only"),
        ("finetune", {"dev_cer": 120, "dev_blank_share": 0.6}, "Not learning"),
        ("finetune", {"dev_cer": [40, 20, 25, 30]}, "Overfitting"),
        ("finetune", {"dev_cer": [40, 20, 20, 20], "dev_loss": [2, 1, 1.5, 2]}, "Overfitting"),
        ("finetune", {"dev_cer": 0, "dev_loss": 0, "dev_decoder_loss": [3, 1, 2, 3]}, "Overfitting"),
        ("finetune", {"dev_cer": 0, "dev_loss": 0, "dev_decoder_loss": DECREASING}, "Learning"),
        ("selftrain", {"dev_cer": [20, 20.5, 20, 20.2]}, "No gain"),
    ],
)
def test_diagnosis_matches_metric_history(stage, columns, expected):
    assert diagnose_training(stage, make_history(**columns)).name == expected


def test_empty_history_is_skipped_and_has_no_charts():
    empty = pd.DataFrame(columns=["step", "loss"])
    assert (diagnose_training("pretrain", empty).name, list(build_charts(empty))) == ("Skipped", [])


@pytest.mark.parametrize("losses", [[0], [5, 5], [1e-9, 1e9], [-2, 3], [1, np.nan, np.inf, 2], range(5000)])
def test_chart_points_stay_within_plot_area(losses):
    [chart] = build_charts(pd.DataFrame({"step": range(len(losses)), "loss": losses, "phone_loss": np.nan}))
    [line] = chart.lines
    assert 0 < len(line.points) <= MAX_POINTS and 2 <= len(chart.y_ticks) <= 7
    assert all(0 <= coordinate <= 100 for point in line.points for coordinate in point)
