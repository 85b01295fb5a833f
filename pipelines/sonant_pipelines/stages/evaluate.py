"""Decodes and scores dev and test with the final model, and writes the report."""

import json
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors import safe_open

from sonant.corpus import tables
from sonant.dataset.labeled import LabeledDataset
from sonant.decoding.settings import DecodingSettings
from sonant.decoding.strategy import DecodingStrategy, GenerationStrategy, read_decoding_settings
from sonant.evaluation.dataset_decoding import decode_dataset, get_symbols
from sonant.evaluation.formatting import score_formatting
from sonant.evaluation.label_errors import detect_label_errors, get_default_check_hours
from sonant.evaluation.start_comparison import create_start_recognizer, transcribe_dataset
from sonant.features.store import FeatureStore
from sonant.inference.ctc_engine import CtcEngine
from sonant.inference.recognizer import Recognizer
from sonant.labeling.settings import FINETUNED_TEACHER
from sonant.labeling.table import read_pseudo_labels
from sonant.models.serialization import WEIGHTS_FILE
from sonant.report.page import ReportData, render_report
from sonant.scoring.error_rates import format_audio_effect, format_rates, to_percent
from sonant.scoring.metrics import compute_set_metrics, iter_evaluation_sets, select_scored_utterances
from sonant.text.formatting.tagger import Tagger
from sonant.text.normalizer import NORMALIZER_VERSION, get_normalizer_name
from sonant.training.freezing import CachedEncoder
from sonant.training.summary import TrainingSummary
from sonant.utils.console import log_message
from sonant.utils.device import select_device
from sonant.utils.parallel import map_shards
from sonant_pipelines.integrations.ray.cluster import get_cluster_address, get_local_device
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.stages.general_test import score_general_test_set
from sonant_pipelines.stages.model_comparison import compare_with_champion
from sonant_pipelines.stages.pseudo_label import create_teacher_factory
from sonant_pipelines.stages.scoring_models import load_start_model, load_trained_model

# With cached frozen layers, the real-time factor is measured without the cache on this much audio.
TIMING_S = 120


def run(params: Params) -> None:
    device, store = select_device(get_local_device(params.compute)), FeatureStore(layout.FEATURES)
    train, dev, test = (
        LabeledDataset.load(store, layout.LABELS, split) for split in ("train", "dev", "test")
    )
    held_out = LabeledDataset(store, pd.concat([dev.table, test.table], ignore_index=True))
    histories = {stage: pd.read_csv(file) for stage, file in layout.METRIC_HISTORIES.items()}
    summary = TrainingSummary.load(layout.MODEL)
    # Score phonemes only if the phoneme head was trained.
    with_phones = not summary.kept_start and any(
        "phone_loss" in history and history["phone_loss"].any() for history in histories.values()
    )

    log_message(f"Decoding {len(held_out):,} utterances of dev and test.")
    # On one machine the shard runs in this process, which then loads the model once.
    load_recognizer = partial(_load_recognizer, params)
    recognizer = load_recognizer()
    get_recognizer = load_recognizer if get_cluster_address() else lambda: recognizer
    table, real_time_factor = _decode_timed(get_recognizer, held_out, with_phones, params)
    table.insert(3, "speaker", _get_speakers(table["id"]))
    if not isinstance(recognizer.engine, CtcEngine):
        greedy = Recognizer(recognizer.model, GenerationStrategy(DecodingSettings(method="greedy")))
        is_greedy = recognizer.engine.settings.method == "greedy"
        table["greedy"] = table["hypothesis"] if is_greedy else _transcribe_splits(greedy, held_out, params)
    table["start"] = _decode_with_start(params, held_out, summary)
    if params.selftrain.steps and not read_pseudo_labels(layout.PSEUDO_LABELS).empty:
        if summary.kept_start:  # the start was better than any trained model
            table["labels_only"] = table["hypothesis"]
        else:
            table["labels_only"] = _decode_labels_only(params, held_out) if len(train) else table["start"]
    symbols, parameter_count = get_symbols(recognizer.model, params.label.text), _count_parameters()
    metrics = _compute_metrics(table, held_out, symbols, params)
    if recognizer.formatter and isinstance(recognizer.engine, CtcEngine) and not recognizer.model.targets:
        for name, subset in iter_evaluation_sets(table):
            metrics[name] |= score_formatting(subset["hypothesis"], held_out.table, recognizer.formatter)
    if params.evaluate.general_test:
        metrics["general"] = score_general_test_set(params.evaluate.general_test, params)
    if summary.kept_start:  # the start's vocabulary may differ from that of the labels
        encode = recognizer.model.tokens.encode
        train = LabeledDataset(store, train.table.assign(tokens=train.table["text"].fillna("").map(encode)))
    if (hours := params.evaluate.check_transcripts_h) is None:
        layer_fraction = _get_uncached_layer_fraction(recognizer, summary)
        hours = get_default_check_hours(round(parameter_count * layer_fraction), device)
    label_errors = detect_label_errors(recognizer, train, with_phones, hours)

    _write_results(table, metrics, real_time_factor, label_errors.suspects)
    report_data = ReportData(
        name=params.registry.name,
        parameter_count=parameter_count,
        kept_start=summary.kept_start,
        method=recognizer.engine.settings.method,
        hardware=_describe_hardware(device),
        real_time_factor=real_time_factor,
        metrics=metrics,
        table=select_scored_utterances(table),
        symbols=symbols,
        label_errors=label_errors,
        histories=histories,
        trials=pd.read_csv(layout.TUNING),
        comparison=compare_with_champion(params),
    )
    layout.REPORT.write_text(
        render_report(report_data, layout.CORPUS, layout.LABELS, params.evaluate.audio), "utf-8"
    )

    for name, rates in metrics.items():
        print(f"{name + ':':<5} {format_rates(rates)}")
        if scores := [f"{key} {value:.2f}" for key, value in rates.items() if key.endswith("_f1")]:
            log_message(f"Readable text on {name}: {', '.join(scores)}")
    if "labels_only_wer" in metrics["test"]:
        log_message(format_audio_effect(metrics["test"]))
    if suspect_count := len(label_errors.suspects):
        log_message(f"Suspected label errors in train: {suspect_count:,}, listed in {layout.LABEL_ERRORS}")
    log_message(f"Real-time factor {real_time_factor}. The report is {layout.REPORT}")


def _compute_metrics(
    table: pd.DataFrame, held_out: LabeledDataset, symbols: Collection[str], params: Params
) -> dict[str, Any]:
    langs = held_out.table["lang"].where(held_out.table["transcribed"], held_out.table["target_lang"])
    return {
        name: compute_set_metrics(subset, symbols)
        | {
            "normalizer": get_normalizer_name(
                langs[select_scored_utterances(subset).index], params.label.text
            ),
            "normalizer_version": NORMALIZER_VERSION,
        }
        for name, subset in iter_evaluation_sets(table)
    }


def _write_results(
    table: pd.DataFrame, metrics: dict[str, Any], real_time_factor: float, suspects: pd.DataFrame
) -> None:
    layout.METRICS.parent.mkdir(exist_ok=True)
    _write_json(layout.METRICS, metrics)
    # A separate file, so that metrics.json is byte-identical for the same model and data.
    _write_json(layout.SPEED, {"speed": {"real_time_factor": real_time_factor}})
    _write_jsonl(layout.HYPOTHESES, table.drop(columns=["clip", "transcribed"]).dropna(axis=1, how="all"))
    _write_jsonl(layout.LABEL_ERRORS, suspects)
    by_duration = {
        f"{split}_wer": _compute_wer_by_duration(subset)
        for split, subset in select_scored_utterances(table).groupby("split")
    }
    pd.DataFrame(by_duration).to_csv(layout.DURATIONS)


def _load_recognizer(params: Params) -> Recognizer:
    model = load_trained_model(layout.MODEL, params)
    if model.network.token_head:
        return Recognizer(model, DecodingStrategy.from_model(model, layout.MODEL), Tagger.load(layout.MODEL))
    settings = read_decoding_settings(layout.MODEL, model.tokens)
    return Recognizer(model, GenerationStrategy(settings) if settings else None, Tagger.load(layout.MODEL))


def _decode_timed(
    get_recognizer: Callable[[], Recognizer], held_out: LabeledDataset, with_phones: bool, params: Params
) -> tuple[pd.DataFrame, float]:
    """Return the hypotheses and the single-machine real-time factor, which never benefits from the cache."""

    def decode_splits(recognizer: Recognizer, dataset: LabeledDataset) -> tuple[pd.DataFrame, float, float]:
        """Return the hypotheses, and the seconds of processing and of audio."""
        start_time = time.perf_counter()
        parts = [
            decode_dataset(recognizer, part, with_phones, params.label.text) for part in _iter_splits(dataset)
        ]
        audio_s = sum(part.drop_duplicates("clip")["duration_s"].sum() for part in parts)
        return pd.concat(parts), time.perf_counter() - start_time, audio_s

    def decode_shard(shard: slice) -> tuple[pd.DataFrame, float, float]:
        recognizer, dataset = get_recognizer(), held_out.select_subset(shard)
        cache = (
            encoder.cache if isinstance(encoder := recognizer.model.network.encoder, CachedEncoder) else None
        )
        with cache.bypass() if cache else nullcontext():
            recognizer.warm_up(dataset.get_features()[0])
            table, *seconds = decode_splits(
                recognizer, dataset.sample_duration(TIMING_S) if cache else dataset
            )
        return decode_splits(recognizer, dataset)[0] if cache else table, seconds[0], seconds[1]

    tables, processing_s, audio_s = zip(*map_shards(decode_shard, len(held_out)), strict=True)
    table = pd.concat(tables, ignore_index=True).assign(clip=held_out.get_audio_ids())
    return table, float(f"{sum(processing_s) / sum(audio_s):.2g}")


def _iter_splits(dataset: LabeledDataset) -> Iterator[LabeledDataset]:
    """Decoding dev alone gives it the batches that the tune stage used, and so exactly the same text."""
    return map(dataset.select_subset, dataset.table.groupby("split").indices.values())


def _decode_with_start(params: Params, held_out: LabeledDataset, summary: TrainingSummary) -> pd.Series:
    """Return the hypotheses of `encoder.start`, or nulls if it cannot transcribe the corpus."""
    if not (model := load_start_model(params, next(_iter_splits(held_out)), summary)):
        return pd.Series(None, held_out.table.index, object)
    return _transcribe_splits(create_start_recognizer(model), held_out, params)


def _decode_labels_only(params: Params, held_out: LabeledDataset) -> pd.Series:
    """Return the hypotheses of the model before self-training, with its own tuned decoder."""
    factory = create_teacher_factory(params, next(_iter_splits(held_out)))
    recognizer = factory.create_trained_teacher(FINETUNED_TEACHER, layout.FINETUNED).load_recognizer()
    return _transcribe_splits(recognizer, held_out, params)


def _transcribe_splits(recognizer: Recognizer, held_out: LabeledDataset, params: Params) -> pd.Series:
    return pd.concat(transcribe_dataset(recognizer, x, params.label.text) for x in _iter_splits(held_out))


def _get_uncached_layer_fraction(recognizer: Recognizer, summary: TrainingSummary) -> float:
    encoder = recognizer.model.network.encoder
    count = max(1, len(encoder.blocks.layers))
    return count / (count + summary.frozen_layers) if isinstance(encoder, CachedEncoder) else 1


def _get_speakers(ids: pd.Series) -> pd.Series:
    audio = pd.read_parquet(layout.CORPUS / tables.AUDIO_FILE, columns=["id", "speaker"])
    return ids.map(audio.set_index("id")["speaker"])


def _count_parameters() -> int:
    """Count from the weights file, since int8 modules do not expose their weights as parameters."""
    with safe_open(layout.MODEL / WEIGHTS_FILE, "numpy") as file:
        return sum(int(np.prod(file.get_slice(name).get_shape())) for name in file.keys())  # noqa: SIM118


def _describe_hardware(device: torch.device) -> str:
    return (
        torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU thread(s)"
    )


def _compute_wer_by_duration(table: pd.DataFrame) -> pd.Series:
    """Pool the WER in one-second duration buckets, rounding durations up."""
    totals = table.groupby(np.ceil(table["duration_s"]).astype(int))[["errors", "words"]].sum()
    return totals["errors"].combine(totals["words"], to_percent).round(2)


def _write_json(file: Path, value: Any) -> None:
    file.write_text(json.dumps(value, indent=2) + "\n")


def _write_jsonl(file: Path, table: pd.DataFrame) -> None:
    """An empty `table` is written as one blank line, since DVC warns about an output of zero bytes."""
    file.write_text(table.to_json(orient="records", lines=True, force_ascii=False), "utf-8")
