"""Kaldi ark entries: audio, and uncompressed, compressed or text matrices."""

import io
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np

from sonant.audio.byte_range import read_byte_range
from sonant.errors import SonantError

_UNCOMPRESSED_DTYPES = {b"FM": "<f4", b"DM": "<f8"}

_COMPRESSED_DTYPES = {b"CM": "u1", b"CM2": "<u2", b"CM3": "u1"}

# In `CM`, codes 0, 64, 192 and 255 are a column's minimum, two quartiles and maximum; the other codes
# interpolate linearly. These are the interpolation weights, [4, 256].
_CODE_WEIGHTS = np.array([np.interp(range(256), (0, 64, 192, 255), unit) for unit in np.eye(4)], np.float32)


def read_ark_entry(path: Path, offset: int) -> bytes:
    """Return the entry at `offset` as file contents: audio unchanged, a matrix as `.npy`."""
    with path.open("rb") as file:
        file.seek(offset)
        head = file.read(32)
        try:
            if head.startswith(b"\0B"):
                return _to_npy_bytes(_read_binary_matrix(path, offset, head))
            if head.lstrip().startswith(b"["):
                file.seek(offset + head.index(b"[") + 1)
                return _to_npy_bytes(_read_text_matrix(file))
        except (ValueError, struct.error) as error:
            raise SonantError(f"corrupt Kaldi matrix in {path}: {error}") from error
    if head.startswith(b"RIFF"):
        return read_byte_range(path, offset, 8 + int.from_bytes(head[4:8], "little"))
    for tag in (b"AUDIO", b"NPY"):
        # In ESPnet archives, the tag is followed by the size of a length field, then that field.
        if head.startswith(tag) and len(head) > len(tag):
            start = len(tag) + 1 + head[len(tag)]
            return read_byte_range(path, offset + start, int.from_bytes(head[len(tag) + 1 : start], "little"))
    if head.startswith(b"PKL"):
        raise SonantError(
            f"{path} contains a pickle at byte {offset}; pickles can run code and are never loaded"
        )
    raise SonantError(f"{path} contains neither audio nor a matrix at byte {offset}")


def _read_binary_matrix(path: Path, offset: int, head: bytes) -> np.ndarray:
    kind, _, header = head[2:].partition(b" ")
    offset += len(head) - len(header)

    def read_array(start: int, dtype: str, rows: int, columns: int) -> np.ndarray:
        values = read_byte_range(path, offset + start, rows * columns * np.dtype(dtype).itemsize)
        return np.frombuffer(values, dtype).reshape(rows, columns)

    if kind in _UNCOMPRESSED_DTYPES:
        return read_array(10, _UNCOMPRESSED_DTYPES[kind], *struct.unpack_from("<xIxI", header))
    if kind not in _COMPRESSED_DTYPES:
        raise SonantError(f"{path} contains a vector or another Kaldi object; expected a matrix")
    minimum, value_range, rows, columns = struct.unpack_from("<ffII", header)

    def dequantize(codes: np.ndarray) -> np.ndarray:
        return minimum + codes * np.float32(value_range / np.iinfo(codes.dtype).max)

    if kind != b"CM":
        return dequantize(read_array(16, _COMPRESSED_DTYPES[kind], rows, columns))
    quartiles = dequantize(read_array(16, "<u2", columns, 4))
    codes = read_array(16 + 8 * columns, "u1", columns, rows)
    return np.take_along_axis(quartiles @ _CODE_WEIGHTS, codes, 1).T


def _read_text_matrix(file: BinaryIO) -> np.ndarray:
    """Parse one row per line, from after the opening bracket to the closing one."""
    rows = []
    for line in file:
        numbers, closed, _ = line.partition(b"]")
        rows.append(list(map(float, numbers.split())))
        if closed:
            return np.array(list(filter(None, rows)), np.float32)
    raise ValueError("missing closing bracket")


def _to_npy_bytes(matrix: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, matrix)
    return buffer.getvalue()
