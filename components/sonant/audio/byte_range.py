"""Size-limited reads of archive entries."""

from pathlib import Path

from sonant.errors import SonantError

MAX_ENTRY_BYTES = 1 << 30


def read_byte_range(path: Path, offset: int, length: int) -> bytes:
    if length > MAX_ENTRY_BYTES:
        raise SonantError(f"the entry at byte {offset} of {path} exceeds the limit of 1 GiB")
    if offset + length > path.stat().st_size:
        raise SonantError(f"{path} ends before byte {offset + length}")
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)
