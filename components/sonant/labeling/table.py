"""The table of pseudo-labels: one row per speech segment of the untranscribed audio."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

TABLE_FILE = "pseudo_labels.parquet"

TEACHERS_FILE = "teachers.json"
"""Each teacher's WER on a sample of dev, the chosen one first."""

SEGMENT_COLUMNS = ["id", "source", "start_s", "duration_s"]
"""`id` is the clip in which the segment starts. `start_s` is relative to the recording."""

_SCHEMA = pa.schema(
    {
        **dict.fromkeys(["id", "source"], pa.string()),
        **dict.fromkeys(["start_s", "duration_s"], pa.float64()),
        "text": pa.string(),
        "confidence": pa.float64(),
        "teacher": pa.string(),
        "rejected": pa.string(),  # the reason; empty if the segment is trained on
        "words": pa.list_(pa.struct({"word": pa.string(), "confidence": pa.float64()})),
    }
)


def write_pseudo_labels(directory: Path, table: pd.DataFrame | None) -> None:
    """None writes a table without rows."""
    directory.mkdir(parents=True, exist_ok=True)
    rows = [] if table is None else table.to_dict("records")
    pq.write_table(pa.Table.from_pylist(rows, _SCHEMA), directory / TABLE_FILE)


def read_pseudo_labels(directory: Path) -> pd.DataFrame:
    return pd.read_parquet(directory / TABLE_FILE)


def format_pseudo_label_summary(table: pd.DataFrame) -> str:
    minutes = table.groupby("rejected")["duration_s"].sum() / 60
    accepted = f"{(table['rejected'] == '').sum():,} segments ({minutes.get('', 0):.1f} min) are accepted"
    rejected = ", ".join(f"{reason} {value:.1f} min" for reason, value in minutes.items() if reason)
    return f"{accepted}; rejected: {rejected}" if rejected else accepted
