from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sonant.decoding.generation import Generation, GenerationRequest, find_loop_start
from sonant.decoding.word_timing import align_tokens, compute_dtw_starts, group_words
from sonant.models.whisper.tokenizer import WhisperTokenizer
from whisper_checkpoints import make_tokenizer_backend

TOKENS = WhisperTokenizer(make_tokenizer_backend())


@pytest.mark.parametrize(
    ("tokens", "is_unfinished", "expected"),
    [
        ([1, 2, *[7] * 30], False, 3),
        ([1, *[7, 8, 9] * 12, 4], False, 4),
        ([1, *[7] * 16, 2], False, None),  # a dictated number
        ([*range(10)] * 4, False, None),  # a refrain
        ([*range(10)] * 4, True, 10),
        ([*range(100)], True, None),
        ([], False, None),
    ],
)
def test_loop_detection(tokens, is_unfinished, expected):
    assert find_loop_start(tokens, is_unfinished) == expected


def test_preferred_language_yields_only_to_strong_evidence():
    request = GenerationRequest(preferred_language="en")
    assert request.select_language({"en": 0.1, "zh": 0.9}) == "en"
    assert request.select_language({"en": 1e-4, "zh": 0.99}) == "zh"
    assert request._replace(language="de").select_language({"en": 1, "de": 0}) == "de"
    assert request._replace(language="en").select_language({}) is None


@given(st.integers(1, 6), st.integers(1, 9), st.integers(0, 99))
def test_dtw_matches_the_textbook_recurrence(row_count, column_count, seed):
    costs = np.random.default_rng(seed).normal(size=(row_count, column_count))
    paths = {(-1, -1): (0, [])}
    for row, column in np.ndindex(costs.shape):
        predecessors = (row - 1, column), (row, column - 1), (row - 1, column - 1)
        total, path = min(paths[cell] for cell in predecessors if cell in paths)
        paths[row, column] = total + costs[row, column], [*path, (row, column)]
    expected = dict(reversed(paths[row_count - 1, column_count - 1][1]))
    assert compute_dtw_starts(costs).tolist() == [expected[row] for row in range(row_count)]


def test_tokens_start_where_their_attention_does():
    edges, attention = [0, 20, 31, 70, 100], np.random.default_rng(0).random((3, 4, 100)) * 0.3
    for token, (start, end) in enumerate(pairwise(edges)):
        attention[:, token, start:end] += 1
    np.testing.assert_allclose(align_tokens(attention), edges[:-1], atol=1)


def test_words_keep_punctuation_but_not_its_time_or_probability():
    text = " Né, ja. 你好。我"
    ids = TOKENS.encode_verbatim(text)
    probabilities = np.where(np.isin(ids, TOKENS.encode_verbatim(",.")), 0.1, 0.9)
    words = group_words(Generation(ids, probabilities, np.arange(len(ids) + 1.0), {}, 0), TOKENS)
    assert [word.word for word in words] == [" Né,", " ja.", " 你", "好。", "我"]
    assert [(word.end_s, word.confidence) for word in words[:2]] == [(4, 0.9), (8, 0.9)]
