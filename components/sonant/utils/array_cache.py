"""A directory of arrays, one file per key, that several processes can fill concurrently."""

import os
import shutil
from pathlib import Path

import numpy as np

from sonant.utils.atomic_write import replace_atomically
from sonant.utils.console import log_message


class ArrayCache:
    """Best effort: a damaged entry is a miss, and a failed write only disables further writes."""

    def __init__(self, directory: Path, reserved_bytes: int = 0) -> None:
        """Writes stop when they would leave less than `reserved_bytes` of free disk space."""
        self.directory, self.reserved_bytes, self.is_writable = directory, reserved_bytes, True

    def __contains__(self, key: str) -> bool:
        return self._get_path(key).exists()

    def load(self, key: str) -> np.ndarray | None:
        try:
            return np.load(self._get_path(key), allow_pickle=False)
        except (OSError, ValueError, EOFError):
            return None

    def save(self, key: str, array: np.ndarray) -> None:
        if not self.is_writable:
            return
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(self.directory).free < self.reserved_bytes + array.nbytes:
                raise OSError(f"less than {self.reserved_bytes / 1e9:.1f} GB of disk space would remain")
            with replace_atomically(self._get_path(key)) as temp_path, temp_path.open("wb") as file:
                np.save(file, array)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            self.is_writable = False
            log_message(f"Cannot write to {self.directory} ({error}); missing entries are recomputed.")

    def delete(self, key: str) -> None:
        self._get_path(key).unlink(missing_ok=True)

    def delete_temporary_files(self) -> None:
        """Delete what killed writers left behind. No other process may be writing."""
        for path in self.directory.glob("*.draft-*"):
            path.unlink(missing_ok=True)

    def _get_path(self, key: str) -> Path:
        return self.directory / f"{key}.npy"
