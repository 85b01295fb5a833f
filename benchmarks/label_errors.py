"""Precision and recall of label error detection, on errors injected into a completed project's training set.

    python benchmarks/label_errors.py PROJECT

2% of the transcripts are swapped and 2% truncated, in memory only. The model was trained on the correct
labels, so the result is optimistic: a model trained on the errors memorises some of them.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from sonant.dataset.labeled import LabeledDataset
from sonant.evaluation.label_errors import detect_label_errors
from sonant.features.store import FeatureStore
from sonant.inference.recognizer import Recognizer
from sonant.text.vocabulary import Vocabulary
from sonant_pipelines.project import layout


def inject_label_errors(table: pd.DataFrame, tokens: Vocabulary) -> pd.DataFrame:
    """Adds the column `error_type`, which is empty for unmodified utterances."""
    rng, rows = np.random.default_rng(0), table.assign(error_type="").to_dict("records")
    shuffled, count = [rows[i] for i in rng.permutation(len(rows))], max(len(rows) // 100, 4) * 2
    for first, second in zip(shuffled[:count:2], shuffled[1:count:2], strict=True):
        for column in "text", "tokens", "phones":
            first[column], second[column] = second[column], first[column]
        first["error_type"] = second["error_type"] = "swapped" if first["text"] != second["text"] else ""
    for row in [row for row in shuffled[count:] if len(row["text"].split()) > 2][:count]:
        words = row["text"].split()
        text = " ".join(words[: int(len(words) * rng.uniform(0.4, 0.8))])
        phones = row["phones"][: round(len(row["phones"]) * len(text) / len(row["text"]))]
        row.update(text=text, tokens=np.array(tokens.encode(text)), phones=phones, error_type="truncated")
    return pd.DataFrame(rows)


def main(project: Path) -> None:
    recognizer, store = Recognizer.load(project / layout.MODEL), FeatureStore(project / layout.FEATURES)
    train = LabeledDataset.load(store, project / layout.LABELS, "train")
    table = inject_label_errors(train.table, recognizer.model.tokens)
    start = time.process_time()
    report = detect_label_errors(recognizer, LabeledDataset(store, table), with_phones=True, hours=2)
    if report.skip_reason:
        sys.exit(report.skip_reason)
    flagged = table["id"].isin(report.suspects["id"])
    cpu_s = time.process_time() - start
    print(f"checked {report.checked_count:,} of {report.total_count:,} in {cpu_s:.1f} s of CPU time")
    print(f"precision: {(table['error_type'][flagged] != '').sum()} of {flagged.sum()}")
    for error_type in "swapped", "truncated":
        injected = table["error_type"] == error_type
        print(f"recall, {error_type}: {flagged[injected].sum()} of {injected.sum()}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
