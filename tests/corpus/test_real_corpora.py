from collections import Counter

import pytest

from sonant.corpus.readers.registry import detect_format, read_source
from sonant.corpus.settings import Source


@pytest.mark.parametrize(
    ("name", "format", "entry_count", "speaker_count"),
    [
        ("librispeech/train-1h", "librispeech", 286, 24),
        ("librispeech/train-clean-5", "librispeech", 1519, 28),
        ("librispeech/train-other-4", "librispeech", 1255, 12),
        ("librispeech/dev-clean-sample", "librispeech", 461, 40),
        ("aishell1-sample", "aishell", 750, 2),
    ],
)
def test_large_corpora_entry_and_speaker_counts(shared_data, name, format, entry_count, speaker_count):
    assert detect_format(shared_data / name) == format
    entries = list(read_source(Source(path=shared_data / name), format))
    assert len(entries) == entry_count and all(
        entry.text and entry.recording and not entry.error for entry in entries
    )
    assert len({entry.speaker for entry in entries}) == speaker_count


def test_an4_keeps_test_set_and_holds_out_dev_speakers(shared_data, run_ingest):
    result = run_ingest(shared_data / "an4")
    splits = Counter(result.splits.values())
    assert (splits["train"] + splits["dev"], splits["test"], result.rejects) == (948, 130, {})
    assert result.text[result.text["split"] == "test"]["text"].str.split().map(len).sum() == 773
    assert result.audio.groupby("speaker")["split"].nunique().max() == 1


@pytest.mark.parametrize(
    ("name", "kept", "transcribed", "rejected"),
    [
        ("noise", 30, 0, {}),
        ("rir", 5, 0, {}),
        ("text", 29_287, 0, {"duplicate line": 20}),
        ("samples/containers", 7, 1, {}),
        ("samples/kaldi-plain", 2, 2, {}),
        ("samples/kaldi-pipes", 0, 0, {"unsupported pipe command": 3}),
        ("samples/lhotse/cuts.json", 1, 1, {}),
        ("samples/lhotse/supervisions.jsonl.gz", 0, 0, {"unsupported pipe command": 38}),
        ("samples/ljspeech", 8, 8, {}),
        ("samples/nemo/test_manifest.json", 0, 0, {"missing audio": 130}),
    ],
)
def test_every_entry_is_kept_or_rejected(shared_data, inspect_corpus, name, kept, transcribed, rejected):
    report = inspect_corpus(shared_data / name)
    assert (len(report.kept), report.transcribed) == (kept, transcribed)
    assert Counter(reject["kind"] for reject in report.rejects) == rejected
