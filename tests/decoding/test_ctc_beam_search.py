import itertools
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from sonant.decoding import beam_search_kernels, ctc_beam_search
from sonant.decoding.results import Transcript
from sonant.decoding.settings import DecodingSettings
from sonant.decoding.strategy import DecodingStrategy
from sonant.errors import SonantError
from sonant.lm.language_model import MAX_PHONES_PER_WORD, LanguageModel, split_lm_words
from sonant.lm.ngrams import estimate_kneser_ney
from sonant.text.settings import TokenSettings
from sonant.text.tokenizers import build_vocabulary

TEXT = ["the cat sat on the mat", "a dog sat on a log", "the cat and the dog", "a cot", "jury quiz"] * 3


def make_strategy(texts=TEXT, kind="char", **settings):
    lm = LanguageModel(estimate_kneser_ney(map(split_lm_words, texts), 3))
    tokens = build_vocabulary(texts, TokenSettings(kind=kind, size=None if kind == "word" else 35))
    return DecodingStrategy(tokens, 4, DecodingSettings(method="beam", **settings), lm)


def make_posteriors(ids, size):
    """One near-one-hot frame per token, each followed by a blank frame."""
    one_hot = np.eye(size)[[symbol for token in ids for symbol in (token, 0)]]
    return one_hot * 0.9999 + 1e-4 / size


def make_log_probs(strategy, text, competitor=None, weight=0.6):
    """Mix the posteriors of `text` and `competitor` (equal token counts), the latter with `weight`."""
    primary, secondary = (
        make_posteriors(strategy.tokens.encode(t), len(strategy.tokens)) for t in (text, competitor or text)
    )
    return np.log(primary * (1 - weight) + secondary * weight).astype("float32")


@pytest.mark.parametrize("kind", ["char", "bpe", "unigram", "word"])
@pytest.mark.parametrize("texts", [TEXT, ["今天天气很好", "我用 iphone 打电话"]])
def test_beam_search_matches_greedy_on_confident_emissions(kind, texts):
    strategy = make_strategy(texts, kind)
    for text in texts[:2]:
        log_probs = make_log_probs(strategy, text)
        result, greedy = strategy(log_probs), strategy.with_settings(method="greedy")(log_probs)
        assert result.text == text
        assert [replace(w, confidence=1) for w in result.words] == [
            replace(w, confidence=1) for w in greedy.words
        ]


def test_lm_resolves_ambiguous_emissions():
    strategy = make_strategy()
    log_probs = make_log_probs(strategy, "the cat sat on the mat", "the cot sat on the mad")
    assert strategy.with_settings(method="greedy")(log_probs).text == "the cot sat on the mad"
    assert strategy(log_probs).text == "the cat sat on the mat"


@pytest.mark.parametrize("kind", ["char", "bpe"])
def test_oov_words_are_recognised(kind):
    strategy = make_strategy(kind=kind)
    assert (
        strategy(make_log_probs(strategy, "the zloty sat on a cats mat")).text
        == "the zloty sat on a cats mat"
    )


@pytest.mark.parametrize("kind", ["char", "bpe"])
@pytest.mark.parametrize("rare_words", ["glycosidic linkage", "methylthioninium"])
def test_lm_does_not_delete_confident_unknown_words(kind, rare_words, monkeypatch):
    strategy = make_strategy([*TEXT, "a lank kid"], kind)
    text, blank_id = f"the {rare_words} sat", strategy.tokens.blank_id
    probabilities = np.exp(make_log_probs(strategy, text)) * 0.99
    probabilities[:, blank_id] += 0.01
    assert strategy(np.log(probabilities)).text == text
    monkeypatch.setattr(ctc_beam_search, "DELETION_COST", 0.0)
    assert len(strategy(np.log(probabilities)).text) < len(text)


def test_lm_resolves_mandarin_homophones():
    strategy = make_strategy(["今天天气很好", "他很生气", "一台机器"] * 3)
    assert strategy(make_log_probs(strategy, "今天天气很好", "今天天器很好")).text == "今天天气很好"


def test_sampled_paths_match_ctc_distribution():
    strategy = replace(make_strategy(["a b"]), lm=None)
    probabilities = np.random.default_rng(1).dirichlet(np.full(len(strategy.tokens), 0.15), 4)
    exact = Counter()
    for path in itertools.product(range(len(strategy.tokens)), repeat=4):
        text = strategy.tokens.decode([token for token, _ in itertools.groupby(path)])
        exact[text] += probabilities[range(4), path].prod()
    result = strategy._beam_search(np.log(probabilities), None, strategy.settings)
    sampled = {
        " ".join(words): n / result.weights.sum()
        for words, n in zip(result.words, result.weights, strict=True)
    }
    assert max(abs(sampled.get(text, 0) - probability) for text, probability in exact.items()) < 0.12


def test_confidence_is_low_only_for_the_ambiguous_word():
    strategy = make_strategy(["the cat sat", "the cot sat"])
    the, ambiguous, sat = (
        w.confidence for w in strategy(make_log_probs(strategy, "the cat sat", "the cot sat", 0.5)).words
    )
    assert min(the, sat) > 0.95 and 0.4 < ambiguous < 0.7


@pytest.mark.parametrize("word", ["cat", "cot"])
@pytest.mark.parametrize("delay", [0, 1])
def test_phoneme_score_resolves_ambiguous_tokens(word, delay):
    strategy = make_strategy(["the cat sat", "the cot sat"])
    pronunciations = np.full((len(strategy.lm.word_lm.words), MAX_PHONES_PER_WORD), -1, np.int16)
    for row, text in list(zip(pronunciations, strategy.lm.word_lm.words, strict=True))[3:]:
        row[:3] = strategy.tokens.encode(text)
    lm = LanguageModel(strategy.lm.word_lm, pronunciations=pronunciations)
    strategy = replace(strategy, lm=lm).with_settings(phone_priors=(0,) * len(strategy.tokens))
    phones = np.roll(make_log_probs(strategy, f"the {word} sat"), delay, 0)
    assert (
        strategy(make_log_probs(strategy, "the cat sat", "the cot sat", 0.5), None, phones).text
        == f"the {word} sat"
    )


@pytest.mark.parametrize("length", [0, 1, 500])
def test_silence_is_empty_regardless_of_word_bonus(length):
    strategy = make_strategy(word_bonus=20, blank_penalty=5)
    log_probs = np.log(np.full((length, len(strategy.tokens)), 0.005, "float32"))
    log_probs[:, strategy.tokens.blank_id] = np.log(0.9)
    assert strategy(log_probs) == Transcript("", ())


def test_non_finite_emissions_do_not_crash():
    strategy = make_strategy(beam=1)
    log_probs = make_log_probs(strategy, "the cat sat")
    log_probs[8], log_probs[10] = np.nan, -np.inf
    assert strategy(log_probs).text.startswith("the")


@pytest.mark.parametrize("with_lm", [True, False])
def test_biasing_boosts_only_complete_phrases(tmp_path, with_lm):
    unbiased = make_strategy()
    unbiased.save(tmp_path)
    biased = DecodingStrategy.load(
        tmp_path if with_lm else None, unbiased.tokens, 4, phrases=["Dr. Zog", "", "Matilda"]
    )
    assert biased.phrases[0] == "doctor zog"
    log_probs = make_log_probs(unbiased, "a doctor zog sat", "a doctor dog sat", 0.05 if with_lm else 0.6)
    assert (unbiased(log_probs).text, biased(log_probs).text) == ("a doctor dog sat", "a doctor zog sat")
    # A partial match gets no bonus.
    assert biased(make_log_probs(unbiased, "the zog sat", "the dog sat", 0.8)).text == "the dog sat"
    assert biased(make_log_probs(unbiased, "a dog sat", "a dog mat", 0.2)).text == "a dog sat"


def test_phrase_bonus_is_capped_per_token():
    strategy = replace(make_strategy(["in september", "in may"], "word"), lm=None, phrases=("september",))
    assert strategy(make_log_probs(strategy, "in may", "in september", 0.4)).text == "in september"
    assert strategy(make_log_probs(strategy, "in may", "in september", 0.01)).text == "in may"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"phrases": ["Москва"]}, "cannot encode phrase"),
        ({"phrases": ["a " * 500]}, "exceeds 200"),
        ({"phrases": ["cat"], "method": "greedy"}, "not greedy"),
        ({"language": "fr"}, "no language tags"),
        ({"method": "rescore"}, "has none"),
        ({"method": "best"}, "one of greedy"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(SonantError, match=message):
        DecodingStrategy.load(None, make_strategy().tokens, 4, **options)


def test_strategy_save_load_round_trip(tmp_path):
    strategy = make_strategy(lm_weight=0.9)
    strategy.save(tmp_path)
    loaded, log_probs = (
        DecodingStrategy.load(tmp_path, strategy.tokens, 4),
        make_log_probs(strategy, "the cat", "the cot"),
    )
    assert (loaded.settings, loaded(log_probs)) == (strategy.settings, strategy(log_probs))
    (tmp_path / "decoding.json").write_text('{"beam": 1000000000}')
    with pytest.raises(SonantError, match="beam"):
        DecodingStrategy.load(tmp_path, strategy.tokens, 4)


def test_jit_falls_back_to_uncached_compilation():
    function = eval("lambda x: x + 1")  # has no source file, so Numba cannot cache it
    assert beam_search_kernels.jit_cached(function)(1) == 2


def test_strategy_does_not_import_numba_torch_or_pandas():
    code = "import sys, sonant.decoding.strategy; print({'numba', 'torch', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
