"""Path resolution, sidecar transcripts and directory layouts written by other tools."""

import json
import unicodedata

import numpy as np
import pytest

from sonant.errors import SonantError


def test_paths_ignore_case_backslashes_and_unicode_normalization(write_audio, write_file, inspect_corpus):
    for name in ("clips/a.wav", "clips/B.WAV", unicodedata.normalize("NFD", "Zoë/é.wav"), "audios/d.wav"):
        write_audio(f"c/{name}")
    rows = ["D:\\old\\Clips\\A.WAV", "b", "zoë/É.wav", "d.wav", "x/" * 3000 + "gone.wav"]
    report = inspect_corpus(write_file("c/list.csv", "audio,text\n" + "".join(f"{row},hi\n" for row in rows)))
    assert len(report.kept) == 4
    assert list(report.rejected) == ["gone"]


@pytest.mark.parametrize("prefix", ["", "wavs/"])
def test_missing_file_does_not_resolve_to_same_name_in_ancestor(
    prefix, write_audio, write_file, inspect_corpus
):
    for name in ("c/one/{}kept.wav", "c/{}gone.wav", "{}lost.wav"):
        write_audio(name.format(prefix))
    rows = "".join(f"{prefix}{name}.wav,hi\n" for name in ("gone", "kept", "lost"))
    report = inspect_corpus(write_file("c/one/list.csv", f"audio,text\n{rows}"))
    assert list(report.kept) == ["kept"]
    assert report.rejected == {
        name: f"missing audio: no such file as c/one/{prefix}{name}.wav" for name in ("gone", "lost")
    }


def test_manifest_resolves_audio_in_parent_directory(write_audio, write_file, inspect_corpus):
    write_audio("c/a.wav")
    write_audio("gone.wav")
    np.save(write_file("c/lists/means.npy", ""), np.zeros(3))
    report = inspect_corpus(write_file("c/lists/list.csv", "audio,text\ngone.wav,hi\na.wav,hi\n"))
    assert (report.get_column("audio"), list(report.rejected)) == ({"a": "c/a.wav"}, ["gone"])


def test_names_differing_only_in_case_are_distinct(write_audio, write_file, inspect_corpus):
    write_audio("a.wav", 1)
    write_audio("A.wav", 2)
    report = inspect_corpus(write_file("list.csv", "audio,text\nA,big\na,small\n"))
    assert report.get_column("duration_s") == {"A": 2, "a": 1}


def test_unknown_single_word_column_requires_text_mapping(write_audio, write_file, inspect_corpus):
    write_audio("a.wav")
    with pytest.raises(SonantError, match="no 'text' column"):
        inspect_corpus(write_file("digits.csv", "path,digit\na.wav,seven\n"))
    assert inspect_corpus(write_file("voices.csv", "path,gender,size\na.wav,female,7\n")).get_column(
        "text"
    ) == {"a": None}


def test_byte_offset_in_audio_file_has_specific_error(write_audio, write_file, inspect_corpus):
    write_audio("a.wav")
    assert (
        "byte offset in an audio"
        in inspect_corpus(write_file("l.csv", "id,audio,text\nx,a.wav:0:800,hi\n")).rejected["x"]
    )


def test_first_segment_may_omit_offset(write_audio, write_file, inspect_corpus):
    write_audio("long.wav", 3)
    write_audio("whole.wav", 2)
    rows = [{"id": "a", "audio": "long.wav"}, {"id": "b", "audio": "long.wav", "offset": 1}]
    rows.append({"id": "c", "audio": "whole.wav"})
    lines = "".join(json.dumps(row | {"duration": 1, "text": "hi"}) + "\n" for row in rows)
    assert inspect_corpus(write_file("m.json", lines)).get_column("duration_s") == {"a": 1, "b": 1, "c": 2}


def test_multiline_json_object_raises(write_file, inspect_corpus):
    with pytest.raises(SonantError, match="multi-line JSON object"):
        inspect_corpus(write_file("m.json", json.dumps({"u": {"wav": "a.wav", "words": "hi"}}, indent=1)))


def test_shell_variable_is_allowed_only_in_program_path(write_audio, write_file, inspect_corpus):
    write_audio("k/a.wav")
    write_file("k/wav.scp", "a $KALDI_ROOT/bin/sox a.wav -t wavpcm - |\nb sox $DATA/a.wav -t wav - |\n")
    report = inspect_corpus("k")
    assert list(report.kept) == ["a"]
    assert "needs a shell" in report.rejected["b"]


def test_ljspeech_quoted_cells_and_trailing_speaker_column(write_audio, write_file, inspect_corpus):
    write_audio("lj/wavs/a.wav")
    write_audio("lj/wavs/b.wav")
    write_file("lj/metadata.csv", '"a"|"In 1"|"In one"\nb|how are you|anna\n')
    report = inspect_corpus("lj")
    assert report.get_column("text") == {"a": "In one"}
    assert "not the normalised text" in report.rejected["b"]


def test_transcripts_in_separate_directory(write_audio, write_file, inspect_corpus):
    for name in ("p1/a", "p1/same", "p2/same"):
        write_audio(f"c/wav48/{name}.wav")
    for name in ("a", "same"):
        write_file(f"c/txt/p1/{name}.txt", "hi")
    report = inspect_corpus("c")
    assert report.get_column("text") == {"a": "hi", "p1/same.wav": None, "p2/same.wav": None}
    assert report.kept["a"]["speaker"] == "p1"
    assert list(report.rejected) == ["same"]


def test_orphan_transcript_is_not_paired_across_audio_directories(write_audio, write_file, inspect_corpus):
    write_audio("c/anna/1.wav")
    write_audio("c/ben/2.wav")
    write_file("c/ben/1.lab", "hi")
    assert inspect_corpus("c").get_column("text") == {"1": None, "2": None}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("transcripts.txt", "a one\nb two\n"),
        ("metadata.csv", "id;text\na;one\nb;two\n"),
        ("sheet.txt", "audio\ttext\r\na.wav\tone\r\nb.wav\ttwo\r\n".encode("utf-16")),
    ],
)
def test_unknown_transcript_list_format_raises(name, content, write_audio, write_file, inspect_corpus):
    write_audio("c/wavs/a.wav")
    write_audio("c/wavs/b.wav")
    write_file("c/sums.txt", "a.wav 3fa9\nb.wav 77c1\n")
    assert len(inspect_corpus("c").kept) == 2
    write_file(f"c/{name}", content)
    with pytest.raises(SonantError, match=name):
        inspect_corpus("c")
    assert len(inspect_corpus("c", use="audio").kept) == 2


def test_manifest_without_text_does_not_override_sidecar_transcripts(write_audio, write_file, inspect_corpus):
    write_audio("c/a.wav")
    write_file("c/a.txt", "beside")
    write_file("c/durations.csv", "file,duration\na.wav,1\n")
    assert inspect_corpus("c").get_column("text") == {"a": "beside"}
    write_file("c/durations.csv", "file,text\na.wav,listed\n")
    assert inspect_corpus("c").get_column("text") == {"a": "listed"}


def test_timit_sample_range_is_stripped(write_audio, write_file, inspect_corpus):
    for name in ("SA1", "other"):
        write_audio(f"c/{name}.WAV")
        write_file(f"c/{name}.TXT", "0 16000 She had.\n")
    write_file("c/SA1.PHN", "0 100 h#\n")
    assert inspect_corpus("c").get_column("text") == {"SA1": "She had.", "other": "0 16000 She had."}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.srt", "1\n00:00:00,000 --> 00:00:01,000\none\n\ntwo\n\n2\n00:00:01,000 -> 00:00:02,000\n3\n"),
        ("a.srt", "1\r\r\n0:00:00,0 --> 0:00:01,0\r\r\none two\r\r\n\r\r\n2\r\r\n0:1 --> 0:2\r\r\n3\r\r\n"),
        ("a.vtt", "WEBVTT\n\n0:0 --> 0:1\none\ntwo\n\nNOTE no\n\nname\n0:1 --> 0:2\n3\n\nNOTE no\n"),
        ("a.vtt", "WEBVTT\n\n0:0 --> 0:1\none\ntwo\n0:1 --> 0:2\n3\n"),
        (
            "a.en.vtt",
            "WEBVTT\n\n0:0 --> 0:1\n \none<0:0.5><c> two</c>\n\n0:1 --> 0:1.01\none two\n \n\n"
            "0:1.01 --> 0:2\none two\n3\n",
        ),
    ],
)
def test_cue_text_is_neither_dropped_nor_repeated(name, content, write_audio, write_file, inspect_corpus):
    write_audio("c/a.wav", 2)
    write_file(f"c/{name}", content)
    report = inspect_corpus("c")
    assert list(report.get_column("text").values()) == ["one two", "3"]
    assert not any(reject["faulty"] for reject in report.rejects)


def test_manifest_directory_declares_split_only_with_train_sibling(write_audio, write_file, inspect_corpus):
    write_audio("c/test/a.wav")
    manifest = write_file("c/test/metadata.csv", "file_name,text\na.wav,hi\n")
    assert inspect_corpus(manifest).get_column("split") == {"a": None}
    write_audio("c/train/b.wav")
    assert inspect_corpus(manifest).get_column("split") == {"a": "test"}


def test_warns_when_source_name_excludes_it_from_training(make_corpus, run_ingest):
    notes = run_ingest(make_corpus(6), make_corpus(2, name="my_test_calls.csv")).notes
    assert any(
        note.startswith("my_test_calls.csv: its name or rows assign all data to test") for note in notes
    )


@pytest.mark.parametrize("index", range(8))
def test_six_speakers_leave_four_for_training(index, make_corpus, run_ingest):
    audio = run_ingest(make_corpus(6, speakers=6, name=f"digits{index}.csv")).audio
    assert audio["split"].value_counts().to_dict() == {"train": 4, "dev": 1, "test": 1}
