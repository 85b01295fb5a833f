import csv
import gzip
import io
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sonant.errors import SonantError
from sonant.features.extraction import load_features
from sonant.features.settings import FeatureSpec
from sonant.utils.delimited import split_lines

TEXTS = {"a": "Hello, world", "é b": "NA", "007": "1.50"}


@pytest.fixture
def audio_files(write_audio):
    for name in TEXTS:
        write_audio(f"clips/{name}.wav")


@pytest.mark.parametrize(
    "content",
    [
        'audio,text\na.wav,"Hello, world"\né b.wav,NA\n007.wav,1.50\n',
        '\ufeffAudio, Text\r\na.wav, "Hello, world"\r\n\r\n,\r\né b.wav,NA\r\n007.wav,1.50',
        "sep=;\nPATH;Sentence;\na.wav;Hello, world;\né b.wav;NA;\n007.wav;1.50;\n;;\n",
        "Audio,,\nMy corpus; May,,\n\nwav,transcript\na.wav,Hello, world\ne\u0301 b.wav,NA\n007.wav,1.50\n",
        '"text"\t"file name"\n"Hello, world"\t"a.wav"\n"NA"\t"é b.wav"\n"1.50"\t"007.wav"\n',
        'text,path\r"Hello,\rworld",clips\\a.wav\rNA,C:\\old\\clips\\é b.wav\rtext,path\r1.50,007\r',
        "a.wav|Hello, world\né b.wav|NA\n007.wav|1.50\n",
        "a.wav;Hello, world\né b.wav;NA\n007.wav;1.50\n",
    ],
)
def test_csv_dialects(audio_files, write_file, inspect_corpus, content):
    report = inspect_corpus(write_file("list.csv", content))
    assert {Path(entry["audio"]).stem: entry["text"] for entry in report.kept.values()} == TEXTS
    assert not report.rejected


@pytest.mark.parametrize("delimiter", "\t,;")
@pytest.mark.parametrize("last", ["fine", 'go away"', '"Quoted," he said'])
def test_unclosed_quote_does_not_consume_later_rows(audio_files, write_file, inspect_corpus, delimiter, last):
    rows = [("path", "sentence"), ("a.wav", '"Come in, she said'), ("é b.wav", "so"), ("007.wav", last)]
    report = inspect_corpus(write_file("list.tsv", "\n".join(map(delimiter.join, rows))))
    assert list(report.get_column("text").values()) == [text for _, text in rows[1:]]


def test_tsv_quotes_are_literal_unless_doubled(audio_files, write_file, inspect_corpus):
    report = inspect_corpus(
        write_file("list.tsv", 'path\tsentence\na.wav\t"Hello."\n007.wav\t"""No,"" he said"\n')
    )
    assert report.get_column("text") == {"a": '"Hello."', "007": '"No," he said'}


@given(st.lists(st.text('ab ,;"', min_size=1).map(str.strip), min_size=1), st.sampled_from(",;"))
def test_csv_writer_round_trip(texts, delimiter):
    rows = [[f"{index}.wav", text, "anna"] for index, text in enumerate(texts)]
    csv.writer(buffer := io.StringIO(), delimiter=delimiter).writerows(rows)
    lines = enumerate(buffer.getvalue().splitlines())
    assert [cells for _, cells in split_lines(lines, delimiter, 3, literal_quotes=False)] == rows


def test_misaligned_row_is_rejected_not_truncated(audio_files, write_file, inspect_corpus):
    report = inspect_corpus(
        write_file("list.csv", "audio,text,speaker\na.wav,Hello, world,anna\n007.wav,fine,ben\n")
    )
    assert report.get_column("text") == {"007": "fine"}
    assert report.rejected["a"].startswith("too many cells")


def test_nonstandard_columns_require_mapping(audio_files, write_file, inspect_corpus):
    write_file("list.csv", 'clip,said,from,to\na.wav,good morning,"0,25",0:00.75\n')
    with pytest.raises(SonantError, match="no 'audio' column among clip, said"):
        inspect_corpus("list.csv")
    with pytest.raises(SonantError, match="no 'text' column"):
        inspect_corpus("list.csv", columns={"audio": "clip"})
    (entry,) = inspect_corpus(
        "list.csv", columns={"audio": "clip", "text": "Said", "start": "from", "end": "to"}
    ).kept.values()
    assert (entry["text"], entry["start_s"], entry["duration_s"]) == ("good morning", 0.25, 0.5)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("list.csv", "audio,text\na.wav,hi\n".encode("utf-16"), "UTF-16"),
        ("list.csv", "a.wav,hi,anna\n", "no header row"),
        ("list.csv", "audio,text\n", "no rows"),
        ("list.csv", "audio,text\na.wav," + "x" * 1_000_001, "limit of 1,000,000 characters"),
        ("list.csv.gz", gzip.compress(b"audio,text\na.wav,hi\n")[:-9], "cannot read"),
        ("list.xlsx", b"PK", "as a spreadsheet"),
        ("list.parquet", b"PAR1", "as Parquet"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_unreadable_table_error_names_cause(write_file, inspect_corpus, name, content, cause):
    with pytest.raises(SonantError, match=cause):
        inspect_corpus(write_file(name, content))


def test_file_over_size_limit_raises_before_reading(write_file, inspect_corpus):
    with write_file("list.csv", "audio,text\n").open("r+b") as file:
        file.truncate((8 << 30) + 1)
    with pytest.raises(SonantError, match="limit of 8,192 MiB"):
        inspect_corpus("list.csv")


def test_non_utf8_rows_are_rejected(audio_files, write_file, inspect_corpus):
    report = inspect_corpus(write_file("list.csv", "audio,text\na.wav,café\n007.wav,tea\n".encode("cp1252")))
    assert list(report.kept) == ["007"] and "save the file as UTF-8" in report.rejected["a"]


def test_common_voice_by_column_name(audio_files, write_file, inspect_corpus):
    write_file("train.tsv", "client_id\tpath\tsentence_id\tsentence\tlocale\nc1\ta.wav\t9\tHallo\tde\n")
    write_file("test.tsv", "client_id\tpath\tsentence\tup_votes\tlocale\nc2\t007.wav\t你好\t2\tzh-CN\n")
    write_file("invalidated.tsv", "client_id\tpath\tsentence\nc3\té b.wav\twrong\n")
    report = inspect_corpus(".")
    assert [
        (entry["text"], entry["speaker"], entry["split"], entry["lang"]) for entry in report.kept.values()
    ] == [
        ("Hallo", "c1", "train", "de"),
        ("你好", "c2", "test", "zh"),
    ]
    write_file("train.tsv", "client_id\tpath\tsentence\n")
    write_file("validated.tsv", "client_id\tpath\tsentence\nc3\té b.wav\tright\n")
    assert inspect_corpus(".").get_column("text") == {"é b": "right"}


def test_ljspeech_uses_normalized_text(write_audio, write_file, inspect_corpus):
    write_audio("lj/wavs/LJ1.wav", 2)
    write_audio("lj/wavs/LJ2.wav")
    write_file("lj/metadata.csv", 'LJ1|"In 1455, it|"In fourteen fifty-five, it\nLJ2|plain\n')
    assert inspect_corpus("lj").get_column("text") == {"LJ1": '"In fourteen fifty-five, it', "LJ2": "plain"}


@pytest.mark.parametrize("suffix", [".flac", ".npy"])
def test_fairseq_zip_members(write_audio, write_file, run_ingest, suffix):
    Path("store").mkdir()
    with zipfile.ZipFile("store/all.zip", "w") as archive:
        for index in range(4):
            write_audio(f"{index}.flac")
            np.save(f"{index}.npy", load_features(f"{index}.flac", FeatureSpec()).astype("f4"))
            archive.write(f"{index}{suffix}")
    lines = ["id\taudio\tn_frames\ttgt_text\tspeaker\tsrc_text\tsrc_lang\ttgt_lang"]
    for index, info in enumerate(archive.infolist()):
        member = f"all.zip:{info.header_offset + 30 + len(info.filename)}:{info.file_size}"
        lines.append(f"0{index}\t{member}\t98\thallo\ts\thello\ten\tde")
    write_file("s2t/config.yaml", f"audio_root: {Path('store').absolute()}\n")
    result = run_ingest(write_file("s2t/all.tsv", "\n".join(lines)))
    assert np.array_equal(result.get_features("02"), load_features("2.flac", FeatureSpec()))
    assert list(result.text.loc["02", ["text", "lang", "source_text", "source_lang"]]) == [
        "hallo",
        "de",
        "hello",
        "en",
    ]


@pytest.mark.parametrize(("suffix", "labels"), [("wrd", "A B\n\nCD\n"), ("ltr", "A | B |\n\nC D |\n")])
def test_wav2vec_labels_align_by_line_index(audio_files, write_file, inspect_corpus, suffix, labels):
    write_file("w2v/all.tsv", f"{Path('clips').absolute()}\na.wav\t16000\né b.wav\t16000\n007.wav\t16000\n")
    assert inspect_corpus("w2v/all.tsv").transcribed == 0
    write_file(f"w2v/all.{suffix}", labels)
    report = inspect_corpus("w2v")
    assert (report.get_column("text"), report.rejected) == ({"a": "A B", "007": "CD"}, {"é b": "empty text"})
    write_file(f"w2v/all.{suffix}", "A\nB\n")
    with pytest.raises(SonantError, match="2 transcripts for the 3 recordings"):
        inspect_corpus("w2v")


@pytest.mark.parametrize("statistics", [True, False])
def test_parquet_with_embedded_audio(write_audio, run_ingest, statistics):
    for index in range(41):
        write_audio(f"{index}.flac", 0.2)
    audio = [{"bytes": Path(f"{n}.flac").read_bytes(), "path": f"gone/x{n}.flac"} for n in range(40)]
    audio.append({"bytes": None, "path": "40.flac"})
    table = pa.table({"audio": audio, "transcription": ["nan"] * 41, "speaker_id": list(range(41))})
    pq.write_table(table, "all.parquet", row_group_size=18, write_statistics=statistics)
    result = run_ingest("all.parquet")
    for id, index in {"x0": 0, "x17": 17, "x39": 39, "40": 40}.items():
        assert np.array_equal(result.get_features(id), load_features(f"{index}.flac", FeatureSpec()))
    assert set(result.text["text"]) == {"nan"} and result.audio["speaker"]["x17"] == "17"


@pytest.mark.parametrize("make_cell", [lambda: "clips/a.wav", lambda: Path("clips/a.wav").read_bytes()])
def test_parquet_with_a_plain_audio_column(audio_files, inspect_corpus, make_cell):
    pq.write_table(
        pa.table({"id": [7, 8], "audio": [make_cell(), None], "text": ["hi", "ho"]}), "all.parquet"
    )
    report = inspect_corpus("all.parquet")
    assert report.get_column("text") == {"7": "hi"} and report.rejected["8"].startswith("missing audio")


def test_parquet_with_sample_arrays_raises(inspect_corpus):
    pq.write_table(pa.table({"audio": [{"array": [0.1], "sampling_rate": 1}], "text": ["hi"]}), "all.parquet")
    with pytest.raises(SonantError, match="neither paths nor audio file bytes"):
        inspect_corpus("all.parquet")
