import json
import re
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import ValidationError

from sonant.corpus.tables import PLAIN_TEXT_FILE, write_plain_text
from sonant.dataset.settings import LabelSettings
from sonant.errors import SonantError
from sonant.text.vocabulary import load_vocabulary
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.stages import label as stage


@pytest.fixture
def run_label(tmp_path, monkeypatch, capsys):
    """Return a function that runs the label stage on lines of text."""
    monkeypatch.chdir(tmp_path)
    layout.CORPUS.mkdir(parents=True)
    write_plain_text(layout.CORPUS / PLAIN_TEXT_FILE, [])

    def run_stage(train, test=(), lang="en", **settings):
        rows = [
            {"id": f"{split}-{i}", "source": "a", "split": split, "paired": True, "lang": lang, "text": text}
            | {"source_lang": None, "source_text": None}
            for split, texts in {"train": train, "test": test}.items()
            for i, text in enumerate(texts)
        ]
        pq.write_table(pa.Table.from_pylist(rows), layout.CORPUS / "text.parquet")
        stage.run(Params(label=LabelSettings(**settings)))
        rows = pq.read_table(layout.LABELS / "labels.parquet").sort_by([("split", "descending")]).to_pylist()
        tokens, phones = (load_vocabulary(layout.LABELS / name) for name in ("tokens", "phones"))
        return SimpleNamespace(
            texts=[row["text"] for row in rows],
            tokens=[tokens.decode(row["tokens"]) for row in rows],
            phones=[phones.decode(row["phones"]) for row in rows],
            summary=json.loads((layout.LABELS / "summary.json").read_bytes()),
            report=capsys.readouterr().err,
        )

    return run_stage


def test_tokens_and_phones_encode_the_same_normalized_words(run_label):
    result = run_label(["It’s $25.", "She had read 12%"])
    assert result.texts == result.tokens == ["it's twenty five dollars", "she had read twelve percent"]
    assert result.phones[1] == "SH IY HH AE D R EH D T W EH L V P ER S EH N T"


def test_case_is_folded_and_oov_characters_are_reported(run_label):
    result = run_label(["good morning"], ["GOOD MORNING", "naïve"])
    assert result.tokens[1] == "good morning"
    assert result.summary["tokens"]["uncovered_characters"] == ["a", "e", "v"]
    assert "no token covers: a e v" in result.report


def test_report_lists_guessed_pronunciations_and_lexicon_issues(run_label, tmp_path):
    (tmp_path / "lexicon.txt").write_text("sonant S OW1 N AX N T\n")
    result = run_label(["zorbling sonant blorf ♥", "the blorf", "..."], g2p={"lexicon": "lexicon.txt"})
    assert result.summary["g2p"]["shares"] == {"guess": 60.0, "lexicon": 20.0, "dictionary": 20.0}
    for fragment in (
        "blorf (2), zorbling (1)",
        "lexicon uses: AX",
        "punctuation: ♥",
        "empty labels: 1",
        "lang",
    ):
        assert fragment in result.report


def test_mandarin(run_label):
    result = run_label(["银行 有 2 个 OK"], lang="zh", tokens={"kind": "char"})
    assert result.tokens == ["银行有两个 ok"]
    assert result.phones == ["y in2 h ang2 y ou3 l iang3 g e4 OW K EY"]


def test_language_without_g2p_has_characters_as_phones(run_label):
    result = run_label(["Ẹ káàárọ̀, 25"], lang="yo")
    assert (result.tokens, result.phones) == (["ẹ káàárọ̀ 25"], [" ".join("ẹkáàárọ̀25")])
    assert "Characters stand in for phonemes for yo" in result.report
    assert "unexpanded digits" in result.report


def test_training_text_without_words_is_rejected(run_label):
    with pytest.raises(SonantError, match="no words"):
        run_label(["..."], ["hello"])


def test_g2p_letters_mode_requires_letter_tokens():
    with pytest.raises(ValidationError, match=r"phones\.letters"):
        LabelSettings(g2p={"unknown": "letters"})


def test_an4_words_and_spelled_letters_are_preserved(run_label, shared_data):
    train, test = (
        [
            re.sub(r"</?s>|\(.*\)", "", line).strip()
            for line in (shared_data / f"an4/etc/an4_{split}.transcription").read_text().splitlines()
        ]
        for split in ("train", "test")
    )
    result = run_label(train, test, phones={"word_boundaries": True, "stress": True})
    assert result.tokens == [line.lower() for line in train + test]
    assert sum(len(text.split()) for text in result.texts[len(train) :]) == 773
    articles = [
        text
        for text, phones in zip(result.texts, result.phones, strict=True)
        for word, pronunciation in zip(text.split(), phones.split(" | "), strict=True)
        if word == "a" and pronunciation != "EY1"
    ]
    assert articles == [text for text in result.texts if "and a half" in text]
