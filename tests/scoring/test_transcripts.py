import json
import re

import pytest

from sonant.errors import SonantError
from sonant.scoring.file_scoring import score_files
from sonant.scoring.transcript_files import MAX_LINE_CHARACTERS

REFERENCE = "u1 the cat sat\nu2 café au lait\n"
HYPOTHESIS = "u2 café olé\nu1 the cat sat\n"


@pytest.fixture
def write_files(tmp_path):
    def write(reference, hypothesis, suffix=".txt"):
        paths = tmp_path / f"ref{suffix}", tmp_path / f"hyp{suffix}"
        for path, text in zip(paths, (reference, hypothesis), strict=True):
            path.write_bytes(text.encode() if isinstance(text, str) else text)
        return paths

    return write


def test_missing_hypothesis_counts_as_deletions_and_is_reported(sonant, write_files):
    process = sonant("score", *write_files("u1 yes\nu2 one two three\n", "u1 yes\nu3 stray\n"), "--json")
    result = json.loads(process.stdout)
    names = "wer", "words", "substitutions", "deletions", "insertions", "missing", "extra"
    assert [result[name] for name in names] == [75, 4, 0, 3, 0, ["u2"], ["u3"]]
    assert (process.returncode, result["cer"]) == (0, 78.57)
    assert (result["normalizer"], result["normalizer_version"]) == ("sonant-spoken-1 (en)", 2)
    assert "deleted: u2" in process.stderr and "not scored: u3" in process.stderr


def test_score_command_prints_pooled_wer_and_normalizer(sonant, write_files):
    nine = "u2 one two three four five six seven eight nine\n"
    output = sonant("score", *write_files(f"u1 yes\n{nine}", f"u1 no\n{nine}")).stdout
    assert output.startswith("WER 10.00% (95% interval") and "sonant-spoken-1 (en)" in output


@pytest.mark.parametrize(
    ("reference", "hypothesis", "options", "wer"),
    [
        ("FORTY TWO", "42", {}, 0),
        ("the cat's bowl", "the cat is bowl", {}, 66.67),
        ("Well, [noise] it’s Dr. Fox.", "well it's doctor fox", {}, 0),
        ("我有三个", "我 有 3 个", {}, 0),
        ("il a été", "il à été", {"lang": "fr"}, 33.33),
        ("Yes [noise] no", "yes no", {"verbatim": True}, 66.67),
        ("ma má mà", "ma ma ma", {}, 66.67),
        ("Maße da", "masse đa", {}, 100),
        ("İstanbul güzel", "istanbul güzel", {}, 0),
        ("İstanbul güzel", "İstanbul güzel".lower(), {}, 0),
        ("IŞIK Irmak I", "ışık ırmak i", {}, 0),
        ("sık", "sik", {}, 100),
        ("SIK", "sik", {"lang": "tr"}, 100),
        ("die Straße", "DIE STRASSE", {"lang": "de"}, 0),
        ("ΟΔΟΣ", "οδοσ", {}, 0),
        ("今日 は 雨 です", "今日は雨です", {"lang": "ja"}, 0),
        ("今日 は 雨 です", "今日は晴です", {"lang": "ja"}, 16.67),
        ("コーヒー を iPhone で 3 回", "コーヒーをiPhoneで3回", {}, 0),
        ("ฉัน ดื่ม น้ำ", "ฉันดื่มน้ำ", {"lang": "th"}, 0),
        (" ".join("ฉันดื่มน้ำ"), "ฉันดื่มน้ำ", {}, 0),
        ("ຂອບ ໃຈ", "ຂອບໃຈ", {"lang": "lo"}, 0),
        ("ខ្ញុំ\u200bស្រឡាញ់ អ្នក", "ខ្ញុំស្រឡាញ់អ្នក", {"lang": "km"}, 0),
        ("မြန်မာ စကား", "မြန်မာစကား", {"lang": "my"}, 0),
        ("Ինչո՞ւ oʻz don`t col·lecció", "ինչու o‘z don't x", {}, 25),
        ("naïve", "naive", {"lang": "en"}, 0),
        ("a b", "a <unk> <UNK> b", {}, 100),
        ("a <unk> b <unk>", "a <unk> b", {}, 0),
        ("a b", "", {}, 100),
        ("a", "a b c", {}, 200),
    ],
)
def test_both_sides_are_normalised(write_files, reference, hypothesis, options, wer):
    assert score_files(*write_files(f"u {reference}", f"u {hypothesis}"), **options)["wer"] == wer


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n  " + re.sub(r"(\d) ", r"\1 \t", text).replace("\n", "\t\n\n"),
        lambda text: text.replace("é", "e\u0301").replace(" ", "\u00a0").rstrip(),
        lambda text: "ID\ttext\n" + text,
        lambda text: "file text\n" + text,
        lambda text: "utt ref\n" + text,
        lambda text: "path\tsentence\n" + re.sub(r"(\d) ", r"\1\t", text),
        lambda text: "id\tspeaker\ttext\n" + re.sub(r"(\d) ", r"\1\tanna\t", text),
        lambda text: re.sub(r"(u\d) (.*)", r"\2 (\1)", text),
    ],
)
def test_file_format_variants_score_identically(write_files, reformat):
    expected = score_files(*write_files(REFERENCE, HYPOTHESIS))
    assert score_files(*write_files(reformat(REFERENCE), HYPOTHESIS)) == expected
    assert score_files(*write_files(reformat(REFERENCE), reformat(HYPOTHESIS))) == expected


@pytest.mark.parametrize(
    ("reference", "hypothesis"),
    [
        ("call a\tyes no\ncall b\tgo on", "call_a yes no"),
        ("alpha yes no\nbeta go on", "alpha yes no\ngamma stray"),
        ("1 yes no\n2 go on", "1 yes no"),
        ("the\tyes no\nwe\tgo on", "the\tyes no"),
        ("a yes (uh)\nb no (uh)", "a yes uh"),
    ],
)
def test_varied_id_formats_are_accepted(write_files, reference, hypothesis):
    result = score_files(*write_files(reference, hypothesis))
    assert (result["wer"], result["words"], len(result["missing"])) == (50, 4, 1)


def test_normalizer_name_reflects_settings_and_lang_is_validated(write_files):
    assert score_files(*write_files("u año", "u ano"))["normalizer"] == "sonant-spoken-1 (en; keeps accents)"
    with pytest.raises(SonantError, match="not a language code"):
        score_files(*write_files("u a", "u a"), lang="englsh")


def test_trn_format_is_parsed(write_files):
    assert (
        score_files(*write_files("the cat (s-1)\nsat (s-2)", "(s-2)\nthe cat (s-1)", ".trn"))["wer"] == 33.33
    )


@pytest.mark.parametrize(
    ("reference", "hypothesis", "message"),
    [
        ("u1 a\nu1 b", "u1 a", "ref.txt:2 repeats the id 'u1'"),
        ("u1 a", "u1.wav a", "no id in common"),
        ("", "u1 a", "no words"),
        ("u1\nu2 ...", "u1 a", "no words"),
        ("u1,the cat\nu2,sat down", "u1,the hat\nu2,sit down", "CSV"),
        ("the cat sat on the mat", "the cat sat on a mat", "no ids"),
        ("erase it\nyes", "erase at\nyes", "no ids"),
        ("hola amigo\nbuenos días", "ola amigo\nbuenos días", "no ids"),
        ("u1\tanna\thello", "u1\tanna\tbye", "3 columns"),
        ("id speaker text\nu1 anna hello", "u1 hello", "columns id, speaker, text"),
        ("call a\thello\ncall b yes", "call_a hello", "where the id ends"),
        ('{"id": "u1"}', '{"id": "u1"}', "JSON"),
        (REFERENCE.encode("utf-16"), HYPOTHESIS, "UTF-8"),
        ("u1 a".encode("utf-16-le"), HYPOTHESIS, "UTF-8"),
        (REFERENCE.encode("cp1252"), HYPOTHESIS, "UTF-8"),
        pytest.param("u1 " + "a" * MAX_LINE_CHARACTERS, "u1 a", "limit", id="too long"),
    ],
)
def test_invalid_files_raise_descriptive_errors(write_files, reference, hypothesis, message):
    with pytest.raises(SonantError, match=message):
        score_files(*write_files(reference, hypothesis))
