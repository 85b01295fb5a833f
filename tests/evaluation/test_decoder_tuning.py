import shutil

import numpy as np
import pandas as pd
import pytest

import tiny
from sonant import Recognizer
from sonant.dataset.labeled import LabeledDataset
from sonant.errors import SonantError
from sonant.evaluation import decoder_tuning
from sonant.evaluation.settings import TuneSettings
from sonant.inference.backend import UtteranceEmissions
from sonant.inference.batching import ChunkEmissions
from sonant.inference.ctc_engine import CtcEngine
from sonant.lm.language_model import LanguageModel
from sonant.models.serialization import build_model, save_model
from sonant.models.settings import HeadSettings
from sonant.scoring.error_rates import build_error_table, to_percent
from sonant.text.settings import TextSettings
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.stages import lm, tune


@pytest.fixture
def project(prepared, tmp_path, monkeypatch):
    shutil.copytree(prepared / "artifacts", tmp_path / "artifacts")
    monkeypatch.chdir(tmp_path)
    lm.run(Params())
    return tmp_path


def test_lm_vocabulary_comes_from_training_text_only(project):
    labels = pd.read_parquet(layout.LABELS / "labels.parquet")
    model = LanguageModel.load(layout.LANGUAGE_MODEL)
    train_words = set(" ".join(labels["text"][labels["split"] == "train"]).split())
    assert set(model.word_lm.words[3:]) == train_words != set(" ".join(labels["text"]).split())
    assert (model.pronunciations[3:, 0] >= 0).all()


def test_custom_arpa_replaces_lm_unless_coverage_is_low(project):
    before, text = LanguageModel.load(layout.LANGUAGE_MODEL).word_lm, lm.ARPA_PATH.read_text()
    (project / "custom.arpa").write_text(
        "\n".join(x.upper() if x[:1] == "-" else x for x in text.splitlines())
    )
    lm.run(Params(lm={"file": "custom.arpa", "order": 1}))
    after = LanguageModel.load(layout.LANGUAGE_MODEL).word_lm
    assert (after.words, after.counts) == (before.words, before.counts)
    (project / "custom.arpa").write_text("\\data\\\nngram 1=1\n\\1-grams:\n-1 ▁th\n\\end\\\n", "utf-8")
    with pytest.raises(SonantError, match="covers only 0%"):
        lm.run(Params(lm={"file": "custom.arpa"}))


@pytest.mark.parametrize(
    ("error_count", "settings", "method"),
    [
        (0, {}, "greedy"),
        (2, {}, "greedy"),
        (1, {"margin": 0}, "greedy"),
        (8, {"margin": 3}, "greedy"),
        (8, {}, "beam"),
        (0, {"method": "beam"}, "beam"),
    ],
)
def test_beam_search_is_selected_only_if_significantly_better(
    project, monkeypatch, error_count, settings, method
):
    model, dev = tiny.make_model(project), tiny.load_dataset(project, "train")

    def compute_fake_emissions(recognizer, inputs):
        """Emits the references; the first `error_count` start with a slightly more probable wrong token."""
        for index, features in enumerate(inputs):
            ids = next(
                ids
                for ids, candidate in zip(dev.table["tokens"], dev.get_features(), strict=True)
                if np.array_equal(candidate, features)
            )
            tokens = np.eye(len(model.tokens), dtype="float32")[[x for i in ids for x in (i, 0)]] + 1e-7
            tokens[0, model.tokens.unknown_id] = 1.1 if index < error_count else 1e-7
            phones = np.zeros((len(tokens), len(model.phones)))
            yield [ChunkEmissions(index, 0, UtteranceEmissions(np.log(tokens), phones, None))]

    monkeypatch.setattr(CtcEngine, "compute_chunk_emissions", compute_fake_emissions)
    strategy, trials = decoder_tuning.tune_decoder(
        model, layout.LANGUAGE_MODEL, dev, TuneSettings(**settings), TextSettings()
    )
    assert strategy.settings.method == trials["method"][trials["chosen"]].item() == method
    assert (trials["dev_wer"][0] > 0, trials["dev_wer"].min()) == (error_count > 0, 0)


@pytest.mark.parametrize("speech_frames", [None, 0])
def test_tuning_skips_silence_like_transcription(project, monkeypatch, speech_frames):
    model, dev = tiny.make_model(project), tiny.load_dataset(project, "dev")
    silence, get_features = np.full((300, 80), -16, np.float16), LabeledDataset.get_features
    monkeypatch.setattr(
        LabeledDataset,
        "get_features",
        lambda self: [np.vstack([x[:speech_frames], silence] * 2) for x in get_features(self)],
    )
    strategy, trials = decoder_tuning.tune_decoder(
        model, layout.LANGUAGE_MODEL, dev, TuneSettings(method="beam", beam=4, trials=2), TextSettings()
    )
    texts = [
        transcript.text for transcript in Recognizer(model, strategy).transcribe_features(dev.get_features())
    ]
    counts = build_error_table(dev.table["text"], texts, ()).sum()
    rate = to_percent(counts["character_errors"], counts["characters"])
    assert trials["dev_cer"][trials["chosen"]].item() == pytest.approx(rate, abs=0.01)


def test_weights_set_in_params_are_not_tuned_and_reach_the_model(project):
    save_model(tiny.make_model(project), layout.SELFTRAINED)
    fixed = {"phrase_bonus": 3.25, "word_bonus": -0.5, "lm_weight": 0.3}
    tune.run(Params(tune={"method": "beam", "trials": 6, "beam": 4, "dev_s": 3} | fixed))
    trials = pd.read_csv(layout.TUNING).query("method == 'beam'")
    assert len(trials) == 6 and set(trials["word_bonus"]) == {-0.5} and trials["prior_weight"].nunique() > 1
    assert Recognizer.load(layout.MODEL).engine.settings.model_dump(include=set(fixed)) == fixed


@pytest.mark.parametrize("method", ["auto", "rescore"])
def test_tune_stage_writes_relocatable_model_with_tuned_strategy(project, method):
    heads = HeadSettings(decoder={"layers": 1, "width": 32})
    save_model(build_model(tiny.make_encoder(), layout.LABELS, heads), layout.SELFTRAINED)
    tune.run(Params(tune={"method": method, "trials": 3, "beam": 8, "dev_s": 3}))
    trials = pd.read_csv(layout.TUNING)
    assert {"greedy", "beam", "rescore"} <= set(trials["method"]) and trials["utterances"].max() < 7

    inputs = tiny.load_dataset(project, "test").get_features()
    before = Recognizer.load(layout.MODEL).transcribe_features(inputs)
    moved = layout.MODEL.rename("moved")
    shutil.rmtree(layout.LANGUAGE_MODEL)
    recognizer = Recognizer.load(moved)
    assert recognizer.engine.settings.method == trials["method"][trials["chosen"]].item()
    assert recognizer.transcribe_features(inputs) == before
