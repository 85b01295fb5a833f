from pathlib import Path

import pandas as pd
import pytest

from sonant.corpus import text_stream
from sonant.errors import SonantError
from sonant.lm.language_model import LanguageModel
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.stages import ingest, label, lm

LINES = [
    f"Line {'abcdefghij'[i % 10] * (1 + i // 10)} of a book is long enough to be a duplicate."
    for i in range(200)
]


@pytest.fixture(autouse=True)
def _use_small_blocks(monkeypatch):
    monkeypatch.setattr("sonant.utils.text_files._BLOCK_CHARACTERS", 1000)
    monkeypatch.setattr("sonant.corpus.text_sample._PASSAGE_BYTES", 200)
    monkeypatch.setattr(text_stream, "_BLOCK_CHARACTERS", 3000)


def test_repeated_long_lines_are_skipped_and_counted(make_corpus, write_file, run_ingest, monkeypatch):
    monkeypatch.setattr(text_stream, "MAX_LISTED_REJECTS", 5)
    book = write_file("book.txt", "\r\n".join([*LINES, "Yes.", "", "* * *"] * 2))
    result = run_ingest(make_corpus(5, 5), book, write_file("copy.txt", LINES[0]))
    assert list(pd.read_parquet("out/plain_text.parquet")["text"]) == [*LINES, "Yes.", "Yes.", LINES[0]]
    assert result.rejects == {"duplicate line": 200, "empty text": 2}
    assert [result.sources[1][key] for key in ("rows", "text_lines", "left_out")] == [404, 202, 202]
    rejects = pd.read_csv("out/rejects.csv").query("reason == 'duplicate line'")
    assert list(rejects["id"]) == [f"book.txt:{number}" for number in range(204, 209)]


def test_sample_keeps_the_regional_language_tag(make_corpus, write_file, run_ingest):
    result = run_ingest(make_corpus(5, 5), {"path": write_file("book.txt", "bom dia"), "lang": "pt-BR"})
    assert result.text.loc["book.txt:1", "lang"] == "pt-BR"


def test_invalid_lines_count_towards_the_rejection_limit(make_corpus, write_file, run_ingest, monkeypatch):
    monkeypatch.setattr(text_stream, "MAX_LISTED_REJECTS", 1)
    with pytest.raises(SonantError, match=r"3 of the 10 rows of book\.txt .* not UTF-8"):
        run_ingest(make_corpus(5, 5), write_file("book.txt", b"tea\n" * 7 + b"caf\xe9\n" * 3))


def test_lm_uses_all_of_the_text_and_labels_use_a_sample(make_corpus, write_file):
    texts = write_file("book.txt", "\n".join(LINES)), write_file("notes.txt", "Dr. Fox paid $5.\n")
    sources = [{"path": path} for path in (make_corpus(5, 5), *texts)]
    params = Params(ingest={"sources": sources, "text_sample_mb": 0.003}, lm={"formatting_epochs": 0})
    for stage in ingest, label, lm:
        stage.run(params)
    labels = pd.read_parquet(layout.LABELS / "labels.parquet")
    assert (labels["phones"].map(len) > 0).equals(labels["paired"])
    sample = labels.query("source == 'book.txt'")["written_text"]
    assert 2500 < sample.str.len().sum() < 3500 and LINES.index(sample.iloc[-1]) > 170
    assert list(labels.query("source == 'notes.txt'")["text"]) == ["doctor fox paid five dollars"]
    words = set(LanguageModel.load(layout.LANGUAGE_MODEL).word_lm.words)
    assert {"dollars", *(line.split()[1] for line in LINES)} < words
    assert all(map(Path.is_file, layout.LANGUAGE_MODEL.iterdir()))
