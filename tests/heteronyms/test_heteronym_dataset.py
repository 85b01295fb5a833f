import json

import pytest

from sonant.errors import SonantError
from sonant.g2p.heteronyms.dataset import extract_examples, read_records
from sonant.g2p.heteronyms.model import BUNDLED_MODEL_DIRECTORY, load_pronunciations
from sonant.g2p.heteronyms.pronunciations import convert_ipa_to_arpabet

TABLE = load_pronunciations(BUNDLED_MODEL_DIRECTORY)
HEADER = '"homograph"\t"wordid"\t"sentence"\t"start"\t"end"\n'


def write_and_load(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    examples, skipped = extract_examples(read_records([path], TABLE), TABLE)
    return [(*example.occurrence, example.label) for example in examples], skipped


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_tsv_offsets_are_bytes(tmp_path, encoding, newline):
    table = HEADER + '"read"\t"read_past"\t"Zoë’s ""diary"" was read."\t21.0\t25\n\n'
    result = write_and_load(tmp_path / "a.tsv", table.replace("\n", newline), encoding)
    assert result == ([('Zoë’s "diary" was ', "read", ".", "read_past")], [])


def test_unbalanced_quote_affects_only_its_row(tmp_path):
    examples, _ = write_and_load(
        tmp_path / "a.tsv", 'wordid\tsentence\nread_present\t"Read on\nbass\tthe bass\n'
    )
    assert examples == [('"', "Read", " on", "read_present"), ("the ", "bass", "", "bass")]


def test_a_manifest_has_one_span_or_several_in_any_order(tmp_path):
    rows = [
        {"text_graphemes": "İİ read", "start_end": [3, 7], "heteronym_span": "READ", "word_id": "read_past"},
        {"text_graphemes": "live/wind", "start_end": [[5, 9], [0, 4]], "word_id": ["wind_nou", "live_adj"]},
    ]
    examples, skipped = write_and_load(tmp_path / "a.json", "\n".join(map(json.dumps, rows)))
    assert [example[1::2] for example in examples] == [
        ("read", "read_past"),
        ("wind", "wind_nou"),
        ("live", "live_adj"),
    ]
    assert not skipped


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ({"start_end": [0, 4]}, "the span contains 'I re'"),
        ({"start_end": [2, 60]}, "not a span within"),
        ({"start_end": [-4, 6.5]}, "two non-negative integers"),
        ({"start_end": None}, "start_end must be"),
        ({"word_id": "wind_nou"}, "its labels are read_present, read_past"),
        ({"word_id": None}, "has no label"),
        ({"word_id": ["read_past", "read_past"]}, "one string for each of the 1 spans"),
        ({"text_graphemes": None}, "--text-field"),
        ({"text_graphemes": "I walk", "heteronym_span": "walk"}, "not a known heteronym"),
    ],
)
def test_invalid_record_is_reported_and_skipped(tmp_path, override, reason):
    valid = {
        "text_graphemes": "I read",
        "start_end": [2, 6],
        "heteronym_span": "read",
        "word_id": "read_past",
    }
    examples, [skipped] = write_and_load(
        tmp_path / "a.jsonl", f"{json.dumps(valid | override)}\n{json.dumps(valid)}\n"
    )
    assert len(examples) == 1
    assert "a.jsonl:1: " in skipped
    assert reason in skipped


def test_unreadable_file_is_rejected(tmp_path):
    with pytest.raises(SonantError, match="not UTF-8"):
        write_and_load(tmp_path / "a.tsv", HEADER, "utf-16")
    with pytest.raises(SonantError, match="lacks sentence"):
        write_and_load(tmp_path / "a.tsv", "wordid,sentence\n")
    with pytest.raises(SonantError, match="cannot read"):
        read_records([tmp_path / "missing.tsv"], TABLE)


def test_ipa_to_arpabet_conversion():
    assert convert_ipa_to_arpabet("ˌoʊvɚ'ʧɑːɹʤ") == ("OW2", "V", "ER0", "CH", "AA1", "R", "JH")


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("tarry\ttarry_adj\tT AA R IY", "ARPAbet with stress"),
        ("tarry\tread_past\tT AA1 R IY0", "already a label of 'read'"),
        ("tarry\t\tT AA1 R IY0", "must not be empty"),
    ],
)
def test_invalid_pronunciation_is_rejected_with_line_number(tmp_path, row, reason):
    (tmp_path / "readings.tsv").write_text(f"homograph\twordid\tphones\n{row}\n")
    with pytest.raises(SonantError, match=f"readings.tsv:2: .*{reason}"):
        TABLE.merge_file(tmp_path / "readings.tsv")


def test_all_wikipedia_labels_have_pronunciations(shared_data):
    assert TABLE.merge_file(shared_data / "wikipedia-homographs/data/wordids.tsv").all == TABLE.all
