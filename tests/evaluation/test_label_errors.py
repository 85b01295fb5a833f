import numpy as np
import pandas as pd
import pytest

import tiny
from sonant.dataset.labeled import LabeledDataset
from sonant.evaluation.label_errors import compute_short_window_emissions, detect_label_errors
from sonant.inference.recognizer import Recognizer
from sonant.inference.torch_backend import compute_emissions


@pytest.fixture(scope="module")
def train(prepared):
    return tiny.load_dataset(prepared, "train")


@pytest.fixture(scope="module")
def recognizer(prepared, train):
    settings = {"steps": 150, "batch_s": 30, "learning_rate": 0.01, "validations": 1}
    trainer = tiny.make_deterministic_finetuner(prepared, tiny.make_context(), dev=train, **settings)
    trainer.fit()
    model = trainer.objective.model
    model.network.eval()
    return Recognizer(model)


def inject_label_errors(train, tokens, copies):
    """`copies` of each valid utterance, then one swapped, one truncated and one overlong transcript."""
    first, second = train.table.iloc[:2].to_dict("records")
    wrong_labels = {
        "swapped": second["text"],
        "truncated": first["text"].split()[0],
        "long": f"{first['text']} " * 30,
    }
    injected = [
        first | {"id": id, "text": text, "tokens": np.array(tokens.encode(text)), "phones": np.array([], int)}
        for id, text in wrong_labels.items()
    ]
    return LabeledDataset(train.store, pd.concat([*[train.table] * copies, pd.DataFrame(injected)]))


def test_correct_transcripts_are_not_flagged(recognizer, train):
    report = detect_label_errors(recognizer, train, with_phones=True, hours=1)
    assert (len(report.suspects), report.checked_count, report.total_count, report.skip_reason) == (
        0,
        8,
        8,
        "",
    )


def test_label_errors_are_detected_and_classified(recognizer, train):
    report = detect_label_errors(
        recognizer, inject_label_errors(train, recognizer.model.tokens, 8), with_phones=True, hours=1
    )
    reasons = dict(zip(report.suspects["id"], report.suspects["reason"], strict=True))
    assert reasons == {"swapped": "other words", "truncated": "words missing", "long": "words not said"}


def test_large_corpus_sample_includes_speaking_rate_outliers(recognizer, train):
    report = detect_label_errors(
        recognizer, inject_label_errors(train, recognizer.model.tokens, 500), True, hours=30 / 3600
    )
    assert (set(report.suspects["id"]) >= {"truncated", "long"}, report.total_count) == (True, 4003)
    assert report.checked_count < 20


def test_untrained_model_skips_detection(prepared, train):
    model = tiny.make_model(prepared)
    model.network.eval()
    report = detect_label_errors(Recognizer(model), train, with_phones=True, hours=1)
    assert report.suspects.empty and "above the limit of 60%" in report.skip_reason


@pytest.mark.parametrize("frames", [4, 30, 48, 57, 141])
def test_short_windows_cover_utterance_and_ignore_distant_frames(recognizer, train, frames):
    network, features = recognizer.model.network, train.get_features()[0][:frames]
    [(_, full)], windowed = (
        compute_emissions(network, [features]),
        compute_short_window_emissions(network, features),
    )
    changed = compute_short_window_emissions(network, np.concatenate([features[:104], features[104:][::-1]]))

    assert windowed.tokens.shape == full.tokens.shape
    assert np.exp(windowed.tokens).sum(1) == pytest.approx(1, abs=1e-4)
    assert changed.tokens[:18] == pytest.approx(windowed.tokens[:18], abs=1e-4)
