"""Renders the report as one self-contained HTML file, with no scripts or network requests."""

import json
import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from sonant.corpus import tables
from sonant.evaluation.label_errors import LabelErrorReport
from sonant.report import audio_embedding, breakdowns
from sonant.report.breakdowns import Record
from sonant.report.charts import build_charts
from sonant.report.training_diagnostics import diagnose_training
from sonant.scoring.comparison_format import (
    GROUP_HEADER,
    Comparison,
    format_comparison_summary,
    iter_group_tables,
)
from sonant.scoring.error_rates import BOOTSTRAP_RESAMPLES, format_audio_effect

# With `audio_embedding.MAX_DURATION_S`, these bound the file size.
MAX_UTTERANCES = 12
MAX_WORDS = 150
MAX_CHARACTERS = 400
_MAX_REJECT_EXAMPLES = 3


@dataclass(frozen=True, kw_only=True)
class ReportData:
    name: str
    parameter_count: int
    kept_start: bool = False
    """The trained weights were discarded, because the pretrained ones were better on dev."""
    method: str
    hardware: str
    real_time_factor: float
    metrics: dict[str, dict[str, Any]]
    table: pd.DataFrame
    """The scored utterances of dev and test."""
    symbols: Collection[str]
    label_errors: LabelErrorReport
    histories: dict[str, pd.DataFrame]
    trials: pd.DataFrame
    comparison: Comparison | None = None
    """With the champion as model A."""


def render_report(data: ReportData, corpus: Path, labels: Path, with_audio: bool = True) -> str:
    """`corpus` and `labels` are the output directories of the ingest and label stages."""
    table, symbols = data.table, data.symbols
    worst = breakdowns.select_worst_utterances(table, MAX_UTTERANCES)
    suspects = data.label_errors.suspects.head(MAX_UTTERANCES)
    ids = [*worst["id"], *suspects.get("id", ())]
    audio = audio_embedding.build_audio_data_urls(corpus / tables.AUDIO_FILE, ids) if with_audio else {}
    metadata = pd.read_parquet(corpus / tables.METADATA_FILE, filters=[("split", "in", ["dev", "test"])])
    return (
        _create_environment()
        .get_template("page.html")
        .render(
            vars(data),
            stages=[
                {
                    "name": stage,
                    "diagnosis": diagnose_training(stage, history),
                    "charts": list(build_charts(history)),
                }
                for stage, history in _merge_probe_history(data.histories).items()
            ],
            trials=_get_best_trials(data.trials),
            speakers=breakdowns.group_by_speaker(table),
            metadata=breakdowns.group_by_metadata(table, metadata),
            durations=breakdowns.group_by_duration(table),
            confusions=breakdowns.count_confusions(table, symbols),
            worst=_build_utterance_records(worst, symbols, audio),
            suspects=_build_utterance_records(suspects, symbols, audio),
            with_audio=with_audio,
            corpus=json.loads((corpus / tables.SUMMARY_FILE).read_bytes()),
            rejects=_read_reject_examples(corpus / tables.REJECTS_FILE),
            labels=json.loads((labels / "summary.json").read_bytes()),
            resamples=BOOTSTRAP_RESAMPLES,
            format_audio_effect=format_audio_effect,
            comparison_summary=data.comparison and format_comparison_summary(data.comparison),
            comparison_tables=data.comparison and iter_group_tables(data.comparison, MAX_UTTERANCES),
            group_header=GROUP_HEADER,
            max_utterances=MAX_UTTERANCES,
        )
    )


def _merge_probe_history(histories: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """Merges the linear probe's PER into the pretraining history, which it evaluates."""
    stages = {stage: history for stage, history in histories.items() if stage != "probe"}
    if len(histories["pretrain"]) and len(histories["probe"]):
        probe = histories["probe"][["step", "per"]].rename(columns={"per": "probe_per"})
        stages["pretrain"] = histories["pretrain"].merge(probe, "outer", "step")
    return stages


def _build_utterance_records(
    table: pd.DataFrame, symbols: Collection[str], audio: dict[str, str]
) -> list[Record]:
    if table.empty:
        return []
    alignments = breakdowns.align_utterances(table, symbols)
    return [
        row
        | {
            "pairs": pairs[:MAX_WORDS],
            "omitted_pair_count": len(pairs[MAX_WORDS:]),
            "audio": audio.get(row["id"]),
            "is_audio_truncated": row["duration_s"] > audio_embedding.MAX_DURATION_S,
        }
        for row, pairs in zip(table.to_dict("records"), alignments, strict=True)
    ]


def _get_best_trials(trials: pd.DataFrame) -> list[Record]:
    return trials[trials["best"]].to_dict("records") if "best" in trials else []


def _read_reject_examples(rejects: Path) -> dict[str, list[str]]:
    """The first `_MAX_REJECT_EXAMPLES` rejected rows of each kind."""
    examples: dict[str, list[str]] = defaultdict(list)
    for chunk in pd.read_csv(rejects, dtype=str, na_filter=False, chunksize=1 << 16):
        for id, location, reason in zip(chunk["id"], chunk["place"], chunk["reason"], strict=True):
            kind, _, details = reason.partition(": ")
            if len(examples[kind]) < _MAX_REJECT_EXAMPLES:
                examples[kind].append(": ".join(filter(None, [id.removeprefix("'") or location, details])))
    return dict(examples)


def _create_environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("data")),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_truncate_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(integer="{:,}".format, percent="{:.1f}%".format, number=_format_number)
    return environment


def _truncate_text(value: object) -> object:
    """Truncates plain strings only: template output is `Markup`, a subclass of `str`."""
    return f"{value[:MAX_CHARACTERS]}…" if type(value) is str and len(value) > MAX_CHARACTERS else value


def _format_number(value: float) -> str:
    """Three significant digits, or the whole integer part if it is longer."""
    if not math.isfinite(value):
        return "–"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
