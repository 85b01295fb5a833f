"""Each family goes through the label stage, pretraining and fine-tuning, and serves as a teacher."""

import contextlib
import json
from functools import partial

import numpy as np
import pytest

import checkpoints
import tiny
import whisper_checkpoints
from sonant.models.pretrained.loading import load_pretrained
from sonant.models.serialization import load_encoder, load_model, save_encoder
from sonant.models.settings import EncoderSettings
from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.objectives.phases import TASK_DATA_KINDS
from sonant.objectives.pretrain_settings import PretrainSettings
from sonant.training.freezing import FrozenLayerCache
from sonant.workflows.finetune import finetune
from sonant.workflows.pretrain import pretrain
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.project.pretrained import resolve_encoder_settings
from sonant_pipelines.project.scaffold import DEMO_DIRECTORY
from sonant_pipelines.stages import featurize, ingest, label

NEW_HEAD = {"head": "ctc", "ctc_head": {"layers": 1, "width": 16}}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory, sources = tmp_path_factory.mktemp("families"), []
    for split, count in {"train": 4, "dev": 1, "test": 1}.items():
        rows = map(json.loads, (DEMO_DIRECTORY / f"{split}.jsonl").read_text().splitlines()[:count])
        entries = ({"audio": str(DEMO_DIRECTORY / x["audio_filepath"]), "text": x["text"][:20]} for x in rows)
        (directory / f"{split}.jsonl").write_text("\n".join(map(json.dumps, entries)))
        sources.append({"path": directory / f"{split}.jsonl", "split": split})
    params = Params(ingest={"sources": sources}, featurize={"kind": "waveform"})
    with contextlib.chdir(directory):
        ingest.run(params)
        featurize.run(params)
    return directory


def run_pretraining(directory, encoder_settings, **overrides):
    settings = {"steps": 2, "batch_s": 3, "crop_s": 1.5, "decoder": {"groups": 4}} | tiny.DATA2VEC_2
    settings = PretrainSettings(**settings | overrides)
    outputs = {"output": directory / "encoder", "snapshots": directory / "snapshots"}
    context = tiny.make_context()
    return pretrain(
        context,
        features=layout.FEATURES,
        encoder_settings=encoder_settings,
        settings=settings,
        seed=0,
        cache=directory / "teacher-cache",
        **outputs,
    )


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (partial(checkpoints.write_parakeet, subsampling_conv_channels=32), {}),
        (checkpoints.write_w2v_bert, {}),
        (partial(checkpoints.write_w2v_bert, add_adapter=True), {}),
        (checkpoints.write_whisper_encoder, NEW_HEAD),
    ],
    ids=["parakeet", "w2v-bert", "w2v-bert-adapter", "whisper-ctc"],
)
def test_family_trains_on_cached_layers_and_keeps_its_start_record(
    project, tmp_path, monkeypatch, write, options
):
    monkeypatch.chdir(project)
    write(tmp_path / "start")
    params = Params(encoder={"start": str(tmp_path / "start"), **options})
    label.run(params)
    run_pretraining(tmp_path, resolve_encoder_settings(params))
    frozen_count = len(load_encoder(tmp_path / "encoder").blocks.layers) - 1
    history = finetune(
        tiny.make_context(),
        encoder=tmp_path / "encoder",
        features=layout.FEATURES,
        labels=layout.LABELS,
        output=tmp_path / "model",
        settings=FinetuneSettings(steps=6, batch_s=30, validations=1, frozen_layers=frozen_count),
        seed=0,
        cache=tmp_path / "cache",
    )
    assert any((tmp_path / "cache").iterdir())
    assert history[-1]["loss"] < history[0]["loss"]
    assert load_model(tmp_path / "model").network.encoder.start.name == "start"


def write_sonant_whisper(directory):
    whisper_checkpoints.write_whisper(directory / "hub")
    save_encoder(load_pretrained(directory / "hub")[0], directory)


CHECKPOINT_WRITERS = {
    "wav2vec2": checkpoints.write_checkpoint,
    "parakeet": partial(checkpoints.write_parakeet, subsampling_conv_channels=32),
    "w2v-bert-adapter": partial(checkpoints.write_w2v_bert, add_adapter=True),
    "whisper": whisper_checkpoints.write_whisper,
    "sonant-whisper": write_sonant_whisper,
    "sonant-fbank": lambda directory: save_encoder(tiny.make_encoder(), directory),
}


@pytest.mark.parametrize(
    ("family", "options", "skip_masked", "pretrained_count"),
    [
        ("whisper", {}, True, 2),
        ("whisper", {}, False, 2),
        ("whisper", NEW_HEAD, False, 2),
        ("w2v-bert-adapter", {}, False, 3),
    ],
)
def test_continued_data2vec_updates_exactly_the_unfrozen_backbone_layers(
    project, tmp_path, monkeypatch, family, options, skip_masked, pretrained_count
):
    monkeypatch.chdir(project)
    CHECKPOINT_WRITERS[family](tmp_path / "start")
    settings = EncoderSettings(start=str(tmp_path / "start"), **options)
    run_pretraining(tmp_path, settings, skip_masked=skip_masked, frozen_layers=1, snapshots=1)
    before, after = (load_encoder(tmp_path / name).state_dict() for name in ("snapshots/step-0", "encoder"))
    changed = {".".join(name.split(".")[:3]) for name in before if not before[name].equal(after[name])}
    assert changed == {f"blocks.layers.{index}" for index in range(1, pretrained_count)}


@pytest.mark.parametrize("family", CHECKPOINT_WRITERS)
def test_each_family_teaches_the_small_encoder_from_cached_targets(project, tmp_path, monkeypatch, family):
    monkeypatch.chdir(project)
    CHECKPOINT_WRITERS[family](tmp_path / "teacher")
    teacher = {"teacher": str(tmp_path / "teacher"), "target_layers": 2, "snapshots": 0, "skip_masked": False}
    student = tiny.make_encoder().settings
    history = run_pretraining(tmp_path, student, steps=8, learning_rate=0.02, masks=1, **teacher)
    assert np.mean([metrics["loss"] for metrics in history[-3:]]) < 0.97 * history[0]["loss"]

    monkeypatch.delattr(FrozenLayerCache, "compute_outputs")
    assert run_pretraining(tmp_path, student, augment={}, **teacher)[-1]["target_std"] > 0.5


def test_speech_text_tasks_train_on_cached_layers(project, tmp_path, monkeypatch):
    monkeypatch.chdir(project)
    checkpoints.write_whisper_encoder(tmp_path / "start")
    encoder = {"start": str(tmp_path / "start"), "head": "ctc", "ctc_head": {"layers": 2, "width": 16}}
    monkeypatch.setattr("sonant.objectives.finetune_datasets.CROP_S", 1)
    label.run(Params(encoder=encoder))
    run_pretraining(tmp_path, EncoderSettings(**encoder), steps=0)
    tasks = {name: {} for name in TASK_DATA_KINDS if name != "text_from_phonemes"}
    history = finetune(
        tiny.make_context(),
        encoder=tmp_path / "encoder",
        features=layout.FEATURES,
        labels=layout.LABELS,
        output=tmp_path / "model",
        settings=FinetuneSettings(
            steps=3, validations=1, frozen_layers="auto", heads=tiny.JOINT_HEADS, phases=[{"tasks": tasks}]
        ),
        seed=0,
        cache=tmp_path / "cache",
    )
    assert all(history[-1][f"{name}_loss"] > 0 for name in ("masked_speech", "code", "distillation"))
    assert len(list((tmp_path / "cache").glob("*/*.npy"))) == 5  # train and dev, with no entry for a crop
