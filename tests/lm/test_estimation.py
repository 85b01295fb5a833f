import numpy as np
import pyarrow as pa
import pytest

from sonant.lm import external_counting, word_encoding
from sonant.lm.backoff import prune_model, score_corpus
from sonant.lm.estimation import estimate_language_model
from sonant.lm.language_model import split_lm_words
from sonant.lm.ngrams import NGramModel, estimate_kneser_ney
from sonant.lm.settings import LanguageModelSettings
from sonant.lm.trie import BOS, get_parents


def generate_lines(line_count, seed, step=1):
    """A random walk over 60 words. Each `step` is a different domain."""
    increments = np.random.default_rng(seed).zipf(1.7, (line_count, 7)) % 60
    return [" ".join(f"w{word}" for word in row) for row in (step * increments).cumsum(1) % 60]


@pytest.fixture
def estimate(tmp_path, monkeypatch):
    monkeypatch.setattr("sonant.utils.parallel.count_available_cores", lambda: 1)
    monkeypatch.setattr(external_counting, "_PARTITION_WINDOWS", 2000)

    def estimate(transcripts, sources, dev=(), **settings):
        blocks = [
            (name, pa.array(lines[start : start + 700]))
            for name, lines in sources.items()
            for start in range(0, len(lines), 700)
        ]
        transcripts, dev = (pa.array(lines, pa.string()) for lines in (transcripts, dev))
        result = estimate_language_model(
            transcripts, blocks.copy, dev, LanguageModelSettings(**settings), tmp_path
        )
        assert not any(tmp_path.iterdir())
        return result

    return estimate


def assert_normalized(model):
    parents, word_ids = get_parents(model.trie), np.arange(1, len(model.words))
    for node in range(1, len(parents), len(parents) // 15):
        history = []
        while node:
            history.insert(0, model.trie["label"][node])
            node = parents[node]
        corpus = np.array([[BOS, *history, word] for word in word_ids]).ravel()
        log_probs = score_corpus(model.trie, corpus).reshape(len(word_ids), -1)[:, -1]
        assert np.exp(log_probs).sum() == pytest.approx(1, abs=1e-4)


def compute_perplexity(model, lines):
    corpus = word_encoding.encode_lines(pa.array(lines), pa.array(model.words))
    return np.exp(-score_corpus(model.trie, corpus).mean())


@pytest.mark.parametrize("order", [1, 2, 4])
def test_out_of_core_estimate_equals_in_memory_estimate(estimate, order):
    transcripts, text = ["你好 ok", "", "a <s> b", " ok  ü "], generate_lines(1500, 0)
    model = estimate(transcripts, {"text": text}, order=order).model
    expected = estimate_kneser_ney(filter(None, map(split_lm_words, transcripts + text)), order)
    assert model.words == expected.words
    np.testing.assert_allclose(model.trie.tolist(), expected.trie.tolist(), atol=1e-5)


def test_pruned_model_is_normalized_and_independent_of_the_core_count(estimate, monkeypatch):
    arguments = generate_lines(30, 1), {"text": generate_lines(3000, 0)}, generate_lines(200, 2)
    full, pruned = estimate(*arguments, order=4), estimate(*arguments, order=4, max_ngrams=2000)
    assert 1800 < sum(pruned.model.counts) <= 2000 < sum(full.model.counts) / 5
    assert (full.pruned_count, pruned.pruned_count) == (0, len(full.model.trie) - len(pruned.model.trie))
    assert pruned.dev_perplexity < 1.1 * full.dev_perplexity
    assert_normalized(pruned.model)
    monkeypatch.setattr("sonant.utils.parallel.count_available_cores", lambda: 2)
    assert (estimate(*arguments, order=4, max_ngrams=2000).model.trie == pruned.model.trie).all()


def test_large_text_does_not_outweigh_in_domain_data(estimate):
    sources = {"web": generate_lines(4000, 0, step=-1), "notes": generate_lines(150, 3)}
    result = estimate(generate_lines(150, 1), sources, generate_lines(100, 2))
    weights, test = dict(result.weights), generate_lines(100, 4)
    assert (
        weights["transcripts"] + weights["notes"] > 0.7
        and min(weights["transcripts"], weights["notes"]) > 0.2
    )
    unmixed = estimate(generate_lines(150, 1), sources).model
    assert compute_perplexity(result.model, test) < 0.6 * compute_perplexity(unmixed, test)
    assert_normalized(result.model)


def test_vocabulary_has_the_transcripts_words_and_the_most_frequent_others(estimate, monkeypatch):
    monkeypatch.setattr(word_encoding, "_MIN_TRACKED_WORDS", 1)
    text = [f"the cat rare{index}" for index in range(1500)]
    model = estimate(["zebra"], {"text": text}, ["the dog"], max_words=3).model
    assert model.words[3:] == ["cat", "the", "zebra"]


@pytest.mark.parametrize("sources", [{}, {"text": ["only text"]}])
def test_estimate_without_transcripts(estimate, sources):
    result = estimate([], sources, ["only dev"])
    assert not result.weights and np.isfinite(result.dev_perplexity)


def test_entropy_pruning_keeps_the_model_normalized():
    model, test = estimate_kneser_ney(map(str.split, generate_lines(2000, 0)), 4), generate_lines(100, 1)
    pruned = NGramModel(model.words, prune_model(model.trie, 2000))
    assert 1900 < sum(pruned.counts) <= 2000 and pruned.counts[0] == model.counts[0]
    assert compute_perplexity(pruned, test) < 1.15 * compute_perplexity(model, test)
    assert_normalized(pruned)
