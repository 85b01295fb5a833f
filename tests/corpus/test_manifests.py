import gzip
import json
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

from sonant.corpus.readers.registry import FORMATS
from sonant.corpus.settings import FormatName
from sonant.errors import SonantError
from sonant.features.extraction import load_features
from sonant.features.settings import FeatureSpec


def to_json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_format_names_match_registry():
    assert get_args(FormatName) == tuple(FORMATS)


def test_nemo_offsets_and_types(write_audio, write_file, inspect_corpus):
    write_audio("a.wav", 3)
    write_audio("b.wav", 2)
    content = to_json_lines(
        {"audio_filepath": "a.wav", "offset": 1, "duration": 0.5, "text": "one"},
        {"audio_filepath": "b.wav", "duration": 99, "text": None},
        {"audio_filepath": "https://example.invalid/c.wav", "text": "far", "id": "c"},
        {"text": "no audio"},
    )
    report = inspect_corpus(
        write_file("m.json", content + '{"audio_filepath": "b.wav", "id": 1e3, "text": 1.50}\n{oops\n[]\n')
    )
    assert [(id, entry["duration_s"], entry["text"]) for id, entry in report.kept.items()] == [
        ("a-0001000-0001500", 0.5, "one"),
        ("1e3", 2.0, "1.50"),
    ]
    assert {id: reason.partition(":")[0] for id, reason in report.rejected.items()} == {
        "b": "empty text",
        "c": "URLs are not supported",
        "m.json:4": "missing audio",
        "m.json:6": "not valid JSON",
        "m.json:7": "not a JSON object",
    }


def test_json_with_nonstandard_keys(write_audio, write_file, inspect_corpus):
    write_audio("a.wav")
    write_file("m.json", json.dumps([{"clip": "a.wav", "said": "hi"}], indent=1))
    with pytest.raises(SonantError, match="no 'audio' column among clip, said"):
        inspect_corpus("m.json")
    assert inspect_corpus("m.json", columns={"audio": "clip", "text": "said"}).get_column("text") == {
        "a": "hi"
    }


def test_same_filenames_in_relocated_corpus_are_distinct(write_audio, write_file, inspect_corpus):
    write_audio("moved/anna/1.wav", 1)
    write_audio("moved/ben/1.wav", 2)
    records = ({"audio_filepath": f"/old/{name}/1.wav", "text": name} for name in ("anna", "ben", "carl"))
    report = inspect_corpus(write_file("moved/lists/m.jsonl", to_json_lines(*records)))
    assert {entry["text"]: entry["duration_s"] for entry in report.kept.values()} == {"anna": 1, "ben": 2}
    assert len(report.rejected) == 1


def make_recording(id, source, channels=(0,), type="file", **extra_fields):
    sources = [{"type": type, "channels": channels, "source": source}]
    return {"id": id, "sources": sources, "sampling_rate": 16_000, **extra_fields}


def make_supervision(id, recording_id, start, channel=0):
    return {
        "id": id,
        "recording_id": recording_id,
        "start": start,
        "duration": 1,
        "channel": channel,
        "text": id,
    }


@pytest.mark.parametrize("source_path", ["m", "m/x_recordings_all.jsonl.gz", "m/x_supervisions_all.jsonl"])
def test_lhotse_recordings_with_supervisions(write_audio, write_file, inspect_corpus, source_path):
    write_audio("a.flac", 3)
    recordings = to_json_lines(
        make_recording("a", "flac -cds a.flac", type="command"),
        make_recording("fast", "a.flac", transforms=[{"name": "Speed", "kwargs": {"factor": 1.1}}]),
        make_recording("idle", "a.flac"),
    )
    write_file("m/x_recordings_all.jsonl.gz", gzip.compress(recordings.encode()))
    supervisions = [
        make_supervision("one", "a", 0.5),
        make_supervision("two", "fast", 0),
        make_supervision("three", "gone", 0),
    ]
    write_file("m/x_supervisions_all.jsonl", to_json_lines(*supervisions, {"id": "four"}))
    report = inspect_corpus(source_path)
    assert report.get_column("start_s") == {"one": 0.5}
    assert "Speed" in report.rejected["two"]
    assert [reject["id"] for reject in report.rejects] == ["two", "three", "four", "idle"]


def test_lhotse_cut_supervisions_keep_span_and_channel(write_audio, write_file, make_corpus, run_ingest):
    samples = write_audio("a.wav", 4, channels=2)
    cut = {
        "id": "cut",
        "start": 1,
        "duration": 3,
        "channel": [0, 1],
        "recording": make_recording("a", "a.wav", [0, 1]),
    }
    supervisions = [make_supervision("left", "a", 0), make_supervision("right", "a", 1.5, channel=1)]
    write_file(
        "cuts.jsonl",
        to_json_lines({**cut, "supervisions": supervisions}, {**cut, "id": "bare", "supervisions": []}),
    )
    result = run_ingest(make_corpus(5), {"path": "cuts.jsonl", "split": "train"})
    expected = load_features(samples[40_000:56_000, 1] / 32768, FeatureSpec())
    np.testing.assert_allclose(result.get_features("right"), expected, atol=0.02)
    assert result.audio["duration_s"]["bare"] == 3 and "bare" not in result.text.index


def test_lhotse_cuts_of_features(write_file, inspect_corpus):
    np.save("a.npy", np.ones((300, 40), "f4"))
    features = {"storage_path": ".", "storage_key": "a.npy", "frame_shift": 0.01, "start": 5}
    cut = {"start": 6, "duration": 2, "supervisions": [make_supervision("one", "a", 0.5)]}
    kinds = ("numpy_files", "lilcom_chunky")
    cuts = ({**cut, "id": kind, "features": {**features, "storage_type": kind}} for kind in kinds)
    report = inspect_corpus(
        write_file("cuts.jsonl", to_json_lines(*cuts, {"id": "mix", "type": "MixedCut", "tracks": []}))
    )
    assert report.get_column("start_s") == {"one": 1.5}
    assert list(report.rejected) == ["lilcom_chunky", "mix"]


def test_hugging_face_audiofolder(write_audio, write_file, inspect_corpus):
    write_audio("hf/train/1.wav")
    write_audio("hf/test/1.wav")
    write_file("hf/train/metadata.csv", "id,file_name,transcription\n0,1.wav,one\n")
    write_file(
        "hf/test/metadata.jsonl", to_json_lines({"id": 0, "file_name": "1.wav", "transcription": "two"})
    )
    report = inspect_corpus("hf")
    assert {entry["text"]: entry["split"] for entry in report.kept.values()} == {
        "one": "train",
        "two": "test",
    }
    assert not report.rejected


def test_single_metadata_file_infers_splits_from_directories(write_audio, write_file, inspect_corpus):
    write_audio("hf/data/train/1.wav")
    write_audio("hf/data/test/2.wav")
    write_file("hf/metadata.csv", "file_name,transcription\ndata/train/1.wav,one\ndata/test/2.wav,two\n")
    assert inspect_corpus("hf").get_column("split") == {"1": "train", "2": "test"}


def test_project_artifacts_inside_corpus_are_ignored(write_audio, write_file, inspect_corpus):
    write_audio("a.wav")
    write_file("dvc.yaml", "")
    write_file("artifacts/corpus/rejects.csv", "id,place\nb,b.wav\n")
    assert list(inspect_corpus(".").kept) == ["a"]


def test_segment_in_several_manifests_is_held_out(write_audio, write_file, inspect_corpus):
    for name in "abc":
        write_audio(f"c/{name}.wav")
    for table, names in {"all": "abc", "train": "ab", "test": "b"}.items():
        write_file(f"c/{table}.csv", "audio,text\n" + "".join(f"{name}.wav,hi\n" for name in names))
    report = inspect_corpus("c")
    assert report.get_column("split") == {"a": "train", "b": "test", "c": None}
    assert report.left_out == 3


def test_sidecar_transcripts(write_audio, write_file, inspect_corpus):
    for name in ("anna/a.wav", "anna/b.WAV", "ben/c.flac", "ben/d.wav"):
        write_audio(f"c/{name}")
    write_file("c/anna/a.txt", "\ufefftwo\r\nlines\r\n")
    write_file("c/anna/lost.txt", "no audio")
    write_file("c/anna/README.txt", "a note")
    write_file("c/anna/._a.wav", "macOS")
    write_file("c/ben/c.lab", "three")
    write_file("c/ben/d.txt", "four".encode("utf-16"))
    report = inspect_corpus("c")
    assert report.get_column("text") == {"a": "two lines", "b": None, "c": "three"}
    assert report.get_column("speaker") == {"a": "anna", "b": "anna", "c": "ben"}
    assert list(report.rejected) == ["lost", "d"] and "UTF-16" in report.rejected["d"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "talk.srt",
            "\ufeff1\r\n00:00:00,500 --> 00:00:02,000\r\n<i>Tom &amp;</i>\r\nAnn\r\n\r\n"
            "2\r\n00:00:02,000 --> 00:00:03,000\r\n42\r\n",
        ),
        (
            "talk.en.vtt",
            "WEBVTT\n\nNOTE hi\n\n00:00.500 --> 00:02.000 align:start\n<v A>Tom &amp; Ann\n\n"
            "b\n00:02.000 --> 00:03.000\n42",
        ),
    ],
)
def test_subtitles(write_audio, write_file, inspect_corpus, name, content):
    write_audio("c/talk.wav", 4)
    for source_path in (write_file(f"c/{name}", content), "c", "c/talk.wav"):
        cues = [
            (entry["start_s"], entry["duration_s"], entry["text"])
            for entry in inspect_corpus(source_path).kept.values()
        ]
        assert cues == [(0.5, 1.5, "Tom & Ann"), (2, 1, "42")]


def test_librispeech_sphinx_and_aishell(write_audio, write_file, inspect_corpus):
    write_audio("ls/dev-clean/19/198/19-198-0.flac")
    write_file("ls/dev-clean/19/198/19-198.trans.txt", "19-198-0 HI\n")
    write_audio("sx/wav/anna/u1.wav")
    write_file("sx/etc/sx_test.fileids", "anna/u1\n")
    write_file("sx/etc/sx_test.transcription", "<s> HI ++UM++ YOU(2) </s> (u1)\n")
    write_audio("ai/wav/train/S1/B1.wav")
    write_file("ai/transcript/aishell_transcript_v0.8.txt", "B1 你 好\n")
    fields = ("id", "text", "speaker", "split", "lang")
    assert [
        tuple(map(entry.get, fields))
        for name in ("ls", "sx", "ai")
        for entry in inspect_corpus(name).kept.values()
    ] == [
        ("19-198-0", "HI", "19", "dev", "en"),
        ("u1", "HI YOU", "anna", "test", "en"),
        ("B1", "你 好", "S1", "train", "zh"),
    ]


def test_plain_text(write_file, inspect_corpus):
    write_file("books/a.txt", "\ufeffaudio, text\r\n\r\nnull\r\n")
    write_file("books/b.txt.gz", gzip.compress(b"packed\n"))
    assert inspect_corpus("books").get_column("text") == {
        "a.txt:1": "audio, text",
        "a.txt:3": "null",
        "b.txt.gz:1": "packed",
    }


def test_symlink_loop_is_read_once(write_audio, inspect_corpus):
    write_audio("c/a.wav")
    Path("c/loop").symlink_to(".")
    assert list(inspect_corpus("c").kept) == ["a"]
