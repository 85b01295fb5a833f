import gzip
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sonant.errors import SonantError
from sonant.lm.arpa import read_arpa, write_arpa
from sonant.lm.language_model import LanguageModel, split_lm_words
from sonant.lm.ngrams import estimate_kneser_ney
from sonant.lm.trie import get_parents

ARPA = """\\data\\
ngram 1=5
ngram 2=3

\\1-grams:
-99\t<s>\t-0.5
-0.6\t</s>
-1.5\t<unk>
-0.4\tgood\t-0.3
-0.7\tday\t-0.2

\\2-grams:
-0.1\t<s> good
-0.2\tgood day
-0.3\tday </s>

\\end\\
"""


def get_ngram_table(model):
    """Map each n-gram to its log probability and backoff weight."""
    ngrams = [()]
    for parent, label in zip(get_parents(model.trie)[1:], model.trie["label"][1:-1], strict=True):
        ngrams.append((*ngrams[parent], model.words[label]))
    return dict(zip(ngrams[1:], model.trie[["weight", "backoff"]][1:-1].tolist(), strict=True))


def compute_log_prob(table, ngram):
    return (
        table[ngram][0]
        if ngram in table
        else table.get(ngram[:-1], (0, 0))[1] + compute_log_prob(table, ngram[1:])
    )


@given(
    st.lists(st.lists(st.sampled_from([*"abcde好", "<unk>", "</s>"]), max_size=8), max_size=30),
    st.integers(1, 4),
)
def test_probabilities_sum_to_one_for_every_history(sentences, order):
    model = estimate_kneser_ney(sentences, order)
    table = get_ngram_table(model)
    for history in [(), ("e", "e"), *(ngram for ngram in table if len(ngram) < order)]:
        total = sum(math.exp(compute_log_prob(table, (*history, word))) for word in model.words)
        assert total == pytest.approx(1, abs=1e-5)


def test_bigrams_follow_chen_and_goodman():
    sentences = (np.random.default_rng(0).zipf(1.5, (300, 6)) % 200).astype(str).tolist()
    bigrams = Counter(p for words in sentences for p in zip(["<s>", *words], [*words, "</s>"], strict=True))
    n = Counter(bigrams.values())
    y = n[1] / (n[1] + 2 * n[2])
    discount = {k: k - (k + 1) * y * n[k + 1] / n[k] for k in (1, 2, 3)}
    successors = {second: count for (first, second), count in bigrams.items() if first == "2"}
    backoff = sum(discount[min(count, 3)] for count in successors.values()) / sum(successors.values())
    table = get_ngram_table(estimate_kneser_ney(sentences, 2))
    for word, count in successors.items():
        direct = (count - discount[min(count, 3)]) / sum(successors.values())
        assert math.exp(table["2", word][0]) == pytest.approx(
            direct + backoff * math.exp(table[word,][0]), rel=1e-5
        )


def test_unigrams_use_continuation_counts():
    table = get_ngram_table(
        estimate_kneser_ney([["san", "francisco"]] * 9 + [[word, "glasses"] for word in "abc"], 2)
    )
    assert table["glasses",][0] > table["francisco",][0]


def test_arpa_round_trip(tmp_path, monkeypatch):
    monkeypatch.setattr("sonant.lm.arpa._LINE_BATCH_SIZE", 3)
    monkeypatch.setattr("sonant.lm.trie._BATCH_SIZE", 4)
    model = estimate_kneser_ney(
        map(split_lm_words, ["good day", "a good night", "你好 ok", "good day to you"]), 3
    )
    assert {"你", "好", "ok"} < set(model.words)
    write_arpa(model, tmp_path / "lm.arpa")
    loaded = read_arpa(tmp_path / "lm.arpa")
    assert loaded.words == model.words
    np.testing.assert_allclose(loaded.trie.tolist()[1:], model.trie.tolist()[1:], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lm.arpa.gz", gzip.compress(ARPA.encode())),
        ("upper.arpa", ARPA.replace("good", "GOOD").replace("day", "DAY").replace("unk", "UNK").encode()),
        ("windows.lm", ARPA.replace("\n", "\r\n").encode("utf-8-sig")),
        ("spaces.lm", ("Made by hand\n\n" + ARPA.replace("\t", "  ").replace("=", " = ")).encode()),
        ("mixed.arpa", ARPA.replace("1=5", "1=6").replace("-0.4\t", "-3\tGood\t-1\n-0.4\t").encode()),
    ],
)
def test_read_arpa_accepts_format_variants(tmp_path, name, content):
    (tmp_path / "clean.arpa").write_text(ARPA)
    (tmp_path / name).write_bytes(content)
    assert get_ngram_table(read_arpa(tmp_path / name, str.lower)) == get_ngram_table(
        read_arpa(tmp_path / "clean.arpa")
    )


def test_missing_unk_gets_minimum_probability(tmp_path):
    (tmp_path / "lm.arpa").write_text(ARPA.replace("1=5", "1=4").replace("-1.5\t<unk>\n", ""))
    assert math.exp(get_ngram_table(read_arpa(tmp_path / "lm.arpa"))["<unk>",][0]) == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"just some text\n", "no .data. line"),
        (b"mmap lm http://kheafield.com/code format version 5\n\0\0\xff\xfe", "binary"),
        (ARPA[: ARPA.index("-0.3\tday")].encode(), "truncated"),
        (ARPA.replace("2=3", "2=2").encode(), "counts"),
        (ARPA.replace("1=5", "1=9999999999999").encode(), "counts"),
        (ARPA.replace("good day", "good night").encode(), "night is in a 2-gram"),
        (ARPA.replace("-0.7", "nan").encode(), "not a valid log10 weight"),
        (ARPA.replace("-0.7", "90").encode(), "not a valid log10 weight"),
        (ARPA.replace("-0.7", "-0,7").encode(), "-0,7"),
    ],
)
def test_invalid_arpa_error_names_the_cause(tmp_path, content, message):
    (tmp_path / "lm.arpa").write_bytes(content)
    with pytest.raises(SonantError, match=message):
        read_arpa(tmp_path / "lm.arpa")


@pytest.mark.parametrize("field", ["children", "suffix", "weight", "backoff"])
def test_load_rejects_corrupt_trie(tmp_path, field):
    LanguageModel(estimate_kneser_ney([["good", "day"]], 2)).save(tmp_path)
    trie = np.load(tmp_path / "words.npy")
    trie[field][4] = np.nan if field == "weight" else 10**6
    np.save(tmp_path / "words.npy", trie)
    with pytest.raises(SonantError, match="damaged"):
        LanguageModel.load(tmp_path)
