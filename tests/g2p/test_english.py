import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sonant import G2P
from sonant.errors import SonantError
from sonant.g2p.seq2seq import predict_phones
from sonant.g2p.words import ARPABET
from sonant.text.normalizer import normalize

FRAGMENTS = [*"aAI s'-.,$1 2é②Ж中’", "read", "WIND", "zorb", "NHS", "Dr", "[noise]", "re", "ed"]
lines = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join) | st.text(max_size=12)


@pytest.fixture(scope="module")
def g2p():
    return G2P()


def get_pronunciation(words, text):
    word = next(word for word in words if word.text == text)
    return " ".join(word.phones), word.source


@pytest.mark.parametrize("case", [str, str.upper])
@pytest.mark.parametrize(
    ("line", "word", "phones"),
    [
        ("They read the news every morning", "read", "R IY1 D"),
        ("She had read it twice", "read", "R EH1 D"),
        ("The wind dropped", "wind", "W IH1 N D"),
        ("Please wind the clock", "wind", "W AY1 N D"),
        ("he caught a bass", "bass", "B AE1 S"),
        ("she plays bass", "bass", "B EY1 S"),
        ("“Café №5”: the wind’s howl", "wind's", "W IH1 N D Z"),
    ],
)
def test_heteronyms(g2p, case, line, word, phones):
    assert get_pronunciation(g2p(case(line)), word) == (phones, "heteronym")


@pytest.mark.parametrize(
    ("line", "word", "phones", "source"),
    [
        ("well-known", "known", "N OW1 N", "dictionary"),
        ("step ②", "two", "T UW1", "dictionary"),
        ("the yak's", "yak's", "Y AE1 K S", "ending"),
        ("two gnus", "gnus", "N UW1 Z", "ending"),
        ("John'll go", "john'll", "JH AA1 N AH0 L", "ending"),
        ("swingin' low", "swingin", "S W IH1 NG IH0 N", "ending"),
        ("the blorf's", "blorf's", "B L AO1 R F S", "guess"),
        ("ChatGPT's", "chatgpt's", "CH AE1 T JH IY1 P IY1 T IY1 Z", "guess"),
        ("OpenAI", "openai", "OW1 P AH0 N EY1 AY1", "guess"),
        ("hmmmm", "hmmmm", "HH M", "dictionary"),
        ("my résumé", "resume", "R EH1 Z AH0 M EY2", "dictionary"),
        ("re-enter", "re", "R IY0", "dictionary"),
        ("the US army", "us", "Y UW1 EH1 S", "spelt"),
        ("GIVE US BREAD", "us", "AH1 S", "dictionary"),
        ("at NASA", "nasa", "N AE1 S AH0", "dictionary"),
        ("two GPUs", "gpus", "JH IY1 P IY1 Y UW1 Z", "spelt"),
        ("MY GPU", "gpu", "JH IY1 P IY1 Y UW1", "spelt"),
        ("call AT&T", "at", "EY1 T IY1", "spelt"),
        ("a β-blocker", "β", "B EY1 T AH0", "spelt"),
        ("in Москва", "москва", "м о с к в а", "letters"),
        ("[NOISE]", "[noise]", "[noise]", "symbol"),
    ],
)
def test_pronunciations_and_sources(g2p, line, word, phones, source):
    assert get_pronunciation(g2p(line), word) == (phones, source)


@pytest.mark.parametrize(
    "line",
    ["M A R K", "A SEVEN", "a b c", "PLAN A IS GOOD", "Vitamin A helps", "at 5 a.m.", "an A4 page", "A"],
)
def test_the_letter_a(g2p, line):
    assert get_pronunciation(g2p(line), "a")[0] == "EY1"


@pytest.mark.parametrize(
    "line",
    ["A dog barked.", "AM I A MAN", "A THREE YEAR OLD", "It was a, well, dog", "1½", "I saw A Day in May"],
)
def test_the_article_a(g2p, line):
    assert get_pronunciation(g2p(line), "a")[0] == "AH0"


def test_spans_index_the_original_line(g2p):
    line = "“Cafe\u0301” ﬁsh $25"
    assert [(word.text, line[word.start : word.end]) for word in g2p(line)] == [
        ("cafe", "Cafe\u0301"),
        ("fish", "ﬁsh"),
        ("twenty", "$25"),
        ("five", "$25"),
        ("dollars", "$25"),
    ]


def test_ambiguous_and_oov_words_fall_back_to_letters():
    words = G2P(ambiguous="letters", unknown="letters")("the cat will read zorb")
    assert [word.text for word in words if word.source == "letters"] == ["the", "will", "read", "zorb"]
    assert words[-1].phones == ("z", "o", "r", "b")


@pytest.mark.parametrize(
    ("options", "message"), [({"heteronyms": "best"}, "heteronyms"), ({"lexicn": "x"}, "lexicn")]
)
def test_invalid_option_is_named_in_error(options, message):
    with pytest.raises(SonantError, match=message):
        G2P(**options)


def test_non_string_line_is_named_in_error(g2p):
    with pytest.raises(SonantError, match="line 2 is nan"):
        g2p.convert(["hello", float("nan")])


def test_seq2seq_matches_g2p_en_and_splits_long_words(g2p):
    phones = predict_phones(["activationist", "macroinvertebrates", "zorbling" * 20])
    assert " ".join(phones["activationist"]) == "AE2 K T IH0 V EY1 SH AH0 N IH0 S T"
    assert phones["macroinvertebrates"] == tuple(g2p.phones("macro invertebrates"))
    assert phones["zorbling" * 20].count("Z") == 20


@settings(max_examples=300)
@given(line=lines)
def test_no_word_is_dropped(g2p, line):
    words = g2p(line)
    assert "".join(word.text for word in words) == normalize(line).replace(" ", "")
    for word in words:
        assert word.phones
        assert 0 <= word.start < word.end <= len(line)
        assert word.source in ("letters", "symbol") or ARPABET.issuperset(word.phones)


@given(batch=st.lists(lines, max_size=5))
def test_output_is_invariant_to_batching(g2p, batch):
    assert g2p.convert(batch) == [g2p(line) for line in batch]
