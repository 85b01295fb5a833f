"""Atomic file writes: a crash or a full disk never leaves a partial file at the destination."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success. A killed process leaves it behind."""
    temporary_path = path.with_suffix(f".draft-{uuid.uuid4().hex}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text_atomic(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(text.encode())
        if path.exists():
            shutil.copymode(path, temporary_path)
