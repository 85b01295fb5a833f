from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tones
from sonant import Recognizer
from sonant.errors import SonantError
from sonant.inference.streaming import MAX_ENDPOINT_PASS_S, MAX_REWIND_S, MAX_UTTERANCE_S, StreamingSession


def stream_samples(engine, samples, block_size, rate=16000):
    session = StreamingSession(engine, rate)
    blocks = np.split(samples, range(block_size, len(samples), block_size))
    return [result for block in blocks for result in session.feed(block, is_last=block is blocks[-1])]


def get_final_texts(results):
    return [result.transcript.text for result in results if result.is_final]


@settings(max_examples=8)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=3), st.sampled_from([1000, 8000, 50_000, 10**7]))
def test_final_results_match_offline_words_and_partial_prefixes_are_stable(word_counts, block_size):
    utterances = [tones.make_text(count, seed) for seed, count in enumerate(word_counts)]
    samples, engine = tones.synthesize(". ".join(utterances)), tones.make_engine()
    results = stream_samples(engine, samples, block_size)
    words = [word for result in results if result.is_final for word in result.transcript.words]
    expected = Recognizer(engine).transcribe(samples).words
    assert [word.word for word in words] == " ".join(utterances).split()
    assert [word.end_s for word in words] == pytest.approx([word.end_s for word in expected], abs=0.03)
    assert results[-1].is_final
    for earlier, later in pairwise(results):
        count = 0 if earlier.is_final or later.is_final else earlier.stable_word_count
        assert later.transcript.words[:count] == earlier.transcript.words[:count]
        assert later.audio_s >= earlier.audio_s


@pytest.mark.parametrize("rate", [8000, 44100])
def test_pause_ends_utterance_before_stream_ends(rate):
    session = StreamingSession(tones.make_engine(), rate)
    blocks = np.array_split(tones.synthesize(".ab cd. ea.", rate), 50)
    assert get_final_texts(result for block in blocks for result in session.feed(block)) == ["ab cd", "ea"]


def test_final_result_is_decoded_from_whole_utterance():
    engine, samples = tones.make_engine(), tones.synthesize(tones.make_text(30))
    assert stream_samples(engine, samples, 8000)[-1].transcript == Recognizer(engine).transcribe(samples)
    assert engine.backend.batches[-2] == engine.backend.batches[-1] == [len(samples) // 160]


def test_long_utterance_has_no_second_pass_within_the_stream():
    engine, text = tones.make_engine(), tones.make_text(40)
    assert MAX_ENDPOINT_PASS_S < len(tones.synthesize(text)) / 16000 < MAX_REWIND_S
    results = stream_samples(engine, tones.synthesize(f"{text}. a b c d e"), 8000)
    assert get_final_texts(results) == [text, "a b c d e"]
    assert max(max(batch) for batch in engine.backend.batches) <= MAX_ENDPOINT_PASS_S * 100


def test_speech_without_pause_has_bounded_windows_and_utterances():
    engine, text = tones.make_engine(), tones.make_text(120)
    results = stream_samples(engine, tones.synthesize(text), 8000)
    assert " ".join(get_final_texts(results)) == text
    assert max(max(batch) for batch in engine.backend.batches) < 650
    spans = [result.transcript.words for result in results if result.transcript.words]
    assert max(words[-1].end_s - words[0].start_s for words in spans) < MAX_UTTERANCE_S + 5


def test_loud_noise_ends_utterance_and_silence_is_not_decoded():
    engine, noise = tones.make_engine(), np.random.default_rng(0).normal(0, 0.1, 30 * 16000)
    assert stream_samples(engine, np.zeros(10 * 16000), 8000) == engine.backend.batches == []
    [final] = [
        x for x in stream_samples(engine, np.append(tones.synthesize("ab c"), noise), 8000) if x.is_final
    ]
    assert (final.transcript.text, final.audio_s < 4) == ("ab c", True)
    assert max(max(batch) for batch in engine.backend.batches) < 400


def test_engine_without_word_times_decodes_whole_utterances():
    engine, text = tones.make_engine(), tones.make_text(30)
    engine.has_word_times = False
    results = stream_samples(engine, tones.synthesize(f"{text}. a"), 8000)
    assert get_final_texts(results) == [text, "a"]
    assert not any(result.stable_word_count for result in results if not result.is_final)


def test_empty_stream_has_no_result_and_integer_samples_are_rejected():
    assert StreamingSession(tones.make_engine()).feed(np.zeros(3), is_last=True) == []
    with pytest.raises(SonantError, match="float array; got int16"):
        StreamingSession(tones.make_engine()).feed(np.zeros(3, np.int16))
