import contextlib
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch

import checkpoints
import tiny
from sonant.errors import SonantError
from sonant.evaluation.start_comparison import can_transcribe
from sonant.features.store import FeatureStore
from sonant.inference.recognizer import Recognizer
from sonant.models.pretrained.loading import (
    initialize_encoder,
    load_hub_model,
    load_pretrained,
    load_pretrained_model,
    match_feature_spec,
    transfer_head_weights,
)
from sonant.models.pretrained.requirements import resolve_feature_settings, resolve_vocabulary
from sonant.models.serialization import build_model, load_model, save_encoder, save_model
from sonant.models.settings import EncoderSettings
from sonant.models.wav2vec2.config import Wav2Vec2EncoderConfig
from sonant.models.wav2vec2.encoder import Wav2Vec2Encoder
from sonant.objectives.finetune_datasets import FinetuneDatasets
from sonant.objectives.finetune_settings import FinetuneSettings
from sonant.objectives.pretrain_settings import PretrainSettings
from sonant.text.settings import TokenSettings
from sonant.training.averaging import BestCheckpointAverager
from sonant.training.freezing import FrozenLayerCache
from sonant.training.summary import TrainingSummary
from sonant.workflows import adaptation
from sonant.workflows.adaptation_presets import PRESETS, AdaptationPreset
from sonant.workflows.finetune import finetune
from sonant.workflows.pretrain import pretrain
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.project.pretrained import fingerprint_pretrained
from sonant_pipelines.stages import evaluate, featurize, ingest, label, lm, tune

CPU = torch.device("cpu")
TONES = {"a": 300, "b": 900, "c": 2000}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Short 8 kHz tones, labelled and featurized for the hub checkpoint in `start`."""
    directory, rng, sources = tmp_path_factory.mktemp("adapting"), np.random.default_rng(0), []
    checkpoints.write_checkpoint(directory / "start", "wavlm")
    for split, count in {"train": 24, "dev": 6, "test": 2}.items():
        lines = []
        for index in range(count):
            text, samples = "abc"[index % 3], 850 + 100 * index + len(split)
            tone = np.sin(2 * np.pi * TONES[text] * np.arange(samples) / 8000) * np.linspace(0.5, 0, samples)
            soundfile.write(directory / f"{split}{index}.wav", tone + rng.normal(0, 0.05, samples), 8000)
            lines.append(json.dumps({"audio_filepath": f"{split}{index}.wav", "text": text}))
        (directory / f"{split}.jsonl").write_text("\n".join(lines))
        sources.append({"path": directory / f"{split}.jsonl", "split": split})
    params = Params(ingest={"sources": sources}, encoder={"start": str(directory / "start")})
    with contextlib.chdir(directory):
        for stage in ingest, label, featurize:
            stage.run(params)
    return directory


def run_adaptation(
    project, start, directory, pretraining=None, report=lambda *step: None, dropout=0.1, **settings
):
    context = tiny.make_context(directory / "run.safetensors", report, checkpoint_every_s=1e-9)
    shared = {"features": project / layout.FEATURES, "seed": 0}
    pretraining = PretrainSettings(**pretraining or {"steps": 0})
    config = EncoderSettings(start=str(start), dropout=dropout)
    paths = {"output": directory / "encoder", "snapshots": directory / "snapshots"}
    pretrain(
        tiny.make_context(directory / "first.safetensors"),
        encoder_settings=config,
        settings=pretraining,
        **paths,
        **shared,
    )
    defaults = {"steps": 6, "batch_s": 2, "validations": 1, "optimizer": "adamw", "phone_weight": 0}
    finetune(
        context,
        encoder=directory / "encoder",
        labels=project / layout.LABELS,
        output=directory / "model",
        settings=FinetuneSettings(**defaults | {"augment": tiny.NO_AUGMENTATION} | settings),
        start=str(start),
        cache=directory / "frozen",
        **shared,
    )
    return load_model(directory / "model")


@pytest.fixture(scope="module")
def adapted_directory(project):
    """The directory of a model fine-tuned on the tones."""
    run_adaptation(
        project,
        project / "start",
        project / "first",
        dropout=0,
        steps=60,
        frozen_layers=1,
        learning_rate=0.01,
    )
    return project / "first" / "model"


def get_changed_weights(after, before):
    original = before.state_dict()
    return {name for name, tensor in after.state_dict().items() if not tensor.equal(original[name])}


def test_features_and_tokens_default_to_pretrained_checkpoint(project):
    assert FeatureStore(project / layout.FEATURES).spec.kind == "waveform"
    model = build_model(load_pretrained(project / "start")[0], project / layout.LABELS)
    assert model.tokens.pieces == load_hub_model(project / "start").tokens.pieces


def test_top_layers_alone_fit_short_8_khz_utterances(project, adapted_directory):
    model, dev = load_model(adapted_directory), tiny.load_dataset(project, "dev")
    transcripts = Recognizer(model).transcribe_features(dev.get_features())
    assert [transcript.text for transcript in transcripts] == list(dev.table["text"])
    trained = get_changed_weights(model.network.encoder, load_pretrained(project / "start")[0])
    assert {name[: len("blocks.layers.1")] for name in trained} == {"blocks.layers.1", "blocks.layers.2"}
    assert TrainingSummary.load(adapted_directory).frozen_layers == 1


@pytest.mark.parametrize("frozen_layers", [0, 1])
def test_lora_is_merged_as_low_rank_update_of_unfrozen_linear_layers(project, tmp_path, frozen_layers):
    model = run_adaptation(project, project / "start", tmp_path, frozen_layers=frozen_layers, lora_rank=2)
    before, after = load_pretrained(project / "start")[0], model.network.encoder
    changed = get_changed_weights(after, before)
    assert {name.split(".")[2] for name in changed} == set("012"[frozen_layers:])
    for name in changed:
        update = after.get_parameter(name) - before.get_parameter(name)
        assert 0 < torch.linalg.matrix_rank(update, rtol=1e-3) <= 2


def test_training_caches_each_utterance_once_and_announces_duration(project, tmp_path, capsys):
    run_adaptation(project, project / "start", tmp_path, frozen_layers=1, steps=2)
    for checkpoint in tmp_path.glob("run.*"):
        checkpoint.unlink()
    run_adaptation(project, project / "start", tmp_path, frozen_layers=2, augment={})
    [directory] = (tmp_path / "frozen").iterdir()
    assert len(list(directory.iterdir())) == 24 + 6
    assert "expected to take about" in capsys.readouterr().err


def run_scoring_stages(project, trained, directory, **sections):
    """Run lm, tune and evaluate in `directory` on the model `trained`, and return the metrics."""
    shutil.copytree(project / "artifacts", directory / "artifacts")
    shutil.copytree(trained, directory / layout.SELFTRAINED)
    (directory / "results").mkdir()
    params = Params(tune={"trials": 2, "beam": 4}, **sections)
    with contextlib.chdir(directory):
        for file in layout.METRIC_HISTORIES.values():
            file.write_text("step,loss\n")
        for stage in lm, tune, evaluate:
            stage.run(params)
        return json.loads(layout.METRICS.read_text())


def test_start_is_kept_and_reported_if_training_is_worse_on_dev(project, adapted_directory, tmp_path, capsys):
    run_adaptation(project, adapted_directory, tmp_path, steps=1, learning_rate=3, frozen_layers=1)
    metrics = run_scoring_stages(
        project, tmp_path / "model", tmp_path, encoder={"start": str(adapted_directory)}
    )
    assert not get_changed_weights(
        load_model(tmp_path / layout.MODEL).network, load_model(adapted_directory).network
    )
    assert metrics["dev"]["wer"] == metrics["dev"]["start_wer"] == 0
    assert "the start 0.00% as published" in capsys.readouterr().err
    report = (tmp_path / layout.REPORT).read_text()
    assert "training was discarded" in report and "trained on" not in report
    assert "evaluation report" in report and "Sonant report" not in report


def test_result_and_start_share_the_cache_and_are_compared(
    project, adapted_directory, tmp_path, capsys, monkeypatch
):
    computed, compute_outputs = [], FrozenLayerCache.compute_outputs
    monkeypatch.setattr(
        FrozenLayerCache,
        "compute_outputs",
        lambda self, batch: computed.extend(batch) or compute_outputs(self, batch),
    )
    monkeypatch.setattr("sonant.evaluation.label_errors._MEMORIZATION_CER", 0)  # no recheck in short windows
    shutil.copytree(adapted_directory.with_name("frozen"), tmp_path / layout.FROZEN_OUTPUTS)
    sections = {
        "encoder": {"start": str(project / "start")},
        "evaluate": {"general_test": {"path": project / "test.jsonl"}},
    }
    metrics = run_scoring_stages(project, adapted_directory, tmp_path, **sections)
    # Training cached train and dev. The timing and its warm-up bypass the cache.
    assert len(computed) == 2 + (6 + 2) + 1
    dev, output = metrics["dev"], capsys.readouterr()
    assert dev["wer_change"] == -dev["start_wer"] < 0 and dev["wer_change_low"] <= dev["wer_change_high"] < 0
    assert f"the start {dev['start_wer']:.2f}%" in output.err
    assert output.out.startswith(f"dev:  start {dev['start_wer']:.2f}%, result 0.00%")
    assert metrics["general"]["start_wer"] == metrics["test"]["start_wer"]
    report = (tmp_path / layout.REPORT).read_text()
    assert "paired 95% interval" in report and "general-domain" in report and "trained on" in report


def test_start_cannot_transcribe_another_alphabet(project):
    model, dev = load_hub_model(project / "start"), tiny.load_dataset(project, "dev")
    assert can_transcribe(model, dev)
    assert not can_transcribe(model, replace(dev, table=dev.table.assign(text="да нет ok")))


def test_scan_loads_an_unchanged_start_once(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    params = Params(encoder={"start": str(project / "start")})
    first = fingerprint_pretrained(params)
    monkeypatch.delattr("sonant.models.pretrained.loading.load_pretrained")
    assert fingerprint_pretrained(params) == first and first["tune"] == first["finetune"]


def test_cached_training_matches_uncached_training(project, tmp_path, monkeypatch):
    options = {"dropout": 0, "frozen_layers": 1, "steps": 3, "learning_rate": 1e-3}
    cached = run_adaptation(project, project / "start", tmp_path / "cached", **options)
    monkeypatch.setattr(adaptation, "_needs_lower_layers", lambda *arguments: True)
    uncached = run_adaptation(project, project / "start", tmp_path / "uncached", **options)
    assert not (tmp_path / "uncached" / "frozen").exists()
    torch.testing.assert_close(
        cached.network.token_head.weight, uncached.network.token_head.weight, atol=1e-4, rtol=0
    )


def test_resume_reuses_frozen_layer_cache(project, tmp_path, monkeypatch):
    def interrupt(step, *_):
        if step == 4:
            raise KeyboardInterrupt

    reference = run_adaptation(project, project / "start", tmp_path / "whole", frozen_layers=2)
    with pytest.raises(KeyboardInterrupt):
        run_adaptation(project, project / "start", tmp_path, report=interrupt, frozen_layers=2)
    monkeypatch.delattr(FrozenLayerCache, "compute_outputs")
    assert not get_changed_weights(
        run_adaptation(project, project / "start", tmp_path, frozen_layers=2).network, reference.network
    )


@pytest.mark.parametrize(
    ("config", "device", "new_head", "frozen"),
    [
        ({}, "cpu", False, 8),
        ({}, "cpu", True, 4),
        ({}, "cuda", False, 0),
        ({"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 4096}, "cpu", False, 22),
        ({"hidden_size": 192, "intermediate_size": 768}, "cpu", False, 0),
    ],
)
def test_auto_frozen_layers_depend_on_encoder_size_and_device(config, device, new_head, frozen):
    encoder = Wav2Vec2Encoder(Wav2Vec2EncoderConfig(model_type="hubert", **config))
    context = replace(tiny.make_context(), device=torch.device(device))
    settings = FinetuneSettings(frozen_layers="auto")
    assert adaptation.freeze_lower_layers(encoder, settings, context, new_head) == frozen
    assert sum(not layer.qkv.weight.requires_grad for layer in encoder.blocks.layers) == frozen
    assert not any(p.requires_grad for p in encoder.convolutions.parameters())


@pytest.mark.parametrize(("new_head", "audio_scale", "lr_scale"), [(False, 1, 1), (True, 3, 10)])
def test_auto_steps_scale_with_corpus_size_and_new_head(
    project, tmp_path, monkeypatch, new_head, audio_scale, lr_scale
):
    monkeypatch.setitem(PRESETS, "hub", AdaptationPreset(cpu_parameter_budget=1))
    network, train = load_hub_model(project / "start").network, tiny.load_dataset(project, "train")
    settings, context = FinetuneSettings(frozen_layers="auto", batch_s=4), tiny.make_context(tmp_path / "run")
    with adaptation.prepare_finetuning(
        network, FinetuneDatasets(train), train, settings, context, new_head
    ) as (_, _, resolved):
        assert len(network.encoder.blocks.layers) == 1
    hours = train.table["frames"].sum() / 360_000
    assert resolved.steps * 4 == pytest.approx(audio_scale * 10_000 * hours**0.5, abs=4)
    assert (resolved.head_rate_scale, len(network.encoder.blocks.layers)) == (lr_scale, 3)


def test_family_defaults_fill_only_unset_keys(project, tmp_path, monkeypatch):
    monkeypatch.setitem(PRESETS, "hub", PRESETS["parakeet"])
    monkeypatch.setattr(adaptation, "MIN_VALIDATION_S", 0)
    network, train = load_hub_model(project / "start").network, tiny.load_dataset(project, "train")
    settings = FinetuneSettings(
        family_defaults=True, frozen_layers=2, steps=4, batch_s=1, augment={"time_mask_s": 0.5}
    )
    with adaptation.prepare_finetuning(
        network, FinetuneDatasets(train), train, settings, tiny.make_context(tmp_path / "run"), False
    ) as (_, dev, resolved):
        assert (resolved.optimizer, resolved.learning_rate, resolved.batch_s) == ("adamw", 1e-4, 1)
        assert (resolved.augment.time_mask_s, resolved.augment.time_masks_per_s) == (0.5, 0.2)
        assert 0 < len(dev) < len(train) / 2


def test_averager_stores_only_trainable_parameters():
    encoder = tiny.make_encoder()
    encoder.freeze_layers(1)
    trainable_count = len(tiny.flatten_parameters(encoder.blocks.layers[1]))
    assert BestCheckpointAverager(encoder, 2).weights.shape == (2, trainable_count)


def test_new_vocabulary_inherits_head_weights_of_shared_tokens(project, tmp_path):
    tokens = resolve_vocabulary(str(project / "start"), ["да z"], TokenSettings())
    assert tokens.pieces == ("<blank>", "<unk>", "▁", "z", "а", "д")
    for name in "tokens", "phones":
        tokens.save(tmp_path / name)
    encoder, heads = load_pretrained(project / "start")
    model = build_model(encoder, tmp_path)
    assert transfer_head_weights(model, heads) == [0, 1, 2, 3]
    assert model.network.token_head.weight[:4].equal(heads.weights["token_head.weight"][[0, 1, 2, 28]])


def test_explicit_token_settings_override_pretrained_vocabulary(project):
    tokens = resolve_vocabulary(str(project / "start"), ["ab ba"], TokenSettings(kind="word"))
    assert tokens.spec.kind == "word"


def test_sonant_checkpoint_provides_config_features_and_heads(prepared, project, tmp_path):
    pretrained, start = tiny.make_model(prepared), str(tmp_path / "model")
    save_model(pretrained, tmp_path / "model")
    requested = Params(featurize={"kind": "waveform", "bins": 40}).featurize
    assert resolve_feature_settings(start, requested).spec.bins == 80
    texts = tiny.load_dataset(prepared, "train").table["text"][:2]
    tokens = resolve_vocabulary(start, texts, TokenSettings(kind="bpe", size=300))
    assert tokens.pieces == pretrained.tokens.pieces

    encoder, heads = initialize_encoder(
        EncoderSettings(start=start), FeatureStore(prepared / layout.FEATURES)
    )
    save_encoder(encoder, tmp_path / "encoder", heads)
    encoder, heads = load_pretrained(tmp_path / "encoder")
    model = build_model(encoder, prepared / layout.LABELS)
    transfer_head_weights(model, heads)
    assert not get_changed_weights(model.network, pretrained.network)
    assert load_pretrained_model(start) and not load_pretrained_model(tmp_path / "encoder")
    converted, _ = initialize_encoder(EncoderSettings(start=start), FeatureStore(project / layout.FEATURES))
    assert converted.spec.kind == "waveform" and not get_changed_weights(converted, encoder)
    with pytest.raises(SonantError, match="expects fbank features of 80 bins"):
        match_feature_spec(encoder, encoder.spec.model_copy(update={"bins": 40}), start)


def test_checkpoint_is_fingerprinted_by_content_and_rejected_inside_outputs(project, tmp_path, monkeypatch):
    def compute_fingerprint(start):
        return fingerprint_pretrained(Params(encoder={"start": start}))

    monkeypatch.chdir(tmp_path)
    shutil.copytree(project / "start", "copy")
    before = compute_fingerprint("copy")
    assert before == compute_fingerprint(str(project / "start"))
    checkpoints.write_checkpoint(tmp_path / "copy", "hubert")
    assert compute_fingerprint("copy")["pretrain"] != before["pretrain"]
    assert compute_fingerprint("copy")["featurize"] == before["featurize"]

    shutil.copytree("copy", layout.MODEL)
    (tmp_path / "link").symlink_to(layout.MODEL)
    for start in "artifacts/model", "link":
        with pytest.raises(SonantError, match="Copy that directory elsewhere"):
            compute_fingerprint(start)
