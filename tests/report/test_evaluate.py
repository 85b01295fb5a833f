"""The evaluate stage and its HTML report, with an untrained model on a few utterances."""

import base64
import io
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import soundfile

import tiny
from sonant import Recognizer
from sonant.dataset.labels import write_label_table
from sonant.features.store import FeatureStore
from sonant.inference.torch_backend import TorchBackend
from sonant.models.conv_attention.encoder import ConvAttentionEncoder
from sonant.models.serialization import build_model, load_model, save_model
from sonant.models.settings import EncoderSettings, HeadSettings
from sonant.text.normalizer import normalize
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.project.scaffold import DEMO_DIRECTORY
from sonant_pipelines.stages import evaluate, featurize, ingest, label, lm, tune

MARKUP = '"><img/src=x/onerror=alert(1)>{{7*7}}'


class ReportParser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tags, self.urls, self.text = set(), [], ""
        self.feed(layout.REPORT.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text

    def decode_audio(self):
        encoded = (url.partition(",")[2] for url in self.urls if url.startswith("data:audio"))
        return [soundfile.read(io.BytesIO(base64.b64decode(data))) for data in encoded]


@pytest.fixture
def rows(tmp_path, monkeypatch):
    """Manifest rows of each split, whose audio is copied to the working directory."""
    monkeypatch.chdir(tmp_path)
    by_split = {}
    for split in "train", "dev", "test":
        by_split[split] = [
            json.loads(line) for line in (DEMO_DIRECTORY / f"{split}.jsonl").read_text().splitlines()[:3]
        ]
        Path(split).mkdir()
        for row in by_split[split]:
            shutil.copy(DEMO_DIRECTORY / row["audio_filepath"], split)
    return by_split


def prepare_project(rows, heads=HeadSettings(), languages=(), **sections):
    sources = []
    for name, records in rows.items():
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
        sources.append({"path": f"{name}.jsonl", "name": name, "split": name.partition("-")[0]})
    params = Params(**{"ingest": {"sources": sources}, "label": {"tokens": {"kind": "char"}}} | sections)
    for stage in ingest, label, featurize:
        stage.run(params)
    encoder = tiny.make_encoder()
    if (spec := FeatureStore(layout.FEATURES).spec).kind == "external":
        encoder = ConvAttentionEncoder(EncoderSettings(layers=1, width=32, heads=2), spec)
    save_model(build_model(encoder, layout.LABELS, heads, languages), layout.MODEL)
    layout.METRICS.parent.mkdir()
    for file in layout.METRIC_HISTORIES.values():
        file.write_text("step,loss\n")
    layout.TUNING.write_text("method,dev_wer\n")
    return params


def read_metrics():
    return json.loads(layout.METRICS.read_text())


def test_sets_are_scored_deterministically_in_one_forward_pass(rows, monkeypatch):
    rows["test-other"] = [rows["test"].pop()]
    params = prepare_project(rows, evaluate={"check_transcripts_h": 0})
    layout.METRIC_HISTORIES["finetune"].write_text("step,loss,phone_loss,dev_cer\n1,9,4,100\n2,8,3,100\n")
    layout.METRIC_HISTORIES["pretrain"].write_text("step,loss,target_std\n1,1,0.9\n2,0,0.01\n")
    layout.METRIC_HISTORIES["probe"].write_text("step,per,loss\n0,90,3\n2,95,3\n")
    inputs, run_batch = [], TorchBackend.run_batch
    monkeypatch.setattr(
        TorchBackend,
        "run_batch",
        lambda self, batch, request: inputs.extend(batch) or run_batch(self, batch, request),
    )
    evaluate.run(params)

    scores, page = read_metrics(), ReportParser()
    assert len(inputs) == 6 + 1  # plus one warm-up
    assert scores["test"]["words"] == scores["test_test"]["words"] + scores["test_test-other"]["words"]
    assert scores["dev"]["greedy_wer"] == scores["dev"]["wer"] and scores["dev"]["per"] > 50
    assert {"sentence_end_f1", "capital_f1"} <= scores["dev"].keys()
    assert json.loads(layout.SPEED.read_text())["speed"]["real_time_factor"] > 0
    for phrase in "Collapsed", "Blank-only", "Linear probe", "test_test-other", "sonant-spoken-1 (en)":
        assert phrase in page.text
    first = layout.METRICS.read_bytes()
    evaluate.run(params)
    assert layout.METRICS.read_bytes() == first


def test_tuned_strategy_and_greedy_decoding_are_both_scored(rows):
    params = prepare_project(rows, tune={"method": "beam", "beam": 4, "trials": 2})
    layout.MODEL.rename(layout.SELFTRAINED)
    for stage in lm, tune, evaluate:
        stage.run(params)

    table = pd.read_json(layout.HYPOTHESES, lines=True)
    files = [row["audio_filepath"] for row in rows["dev"] + rows["test"]]
    expected = [normalize(transcript.text) for transcript in Recognizer.load(layout.MODEL).transcribe(files)]
    assert table["hypothesis"].tolist() == expected != table["greedy"].tolist()
    assert "beam chosen" in ReportParser().text


def test_report_handles_zero_errors(rows):
    params = prepare_project(rows)
    model = load_model(layout.MODEL)
    model.network.token_head.bias.data[model.tokens.encode("a")] = 100
    save_model(model, layout.MODEL)
    labels = pd.read_parquet(layout.LABELS / "labels.parquet")
    write_label_table(pa.table(labels.assign(text="a")), layout.LABELS)
    evaluate.run(params)

    assert read_metrics()["test"]["wer_high"] == 0 and "made no error" in ReportParser().text


def test_user_text_is_escaped_and_report_has_no_external_urls(rows):
    rows["test"][0] |= {"id": MARKUP, "speaker": f"by{MARKUP}", "text": f"say <script> {MARKUP}"}
    rows["train"].append({"id": f"lost{MARKUP}", "audio_filepath": "gone.wav", "text": "gone"})
    sources = [{"path": f"{name}.jsonl", "split": name} for name in rows]
    text = {"text": {"cleaners": []}, "tokens": {"kind": "char"}}
    evaluate.run(prepare_project(rows, label=text, ingest={"sources": sources, "max_rejected_share": 0.5}))

    page = ReportParser()
    assert not page.tags & {"img", "script"}
    assert f"by{MARKUP}" in page.text and f"lost{MARKUP}" in page.text and "per" not in read_metrics()["test"]
    assert all(url.startswith(("data:", "#")) for url in page.urls)


def test_report_embeds_segment_audio_and_skips_unreadable_files(rows):
    tone = 0.3 * np.sin(2 * np.pi * 440 * np.arange(44100) / 44100)
    soundfile.write("long.wav", np.concatenate([np.zeros(44100 * 9), tone, np.zeros(44100)]), 44100)
    rows["test"].append({"audio_filepath": "long.wav", "offset": 9, "duration": 1, "text": "hum"})
    params = prepare_project(rows)
    shutil.rmtree("dev")
    for file in Path("test").iterdir():
        file.write_text("no longer audio")
    evaluate.run(params)

    [(samples, rate)] = ReportParser().decode_audio()
    assert len(samples) / rate == pytest.approx(1, abs=0.15)
    assert np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples) == pytest.approx(440, abs=2)
    evaluate.run(Params(evaluate={"audio": False}))
    assert not ReportParser().decode_audio()


def test_precomputed_features_with_pretrained_checkpoint(rows):
    for index, row in enumerate(row for records in rows.values() for row in records):
        np.save(f"{index}.npy", np.random.default_rng(index).normal(size=(300, 20)))
        row |= {"audio_filepath": f"{index}.npy", "duration": 3, "speaker": None}
    prepare_project(rows)
    shutil.copytree(layout.MODEL, "start")
    evaluate.run(Params(encoder={"start": "start"}))

    assert read_metrics()["test"]["start_cer"] == read_metrics()["test"]["cer"]
    assert "no audio to play" in ReportParser().text and "name no speakers" in ReportParser().text


@pytest.mark.parametrize("transcribed", [True, False])
def test_translations_are_scored_with_bleu(rows, transcribed):
    for split, records in rows.items():
        rows[split] = [
            row
            | {"src_text": row["text"] if transcribed else None, "src_lang": "en", "lang": lang, "text": text}
            for row in records[:2]
            for lang, text in {"fr": "le chat dort", "de": "die katze"}.items()
        ]
    heads = HeadSettings(decoder={"layers": 1, "width": 32, "tags": "prefix"})
    evaluate.run(prepare_project(rows, heads, ("de", "fr")))

    scores, table = read_metrics()["test"], pd.read_json(layout.HYPOTHESES, lines=True)
    assert {"bleu", "bleu_de", "bleu_fr"} <= scores.keys() and "BLEU" in ReportParser().text
    assert scores["utterances"] == (2 if transcribed else 4)
    assert set(table["target"]) == {"le chat dort", "die katze"}


def test_report_breaks_errors_down_by_metadata(rows):
    for row, accent in zip(rows["test"], ["<b>north", "<b>north", "south"], strict=True):
        row["accent"] = accent
    evaluate.run(prepare_project(rows, evaluate={"check_transcripts_h": 0, "audio": False}))
    page = layout.REPORT.read_text("utf-8")
    assert "By <bdi>accent</bdi>" in page and "<bdi>&lt;b&gt;north</bdi>" in page
