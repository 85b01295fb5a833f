"""Audio embedded in Parquet files."""

import functools
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from sonant.errors import SonantError


def read_audio_cell(path: Path, column: str, row: int) -> bytes:
    status = path.stat()
    version = (status.st_ino, status.st_size, status.st_ctime_ns)
    try:
        cell = _get_cursor(path, column, version).read(row)
    except (OSError, StopIteration, ValueError) as error:
        _get_cursor.cache_clear()
        raise SonantError(f"unreadable audio: {path} is corrupt: {error}") from error
    payload = cell.get("bytes") if isinstance(cell, dict) else cell
    if not isinstance(payload, bytes):
        raise SonantError(f"column {column} contains no audio bytes")
    return payload


class _ColumnCursor:
    """Reads a column in small batches, since one row group may contain gigabytes of audio."""

    def __init__(self, path: Path, column: str) -> None:
        self._file = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        self._column = column
        self._first_row = self._group_end = 0
        self._cells: Any = []

    def read(self, row: int) -> Any:
        if not self._first_row <= row < self._group_end:
            self._open_row_group(row)
        while row >= self._first_row + len(self._cells):
            self._first_row += len(self._cells)
            self._cells = next(self._batches).column(0)
        return self._cells[row - self._first_row].as_py()

    def _open_row_group(self, row: int) -> None:
        self._cells, self._group_end = [], 0
        for group in range(self._file.num_row_groups):
            self._first_row = self._group_end
            self._group_end += self._file.metadata.row_group(group).num_rows
            if row < self._group_end:
                self._batches = self._file.iter_batches(16, [group], [self._column], use_threads=False)
                return
        raise SonantError(f"the file has no row {row + 1}")


@functools.lru_cache(maxsize=1)
def _get_cursor(path: Path, column: str, version: tuple[int, ...]) -> _ColumnCursor:
    """`version` is only a cache key, so that a modified file is reopened."""
    return _ColumnCursor(path, column)
