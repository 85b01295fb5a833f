"""The audio inputs of `Recognizer`: a recording, a collection of recordings, or directories."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from sonant.errors import SonantError
from sonant.features.extraction import count_channels
from sonant.utils.paths import has_audio_suffix, log_skipped_files, walk_directory

AudioInput = str | Path | bytes | np.ndarray
"""A file path, encoded file contents, or samples."""

ChannelSelector = int | Literal["each"] | None
"""A zero-based channel index, "each" for every channel in turn, or None for a downmix."""


def list_recordings(source: Any) -> Iterator[AudioInput]:
    """Expand directories to their audio files. An empty or unreadable one is yielded, to fail in order."""
    for audio in map(to_audio_input, source if is_audio_collection(source) else [source]):
        try:
            yield from find_audio_files(audio) if is_directory(audio) else [audio]
        except SonantError:
            yield audio


def list_channels(audio: AudioInput, selector: ChannelSelector) -> list[int | None]:
    """Return the channels of `audio` to transcribe; None stands for the downmix."""
    if selector == "each":
        return list(range(count_channels(audio)))
    if selector is not None and not (isinstance(selector, int | np.integer) and selector >= 0):
        raise SonantError(f"channel must be an index from 0, or 'each'; got {selector!r}")
    return [None if selector is None else int(selector)]


def find_audio_files(directory: Any) -> list[Path]:
    """List audio files recursively, sorted by name, or `.npy` feature files if there are none.

    Unreadable subdirectories are appended, so that the caller reports each as an error.
    """
    errors: list[OSError] = []
    files = [
        parent / name
        for parent, names in walk_directory(Path(directory), on_error=errors.append)
        for name in names
    ]
    unreadable = [Path(error.filename) for error in errors]
    if Path(directory) in unreadable:
        raise SonantError(f"cannot read {directory}: {errors[0].strerror}")
    found = [f for f in files if has_audio_suffix(f.name)] or [f for f in files if f.suffix == ".npy"]
    if not found + unreadable:
        raise SonantError(f"directory {directory} contains no audio files")
    log_skipped_files(directory, (file.name for file in sorted(set(files).difference(found))))
    return found + unreadable


def is_audio_collection(source: object) -> bool:
    if hasattr(source, "__array__"):
        return np.asarray(source).dtype.kind in "OU"  # a column of paths, not samples
    non_collections = str | bytes | bytearray | memoryview | Mapping | io.IOBase
    return isinstance(source, Iterable) and not isinstance(source, non_collections)


def is_directory(audio: object) -> bool:
    # Unlike Path.is_dir, this is false for an empty or overlong name.
    return isinstance(audio, str | Path) and os.path.isdir(audio)  # noqa: PTH112


def to_audio_input(source: object) -> AudioInput:
    if isinstance(source, AudioInput):
        return source
    if isinstance(source, bytearray | memoryview):
        return bytes(source)
    if hasattr(source, "__array__"):
        return np.asarray(source)
    raise TypeError(f"audio must be a path, bytes or an array, not {type(source).__name__}")
