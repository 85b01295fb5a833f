from pathlib import Path

import numpy as np
import pytest

from sonant.corpus.splitting import _hash_to_unit_interval as hash_name
from sonant.errors import SonantError
from sonant_pipelines.project.fingerprints import hash_paths

ALL_SPLITS = {"train", "dev", "test"}


def test_splits_are_speaker_disjoint(make_corpus, run_ingest):
    result = run_ingest(make_corpus(60, speakers=20))
    assert set(result.splits.values()) == ALL_SPLITS and not result.notes
    assert result.audio.groupby("speaker")["split"].nunique().max() == 1


@pytest.mark.parametrize("speakers", [None, 1, 4, 7, 1000])
def test_splits_are_nonempty_and_stable_as_corpus_grows(make_corpus, run_ingest, speakers):
    before = {}
    for utterance_count in (3, 4, 6, 12, 40):
        splits = run_ingest(make_corpus(utterance_count, speakers)).splits
        assert set(splits.values()) == ALL_SPLITS and splits.items() >= before.items()
        before = splits


def test_larger_corpus_keeps_assignments_without_split_state(make_corpus, run_ingest):
    before = run_ingest(make_corpus(60, speakers=60)).splits
    Path("splits.json").unlink()
    assert run_ingest(make_corpus(90, speakers=90)).splits.items() >= before.items()


def test_few_speakers_warns_and_too_little_audio_raises(make_corpus, run_ingest):
    assert "recordings are held out" in run_ingest(make_corpus(10, speakers=2)).notes[0]
    with pytest.raises(SonantError, match="too little transcribed audio"):
        run_ingest(make_corpus(2))


def test_one_subtitled_recording_is_split_by_segment(write_audio, write_file, run_ingest):
    write_audio("c/talk.wav", 9)
    write_file("c/talk.srt", "".join(f"{n}\n00:00:0{n},000 --> 00:00:0{n + 1},000\nhi\n\n" for n in range(9)))
    result = run_ingest("c")
    assert len(result.splits) == 9 and set(result.splits.values()) == ALL_SPLITS


def test_speaker_with_most_audio_stays_in_train(make_corpus, write_audio, run_ingest):
    splits = run_ingest(make_corpus(10, speakers=10)).splits
    held_out = next(id for id, split in splits.items() if split == "test")
    write_audio(f"list-clips/{held_out}.wav", 30)
    assert run_ingest("list.csv").splits == splits
    Path("splits.json").unlink()
    assert run_ingest("list.csv").splits[held_out] == "train"


@pytest.mark.parametrize(("speakers", "dev_size"), [(4, 6), (3, 8), (1, 6), (None, 6)])
def test_one_source_is_halved_into_dev_and_test(make_corpus, run_ingest, speakers, dev_size):
    train, held_out_source = (
        make_corpus(10, 5, "a.csv"),
        {"path": make_corpus(12, speakers, "b.csv"), "split": "dev+test"},
    )
    result = run_ingest(train, held_out_source)
    sizes = result.audio.groupby(["source", "split"]).size().to_dict()
    assert sizes == {("a.csv", "train"): 10, ("b.csv", "dev"): dev_size, ("b.csv", "test"): 12 - dev_size}
    if speakers in (3, 4):
        assert result.audio.groupby("speaker")["split"].nunique().max() == 1
    assert run_ingest(held_out_source, train).splits == result.splits


def test_halves_are_stable_as_speakers_are_added(make_corpus, run_ingest):
    train, before = make_corpus(2, 2, "a.csv"), {}
    for count in 2, 3, 6, 9:
        splits = run_ingest(train, {"path": make_corpus(count, count, "b.csv"), "split": "dev+test"}).splits
        assert splits.items() >= before.items() and list(splits.values()).count("test") == count // 2
        before = splits


def test_sets_drawn_from_a_training_source_survive_a_new_source(make_corpus, run_ingest):
    source = {"path": make_corpus(6, 6, "a.csv"), "split": "train"}
    before = run_ingest(source).splits
    assert run_ingest(source, make_corpus(5, 5, "b.csv")).splits.items() >= before.items()


def test_one_utterance_cannot_be_halved(make_corpus, run_ingest):
    result = run_ingest(
        make_corpus(10, 5, "a.csv"), {"path": make_corpus(1, 1, "b.csv"), "split": "dev+test"}
    )
    assert result.splits["b0"] == "dev" and set(result.splits.values()) == ALL_SPLITS


def test_provided_dev_and_test_sets_are_preserved(make_corpus, run_ingest):
    train, test = make_corpus(20, 10, "train.csv"), make_corpus(5, 5, "test.csv")
    splits = run_ingest(train, test).audio.groupby("source")["split"].agg(set).to_dict()
    assert splits == {"train.csv": {"train", "dev"}, "test.csv": {"test"}}
    splits = (
        run_ingest(train, test, {"path": make_corpus(3), "split": "dev"})
        .audio.groupby("source")["split"]
        .agg(set)
    )
    assert splits.to_dict() == {"train.csv": {"train"}, "test.csv": {"test"}, "list.csv": {"dev"}}


@pytest.fixture
def held_out(make_corpus, write_audio, write_file):
    """Sources covering all splits, and the samples of the only test utterance."""
    samples = write_audio("secret.wav", 3)
    test = write_file("test.csv", "audio,text\nsecret.wav,The secret words\n")
    return [make_corpus(3, name="train.csv"), make_corpus(2, name="dev.csv"), test], samples


def test_copies_of_test_audio_are_excluded_from_training(held_out, write_audio, write_file, run_ingest):
    sources, samples = held_out
    write_audio("more/copy.flac", samples=samples)
    write_file("more/copy.txt", "other words")
    write_audio("more/stereo.wav", samples=np.tile(samples, 2))
    write_audio("more/excerpt.wav", samples=samples[5_000:40_001])
    background = write_audio("more/fresh.wav", 100)[::-1]
    write_audio(
        "more/long.wav", samples=np.concatenate([background[:400_123], samples, background[400_123:]])
    )
    result = run_ingest(*sources, "more", max_duration_s=30)
    kept = result.audio[result.audio["source"] == "more"]
    assert {id.partition("-")[0] for id in kept.index} == {"fresh", "long"}
    assert result.rejects == {"same audio as in test": 4} and "long-piece0002" not in kept.index
    assert result.splits["secret"] == "test"


def synthesize_voice(seed, sample_rate):
    """Three seconds of a harmonic signal with varying pitch and amplitude, at any `sample_rate`."""
    rng, times = np.random.default_rng(seed), np.arange(3 * sample_rate) / sample_rate
    phase = 2 * np.pi * (rng.uniform(100, 200) * times + 5 * np.sin(3 * times))
    voice = sum(np.cos(harmonic * phase) / harmonic for harmonic in range(1, 6))
    return 0.3 * voice * np.sin(7 * times) ** 2


def test_transcoded_copies_are_excluded_but_other_takes_are_kept(held_out, write_audio, run_ingest):
    sources, _ = held_out
    write_audio("secret.wav", samples=synthesize_voice(0, 16_000))
    write_audio("more/quieter.wav", samples=synthesize_voice(0, 16_000) / 2)
    write_audio("more/resampled.flac", sample_rate=44_100, samples=synthesize_voice(0, 44_100))
    write_audio("more/lossy.mp3", samples=synthesize_voice(0, 16_000))
    write_audio("more/take.wav", samples=synthesize_voice(1, 16_000))
    write_audio(
        "more/ending.wav",
        samples=np.append(synthesize_voice(0, 16_000)[:40_000], synthesize_voice(1, 16_000)[:8000]),
    )
    kept = run_ingest(*sources, "more").audio.query("source == 'more'")
    assert set(kept.index) == {"take", "ending"}


def test_shared_word_or_silence_is_not_leakage(held_out, write_audio, run_ingest):
    sources, samples = held_out
    samples[:8000] = 0
    write_audio("secret.wav", samples=samples)
    other = write_audio("more/word.wav", 3)
    other[:20_000] = samples[:20_000]
    write_audio("more/word.wav", samples=other)
    write_audio("more/silence.wav", samples=np.zeros(16_000))
    assert not run_ingest(*sources, "more").rejects


def test_only_segments_that_overlap_test_are_leaks(make_corpus, write_audio, write_file, run_ingest):
    write_audio("call.wav", 6)
    rows = {"before": "0,2,train", "held": "2,4,test", "across": "3.5,5,train", "after": "4,6,train"}
    write_file(
        "calls.csv",
        "id,audio,text,start,end,split\n"
        + "".join(f"{id},call.wav,hi,{cells}\n" for id, cells in rows.items()),
    )
    assert set(rows) - set(run_ingest("calls.csv", make_corpus(2, name="dev.csv")).splits) == {"across"}


def test_corpus_repeated_as_audio_or_text_is_excluded(held_out, write_file, run_ingest):
    sources, _ = held_out
    write_file("book.txt", "The secret, words!\nOther words\n")
    result = run_ingest(*sources, "train-clips", "secret.wav", "book.txt")
    assert result.rejects == {
        "untranscribed copy of a transcribed utterance": 3,
        "same audio as in test": 1,
        "same text as in test": 1,
    }


def test_untranscribed_audio_under_test_directory_is_not_pretrained_on(write_audio, inspect_corpus):
    write_audio("c/train/a.wav")
    write_audio("c/test/b.wav")
    for use in ("audio", "all"):
        report = inspect_corpus("c", use=use)
        assert (list(report.kept), report.rejected) == (["a"], {"b": "reserved by the source for test"})


def test_later_source_corrects_transcript_in_place(make_corpus, write_file, run_ingest):
    before = run_ingest(make_corpus(12, speakers=6)).splits
    audio_table = hash_paths([Path("out/audio.parquet")])
    ids = [next(id for id in before if before[id] == split) for split in ("train", "test")]
    fixes = write_file("fixes.csv", "audio,text\n" + "".join(f"list-clips/{id}.wav,fixed\n" for id in ids))
    result = run_ingest("list.csv", fixes)
    assert len(result.text) == 12 and set(result.text.query("text == 'fixed'").index) == set(ids)
    assert hash_paths([Path("out/audio.parquet")]) == audio_table
    assert result.rejects == {"merged as a correction": 2} and not result.invalid_kinds
    assert result.notes == ["fixes.csv: replaces the transcripts of 2 earlier row(s)."]
    assert "had 'words " in Path("out/rejects.csv").read_text()


def test_declared_test_reference_is_corrected_but_not_by_training_rows(held_out, write_file, run_ingest):
    sources, _ = held_out
    fixes = write_file("fixes.csv", "audio,start,end,text\nsecret.wav,0,2.99,Other words\n")
    assert run_ingest(*sources, fixes).text["text"]["secret"] == "Other words"
    result = run_ingest(*sources, {"path": fixes, "split": "train"})
    assert result.text["text"]["secret"] == "The secret words"
    assert result.rejects == {"same audio as in test": 1}


def test_conflicting_manifests_in_one_directory_raise(write_audio, write_file, inspect_corpus):
    write_audio("c/a.wav")
    write_file("c/all.csv", "audio,text\na.wav,one\n")
    write_file("c/fixes.csv", "audio,text\na.wav,won\n")
    with pytest.raises(SonantError, match=r"all\.csv:2 and c/fixes\.csv:2 give different transcripts"):
        inspect_corpus("c")


def test_first_draw_is_balanced_and_stored_draw_is_kept(write_audio, write_file, run_ingest):
    # The hash selects the first name for dev, and that speaker has four times the usual row count.
    names = sorted((f"s{index}" for index in range(20)), key=lambda name: hash_name(f"speaker {name}"))
    speakers = [names[0]] * 16 + names[1:] * 4
    write_audio("all.wav", len(speakers) / 4)
    rows = (f"all.wav,{n / 4},{(n + 1) / 4},a b c,{name}\n" for n, name in enumerate(speakers))
    write_file("list.csv", "audio,start,end,text,speaker\n" + "".join(rows))

    write_file("splits.json", '{"drawn": true}')
    stored = run_ingest("list.csv", dev_share=0.12)
    assert names[0] in set(stored.audio.query("split == 'dev'")["speaker"])
    assert "expect a 95% interval of about ±" in stored.intervals[0]

    Path("splits.json").unlink()
    result = run_ingest("list.csv", dev_share=0.12)
    for split in ("dev", "test"):
        counts = result.audio[result.audio["split"] == split]["speaker"].value_counts()
        assert counts.max() <= counts.sum() / 2 and 8 <= counts.sum() <= 20
    assert run_ingest("list.csv", dev_share=0.12).splits == result.splits
