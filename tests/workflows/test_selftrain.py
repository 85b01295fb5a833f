import contextlib
import json
import shutil

import pandas as pd
import pytest

import tiny
from sonant.corpus import tables
from sonant.corpus.data_record import DataRecord
from sonant.dataset.labeled import LabeledDataset
from sonant.errors import SonantError
from sonant.evaluation.start_comparison import create_start_recognizer, score_dataset
from sonant.features.featurize import featurize as featurize_audio
from sonant.features.settings import FeatureSettings
from sonant.features.store import FeatureStore
from sonant.labeling.table import read_pseudo_labels
from sonant.lm.language_model import LanguageModel
from sonant.lm.ngrams import RESERVED_WORDS
from sonant.models.serialization import load_model, save_encoder, save_model
from sonant.training.summary import TrainingSummary
from sonant.workflows.selftrain import selftrain
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.stages import (
    evaluate,
    featurize,
    finetune,
    ingest,
    label,
    lm,
    pretrain,
    probe,
    pseudo_label,
    tune,
)
from sonant_pipelines.stages import selftrain as selftrain_stage
from sonant_pipelines.stages.scoring_models import load_start_model


def make_params(**settings):
    return Params(
        finetune={"validations": 1},
        pseudo_label={"speaking_rate_margin": 20, "confidence_quantile": 0},
        selftrain={"steps": 3, "batch_s": 12} | settings,
        tune={"method": "beam", "trials": 2, "beam": 4},
        evaluate={"audio": False, "check_transcripts_h": 0},
    )


@pytest.fixture(scope="module")
def project(enriched, tmp_path_factory):
    """`enriched` after the pseudo_label stage, with a model that has memorised its few transcripts."""
    directory = shutil.copytree(enriched, tmp_path_factory.mktemp("selftrain") / "project")
    trainer = tiny.make_deterministic_finetuner(
        enriched, tiny.make_context(), steps=100, batch_s=30, learning_rate=0.01
    )
    trainer.fit()
    save_model(trainer.objective.model, directory / layout.FINETUNED)
    save_encoder(tiny.make_encoder(), directory / layout.ENCODER)
    with contextlib.chdir(directory):
        pseudo_label.run(make_params())
    return directory


def run_selftrain(project, directory, report=lambda *step: None, **settings):
    params = make_params(**settings)
    paths = {
        "model": layout.FINETUNED,
        "encoder": layout.ENCODER,
        "audio": layout.CORPUS / tables.AUDIO_FILE,
        "features": layout.FEATURES,
        "labels": layout.LABELS,
        "lm": layout.LANGUAGE_MODEL,
        "pseudo_labels": layout.PSEUDO_LABELS,
        "cache": layout.FROZEN_OUTPUTS,
        "label_cache": layout.PSEUDO_LABEL_CACHE,
    }
    return selftrain(
        tiny.make_context(directory / "checkpoint", report, checkpoint_every_s=1e-9),
        output=directory / "model",
        settings=params.selftrain,
        seed=0,
        **{name: project / path for name, path in paths.items()},
        **{name: getattr(params, name) for name in ("finetune", "label", "pseudo_label", "tune")},
    )


def load_parameters(model_directory):
    return tiny.flatten_parameters(load_model(model_directory).network)


def test_resume_in_second_round_is_exact(project, tmp_path):
    history, reported_steps = run_selftrain(project, tmp_path / "reference", rounds=2), []

    def report(step, steps, metrics):
        reported_steps.append(step)
        if len(reported_steps) == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_selftrain(project, tmp_path / "resumed", report, rounds=2)

    assert run_selftrain(project, tmp_path / "resumed", report, rounds=2) == history
    assert reported_steps == [1, 2, 3, 4, 5, 5, 6]
    assert [metrics["step"] for metrics in history] == list(range(1, 7))


def test_labels_only_model_is_kept_and_reported_if_dev_regresses(project, tmp_path, capsys):
    run_selftrain(project, tmp_path, student="fresh", learning_rate=3)
    assert "no round improved on dev" in capsys.readouterr().err
    assert load_parameters(tmp_path / "model").equal(load_parameters(project / layout.FINETUNED))

    shutil.copytree(tmp_path / "model", project / layout.SELFTRAINED)
    with contextlib.chdir(project):
        tune.run(make_params())
        for path in layout.METRIC_HISTORIES.values():
            pd.DataFrame({"step": [], "loss": []}).to_csv(path, index=False)
        evaluate.run(make_params())
        metrics = json.loads(layout.METRICS.read_bytes())
        assert "The untranscribed audio did not change test WER" in layout.REPORT.read_text()
    assert all(rates["labels_only_wer"] == rates["wer"] for rates in metrics.values())


@pytest.mark.parametrize(
    ("settings", "directories"),
    [({"relabel": "halves"}, ["half-1", "half-2"]), ({"teacher_decay": 0.25}, ["average"])],
)
def test_second_round_is_labelled_by_other_models(project, tmp_path, settings, directories):
    run_selftrain(project, tmp_path, rounds=2, **settings)
    scratch = tmp_path / "checkpoint.files"
    assert [path.name for path in sorted(scratch.glob("round-1-*/")) if not path.suffix] == [
        f"round-1-{name}" for name in directories
    ]
    assert len(list(scratch.glob("labels/*"))) == len(directories) and (scratch / "round-2").is_dir()
    if "teacher_decay" in settings:
        expected = load_parameters(scratch / "round-1/model").lerp(
            load_parameters(project / layout.FINETUNED), 0.25
        )
        assert load_parameters(scratch / "round-1-average").allclose(expected)


def test_teacher_supplies_every_label_without_transcripts(project, tmp_path):
    """The transcripts in the manifest of the audio reach neither the labels nor the language model."""
    held_out = [{"path": project / f"{split}.jsonl", "split": split} for split in ("dev", "test")]
    params = Params.model_validate(
        make_params().model_dump(exclude_unset=True)
        | {
            "ingest": {"sources": [{"path": project / "train.jsonl", "use": "audio"}, *held_out]},
            "encoder": {"layers": 2, "width": 32, "heads": 2, "front_channels": (4, 8)},
            "pretrain": {"steps": 0},
            "pseudo_label": {"teachers": [str(project / layout.FINETUNED)], "speaking_rate_margin": 20},
        }
    )
    with contextlib.chdir(tmp_path):
        layout.SCAN.mkdir(parents=True)
        for stage in ingest, label, lm, featurize, pretrain, probe, finetune, pseudo_label:
            stage.run(params)
        assert tiny.load_dataset(tmp_path, "train").table.empty
        assert LanguageModel.load(layout.LANGUAGE_MODEL).word_lm.words == RESERVED_WORDS
        for stage in selftrain_stage, tune, evaluate:
            stage.run(params)
        accepted = read_pseudo_labels(layout.PSEUDO_LABELS).query("rejected == ''")
        assert len(accepted) and len(pd.read_csv(layout.METRIC_HISTORIES["selftrain"])) == 3
        words = LanguageModel.load(layout.MODEL / "lm").word_lm.words
        record = DataRecord.from_corpus(layout.CORPUS, with_untranscribed=True, with_text=False)
    assert len(record.audio) and not len(record.transcripts)
    assert set(words) - set(RESERVED_WORDS) == set(" ".join(accepted["text"]).split())


def test_filterbank_start_is_scored_on_the_waveforms_stored_for_a_teacher(project, tmp_path):
    """`pretrain.teacher` makes featurize store waveforms if it needs other features than `encoder.start`."""
    params = Params(encoder={"start": str(project / layout.FINETUNED)})
    scores = []
    featurize_audio(
        project / layout.CORPUS / tables.AUDIO_FILE,
        FeatureSettings(kind="waveform"),
        tmp_path / layout.FEATURES,
        tmp_path / layout.CACHE,
    )
    for directory in project, tmp_path:
        with contextlib.chdir(directory):
            train = LabeledDataset.load(FeatureStore(layout.FEATURES), project / layout.LABELS, "train")
            recognizer = create_start_recognizer(load_start_model(params, train, TrainingSummary()))
            scores.append(score_dataset(recognizer, train, params.label.text).wer)
    assert scores[1] == pytest.approx(scores[0], abs=5) and scores[0] < 50


def test_stage_writes_a_row_per_clip(project):
    table = read_pseudo_labels(project / layout.PSEUDO_LABELS)
    assert set(table["id"]) == {path.stem for path in (project / "audio").iterdir()}
    assert (table["teacher"] == "finetuned").all() and table["confidence"].between(0, 1).all()


def test_corpus_without_untranscribed_audio_is_rejected_unless_steps_are_auto(prepared, tmp_path):
    with contextlib.chdir(shutil.copytree(prepared, tmp_path / "project")):
        with pytest.raises(SonantError, match="needs untranscribed audio"):
            pseudo_label.run(make_params())
        pseudo_label.run(make_params(steps="auto"))
        assert read_pseudo_labels(layout.PSEUDO_LABELS).empty
