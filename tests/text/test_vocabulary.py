import io
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from sonant import G2P
from sonant.errors import SonantError
from sonant.g2p.phoneme_labels import build_phone_vocabulary, format_phone_label
from sonant.text.normalizer import normalize
from sonant.text.settings import PhoneSettings, TokenSettings
from sonant.text.tokenizers import build_vocabulary
from sonant.text.vocabulary import load_vocabulary

TEXTS = ["good morning", "it's a good day [noise]", "the night is long", "你好世界 ok [噪音]"]
WORDS = [*" ".join(TEXTS).split(), "你", "世界"]
KINDS = ["char", "word", "bpe", "unigram"]


@pytest.fixture(scope="module", params=KINDS)
def vocabulary(request, tmp_path_factory):
    """Each vocabulary kind, after a save and load round trip."""
    directory = tmp_path_factory.mktemp(request.param)
    build_vocabulary([*TEXTS, "okay"], TokenSettings(kind=request.param, size=60)).save(directory)
    return load_vocabulary(directory)


@given(words=st.lists(st.sampled_from(WORDS), max_size=8))
def test_encode_decode_round_trip(vocabulary, words):
    text = normalize(" ".join(words))
    ids = vocabulary.encode(text)
    assert vocabulary.unknown_id not in ids
    assert vocabulary.decode(ids) == text
    assert vocabulary.decode([i for token_id in ids for i in (token_id, vocabulary.blank_id)]) == text


def test_symbols_are_not_split(vocabulary):
    for symbol in ("[noise]", "[噪音]"):
        assert [vocabulary.pieces[i].lstrip("▁") for i in vocabulary.encode(symbol)] == [symbol]


def test_unseen_symbol_is_one_unknown_token(vocabulary):
    assert vocabulary.decode(vocabulary.encode("good [laugh] day")) == "good <unk> day"


def test_out_of_vocabulary_text_encodes_to_unknown(vocabulary):
    assert vocabulary.unknown_id in vocabulary.encode("good ж")
    assert vocabulary.blank_id not in vocabulary.encode("<blank>")


def test_word_spans_index_their_tokens(vocabulary):
    ids = vocabulary.encode("good morning")
    assert [vocabulary.decode(ids[start:end]) for _, start, end in vocabulary.decode_word_spans(ids)] == [
        "good",
        "morning",
    ]


def test_vocabulary_is_picklable(vocabulary):
    assert pickle.loads(pickle.dumps(vocabulary)).encode(TEXTS[1]) == vocabulary.encode(TEXTS[1])


@pytest.mark.parametrize("kind", ["word", "bpe", "unigram"])
def test_size_limits_the_vocabulary(kind):
    texts = [f"{a}{b}{c}" for a in "abc" for b in "abc" for c in "abc"]
    assert len(build_vocabulary(texts, TokenSettings(kind=kind, size=10))) <= 10


def test_special_token_ids_follow_settings():
    settings = TokenSettings(kind="char", specials=["pad", "unknown", "blank"], specials_at="last")
    vocabulary = build_vocabulary(["ab"], settings)
    assert vocabulary.pieces == ("▁", "a", "b", "<pad>", "<unk>", "<blank>")
    assert (vocabulary.pad_id, vocabulary.unknown_id, vocabulary.blank_id) == (3, 4, 5)


@pytest.mark.parametrize(
    ("content", "text", "pieces"),
    [
        ("| 90\nG 50\nO 40\nD 3\n", "good dog", "G O O D ▁ D O G"),
        ("\ufeff<blank>\r\n<unk>\r\n<space>\r\ng\r\no\r\n<sos/eos>\r\n", "go go", "g o ▁ g o"),
        ("<eps> 0\ngood 1\ndog 2\n#0 3\n", "good dog", "good dog"),
        ("<unk>\t0\n▁go\t-1.5\nod\t-2\no\t-3\n", "good goo", "▁go od ▁go o"),
        ("t\ne\u0301\n", "été", "é t é"),
        ("你好\n世界\n你\n", "你好世界你", "你好 世界 你"),
    ],
    ids=["fairseq", "espnet", "kaldi", "sentencepiece", "decomposed", "chinese words"],
)
def test_custom_token_lists(tmp_path, content, text, pieces):
    (tmp_path / "tokens.txt").write_bytes(content.encode())
    vocabulary = build_vocabulary([text], TokenSettings(file=tmp_path / "tokens.txt"))
    assert [vocabulary.pieces[i] for i in vocabulary.encode(text)] == pieces.split()
    assert vocabulary.decode(vocabulary.encode(text)) == text


def test_custom_sentencepiece_model_matches_reference_after_reload(tmp_path):
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(["GOOD MORNING", "GOOD NIGHT"]),
        model_writer=model,
        model_type="bpe",
        vocab_size=280,
        byte_fallback=True,
        minloglevel=2,
    )
    (tmp_path / "custom.model").write_bytes(model.getvalue())
    build_vocabulary(["good"], TokenSettings(file=tmp_path / "custom.model")).save(tmp_path / "saved")
    (tmp_path / "custom.model").unlink()

    vocabulary = load_vocabulary(tmp_path / "saved")
    ids = vocabulary.encode("good mornéng")
    expected = SentencePieceProcessor(model_proto=model.getvalue()).encode("GOOD MORNÉNG", out_type=str)
    assert [vocabulary.pieces[i] for i in ids] == expected
    assert vocabulary.decode(ids) == "good mornéng"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("custom.model", b"not a model", "not a SentencePiece model"),
        ("tokens.txt", b"", "contains no tokens"),
        ("tokens.txt", b"a 1\nb c\n", "line 2"),
        ("tokens.txt", b"g,1\no,2\n", "does not cover.*g,1 o,2"),
        ("tokens.txt", b"go@@ 1\nod 2\n", "@@"),
        ("tokens.txt", "a\nb\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_token_files_are_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SonantError, match=message):
        build_vocabulary(TEXTS, TokenSettings(file=tmp_path / name))


def test_missing_or_corrupt_vocabulary_raises(tmp_path):
    with pytest.raises(SonantError, match="cannot read"):
        load_vocabulary(tmp_path)
    (tmp_path / "vocabulary.json").write_text("{}")
    with pytest.raises(SonantError, match="corrupt"):
        load_vocabulary(tmp_path)


@pytest.mark.parametrize(
    ("options", "label", "size"),
    [
        ({}, "HH AY <unk> [noise]", 42),
        ({"stress": True}, "HH AY1 <unk> [noise]", 72),
        ({"punctuation": True}, "HH AY , <unk> [noise]", 57),
        ({"word_boundaries": True}, "HH AY | <unk> | [noise]", 43),
        ({"pad_with_spaces": True}, "| HH AY <unk> [noise] |", 43),
        ({"silence": True}, "<sil> HH AY <unk> [noise] <sil>", 43),
        ({"letters": True}, "HH AY z o r b [noise]", 69),
        ({"specials": ["pad", "blank", "unknown"]}, "HH AY <unk> [noise]", 43),
    ],
)
def test_phone_options(tmp_path, options, label, size):
    settings = PhoneSettings(**options)
    words = G2P(punctuation=True, unknown="letters", heteronyms="off")("Hi, zorb [noise]")
    assert format_phone_label(words, settings) == label

    build_phone_vocabulary([label], settings).save(tmp_path)
    vocabulary = load_vocabulary(tmp_path)
    assert len(vocabulary) == size
    assert vocabulary.decode(vocabulary.encode(label)) == label
    assert vocabulary.spec.phones == settings


def test_custom_phone_list_keeps_order_and_must_cover_labels(tmp_path):
    (tmp_path / "phones.txt").write_text("<eps> 0\nHH 1\nAY1 2\n")
    settings = PhoneSettings(file=tmp_path / "phones.txt")
    assert build_phone_vocabulary(["HH AY1"], settings).pieces == ("<blank>", "<unk>", "HH", "AY1")
    with pytest.raises(SonantError, match=r"such as AY\..*stress"):
        build_phone_vocabulary(["HH AY"], settings)
