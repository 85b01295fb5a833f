import numpy as np
import pytest
import torch

import tiny
from sonant.dataset.batch import WILDCARD, LabelBatch
from sonant.dataset.labeled import LabeledDataset
from sonant.errors import SonantError
from sonant.models.serialization import save_encoder
from sonant.objectives.ctc import compute_ctc_loss
from sonant.objectives.finetune_datasets import filter_ctc_feasible
from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.training.averaging import BestCheckpointAverager
from sonant.workflows.finetune import finetune
from sonant_pipelines.project import layout


def test_overfits_eight_utterances(prepared):
    train = tiny.load_dataset(prepared, "train")
    trainer = tiny.make_deterministic_finetuner(
        prepared, tiny.make_context(), dev=train, steps=150, batch_s=30, learning_rate=0.01
    )
    history = trainer.fit()
    trainer.callbacks[0].load_best_average()

    assert tiny.compute_dev_metrics(trainer)["dev_wer"] == 0
    assert history[-1]["phone_loss"] < history[0]["phone_loss"] / 4


def test_blank_only_output_is_reported(prepared, tmp_path, capsys):
    encoder = tiny.make_encoder()
    encoder.blocks.norm.weight.data.zero_()  # constant output, so blank is the optimal prediction
    save_encoder(encoder, tmp_path / "encoder")
    paths = {
        "features": prepared / layout.FEATURES,
        "labels": prepared / layout.LABELS,
        "output": tmp_path / "model",
    }
    settings = FinetuneSettings(steps=8, validations=1, learning_rate=0.1, batch_s=5)
    finetune(tiny.make_context(), encoder=tmp_path / "encoder", **paths, settings=settings, seed=0)
    assert "blank-only" in capsys.readouterr().err


def test_ctc_feasibility_counts_blanks_between_repeated_tokens(prepared, capsys):
    hello, train = np.array([2, 3, 4, 4, 5]), tiny.load_dataset(prepared, "train")
    table = train.table[:2].assign(id=["five", "six"], frames=[23, 24], tokens=[hello, hello])

    encoder, context = tiny.make_encoder(), tiny.make_context()
    feasible = filter_ctc_feasible(LabeledDataset(train.store, table), encoder, context)

    assert list(feasible.table["id"]) == ["six"]
    assert "skipped 1 of 2" in capsys.readouterr().err
    loss = compute_ctc_loss(
        torch.zeros(1, 6, 6).log_softmax(2), torch.tensor([6]), LabelBatch.collate([hello]), 0
    )
    assert 0 < loss < torch.inf
    with pytest.raises(SonantError, match="no training utterance has enough"):
        filter_ctc_feasible(LabeledDataset(train.store, table[:1]), encoder, context)


def test_wildcard_matches_any_frames_and_passes_gradcheck():
    torch.manual_seed(0)
    logits = torch.randn(1, 12, 5, dtype=torch.float64, requires_grad=True)

    def compute_loss(logits, label=(1, WILDCARD, 2)):
        return compute_ctc_loss(
            logits.log_softmax(2), torch.tensor([12]), LabelBatch.collate([np.array(label)]), 0
        )

    assert torch.autograd.gradcheck(compute_loss, logits)
    peaked = 30 * torch.eye(5)[[1, 0, 3, 4, 4, 0, 3, 0, 3, 0, 0, 2]][None]
    mismatched = compute_loss(peaked, (1, 2)).minimum(compute_loss(peaked, (2, WILDCARD, 1)))
    assert compute_loss(peaked) <= 0 < 20 < mismatched


def test_averager_averages_top_k():
    network = torch.nn.Linear(1, 1, bias=False)
    averager = BestCheckpointAverager(network, capacity=3)
    for error in 5, 2, 9, 1, 6, 7:
        network.weight.data.fill_(error)
        averager.add_if_top_k(network, (error, 0))
    averager.load_average(network, 2)
    assert (averager.weights.flatten().tolist(), network.weight.item()) == ([1, 2, 5], 1.5)
