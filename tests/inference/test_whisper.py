from itertools import pairwise

import numpy as np
import pytest

from sonant import Recognizer
from sonant.audio.decoding import iter_waveform_blocks
from sonant.decoding.generation import Generation
from sonant.decoding.results import Word
from sonant.errors import SonantError
from sonant.inference.chunk_merging import merge_overlapping_words
from sonant.inference.generation_engine import GenerationBackend, GenerationEngine
from sonant.models.checkpoints.files import CheckpointFiles
from sonant.models.whisper.tokenizer import WhisperTokenizer
from sonant.text.normalizer import normalize
from sonant_pipelines.project.scaffold import DEMO_DIRECTORY
from whisper_checkpoints import make_tokenizer_backend, write_whisper

SPEECH = [
    np.concatenate(list(iter_waveform_blocks(path)))
    for path in sorted((DEMO_DIRECTORY / "dev").glob("lee-*"))
]


def make_pink_noise(duration_s):
    spectrum = np.fft.rfft(np.random.default_rng(0).normal(size=duration_s * 16000))
    noise = np.fft.irfft(spectrum / np.sqrt(np.arange(1, len(spectrum) + 1)))
    return 0.1 * noise / noise.std()


class ScriptedBackend(GenerationBackend):
    """Writes the language tag once per half second of a chunk, and ends after `max_word_count` words."""

    tokens, is_multilingual = WhisperTokenizer(make_tokenizer_backend()), True
    max_positions, max_batch_frames, max_word_count = 448, 0, 99

    def generate(self, batch, request):
        [features] = batch
        languages = {"en": 0.4, "de": 0.6} if len(features) < 400 else {"en": 0.9, "de": 0.1}
        word_count = min(len(features) // 50, self.max_word_count)
        ids = self.tokens.encode(request.select_language(languages)) * word_count
        return [Generation(ids, np.ones(len(ids)), np.arange(len(ids) + 1) / 6, languages, 0)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    write_whisper(directory := tmp_path_factory.mktemp("whisper"))
    return directory


@pytest.mark.parametrize("modulation", [0, 1], ids=["stationary", "pulsing"])
def test_noise_and_silence_give_no_words(checkpoint, modulation):
    noise = make_pink_noise(40) * (1 + modulation * np.sin(np.arange(40 * 16000) / 800))
    transcripts = Recognizer.load(checkpoint).transcribe([noise, noise * 0, SPEECH[0] * 0.01, noise[:5]])
    assert [bool(transcript.words) for transcript in transcripts] == [False, False, True, False]


def test_generation_resumes_after_an_early_end():
    backend, speech = ScriptedBackend(), np.concatenate(SPEECH)[: 15 * 16000]
    backend.max_word_count = 8
    words = Recognizer(GenerationEngine(backend, language="en")).transcribe(speech).words
    assert words[-1].end_s > 12
    assert all(before.end_s <= after.start_s for before, after in pairwise(words))


def test_generation_resumes_before_skipped_speech():
    class SkippingBackend(ScriptedBackend):
        def generate(self, batch, request):
            [generation] = super().generate(batch, request)
            if len(batch[0]) < 1200:
                return [generation]
            kept = np.r_[:12, 48 : len(generation.starts_s)]  # omits the words from 2 s to 8 s
            return [generation._replace(tokens=generation.tokens[36:], starts_s=generation.starts_s[kept])]

    speech = np.concatenate(SPEECH)[: 13 * 16000]
    assert len(Recognizer(GenerationEngine(SkippingBackend())).transcribe(speech).words) >= 24


def test_a_short_chunk_takes_the_language_of_the_previous_chunk():
    recognizer, short = Recognizer(GenerationEngine(ScriptedBackend())), SPEECH[0][: 2 * 16000]
    recording = np.concatenate([*SPEECH[:4], np.zeros(3 * 16000), short])
    joined, alone = recognizer.transcribe([recording, short])
    assert joined.words[-1].start_s > (len(recording) - len(short)) / 16000
    assert [set(transcript.text.split()) for transcript in (joined, alone)] == [{"en"}, {"de"}]


@pytest.mark.parametrize("suffix", ["", "x"], ids=["same words", "different words"])
@pytest.mark.parametrize("shift_s", [-0.1, 0.1])
def test_overlap_merging_keeps_each_word_once(suffix, shift_s):
    texts = [*"abcdefg", "no", "no", "no", "no", *"hijklmn"]
    words = [Word(text, i / 3, (i + 1) / 3, 1) for i, text in enumerate(texts)]
    merged = [*words[:14], Word("truncated", 14 / 3, 5, 1)]
    later = [Word(w.word.upper() + suffix, w.start_s + shift_s, w.end_s + shift_s, 1) for w in words[4:]]
    merge_overlapping_words(merged, later, 1, 5)
    assert [word.word.lower().removesuffix("x") for word in merged] == texts
    assert all(before.end_s <= after.start_s for before, after in pairwise(merged))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": "fr"}, "language must be one of de, en, jw, zh, not fr"),
        ({"method": "rescore"}, "requires a CTC head"),
        ({"phrases": map(str, range(200))}, "prompt holds 223"),
    ],
)
def test_unsupported_options_are_rejected(checkpoint, options, message):
    with pytest.raises(SonantError, match=message):
        Recognizer.load(checkpoint, **options)


def test_pretrained_whisper_writes_case_punctuation_and_times(shared_data, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    try:
        CheckpointFiles("openai/whisper-tiny").get_weight_paths()
    except SonantError:
        pytest.skip("openai/whisper-tiny is not cached")
    [path] = shared_data.glob("speechocean762/audio/*/000030012.opus")
    speech = np.concatenate([np.zeros(3 * 16000), *iter_waveform_blocks(path)])
    recognizer = Recognizer.load("openai/whisper-tiny", precision="int8", language="en", phrases=["Marc"])
    transcript = recognizer.transcribe(speech)
    assert normalize(transcript.text).startswith("marc is going to see")
    assert transcript.text[0].isupper() and transcript.text.endswith(".")
    assert 3.2 < transcript.words[0].start_s < 3.8 and 5.4 < transcript.words[-1].end_s < 6.2


def test_incremental_parts_concatenate_to_the_transcript():
    engine = GenerationEngine(ScriptedBackend())
    features = Recognizer(engine).extract_features(np.resize(np.concatenate(SPEECH), 70 * 16000))
    [transcript], parts = (
        engine.transcribe_streams([[features]]),
        list(engine.transcribe_incrementally([features])),
    )
    assert sum(bool(part.words) for part in parts) > 2
    assert (
        "".join(part.text for part in parts) == transcript.text == " ".join(x.word for x in transcript.words)
    )
    assert transcript.language in engine.list_languages()
    assert (
        engine.with_phrases(["Sonant"]).request
        == GenerationEngine(engine.backend, phrases=["Sonant"]).request
    )
