"""Speech translation corpora, from manifests to labels."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sonant.dataset.labels import write_labels
from sonant.dataset.settings import LabelSettings
from sonant.text.vocabulary import load_vocabulary

WORDS = {"en": "The cat", "de": "Die Katze", "fr": "Le chat"}


@pytest.fixture
def write_manifest(write_audio, write_file):
    """Writes a fairseq manifest with a row per recording and target language, omitting None columns."""

    def write_manifest(name, langs, indices=range(12), **overrides):
        rows = []
        for index in indices:
            if not (file := Path(f"clips/{index}.wav")).exists():
                write_audio(file, 0.5)
            for lang in langs:
                row = {"id": f"u{index}", "audio": str(file.absolute()), "speaker": f"s{index}"}
                row |= {"src_text": WORDS["en"], "src_lang": "en", "tgt_text": WORDS[lang], "tgt_lang": lang}
                rows.append({key: value for key, value in (row | overrides).items() if value is not None})
        return write_file(name, pd.DataFrame(rows).to_csv(sep="\t", index=False))

    return write_manifest


def build_labels(**settings):
    write_labels(Path("out/text.parquet"), Path("labels"), LabelSettings(**settings))
    return pd.read_parquet("labels/labels.parquet").set_index("id")


def test_source_and_target_text_have_separate_vocabularies(write_manifest, run_ingest):
    run_ingest(write_manifest("all.tsv", ["de", "en", "fr"]))
    table = build_labels(tokens={"kind": "char"}, targets={"kind": "word"})
    tokens, targets = load_vocabulary("labels/tokens"), load_vocabulary("labels/targets")
    rows = table.loc[["u3", "u3-en", "u3-fr"]]
    assert set(rows["lang"]) == {"en"} and list(rows["target_lang"]) == ["de", "en", "fr"]
    assert set(rows["text"]) == set(map(tokens.decode, rows["tokens"])) == {"the cat"}
    assert set(map(load_vocabulary("labels/phones").decode, rows["phones"])) == {"DH AH K AE T"}
    assert list(map(targets.decode, rows["target_tokens"])) == ["die katze", "the cat", "le chat"]
    assert "z" not in tokens.pieces and table["transcribed"].all()


@pytest.mark.parametrize("ids", [{}, {"id": None}])
@pytest.mark.parametrize("layout", ["one manifest", "one directory", "two sources"])
def test_translations_of_recording_have_one_split_and_are_stored_once(
    write_manifest, run_ingest, layout, ids
):
    if layout == "one manifest":
        result = run_ingest(write_manifest("all.tsv", ["de", "fr"], **ids))
    else:  # only one manifest has speakers, so the two are grouped differently
        parts = (
            write_manifest("st/de.tsv", ["de"], **ids),
            write_manifest("st/fr.tsv", ["fr"], speaker=None, **ids),
        )
        result = run_ingest("st") if layout == "one directory" else run_ingest(*parts)
    assert len(result.text) == 24 and not result.rejects
    assert result.audio.groupby("path")["split"].nunique().max() == 1
    assert len(result.store.index.drop_duplicates(["shard", "first_frame"])) == 12
    first, second = result.audio.index[result.audio["path"].str.endswith("/3.wav")]
    assert np.array_equal(result.get_features(first), result.get_features(second))


def test_repeated_target_language_is_duplicate(write_manifest, run_ingest):
    result = run_ingest(write_manifest("all.tsv", ["de", "fr", "fr"]), max_rejected_share=1)
    assert result.rejects == {"duplicate id": 12}


def test_held_out_audio_and_text_are_excluded_in_every_language(write_manifest, write_file, run_ingest):
    held_out = write_manifest("dev.tsv", ["de"], [20]), write_manifest("test.tsv", ["de"], range(2))
    result = run_ingest(
        write_manifest("train.tsv", ["fr"]), *held_out, write_file("lines.txt", "the cat.\nthe dog\n")
    )
    assert result.rejects == {"same audio as in test": 2, "same text as in test": 1}
    assert run_ingest(write_manifest("all.tsv", ["fr"]), *held_out).splits["u0"] == "test"


@pytest.mark.parametrize("source_text", [None, "▁DH AH0 ▁K AE1 T"])
def test_translation_without_transcript_has_no_ctc_label(write_manifest, run_ingest, source_text):
    path = write_manifest("all.tsv", ["de"], src_text=source_text, src_lang=None, tgt_lang=None)
    run_ingest({"path": path, "lang": "de", "source_lang": "en"})
    row = build_labels().loc["u3"]
    assert (row["transcribed"], row["lang"], row["text"], row["target_text"]) == (
        False,
        "en",
        "",
        "die katze",
    )
    assert len(row["tokens"]) == len(row["phones"]) == 0 < len(row["target_tokens"])


@pytest.mark.parametrize(
    ("lang", "overrides"),
    [
        ("en", {}),
        ("en", {"src_text": "▁DH AH0 ▁K AE1 T", "src_lang": None}),
        ("en", {"src_text": "something else", "src_lang": "en-GB", "tgt_lang": "eng"}),
        ("de", {"src_text": None, "src_lang": "de", "tgt_lang": None}),
    ],
)
def test_transcript_is_its_own_target(write_manifest, run_ingest, lang, overrides):
    Path("labels/targets").mkdir(parents=True)
    assert not run_ingest(write_manifest("all.tsv", [lang], **overrides)).notes
    row = build_labels().loc["u3"]
    assert row["text"] == row["target_text"] == WORDS[lang].lower() and row["lang"].startswith(lang)
    assert np.array_equal(row["tokens"], row["target_tokens"]) and not Path("labels/targets").exists()


def test_source_text_without_language_warns(write_manifest, run_ingest):
    assert (
        "set the source's `source_lang`"
        in run_ingest(write_manifest("all.tsv", ["de"], src_lang=None)).notes[0]
    )
