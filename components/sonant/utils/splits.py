"""Per-split storage, so that DVC can track each split separately.

A table such as `labels.parquet` is a Parquet dataset: a directory with one file per split, which pandas and
pyarrow read as one table.
"""

import shutil
from pathlib import Path

SPLITS = ("train", "dev", "test")


def get_split_path(table: Path, split: str) -> Path:
    return table / f"{split}.parquet"


def reset_directory(path: Path) -> None:
    """Replace the file or directory at `path`, if any, with an empty directory."""
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    path.mkdir(parents=True)
