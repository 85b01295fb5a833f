"""Per-recording cache of metadata and features, keyed by file digest. Safe to delete at any time.

An entry contains the float16 frames, the landmarks, the remaining metadata as JSON, and a footer of sizes
and checksums. Entries are written atomically, and recomputed if a checksum fails.
"""

import contextlib
import json
import mmap
import os
import shutil
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from sonant.audio.recording import Payload
from sonant.features.analysis import AudioMetadata, RecordingAnalyzer
from sonant.features.settings import FeatureSpec
from sonant.utils.atomic_write import replace_atomically

# Sizes in bytes of the frames, landmarks and JSON; checksum of the frames; checksum of the rest.
_FOOTER = struct.Struct("<5Q")


class FeatureCache:
    def __init__(self, cache_directory: Path, spec: FeatureSpec) -> None:
        self.spec = spec
        self._directory = cache_directory / "features" / _hash_spec_and_code(spec)
        self._directory.mkdir(parents=True, exist_ok=True)

    @staticmethod
    def make_key(digest: str, channel: int) -> str:
        return digest if channel < 0 else f"{digest}-{channel}"

    def __contains__(self, key: str) -> bool:
        return (self._directory / key).exists()

    def read_metadata(self, key: str) -> AudioMetadata | None:
        path = self._directory / key
        with contextlib.suppress(OSError, ValueError, OverflowError), path.open("rb") as file:
            frame_bytes, landmark_bytes, _, _, checksum = _read_footer(file)
            file.seek(frame_bytes)
            rest = file.read()[: -_FOOTER.size]
            if xxhash.xxh3_64_intdigest(rest) == checksum:
                return AudioMetadata._make([*json.loads(rest[landmark_bytes:]), rest[:landmark_bytes]])
        return None

    def read_frames(self, key: str) -> np.ndarray | None:
        """Return the frames as a flat array, or None if the entry is missing or corrupt."""
        with contextlib.suppress(OSError, ValueError), (self._directory / key).open("rb") as file:
            frame_bytes, _, _, checksum, _ = _read_footer(file)
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            frames = np.frombuffer(mapped, np.float16, frame_bytes // 2)
            if xxhash.xxh3_64_intdigest(frames.data) == checksum:
                return frames
        return None

    def add(self, key: str, payload: Payload, channel: int) -> AudioMetadata:
        analyzer = RecordingAnalyzer(payload, channel)
        with replace_atomically(self._directory / key) as temporary_path, temporary_path.open("wb") as file:
            return _write_entry(file, analyzer, self.spec)

    def evict_except(self, keys: Iterable[str]) -> None:
        """Also removes temporary files left by a killed run."""
        for name in {entry.name for entry in os.scandir(self._directory)}.difference(keys):
            (self._directory / name).unlink(missing_ok=True)
        self.evict_other_specs()

    def evict_other_specs(self) -> None:
        for directory in set(self._directory.parent.iterdir()) - {self._directory}:
            shutil.rmtree(directory, ignore_errors=True)


def _hash_spec_and_code(spec: FeatureSpec) -> str:
    """The source code is hashed too, so that a change to feature extraction invalidates the cache."""
    root = Path(__file__).parents[1]
    sources = sorted([*root.glob("audio/*.py"), *root.glob("features/*.py")])
    code = b"".join(source.read_bytes() for source in sources)
    return xxhash.xxh3_64_hexdigest(code + spec.model_dump_json().encode())


def _write_entry(file: BinaryIO, analyzer: RecordingAnalyzer, spec: FeatureSpec) -> AudioMetadata:
    checksum, frame_bytes = xxhash.xxh3_64(), 0
    for frames in analyzer.iter_frames(spec):
        checksum.update(frames.data)
        frame_bytes += file.write(frames.data)
    metadata = analyzer.compute_metadata()
    json_bytes = json.dumps(metadata[:-1]).encode()
    rest = metadata.landmarks + json_bytes
    sizes = (frame_bytes, len(metadata.landmarks), len(json_bytes))
    file.write(rest + _FOOTER.pack(*sizes, checksum.intdigest(), xxhash.xxh3_64_intdigest(rest)))
    return metadata


def _read_footer(file: BinaryIO) -> tuple[int, ...]:
    body_bytes = file.seek(-_FOOTER.size, os.SEEK_END)
    footer = _FOOTER.unpack(file.read())
    if sum(footer[:3]) != body_bytes:
        raise ValueError("the cache entry is truncated")
    return footer
