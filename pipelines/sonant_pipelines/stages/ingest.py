"""Reads, validates and splits the sources."""

from pathlib import Path

from sonant.corpus import tables
from sonant.corpus.alignments import read_alignments
from sonant.corpus.ingest import ingest
from sonant.corpus.inspection import format_corpus_statistics
from sonant.features.cache import FeatureCache
from sonant.utils.console import log_message
from sonant_pipelines.project import layout
from sonant_pipelines.project.params import Params
from sonant_pipelines.project.pretrained import resolve_project_features

# Persists across runs, so it is not a DVC output: DVC deletes those before each run.
SPLIT_ASSIGNMENTS = Path("splits.json")


def run(params: Params) -> None:
    # Validation decodes the audio, so the same pass fills the feature cache for featurize.
    # This stage's outputs do not depend on the feature settings.
    cache = FeatureCache(layout.CACHE, resolve_project_features(params).spec)
    summary = ingest(
        params.ingest, layout.CORPUS, SPLIT_ASSIGNMENTS, cache, read_alignments(layout.ALIGNMENTS)
    )
    for note in summary["notes"] + summary["intervals"]:
        log_message(note)
    for split, statistics in summary["splits"].items():
        log_message(f"{split}: {format_corpus_statistics(statistics)}")
    if lines := sum(source["text_lines"] for source in summary["sources"]):
        log_message(f"text: {lines:,} lines")
    for kind, count in summary["rejects"].items():
        log_message(f"{'rejected' if kind in summary['invalid_kinds'] else 'skipped'} {count:,}: {kind}")
    if summary["rejects"]:
        log_message(f"Each rejected or skipped row is listed in {layout.CORPUS / tables.REJECTS_FILE}")
