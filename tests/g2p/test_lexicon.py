import pytest

from sonant import G2P
from sonant.errors import SonantError


@pytest.fixture
def pronounce(tmp_path):
    """Writes `content` as a lexicon and returns the phones of each word of `line`."""

    def pronounce_line(content, line, lang="en"):
        path = tmp_path / "lexicon.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [" ".join(word.phones) for word in G2P(lang, lexicon=path)(line)]

    return pronounce_line


@pytest.mark.parametrize(
    "content",
    [
        ";;; mine\nZORBÉ  Z UW1 B\nZORBÉ(1)  Z AO1 B\n".encode("latin-1"),
        ";;; # CMUdict\nZORBÉ  Z UW1 B\n",
        "zorbe Z UW1 B # a name\nzorbe(2) Z AO1 B\n",
        "!SIL SIL\n<UNK> SPN\nzorbe\tZ UW1 B\nzorbe\tZ AO1 B\n",
        "zorbe 0.9 z uw1 b\n",
        "\ufeffZorbe  Z UW1 B \r\n\r\n",
    ],
    ids=["cmudict 0.7b", "0.7b in utf-8", "cmudict", "kaldi", "lexiconp", "windows"],
)
def test_formats(pronounce, content):
    assert pronounce(content, "Zorbe") == ["Z UW1 B"]


def test_suffixes_apply_to_lexicon_stems(pronounce):
    stems = "finch F IY1 N CH\nyak Y AA1 K\ngnu G N UW1\n"
    assert pronounce(stems, "the finch's, the yak's, the gnu's")[1::2] == [
        "F IY1 N CH IH0 Z",
        "Y AA1 K S",
        "G N UW1 Z",
    ]
    assert pronounce(stems, "finches yaks gnus finched") == [
        *("F IY1 N CH IH0 Z", "Y AA1 K S", "G N UW1 Z", "F IY1 N CH T")
    ]


def test_stem_entry_does_not_affect_unrelated_word(pronounce):
    assert pronounce("doe D OW2\n", "does") == ["D AH1 Z"]


def test_lexicon_overrides_heteronyms_and_acronyms(pronounce):
    assert pronounce("read R AA1 D\nsql S IY1 K W AH0 L\n", "I read SQL")[1:] == [
        "R AA1 D",
        "S IY1 K W AH0 L",
    ]


@pytest.mark.parametrize(
    ("content", "line", "phones"),
    [
        ("read R EH1 D\nread(2) R IY1 D\n", "Please read", "R IY1 D"),
        ("read R IY D\nread R EH D\n", "SHE HAD READ", "R EH D"),
        ("read ɹ iː d\nread ɹ ɛ d\n", "She had read", "ɹ iː d"),
        ("conduct K AA1 N D AH0 K T\nconduct K AA0 N D AH1 K T\n", "We will conduct", "K AA0 N D AH1 K T"),
        ("wind W AY1 N\nwind W IH1 N\n", "the north wind's", "W IH1 N Z"),
        ("us AH1 S\nus Y UW2 EH1 S\n", "in the US", "Y UW2 EH1 S"),
        ("us AH1 S\nus Y UW2 EH1 S\n", "HELP US", "AH1 S"),
        ("resume R IH0 Z UW1 M\nresume R EH1 Z UW0 M EY2\n", "my résumé", "R EH1 Z UW0 M EY2"),
    ],
)
def test_context_selects_among_lexicon_entries(pronounce, content, line, phones):
    assert pronounce(content, line)[-1] == phones


def test_context_selects_among_polyphone_entries(pronounce):
    assert pronounce("行 xing2\n行 hang4\n", "银行，行走", "zh")[1:3] == ["h ang4", "x ing2"]
    assert pronounce("行 xing2\n", "银行", "zh")[1] == "x ing2"


def test_entries_may_contain_hyphens_digits_and_symbols(pronounce):
    content = "co-op K UW1 P\nR2D2 AA1 R T UW1\nC++ S IY1 P\n"
    assert pronounce(content, "co-op, r2d2, C++ co") == ["K UW1 P", "AA1 R T UW1", "S IY1 P", "K OW1"]


def test_full_dictionary_does_not_override_normalization(pronounce):
    content = "dr D R AY1 V\ndr. D R AY1 V\na AH0\na(2) EY1\n"
    assert pronounce(content, "Dr. Fox got an A.")[::4] == ["D AA1 K T ER0", "EY1"]


def test_mandarin_entries_accept_syllables_or_initials_and_finals(pronounce):
    assert pronounce("银行 yin2 xing2\n长 ch ang2\n", "银 行长", "zh") == ["y in2 x ing2", "ch ang2"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no entries"),
        ("cat K AE1 T\ndog\n", "line 2"),
        ("cat,K AE1 T\n", "line 1"),
        ("K AE1 T\tcat\n", "line 1"),
        ("word\tpronunciation\ncat\tK AE1 T\n", "line 1"),
        ("cat K AE1 T\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_lexicon_is_rejected(pronounce, content, message):
    with pytest.raises(SonantError, match=message):
        pronounce(content, "cat")


def test_missing_lexicon_is_named_in_error(tmp_path):
    with pytest.raises(SonantError, match=r"cannot read .*nowhere"):
        G2P(lexicon=tmp_path / "nowhere")
