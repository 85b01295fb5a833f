"""Content fingerprints of the sources, so that DVC detects changes in files that manifests reference."""

import contextlib
import json
import os
import time
from collections.abc import Iterable
from pathlib import Path

import xxhash

from sonant.audio.recording import compute_digest
from sonant.corpus.readers.plain_text import list_text_files
from sonant.corpus.readers.registry import read_source, resolve_format
from sonant.corpus.settings import IngestSettings, Source
from sonant.errors import SonantError
from sonant.utils.atomic_write import write_text_atomic
from sonant.utils.garbage_collection import suspend_full_gc

# Timestamps have limited resolution, so a newer file could still change without changing them.
_MIN_FILE_AGE_NS = 2 * 10**9


@suspend_full_gc()
def fingerprint_sources(settings: IngestSettings, cache_directory: Path) -> dict:
    """Hashes contents without decoding, and rereads only files whose size or timestamps changed."""
    digests = _FileDigestCache(cache_directory / "file-digests.json")
    sources = [
        {"path": str(source.path), **_fingerprint_source(source, digests)} for source in settings.sources
    ]
    digests.save()
    return {"sources": sources}


def fingerprint_files(files: Iterable[Path], cache_file: Path) -> str:
    """Hashes the contents of `files` in order. `cache_file` must not be shared with other callers."""
    digests = _FileDigestCache(cache_file)
    digest = xxhash.xxh3_128_hexdigest(" ".join(digests.get_digest(str(file)) for file in files).encode())
    digests.save()
    return digest


def _fingerprint_source(source: Source, digests: "_FileDigestCache") -> dict:
    digest = xxhash.xxh3_128()
    files = {str(source.path): None} if source.path.is_file() else {}
    try:
        if (format := resolve_format(source)) == "text":
            files.update(dict.fromkeys(map(str, list_text_files(source.path))))
        else:
            for entry in read_source(source, format):
                digest.update(repr(entry).encode(errors="backslashreplace"))
                if entry.recording and source.use != "text":
                    files[entry.recording.path] = None
    except SonantError as error:
        return {"unreadable": str(error)}  # ingest reports it
    for file in files:
        digest.update(digests.get_digest(file).encode())
    return {"files": len(files), "digest": digest.hexdigest()}


class _FileDigestCache:
    """Caches each file's digest, keyed by its inode, size and timestamps."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._previous: dict[str, list[str]] = {}
        self._current: dict[str, list[str]] = {}
        with contextlib.suppress(OSError, ValueError):
            self._previous = json.loads(path.read_bytes())

    def get_digest(self, file: str) -> str:
        try:
            status = os.stat(file)  # noqa: PTH116
            signature = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            cached_signature, digest = self._previous.get(file, ("", ""))
            if signature != cached_signature:
                digest = compute_digest(Path(file)) if Path(file).is_file() else "not a file"
        except (OSError, ValueError):
            return "unreadable"
        if time.time_ns() - status.st_ctime_ns > _MIN_FILE_AGE_NS:
            self._current[file] = [signature, digest]
        return digest

    def save(self) -> None:
        if self._current != self._previous:
            write_text_atomic(self._path, json.dumps(self._current))
