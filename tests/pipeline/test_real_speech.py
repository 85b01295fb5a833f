import json


def test_short_an4_run_reaches_dev_wer_below_50(new_project, shared_data):
    project = new_project("--recipe", "an4", "--data", shared_data / "an4")
    project.update_params(
        pretrain={"steps": 0}, finetune={"steps": 500, "validations": 1, "consistency_weight": 0}
    )
    project.repro("evaluate")
    metrics = json.loads((project.directory / "results/metrics.json").read_text())

    assert (metrics["test"]["utterances"], metrics["test"]["words"]) == (130, 773)
    assert metrics["dev"]["wer"] < 50
