import math

import pytest

from sonant.decoding.token_beam import Candidate, TokenBeam

END = 0


def search_tokens(get_probabilities, size, token_limit=100):
    beam = TokenBeam(size, token_limit, END)
    while beam.active:
        beam.advance(
            [
                Candidate(parent, row, token, math.log(probability))
                for row, parent in enumerate(beam.active)
                for token, probability in get_probabilities(parent.tokens).items()
            ]
        )
    return beam.get_best().tokens


@pytest.mark.parametrize(("size", "expected"), [(1, (1, 3)), (2, (2, 5))])
def test_a_wider_beam_recovers_from_a_locally_best_token(size, expected):
    table = {(): {1: 0.6, 2: 0.4}, (1,): {3: 0.51, 4: 0.49}, (2,): {5: 1}}
    assert search_tokens(lambda tokens: table.get(tokens, {END: 1}), size) == expected


@pytest.mark.parametrize(("size", "expected"), [(1, (1,)), (2, (1, 2, 3, 4))])
def test_length_normalization_prevents_an_early_end(size, expected):
    table = {(): {1: 1}, (1,): {END: 0.6, 2: 0.4}, (1, 2): {3: 1}, (1, 2, 3): {4: 1}}
    assert search_tokens(lambda tokens: table.get(tokens, {END: 1}), size) == expected


def test_improbable_finished_hypotheses_do_not_stop_the_best_one():
    def get_probabilities(tokens):
        return {len(tokens) + 1: 0.99, END: 0.01} if len(tokens) < 9 else {END: 1}

    assert search_tokens(get_probabilities, 2) == tuple(range(1, 10))


@pytest.mark.parametrize(("size", "expected"), [(1, (1,)), (2, (2, 3))])
def test_a_repetition_loop_is_cut_and_loses_to_an_alternative(size, expected):
    table = {(): {1: 0.6, 2: 0.4}, (2,): {3: 1}, (2, 3): {END: 1}}
    assert search_tokens(lambda tokens: table.get(tokens, {1: 0.99}), size) == expected
