import numpy as np
import pytest
import torch

import tiny
from sonant import Recognizer
from sonant.decoding.greedy import decode_greedy
from sonant.decoding.results import Transcript, Word
from sonant.inference.torch_backend import compute_emissions
from sonant.text.vocabulary import Vocabulary, VocabularySpec


def test_emissions_are_invariant_to_batching(prepared):
    network, rng = tiny.make_model(prepared).network.eval(), np.random.default_rng(0)
    utterances = [rng.normal(size=(frames, 80)).astype("float16") for frames in (5003, 0, 3, 150, 37)]
    batched = dict(compute_emissions(network, utterances))
    for index, features in enumerate(utterances):
        assert {len(part) for part in batched[index]} == {len(features) // 4}
        np.testing.assert_allclose(
            batched[index].tokens, next(compute_emissions(network, [features]))[1].tokens, atol=1e-4
        )


def test_greedy_merges_repeats_and_computes_timestamps():
    vocabulary = Vocabulary(VocabularySpec(kind="char", pieces=("<blank>", "<unk>", "▁", "a", "l")))
    probabilities = torch.eye(5)[[0, 3, 3, 4, 0, 4, 2, 0, 3]] * 0.9
    probabilities[3] *= 0.5
    words = (Word("all", 0.04, 0.24, 0.45), Word("a", 0.32, 0.36, 0.9))
    assert decode_greedy(probabilities.log(), vocabulary, 4) == Transcript("all a", words)


@pytest.mark.parametrize("sample_count", [0, 10, 500])
def test_audio_shorter_than_a_frame_has_no_words(prepared, sample_count):
    recognizer = Recognizer(tiny.make_model(prepared))
    assert recognizer.transcribe(np.ones(sample_count, "float32")) == Transcript("", ())
    assert recognizer.transcribe([]) == []
