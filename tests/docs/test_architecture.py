"""Executes the code examples in docs/architecture.md."""

import re
import shutil
from pathlib import Path

import pytest
import torch

import tiny
from sonant import Recognizer
from sonant.corpus.inspection import inspect_source
from sonant.corpus.readers import registry
from sonant.corpus.settings import IngestSettings, Source
from sonant.dataset.random_crop import RandomCropDataset
from sonant.dataset.sampler import StepSampler
from sonant.features.store import FeatureStore
from sonant.models import serialization
from sonant.models.settings import EncoderSettings
from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.objectives.pretrain_settings import PretrainSettings
from sonant.training.settings import LoopSettings
from sonant.training.trainer import Trainer
from sonant.workflows.finetune import finetune
from sonant.workflows.pretrain import pretrain
from sonant_pipelines.project import layout
from sonant_pipelines.project.scaffold import DEMO_DIRECTORY

ARCHITECTURE_PAGE = (Path(__file__).parents[2] / "docs/architecture.md").read_text("utf-8")
AUDIO_PATH = DEMO_DIRECTORY / "dev/lee-00.opus"


def exec_example(heading, **namespace):
    """Execute the section's module. Returns its namespace and its registry entry."""
    section = ARCHITECTURE_PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    module, *entry = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    exec(module, namespace)
    return namespace, eval(f"{{{''.join(entry)}}}", namespace)


def test_reader_example_yields_entries_and_rejects(tmp_path, monkeypatch):
    _, entry = exec_example("Adding a reader", CorpusFormat=registry.CorpusFormat)
    monkeypatch.setattr(registry, "FORMATS", entry | registry.FORMATS)
    for name in ("etc", "wav"):
        (tmp_path / name).mkdir()
    shutil.copy(AUDIO_PATH, tmp_path / "wav/a0001.opus")
    (tmp_path / "etc/PROMPTS").write_text("anna/mfc/a0001 GOOD MORNING\nanna/mfc/a0002 GONE\n")
    report = inspect_source(Source(path=tmp_path), IngestSettings())
    assert [(row["id"], row["speaker"], row["text"]) for row in report["utterances"]] == [
        ("anna-a0001", "anna", "GOOD MORNING")
    ]
    assert [(row["id"], row["kind"]) for row in report["rejected"]] == [("anna-a0002", "missing audio")]


def test_objective_example_reduces_loss(prepared):
    namespace, _ = exec_example("Adding an objective")
    encoder = tiny.make_encoder()
    objective = namespace["ReconstructionObjective"](encoder)
    dataset = RandomCropDataset(FeatureStore(prepared / layout.FEATURES), encoder.get_output_lengths, 2)
    settings = LoopSettings(steps=20, learning_rate=0.05)
    history = Trainer(objective, StepSampler(dataset, 6), settings, 0, tiny.make_context()).fit()
    assert history[-1]["reconstruction_loss"] == pytest.approx(history[-1]["loss"])
    assert history[-1]["loss"] < history[0]["loss"] / 2


def test_encoder_example_trains_and_transcribes(prepared, tmp_path, monkeypatch):
    namespace, entry = exec_example("Adding an encoder")
    monkeypatch.setattr(serialization, "ENCODERS", serialization.ENCODERS | entry)
    untrained = namespace["FrameStackingEncoder"](
        EncoderSettings(layers=1, width=32), namespace["FeatureSpec"]()
    )
    serialization.save_encoder(untrained, tmp_path / "start")
    common = {"features": prepared / layout.FEATURES, "seed": 0}
    pretrain(
        tiny.make_context(),
        output=tmp_path / "encoder",
        snapshots=tmp_path / "snapshots",
        encoder_settings=EncoderSettings(start=str(tmp_path / "start")),
        settings=PretrainSettings(steps=2, batch_s=6),
        **common,
    )
    finetune(
        tiny.make_context(),
        encoder=tmp_path / "encoder",
        labels=prepared / layout.LABELS,
        output=tmp_path / "model",
        settings=FinetuneSettings(steps=2, batch_s=6, validations=1),
        **common,
    )
    recognizer = Recognizer.load(tmp_path / "model")
    trained = recognizer.model.network.encoder
    assert type(trained) is type(untrained)
    assert not torch.equal(trained.projection.weight, untrained.projection.weight)
    assert isinstance(recognizer.transcribe(AUDIO_PATH).text, str)
