from contextlib import nullcontext

from sonant_pipelines.stages import training_runner


def test_progress_line_reports_each_dev_wer_once_with_its_step(monkeypatch, capsys):
    monkeypatch.setattr(training_runner, "open_metric_logger", lambda *_: nullcontext(lambda point: None))
    dev_wers = {15: {"dev_wer": 80.0}, 40: {"dev_wer": 30.0}}
    with training_runner._open_progress_reporter("finetune", None) as on_progress:
        for step in range(1, 51):
            on_progress(step, 100, {"loss": 1.0} | dev_wers.get(step, {}))
    assert capsys.readouterr().err.rstrip().splitlines() == [
        "step 10 of 100, loss 1.000",
        "step 20 of 100, loss 1.000, dev WER 80.0% at step 15",
        "step 30 of 100, loss 1.000",
        "step 40 of 100, loss 1.000, dev WER 30.0%",
        "step 50 of 100, loss 1.000",
    ]
