"""WER of a project's pseudo-labels, against the unused transcripts in the manifest of its audio.

Prints a JSON line for all clips, for those whose segments were all accepted, and for the others.
"""

import json
from pathlib import Path

import pandas as pd
import typer

from sonant.labeling.table import read_pseudo_labels
from sonant.scoring.error_rates import build_error_table, compute_pooled_rates
from sonant.text.languages import join_words
from sonant.text.normalizer import normalize
from sonant_pipelines.project import layout


def main(project: Path, manifest: Path, lang: str = "en") -> None:
    """MANIFEST is the JSON lines file given as --audio, with `audio_filepath` and `text`."""
    rows = pd.read_json(manifest, lines=True, dtype=False)
    references = {
        (manifest.parent / path).resolve(): normalize(text, lang)
        for path, text in zip(rows["audio_filepath"], rows["text"], strict=True)
    }
    audio = pd.read_parquet(project / layout.CORPUS / "audio.parquet", columns=["id", "path"])
    clips = (
        read_pseudo_labels(project / layout.PSEUDO_LABELS)
        .merge(audio, on="id")
        .groupby("path", as_index=False)
        .agg(text=("text", join_words), is_rejected=("rejected", any), confidence=("confidence", "mean"))
    )
    clips["reference"] = [references.get((project / path).resolve()) for path in clips["path"]]
    clips = clips.dropna(subset="reference")
    subsets = {
        "all": clips,
        "accepted": clips[~clips["is_rejected"]],
        "rejected": clips[clips["is_rejected"]],
    }
    for name, subset in subsets.items():
        if len(subset):
            wer = compute_pooled_rates(build_error_table(subset["reference"], subset["text"]))["wer"]
            confidence = round(subset["confidence"].mean(), 3)
            print(json.dumps({"clips": name, "count": len(subset), "wer": wer, "confidence": confidence}))


if __name__ == "__main__":
    typer.run(main)
