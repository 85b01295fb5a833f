"""A column that could change the meaning of a row is used, or raises an error that names it."""

import datetime
import json
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import ValidationError

from sonant.corpus.readers.registry import read_source, resolve_format
from sonant.corpus.settings import Source
from sonant.errors import SonantError
from sonant.features.extraction import load_features
from sonant.features.settings import FeatureSpec
from sonant.report.breakdowns import group_by_metadata
from sonant_pipelines.project.fingerprints import hash_paths


@pytest.fixture(autouse=True)
def call_samples(write_audio):
    return write_audio("call.wav", 4, sample_rate=8000, channels=2)


def write_manifest(columns, suffix="csv"):
    """Writes two rows for call.wav, with the additional `columns`."""
    table, path = (
        pd.DataFrame({"audio": "call.wav", "text": ["one", "two"]} | columns),
        Path(f"list.{suffix}"),
    )
    if suffix == "jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        getattr(table, "to_excel" if suffix == "xlsx" else f"to_{suffix}")(path, index=False)
    return path


def read_entries(path, **options):
    source = Source(path=path, **options)
    return list(read_source(source, resolve_format(source)))


def read_spans(path, **options):
    return [(entry.start_s, entry.end_s) for entry in read_entries(path, **options)]


SPANS = [(0, 1.5), (2, 4)]
TIMES = {"start": [0, 2], "end": [1.5, 4]}


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "xlsx"])
@pytest.mark.parametrize(
    "columns",
    [
        {"start_ms": [0, 2000], "end_ms": [1500, 4000]},
        {"Start Time (ms)": ["0", "2,000"], "End Time (ms)": ["1,500", "4,000"]},
        {"offsetMs": [0, 2000], "durationMs": [1500, 2000]},
        {"start_sample": [0, 16_000], "end_sample": [12_000, 32_000]},
        {"begin_sample": [0, 32_000], "num_samples": [24_000, 32_000], "sample_rate": 16_000},
        {"frame_offset": [0, 16_000], "num_frames": [12_000, 16_000]},
        {"segment_start": ["00:00:00,000", "0:02"], "segment_end": ["00:00:01,500", "4s"]},
        {"onset": [0, 2], "offset": [1.5, 4]},
        {"start_sec": [0, 2], "start_ms": [0, 2000], "stop_seconds": [1.5, 4]},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_time_columns_give_segments(columns, suffix):
    assert read_spans(write_manifest(columns, suffix)) == SPANS


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_nested_times_are_read_and_time_pairs_raise(suffix):
    audio = [{"path": "call.wav", "start": start, "end": end} for start, end in SPANS]
    assert read_spans(write_manifest({"audio": audio}, suffix)) == SPANS
    with pytest.raises(SonantError, match=r"'timestamp'.*time range"):
        read_entries(write_manifest({"timestamp": [[0, 1.5], [2, 4]]}, suffix))


def test_frames_require_time_unit():
    path = write_manifest({"start_frame": [0, 200], "end_frame": [150, 400]})
    with pytest.raises(SonantError, match=r"'start_frame' counts frames.*time_unit"):
        read_entries(path)
    assert read_spans(path, time_unit=0.01) == SPANS


def test_shared_audio_without_times_names_unread_columns(inspect_corpus):
    path = write_manifest({"debut": [0, 2], "fin": [1.5, 4], "room": "7"})
    with pytest.raises(SonantError, match=r"different transcripts.*unread columns debut, fin\."):
        inspect_corpus(path)
    assert len(inspect_corpus(path, columns={"start": "debut", "end": "fin"}).kept) == 2
    report = inspect_corpus(path, metadata=["debut", "fin"])
    assert not report.kept and {reject["kind"] for reject in report.rejects} == {"conflicting transcripts"}


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("word_start_pos", [0, 2]),
        ("is_test", [True, False]),
        ("corrected_text", ["", "too"]),
        ("exclude", [0, 1]),
        ("spoken_language", ["de", "fr"]),
        ("split", ["train", "blind"]),
        ("language", ["Turkish", "Turkic?!/x"]),
        ("channel", ["agent", "caller"]),
        ("channel", [1, 1]),
        ("channel_name", ["agent", "caller"]),
        ("speaker_channel", [0, 1]),
        ("usage", ["Training", "test"]),
        ("keep", ["yes", "no"]),
        ("lang_id", [3, 4]),
    ],
)
def test_unknown_column_or_value_raises_until_dismissed(name, cells):
    path = write_manifest({name: cells})
    with pytest.raises(SonantError, match=rf"column '{name}'.*`metadata: \[{name}\]`"):
        read_entries(path)
    assert read_entries(path, metadata=[name])[1].metadata == {name: str(cells[1])}


def test_descriptive_columns_are_metadata():
    cells = {
        "age_range": "20-29",
        "segment_id": "1-2",
        "time": "2021-03",
        "start_time": "2021-03-04 10:00:00",
        "call_end": "2021-03-04T10:00:00",
        "from": "+15550100",
        "to": "4155550100",
        "start_char": "4",
        "channel_name": "BBC News",
        "channel_url": "example.org/news",
        "is_valid": "True",
        "_skipme": "0",
        "test_id": "5",
        "status": "valid",
        "language_level": "B2",
        "home_language": "Urdu",
        "edited": "True",
        "edited_by": "ann",
    }
    for entry in read_entries(write_manifest(cells)):
        assert (entry.metadata, entry.error, entry.span[1:]) == (cells, None, (0, None))
        assert {entry.column_usage[name] for name in cells} == {"metadata"}


def test_channel_of_mono_clips_is_metadata(write_audio, inspect_corpus):
    for name in "ab":
        write_audio(f"{name}.wav")
    report = inspect_corpus(write_manifest({"audio": ["a.wav", "b.wav"], "channel": ["A", "B"]}))
    assert report.get_column("metadata") == {"a": {"channel": "A"}, "b": {"channel": "B"}}


def test_shared_audio_without_ends_names_unread_columns(inspect_corpus):
    with pytest.raises(SonantError, match="unread columns speech_duration"):
        inspect_corpus(write_manifest({"start": [0, 2], "speech_duration": [1.5, 2]}))


def test_hugging_face_class_labels_are_decoded():
    features = {"language": {"names": ["en", "de"], "_type": "ClassLabel"}, "text": {"dtype": "string"}}
    table = pq.read_table(write_manifest({"language": [1, 0]}, "parquet"))
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), "list.parquet")
    assert [entry.lang for entry in read_entries("list.parquet")] == ["de", "en"]


def test_contradictory_or_repeated_columns_raise(write_file):
    with pytest.raises(SonantError, match="start and offset give different start times"):
        read_entries(write_manifest(TIMES | {"offset": [0, 3]}))
    with pytest.raises(SonantError, match="more than one column named 'text'"):
        read_entries(write_file("list.csv", "audio,text,text\ncall.wav,one,two\n"))


@pytest.mark.parametrize(
    ("name", "cells", "values"),
    [
        ("channel", [0, 1], {}),
        ("channel", [1, 2], {}),
        ("Channel", ["Left", "R"], {}),
        ("side", ["A", "B"], {}),
        ("channel_id", ["ch1", "ch2"], {}),
        ("channel_selector", [0, 1], {}),
        ("channel", ["Agent", "caller"], {"channel": {"agent": "left", "Caller": 1}}),
    ],
)
def test_channel_columns_select_channels(name, cells, values):
    entries = read_entries(write_manifest({name: cells}, "jsonl"), values=values)
    assert [entry.recording.channel for entry in entries] == [0, 1]


def test_selected_channel_reaches_features(call_samples, write_audio, make_corpus, run_ingest):
    write_audio("right.wav", sample_rate=8000, samples=call_samples[:, 1])
    path = write_manifest({"channel": ["left", "right"]}, "jsonl")
    features = run_ingest(make_corpus(3), {"path": path, "split": "train"}).get_features("call-channel2")
    assert np.array_equal(features, load_features("right.wav", FeatureSpec()))


@pytest.mark.parametrize(
    ("cell", "split"),
    [
        ("holdout", "test"),
        ("Held-out", "test"),
        ("eval", "test"),
        ("val", "dev"),
        ("valid", "dev"),
        ("cv", "dev"),
    ],
)
def test_split_values(cell, split):
    assert [entry.split for entry in read_entries(write_manifest({"split": ["TRAIN", cell]}))] == [
        "train",
        split,
    ]


def test_split_values_can_be_mapped_or_skipped():
    options = {"columns": {"split": "is_test"}, "values": {"split": {True: "test", False: "skip"}}}
    first, second = read_entries(write_manifest({"is_test": [True, False]}), **options)
    assert first.split == "test" and second.skip_reason


@pytest.mark.parametrize("name", ["Turkish", "Türkçe", "tur", "tr_TR", "tur_Latn"])
def test_language_names_and_codes(name, inspect_corpus):
    report = inspect_corpus(write_manifest(TIMES | {"language": [name, "ger"]}))
    assert list(report.get_column("lang").values()) == ["tr", "de"]


def test_language_setting_is_parsed():
    langs = [Source(path=".", lang=name).lang for name in ("Iban", "pt_BR", "Mandarin", "qaa")]
    assert langs == ["iba", "pt-BR", "zh", "qaa"]
    for name in ("xx", "unknown", "und", "English and Spanish"):
        with pytest.raises(ValidationError, match="not a language code"):
            Source(path=".", lang=name)


@pytest.mark.parametrize("header", ["", "audio,text\n", "wav_path,transcript_path\n"])
def test_transcript_paths_are_read(header, write_audio, write_file, inspect_corpus):
    for name in "ab":
        write_audio(f"c/wav/{name}.wav")
    write_file("c/txt/a.txt", "\ufefftwo\r\nlines\r\n")
    report = inspect_corpus(write_file("c/list.csv", f"{header}wav/a.wav,txt/a.txt\nwav/b.wav,txt/b.txt\n"))
    assert report.get_column("text") == {"a": "two lines"}
    assert report.rejected["b"].startswith("unreadable transcript file")


def test_transcript_that_ends_in_a_filename_is_text():
    assert read_entries(write_manifest({"text": ["open notes.txt", "two"]}))[0].text == "open notes.txt"


@pytest.mark.parametrize(
    ("begin_times", "span_s", "expected_s"),
    [([0.5, 120], 4, 4), ([0.1, 60, 120], 3.5, 4), ([0.5, 2], 1.5, 1.5)],
    ids=["cut", "cut and padded", "whole recording"],
)
def test_embedded_clips_with_original_times(begin_times, span_s, expected_s, inspect_corpus):
    audio = {"bytes": Path("call.wav").read_bytes(), "path": None}
    rows = [{"audio": audio, "text": "hi", "begin_time": t, "end_time": t + span_s} for t in begin_times]
    pq.write_table(pa.Table.from_pylist(rows), "ami.parquet")
    assert list(inspect_corpus("ami.parquet").get_column("duration_s").values()) == [expected_s] * len(rows)


def test_workbook_with_title_merged_cells_and_split_sheets():
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes about the corpus"])
    for name, start in {"Train": 0, "Test": 2}.items():
        sheet = workbook.create_sheet(name)
        for row in [["Calls, May"], [], ["File", "Text", "Speaker", "Start", "End"]]:
            sheet.append(row)
        sheet.append(["call.wav", 42, 7, datetime.time(0, 0, start), start + 1])
        sheet.append(["call.wav", "so", None, datetime.timedelta(seconds=start + 1.5), start + 2])
        sheet.merge_cells("C4:C5")
    workbook.save("calls.xlsx")
    entries = read_entries("calls.xlsx")
    assert [(entry.text, entry.speaker, entry.split, entry.start_s) for entry in entries] == [
        ("42", "7", "train", 0),
        ("so", "7", "train", 1.5),
        ("42", "7", "test", 2),
        ("so", "7", "test", 3.5),
    ]
    assert entries[0].column_usage["sheet Sheet"].startswith("not read")


def test_opendocument_spreadsheet():
    def format_row(*cells):
        cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
        return f"<table:table-row>{''.join(map(cell.format, cells))}</table:table-row>"

    rows = format_row("audio", "text") + format_row("call.wav", "one")
    with zipfile.ZipFile("list.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="Sheet1">{rows}</table:table>')
    assert [(entry.recording.path, entry.text) for entry in read_entries("list.ods")] == [
        ("./call.wav", "one")
    ]


def test_kaldi_attribute_files_are_columns(write_file):
    files = {
        "wav.scp": "call.wav",
        "text": "hi",
        "utt2spk": "s",
        "utt2lang": "Turkish",
        "utt2split": "holdout",
    }
    for name, value in (files | {"reco2file_and_channel": "call B", "utt2dur": "4"}).items():
        write_file(f"data/{name}", f"u {value}\n")
    write_file("data/spk2gender", "s f\n")
    (entry,) = read_entries("data")
    assert (entry.speaker, entry.lang, entry.split, entry.recording.channel) == ("s", "tr", "test", 1)
    assert entry.metadata == {"gender": "f"}


def test_kaldi_segments_use_time_unit_and_channel_names(write_file):
    write_file("data/wav.scp", "call call.wav\n")
    write_file("data/segments", "a call 0 12000 A\nb call 16000 32000 B\n")
    assert read_spans("data", time_unit="samples") == SPANS
    assert [entry.recording.channel for entry in read_entries("data")] == [0, 1]


def test_lhotse_custom_fields_are_columns(write_file):
    supervision = {"id": "u", "start": 0, "duration": 1, "text": "hi", "language": "Turkish", "gender": "f"}
    recording = {"sources": [{"type": "file", "channels": [0, 1], "source": "call.wav"}]}
    cut = {"start": 0, "duration": 4, "recording": recording, "custom": {"split": "valid"}}
    cut["supervisions"] = [supervision | {"custom": {"accent": "east"}}]
    (entry,) = read_entries(write_file("cuts.jsonl", json.dumps(cut)))
    assert (entry.lang, entry.split, entry.metadata) == ("tr", "dev", {"accent": "east", "gender": "f"})


def test_inspect_reports_how_each_column_is_read(sonant):
    columns = {"start_ms": [0, 2000], "end": [1.5, 4], "raw_text": "x", "set": "blind", "fold": 1, "age": 7}
    options = "--value", "split:blind=test", "--metadata", "fold"
    output = sonant("inspect", write_manifest(columns), *options).stdout
    expected = [
        "start_ms: start, in ms",
        "end: end, in s",
        "raw_text: not read",
        "set: split",
        "age: metadata",
    ]
    assert [line for line in expected if line not in output] == []


def test_metadata_edit_changes_no_training_table(make_corpus, write_file, run_ingest):
    table, outputs = pd.read_csv(make_corpus(6, speakers=6)), []
    for accent in ("north", "south"):
        table.assign(accent=accent).to_csv("list.csv", index=False)
        run_ingest("list.csv")
        outputs.append(hash_paths(Path(f"out/{name}.parquet") for name in ("audio", "text")))
        assert list(pd.read_parquet("out/metadata.parquet")["value"]) == [accent] * 6
    assert outputs[0] == outputs[1]


def test_errors_are_pooled_by_metadata():
    ids = [f"u{index}" for index in range(12)]
    table = pd.DataFrame({"id": ids, "split": "test", "words": 10, "errors": [1] * 6 + [3] * 6})
    table = table.assign(substitutions=table["errors"], deletions=0, insertions=0)
    columns = {"group": ["adult"] * 6 + ["child"] * 5 + [None], "age": list(map(str, range(12)))}
    wide = pd.DataFrame({"id": ids, "constant": "x", "unique": ids} | columns)
    breakdowns = group_by_metadata(table, wide.melt("id", var_name="column").dropna())
    assert {name: {row["name"]: row["wer"] for row in rows} for name, rows in breakdowns.items()} == {
        "group": {"adult": 10, "child": 30, "(not given)": 30},
        "age": {"0 to 2": 10, "3 to 5": 10, "6 to 8": 30, "9 to 11": 30},
    }
