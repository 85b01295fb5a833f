"""The location of a recording's bytes: a standalone file or an archive entry."""

import hashlib
import io
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

import xxhash

from sonant.audio.byte_range import read_byte_range
from sonant.errors import SonantError

# A standalone file is streamed from disk; an archive entry is loaded into memory.
Payload = Path | bytes


class Recording(NamedTuple):
    """A reference to audio or to a matrix of precomputed features."""

    path: str
    container: Literal["file", "slice", "ark", "parquet"] = "file"
    offset: int = 0  # in bytes; the row index in a Parquet file
    length: int = 0  # of a slice, in bytes
    column: str = ""  # of a Parquet file
    channel: int = -1  # zero-based; -1 averages all channels

    def load_payload(self) -> Payload:
        path = Path(self.path)
        if not path.is_file():
            raise SonantError(f"{path} is a directory" if path.is_dir() else f"no such file: {path}")
        if self.container == "file":
            return path
        if self.container == "parquet":
            from sonant.audio.parquet import read_audio_cell  # pyarrow is slow to import

            return read_audio_cell(path, self.column, self.offset)
        if self.container == "ark":
            from sonant.audio.kaldi_ark import read_ark_entry

            return read_ark_entry(path, self.offset)
        return read_byte_range(path, self.offset, self.length)


def open_payload(payload: Payload) -> BinaryIO:
    return io.BytesIO(payload) if isinstance(payload, bytes) else payload.open("rb")


def read_first_bytes(payload: Payload, count: int) -> bytes:
    with open_payload(payload) as file:
        return file.read(count)


def compute_digest(payload: Payload) -> str:
    if isinstance(payload, bytes):
        return xxhash.xxh3_128_hexdigest(payload)
    with payload.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
