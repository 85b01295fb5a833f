import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from sonant.corpus import source_fingerprint
from sonant.corpus.settings import IngestSettings
from sonant.errors import SonantError
from sonant.features.extraction import load_features
from sonant.features.settings import FeatureSpec
from sonant_pipelines.project.fingerprints import hash_paths


def read_rejects():
    with Path("out/rejects.csv").open(encoding="utf-8-sig") as file:
        return {row["id"]: row for row in csv.DictReader(file)}


def test_invalid_files_are_rejected_up_to_max_rejected_share(
    make_corpus, write_audio, write_file, run_ingest
):
    make_corpus(100, speakers=10)
    write_audio("list-clips/list3.wav", 0)
    write_file("list-clips/list4.wav", "not audio")
    Path("list-clips/list5.wav").unlink()
    assert len(run_ingest("list.csv").audio) == 97
    assert [(id, row["place"], row["reason"].partition(":")[0]) for id, row in read_rejects().items()] == [
        ("list3", "list.csv:5", "the audio has no samples"),
        ("list4", "list.csv:6", "undecodable audio"),
        ("list5", "list.csv:7", "missing audio"),
    ]
    with pytest.raises(SonantError, match=r"3 of the 100 rows .*max_rejected_share"):
        run_ingest("list.csv", max_rejected_share=0.02)


def test_valid_audio_with_invalid_text_is_kept_for_pretraining(
    make_corpus, write_audio, write_file, run_ingest
):
    for name in "abc":
        write_audio(f"{name}.wav")
    write_file(
        "more.csv", f"id,audio,text\n=1+1,a.wav,\n007,b.wav,{'word ' * 20}\nc,c.wav,fine\nc,a.wav,again\n"
    )
    result = run_ingest(make_corpus(5), {"path": "more.csv", "split": "train"}, max_rejected_share=1)
    assert {"=1+1", "007"} <= set(result.audio.index) - set(result.text.index)
    assert {id: row["reason"].partition(":")[0] for id, row in read_rejects().items()} == {
        "c": "duplicate id",
        "'=1+1": "empty text",
        "'007": "text too long for its audio",
    }


def test_long_recording_is_split_into_chunks(make_corpus, write_audio, run_ingest):
    write_audio("long/talk.flac", 130.5)
    result = run_ingest(make_corpus(5), "long")
    chunks = result.audio[result.audio["source"] == "long"]
    assert chunks["duration_s"].max() <= 20 and chunks["duration_s"].sum() == pytest.approx(130.5)
    last, full_features = (
        result.get_features(chunks.index[-1]),
        load_features("long/talk.flac", FeatureSpec()),
    )
    assert np.array_equal(last, full_features[-len(last) :])


def test_unordered_segments_get_matching_features(write_audio, write_file, run_ingest):
    for name in "abc":
        write_audio(f"{name}.wav", 3)
    rows = [(name, start) for start in (2, 0, 1) for name in "abc"]
    lines = (f"{name}{start},{name}.wav,hi,{start},1\n" for name, start in rows)
    result = run_ingest(write_file("list.csv", "id,audio,text,offset,duration\n" + "".join(lines)))
    assert sorted(result.store.index["id"]) == sorted(result.audio.index)
    for name, start in rows:
        full_features = load_features(f"{name}.wav", FeatureSpec())
        assert np.array_equal(result.get_features(f"{name}{start}"), full_features[100 * start :][:98])


def test_sources_keep_their_names_and_languages(make_corpus, write_audio, write_file, run_ingest):
    write_audio("de/list0.wav")
    write_file("de/list0.txt", "hallo")
    result = run_ingest(
        make_corpus(5),
        {"path": "de", "name": "german", "lang": "de", "split": "train"},
        write_file("t.txt", "so"),
    )
    assert list(result.text.loc["german/list0", ["source", "lang", "paired"]]) == ["german", "de", True]
    assert list(result.text.loc["t.txt:1", ["split", "lang", "paired"]]) == ["train", "en", False]


def test_editing_transcripts_does_not_change_audio_table(make_corpus, write_file, run_ingest):
    table = make_corpus(40, speakers=10)
    run_ingest(table)
    before = hash_paths([Path("out/audio.parquet")])
    write_file(table, table.read_text().replace("words 7,", ",").replace("words", "other"))
    assert run_ingest(table).text["text"]["list1"] == "other 1"
    assert hash_paths([Path("out/audio.parquet")]) == before


def test_cache_adds_only_new_recordings_and_evicts_removed_ones(make_corpus, run_ingest):
    def list_cache_entries():
        return {file.name: file.stat().st_mtime_ns for file in Path("cache/features").glob("*/*")}

    assert run_ingest(make_corpus(100)).decoded_count == 0  # ingest has decoded them
    before = list_cache_entries()
    assert run_ingest(make_corpus(101)).decoded_count == 0
    assert len(list_cache_entries().items() - before.items()) == 1
    run_ingest(make_corpus(10))
    assert len(list_cache_entries()) == 10


@pytest.mark.parametrize("corrupt", [lambda data: data[:100], lambda data: b"\xff" * 64 + data[64:]])
def test_corrupt_or_deleted_cache_gives_identical_features(make_corpus, run_ingest, corrupt):
    expected = np.array(run_ingest(make_corpus(5)).get_features("list2"))
    for file in Path("cache/features").glob("*/*"):
        file.write_bytes(corrupt(file.read_bytes()))
    assert np.array_equal(run_ingest("list.csv").get_features("list2"), expected)
    shutil.rmtree("cache")
    result = run_ingest("list.csv", cache=False)
    assert result.decoded_count == 5 and np.array_equal(result.get_features("list2"), expected)


def test_features_are_invariant_to_worker_and_shard_count(make_corpus, run_ingest, monkeypatch):
    serial = run_ingest(make_corpus(12))
    expected = np.concatenate([serial.store[index] for index in range(12)])
    monkeypatch.setattr("sonant.utils.parallel.count_available_cores", lambda: 2)
    monkeypatch.setattr("sonant.features.featurize.SHARD_DURATION_S", 2)
    shutil.rmtree("cache")
    store = run_ingest("list.csv").store
    assert store.index.query("split == 'train'")["shard"].nunique() > 1
    assert np.array_equal(np.concatenate([store[index] for index in range(12)]), expected)
    training = np.concatenate([store[index] for index in np.flatnonzero(store.index["split"] == "train")])
    np.testing.assert_allclose(
        [store.mean, store.std], [training.mean(0, "f8"), training.std(0, "f8")], atol=1e-3
    )


def test_fingerprint_tracks_contents_and_rereads_only_changed_files(
    make_corpus, write_audio, write_file, monkeypatch
):
    hashed, compute_digest = [], source_fingerprint.compute_digest
    monkeypatch.setattr(source_fingerprint, "_MIN_FILE_AGE_NS", -(10**9))
    monkeypatch.setattr(
        source_fingerprint, "compute_digest", lambda path: hashed.append(path.name) or compute_digest(path)
    )
    settings = IngestSettings(
        sources=[{"path": make_corpus(5)}, {"path": write_file("t/a.txt", "one").parent}]
    )

    def scan_sources():
        hashed.clear()
        return json.dumps(source_fingerprint.fingerprint_sources(settings, Path("cache")))

    fingerprints = [scan_sources()]
    assert scan_sources() == fingerprints[0] and not hashed
    os.utime("list-clips/list1.wav", (0, 0))
    assert scan_sources() == fingerprints[0] and hashed == ["list1.wav"]
    write_audio("list-clips/list1.wav", 0.5)
    os.utime("list-clips/list1.wav", (0, 0))  # same size and mtime as before
    fingerprints.append(scan_sources())
    Path("list-clips/list2.wav").unlink()
    fingerprints.append(scan_sources())
    write_file("t/a.txt", "three")
    assert len({*fingerprints, scan_sources()}) == 4


def test_inspect_prints_summary_or_json_and_writes_no_files(make_corpus, write_file, sonant):
    table = make_corpus(3, speakers=2)
    write_file(
        table,
        table.read_text().replace("text", "said").replace("words 0", "naïve \x1b[2J") + "gone.wav,hi,\n",
    )
    before = set(Path().rglob("*"))
    report = json.loads(sonant("inspect", table, "--column", "text=said", "--json").stdout)
    expected = {"id": "list1", "duration_s": 0.5, "text": "words 1", "speaker": "list.csv1"}
    assert report["utterances"][1].items() >= expected.items()
    assert [reject["id"] for reject in report["rejected"]] == ["gone"]
    output = sonant("inspect", table, "--column", "text=said").stdout
    assert all(
        part in output
        for part in ("16000 Hz (3)", "'ï' x1", "'\\x1b' x1", "gone at list.csv:5", "would fail")
    )
    assert set(Path().rglob("*")) == before
    failed = sonant("inspect", table, "--format", "excel")
    assert failed.returncode == 1 and "--format excel: choose one of kaldi" in failed.stderr


def test_waveform_features_are_sliced_by_segment_and_do_not_affect_ingest(
    write_audio, write_file, run_ingest
):
    samples = write_audio("talk.wav", 9)[:, 0] / 32768
    write_audio("copy.wav", samples=(samples * 32768).astype(np.int16))
    spans = "".join(f"u{n},talk.wav,hi,{n + 0.25},{n + 0.755}\n" for n in range(9))
    sources = write_file("list.csv", "id,audio,text,start,end\n" + spans), "copy.wav"
    filterbanks, waveforms = run_ingest(*sources), run_ingest(*sources, kind="waveform")
    assert waveforms.audio.equals(filterbanks.audio) and waveforms.rejects == filterbanks.rejects != {}
    assert np.array_equal(waveforms.get_features("u2").ravel(), samples[36_000:44_000].astype(np.float16))
    assert set(waveforms.store.index["source"]) == {"list.csv"}
