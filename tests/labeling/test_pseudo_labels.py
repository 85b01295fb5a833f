import contextlib
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import soundfile

import tiny
from sonant.audio.constants import SAMPLE_RATE
from sonant.corpus import tables
from sonant.dataset.batch import WILDCARD
from sonant.dataset.settings import LabelSettings
from sonant.features.extraction import load_features
from sonant.features.settings import FeatureSettings
from sonant.inference.recognizer import Recognizer
from sonant.labeling.clips import ClipReader, list_spans
from sonant.labeling.confidence import ConfidenceCalibrator, ScoredWords
from sonant.labeling.pseudo_labels import PseudoLabeler
from sonant.labeling.segmentation import find_speech_segments, segment_speech
from sonant.labeling.settings import PseudoLabelSettings
from sonant.labeling.targets import encode_pseudo_labels
from sonant.labeling.teacher import Teacher
from sonant.text.settings import TextSettings
from sonant.utils.array_cache import ArrayCache
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.project.scaffold import DEMO_DIRECTORY
from sonant_pipelines.stages import featurize, ingest, label

WAVEFORM = FeatureSettings(kind="waveform").spec


def make_reader(project):
    train = tiny.load_dataset(project, "train")
    reader = ClipReader(train.store, project / layout.CORPUS / tables.AUDIO_FILE)
    return reader, reader.select_untranscribed(train)


def test_long_recording_is_cut_at_speech_and_not_at_ingest_chunks(prepared, tmp_path):
    speech = load_features(min((DEMO_DIRECTORY / "untranscribed").iterdir()), WAVEFORM).ravel()
    times_s = np.arange(8 * SAMPLE_RATE) / SAMPLE_RATE
    music = sum(0.1 * np.sin(2 * np.pi * hertz * times_s) for hertz in (262, 330, 392)) * np.exp(
        -3 * (times_s % 1)
    )
    noise = np.random.default_rng(0).normal(0, 0.1, 20 * SAMPLE_RATE)
    samples = np.concatenate([music, np.zeros(SAMPLE_RATE), speech, noise])[: 30 * SAMPLE_RATE]
    (tmp_path / "raw").mkdir()
    soundfile.write(
        tmp_path / "raw/long.wav", np.pad(samples, (0, 30 * SAMPLE_RATE - len(samples))), SAMPLE_RATE
    )
    sources = [{"path": prepared / f"{split}.jsonl", "split": split} for split in ("train", "dev", "test")]
    params = Params(ingest={"sources": [*sources, {"path": "raw", "use": "audio"}], "max_duration_s": 10})
    with contextlib.chdir(tmp_path):
        for stage in ingest, label, featurize:
            stage.run(params)
        reader, clips = make_reader(tmp_path)
        segments = segment_speech(reader, clips[clips["source"] == "raw"], tmp_path / "vad")
        [span] = list_spans(segments[segments["has_speech"]])
        [waveform] = reader.iter_features([span], WAVEFORM)

    assert span[1] == pytest.approx(9, abs=0.6) and span[1] + span[2] > 10.5  # ingest cut at 10 s
    assert span[2] == pytest.approx(len(speech) / SAMPLE_RATE, abs=1)
    assert segments["id"][~segments["has_speech"]].tolist() == ["long-piece0003"]
    assert len(reader.read_stored_features(span)) == pytest.approx(len(waveform), abs=3)
    first = round(span[1] * SAMPLE_RATE)
    assert np.allclose(waveform.ravel(), samples[first : first + waveform.size], atol=1e-3)


def test_continuous_speech_is_cut_at_its_longest_pauses():
    times_s = np.arange(0, 45, 0.032)
    times_s = times_s[(np.abs(times_s - 12) > 0.2) & (np.abs(times_s - 30) > 0.1)]
    bounds = np.ravel(find_speech_segments(times_s + 100, 100, 145))
    assert bounds == pytest.approx([100, 112, 112, 130, 130, 145], abs=0.05)


def test_interrupted_teacher_transcribes_only_the_missing_audio(enriched, tmp_path):
    reader, clips = make_reader(enriched)
    model, batch_sizes, spans = tiny.make_model(enriched), [], list_spans(clips)
    model.network.eval().register_forward_hook(lambda _, inputs, output: batch_sizes.append(len(inputs[0])))
    teacher = Teacher("tiny", lambda: Recognizer(model), ArrayCache(tmp_path), "en", TextSettings())
    teacher.fill_cache(reader, spans, slice(2))
    lines = teacher.transcribe(reader, spans)

    assert sum(batch_sizes) == len(spans)
    cached = replace(teacher, load_recognizer=None).transcribe(reader, spans)
    assert [line.words for line in cached] == [line.words for line in lines]


def make_cached_teacher(directory, reader, transcripts):
    """`transcripts` maps a span to its text and the confidence of every word."""
    cache = ArrayCache(directory)
    for span, (text, confidence) in transcripts.items():
        entry = json.dumps([text, [[word, confidence] for word in text.split()]])
        cache.save(reader.make_key(span), np.frombuffer(entry.encode(), np.uint8))
    return Teacher(directory.name, None, cache, "en", TextSettings())


def test_best_teacher_is_chosen_and_each_filter_names_its_reason(enriched, tmp_path):
    (reader, clips), dev = make_reader(enriched), tiny.load_dataset(enriched, "dev")
    dev_clips = reader.clips.merge(dev.table[["id", "text"]], on="id")
    references = dict(zip(list_spans(dev_clips), dev_clips["text"], strict=True))
    sentence = "Close the green gate again, at 9."
    texts = [sentence, "thank you " * 5, "oh", sentence, sentence]
    labels = dict(zip(list_spans(clips), zip(texts, [0.9, 0.9, 0.9, 0.01, 0.9], strict=True), strict=True))
    good = {span: (text, 0.9) for span, text in references.items()}
    good[list_spans(dev_clips)[0]] = "these words are all wrong", 0.1
    bad = dict.fromkeys(references, ("no", 0.9))
    teachers = [
        make_cached_teacher(
            tmp_path / "bad", reader, bad | labels | {list_spans(clips)[4]: ("other words", 1)}
        ),
        make_cached_teacher(tmp_path / "good", reader, good | labels),
    ]
    labeler = PseudoLabeler(reader, dev, PseudoLabelSettings(max_disagreement=0.3))
    ranked = [teacher for teacher, _ in labeler.rank_teachers(teachers)]
    table = labeler.label_segments(clips.assign(has_speech=True), *ranked)

    assert table["rejected"].tolist() == ["", "repetition", "speaking rate", "low confidence", "disagreement"]
    assert table[["text", "teacher"]].iloc[0].tolist() == ["close the green gate again at nine", "good"]


def test_calibration_recovers_the_accuracy_of_an_overconfident_teacher():
    rng = np.random.default_rng(0)
    logits = rng.uniform(-2, 6, 3000)
    accuracies = 1 / (1 + np.exp(1 - logits / 2))
    hypotheses = [ScoredWords(["yes"], np.array([1 / (1 + np.exp(-logit))])) for logit in logits]
    references = [["yes" if is_correct else "no"] for is_correct in rng.random(3000) < accuracies]
    assert ConfidenceCalibrator.fit(hypotheses, references) == pytest.approx((0.5, -1), abs=0.1)


def test_low_confidence_and_unspellable_words_become_wildcards(enriched):
    model = tiny.make_model(enriched)
    lines = [{"close": 0.9, "the": 0.8, "green": 0.1, "gate": 0.2, "again": 0.7, "ωμέγα": 0.9}, {"week": 0.3}]
    table = pd.DataFrame(
        {"text": " ".join(line), "words": [{"word": word, "confidence": x} for word, x in line.items()]}
        for line in lines
    )
    [(_, row)] = encode_pseudo_labels(table, model, 0.5, "en", LabelSettings()).iterrows()
    tokens, phones = model.tokens.encode, model.phones.encode

    assert row["tokens"].tolist() == [*tokens("close the"), WILDCARD, *tokens("again"), WILDCARD]
    assert row["phones"].tolist() == [*phones("K L OW Z DH AH"), WILDCARD, *phones("AH G EH N"), WILDCARD]
