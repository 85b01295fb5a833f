import contextlib
import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import tiny
from sonant import Recognizer
from sonant.dataset.collation import pad_features
from sonant.dataset.labels import write_label_table
from sonant.decoding.written_form import WrittenFormRestorer, is_written_form
from sonant.errors import SonantError
from sonant.labeling.clips import ClipReader
from sonant.labeling.table import SEGMENT_COLUMNS
from sonant.models.pretrained.loading import load_hub_model
from sonant.models.serialization import load_model
from sonant.objectives.finetune_settings import FinetuneSettings, SelftrainSettings
from sonant.workflows.finetune import finetune
from sonant.workflows.student import StudentTrainer
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.stages import (
    evaluate,
    featurize,
    label,
    lm,
    pretrain,
    probe,
    pseudo_label,
    selftrain,
    tune,
)
from whisper_checkpoints import write_whisper

FEATURES = np.random.default_rng(0).normal(size=(40, 160)).astype(np.float16)


@pytest.fixture(scope="module")
def project(prepared, tmp_path_factory):
    """A project directory before `finetune`, and its params."""
    directory = tmp_path_factory.mktemp("whisper")
    write_whisper(directory / "start")
    shutil.copytree(prepared / layout.CORPUS, directory / layout.CORPUS)
    params = Params(
        ingest={"sources": [{"path": prepared / "train.jsonl"}]},
        encoder={"start": str(directory / "start")},
        pretrain={"steps": 0},
        evaluate={"audio": False},
    )
    with contextlib.chdir(directory):
        for stage in label, lm, featurize, pretrain, probe:
            stage.run(params)
    return directory, params


def run_finetune(directory, labels=None, **settings):
    return finetune(
        tiny.make_context(),
        encoder=directory / layout.ENCODER,
        features=directory / layout.FEATURES,
        labels=labels or directory / layout.LABELS,
        output=directory / layout.FINETUNED,
        settings=FinetuneSettings(**{"steps": 12, "validations": 1, "learning_rate": 0.01} | settings),
        seed=0,
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *dict.fromkeys(("Yes, Ann.", "你好。", ""), True).items(),
        *dict.fromkeys(("YES, ANN.", "yes ann", "Yes Ann", "It is 3.5", "你好"), False).items(),
    ],
)
def test_written_form_detection(text, expected):
    assert is_written_form(text) == expected


def test_restoration_follows_the_model_and_keeps_the_words(project):
    model, written = load_hub_model(project[0] / "start"), "So, I saw TV?"
    prefix, decoder = model.tokens.make_prefix("en"), model.network.decoder
    ids = torch.tensor([*prefix, *model.tokens.encode(written), model.tokens.end_id])
    optimizer = torch.optim.Adam(decoder.parameters(), 0.03)
    for _ in range(50):
        hidden = decoder(ids[None, :-1], model.network.encode(*pad_features([FEATURES], ids.device))).hidden
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(decoder.compute_logits(hidden[0]), ids[1:]).backward()
        optimizer.step()

    def restore(text):
        return WrittenFormRestorer(model).restore_text(text, FEATURES, "en", prefix)

    assert restore("SO I SAW TV") == restore("so i saw tv") == written
    assert restore("so I SAW tv").startswith("So, I SAW ")
    assert restore("so; i saw tv").startswith("So; ") and restore("So. I saw tv") == "So. I saw tv"
    assert restore(too_long := " ".join(["SO"] * 200)) == too_long


@pytest.mark.parametrize("frozen_layers", [0, 1])
def test_training_changes_only_adapted_weights(project, frozen_layers):
    directory, _ = project
    history = pd.DataFrame(run_finetune(directory, frozen_layers=frozen_layers))
    assert history["loss"].iloc[-1] < 0.8 * history["loss"].iloc[0] and history["dev_wer"].notna().any()
    start, trained = (
        load_hub_model(directory / "start").network,
        load_model(directory / layout.FINETUNED).network,
    )
    changed = {name for name, x in trained.state_dict().items() if not x.equal(start.state_dict()[name])}
    layers = [*trained.encoder.blocks.layers[frozen_layers:], *trained.decoder.layers]
    linears = {
        module for layer in layers for module in layer.modules() if isinstance(module, torch.nn.Linear)
    }
    assert changed == {f"{name}.weight" for name, module in trained.named_modules() if module in linears}


def test_encoder_decoder_is_a_student(project, tmp_path):
    directory, params = project
    run_finetune(directory, steps=1)
    train, dev = (tiny.load_dataset(directory, split) for split in ("train", "dev"))
    reader = ClipReader(train.store, directory / layout.CORPUS / "audio.parquet")
    table = reader.clips[SEGMENT_COLUMNS][:2].assign(text="yes", rejected="")
    paths = directory / layout.ENCODER, directory / layout.LABELS, tmp_path
    settings = SelftrainSettings(steps=2), FinetuneSettings(validations=1), params.label
    trainer = StudentTrainer(
        tiny.make_context(), reader, train.select_subset(slice(0)), dev, *paths, *settings, seed=0
    )
    student = load_model(trainer.train_student("round-1", directory / layout.FINETUNED, table)).network
    start = load_hub_model(directory / "start").network
    assert not tiny.flatten_parameters(student).equal(tiny.flatten_parameters(start))
    assert len(trainer.history) == 2


def test_later_stages_need_no_ctc_head(project):
    directory, params = project
    history = run_finetune(directory, steps=2)
    with contextlib.chdir(directory):
        pd.DataFrame(history).to_csv(layout.METRIC_HISTORIES["finetune"], index=False)
        for stage in pseudo_label, selftrain, tune, evaluate:
            stage.run(params)
        dev = json.loads(layout.METRICS.read_bytes())["dev"]
        assert dev["wer"] <= dev["start_wer"] and layout.REPORT.exists()
        assert Recognizer.load(layout.MODEL).engine.request.preferred_language == "en"


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        ({"lang": "iba", "target_lang": "iba"}, {}, "does not write the language iba"),
        ({"target_lang": "de"}, {}, "not translations"),
        ({"written_text": "Word. " * 100}, {}, "limit of 448 tokens"),
        ({}, {"heads": {"text_layers": 1}}, r"finetune\.heads needs a CTC head"),
    ],
)
def test_unsupported_corpora_and_settings_are_rejected(project, tmp_path, columns, settings, message):
    labels = shutil.copytree(project[0] / layout.LABELS, tmp_path / "labels")
    write_label_table(pa.table(pd.read_parquet(labels / "labels.parquet").assign(**columns)), labels)
    with pytest.raises(SonantError, match=message):
        run_finetune(project[0], labels, **settings)
