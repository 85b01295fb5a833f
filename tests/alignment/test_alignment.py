import json

import numpy as np
import pysubs2
import pytest
import soundfile
from typer.testing import CliRunner

import tones
from sonant.alignment import viterbi
from sonant.alignment.aligner import Aligner, align_emissions
from sonant.alignment.emissions import compress_emissions
from sonant.alignment.formats import format_alignment
from sonant.alignment.results import iter_aligned_sentences
from sonant.alignment.segmentation import find_segments
from sonant.alignment.sentences import read_transcript, split_sentences
from sonant.alignment.targets import TargetEncoder
from sonant.errors import SonantError
from sonant.features.extraction import iter_feature_blocks
from sonant.text.normalizer import normalize
from sonant.text.settings import TokenSettings
from sonant.text.tokenizers import build_vocabulary
from sonant_pipelines.cli import app

LETTERS = "abcdefghijklmnopqrstuvwxyz"
FRAME_SHIFT_S, PAUSE_FRAMES = 0.04, 20


def make_sentences(count, seed, letters=LETTERS):
    random = np.random.default_rng(seed)
    return [
        " ".join("".join(random.choice([*letters], random.integers(3, 8))) for _ in range(8))
        for _ in range(count)
    ]


def align_synthetic(spoken, written, lang="en", kind="char", error_rate=0.0):
    """Align `written` with emissions of `spoken`: two frames per token. Also returns the true spans."""
    vocabulary = build_vocabulary(spoken, TokenSettings(kind=kind, size=None if kind == "char" else 120), ())
    path, spans = [vocabulary.blank_id] * PAUSE_FRAMES, []
    for sentence in spoken:
        frames = [frame for token in vocabulary.encode(sentence) for frame in (token, vocabulary.blank_id)]
        spans.append((len(path) * FRAME_SHIFT_S, (len(path) + len(frames) - 1) * FRAME_SHIFT_S))
        path += frames + [vocabulary.blank_id] * PAUSE_FRAMES
    path, random = np.array(path), np.random.default_rng(0)
    probabilities = np.eye(len(vocabulary), dtype=np.float32)[path] + 1e-6
    errors = np.flatnonzero((path != vocabulary.blank_id) & (random.random(len(path)) < error_rate))
    probabilities[errors] *= 0.1
    probabilities[errors, random.choice(path[path != vocabulary.blank_id], len(errors))] += 0.7
    encoder = TargetEncoder(vocabulary, lang)
    emissions = compress_emissions([(0, np.log(probabilities))], encoder.token_labels, FRAME_SHIFT_S)
    alignment = align_emissions(emissions, encoder.encode(written))
    return alignment, list(iter_aligned_sentences(alignment)), spans


def assert_spans(sentences, spoken, spans, tolerance_s=0.09):
    expected = dict(zip(spoken, spans, strict=True))
    for sentence in sentences:
        span = expected.get(sentence.text, (None, None))
        assert (sentence.start_s, sentence.end_s) == pytest.approx(span, abs=tolerance_s), sentence


@pytest.mark.parametrize(("kind", "error_rate"), [("char", 0), ("char", 0.3), ("bpe", 0)])
def test_long_omissions_on_both_sides_are_not_forced(kind, error_rate):
    spoken, foreign = make_sentences(60, 0), make_sentences(401, 1)
    written = [*foreign[:200], *spoken[20:30], foreign[200], *spoken[31:35], *foreign[201:], *spoken[50:]]
    _, sentences, spans = align_synthetic(spoken, written, kind=kind, error_rate=error_rate)
    assert [sentence.text for sentence in sentences] == written
    assert_spans(sentences, spoken, spans, 0.3 if error_rate else 0.09)


def test_repeated_text_and_checkpointing(monkeypatch):
    spoken = make_sentences(3, 0) * 30
    _, sentences, spans = align_synthetic(spoken, spoken)
    np.testing.assert_allclose([(sentence.start_s, sentence.end_s) for sentence in sentences], spans)
    monkeypatch.setattr(viterbi, "BLOCK_CELLS", 20_000)
    assert align_synthetic(spoken, spoken)[1] == sentences


def test_words_keep_their_written_form_and_annotations_are_not_spoken():
    line = "Dr. Fox — a “well-known” man — paid $25 in 1984."
    spoken = [normalize(line), "we shall see about that tomorrow", "the rain had not stopped all night"]
    written = ["CHAPTER IV", "* * *", f"ANNA: {line}", "We shall see [laughs] about that tomorrow!"]
    alignment, sentences, spans = align_synthetic(spoken, [*written, "It was raining hard until dawn."])
    assert [sentence.start_s is not None for sentence in sentences] == [False, False, True, True, False]
    words = [(word.word, word.start_s is not None) for sentence in sentences for word in sentence.words]
    assert [word for word, is_spoken in words if not is_spoken] == ["ANNA:", "[laughs]"]
    assert [word for word, _ in words[1:6]] == ["Dr.", "Fox —", "a", "“well-known”", "man —"]
    assert [segment.text for segment in find_segments(alignment, spans[-1][1], 60)] == [
        line,
        "We shall see about that tomorrow!",
    ]


@pytest.mark.parametrize(
    ("lang", "spoken", "written", "expected"),
    [
        ("ru", "в доме было сорок две комнаты", "В доме было 42 комнаты.", "В|доме|было|42|комнаты."),
        ("zh", "今天有二十个人来", "今天，有20个人来。", "今|天，|有|20|个|人|来。"),
        ("ja", "駅へ行く", "「駅へ行く」", "「駅|へ|行|く」"),
        ("tr", "ışık çok güçlü", "IŞIK çok güçlü", "IŞIK|çok|güçlü"),
    ],
)
def test_any_script_with_digits_and_punctuation(lang, spoken, written, expected):
    _, [sentence], [span] = align_synthetic([spoken], [written], lang)
    assert "|".join(word.word for word in sentence.words if word.start_s is not None) == expected
    assert (sentence.start_s, sentence.end_s) == pytest.approx(span)


def test_segments_exclude_untranscribed_and_reworded_audio_of_an_unpunctuated_transcript():
    spoken = make_sentences(30, 2)
    reworded = " ".join([*spoken[20].split()[:3], "something different", *spoken[20].split()[5:]])
    alignment, _, spans = align_synthetic(
        spoken, [" ".join([*spoken[:10], *spoken[12:20], reworded, *spoken[21:]])]
    )
    segments = find_segments(alignment, spans[-1][1] + 0.5, 15)
    assert " ".join(segment.text for segment in segments) == " ".join(
        spoken[:10] + spoken[12:20] + spoken[21:]
    )
    for start_s, end_s, text in segments:
        inside = [s for s, span in zip(spoken, spans, strict=True) if span[0] < end_s and span[1] > start_s]
        assert text == " ".join(inside) and end_s - start_s <= 15


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ONE LINE\r\n\r\n  another\tline \n", ["ONE LINE", "another line"]),
        (
            'Mr. J. Fox paid 2.5 dollars. "Why?" he asked. No!',
            ["Mr. J. Fox paid 2.5 dollars.", '"Why?" he asked.', "No!"],
        ),
        ("今天下雨。「明天呢？」不知道", ["今天下雨。", "「明天呢？」", "不知道"]),
        (
            "the first line of a list\nYes. No.\nthe last",
            ["the first line of a list", "Yes. No.", "the last"],
        ),
        (
            "TITLE\nThe rain fell on the roof and on the\ngarden. Nobody came to the door that\nnight.",
            ["TITLE", "The rain fell on the roof and on the garden.", "Nobody came to the door that night."],
        ),
    ],
)
def test_sentence_splitting(text, expected, tmp_path):
    (path := tmp_path / "talk.txt").write_bytes(text.encode("utf-8-sig"))
    assert split_sentences(read_transcript(path)) == expected


def test_formats_have_the_times_of_the_recording():
    spoken, aligner = make_sentences(2, 3, "abce"), Aligner(tones.make_engine())
    waveform = tones.synthesize(f"...{spoken[0]}...{spoken[1]}.")  # VAD skips the 4.5 s silences
    transcript = f'"{spoken[0]}"\nbbb ccc bbb ccc\n{spoken[1]}'
    alignment, duration_s = aligner.align_recording(
        iter_feature_blocks(waveform, aligner.engine.spec), transcript
    )
    documents = {
        format: "".join(format_alignment(iter_aligned_sentences(alignment), format, duration_s))
        for format in ("jsonl", "srt", "vtt", "textgrid")
    }
    first, unspoken, last = map(json.loads, documents["jsonl"].splitlines())
    assert list(first) == ["text", "start_s", "end_s", "confidence", "words"]
    assert (unspoken["start_s"], unspoken["end_s"], unspoken["words"]) == (None, None, [])
    assert (first["start_s"], last["end_s"]) == pytest.approx((4.62, duration_s - 1.58), abs=0.02)
    for format in "srt", "vtt":
        cues = pysubs2.SSAFile.from_string(documents[format])
        assert [cue.start / 1000 for cue in cues] == [first["start_s"], last["start_s"]]
    interval = f'xmin = {first["start_s"]} xmax = {first["end_s"]} text = """{spoken[0]}"""'
    assert interval in " ".join(documents["textgrid"].split())
    silence = iter_feature_blocks(np.zeros(64_000), aligner.engine.spec)
    assert not aligner.align_recording(silence, transcript)[0].is_spoken.any()
    with pytest.raises(SonantError, match="vocabulary lacks most characters"):
        aligner.align_recording([], "совсем другой язык")


@pytest.mark.parametrize("family", ["parakeet", "whisper-ctc", "w2v-bert"])
def test_command_accepts_each_ctc_family(family, tmp_path, request):
    """The weights are random, so nothing matches."""
    soundfile.write(audio := tmp_path / "talk.wav", tones.synthesize(tones.make_text(6)), 16000)
    (transcript := tmp_path / "talk.txt").write_text("A cab.\nA bad cab!\n")
    model = request.path.parents[1] / "models/format-3" / family
    result = CliRunner().invoke(app, ["align", str(audio), str(transcript), "--model", str(model)])
    assert result.exit_code == 0, result.exception
    records = map(json.loads, result.stdout.splitlines())
    assert [(record["text"], record["start_s"]) for record in records] == [
        ("A cab.", None),
        ("A bad cab!", None),
    ]
