"""Ingest of reviewed selections, from spreadsheets and from Label Studio."""

import json
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import soundfile

from sonant.corpus.ingest import ingest
from sonant.corpus.inspection import inspect_source
from sonant.corpus.settings import IngestSettings, Source
from sonant.errors import SonantError
from sonant.evaluation.promotion_test_set import load_source_test_set, require_held_out
from sonant.labeling.selection_files import write_selection

DRAFTS = ["old text 0", "=1+1 equals two", "007", "left alone"]
SPREADSHEET = Path("round 1/transcripts.xlsx")
SOURCES = [{"path": "train.csv"}, {"path": "call.wav", "use": "audio"}]


def run_ingest(*sources):
    """Returns the audio table, with each row's `text` and `lang`."""
    ingest(IngestSettings(sources=sources), Path("corpus"), Path("splits.json"))
    texts = pd.read_parquet("corpus/text.parquet", columns=["id", "text", "lang"])
    return pd.read_parquet("corpus/audio.parquet").merge(texts, "left", "id")


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """Selects one training row and three spans of a 44.1 kHz call; returns the corpus before review."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    soundfile.write("call.wav", rng.uniform(-0.3, 0.3, 20 * 44100), 44100)
    for index in range(5):
        soundfile.write(f"{index}.wav", rng.uniform(-0.3, 0.3, 16000), 16000)
    Path("train.csv").write_text("audio,text\n" + "".join(f"{n}.wav,old text {n}\n" for n in range(5)))
    table = run_ingest(*SOURCES)
    call = table.query("source == 'call.wav'")
    clips = [
        table.query("split == 'train'").head(1),
        *(call.assign(start_s=s, duration_s=3) for s in (1, 9, 15)),
    ]
    write_selection(pd.concat(clips).assign(draft=DRAFTS, note="", lang="de"), SPREADSHEET.parent)
    return table


def edit_spreadsheet(**cells):
    workbook = openpyxl.load_workbook(SPREADSHEET)
    for coordinate, value in cells.items():
        workbook.active[coordinate] = value
    workbook.save(SPREADSHEET)


def read_reviews(path, **options):
    """Returns the accepted texts, and the kinds of the other rows."""
    report = inspect_source(Source(path=path, **options), IngestSettings())
    return [row["text"] for row in report["utterances"]], [row["kind"] for row in report["rejected"]]


def test_drafts_are_text_cells_and_not_labels(corpus):
    cells = openpyxl.load_workbook(SPREADSHEET).active["B"][1:]
    assert [(cell.value, cell.data_type, cell.number_format) for cell in cells] == [
        (d, "s", "@") for d in DRAFTS
    ]
    pd.testing.assert_frame_equal(run_ingest(*SOURCES, {"path": "round 1"}), corpus)


@pytest.mark.parametrize("position", [0, 2])
def test_reviews_replace_old_text_and_untranscribed_audio(corpus, position):
    edit_spreadsheet(B2="new text", B3="one plus one", C4="Yes ")
    table = run_ingest(*SOURCES[:position], {"path": "round 1"}, *SOURCES[position:])

    old, new = (rows.query("source == 'train.csv'") for rows in (corpus, table))
    assert new["id"].tolist() == old["id"].tolist() and new["split"].tolist() == old["split"].tolist()
    assert set(new["text"]) - set(old["text"]) == {"new text"}
    call = table[table["path"].str.endswith("call.wav")].sort_values("start_s").fillna("")
    assert call[["start_s", "duration_s", "split", "text", "lang"]].to_numpy().tolist() == [
        [1, 3, "train", "one plus one", "de"],
        [4, 5, "train", "", ""],
        [9, 3, "train", "007", "de"],
        [12, 8, "train", "", ""],
    ]


def test_reviews_keep_the_regional_language_tag(corpus):
    shutil.rmtree(SPREADSHEET.parent)
    clips = corpus.query("split == 'train'").groupby("source").head(1).sort_values("duration_s")
    write_selection(clips.assign(duration_s=1, draft="", note="", lang="pt-BR"), SPREADSHEET.parent)
    edit_spreadsheet(B2="bom dia", B3="boa tarde")
    table = run_ingest(SOURCES[0] | {"lang": "pt-BR"}, SOURCES[1], {"path": "round 1"}).dropna(subset="text")
    assert {"bom dia", "boa tarde"} < set(table["text"])
    assert set(table["lang"]) == {"pt-BR"}


def test_clips_that_were_trained_on_are_not_a_test_set(corpus):
    edit_spreadsheet(B2="new text", B3="one plus one")
    run_ingest(*SOURCES, {"path": "round 1"})
    for path, message in ("round 1", "2 of the 2 test"), ("train.csv", "4 of the 5 test"):
        with pytest.raises(SonantError, match=message):
            require_held_out(load_source_test_set(Source(path=path), IngestSettings()), Path("corpus"))


def test_clips_outlive_their_recording_and_never_leak(corpus):
    edit_spreadsheet(B3="one plus one")
    selection = {"path": shutil.move("round 1", "renamed")}
    [path] = run_ingest(SOURCES[0], selection).query("text == 'one plus one'")["path"]
    assert path.startswith("renamed/clips/")
    Path("test.csv").write_text("audio,text\ncall.wav,the whole call\n")
    assert "one plus one" not in set(run_ingest(SOURCES[0], selection, {"path": "test.csv"})["text"])


@pytest.mark.parametrize(
    ("text", "mark", "kind"),
    [
        ("half done", "no", "draft not reviewed"),
        (" Left  alone\n", False, "draft not reviewed"),
        ("left alone", "later", "unknown review mark"),
        (None, None, "selected clip without a transcript"),
        ("Err:509", None, "formula error instead of a transcript"),
    ],
)
def test_rows_that_are_not_labels(corpus, text, mark, kind):
    edit_spreadsheet(B5=text, C5=mark)
    texts, kinds = read_reviews(SPREADSHEET)
    assert (texts, kinds[3]) == ([], kind)


def test_draft_converted_to_a_number_is_not_an_edit(corpus):
    edit_spreadsheet(B4=7)
    assert read_reviews(SPREADSHEET)[0] == []


def test_reordered_csv_copy_without_other_columns(corpus):
    table = pd.read_excel(SPREADSHEET, dtype=str, engine="openpyxl").replace("007", "double o seven")[::-1]
    table[["text", "audio"]].to_csv("round 1/copy.csv", sep=";", index=False, encoding="utf-8-sig")
    assert read_reviews("round 1/copy.csv")[0] == read_reviews("round 1")[0] == ["double o seven"]

    shutil.move("round 1/copy.csv", "moved.csv")
    assert set(read_reviews("moved.csv")[1]) == {"selected clip not found"}
    table.to_csv("moved.csv", index=False)
    assert read_reviews("moved.csv")[0] == ["double o seven"]


def make_annotation(*values, name="transcription", **fields):
    result = [{"from_name": name, "to_name": "audio", "type": "textarea", "value": value} for value in values]
    return {"result": result, "was_cancelled": False, "lead_time": 4.2} | fields


def test_label_studio_export_has_only_submitted_annotations(corpus):
    tasks = json.loads(Path("round 1/tasks.json").read_text())
    drafts = [task["predictions"][0]["result"][0]["value"] for task in tasks]
    annotations = [
        [
            make_annotation({"text": [text]}, updated_at=f"2026-01-0{day}")
            for day, text in [(2, "new"), (1, "old")]
        ],
        [make_annotation(drafts[1], parent_prediction=2)],
        [make_annotation(drafts[2], was_cancelled=True)],
        [make_annotation(drafts[3], parent_prediction=4, lead_time=None)],
    ]
    export = [{"id": n, "annotations": annotations[n], **task} for n, task in enumerate(tasks)]
    for path in "export.json", "round 1/export.json":
        Path(path).write_text(json.dumps(export, indent=2))
    assert read_reviews("export.json") == (["new", DRAFTS[1]], ["task not annotated"] * 2)
    assert read_reviews("round 1")[0] == ["new", DRAFTS[1]]

    edit_spreadsheet(B2="another text")
    with pytest.raises(SonantError, match="different transcripts"):
        read_reviews("round 1")


def test_label_studio_flat_exports(corpus):
    tasks = json.loads(Path("round 1/tasks.json").read_text())
    table = pd.DataFrame(task["data"] for task in tasks).assign(
        id=range(4), transcription=["new", *DRAFTS[1:]], annotator=1, lead_time=[3.5, 2.5, None, None]
    )
    table.to_csv("export.csv", index=False)
    table.to_json("export.json", orient="records", indent=2)
    assert read_reviews("export.csv")[0] == read_reviews("export.json")[0] == ["new", DRAFTS[1]]


def test_other_label_studio_projects(corpus):
    regions = (
        {"start": 1.5, "end": 3, "text": ["first", "region"]},
        {"start": 4, "end": 6, "text": ["second"]},
    )
    tasks = [
        {"data": {"url": "/data/upload/3/0a1b2c3d-call.wav"}, "annotations": [make_annotation(*regions)]},
        {"data": {"audio": "0.wav", "text": "a draft"}, "annotations": [make_annotation({"text": ["said"]})]},
        {"data": {"audio": "1.wav", "text": "a draft"}, "annotations": []},
        {"data": {"audio": "2.wav"}, "annotations": [{"result": 5}]},
    ]
    Path("export.json").write_text(json.dumps(tasks))
    kinds = ["task not annotated", "not a Label Studio task"]
    assert read_reviews("export.json") == (["first region", "second", "said"], kinds)

    results = [make_annotation({"text": [name]}, name=name)["result"][0] for name in ("spoken", "gloss")]
    Path("export.json").write_text(
        json.dumps([{"data": {"audio": "0.wav"}, "annotations": [{"result": results}]}])
    )
    with pytest.raises(SonantError, match="text areas gloss, spoken"):
        read_reviews("export.json")
    assert read_reviews("export.json", columns={"text": "spoken"}) == (["spoken"], [])
