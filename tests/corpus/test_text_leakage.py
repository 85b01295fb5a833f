import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

from sonant.corpus import text_overlap, text_stream
from sonant.corpus.manifest import ManifestEntry
from sonant.corpus.segments import ValidatedSource
from sonant.corpus.settings import IngestSettings, Source

LONG = "the ferry left the harbour at dawn with twenty five passengers and a goat"
SHORT = ["close the window", "what about the bus", "yes"]


def remove_leaks(text, transcripts, lang="en"):
    """Returns the remaining lines of `text`."""
    entries = [ManifestEntry("", str(index), text=line) for index, line in enumerate(text.splitlines())]
    held_out = [
        SimpleNamespace(id="u", split="test", has_text=True, entry=ManifestEntry("", text=line))
        for line in transcripts
    ]
    book = ValidatedSource(
        "book", Source(path=".", lang=lang), "table", segments=held_out, text_entries=entries
    )
    blocks = text_stream.stream_text([book], IngestSettings(deduplicate_text=False))
    return [line for block in blocks for line in block["text"].to_pylist()]


@pytest.mark.parametrize(
    "leak",
    [
        LONG.upper(),
        "The ferry left the harbour, at dawn - with 25 passengers (and a goat)",
        "The ferry left the harbor at dawn with twenty-five pas-\nsengers and a goat",
        textwrap.fill(LONG, 12),
        LONG.partition("left ")[2],
    ],
)
def test_overlap_is_cut_and_the_rest_is_kept(leak):
    assert remove_leaks(f"It was cold. {leak}. Nobody waved.", [LONG]) == ["It was cold.", "Nobody waved."]


@pytest.mark.parametrize("template", ["1272-128104-0000 {}", "utt_a {}", "anna\t{}", "LJ001|{}"])
def test_lines_with_ids_are_removed_whole(template):
    lines = [template.format(text.upper()) for text in (LONG, *SHORT, "other words")]
    assert remove_leaks("\n".join(lines), [LONG, *SHORT]) == lines[-1:]


def test_short_utterances_are_removed_only_as_sentences():
    ordinary = ["Please close the window now.", "Yes, I said yes to it.", "And what about the bus driver?"]
    assert remove_leaks("\n".join(ordinary), SHORT) == ordinary
    assert remove_leaks("Come in. Close the\nwindow! Yes. Sit down.", SHORT) == ["Come in.", "Sit down."]
    assert remove_leaks(f"{SHORT[0]} {SHORT[1]}\n{SHORT[1]} {LONG} {SHORT[0]}", [LONG, *SHORT]) == []


def test_chinese_is_matched_by_character():
    transcripts = ["今年 的 房价 比 去年 上涨 了 百分之 二十五", "谢谢"]
    text = "他说今年的房价，比去年\n上涨了25%。谢谢！我们谢谢大家。"
    assert remove_leaks(text, transcripts, "zh") == ["他说", "我们谢谢大家。"]


@pytest.mark.parametrize("numbers", [("25", "fünfundzwanzig"), ("fünfundzwanzig", "25")])
def test_numbers_that_the_normalizer_does_not_expand(numbers):
    written, spoken = (f"Er hat gestern {number} Äpfel für uns gekauft" for number in numbers)
    assert remove_leaks(f"So war es. {written}.", [spoken.lower()], "de") == ["So war es."]


def test_spelled_acronym_matches_its_written_form():
    assert remove_leaks("今天。日本IDC统计显示。", ["日本 I D C 统计 显示"], "zh") == ["今天。"]


def test_overlap_across_blocks_is_removed(monkeypatch):
    monkeypatch.setattr(text_stream, "_MANIFEST_BATCH_SIZE", 14)
    monkeypatch.setattr(text_stream, "_BLOCK_CHARACTERS", 1)
    padding = ["before"] * 8
    assert remove_leaks("\n".join([*padding, *LONG.split(), "after"]), [LONG]) == [*padding, "after"]


def test_alignment_work_is_linear_in_repetitive_text(monkeypatch):
    token_counts, align_prefixes = [], text_overlap._align_prefixes

    def count_tokens(text, reference):
        token_counts[-1] += (text.ends - text.starts).sum()
        return align_prefixes(text, reference)

    monkeypatch.setattr(text_overlap, "_align_prefixes", count_tokens)
    for repetition_count in (200, 800):
        token_counts.append(0)
        assert remove_leaks("the ferry left us " * repetition_count, [LONG])
    assert token_counts[1] < 4.2 * token_counts[0]


def test_ingest_counts_removed_spans(make_corpus, write_audio, write_file, run_ingest):
    write_audio("a.wav", 4)
    test = write_file("test.csv", f"audio,text\na.wav,{LONG}\n")
    result = run_ingest(
        make_corpus(5, 5), test, write_file("book.txt", f"It was cold. {LONG}. Nobody waved.\n")
    )
    assert list(result.text.query("not paired")["text"]) == ["It was cold.", "Nobody waved."]
    assert (
        result.rejects == {"same text as in test": 1}
        and "book.txt: removed 76 characters" in result.notes[-1]
    )
    assert "the rest of the line is kept" in Path("out/rejects.csv").read_text()
