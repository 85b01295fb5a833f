import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sonant.errors import SonantError
from sonant.g2p.converter import G2P
from sonant.g2p.heteronyms.dataset import extract_examples, read_records
from sonant.g2p.heteronyms.evaluation import evaluate_resolver
from sonant.g2p.heteronyms.model import BUNDLED_MODEL_DIRECTORY
from sonant.g2p.heteronyms.resolver import load_resolver
from sonant.g2p.lexicon import get_package_file

TEST_SET = Path(__file__).with_name("everyday.tsv")
CASES = [
    ("They read the news every morning", "read", "R IY1 D"),
    ("She had read it twice", "read", "R EH1 D"),
    ("The wind dropped", "wind", "W IH1 N D"),
    ("Please wind the clock", "wind", "W AY1 N D"),
    ("he caught a bass", "bass", "B AE1 S"),
    ("she plays bass", "bass", "B EY1 S"),
]


@pytest.fixture(scope="module")
def builtin():
    return load_resolver("builtin")


@pytest.fixture(scope="module")
def contextual():
    try:
        return load_resolver("contextual")
    except SonantError as error:
        if "cannot load the encoder" not in str(error):
            raise
        pytest.skip("the hub is unreachable")


def test_cached_encoder_makes_no_network_request(contextual, monkeypatch):
    monkeypatch.setattr("socket.getaddrinfo", lambda host, *_, **__: pytest.fail(f"DNS lookup of {host}"))
    assert load_resolver("contextual").encoder.output_shape == contextual.encoder.output_shape


def resolve_word(resolver, sentence, word):
    [[phones]] = resolver.resolve([sentence], [[re.search(rf"\b{word}\b", sentence, re.IGNORECASE).span()]])
    return " ".join(phones)


def load_examples(path, resolver):
    examples, skipped = extract_examples(
        read_records([path], resolver.pronunciations), resolver.pronunciations
    )
    assert not skipped
    return examples


@pytest.mark.parametrize("kind", ["builtin", "contextual"])
@pytest.mark.parametrize("style", [str, str.upper, "{}.".format])
@pytest.mark.parametrize(("sentence", "word", "phones"), CASES)
def test_tense_part_of_speech_and_word_sense(request, kind, style, sentence, word, phones):
    assert resolve_word(request.getfixturevalue(kind), style(sentence), word) == phones


def test_repeated_heteronym_is_resolved_per_occurrence():
    words = G2P()("They refuse to collect the refuse.")
    assert [
        " ".join(word.phones) for word in words if word.source == "heteronym" and word.text == "refuse"
    ] == [
        "R IH0 F Y UW1 Z",
        "R EH1 F Y UW2 S",
    ]


@pytest.mark.parametrize(("kind", "min_accuracy"), [("builtin", 97), ("contextual", 97)])
def test_accuracy_on_test_set(request, kind, min_accuracy):
    resolver = request.getfixturevalue(kind)
    assert evaluate_resolver(resolver, load_examples(TEST_SET, resolver))["accuracy"] >= min_accuracy


def test_train_and_test_sets_are_disjoint(builtin):
    def load_sentences(path):
        return {"".join(example.occurrence.to_transcript_style()) for example in load_examples(path, builtin)}

    test_sentences = load_sentences(TEST_SET) | {sentence.upper() for sentence, _, _ in CASES}
    assert not test_sentences & load_sentences(BUNDLED_MODEL_DIRECTORY / "everyday.tsv")


def test_wikipedia_eval_split(builtin, shared_data):
    examples = load_examples(shared_data / "wikipedia-homographs/data/eval", builtin)
    assert len(examples) == 1615
    assert evaluate_resolver(builtin, examples)["accuracy"] >= 95.5
    assert (
        evaluate_resolver(builtin, [example.to_transcript_style() for example in examples])["accuracy"] >= 94
    )


def test_pronunciations_of_a_word_are_distinct(builtin):
    entries = [(pronunciation.word, pronunciation.phones) for pronunciation in builtin.pronunciations.all]
    assert len(set(entries)) == len(entries)


def test_every_word_of_g2p_ens_table_is_covered(builtin):
    lines = get_package_file("g2p_en", "homographs.en").read_text(encoding="utf-8").splitlines()
    assert {line.split("|")[0].lower() for line in lines if not line.startswith("#")} <= builtin.words


@given(st.data(), st.text(max_size=60), st.text(max_size=60))
def test_prediction_is_a_pronunciation_of_the_word(builtin, data, before, after):
    word = data.draw(st.sampled_from(sorted(builtin.words)))
    [[phones]] = builtin.resolve([before + word + after], [[(len(before), len(before) + len(word))]])
    assert phones in {
        pronunciation.phones for pronunciation in builtin.pronunciations.all if pronunciation.word == word
    }


def test_predictions_are_invariant_to_batching(builtin):
    occurrences = [example.occurrence for example in load_examples(TEST_SET, builtin)]
    assert builtin.predict(occurrences * 4) == [builtin.predict([item])[0] for item in occurrences] * 4


@pytest.mark.parametrize("kind", ["builtin", "contextual"])
def test_line_longer_than_encoder_limit(request, kind):
    sentence = "And so on. " * 5000 + "She had read it twice. " + "x" * 50_000
    assert resolve_word(request.getfixturevalue(kind), sentence, "read") == "R EH1 D"


def test_sentences_without_spans_keep_their_index(builtin):
    assert builtin.resolve(["hello", "I will read", ""], [[], [(7, 11)], []]) == [[], [("R", "IY1", "D")], []]


def test_non_heteronym_span_is_rejected(builtin):
    with pytest.raises(SonantError, match="'hello' is not a heteronym"):
        builtin.resolve(["hello"], [[(0, 5)]])


def test_builtin_imports_no_heavy_library():
    code = (
        "import sys; from sonant.g2p.heteronyms.resolver import load_resolver;"
        "load_resolver().resolve(['read'], [[(0, 4)]]);"
        "assert not {'torch', 'nltk', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_pos_follows_the_tagger():
    try:
        resolver = load_resolver("pos")
    except SonantError:
        pytest.skip("NLTK's tagger data is not installed")
    assert resolve_word(resolver, "We will read it", "read") == "R IY1 D"
    assert resolve_word(resolver, "SHE HAD READ IT", "read") == "R EH1 D"
    assert resolve_word(resolver, "They broke the record", "record") == "R EH1 K ER0 D"
    assert resolve_word(resolver, "I didn't record it", "record") == "R IH0 K AO1 R D"


def test_missing_tagger_data_error_gives_download_command(monkeypatch):
    from sonant.g2p.heteronyms.pos_resolver import load_tagger

    monkeypatch.setattr("nltk.data.path", [])
    load_tagger.cache_clear()
    with pytest.raises(SonantError, match=r"nltk\.downloader averaged_perceptron_tagger_eng"):
        load_resolver("pos")
