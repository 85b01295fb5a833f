"""Listing and random sampling of room impulse response (RIR) and noise files."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile

from sonant.audio.channels import to_mono
from sonant.audio.constants import SAMPLE_RATE
from sonant.audio.decoding import require_finite, resample_blocks
from sonant.corpus.path_resolver import PathResolver
from sonant.errors import SonantError
from sonant.utils.paths import has_audio_suffix, walk_directory
from sonant.utils.text_files import read_lines

CHUNK_S = 20  # noise is read in chunks, so that no file or collection needs to fit in memory

CACHE_SIZE = 128  # at most 164 MB

MAX_RIR_S = 2

RIR_ONSET = 80  # sample index of the direct path: the middle of the first 10 ms frame


def list_audio_files(path: Path) -> list[Path]:
    """`path` is a directory, a list of `[id] path` lines, or one audio file."""
    if path.is_dir():
        files = [
            directory / name
            for directory, names in walk_directory(path)
            for name in filter(has_audio_suffix, names)
        ]
    elif path.is_file():
        files = [path] if has_audio_suffix(path.name) else list(_read_file_list(path))
    else:
        raise SonantError(f"no such file or directory: {path}")
    if not files:
        raise SonantError(f"{path} contains no audio")
    return files


def require_readable(file: Path) -> Path:
    with _open_audio(file) as audio:
        if not audio.frames:
            raise SonantError("the audio has no samples")
    return file


def sample_noise(path: Path, draws: list[float], length: int) -> np.ndarray:
    """Three uniform `draws` in [0, 1) select the file, chunk and offset. A short chunk is looped."""
    file_draw, chunk_draw, offset_draw = draws
    file = _select_file(path, file_draw)
    chunk = _load_chunk(file, int(chunk_draw * _count_chunks(file)))
    start = int(offset_draw * (len(chunk) - length if len(chunk) > length else len(chunk)))
    return np.resize(np.roll(chunk, -start), length)


def sample_rir(path: Path, draw: float) -> np.ndarray:
    return _load_rir(_select_file(path, draw))


def _read_file_list(path: Path) -> Iterator[Path]:
    """The first field of a line is an id, unless the whole line, including spaces, is a file path."""
    resolver = PathResolver(path.parent)
    for line_number, line in read_lines(path):
        without_id = (path.parent / line.strip(), Path(line.strip()))
        after_id = Path(resolver.resolve_recording(line.strip().split(maxsplit=1)[-1]).path)
        # Unlike `Path.is_file`, `isfile` returns False for a name that is too long.
        if not (file := next(filter(os.path.isfile, (*without_id, after_id)), None)):
            raise SonantError(
                f"{path}:{line_number} names no file; expected `path` or `id path`: {line[:200]}"
            )
        yield file


_list_audio_files_cached = functools.cache(list_audio_files)


def _select_file(path: Path, draw: float) -> Path:
    files = _list_audio_files_cached(path.absolute())
    return files[int(draw * len(files))]


@functools.lru_cache(maxsize=1 << 16)
def _count_chunks(file: Path) -> int:
    with _open_audio(file) as audio:
        return max(1, math.ceil(audio.frames / audio.samplerate / CHUNK_S))


@functools.lru_cache(maxsize=CACHE_SIZE)
def _load_chunk(file: Path, index: int) -> np.ndarray:
    with _open_audio(file) as audio:
        length = audio.frames // _count_chunks(file)
        audio.seek(index * length)
        return _read_samples(audio, length, channel=-1)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _load_rir(file: Path) -> np.ndarray:
    """Load the first channel, without the delay before the direct path, which would shift the speech."""
    with _open_audio(file) as audio:
        samples = _read_samples(audio, CHUNK_S * audio.samplerate, channel=0)
        if not samples.any():
            raise SonantError("the room impulse response is silent")
    samples = samples / np.abs(samples).max()
    onset = np.argmax(np.abs(samples) >= 0.5)
    return np.pad(samples, (RIR_ONSET, 0))[onset : onset + MAX_RIR_S * SAMPLE_RATE]


def _read_samples(audio: soundfile.SoundFile, length: int, channel: int) -> np.ndarray:
    samples = to_mono(require_finite(audio.read(length, "float32", always_2d=True)), channel)
    return np.concatenate(list(resample_blocks([samples], audio.samplerate)))


@contextlib.contextmanager
def _open_audio(file: Path) -> Iterator[soundfile.SoundFile]:
    """Uses libsndfile only, because it supports seeking."""
    try:
        with soundfile.SoundFile(os.fsencode(file)) as audio:
            yield audio
    except soundfile.LibsndfileError as error:
        raise SonantError(
            f"{file} is corrupt, or is not WAV, FLAC, Ogg or MP3: {error.error_string}"
        ) from error
    except SonantError as error:
        raise SonantError(f"{file}: {error}") from error
